"""Estimating the noise in labels per token or pixel, from sums that need no position to keep its place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_noisy._checks import listed_classes
from lightning_noisy.core import ManagedPart, Run, Step, saved
from lightning_noisy.estimation import NoiseEstimate, lost_classes
from lightning_noisy.parts._position_checks import PositionChecks
from lightning_noisy.posterior import (
    PositionNoise,
    from_confusion,
    from_counts,
    from_transition,
    learned,
    pooled_missing_rates,
    separation,
    sureness,
    with_missing_rates,
    within_shares,
    working_transition,
)

# The pixels of each picture that enter the sums.
_SAMPLED = 1024
# The running confusion remembers this share of an epoch, within these numbers of steps.
_MEMORY, _STEPS = 0.3, (4, 200)
# The network's confidence in the small classes at their labels, less that elsewhere: once it has learned them, and
# once it has memorised them. On Wikigold and BC5CDR the flags were best at the first.
_LEARNED, _MEMORISED = 0.6, 0.93
# The share of their labels that may then belong to classes that it has not learned at all.
_LAGGING = 0.1
# A class is small if it has under this share of the commonest's positions.
_SMALL = 0.5
# These widen the range, as shares of the small classes' positions: downward by the most that looked like noise on
# clean labels, and upward by the most that went unseen on labels made with a dictionary.
_OWN_MISTAKES, _HIDDEN = 0.25, 0.5

_UNAIDED = (
    "The rate is rough. Labels per token or pixel are soon memorised, which hides mistakes, above all regular ones "
    "such as a dictionary's; and the network's own mistakes at outlines and on small classes look like noise. Check "
    "some examples drawn at random, and pass them as verified=."
)
_UNLEARNED = "The network has not yet learned the smaller classes, so most of what it disputes is its own mistake. "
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
        stride = step.positions.stride(most)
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

    @property
    def background(self) -> int | None:
        """The class of what is not marked: the one given, or else a label that most positions have."""
        if self._background is not None or self.shares is None:
            return self._background
        return int(self.shares.argmax()) if self.shares.max() > 0.5 else None

    @property
    def noise(self) -> PositionNoise | None:
        """Counted if there are verified examples, and otherwise estimated; ``None`` before an epoch has ended."""
        if self.checks.joint is not None:
            return from_counts(self.checks.joint)
        if self._trusted is None:
            return None
        # Correction draws the small classes generously, and where they overlap others that would count as noise.
        return self._read(self._trusted, 1, _apart(self._trusted) if self._corrected else None)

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
        sure, doubted = self._read(self._trusted, 1).rate, self._read(self._trusted, 0).rate
        floor = self._read(self.latest_confusions, 1, _apart(self.latest_confusions)).rate
        marked = float(self.shares @ self.small.float())
        interval = (
            max(min(floor, noise.rate) - _OWN_MISTAKES * marked, 0.0),
            min(max(doubted, sure) + _HIDDEN * marked, 1.0),
        )
        caveat: str | None = _UNLEARNED * (self._confidence < _LEARNED) + _UNAIDED
        if unlearned := _unlearned(self._trusted):
            caveat = (
                f"{caveat} Class {listed_classes(unlearned)} is hardly predicted, so its labels are taken to be right."
            )
        if self.checks.joint is not None:
            interval = self.checks.interval
            caveat = self.checks.caveat
        elif self.checks.areas is not None and self._missing is not None and self._given_rates is None:
            caveat = _BY_AREA
        transition, true, given = noise.transition.cpu(), noise.shares.cpu(), self.shares.cpu()
        return NoiseEstimate(noise.rate, interval, sure, floor, doubted, transition, true, given, caveat)

    @property
    def unlearned(self) -> list[int]:
        """Classes that have labels, and are hardly predicted where those are."""
        return [] if self.latest_confusions is None else _unlearned(self.latest_confusions)

    @property
    def is_sure(self) -> bool:
        """Whether the network tells every class that has labels from the others."""
        if self.latest_confusions is None:
            return False
        return bool((sureness(separation(self.latest_confusions[0])) > 0)[self.latest_confusions[0].sum(0) > 0].all())

    @property
    def small(self) -> Tensor:
        """Marks the classes that are far rarer than the commonest; all, if none is."""
        small = self.shares < _SMALL * self.shares.max()
        return small | ~(small & (self.shares > 0)).any()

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
        halfway = torch.stack([self._read(self._trusted, power).transition for power in (0, 1)]).mean(0)
        transition = halfway.where(self.small[:, None], self._read(self.latest_confusions, 1).transition)
        return from_transition(transition, self.shares).safe_transition(learned(self.latest_confusions[0]))

    def describe(self, estimate: NoiseEstimate) -> str:
        """The estimate in a few sentences."""
        low, high = estimate.interval
        missing = "" if (rate := self.missing_rate) is None else f", and {rate:.0%} of what should be marked is not"
        wrong = f"about {estimate.rate:.1%} of the positions look wrong ({low:.1%} to {high:.1%}){missing}."
        return f"{wrong} {estimate.caveat or ''}".strip()

    def balanced(self, probs: Tensor) -> Tensor:
        """Predictions with half of the labels' imbalance, on a log scale, taken out."""
        floor = 1e-4 / len(self.shares)
        # A class that has no label is not favoured for it.
        probs = probs * self.shares.where(self.shares > 0, 1).clamp_min(floor).rsqrt()
        return probs / probs.sum(-1, keepdim=True).clamp_min(1e-30)

    def record(self, step: Step) -> Tensor | None:
        """Note a step. Returns each row's checked label, or ``-100``; ``None`` if there are no such labels."""
        sample = Sample.of(step, _SAMPLED)
        size = step.logits.shape[1]
        probs, valid = sample.probs.reshape(-1, size), sample.valid.reshape(-1, 1)
        confidence = (self.balanced(probs) * self.small).amax(1, keepdim=True)
        columns = torch.cat([probs, probs.square().square(), confidence], 1) * valid
        sums = columns.new_zeros(size, 2 * size + 1).index_add_(0, sample.labels.flatten(), columns)
        sums = step.sum(sums.flatten()).view_as(sums).T.float()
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
        self._background = number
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
        self.latest_confusions = self._sums[:-1].view(2, size, size)
        counts = self._sums[:size].sum(0)
        at_labels, elsewhere = (
            float(self._sums[-1][labels].sum() / counts[labels].sum().clamp_min(1e-12))
            for labels in (self.small, ~self.small)
        )
        confidence = at_labels - elsewhere
        if not (counts * ~self.small).any():
            # With no large class to compare with, the classes are learned at a confidence well above a guess's.
            confidence = 1 - (1 - _LEARNED) * (1 - at_labels) / (1 - max(1 / size + 0.3, 0.5))
        self._sums = torch.zeros_like(self._sums)
        if not self.settled:
            self._trusted = self.latest_confusions
            self._confidence = confidence
            self._corrected = run.predictions_dependent
        # The first epoch's predictions come partly from an untrained network.
        free = not run.predictions_dependent and not is_first
        lagging = counts[_unlearned(self.latest_confusions)].sum() > _LAGGING * counts[self.small].sum()
        self.settled |= free and confidence >= _LEARNED and not bool(lagging)
        self.memorised |= self.settled and free and confidence >= _MEMORISED
        self._count_missing(run)

    def _count_missing(self, run: Run) -> None:
        background = self.background
        checks = self.checks
        if self._given_rates is not None and background is None:
            raise ValueError(
                f"missing_rate= needs the class of what is not marked, and no label has most of the positions (the "
                f"commonest, {int(self.shares.argmax())}, has {self.shares.max():.0%}). Pass its number as background=."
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

    def _read(self, confusions: Tensor, power: int, belief: Tensor | None = None) -> PositionNoise:
        belief = (learned(confusions[0]) > 0).float() if belief is None else belief
        noise = from_confusion(confusions[power], belief, self.shares)
        if self._missing is None:
            return noise
        return from_transition(with_missing_rates(noise.transition, self._missing, self._background_mask), self.shares)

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


def _apart(confusions: Tensor) -> Tensor:
    """How surely each class's disputes are the labels' fault: only if the network tells it well from the others."""
    return sureness(separation(confusions[0])).square()


def _unlearned(confusions: Tensor) -> list[int]:
    # A column's probabilities sum to its count only up to rounding, so half a label stands for one.
    return lost_classes(confusions[0].diagonal(), confusions[0].sum(0), least=0.5)
