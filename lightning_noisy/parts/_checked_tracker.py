"""A noise tracker that also reads the fit's checked labels."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core import Run, saved
from lightning_noisy.estimation._checked import Checked, Share, misalignment, verified_rate
from lightning_noisy.estimation._noise import NoiseEstimate
from lightning_noisy.estimation._scores import chance_wrong, score_labels
from lightning_noisy.estimation._teacher import Lesson, teach
from lightning_noisy.parts._tracking import NoiseTracker


class CheckedTracker(NoiseTracker):
    """With verified rows, its rate and range are theirs: an estimate and a 95% confidence interval."""

    _checked_columns: list[Tensor] | None = saved("checked")

    def __init__(self) -> None:
        super().__init__()
        self._measured: tuple[Any, int, Share | None] = (None, 0, None)

    @property
    def estimate(self) -> NoiseEstimate | None:
        if (estimate := super().estimate) is None or (rate := self._verified_rate) is None:
            return estimate
        return replace(estimate, rate=rate.value, interval=rate.interval, caveat=self.caveat)

    @property
    def rates(self) -> tuple[float, float, float] | None:
        return super().rates if (own := self._verified_rate) is None else (own.interval[0], own.value, own.interval[1])

    @property
    def caveat(self) -> str | None:
        if (checked := self._checked) is None or self._verified_rate is None:
            return super().caveat
        return misalignment(checked, self._labels)

    def begin_training(self, run: Run) -> None:
        super().begin_training(run)
        self._read_checked(run)

    def prepare(self, run: Run) -> None:
        super().prepare(run)
        self._read_checked(run)

    def end_training(self, run: Run) -> None:
        if (checked := self._checked) is None or self._seen is None or run.fast_dev_run:
            return
        if unmet := int((self._labels[checked.rows] == NO_LABEL).sum()):
            run.warn(f"{unmet:,} of the checked rows have no given label or were never drawn, so they were not used.")
        if warning := misalignment(checked, self._labels):
            run.warn(warning)

    def _read_checked(self, run: Run) -> None:
        self._checked_columns, self._measured = None if run.checked is None else list(run.checked), (None, 0, None)

    @property
    def _checked(self) -> Checked | None:
        return None if self._checked_columns is None else Checked(*self._checked_columns).cpu()

    @property
    def _labels(self) -> Tensor:
        top, seen = self.trusted_predictions()
        return top.labels.masked_fill(~seen, NO_LABEL).cpu()

    @property
    def _verified_rate(self) -> Share | None:
        if (checked := self._checked) is None or (noise := self._noise) is None or self._seen is None:
            return None
        if (count := int(self._seen.sum())) != self._measured[1] or self._measured[0] is not self._fitted:
            chances = chance_wrong(score_labels(self._evidence, noise)[0])
            self._measured = self._fitted, count, verified_rate(checked, self._labels, chances, self._seen.cpu())
        return self._measured[2]

    def _lesson(self) -> Lesson | None:
        if (checked := self._checked) is None or (noise := self._noise) is None or self._seen is None:
            return None
        return teach(self._evidence, self._seen, noise, checked, None if self._probe is None else self._probe.taught)
