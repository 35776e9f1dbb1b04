"""Labels that someone has checked, and the confidence intervals that a random sample of them gives."""

import math
from typing import NamedTuple, Self

from torch import Tensor

_Z = 1.959964


class Checked(NamedTuple):
    """Checked labels, by rising row.

    Attributes:
        rows: Positions in the dataset.
        labels: The true class of each; negative if it is none of the classes.
        verified: Whether the row was drawn at random.
    """

    rows: Tensor
    labels: Tensor
    verified: Tensor

    def where(self, chosen: Tensor) -> Self:
        return type(self)(*(column[chosen] for column in self))

    def cpu(self) -> Self:
        return type(self)(*(column.cpu() for column in self))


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
    size, found = len(outcomes), int(outcomes.sum())
    value, unexplained = found / size, 1.0
    if guesses is not None and size >= 10:
        x, y = guesses.double() - guesses.double().mean(), outcomes.double() - value
        slope = min(max(float(x @ y / (x @ x + 1e-3)), 0.0), 2.0)
        # As if two more outcomes had been missed: a few lucky guesses must not narrow the interval.
        unexplained = (float((y - slope * x).square().sum()) * (size + 2) / (size - 2) + 2) / (float(y @ y) + 2)
        if unexplained < 1:
            value += slope * (mean_guess - float(guesses.double().mean()))
    least, most = found / population, 1 - (size - found) / population
    value = min(max(value, least), most)
    spread = cost * _Z**2 * min(unexplained, 1.0) * (1 - size / population) / size
    centre, half = value + spread / 2, math.sqrt(spread * value * (1 - value) + spread**2 / 4)
    low, high = (centre - half) / (1 + spread), (centre + half) / (1 + spread)
    return Share(value, (min(max(low, least), value), max(min(high, most), value)))


def verified_rate(checked: Checked, labels: Tensor, chances: Tensor, seen: Tensor) -> Share | None:
    """The share of wrong labels, given each one's chance of being wrong where ``seen``. Negative labels are none."""
    rows, truth, _ = checked.where(checked.verified & (labels[checked.rows] >= 0))
    if not len(rows):
        return None
    guesses = chances[rows] if seen[rows].all() else None
    return estimate_share(truth != labels[rows], guesses, float(chances[seen].mean()), int((labels >= 0).sum()))
