"""Per-example predictions gathered during training, and the noise estimate that they support."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import check_rate
from lightning_noisy.core import ExampleTable, Part, Run, Step, saved
from lightning_noisy.core._tables import Buffered, first_visits
from lightning_noisy.estimation._noise import NoiseEstimate, estimate_noise
from lightning_noisy.estimation._onset import EpochStatistics, find_onset
from lightning_noisy.estimation._top_predictions import WIDTH, TopPredictions

# A larger dataset is sampled for the estimate, whose cost then stops growing.
_MOST_ROWS = 1 << 20


class RunningPredictions(Buffered):
    """A moving average of each example's prediction, as its label and top few classes: 30 bytes each."""

    def __init__(self) -> None:
        super().__init__()
        self._classes = ExampleTable(WIDTH, dtype=torch.int16).saved_as("classes")
        self._probs = ExampleTable(WIDTH).saved_as("probs")

    @property
    def values(self) -> TopPredictions:
        """Those of every example."""
        return TopPredictions(self._classes.values, self._probs.values)

    def blend(self, step: Step, rate: Tensor | float) -> Tensor:
        """Move the stored predictions ``rate`` of the way to the step's, and return them as ``[B, C]``."""
        assert step.ids is not None
        classes, stored = self._classes.read(step).long(), self._probs.read(step).to(step.probs.dtype)
        blended = stored.new_zeros(step.probs.shape).scatter_add_(1, classes, stored).lerp_(step.probs, rate)
        self._buffer(blended, step.labels, step.valid, step.ids)
        return blended

    def restart_from(self, top: TopPredictions, rows: Tensor) -> None:
        """Replace the stored predictions of some rows by these, sharpened."""
        sharpened = TopPredictions(top.classes, torch.nn.functional.normalize(top.probs.square(), p=1))
        for stored, new in zip(self.values, sharpened, strict=True):
            stored.copy_(torch.where(rows[:, None], new, stored))

    def _process(self, *columns: Tensor) -> None:
        blended, labels, valid, ids = columns
        top = TopPredictions.from_dense(blended, labels)
        step = Step(blended, labels, first_visits(ids, valid & top.probs[:, 0].isfinite()), ids)
        self._classes.write(step, top.classes)
        self._probs.write(step, top.probs)

    def _allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        self._classes.dtype = torch.int16 if num_classes <= 1 << 15 else torch.int32


