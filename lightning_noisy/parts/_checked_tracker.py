"""A noise tracker that also reads the fit's checked labels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core import Run, saved
from lightning_noisy.estimation import NoiseEstimate
from lightning_noisy.parts._tracking import NoiseTracker
from lightning_noisy.posterior import (
    Checked,
    Crowd,
    Share,
    TaughtPosterior,
    chance_wrong,
    score_labels,
    taught_posterior,
    verified_rate,
    vet,
)


class CheckedTracker(NoiseTracker):
    """With verified rows, its rate and range are theirs: an estimate and a 95% confidence interval."""

    _checked_columns: list[Tensor] | None = saved("checked")

    def __init__(self) -> None:
        super().__init__()
        self._measured: tuple[Any, int, tuple[Share | None, str | None]] | None = None
        #: If each label is a consensus: gives the fit to all the answers.
        self.crowd: Callable[[], Crowd] | None = None

    @property
    def estimate(self) -> NoiseEstimate | None:
        if (estimate := super().estimate) is None or (rate := self._verdict[0]) is None:
            return estimate
        return replace(estimate, rate=rate.value, interval=rate.interval, caveat=self.caveat)

    @property
    def rates(self) -> tuple[float, float, float] | None:
        if (rate := self._verdict[0]) is None:
            return super().rates
        return rate.interval[0], rate.value, rate.interval[1]

    @property
    def caveat(self) -> str | None:
        rate, warning = self._verdict
        return " ".join(filter(None, [warning, self.model_caveat if rate is None else None])) or None

    def begin_training(self, run: Run) -> None:
        super().begin_training(run)
        self._read_checked(run)

    def prepare(self, run: Run) -> None:
        super().prepare(run)
        self._read_checked(run)

    def end_training(self, run: Run) -> None:
        if (checked := self.checked) is None or self.seen is None or run.fast_dev_run:
            return
        if unmet := int((self._labels[checked.rows] == NO_LABEL).sum()):
            run.warn(f"{unmet:,} of the checked rows have no given label or were never drawn, so they were not used.")
        if warning := self._verdict[1]:
            run.warn(warning)

    def _read_checked(self, run: Run) -> None:
        self._checked_columns = None if run.checked is None else list(run.checked)
        self._measured = None

    @property
    def checked(self) -> Checked | None:
        return None if self._checked_columns is None else Checked(*self._checked_columns).cpu()

    @property
    def _labels(self) -> Tensor:
        top, seen = self.trusted_predictions()
        return top.labels.masked_fill(~seen, NO_LABEL).cpu()

    @property
    def _verdict(self) -> tuple[Share | None, str | None]:
        """The verified rate, and a warning about the checked labels."""
        if (checked := self.checked) is None or (noise := self.noise_model) is None or self.seen is None:
            return None, None
        seen = self.seen.cpu()
        if self._measured is None or self._measured[0] is not self._fitted or self._measured[1] != int(seen.sum()):
            scores, others, _ = score_labels(self.evidence, noise)
            labels = self._labels
            checked, _, warning = vet(checked, labels, chances := chance_wrong(scores), others, seen)
            low, rate, high = cast(tuple[float, float, float], super().rates)
            measured = verified_rate(checked, labels, chances, seen, Share(rate, (low, high)))
            self._measured = self._fitted, int(seen.sum()), (measured, warning)
        return self._measured[2]

    def taught_posterior(self) -> TaughtPosterior | None:
        """Every row's posterior as the checked labels revise it; ``None`` if there are none to go by."""
        if (checked := self.checked) is None or (noise := self.noise_model) is None or self.seen is None:
            return None
        taught = None if self.probe is None else self.probe.taught
        crowd = None if self.crowd is None else self.crowd().scores
        return taught_posterior(self.evidence, self.seen, noise, checked, taught, crowd)
