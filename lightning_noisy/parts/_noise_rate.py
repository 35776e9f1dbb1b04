"""The share of wrong labels that a selection method goes by."""

import torch
from torch import Tensor

from lightning_noisy._checks import check_rate
from lightning_noisy.core import Part, Run, Step, saved
from lightning_noisy.parts._fit_posterior import FitPosterior
from lightning_noisy.parts._position_tracker import PositionTracker
from lightning_noisy.posterior import from_transition


class _LabelRates(PositionTracker):
    #: As of the last epoch's end: the share of all positions that are wrong, and that of each label's.
    overall: float = saved("overall", 0.0)
    by_label: Tensor | None = saved("by_label")

    def update(self) -> None:
        if (transition := self.settled_transition()) is not None:
            noise = from_transition(transition, self.shares)
            self.overall, self.by_label = noise.rate, noise.wrong_shares()


class NoiseRate(Part):
    """A method's ``noise_rate`` argument: a number, or ``"auto"`` to follow the :class:`FitPosterior`."""

    # As of the last update.
    _estimated: float | None = saved("estimated")

    def __init__(self, given: float | str) -> None:
        self._given = None if isinstance(given, str) and given == "auto" else check_rate(given, "noise_rate")
        self._tracker = FitPosterior().saved_as("tracker") if self._given is None else None
        self._positions = _LabelRates().saved_as("positions")

    @property
    def value(self) -> float:
        """The given rate, or the current estimate: 0 during the first epoch."""
        if self.per_position and self._given is None:
            return self._positions.overall
        return (self._estimated if self._given is None else self._given) or 0.0

    def begin_training(self, run: Run) -> None:
        if self._estimated is None and not self.per_position:
            self.update()

    def by_label(self, rate: float) -> Tensor:
        """With labels per token or pixel: a share of all positions, dealt to the labels as their mistakes are."""
        rates = self._positions
        if rates.by_label is None or rates.overall <= 0:
            return torch.full_like(rates.shares, rate)
        return (rates.by_label * (rate / rates.overall)).clamp_max(max(rate, 0.5))

    def record(self, step: Step) -> None:
        if self.per_position:
            self._positions.record(step)

    def update(self) -> None:
        if self.per_position:
            self._positions.update()
        elif self._tracker is not None and (rate := self._tracker.model_rate) is not None:
            self._estimated = min(rate, 0.95)
