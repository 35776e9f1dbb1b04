"""Whether predictions match labels by more than chance, and whether they have lost a class."""

import math
from typing import NamedTuple, Self

from torch import Tensor


def standard_error(share: float, size: float) -> float:
    """That of a share counted in ``size`` independent rows."""
    return math.sqrt(share * (1 - share) / size)


def cohens_kappa(agreement: float, chance: float) -> float:
    """An agreement rescaled so that chance is 0 and a perfect one is 1. It is at most 0 if chance is perfect too.

    >>> cohens_kappa(0.75, 0.5)
    0.5
    """
    return (agreement - chance) / max(1 - chance, 1e-9)


class Agreement(NamedTuple):
    """How often two labellings of the same rows match.

    Attributes:
        observed: The share of the rows on which they do.
        chance: That share if they were unrelated, and each kept its classes' shares.
        size: The number of rows.
    """

    observed: float
    chance: float
    size: int

    @classmethod
    def of(cls, first: Tensor, second: Tensor, num_classes: int) -> Self:
        """From two vectors of class numbers."""
        size = len(first)
        shares = [classes.bincount(minlength=num_classes) / size for classes in (first, second)]
        return cls(1 - float((first != second).float().mean()), float(shares[0] @ shares[1]), size)

    @property
    def kappa(self) -> float:
        return cohens_kappa(self.observed, self.chance)

    @property
    def kappa_error(self) -> float:
        """The standard error of :attr:`kappa` between unrelated labellings."""
        chance = min(self.chance, 1 - 1e-6)
        return standard_error(chance, self.size) / (1 - chance)

    def is_at_chance(self, kappa: float = 0.05) -> bool:
        """Whether Cohen's kappa is under this."""
        return self.kappa < kappa


def lost_classes(found: Tensor, given: Tensor, factor: float | Tensor = 10, least: float = 5) -> list[int]:
    """The classes that are never found, or ``factor`` times more seldom than they are given.

    Args:
        found: For each class, how often it is predicted, predicted rightly or selected.
        given: How often it is the label.
        factor: See above.
        least: A class with fewer labels than this is never listed.

    >>> import torch
    >>> lost_classes(torch.tensor([95, 2, 0]), torch.tensor([60, 33, 4]))
    [1]
    """
    return (((found == 0) | (factor * found < given)) & (given >= least)).nonzero()[:, 0].tolist()
