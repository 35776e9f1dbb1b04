"""Metrics that involve a transition matrix."""

import math
import warnings
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_noisy._checks import NO_LABEL, as_labels, check_range, check_rate
from lightning_noisy.losses import invert_transition
from lightning_noisy.noise import check_transition


def transition_error(estimate: Any, transition: Any) -> float:
    """The absolute differences between two transition matrices, summed and divided by the class count: 0 to 2.

    >>> round(transition_error([[1, 0], [0, 1]], [[0.8, 0.2], [0.1, 0.9]]), 6)
    0.3
    """
    truth = check_transition(transition).cpu()
    return float((check_transition(estimate, len(truth), "estimate").cpu() - truth).abs().sum()) / len(truth)


class CleanAccuracy(Metric):
    """Accuracy on the true labels, estimated from noisy labels and a known T.

    A prediction of class ``k`` against the label ``y`` scores ``inverse(T)[y, k]``, whose mean is unbiased if the
    noise depends only on the class and the examples were not trained on. So it can fall outside 0 to 1. Log it, and
    ``EarlyStopping`` and ``ModelCheckpoint`` can monitor it with ``mode="max"``.

    An estimated T, such as an audit's, takes some of a model's mistakes for noise, and misses the noise that the model
    has learned. The result can then be tens of points off, however many rows there are. Use ``compare_models``.

    Args:
        transition: ``T[i, j] = P(noisy = j | clean = i)``, invertible.
        confidence: Of :meth:`interval`.
        exact: Whether T is known exactly, as when you made the noise. Only then is :meth:`interval` narrower than 0
            to 1. By default T counts as known if its classes' noise rates are round figures, such as 20% or 12.5%.
        mixing: Invert ``(1 - mixing) * T + mixing * I`` instead, which trades bias for variance.
        **kwargs: See ``torchmetrics.Metric``.

    >>> metric = CleanAccuracy([[0.75, 0.25], [0.0, 1.0]])
    >>> metric(torch.tensor([0, 0, 0, 0, 1]), torch.tensor([0, 0, 0, 1, 1]))
    tensor(1.)
    """

    full_state_update = False
    is_differentiable = False
    higher_is_better = True
    counts: Tensor

    def __init__(
        self,
        transition: Any,
        confidence: float = 0.95,
        *,
        exact: bool | None = None,
        mixing: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.confidence = check_range(check_rate(confidence, "confidence"), "confidence", 0.5, 1)
        # Not a buffer, which a module in half precision would round.
        self._scores = invert_transition(transition, mixing)
        # The last cell counts values out of range, for compute to report without a device sync in update.
        self.add_state("counts", torch.zeros(self._scores.numel() + 1, dtype=torch.long), dist_reduce_fx="sum")
        self.exact = _has_round_rates(check_transition(transition)) if exact is None else exact
        if exact is None and not self.exact:
            warnings.warn(
                "CleanAccuracy takes this T for an estimate, so its value may be tens of points off, may prefer the "
                "worse of two models, and has the interval 0 to 1. For a true accuracy, check some labels and call "
                "lightning_noisy.compare_models. Pass exact=True if T is known exactly, and otherwise exact=False.",
                stacklevel=2,
            )

    def update(self, predictions: Tensor, labels: Tensor) -> None:
        """Add ``[B, C]`` clean-class logits or probabilities, or ``[B]`` predicted classes, and the noisy labels."""
        size = len(self._scores)
        labels = as_labels(labels)
        if predictions.shape not in ((len(labels),), (len(labels), size)):
            raise ValueError(
                f"For {len(labels)} labels and {size} classes, predictions must have shape ({len(labels)}, {size}) "
                f"or ({len(labels)},); got {tuple(predictions.shape)}."
            )
        predicted = predictions.argmax(1) if predictions.ndim == 2 else as_labels(predictions, "predictions")
        in_range = (labels.minimum(predicted) >= 0) & (labels.maximum(predicted) < size)
        cells = torch.where(in_range, labels * size + predicted, size * size)
        self.counts.index_add_(0, cells, (labels != NO_LABEL).long())

    def compute(self) -> Tensor:
        """The estimate; 0 before any label."""
        counts = self._table()
        return ((counts * self._scores).sum() / counts.sum().clamp_min(1)).float().to(self.counts.device)

    def interval(self) -> tuple[float, float]:
        """For an exact T, the normal confidence interval. Otherwise 0 to 1: no noisy label bounds the error in T.

        Call it on every rank, before the metric is reset.
        """
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            counts = self._table()
        size = float(counts.sum())
        if size < 2 or not self.exact:
            return 0.0, 1.0
        z = NormalDist().inv_cdf((1 + self.confidence) / 2)
        mean = float((counts * self._scores).sum()) / size
        # As in the Agresti-Coull interval, pseudo-observations at the extremes keep the variance above 0.
        extremes = float((torch.stack(self._scores.aminmax()) - mean).square().mean())
        variance = (float((counts * (self._scores - mean).square()).sum()) + z * z * extremes) / (size + z * z)
        margin = z * math.sqrt(variance / size)
        return min(max(mean - margin, 0.0), 1.0), min(max(mean + margin, 0.0), 1.0)

    def _table(self) -> Tensor:
        counts = self.counts.cpu()
        if counts[-1]:
            raise ValueError(
                f"{int(counts[-1])} labels or predictions are outside 0 to {len(self._scores) - 1}, the classes of "
                f"transition. Renumber them, and use {NO_LABEL} for an example with no label."
            )
        return counts[:-1].view_as(self._scores).double()


def _has_round_rates(transition: Tensor) -> bool:
    """People choose rates in whole thousandths. An estimate comes out so only when it finds no noise at all."""
    thousandths = 1000 * (1 - transition.double().diagonal())
    return bool(thousandths.round().any() and (thousandths - thousandths.round()).abs().max() < 1e-3)
