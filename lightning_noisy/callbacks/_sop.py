"""Sparse over-parameterisation, SOP and SOP+ (Liu, Zhu, Qu and You, ICML 2022).

Each example gets parameters that can absorb the error of its label. They enter squared and start near zero, so they
grow only where the network keeps disputing the label, and there they take its gradient away.

As in the authors' code, and unlike their paper, ``u`` learns from both terms. Departures: in a run shorter than their
300 epochs the parameters start further from zero, or the network would have memorised the labels before they had grown.
From there they would absorb every label that the network has yet to learn, so they wait while it is learning fast.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, normalize

from lightning_noisy import ExampleParameter, ObjectiveCallback, Run, Step, saved
from lightning_noisy._checks import check_prior, check_range
from lightning_noisy.augment import StrongAugmentation
from lightning_noisy.core import IdSource, Part, Summary, Unpack
from lightning_noisy.estimation import cohens_kappa
from lightning_noisy.losses import LossFunction, as_distribution, prior_penalty
from lightning_noisy.parts import StepGenerator

_FLOOR = 1e-4
_PAPER_EPOCHS, _PAPER_SCALE, _LARGEST_SCALE = 300, 1e-8, 0.1
# The warm-up ends when an epoch adds less than this share to the network's lead over chance.
_SLOW_GAIN = 0.03
# Until it is this far beyond always giving the commonest label, the network is on a plateau, and has yet to learn.
_LEAST_LEAD = 0.05


class _WarmUp(Part):
    """Lasts while the share of labels that the network predicts rises fast, and for half of the run at most."""

    over: bool = saved("over", False)
    _agreement: float = saved("agreement", 0.0)

    def __init__(self) -> None:
        self._sums = Summary(_agreeing).saved_as("sums")

    def observe(self, step: Step) -> None:
        if not self.over:
            self._sums.add(step.probs, step.labels, step.valid)

    def end_epoch(self, run: Run) -> None:
        if (sums := self._sums.take()) is not None:
            shares = sums / sums[1:].sum().clamp_min(1)
            before = self._agreement
            self._agreement = float(shares[0])
            commonest = float(shares[1:].max())
            has_begun = cohens_kappa(self._agreement, commonest) > _LEAST_LEAD
            slowed = has_begun and self._agreement - before < _SLOW_GAIN * (self._agreement - 1 / run.num_classes)
            self.over = slowed or 2 * (run.epoch + 1) >= run.planned_epochs


def _agreeing(probs: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """How many labels are predicted, and then how many each class has."""
    given = labels.new_zeros(probs.shape[1]).scatter_add_(0, labels.clamp(0, probs.shape[1] - 1), valid.long())
    return torch.cat([((probs.argmax(1) == labels) & valid).sum(0, keepdim=True), given])


class SOPCallback(ObjectiveCallback):
    """Let per-example parameters absorb wrong labels. It keeps 4 bytes per example and class, and 4 more.

    ``SOPCallback(consistency=0.9, balance=0.1)`` is SOP+.

    Args:
        lr_u: The rate of ``u``, which absorbs a label that the network finds unlikely.
        lr_v: That of ``v``, which absorbs the class that it predicts instead.
        initial_scale: The deviation of their first values. Default: ``1e-8 ** (epochs / 300)``, from 1e-8 to 0.1.
        warm_up: Hold them still while the network is learning fast, for half of the run at most.
        consistency: The weight of the divergence from the prediction to that on a strong view, which takes a second
            forward pass.
        balance: The weight of the divergence from ``prior`` to the batch's mean prediction.
        prior: The true classes' shares. Default: equal.
        augment: From a batch of inputs to the strong view. Default: ``StrongAugmentation()``.
        forward_fn: From that view to logits. Default: the module's ``forward``.
        seed: Seeds the parameters and the views.
        unpack: This and the arguments after it are those of :class:`ObjectiveCallback`.
    """

    depends_on_labels = True

    def __init__(
        self,
        lr_u: float = 10.0,
        lr_v: float = 10.0,
        *,
        initial_scale: float | None = None,
        warm_up: bool = True,
        consistency: float = 0.0,
        balance: float = 0.0,
        prior: Sequence[float] | None = None,
        augment: nn.Module | Callable[[Tensor], Tensor] | None = None,
        forward_fn: Callable[[Any], Any] | None = None,
        seed: int = 0,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__(
            unpack=unpack, logits=logits, classification_term=classification_term, ids=ids, num_examples=num_examples
        )
        self.initial_scale = None if initial_scale is None else check_range(initial_scale, "initial_scale", 1e-15, 1)
        self.consistency = check_range(consistency, "consistency")
        self.balance = check_range(balance, "balance")
        self.prior = prior
        self.augment = augment or StrongAugmentation()
        self.forward_fn = forward_fn
        self._generator = StepGenerator(seed).saved_as("generator")
        self.lr_u, self.lr_v = check_range(lr_u, "lr_u"), check_range(lr_v, "lr_v")
        self._warm_up = _WarmUp().saved_as("warm_up") if warm_up else None
        self._u = ExampleParameter(lr=lr_u, std=1, seed=seed).saved_as("u")
        self._v = ExampleParameter("classes", lr=lr_v, std=1, seed=seed + 1).saved_as("v")
        self._forward: Callable[[Any], Tensor] | None = None
        self._view = self._prior = torch.empty(0)
        # The loss and the penalty share what was worked out for a step.
        self._worked_out: dict[int, tuple[Step, Tensor, Tensor]] = {}

    @property
    def absorbed(self) -> Tensor:
        """``[n]``, from 0 to 1: how much of each example's label is absorbed. A large value marks a suspect."""
        return self._u.values.square().clamp_max(1)

    def claims(self) -> set[str]:
        # The parameters belong to the given labels, so those cannot be replaced either.
        return {"target", "loss"}

    def setup_run(self, run: Run) -> None:
        if self.consistency:
            run.check_forward(self.forward_fn, f"{type(self).__name__} runs a second view for its consistency term")

    def begin_training(self, run: Run) -> None:
        if self._warm_up is not None:
            run.warn_if_too_short(self, 2, "to absorb any label after its warm-up")

    def begin_steps(self, run: Run) -> None:
        self._prior = check_prior(self.prior, run.num_classes).to(run.device)

    def prepare(self, run: Run) -> None:
        usual = min(_PAPER_SCALE ** min(run.planned_epochs / _PAPER_EPOCHS, 1), _LARGEST_SCALE)
        for table in (self._u, self._v):
            table.values.mul_(self.initial_scale or usual)

    def begin_step(self, run: Run) -> None:
        self._forward = partial(run.forward, forward_fn=self.forward_fn)
        learns = self._warm_up is None or self._warm_up.over
        self._u.lr, self._v.lr = self.lr_u * learns, self.lr_v * learns

    def observe(self, step: Step) -> None:
        if self.consistency:
            self._view = self._generator.views(self.augment, step.inputs)

    def end_step(self, run: Run) -> None:
        self._forward = None
        self._view = torch.empty(0)
        self._worked_out = {}

    def end_epoch(self, run: Run) -> None:
        run.log("sop/absorbed", self.absorbed.mean())

    def loss(self, step: Step, target: Tensor) -> Tensor:
        corrected, error = self._corrected(step)
        missed = as_distribution(step.probs.argmax(1), error) + error - as_distribution(step.labels, error)
        return missed.square().sum(1) - (as_distribution(target, error) * corrected.log()).sum(1)

    def penalty(self, step: Step) -> Tensor | None:
        terms = []
        if self.consistency:
            assert self._forward is not None
            strong = self._forward(self._view).log_softmax(1)
            terms.append(self.consistency * kl_div(strong, step.probs.to(strong), reduction="none").sum(1))
        if self.balance:
            terms.append(self.balance * prior_penalty(step.mean(self._corrected(step)[0]), self._prior))
        return sum(terms[1:], terms[0]) if terms else None

    def _corrected(self, step: Step) -> tuple[Tensor, Tensor]:
        """The prediction with each label's error added, and that error."""
        if id(step) not in self._worked_out:
            given = as_distribution(step.labels, step.probs)
            raised = self._u.read(step).square().clamp_max(1)[:, None] * given
            lowered = self._v.read(step).square().clamp_max(1) * (1 - given)
            corrected = (step.logits.softmax(1) + raised - lowered.detach()).clamp_min(_FLOOR)
            self._worked_out[id(step)] = step, normalize(corrected, p=1).clamp_min(_FLOOR), raised - lowered
        return self._worked_out[id(step)][1:]
