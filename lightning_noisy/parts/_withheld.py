"""A few labels kept from the network, which show what it has learned and what it has only memorised."""

import math

import torch
from torch import Tensor

from lightning_noisy.core import Part, saved

# At most this share of the rows; fewer if they would hold more disputed labels than a measurement to 5% needs.
_MOST_SHARE, _ENOUGH_DISPUTES, _FEWEST_DISPUTES = 0.05, 600, 20
# Multiples of the golden ratio spread any run of ids evenly.
_GOLDEN, _PERIOD = 2654435769, 1 << 32
_GRID = torch.cartesian_prod(torch.linspace(0, 1.25, 6), torch.linspace(0, 1.5, 7)).tolist()
W = dict(sd=0.4, z=2.0, zp=1.0)


class WithheldLabels(Part):
    """Chooses the rows by their ids alone, so that every rank and every resumed fit agrees."""

    depends_on_labels = True
    #: The share of the rows whose labels are withheld.
    share: float = saved("share", 0.0)
    #: The most that the network has yet memorised, as a share of the labels that it would otherwise dispute.
    memorised: float = saved("memorised", 0.0)

    def holds(self, ids: Tensor) -> Tensor:
        return (ids + 1) * _GOLDEN % _PERIOD < int(self.share * _PERIOD)

    def begin(self, disputes: float) -> None:
        """Given how many labels are disputed in all: only if the rows would hold enough to measure anything."""
        if not self.share and _MOST_SHARE * disputes >= _FEWEST_DISPUTES:
            self.share = min(_MOST_SHARE, _ENOUGH_DISPUTES / disputes)

    def measure(self, withheld: Tensor, trained: Tensor) -> None:
        """Each is ``[2, n]``: whether a fixed model disputes a row's label, and whether the network now does."""
        (lead, error), (memorising_lead, _) = lead_of(withheld), lead_of(trained)
        disputed = max(float(withheld[1].float().mean()), 1e-9)
        self.memorised = max(self.memorised, min((memorising_lead - lead - W["z"] * error) / disputed, 1.0))


def lead_of(disputed: Tensor) -> tuple[float, float]:
    """How much less of the labels the second of two models disputes, and the standard error of that."""
    size = max(disputed.shape[1], 1)
    return int(disputed[0].sum() - disputed[1].sum()) / size, math.sqrt(int((disputed[0] != disputed[1]).sum()) + 1) / size


def likeliest_weights(scores: Tensor, likelihoods: Tensor, centre: tuple[float, float]) -> tuple[float, ...]:
    """The posterior mean of the weights of two models' ``[2, n, C]`` logits, given ``[n, C]`` likelihoods of labels."""
    fits = [((a * scores[0] + b * scores[1]).softmax(1) * likelihoods).sum(1).add(1e-9).log().sum() for a, b in _GRID]
    grid = scores.new_tensor(_GRID)
    prior = -(grid - grid.new_tensor(centre)).square().sum(1) / (2 * W["sd"] ** 2)
    return tuple(((torch.stack(fits) + prior).softmax(0) @ grid).tolist())
