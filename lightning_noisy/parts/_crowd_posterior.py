"""The belief about each example's true class from all its answers, while a network trains on it."""

import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.utils._pytree import tree_map_only

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._crowd_audit import TAKEN_FOR_RULES, UNRELATED, CrowdAudit, checked_crowd_audit
from lightning_noisy.core import Run, Step, saved
from lightning_noisy.estimation._candidates import log_probabilities
from lightning_noisy.estimation._crowd import Crowd
from lightning_noisy.estimation._evidence import Calibration
from lightning_noisy.estimation._posterior import NoiseModel
from lightning_noisy.estimation._top_predictions import TopPredictions
from lightning_noisy.parts._label_posterior import Beliefs, LabelPosterior
from lightning_noisy.parts._own_labels import OwnLabels

# Of the trusted predictions, calibrated on the answers, and of the recent ones.
_WEIGHTS = (1.0, 0.25)
_AMBIGUOUS = (
    "The training dataset is a Subset, and the tasks were taken for positions in it. If they are rows of the dataset "
    "beneath it, pass items=range(len(that dataset)). If not, items=range(len(the subset)) says so."
)


class CrowdPosterior(LabelPosterior):
    """A :class:`LabelPosterior` whose label is the answers' consensus, and whose likelihood is that of all of them.

    Args:
        answers: This and the other arguments are those of :class:`CrowdCallback`.
    """

    # The dataset's length, its classes' number and names, and its rows in the dataset that it is a subset of.
    _layout: dict[str, Any] | None = saved("layout")
    _digest: int = saved("digest", 0)
    # Each row's likelihood, its consensus first. With single labels, only what its annotator changes about T's.
    _table: list[Tensor] | None = saved("table")
    _shares: Tensor | None = saved("shares")
    _calibration: list[Tensor] | None = saved("calibration")
    _unrelated: bool = saved("unrelated", False)
    # What the table was fitted to: the trusted epoch, and the rows seen and probed.
    _fitted_to: tuple[int, ...] = saved("fitted_to", ())

    def __init__(self, answers: Any, rules: bool, class_names: Any = None, items: Any = None) -> None:
        super().__init__()
        self._reading = rules, items, class_names
        self._own_labels = OwnLabels().saved_as("own_labels")
        self._given: Any = None if answers is None else self._read(answers)
        self._is_given = answers is not None
        self._numbered: tuple[Any, Crowd, Any] | None = None
        self._crowd: Crowd | None = None
        self._result: tuple[Any, CrowdAudit] | None = None
        self._labels, self._answered = torch.empty(0), True

    @property
    def result(self) -> CrowdAudit | None:
        """``None`` before the first step."""
        if self._layout is None:
            return None
        tracker = self.tracker
        if self._result is None or self._result[0] is not self._table:
            crowd, checked = self._with_predictions(), tracker._checked
            lesson = None if tracker._noise is None else tracker._lesson()
            self._result = self._table, checked_crowd_audit(crowd, self._alone[1], lesson, checked)
        return self._result[1]

    @property
    def description(self) -> str:
        answers, kind = (
            self._alone[0].answers,
            ("votes", "rules") if self._alone[0].rules else ("answers", "annotators"),
        )
        left = f", and not on {none:,} rows with none" if (none := answers.size - len(answers.rows)) else ""
        return (
            f"trained on {len(answers.item):,} {kind[0]} from {answers.num_workers:,} {kind[1]}{left}. See its result."
        )

    def setup_run(self, run: Run) -> None:
        if not self._is_given:
            if (answers := getattr(getattr(run.trainer, "datamodule", None), "answers", None)) is None:
                raise ValueError("CrowdCallback has no answers. Pass them, or fit on a data module that has `answers`.")
            self._given, self._numbered = self._read(answers), None

    def begin_training(self, run: Run) -> None:
        if self._layout is not None:
            if self._digest != self._digest_of_answers():
                raise ValueError(
                    "The answers differ from those that this fit began with. Start a new fit, from its weights."
                )
            self._attach(run)
        super().begin_training(run)

    def prepare(self, run: Run) -> None:
        names = run.class_names
        self._layout = {"size": run.num_examples, "count": run.num_classes, "rows": run.source_rows}
        self._layout["names"] = None if names is None else [str(name) for name in names]
        self._digest = self._digest_of_answers()
        self._attach(run)
        self._store(self._taught, run.device)
        if self._alone[0].rules and not self._reading[0]:
            run.warn(TAKEN_FOR_RULES)
        given, rows = self._given, run.source_rows
        if rows is not None and given.extent < len(rows) and not rows.equal(torch.arange(len(rows))):
            run.warn(_AMBIGUOUS)
        super().prepare(run)

    def end_training(self, run: Run) -> None:
        if self._unrelated and not run.fast_dev_run:
            run.warn(UNRELATED)

    def relabel(self, step: Step) -> Step:
        """The step with the consensus for its labels. A row with no answer is not valid."""
        assert step.ids is not None
        self._own_labels.record(step)
        labels = self._labels.index_select(0, step.ids).long()
        if self._answered:
            return replace(step, labels=labels)
        return replace(step, labels=labels.clamp_min(0), valid=step.valid & (labels >= 0))

    def standing(self, step: Step, recent: Tensor) -> Tensor:
        if self._bias is None or not self._alone[0].judges_itself:
            return self._without_prior(step)
        return self.beliefs(step, recent).posterior

    def _without_prior(self, step: Step) -> Tensor:
        assert step.ids is not None and self._shares is not None
        if not self._alone[0].judges_itself:
            return one_hot(step.labels, len(self._shares)).to(step.probs)
        return (self._of_answers(step.ids) + self._shares.log()).softmax(1).to(step.probs)

    def beliefs(self, step: Step, recent: Tensor) -> Beliefs:
        own = super().beliefs(step, recent)
        if not self._alone[0].judges_itself:
            return own
        return own._replace(
            posterior=self._without_prior(step)
            .to(own.posterior)
            .lerp_(own.posterior, own.doubted[:, None].to(own.posterior))
        )

    def update(self, run: Run) -> None:
        self._own_labels.compare(run, self._alone[0].answers.majority, self._alone[1].classes)
        super().update(run)

    def _read(self, answers: Any) -> Any:
        from lightning_noisy.audit._answers_input import read_answers

        return read_answers(answers, *self._reading)

    @property
    def _alone(self) -> tuple[Crowd, Any]:
        """The fit to the answers and nothing else, and their roster."""
        if self._numbered is None or self._numbered[0] is not self._layout:
            assert self._layout is not None
            if (given := self._given) is None:
                raise RuntimeError("A checkpoint does not hold the answers. Pass them to CrowdCallback.")
            size, rows = self._layout["size"], self._layout["rows"]
            if rows is not None and given.placed and given.extent > size and (given.length or 1e18) > rows.max():
                given = given.of_rows(rows.cpu().numpy())
            given.check_fits(size, "the training dataset")
            answers, roster = given.number(size, self._layout["count"], self._layout["names"])
            if roster.rows is None and rows is not None:
                roster = roster._replace(rows=rows.tolist())
            self._numbered, self._crowd = (self._layout, Crowd.of(answers, bool(self._reading[0])), roster), None
        return self._numbered[1:]

    @property
    def _taught(self) -> Crowd:
        alone = self._alone[0]
        self._crowd = self._crowd or alone.taught(self.tracker._checked)
        return self._crowd

    def _digest_of_answers(self) -> int:
        answers, digest = self._alone[0].answers, int(self._alone[0].rules)
        for column in (answers.rows, answers.item, answers.worker, answers.label):
            digest = zlib.crc32(column.data, digest)
        return digest

    def _attach(self, run: Run) -> None:
        alone, tracker, self._crowd, self._result = self._alone[0], self.tracker, None, None
        self._labels = (labels := alone.consensus).to(run.device, torch.int32)
        self._answered = bool((labels != NO_LABEL).all())
        assert tracker._probe is not None
        tracker._probe.other = self._probe if alone.judges_itself else None
        tracker._crowd = self._with_predictions if alone.judges_itself else None

    def _probe(self, views: list[Tensor], rows: Tensor, labels: Tensor) -> TopPredictions:
        return self._taught.probe(views, rows, labels)

    def _with_predictions(self) -> Crowd:
        if (noise := self.tracker._noise) is None:
            return self._taught
        return self._taught.given(tree_map_only(Tensor, Tensor.cpu, self.tracker._evidence), noise.cpu(), most=1.0)

    def _store(self, crowd: Crowd, device: torch.device) -> None:
        labels = self._labels.cpu().long().clamp_min(0)
        # The step has T's column already.
        own = crowd if crowd.judges_itself else replace(crowd, noise=None)
        parts = (TopPredictions.from_dense(own.likelihoods(rows).softmax(1), labels[rows]) for rows in own.chunks())
        classes, probs = zip(*((part.classes.int(), part.probs) for part in parts), strict=True)
        self._table, self._shares = (
            [torch.cat(classes).to(device), torch.cat(probs).to(device)],
            crowd.shares.to(device),
        )
        self._unrelated = crowd.unrelated
        self._calibration = None if crowd.calibration is None else [part.to(device) for part in crowd.calibration]

    def _of_answers(self, rows: Tensor) -> Tensor:
        assert self._table is not None and self._shares is not None
        return log_probabilities(TopPredictions(*(own.index_select(0, rows) for own in self._table)), len(self._shares))

    def _revise(self, noise: NoiseModel, measure: bool) -> None:
        tracker, probe = self.tracker, self.tracker._evidence.probe
        seen, probed = tracker.trusted_predictions()[1], 0 if probe is None else int(probe.confidence.count_nonzero())
        if (state := (tracker.trusted_epoch, int(seen.sum()), probed)) != self._fitted_to:
            self._fitted_to = state
            self._store(self._with_predictions(), seen.device)
        super()._revise(noise, measure)

    def _expected(self, noise: NoiseModel) -> tuple[tuple[float, ...], Tensor]:
        assert self._shares is not None
        return (_WEIGHTS, self._shares) if self._alone[0].judges_itself else super()._expected(noise)

    def _weigh(self, logits: Tensor, rows: Tensor, likelihoods: Tensor) -> tuple[float, ...]:
        if self._alone[0].rules:
            # The inputs predict a rule's votes whether or not they are right.
            return self._weights
        own = self._of_answers(rows).exp() if self._alone[0].judges_itself else likelihoods
        return super()._weigh(logits, rows, own)

    def _trusted_logits(self, rows: Tensor, noise: NoiseModel | Calibration) -> Tensor:
        assert self._calibration is not None
        return super()._trusted_logits(rows, Calibration(*self._calibration) if self._alone[0].judges_itself else noise)

    def _of_step(self, step: Step, likelihoods: Tensor) -> Tensor:
        assert step.ids is not None
        own = self._of_answers(step.ids)
        return own.exp_() if self._alone[0].judges_itself else own.mul_(self._scale).exp_().mul_(likelihoods)

    def _reset(self) -> None:
        super()._reset()
        self._crowd = self._result = None
