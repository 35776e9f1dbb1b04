"""Labels that someone has checked, and the noise rate that a random sample of them gives."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lightning_noisy.posterior._intervals import Share, estimate_share

# No chance is taken for nearer than this to 0 or 1, and no end of a range for nearer than this to its rate. So one
# surprising row, which may be the reviewer's own slip, cannot overturn the model.
_LEEWAY = 0.02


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


def verified_rate(checked: Checked, labels: Tensor, chances: Tensor, seen: Tensor, prior: Share) -> Share | None:
    """The share of wrong labels, given each one's chance of being wrong where ``seen``. Negative labels are none.

    The estimate starts at ``prior``, the model's rate with its plausible range, and moves as the sample grows. The
    interval is the sample's alone, stretched to hold the estimate, so it is valid however wrong the model is.
    """
    labelled = labels >= 0
    rows, truth, _ = checked.where(checked.verified & labelled[checked.rows])
    if not len(rows):
        return None
    wrong, size = truth != labels[rows], int(labelled.sum())
    guesses = chances[rows] if seen[rows].all() else None
    low, high = estimate_share(wrong, guesses, float(chances[seen].mean()), size).interval
    chances = chances.where(seen, prior.value)
    others = chances[labelled.index_fill(0, rows, False)]
    rest = _posterior_median(wrong, chances[rows], others, prior) if len(others) else 0.0
    rate = (int(wrong.sum()) + rest * len(others)) / size
    return Share(rate, (min(low, rate), max(high, rate)))


def _posterior_median(wrong: Tensor, chances: Tensor, others: Tensor, prior: Share) -> float:
    """The rate among the other rows, if all the log-odds are off by one unknown amount.

    So a wrong label that the model had suspected is no surprise. With many rows, the amount is that at which the
    sample's chances add up to its mistakes, which is right for all rows whatever the chances are worth.
    """
    shifts = torch.linspace(-12, 12, 241, dtype=torch.float64)[:, None]
    others = others.sort().values[torch.linspace(0, len(others) - 1, 500, dtype=torch.float64).round().long()]
    rates = (others.logit(_LEEWAY) + shifts).sigmoid().mean(1)
    rates[0], rates[-1] = 0, 1
    signs, middles = 2 * wrong.double() - 1, (shifts[1:] + shifts[:-1])[:, 0] / 2
    logits = chances.logit(_LEEWAY)
    likelihood = torch.stack([logsigmoid(signs * (logits + shift)).sum() for shift in middles]).softmax(0)
    # Each side's prior is Cauchy, with the range's end two scales out. Its tail allows for mistakes that were learned.
    rate, (low, high) = prior
    scales = torch.where(rates < rate, rate - low, high - rate).clamp_min(_LEEWAY) / 2
    angles = ((rates - rate) / scales).atan()
    below = angles / torch.where(angles < 0, -angles[0], angles[-1]).clamp_min(1e-12)
    mass = torch.cat([rates[:1], (below.diff() * likelihood).cumsum(0)])
    return float(np.interp(float(mass[-1]) / 2, mass, rates))
