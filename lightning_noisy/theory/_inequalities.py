"""How unlikely it is that a random quantity lies far from its mean."""

import math
from typing import Any

from torch import Tensor

from lightning_noisy._checks import as_tensor, check_count, check_range


def markov_bound(mean: float, threshold: float) -> float:
    """``P(X >= threshold) <= mean / threshold``, for any ``X >= 0``.

    >>> markov_bound(1, 4)
    0.25
    """
    return min(number(mean, "mean") / positive(threshold, "threshold"), 1.0)


def chebyshev_bound(variance: float, deviation: float) -> float:
    """``P(|X - E X| >= deviation) <= variance / deviation²``."""
    deviation = positive(deviation, "deviation")
    return min(number(variance, "variance") / deviation / deviation, 1.0)


def hoeffding_lemma_bound(t: float, low: float, high: float) -> float:
    """``E exp(t (X - E X)) <= exp(t² (high - low)² / 8)``, for ``X`` between ``low`` and ``high``."""
    low = number(low, "low", -math.inf)
    spread = number(t, "t", -math.inf) * (number(high, "high", low) - low)
    return math.exp(spread**2 / 8) if abs(spread) < 75 else math.inf


def hoeffding_bound(n: int, deviation: float, *, width: Any = 1.0, two_sided: bool = False) -> float:
    """The chance that the mean of ``n`` independent, bounded variables exceeds its expectation by ``deviation``.

    It is at most ``exp(-2 n² deviation² / Σ width²)``, and so is the chance of falling that far short.

    Args:
        n: The number of variables.
        deviation: Of the mean. For a sum, divide by ``n``.
        width: The length of the interval that the variables lie in: one number, or one for each.
        two_sided: Bound a deviation in either direction.

    >>> round(hoeffding_bound(100, 0.1), 6)
    0.135335
    """
    n = check_count(n, "n")
    widths = _lengths(width, "width")
    if len(widths) not in (1, n):
        raise ValueError(f"width has {len(widths)} values; give one, or one for each of {n} variables.")
    return _tail(float(widths.square().mean()) / n, deviation, two_sided)


def mcdiarmid_bound(differences: Any, deviation: float, *, two_sided: bool = False) -> float:
    """``P(g - E g >= deviation) <= exp(-2 deviation² / Σ differences²)``, for ``g`` of independent arguments.

    Args:
        differences: For each argument, the most that changing it alone can move ``g``.
        deviation: Of ``g`` from its expectation.
        two_sided: Bound a deviation in either direction.
    """
    return _tail(float(_lengths(differences, "differences").square().sum()), deviation, two_sided)


def number(value: Any, name: str, low: float = 0.0) -> float:
    """A finite number of at least ``low``, which may come as a tensor."""
    value = check_range(value.item() if isinstance(value, Tensor) and value.numel() == 1 else value, name, low)
    if math.isinf(value):
        raise ValueError(f"{name} must be finite, got {value}.")
    return value


def positive(value: Any, name: str) -> float:
    if (value := number(value, name, -math.inf)) <= 0:
        raise ValueError(f"{name} must be above 0, got {value:g}.")
    return value


def _lengths(values: Any, name: str) -> Tensor:
    lengths = as_tensor(values, name).detach().cpu().double().flatten()
    if not len(lengths) or not (lengths.isfinite() & (lengths >= 0)).all():
        raise ValueError(f"{name} must be finite and at least 0, got {values!r:.80}.")
    return lengths


def _tail(squares: float, deviation: float, two_sided: bool) -> float:
    deviation = number(deviation, "deviation")
    if not squares:
        return float(deviation == 0)
    return min((1 + two_sided) * math.exp(-2 * deviation * deviation / squares), 1.0)
