"""95% intervals for a share: of independent rows, with or without a prediction to help, and of clustered ones."""

import math
from typing import NamedTuple

from torch import Tensor

# The normal quantile, and its rounding, with which the constants of the plausible range were fitted.
_Z, _ROUNDED_Z = 1.959964, 1.96


def sampling_error(rate: float, size: int) -> float:
    """Half the width of the normal interval. It stays above 0 at a rate of 0."""
    return _ROUNDED_Z * math.sqrt(max(rate * (1 - rate), 1 / size) / size)


class Share(NamedTuple):
    """An estimate, and its 95% confidence interval."""

    value: float
    interval: tuple[float, float]


def estimate_share(
    outcomes: Tensor,
    guesses: Tensor | None = None,
    mean_guess: float = 0.0,
    population: float = math.inf,
    cost: float = 1.0,
) -> Share:
    """From the bool outcomes of a random sample: Wilson's interval, about the regression estimate.

    Args:
        outcomes: Of the sample.
        guesses: Any prediction of them that has not seen them. The better it is, the larger the sample counts as.
        mean_guess: Its mean over the whole population.
        population: The number of rows that the sample was drawn from.
        cost: What the variance is multiplied by, for a further source of error.
    """
    size = len(outcomes)
    found = int(outcomes.sum())
    value = found / size
    unexplained = 1.0
    if guesses is not None and size >= 10:
        x, y = guesses.double() - guesses.double().mean(), outcomes.double() - value
        slope = min(max(float(x @ y / (x @ x + 1e-3)), 0.0), 2.0)
        # As if two more outcomes had been missed: a few lucky guesses must not narrow the interval.
        unexplained = (float((y - slope * x).square().sum()) * (size + 2) / (size - 2) + 2) / (float(y @ y) + 2)
        if unexplained < 1:
            value += slope * (mean_guess - float(guesses.double().mean()))
    least, most = found / population, 1 - (size - found) / population
    value = min(max(value, least), most)
    low, high = wilson(value, cost * _Z**2 * min(unexplained, 1.0) * (1 - size / population) / size)
    # Wilson's bounds are too tight where one outcome came up to three times (Brown, Cai and DasGupta, 2001).
    if min(found, size - found) <= 3:
        low, high = min(low, _exact_low(found, size)), max(high, 1 - _exact_low(size - found, size))
    return Share(value, (min(max(low, least), value), max(min(high, most), value)))


def wilson(value: float, spread: float) -> tuple[float, float]:
    """The interval about a share. ``spread`` is the square of the normal quantile, over the sample's size."""
    centre, half = value + spread / 2, math.sqrt(spread * value * (1 - value) + spread**2 / 4)
    return (centre - half) / (1 + spread), (centre + half) / (1 + spread)


def _exact_low(found: int, size: int) -> float:
    """The exact binomial bound. If all were found, the other bound is 1 and needs none of the 5%."""
    from scipy.special import betaincinv

    return float(betaincinv(found, size - found + 1, 0.05 if found == size else 0.025)) if found else 0.0


def clustered_interval(wrong: Tensor, sizes: Tensor) -> tuple[float, float]:
    """A 95% interval for the share of wrong positions, given each random example's wrong and labelled ones.

    Mistakes come in spans and objects, so positions are not independent. This is the exact binomial interval at the
    sample size that the spread between the examples implies (Korn and Graubard, 1998).
    """
    from scipy import stats

    count, total = len(sizes), float(sizes.sum())
    rate = float(wrong.sum()) / total
    effective = float(count)
    if count > 1 and (spread := float((wrong - rate * sizes).square().sum())) > 0:
        variance = count / (count - 1) * spread / total**2
        effective = min(rate * (1 - rate) / variance * (_ROUNDED_Z / stats.t.ppf(0.975, count - 1)) ** 2, total)
    hits, misses = rate * effective, (1 - rate) * effective
    low = float(stats.beta.ppf(0.025, hits, misses + 1)) if hits else 0.0
    return low, float(stats.beta.ppf(0.975, hits + 1, misses)) if misses else 1.0
