"""A few labels kept from the network, which show what it has learned and what it has only memorised."""

import math

import torch
from torch import Tensor

from lightning_noisy.core import Part, saved

# At most this share of the rows; fewer if they would hold more disputed labels than a measurement to 5% needs.
_MOST_SHARE, _ENOUGH_DISPUTES, _FEWEST_DISPUTES = 0.05, 400, 4
# Multiples of the golden ratio spread any run of ids evenly.
_GOLDEN, _PERIOD = 2654435769, 1 << 32
W = dict(centre=[1.0, 0.0], sd=0.4)
_GRID = torch.cartesian_prod(torch.linspace(0, 1.25, 6), torch.linspace(0, 2, 9)).tolist()


class WithheldLabels(Part):
    """Chooses the rows by their ids alone, so that every rank and every resumed fit agrees."""

    depends_on_labels = True
    #: The share of the rows whose labels are withheld now.
    share: float = saved("share", 0.0)
    #: The most that the network has yet memorised, as a share of the labels that it would otherwise dispute.
    memorised: float = saved("memorised", 0.0)
    # By how much more often the chosen rows were disputed when nothing else set them apart.
    _head_start: float | None = saved("head_start")

    def holds(self, ids: Tensor) -> Tensor:
        return (ids + 1) * _GOLDEN % _PERIOD < int(self.share * _PERIOD)

    def begin(self, disputed: Tensor, rows: Tensor, disagreement: float) -> None:
        """Once, and only if the rows would hold enough disputed labels to measure anything."""
        disputes = disagreement * len(rows)
        if self._head_start is None and _MOST_SHARE * disputes >= _FEWEST_DISPUTES:
            self.share = min(_MOST_SHARE, _ENOUGH_DISPUTES / disputes)
            withheld, trained = self._rates(disputed, rows)
            self._head_start = withheld - trained

    def measure(self, disputed: Tensor, rows: Tensor) -> None:
        """``disputed`` says for each of ``rows`` whether the network's recent predictions dispute its label."""
        withheld, trained = self._rates(disputed, rows)
        gap = withheld - trained - (self._head_start or 0.0)
        error = math.sqrt(withheld * (1 - withheld) / max(self.share * len(rows), 1))
        self.memorised = max(self.memorised, (gap - error) / max(trained + gap, 1e-9))

    def prefers(self, new: Tensor, old: Tensor) -> bool:
        """Whether one model disputes fewer of the withheld labels than another, by over a standard error."""
        return int(old.sum() - new.sum()) > math.sqrt(int((old != new).sum()))

    def _rates(self, disputed: Tensor, rows: Tensor) -> tuple[float, float]:
        held = self.holds(rows)
        withheld, trained = (int((disputed & own).sum()) / max(int(own.sum()), 1) for own in (held, ~held))
        return withheld, trained


def likeliest_weights(scores: Tensor, likelihoods: Tensor) -> list[float]:
    """The posterior mean of the weights of two models' ``[2, n, C]`` logits, given ``[n, C]`` likelihoods of labels."""
    fits = [((a * scores[0] + b * scores[1]).softmax(1) * likelihoods).sum(1).add(1e-9).log().sum() for a, b in _GRID]
    grid = scores.new_tensor(_GRID)
    prior = -(grid - grid.new_tensor(W['centre'])).square().sum(1) / (2 * W['sd'] ** 2)
    return ((torch.stack(fits) + prior).softmax(0) @ grid).tolist()
