"""The classification term of a loss that cannot be seen: as the user stated it, or as an earlier step showed it."""

import math
from dataclasses import dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._lightning.capture._calls import LossCall
from lightning_noisy.core import BaseLoss, Step
from lightning_noisy.losses import LossFunction


@dataclass(frozen=True)
class Term:
    """The classification term of a user's loss: ``scale`` times the mean of ``base``, or its sum if ``summed``.

    Attributes:
        whole: A term that the user stated as a function of the logits and labels, which is subtracted whole.
        alone: Whether the loss is this term and nothing else.
    """

    base: BaseLoss = field(default_factory=BaseLoss)
    scale: float = 1.0
    summed: bool = False
    ignore_index: int = NO_LABEL
    whole: LossFunction | None = None
    alone: bool = False

    @classmethod
    def measured(cls, call: LossCall, unit: float, alone: bool) -> Self | None:
        """After the backward pass, in which a term with a factor of 1 would have had the slope ``unit``.

        Returns ``None`` if the rows were weighted unevenly.
        """
        base = call.base_loss()
        if alone or call.slope is None:
            return cls(base, 1.0, False, call.ignore_index, alone=alone)
        slopes = call.slope.float().flatten() / unit
        if call.reduction != "none":
            return cls(base, float(slopes), call.reduction == "sum", call.ignore_index)
        slopes = slopes[call.target != call.ignore_index]
        if not len(slopes) or not torch.allclose(slopes, slopes[0], rtol=1e-3, atol=0):
            return None
        return cls(base, float(slopes.sum()), False, call.ignore_index)

    @classmethod
    def stated(cls, function: LossFunction, logits: Tensor, labels: Tensor, hard: bool, has_grid: bool = False) -> Self:
        """Build the term from the ``classification_term`` argument."""
        if hard and isinstance(function, nn.CrossEntropyLoss):
            weights = None if function.weight is None else function.weight.to(logits.device)
            base = BaseLoss(None, weights, function.label_smoothing, function.reduction == "mean")
            return cls(base, 1.0, function.reduction == "sum", function.ignore_index)
        if hard and not has_grid and function(logits.detach(), labels).ndim:
            return cls(BaseLoss(function))
        return cls(whole=function)

    def value(self, step: Step, labels: Tensor) -> Tensor:
        """As a mean, before ``scale``."""
        base = self.base
        if base.function is None and base.divide_by_class_weights:
            weights = None if base.class_weights is None else base.class_weights.to(step.logits.dtype)
            # With no label in the batch this is NaN with a zero gradient, as the user's own is.
            return F.cross_entropy(step.logits, labels, weights, label_smoothing=base.smoothing)
        labelled = labels != NO_LABEL
        losses = base(step.logits, step.labels)
        rows = base.row_weights(step.labels)
        return torch.where(labelled, losses if rows is None else losses * rows, 0).sum() / labelled.sum().clamp_min(1)

    def equals(self, other: Self) -> bool:
        a, b = self.base.class_weights, other.base.class_weights
        return (
            (a is b or (a is not None and b is not None and torch.equal(a, b)))
            and (self.base.smoothing, self.alone) == (other.base.smoothing, other.alone)
            and math.isclose(self.scale, other.scale, rel_tol=1e-6)
        )
