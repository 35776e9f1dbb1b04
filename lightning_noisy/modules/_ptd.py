"""Part-dependent label noise, PTD (Xia et al., NeurIPS 2020).

An example is a mixture of a few parts, and its transition matrix is the same mixture of the parts'
matrices: ``T(x) = sum(h_k(x) * P_k)``. The parts come from the warmed-up network's features, and
their matrices from its predictions at anchor points.

Departures from the paper and its code, beyond those of T-Revision:

- Parts are fitted by least squares and projected gradient steps, which also suits signed features.
- Each part's matrix is shrunk towards the class-conditional estimate, as the anchors leave it underdetermined.
  That estimate is counted among the surest predictions, since a single anchor's noise is its own and not its class's.
- The slack is added to each part's matrix, so that a step never builds a matrix per example.
- Validation uses the same parts. The authors fit a second set, and look h up by position in the epoch.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy import ExampleTable, Phase, Run, Step, saved
from lightning_noisy._checks import check_count, check_range
from lightning_noisy.estimation import fit_part_matrices, fit_parts, mixture_weights, part_products
from lightning_noisy.losses import full_precision
from lightning_noisy.modules._t_revision import TRevisionModule
from lightning_noisy.parts import FeatureReader, copy_weights, evaluating

_MAX_ENTRIES = 1 << 26


class PTDModule(TRevisionModule):
    """T-Revision with a transition matrix for each example: warm up, fit the parts, correct, then revise.

    It keeps ``4 * parts`` bytes per example and a copy of the warmed-up network, whose features place new
    examples among the parts.

    Args:
        model: From inputs to logits.
        num_classes: The width of the logits.
        parts: The paper's r. With one, the noise is class-conditional. ``parts * num_classes**2`` is limited to
            ``2**26``.
        correction: ``"forward"`` (PTD-F) or ``"reweighting"`` (PTD-R). Default: the same as ``slack_loss``.
        revise: Whether to end by learning a slack shared by all examples (PTD-R-V and PTD-F-V).
        shrinkage: The weight of the class-conditional T in each part's matrix, counted in anchors.
        estimator: Of that T, unless ``transition`` gives it. Default: ``"counts"``, or with a ``quantile``, anchors.
        **kwargs: See :class:`TRevisionModule`. Its ``quantile`` is where a class's anchors begin, and ``features``
            names what to split into parts.
    """

    parts_transitions: Tensor
    _part_features: Tensor | None = saved("parts")
    _warmed_up_weights: dict[str, Tensor] = saved("network")

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        parts: int = 10,
        correction: str | None = None,
        revise: bool = True,
        shrinkage: float = 1.0,
        estimator: str | None = None,
        **kwargs: Any,
    ) -> None:
        estimator = estimator or ("counts" if kwargs.get("quantile") is None else "anchors")
        super().__init__(model, num_classes, correction=correction, estimator=estimator, **kwargs)
        self.parts = check_count(parts, "parts")
        self.revise = revise
        self.shrinkage = check_range(shrinkage, "shrinkage")
        if parts * num_classes**2 > _MAX_ENTRIES:
            raise ValueError(
                f"{parts} parts of {num_classes:,} classes have {parts * num_classes**2:,} matrix entries; the limit "
                f"is {_MAX_ENTRIES:,}. Lower parts, or use TRevisionModule."
            )
        if self.epochs and self.epochs[0] == 0:
            raise ValueError("The parts are fitted after the warm-up, but epochs gives it 0. Lengthen it.")
        FeatureReader(model, self.features)
        self.register_buffer("parts_transitions", self.initial_transition.repeat(parts, 1, 1))
        self.mixtures = ExampleTable(parts, fill=1 / parts).saved_as("mixtures")

    @property
    def part_matrices(self) -> Tensor:
        """``[parts, C, C]``: each part's transition matrix, revision included."""
        return self.with_slack(self.parts_transitions).detach()

    @torch.compiler.disable
    @torch.no_grad()
    def part_weights(self, inputs: Any) -> Tensor:
        """``[B, parts]``: how much of each part is in each example of a batch, seen in training or not."""
        if self._part_features is None:
            raise RuntimeError("The parts are fitted when the warm-up ends. Fit the module first.")
        # A loaded checkpoint's tensors may be on another device, or in another precision.
        current = self.model.state_dict()
        weights = {name: value.to(current[name]) for name, value in self._warmed_up_weights.items()}

        def warmed_up(*inputs: Any, **named: Any) -> Any:
            return torch.func.functional_call(self.model, weights, inputs, named, tie_weights=False)

        with evaluating(self.model):
            features = FeatureReader(self.model, self.features)(warmed_up, inputs)[1]
        with torch.autocast(features.device.type, enabled=False):
            return mixture_weights(*part_products(features, self._part_features.to(features)))

    def transition_at(self, inputs: Any) -> Tensor:
        """``[B, C, C]``: ``T(x)[i, j] = P(noisy = j | clean = i, x)`` for each example of a batch."""
        return torch.tensordot(self.part_weights(inputs), self.part_matrices, 1)

    def plan(self, run: Run) -> list[Phase]:
        phases = super().plan(run)
        return phases if self.revise else phases[:2]

    def compute_loss(self, step: Step) -> Tensor:
        if self.phase.name == "warm-up":
            return step.losses
        matrices = self.trainable_matrices(self.parts_transitions)
        # Only the column of each example's label: [parts, C, B].
        columns = (matrices[:, :, step.labels] * self.mixtures.read(step).T[:, None, :]).sum(0).T
        return self.reweighted_losses(step, columns)

    def validation_scores(self, logits: Tensor, labels: Tensor, inputs: Any) -> dict[str, tuple[Tensor, Tensor]]:
        if self._part_features is None:
            return super().validation_scores(logits, labels, inputs)
        with self.trainer.precision_plugin.forward_context():
            weights = self.part_weights(inputs)
        return self.label_task.scores(logits, labels, partial(self._noisy_log_probs_at, weights))

    def _noisy_log_probs_at(self, weights: Tensor, logits: Tensor) -> Tensor:
        each_part = logits.softmax(1) @ self.part_matrices.to(logits.dtype)
        return (each_part * weights.T[:, :, None]).sum(0).clamp_min(1e-12).log()

    def end_warm_up(self, run: Run) -> None:
        read = FeatureReader(self.model, self.features)
        sample = self.transition_estimator.scored_sample(run, self.model, with_features=True)
        given = self.given_transition
        transition = self.transition_estimator.estimate(sample, run.class_names) if given is None else given
        parts = fit_parts(sample.features, self.parts)
        products, gram = part_products(sample.features, parts)
        weights = mixture_weights(products, gram)
        self.parts_transitions.copy_(
            fit_part_matrices(sample.probs, weights, transition, self.shrinkage, self.quantile)
        )

        def multiply(inputs: Any = None, /, **named: Any) -> Tensor:
            features = read(self.model, named or inputs)[1]
            with torch.autocast(features.device.type, enabled=False):
                return part_products(features, parts)[0]

        sampled = len(weights) < run.num_examples
        self.mixtures.values.copy_(mixture_weights(run.predict(multiply)[0], gram) if sampled else weights)
        # Each class's row is the mean over the examples that are likely to be of that class.
        shares = torch.nn.functional.normalize(sample.probs.T @ weights + 1e-9, p=1)
        self.initial_transition.copy_((full_precision(self.parts_transitions) * shares.T[:, :, None]).sum(0))
        self._part_features = parts
        self._warmed_up_weights = copy_weights(self.model)
