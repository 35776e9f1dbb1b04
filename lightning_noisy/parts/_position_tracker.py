"""Estimating the noise in labels per token or pixel, from sums that need no position to keep its place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_noisy._checks import listed_classes
from lightning_noisy.core import ManagedPart, Run, Step, saved
from lightning_noisy.estimation import NoiseEstimate
from lightning_noisy.parts._position_checks import PositionChecks
from lightning_noisy.posterior import (
    LEARNED,
    MEMORISED,
    SUMMED_PIXELS,
    PositionEstimator,
    PositionNoise,
    background_of,
    from_counts,
    from_transition,
    learned,
    pooled_missing_rates,
    position_sums,
    read_sums,
    separation,
    small_classes,
    stride_for,
    tells_apart,
    unlearned_classes,
    with_missing_rates,
    within_shares,
    working_transition,
)

# The running confusion remembers this share of an epoch, within these numbers of steps.
_MEMORY, _STEPS = 0.3, (4, 200)
# Once the network has learned the small classes, this share of their labels may belong to some that it has not.
_LAGGING = 0.1

_BY_AREA = "The share left unmarked comes from the areas in the checked masks, which crops distort. It is rough."


class Sample(NamedTuple):
    """A step's positions at a stride, each ``[B, ...]``. ``probs`` has the classes last."""

    probs: Tensor
    labels: Tensor
    valid: Tensor
    stride: int

    @classmethod
    def of(cls, step: Step, most: int) -> "Sample":
        assert step.positions is not None
        stride = stride_for(step.positions.shape[1:], most)
        columns = (step.unweighted.logits.detach(), step.labels, step.valid)
        logits, labels, valid = (step.positions.sample(column, stride) for column in columns)
        # With the classes first, the softmax of a few classes is several times as fast on a CPU.
        probs = logits.movedim(-1, 0).softmax(0).movedim(0, -1)
        return cls(probs.float().nan_to_num(), labels, valid, stride)


