"""A few labels kept from the network, which show what it has learned and what it has only memorised."""

import math

import torch
from torch import Tensor

from lightning_noisy.core import Part, Run, saved
from lightning_noisy.estimation import ramp

_MOST_SHARE = 0.05
# Disputed labels among them: enough to measure their share to 4% of itself, and too few to measure it to a quarter.
_ENOUGH_DISPUTES, _FEWEST_DISPUTES = 600, 20
# Multiples of the golden ratio spread any run of ids evenly.
_GOLDEN, _PERIOD = 2654435769, 1 << 32
_GRID = [(first / 4, second / 4) for first in range(6) for second in range(7)]
_PRIOR_SPREAD = 0.4


class WithheldLabels(Part):
    """Chooses the rows by their ids alone, so that every rank and every resumed fit agrees."""

    #: The share of the rows whose labels are withheld.
    share: float = saved("share", 0.0)
    #: The most that the network has yet memorised, as a share of the labels that it would otherwise dispute.
    memorised: float = saved("most_memorised", 0.0)
    #: From 0 to 1, how sure it is that the network is now a better model than the probe.
    outgrown: float = saved("outgrown", 1.0)
    #: Whether the network's gains have become mostly memorisation.
    stalled: bool = saved("stalled", False)
    # Its lead over the probe on the withheld labels and on the trained ones, from the second epoch on.
    _leads: tuple[tuple[float, float], ...] = saved("both_leads", ())

    def __init__(self) -> None:
        self._listed: Tensor | None = None

    def begin_steps(self, run: Run) -> None:
        self._listed = self.holds(torch.arange(run.num_examples, device=run.device)) if self.share else None

    def begin_epoch(self, run: Run) -> None:
        if self._listed is None:
            self.begin_steps(run)

    def among(self, ids: Tensor) -> Tensor | None:
        """As :meth:`holds`, in one operation, for a step's rows; ``None`` while none is withheld."""
        return self._listed.index_select(0, ids) if self.share and self._listed is not None else None

    @property
    def is_behind(self) -> bool:
        """Whether the probe fits more of the withheld labels than the network now does."""
        return bool(self._leads) and self._leads[-1][0] < 0

    def holds(self, ids: Tensor) -> Tensor:
        return (ids + 1) * _GOLDEN % _PERIOD < int(self.share * _PERIOD)

    def begin(self, disputes: float) -> None:
        """Given how many labels are disputed in all: only if the rows would hold enough to measure anything."""
        if not self.share and _MOST_SHARE * disputes >= _FEWEST_DISPUTES:
            self.share = min(_MOST_SHARE, _ENOUGH_DISPUTES / disputes)

    def measure(self, withheld: Tensor, trained: Tensor) -> None:
        """Each is ``[2, n]``: whether the probe disputes a row's label, and whether the network now does."""
        (lead, error), (apparent_lead, _) = lead_of(withheld), lead_of(trained)
        disputed = max(int(withheld[1].sum()), 1) / withheld.shape[1]
        self.memorised = max(self.memorised, min((apparent_lead - lead - error) / disputed, 1.0))
        self._leads += ((lead, apparent_lead),)
        self.stalled = self.stalled or self._has_stalled(error)
        self.outgrown = ramp(lead / error, 1.5, 3.0)

    def _has_stalled(self, error: float) -> bool:
        """Over the run's second half it got worse on the withheld labels, or gained under half of what it seemed to."""
        (real, apparent), half = zip(*self._leads, strict=True), (len(self._leads) + 1) // 2 - 2
        # One that fits its own labels less well than the probe predicts them has yet to start, as on a plateau.
        if half < 0 or apparent[-1] < 0:
            return False
        harmed = real.index(max(real)) <= half and real[-1] + error < max(real)
        return harmed or real[-1] - real[half] + error < (apparent[-1] - apparent[half]) / 2


def lead_of(disputed: Tensor) -> tuple[float, float]:
    """How much less of the labels the second of two models disputes, and the standard error of that."""
    size, apart = max(disputed.shape[1], 1), int((disputed[0] != disputed[1]).sum())
    return int(disputed[0].sum() - disputed[1].sum()) / size, math.sqrt(apart + 1) / size


def likeliest_weights(logits: Tensor, likelihoods: Tensor, expected: tuple[float, ...]) -> tuple[float, ...]:
    """The posterior mean of the weights of two models' ``[2, n, C]`` logits, given ``[n, C]`` likelihoods of labels."""
    grid = logits.new_tensor(_GRID)
    fits = [((a * logits[0] + b * logits[1]).softmax(1) * likelihoods).sum(1).add(1e-9).log().sum() for a, b in _GRID]
    prior = -(grid - grid.new_tensor(expected)).square().sum(1) / (2 * _PRIOR_SPREAD**2)
    return tuple(((torch.stack(fits) + prior).softmax(0) @ grid).tolist())