class NoiseTracker(Buffered):
    """Estimates the noise from the logits of ordinary training steps, with no pass of its own.

    It averages each example's predictions over the epochs, and keeps the average as it stood
    before the network began to memorise: about 70 bytes per example. Assign it to an attribute, call
    :meth:`record` from ``observe`` and :meth:`update` from ``end_epoch``.
    """

    depends_on_labels = True
    #: The last epoch, counted from the first recorded, whose predictions are in the estimate.
    trusted_epoch: int = saved("trusted", 0)
    #: Whether memorisation has begun, after which the estimate no longer changes.
    settled: bool = saved("settled", False)
    _num_classes: int = saved("num_classes", 0)
    _num_tags: int = saved("num_tags", 0)
    _history: tuple[list[float], ...] = saved("readings", ())
    _estimate: dict[str, Any] | None = saved("estimate")
    _predictions: list[Tensor] | None = saved("predictions")
    _seen: Tensor | None = saved("seen")
    _complete: bool = saved("complete", False)

    def __init__(self) -> None:
        super().__init__()
        self._running = RunningPredictions().saved_as("running")
        self._visits = ExampleTable(dtype=torch.int32).saved_as("visits")

    @property
    def estimate(self) -> NoiseEstimate | None:
        """The current estimate; ``None`` before the first epoch has ended."""
        return None if self._estimate is None else NoiseEstimate(**self._estimate)

    @property
    def calibration(self) -> float:
        """Confidence over agreement, both above chance, at the trusted epoch: well below 1 if it was underfitted."""
        statistics = EpochStatistics(*self._history[self.trusted_epoch])
        return statistics.confidence / max(statistics.agreement, 1e-9)

    @property
    def has_learned(self) -> bool:
        """Whether the predictions behind the estimate are better than always giving the commonest answer."""
        return EpochStatistics(*self._history[self.trusted_epoch]).agreement > 0

    def trusted_predictions(self) -> tuple[TopPredictions, Tensor]:
        """The predictions behind the estimate, and which examples have any."""
        if self._predictions is None or self._seen is None:
            raise RuntimeError("There are no predictions yet: fit for at least one epoch first.")
        return TopPredictions(*self._predictions), self._seen

    def prepare(self, run: Run) -> None:
        self._num_tags = run.num_tags

    def record(self, step: Step) -> None:
        """Note a step's predictions."""
        if not self._complete:
            assert step.ids is not None
            # A copy, since CUDA graphs write the next step's logits over these.
            self._buffer(step.unweighted.logits.detach().clone(), step.labels, step.valid, step.ids)

    def update(self) -> None:
        """Revise the estimate with the epoch that has just ended."""
        if self._complete:
            return
        running, seen = self._running.values, self._visits.values > 0
        if not self.settled and seen.any():
            top, estimate = _estimate(running, seen, self._num_classes)
            chance, agreement = 1 / self._num_classes, 1 - estimate.disagreement
            # Always saying no is mostly right about rare tags, and is no more learning than guessing is.
            unlearned = self._num_tags and _misses_rarer_answers(running, seen, self._num_tags)
            statistics = EpochStatistics(
                disagreement=estimate.disagreement,
                anchor_rate=estimate.anchor_rate,
                label_gap=float((top.confidence - top.probs[:, 0]).mean()),
                confidence=float(top.confidence.mean()) - chance,
                agreement=0.0 if unlearned else agreement - chance,
            )
            self._history = (*self._history, list(statistics))
            self.trusted_epoch, self.settled = find_onset([EpochStatistics(*values) for values in self._history])
            if self.trusted_epoch == len(self._history) - 1:
                self._estimate, self._seen = dict(vars(estimate)), torch.zeros_like(seen)
        if self._seen is not None:
            # Examples met for the first time since the trusted epoch cannot have been memorised yet.
            pairs = zip(self._predictions or running, running, strict=True)
            self._predictions = [torch.where(self._seen[:, None], old, new) for old, new in pairs]
            self._seen, self._complete = seen, self.settled and bool(seen.all())

    def _allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        self._num_classes = num_classes

    def _process(self, *columns: Tensor) -> None:
        logits, labels, valid, ids = columns
        step = Step(logits, labels, first_visits(ids, valid & logits.amax(1).isfinite()), ids)
        visits = self._visits.read(step) + 1
        self._visits.write(step, visits)
        # Visit k gets weight k, so the guesses of the untrained network fade.
        self._running.blend(step, (2 / (visits + 1)).to(logits.dtype)[:, None])
        self._running._flush()


def _misses_rarer_answers(top: TopPredictions, seen: Tensor, tags: int) -> bool:
    """Whether each tag's rarer answer is predicted, over all tags, under half as often as it is given."""
    total = seen.view(-1, tags).sum(0)
    given, predicted = (((answers == 1) & seen).view(-1, tags).sum(0) for answers in (top.labels, top.predicted))
    given, predicted = (torch.where(2 * given < total, yes, total - yes).sum() for yes in (given, predicted))
    return bool(2 * predicted < given)


def _estimate(running: TopPredictions, seen: Tensor, num_classes: int) -> tuple[TopPredictions, NoiseEstimate]:
    rows = seen.nonzero()[:, 0]
    if (total := len(rows)) > _MOST_ROWS:
        rows = rows[torch.randint(total, (_MOST_ROWS,), generator=torch.Generator().manual_seed(0)).to(rows.device)]
    top = running if len(rows) == len(seen) else TopPredictions(*(column.index_select(0, rows) for column in running))
    estimate = estimate_noise(top, num_classes)
    counts = {name: getattr(estimate, name) * total // len(rows) for name in ("class_counts", "label_counts")}
    return top, replace(estimate, **counts)


class NoiseRate(Part):
    """A method's ``noise_rate`` argument: a number, or ``"auto"`` to follow a :class:`NoiseTracker`."""

    def __init__(self, given: float | str) -> None:
        self._given = None if isinstance(given, str) and given == "auto" else check_rate(given, "noise_rate")
        self._tracker = NoiseTracker().saved_as("tracker") if self._given is None else None

    @property
    def value(self) -> float:
        """The given rate, or the current estimate: 0 during the first epoch."""
        if self._tracker is None or self._tracker.estimate is None:
            return self._given or 0.0
        return min(self._tracker.estimate.rate, 0.95)

    def record(self, step: Step) -> None:
        if self._tracker is not None:
            self._tracker.record(step)

    def update(self) -> None:
        if self._tracker is not None:
            self._tracker.update()