class PositionTracker(ManagedPart):
    """Sums the predictions by label, over the global batch of each step. Its state does not grow with the dataset.

    Assign it to an attribute, and call :meth:`record` from ``observe``.

    Args:
        resisted: Whether its owner keeps the network from memorising, so that the latest epoch is the best.
    """

    depends_on_labels = True
    #: Whether the estimate is final, since the network has learned the classes and goes on to memorise.
    settled: bool = saved("settled", False)
    #: Whether the network has the labels by heart, and says nothing more about them.
    memorised: bool = saved("memorised", False)
    #: ``[C]``: the share of each label.
    shares: Tensor = saved("shares")
    _recent: Tensor = saved("recent")
    _steps: int = saved("steps", 0)
    # This epoch's confusions at the first and the fourth power, and its summed confidence by label.
    _sums: Tensor = saved("sums")
    # Those two confusions, of the epoch that the estimate rests on.
    _trusted: Tensor | None = saved("trusted")
    #: Those of the last epoch. Each epoch's end gives a new tensor.
    latest_confusions: Tensor | None = saved("latest")
    _confidence: float = saved("confidence", 0.0)
    _corrected: bool = saved("corrected", False)
    _background: int | None = saved("background")
    _given_rates: Tensor | None = saved("given_rates")
    # Each class's share left unmarked, if that is given or counted.
    _missing: Tensor | None = saved("missing")

    def __init__(self, resisted: bool = False) -> None:
        self.only_for("positions")
        self.checks = PositionChecks().saved_as("checks")
        self._resisted = resisted
        self._horizon = float(_STEPS[1])
        self._names: Sequence[str] | None = None

    @property
    def background(self) -> int | None:
        """The class of what is not marked: the one given, or else a label that most positions have."""
        if self._background is not None or self.shares is None:
            return self._background
        return background_of(self.shares)

    @property
    def noise(self) -> PositionNoise | None:
        """Counted if there are verified examples, and otherwise estimated; ``None`` before an epoch has ended."""
        if self.checks.joint is not None:
            return from_counts(self.checks.joint)
        if self._trusted is None:
            return None
        # Correction draws the small classes generously, and where they overlap others that would count as noise.
        return self._estimator.noise(self._trusted, if_apart=self._corrected)

    @property
    def missing_rate(self) -> float | None:
        """The share of the other classes' positions that are labelled as background, if there is such a class."""
        noise = self.noise
        background = self.background
        return None if noise is None or background is None else noise.missing_rate(background)

    @property
    def estimate(self) -> NoiseEstimate | None:
        """The rate and the counts are of labelled positions, the counts as shares."""
        if (noise := self.noise) is None or self._trusted is None or self.latest_confusions is None:
            return None
        estimate = self._estimator.estimate(noise, self._trusted, self.latest_confusions, self._confidence, self._names)
        if self.checks.joint is not None:
            return replace(estimate, interval=self.checks.interval, caveat=self.checks.caveat)
        if self.checks.areas is not None and self._missing is not None and self._given_rates is None:
            return replace(estimate, caveat=_BY_AREA)
        return estimate

    @property
    def unlearned(self) -> list[int]:
        """Classes that have labels, and are hardly predicted where those are."""
        return [] if self.latest_confusions is None else unlearned_classes(self.latest_confusions)

    @property
    def is_sure(self) -> bool:
        """Whether the network tells every class that has labels from the others."""
        return self.latest_confusions is not None and tells_apart(self.latest_confusions)

    @property
    def small(self) -> Tensor:
        """Marks the classes that are far rarer than the commonest; all, if none is."""
        return small_classes(self.shares)

    @property
    def progress(self) -> Tensor:
        """How well, of late, the network tells the labels besides the commonest from the rest, from 0 to 1."""
        counts = self._recent.sum(0) * ~self._commonest
        return separation(self._recent) @ counts / counts.sum().clamp_min(1e-12)

    @property
    def transition(self) -> Tensor:
        """The T to train by at this step: the running estimate, with any given or counted share left unmarked."""
        transition = working_transition(self._recent, self.shares)
        if self._missing is None:
            return transition
        transition = with_missing_rates(transition, self._missing, self._background_mask)
        return within_shares(transition, self._recent, self._missing, self._background_mask)

    def settled_transition(self) -> Tensor | None:
        """A T to correct a loss by through a whole epoch; ``None`` before one has ended.

        The surest predictions show too little noise, being partly memorised, and all predictions too much. This is
        halfway between the two. A large class goes by the latest of its surest alone, since any doubt about a small
        class would otherwise put that one's labels down to the large one.
        """
        if self._trusted is None or self.latest_confusions is None:
            return None
        halfway = torch.stack([self._estimator.noise(self._trusted, power).transition for power in (0, 1)]).mean(0)
        transition = halfway.where(self.small[:, None], self._estimator.noise(self.latest_confusions).transition)
        return from_transition(transition, self.shares).safe_transition(learned(self.latest_confusions[0]))

    def record(self, step: Step) -> Tensor | None:
        """Note a step. Returns each row's checked label, or ``-100``; ``None`` if there are no such labels."""
        sample = Sample.of(step, SUMMED_PIXELS)
        size = step.logits.shape[1]
        sums = position_sums(sample.probs, sample.labels, sample.valid, self.shares)
        sums = step.sum(sums.flatten()).view_as(sums).float()
        counts = sums[:size].sum(0)
        self._steps = self._steps + 1
        self._sums, self._recent = self._sums + sums, self._recent * (1 - 1 / self._horizon) + sums[:size]
        shares = torch.where(counts.sum() > 0, counts / counts.sum(), self.shares)
        self.shares = self.shares.lerp(shares, 1 / min(self._steps, 10 * _STEPS[1]))
        return self.checks.record(step)

    def begin_steps(self, run: Run) -> None:
        size = run.num_classes
        background = run.options.background
        rates = run.options.missing_rate
        if self._recent is None:
            self.shares, self._recent = torch.zeros(size, device=run.device), torch.zeros(size, size, device=run.device)
            self._sums = torch.zeros(2 * size + 1, size, device=run.device)
        self._horizon = min(max(_MEMORY * run.num_batches, _STEPS[0]), _STEPS[1])
        run.predictions_dependent |= self._resisted
        names = [str(name) for name in run.class_names or ()]
        number: Any = names.index(background) if background in names else background
        self._background, self._names = number, names or None
        if self._background is not None and self._background not in range(size):
            raise ValueError(
                f"background is {background!r}, which is not one of the {size} classes. Give its number, or give "
                "LabelAuditCallback class_names=."
            )
        if rates is not None and len(rates) not in (1, size):
            raise ValueError(f"missing_rate has {len(rates)} rates. Give one, or one for each of the {size} classes.")
        if rates is not None:
            self._missing = self._given_rates = torch.tensor(rates, device=run.device).expand(size).clone()
        elif self._given_rates is not None:
            self._missing = self._given_rates = None

    def end_epoch(self, run: Run) -> None:
        if self._sums is None or not self._sums.any():
            return
        size = run.num_classes
        is_first = self.latest_confusions is None
        self.latest_confusions, confidence = read_sums(self._sums, self.shares)
        counts = self._sums[:size].sum(0)
        self._sums = torch.zeros_like(self._sums)
        if not self.settled:
            self._trusted = self.latest_confusions
            self._confidence = confidence
            self._corrected = run.predictions_dependent
        # The first epoch's predictions come partly from an untrained network.
        free = not run.predictions_dependent and not is_first
        lagging = counts[unlearned_classes(self.latest_confusions)].sum() > _LAGGING * counts[self.small].sum()
        self.settled |= free and confidence >= LEARNED and not bool(lagging)
        self.memorised |= self.settled and free and confidence >= MEMORISED
        self._count_missing(run)

    def _count_missing(self, run: Run) -> None:
        background = self.background
        checks = self.checks
        if self._given_rates is not None and background is None:
            commonest = listed_classes([int(self.shares.argmax())], self._names)
            raise ValueError(
                f"missing_rate= needs the class of what is not marked, and no label has most of the positions (the "
                f"commonest, {commonest}, has {self.shares.max():.0%}). Pass its number as background=."
            )
        if self._given_rates is not None or background is None:
            return
        if checks.joint is not None:
            self._missing = pooled_missing_rates(checks.joint, background)
        elif checks.areas is not None:
            # Crops tend to favour the objects, so this is too low if anything, and must not replace a higher estimate.
            true, given = 1 - checks.areas[:, background] / checks.areas.sum(1)
            rate = (1 - given / true.clamp_min(1e-12)).clamp(0, 0.99)
            self._missing = None
            if rate > (self.missing_rate or 0):
                self._missing = rate.expand(run.num_classes).clone()

    @property
    def _estimator(self) -> PositionEstimator:
        return PositionEstimator(self.shares, None if self._missing is None else (self._missing, self._background_mask))

    @property
    def _commonest(self) -> Tensor:
        return torch.arange(len(self.shares), device=self.shares.device) == self.shares.argmax()

    @property
    def _background_mask(self) -> Tensor:
        if self._background is None:
            return self._commonest
        return torch.arange(len(self.shares), device=self.shares.device) == self._background

    def bytes_needed(self, num_examples: int, num_classes: int) -> int:
        # Its own matrices, and those that a step makes.
        return 16 * 4 * num_classes**2
