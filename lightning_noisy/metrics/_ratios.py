"""Metrics of selections, of pairs of networks and of memorisation. Rows labelled ``-100`` are left out."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanMetric

from lightning_noisy._checks import NO_LABEL


def total_variation(first: Tensor, second: Tensor) -> Tensor:
    """Half the absolute difference between each pair of probability rows."""
    return (first - second).abs().sum(1) / 2


def _right_and_wrong(labels: Tensor, true_labels: Tensor) -> tuple[Tensor, Tensor]:
    known = (labels != NO_LABEL) & (true_labels != NO_LABEL)
    return known & (labels == true_labels), known & (labels != true_labels)


class _WeightedMean(MeanMetric):
    """0 while the total weight is 0."""

    is_differentiable: Any = False
    higher_is_better: Any

    def __init__(self, **kwargs: Any) -> None:
        # Let a NaN reach the result. The strategy "disable" would too, but it discards the weights.
        super().__init__(nan_strategy=torch.nan, **kwargs)

    def compute(self) -> Tensor:
        return super().compute().where(self.weight != 0, 0)


class LabelPrecision(_WeightedMean):
    """The share of selected labels that are right. ``selected`` is a mask or weights.

    >>> LabelPrecision()(torch.tensor([True, True, False]), torch.tensor([0, 1, 2]), torch.tensor([0, 2, 2]))
    tensor(0.5000)
    """

    higher_is_better = True

    def update(self, selected: Tensor, labels: Tensor, true_labels: Tensor) -> None:  # type: ignore[override]
        right, wrong = _right_and_wrong(labels, true_labels)
        super().update(right, weight=(selected * (right | wrong)).detach())


class LabelRecall(_WeightedMean):
    """The share of right labels that are selected."""

    higher_is_better = True

    def update(self, selected: Tensor, labels: Tensor, true_labels: Tensor) -> None:  # type: ignore[override]
        right, _ = _right_and_wrong(labels, true_labels)
        super().update((selected * right).detach(), weight=right)


class TotalVariation(_WeightedMean):
    """The mean total variation between two networks' predictions, from 0 (equal) to 1."""

    def update(self, logits: Tensor, peer_logits: Tensor) -> None:  # type: ignore[override]
        super().update(total_variation(logits.float().softmax(1), peer_logits.float().softmax(1)).detach())


class Memorisation(_WeightedMean):
    """The share of wrong labels that the network predicts."""

    higher_is_better = False

    def update(self, logits: Tensor, labels: Tensor, true_labels: Tensor) -> None:  # type: ignore[override]
        _, wrong = _right_and_wrong(labels, true_labels)
        super().update(logits.argmax(1) == labels, weight=wrong)
