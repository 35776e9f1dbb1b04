"""The share of wrong labels that a selection method goes by."""

import torch
from torch import Tensor

from lightning_noisy._checks import check_rate
from lightning_noisy.core import Part, Step, saved
from lightning_noisy.estimation._positions import from_transition
from lightning_noisy.parts._position_tracker import PositionTracker
from lightning_noisy.parts._tracking import NoiseTracker


class _LabelRates(PositionTracker):
    #: As of the last epoch's end: the share of all positions that are wrong, and that of each label's.
    overall: float = saved("overall", 0.0)
    by_label: Tensor | None = saved("by_label")

    def update(self) -> None:
        if (transition := self.settled_transition()) is not None:
            noise = from_transition(transition, self.shares)
            self.overall, self.by_label = noise.rate, noise.wrong_shares()


class NoiseRate(Part):
    """A method's ``noise_rate`` argument: a number, or ``"auto"`` to follow a :class:`NoiseTracker`."""

    def __init__(self, given: float | str) -> None:
        self._given = None if isinstance(given, str) and given == "auto" else check_rate(given, "noise_rate")
        self._tracker = NoiseTracker().saved_as("tracker").only_for("examples") if self._given is None else None
        self._positions = _LabelRates().saved_as("positions")

    @property
    def value(self) -> float:
        """The given rate, or the current estimate: 0 during the first epoch."""
        if self.per_position and self._given is None:
            return self._positions.overall
        if self._tracker is None or (estimate := self._tracker._inherited or self._tracker._fitted) is None:
            return self._given or 0.0
        return min(estimate["rate"], 0.95)

    def by_label(self, rate: float) -> Tensor:
        """With labels per token or pixel: a share of all positions, dealt to the labels as their mistakes are."""
        own = self._positions
        if own.by_label is None or own.overall <= 0:
            return torch.full_like(own.shares, rate)
        return (own.by_label * (rate / own.overall)).clamp_max(max(rate, 0.5))

    def record(self, step: Step) -> None:
        if self.per_position:
            self._positions.record(step)
        elif self._tracker is not None:
            self._tracker.record(step)

    def update(self) -> None:
        if self.per_position:
            self._positions.update()
        elif self._tracker is not None:
            self._tracker.update()
