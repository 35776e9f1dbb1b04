"""The noise rate and T, from predictions made before memorisation."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_noisy.estimation._top_predictions import TopPredictions
from lightning_noisy.noise._matrices import count_pairs, normalise_rows
from lightning_noisy.selection import small_loss


@dataclass(frozen=True)
class NoiseEstimate:
    """What the predictions say about the labels.

    Attributes:
        rate: The estimated share of wrong labels.
        interval: From ``floor`` less the sampling error to the share of labels the network disagrees
            with, plus that error. Labelling mistakes that gather on hard examples cannot be told from
            the network's own mistakes, and put the truth near the upper end.
        anchor_rate: The share of disputed labels in the more confident half of each predicted class.
        floor: That share, extrapolated to the very surest predictions.
        disagreement: The share of labels that the network disagrees with.
        transition: ``T[i, j] = P(noisy = j | clean = i)``.
        class_counts: Examples predicted to be of each class.
        label_counts: Examples that carry each label.
    """

    rate: float
    interval: tuple[float, float]
    anchor_rate: float
    floor: float
    disagreement: float
    transition: Tensor
    class_counts: Tensor
    label_counts: Tensor

    @property
    def smoothed_transition(self) -> Tensor:
        """T pulled towards symmetric noise where counts are thin, so that no entry is zero."""
        size = len(self.transition)
        prior = torch.full_like(self.transition, self.rate / (size - 1)).fill_diagonal_(1 - self.rate) + 1e-5
        return normalise_rows(self.transition * self.class_counts[:, None] / 2 + 20 * prior)


def estimate_noise(top: TopPredictions, num_classes: int) -> NoiseEstimate:
    """Count the labels of each predicted class's more confident half, whose class is all but certain."""
    predicted, labels, size = top.predicted, top.labels, max(len(top.probs), 1)
    class_counts = torch.bincount(predicted, minlength=num_classes)

    def count_most_confident(share: float) -> tuple[Tensor, float]:
        anchors = small_loss(-top.confidence, 1 - share, predicted)
        matrix = normalise_rows(count_pairs(predicted[anchors], labels[anchors], num_classes).float())
        return matrix, float((class_counts * (1 - matrix.diagonal())).sum()) / size

    transition, anchor_rate = count_most_confident(0.5)
    floor = min(max(2 * count_most_confident(0.2)[1] - anchor_rate, 0.0), anchor_rate)
    disagreement = int(top.disagrees.sum()) / size
    rate = anchor_rate + _missed_by_anchors(top, anchor_rate, disagreement)
    if rate > anchor_rate:
        identity = torch.eye(num_classes, device=transition.device)
        transition = normalise_rows(identity.lerp(transition, rate / anchor_rate).clamp_min(0))
    error = 1.96 * math.sqrt(max(rate * (1 - rate), 1 / size) / (size / 2))
    return NoiseEstimate(
        rate=rate,
        interval=(max(floor - error, 0.0), min(max(rate, disagreement) + error, 1.0)),
        anchor_rate=anchor_rate,
        floor=floor,
        disagreement=disagreement,
        transition=transition,
        class_counts=class_counts,
        label_counts=torch.bincount(labels, minlength=num_classes),
    )


def _missed_by_anchors(top: TopPredictions, anchor_rate: float, disagreement: float) -> float:
    """Training on a wrong label makes its example less confident, so the anchors hold too few of them.

    A second estimate is the disagreement less the network's own mistakes, which are about as many as its
    low-margin agreements: those under a quarter of the median margin.
    """
    margins = (top.probs[:, 0] / top.probs[:, 1].clamp_min(1e-30)).log()[~top.disagrees]
    if not len(margins) or not disagreement:
        return 0.0
    # A robust method's predictions are more confident than the noisy labels warrant, so the cutoff is higher.
    cutoff = 0.25 + 0.2 * ramp(float(top.confidence.mean()) - (1 - disagreement), 0.04, 0.12)
    second = disagreement - int((margins < cutoff * margins.median()).sum()) / len(top.probs)
    # It counts only where noise explains much of the disagreement.
    return ramp(anchor_rate / disagreement, 0.35, 0.5) * max(second - anchor_rate, 0.0)


def ramp(value: float, low: float, high: float) -> float:
    """0 up to ``low``, 1 from ``high``, and linear between."""
    return min(max((value - low) / (high - low), 0.0), 1.0)
