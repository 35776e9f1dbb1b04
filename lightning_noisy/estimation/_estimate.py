"""The noise estimate as users see it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_noisy.noise import normalise_rows


@dataclass(frozen=True)
class NoiseEstimate:
    """What the predictions say about the labels.

    Attributes:
        rate: The estimated share of wrong labels.
        interval: A plausible range for it. Labelling mistakes that gather on hard examples cannot be told from
            the network's own mistakes, and put the truth near the upper end.
        anchor_rate: The share of disputed labels in the more confident half of each predicted class.
        floor: That share, extrapolated to the very surest predictions.
        disagreement: The share of labels that the predictions disagree with.
        transition: ``T[i, j] = P(noisy = j | clean = i)``.
        class_counts: Examples predicted to be of each class.
        label_counts: Examples that carry each label.
        caveat: A few sentences if the predictions say too little about the rate, and otherwise ``None``.
    """

    rate: float
    interval: tuple[float, float]
    anchor_rate: float
    floor: float
    disagreement: float
    transition: Tensor
    class_counts: Tensor
    label_counts: Tensor
    caveat: str | None = None

    @property
    def smoothed_transition(self) -> Tensor:
        """T pulled towards symmetric noise where counts are thin, so that no entry is zero."""
        return smoothed(self.transition, self.class_counts, self.rate)


def smoothed(transition: Tensor, class_counts: Tensor, rate: float) -> Tensor:
    prior = torch.full_like(transition, rate / (len(transition) - 1)).fill_diagonal_(1 - rate) + 1e-5
    return normalise_rows(transition * class_counts[:, None] / 2 + 20 * prior)


def ramp(value: float, low: float, high: float) -> float:
    """0 up to ``low``, 1 from ``high``, and linear between."""
    return min(max((value - low) / (high - low), 0.0), 1.0)
