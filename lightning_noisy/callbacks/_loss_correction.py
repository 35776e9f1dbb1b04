"""Loss correction (Patrini et al., CVPR 2017; Liu and Tao, TPAMI 2016) and Dual-T (Yao et al., NeurIPS 2020).

If T is known, the loss can be rewritten so that fitting the noisy labels learns the clean ones. If it
is not, a warm-up with the module's own loss gives the predictions to estimate it from.

Departures from the papers:

- Training goes on from the warm-up, where Patrini et al. start a second network.
- T comes from the logits of the warm-up's own steps, as they stood before memorisation, so no validation
  set and no pass is needed. ``forward_fn`` asks for the papers' pass.
- By default it is counted among the surest predictions, which is steadier than one anchor for each class.
- With labels per token or pixel, a warm-up is too short to learn the small classes, so T is estimated anew each epoch
  until they are learned.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_noisy import NoiseTracker, ObjectiveCallback, Phase, Run, Step, Tally, saved
from lightning_noisy._checks import check_choice, check_count, check_range, check_rate, worded
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.losses import (
    ILL_CONDITIONED,
    LossFunction,
    backward_weights,
    forward_corrected_loss,
    importance_reweighted_loss,
    invert_transition,
    mix_with_identity,
)
from lightning_noisy.noise import check_transition
from lightning_noisy.parts import PositionTracker, TransitionEstimator


class LossCorrectionCallback(ObjectiveCallback):
    """Correct cross-entropy by a transition matrix, given or estimated after a warm-up.

    Args:
        transition: ``T[i, j] = P(noisy = j | clean = i)``. Default: estimated, for 70 bytes per example.
        correction: ``"forward"``, ``"backward"`` or ``"reweighting"``.
        estimator: ``"anchors"``, ``"dual-t"``, ``"confident-learning"``, ``"hoc"``, or ``"counts"`` for the
            estimate of :class:`NoiseTracker`.
        warmup_epochs: Of the module's own loss. Default: a tenth of the run and at least two, or none for forward
            and backward correction by a given T.
        quantile: See :func:`lightning_noisy.estimation.anchor_transition`.
        mixing: Correct by ``(1 - mixing) * T + mixing * I``.
        min_probability: Backward correction raises probabilities to this, as its authors do; the loss has no lower
            bound otherwise. Pass 0 for the exactly unbiased loss.
        forward_fn: From inputs to logits. If given, T comes from a pass over the data after the warm-up.
            ``"hoc"`` always makes one, by default through the module's ``forward``.
        features: For ``"hoc"``, the submodule whose output to use. Default: the input of the last linear layer.
        unpack: This and the arguments after it are those of :class:`ObjectiveCallback`.
    """

    _transition: Tensor | None = saved("transition")
    # T after mixing, or for backward correction its inverse.
    _matrix: Tensor | None = saved("matrix")
    _impossible_labels: Sequence[int] = saved("impossible", ())

    def __init__(
        self,
        transition: Sequence[Sequence[float]] | Any = None,
        correction: str = "forward",
        *,
        estimator: str = "counts",
        warmup_epochs: int | None = None,
        quantile: float | None = None,
        mixing: float = 0.0,
        min_probability: float = 1e-7,
        forward_fn: Callable[[Any], Any] | None = None,
        features: str | None = None,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__(
            unpack=unpack, logits=logits, classification_term=classification_term, ids=ids, num_examples=num_examples
        )
        self.correction = check_choice(correction, "correction", ("forward", "backward", "reweighting"))
        self._estimator = TransitionEstimator(estimator, quantile, features)
        self.estimator = estimator
        self.quantile = self._estimator.quantile
        self.warmup_epochs = None if warmup_epochs is None else check_count(warmup_epochs, "warmup_epochs", 0)
        self.mixing = check_range(mixing, "mixing", 0, 1)
        self.min_probability = check_rate(min_probability, "min_probability")
        self.forward_fn = forward_fn
        self.features = features
        self._given = None if transition is None else check_transition(transition).cpu()
        if self._given is None and warmup_epochs == 0:
            raise ValueError("T is estimated after the warm-up, but warmup_epochs is 0. Raise it or pass transition=.")
        if self._given is not None and correction == "backward":
            invert_transition(self._given, mixing)
        records = self._given is None and forward_fn is None and estimator != "hoc"
        self._tracker = NoiseTracker(features=False).saved_as("tracker").only_for("examples") if records else None
        self._positions = PositionTracker().saved_as("positions") if self._given is None else None
        self._labels = Tally().saved_as("labels")

    @property
    def transition_matrix(self) -> Tensor | None:
        """The given or estimated T, before ``mixing``; ``None`` until the warm-up has ended."""
        return self._given if self._transition is None else self._transition

    @property
    def needs_ids(self) -> bool:
        return self._given is None

    def setup_run(self, run: Run) -> None:
        if self._given is None and self.estimator == "hoc":
            run.check_forward(self.forward_fn, "estimator='hoc' makes a pass over the data")

    def plan(self, run: Run) -> list[Phase]:
        warm_up = self.warmup_epochs
        if warm_up is None:
            needed = self._given is None or self.correction == "reweighting"
            warm_up = run.scaled(0.1, 2 if run.planned_epochs > 2 else 1) if needed else 0
        return [Phase("warm-up", warm_up), Phase("correction")]

    def prepare(self, run: Run) -> None:
        if self._given is not None:
            self._adopt(check_transition(self._given, run.num_classes), self.mixing, run)
        elif self.per_position and (self.estimator != "counts" or self._tracker is None):
            raise ValueError(
                f"{type(self).__name__} estimates T in a way that needs one label per example, and these are per token "
                "or pixel. Use LossCorrectionCallback with no estimator= or forward_fn=, or with transition=."
            )
        else:
            self._estimator.check(run.module, run.num_classes)

    def observe(self, step: Step) -> None:
        if self.per_position and self._positions is not None:
            self._positions.record(step)
        elif self.phase.name == "warm-up" and self._tracker is not None:
            self._tracker.record(step)
        if self._impossible_labels:
            self._labels.add("counts", step.count_by_class(step.labels))

    def end_epoch(self, run: Run) -> None:
        if self.phase.name == "warm-up" and self._tracker is not None and not self.per_position:
            self._tracker.update()
        for counts in self._labels.take().values():
            if occurring := [label for label in self._impossible_labels if counts[label]]:
                raise ValueError(
                    f"Column {occurring[0]} of transition is all zero, yet examples have that label. "
                    "Give some class a chance of getting it, or pass mixing=0.01."
                )

    def begin_epoch(self, run: Run) -> None:
        if self.per_position and self._positions is not None:
            if self.phase.name != "warm-up" and (transition := self._positions.settled_transition()) is not None:
                self._adopt(transition, self._safe_mixing(transition, run), run)
            return
        if self.phase.name == "warm-up" or self.transition_matrix is not None:
            return
        if self._tracker is None:
            sample = self._estimator.scored_sample(run, run.module, self.forward_fn)
        elif self._tracker.rates is None:
            return
        else:
            sample = self._estimator.recorded_sample(self._tracker, run.num_classes)
        transition = self._estimator.estimate(sample, run.class_names)
        self._adopt(transition, self._safe_mixing(transition, run), run)

    def loss(self, step: Step, target: Tensor) -> Tensor | None:
        if self.phase.name == "warm-up" or self._matrix is None:
            return None
        if self.correction == "forward":
            return forward_corrected_loss(step.logits, target, self._matrix)
        if self.correction == "reweighting":
            return importance_reweighted_loss(step.logits, target, self._matrix)
        log_probs = step.logits.log_softmax(1)
        if self.min_probability:
            log_probs = log_probs.clamp_min(math.log(self.min_probability))
        return -(backward_weights(target, self._matrix.to(log_probs.dtype)) * log_probs).sum(1)

    def claims(self) -> set[str]:
        # T describes the given labels, so they cannot be replaced either.
        return {"target", "loss"}

    def _safe_mixing(self, transition: Tensor, run: Run) -> float:
        """An estimate is not the user's to repair, so one that cannot be inverted must not end the fit."""
        mixing = self.mixing
        if self.correction == "backward":
            while not torch.linalg.cond(mix_with_identity(transition, mixing)) <= ILL_CONDITIONED:
                mixing = min(mixing + 0.1, 1.0)
        if mixing > self.mixing:
            remedy = worded("Lengthen the warm-up, or use correction='forward'.", "Use --method forward.")
            run.warn(f"The estimated T is ill-conditioned, so backward correction uses mixing={mixing:.2g}. {remedy}")
        return mixing

    def _adopt(self, transition: Tensor, mixing: float, run: Run) -> None:
        mixed = mix_with_identity(transition, mixing)
        matrix = torch.linalg.inv(mixed) if self.correction == "backward" else mixed
        self._transition, self._matrix = transition.float().to(run.device), matrix.float().to(run.device)
        if self._given is not None:
            self._impossible_labels = (mixed.sum(0) == 0).nonzero()[:, 0].tolist()


class DualTCallback(LossCorrectionCallback):
    """:class:`LossCorrectionCallback` with T from :func:`lightning_noisy.estimation.dual_t_transition`.

    Args:
        correction: ``"forward"``, ``"backward"`` or ``"reweighting"``.
        **kwargs: See :class:`LossCorrectionCallback`.
    """

    def __init__(
        self,
        correction: str = "forward",
        *,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            transition=None,
            correction=correction,
            estimator="dual-t",
            unpack=unpack,
            logits=logits,
            classification_term=classification_term,
            ids=ids,
            num_examples=num_examples,
            **kwargs,
        )
