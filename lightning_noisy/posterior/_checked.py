"""Labels that someone has checked, and the noise rate that a random sample of them gives."""

from typing import NamedTuple, Self

from torch import Tensor

from lightning_noisy.posterior._intervals import Share, estimate_share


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


def verified_rate(checked: Checked, labels: Tensor, chances: Tensor, seen: Tensor) -> Share | None:
    """The share of wrong labels, given each one's chance of being wrong where ``seen``. Negative labels are none."""
    rows, truth, _ = checked.where(checked.verified & (labels[checked.rows] >= 0))
    if not len(rows):
        return None
    guesses = chances[rows] if seen[rows].all() else None
    return estimate_share(truth != labels[rows], guesses, float(chances[seen].mean()), int((labels >= 0).sum()))
