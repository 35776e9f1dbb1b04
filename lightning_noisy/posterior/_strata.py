"""Models' true accuracies and their differences, from a random sample within each of several groups of rows."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_noisy.posterior._intervals import wilson

# With this, the sequential bound is at its tightest near 40 checked rows.
_MIXTURE = 5.0


class Stratum(NamedTuple):
    """A group of rows.

    Attributes:
        predicted: ``[n, K]``, each model's class; negative if it gave none.
        labels: The given ones.
        truth: The true class of the rows in the sample, and negative elsewhere.
    """

    predicted: Tensor
    labels: Tensor
    truth: Tensor


class Estimate(NamedTuple):
    """``value`` is only a guess unless ``measured``: most of the interval then comes from strata with no sample."""

    value: float
    low: float
    high: float
    measured: bool


class Accuracies:
    """The given labels only reduce the variance: the estimates are unbiased however wrong those are."""

    def __init__(self, strata: Sequence[Stratum]) -> None:
        self._size = sum(len(stratum.labels) for stratum in strata)
        # If no label was found wrong, they may have been corrected in the data, and so have seen the answers.
        use_labels = any(((truth >= 0) & (truth != labels)).any() for _, labels, truth in strata)
        self._samples = [_Sample.of(stratum, use_labels) for stratum in strata if len(stratum.labels)]

    def estimate(self, model: int, reference: int | None = None, z: float = NormalDist().inv_cdf(0.975)) -> Estimate:
        """A model's accuracy, or its lead over another. The strata's Wilson intervals are joined as by Newcombe."""
        value = least = most = 0.0
        sampled, unknown = torch.zeros(2, dtype=torch.float64), torch.zeros(2, dtype=torch.float64)
        for sample in self._samples:
            found, guess, spread = sample.total(model, reference, z)
            value, least, most = value + guess, least + found[0], most + found[1]
            if len(sample.right):
                sampled += spread.square()
            else:
                unknown += spread
        value = min(max(value, least), most)
        below, above = (sampled.sqrt() + unknown).tolist()
        low, high = max(value - below, least), min(value + above, most)
        measured = bool(unknown.sum() <= sampled.sqrt().sum())
        return Estimate(value / self._size, low / self._size, high / self._size, measured)


class _Sample(NamedTuple):
    # [n, K] of the checked rows: whether each model is right, and that row's estimate of its accuracy on the others.
    right: Tensor
    guesses: Tensor
    # [m, K] of the unchecked rows, and each model's agreement with their labels.
    unchecked: Tensor
    agreement: Tensor

    @staticmethod
    def of(stratum: Stratum, use_labels: bool) -> "_Sample":
        predicted, labels, truth = stratum
        known = truth >= 0
        right = (predicted[known] == truth[known, None]).double()
        agrees = predicted == labels[:, None]
        agreement = agrees[~known].sum(0).double() / max(int((~known).sum()), 1)
        agrees = agrees[known].double()
        # How much likelier a prediction is to be right if the label agrees. Fitted without the row, it adds no bias.
        slopes = _others_mean(right, agrees, 0.75) - _others_mean(right, 1 - agrees, 0.25)
        guesses = right + use_labels * slopes.clamp_min(0)[:, None] * (agreement - agrees)
        return _Sample(right, guesses, predicted[~known], agreement)

    def total(self, model: int, reference: int | None, z: float) -> tuple[tuple[float, float], float, Tensor]:
        """Counted in rows: the least and most that are possible, the estimate, and its margins below and above."""

        def contrast(values: Tensor) -> Tensor:
            return values[..., model] if reference is None else values[..., model] - values[..., reference]

        count, left = len(self.right), len(self.unchecked)
        size, found = count + left, float(contrast(self.right).sum())
        undecided = left if reference is None else int(contrast(self.unchecked).count_nonzero())
        floor = 0 if reference is None else -1
        least, most = found + floor * undecided, found + undecided
        guesses = contrast(self.guesses)
        value = found + left * float(guesses.mean() if count else contrast(self.agreement))
        centre = min(max(value, least), most)
        low, high = least, most
        if count:
            # On a scale from 0 to 1, and as if two more guesses had missed, or one had named the wrong winner.
            share = (centre / size - floor) / (1 - floor)
            squares = float(guesses.var()) * count / (1 - floor) ** 2 if count > 1 else 0.0
            misses = 2 / (1 - floor)
            unexplained = (squares + misses) / (count * share * (1 - share) + misses)
            spread = z**2 * unexplained * left / size / count
            # The correction for continuity: half of what one answer can change.
            step = left / size / count / (1 - floor) / 2
            ends = wilson(max(share - step, 0), spread)[0], wilson(min(share + step, 1), spread)[1]
            low, high = (min(max(size * (floor + (1 - floor) * end), least), most) for end in ends)
        return (least, most), value, torch.tensor([centre - low, high - centre], dtype=torch.float64).clamp_min(0)


def sequential_quantile(count: int, error: float) -> float:
    """What stands for the normal quantile if one may stop after any ``count`` of rows: Robbins's normal mixture."""
    ratio = max(count, 1) / _MIXTURE
    return math.sqrt((1 + 1 / ratio) * (math.log1p(ratio) - 2 * math.log(error)))


def _others_mean(values: Tensor, weights: Tensor, prior: float) -> Tensor:
    """For each row, the weighted mean of all the others, and of two more at ``prior``."""
    sums, sizes = (values * weights).mean(1), weights.mean(1)
    return (sums.sum() - sums + 2 * prior) / (sizes.sum() - sizes + 2)
