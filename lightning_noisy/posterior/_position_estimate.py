"""From predictions per token or pixel to an estimate of the noise, whether a fit made them or they were given.

``shares`` are those of the labels, and ``confusions`` the two at the first and at the fourth power.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_noisy._checks import listed_classes
from lightning_noisy.estimation import NoiseEstimate, lost_classes
from lightning_noisy.posterior._positions import (
    PositionNoise,
    from_confusion,
    from_transition,
    learned,
    separation,
    sureness,
    with_missing_rates,
)

#: The pixels of each picture that enter the sums.
SUMMED_PIXELS = 1024
#: The network's confidence in the small classes at their labels, less that elsewhere: once it has learned them, and
#: once it has memorised them. On Wikigold and BC5CDR the flags were best at the first.
LEARNED, MEMORISED = 0.6, 0.93
# A class is small if it has under this share of the commonest's positions.
_SMALL = 0.5
# These widen the range, as shares of the small classes' positions: downward by the most that looked like noise on
# clean labels, and upward by the most that went unseen on labels made with a dictionary.
_OWN_MISTAKES, _HIDDEN = 0.25, 0.5

_UNAIDED = (
    "The rate is hard to tell. Labels per token or pixel are soon memorised, which hides mistakes, above all regular "
    "ones such as a dictionary's; and the network's own mistakes at outlines and on small classes look like noise."
)
_UNLEARNED = "The network has not yet learned the smaller classes, so most of what it disputes is its own mistake. "


def stride_for(grid: Sequence[int], most: int) -> int:
    """The least step down and across that leaves at most so many pixels of a picture, or of a volume's slice."""
    stride = 1
    while len(grid) > 1 and math.prod(-(-size // stride) for size in grid[-2:]) > most:
        stride += 1
    return stride


def small_classes(shares: Tensor) -> Tensor:
    """Marks the classes that are far rarer than the commonest; all, if none is."""
    small = shares < _SMALL * shares.max()
    return small | ~(small & (shares > 0)).any()


def background_of(shares: Tensor) -> int | None:
    """The label that most positions have, if one does."""
    return int(shares.argmax()) if shares.max() > 0.5 else None


def balanced(probs: Tensor, shares: Tensor) -> Tensor:
    """Predictions with half of the labels' imbalance, on a log scale, taken out."""
    # A class that has no label is not favoured for it.
    probs = probs * shares.where(shares > 0, 1).clamp_min(1e-4 / len(shares)).rsqrt()
    return probs / probs.sum(-1, keepdim=True).clamp_min(1e-30)


def position_sums(probs: Tensor, labels: Tensor, valid: Tensor, shares: Tensor) -> Tensor:
    """``[2C + 1, C]``: the two confusions, and the summed confidence in the small classes, with a column per label."""
    size = len(shares)
    probs = probs.reshape(-1, size)
    confidence = (balanced(probs, shares) * small_classes(shares)).amax(1, keepdim=True)
    columns = torch.cat([probs, probs.square().square(), confidence], 1) * valid.reshape(-1, 1)
    return columns.new_zeros(size, 2 * size + 1).index_add_(0, labels.flatten(), columns).T


def read_sums(sums: Tensor, shares: Tensor) -> tuple[Tensor, float]:
    """The confusions, and the confidence that :data:`LEARNED` and :data:`MEMORISED` are levels of."""
    size, small = len(shares), small_classes(shares)
    counts = sums[:size].sum(0)
    at_labels, elsewhere = (
        float(sums[-1][labels].sum() / counts[labels].sum().clamp_min(1e-12)) for labels in (small, ~small)
    )
    confidence = at_labels - elsewhere
    if not (counts * ~small).any():
        # With no large class to compare with, the classes are learned at a confidence well above a guess's.
        confidence = 1 - (1 - LEARNED) * (1 - at_labels) / (1 - max(1 / size + 0.3, 0.5))
    return sums[:-1].view(2, size, size), confidence


def tells_apart(confusions: Tensor) -> bool:
    """Whether the network tells every class that has labels from the others."""
    return bool((sureness(separation(confusions[0])) > 0)[confusions[0].sum(0) > 0].all())


def unlearned_classes(confusions: Tensor) -> list[int]:
    """Those that have labels, and are hardly predicted where those are."""
    # A column's probabilities sum to its count only up to rounding, so half a label stands for one.
    return lost_classes(confusions[0].diagonal(), confusions[0].sum(0), least=0.5)


class PositionEstimator(NamedTuple):
    """Reads confusions. ``missing`` has each class's known share left unmarked, and a mask of the background."""

    shares: Tensor
    missing: tuple[Tensor, Tensor] | None = None

    def noise(self, confusions: Tensor, power: int = 1, *, if_apart: bool = False) -> PositionNoise:
        """``if_apart`` puts a class's disputes down to the labels only as far as it is told from the others."""
        belief = sureness(separation(confusions[0])).square() if if_apart else (learned(confusions[0]) > 0).float()
        noise = from_confusion(confusions[power], belief, self.shares)
        if self.missing is None:
            return noise
        return from_transition(with_missing_rates(noise.transition, *self.missing), self.shares)

    def estimate(
        self, noise: PositionNoise, trusted: Tensor, latest: Tensor, confidence: float, names: Sequence[str] | None
    ) -> NoiseEstimate:
        """``noise`` with its plausible range. The rate and the counts are of labelled positions, as shares."""
        sure, doubted = self.noise(trusted).rate, self.noise(trusted, 0).rate
        floor = self.noise(latest, if_apart=True).rate
        marked = float(self.shares @ small_classes(self.shares).float())
        low = max(min(floor, noise.rate) - _OWN_MISTAKES * marked, 0.0)
        high = min(max(doubted, sure) + _HIDDEN * marked, 1.0)
        caveat = _UNLEARNED * (confidence < LEARNED) + _UNAIDED
        if unlearned := unlearned_classes(trusted):
            caveat += (
                f" Class {listed_classes(unlearned, names)} is hardly predicted, so its labels are taken to be right."
            )
        transition, true, given = noise.transition.cpu(), noise.shares.cpu(), self.shares.cpu()
        return NoiseEstimate(noise.rate, (low, high), sure, floor, doubted, transition, true, given, caveat)


def misnumbered(joint: Tensor, names: Sequence[str] | None) -> str | None:
    """A warning if counts ``[true, given]`` seem to number the classes in two ways. Unmarked ones do not suggest it."""
    background = joint.sum(0).argmax()
    joint = joint.clone()
    # If the commonest label is mostly one other class, a mask has been inverted.
    if 2 * joint[background, background] > joint[:, background].max():
        joint[:, background] = 0
        joint[background] = 0
    most, labels = joint.max(1)
    if not (swapped := ((most >= 20) & (most > 4 * joint.diagonal())).nonzero()[:, 0].tolist()):
        return None
    true, given = (listed_classes([number], names) for number in (swapped[0], int(labels[swapped[0]])))
    return (
        f"Most of what the verified examples call class {true} is labelled {given}. If that is not so, their classes "
        "are numbered or named otherwise than the dataset's, and they mislead both the rates and any training."
    )
