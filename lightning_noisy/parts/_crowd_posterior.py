"""The belief about each example's true class from all its answers, while a network trains on it."""

import zlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils._pytree import tree_map_only

from lightning_noisy._checks import NO_LABEL, worded
from lightning_noisy.audit import TAKEN_FOR_RULES, UNRELATED, CrowdAudit, checked_crowd_audit, read_answers
from lightning_noisy.core import Run, Step, saved
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.losses import as_distribution
from lightning_noisy.parts._answer_check import AnswerCheck
from lightning_noisy.parts._checked_tracker import CheckedTracker
from lightning_noisy.parts._label_posterior import LabelPosterior
from lightning_noisy.posterior import Confusion, Crowd

_AMBIGUOUS = (
    "The training dataset is a Subset, and the tasks were taken for positions in it. If they are rows of the dataset "
    "beneath it, pass items=range(len(that dataset)). If not, items=range(len(the subset)) says so."
)


class CrowdPosterior(LabelPosterior):
    """A :class:`LabelPosterior` whose label is the answers' consensus, and whose target is their posterior.

    With one answer for each item it is the ordinary recipe, in which a label counts for what its annotator is worth.

    Args:
        answers: This and the other arguments are those of :class:`CrowdCallback`.
    """

    # The dataset's length, its classes' number and names, and its rows in the dataset that it is a subset of.
    _layout: dict[str, Any] | None = saved("layout")
    _digest: int = saved("digest", 0)
    _unrelated: bool = saved("unrelated", False)
    # What the annotators were last fitted to: the trusted epoch, and the rows seen and probed.
    _fitted_to: tuple[int, ...] = saved("fitted_to", ())

    def __init__(
        self, answers: Any, rules: bool, class_names: Any = None, items: Any = None, power: float = 1.5
    ) -> None:
        super().__init__(power)
        # Its labels are the consensus, which the fit's other methods do not see.
        self.tracker = CheckedTracker().saved_as("tracker")
        self._rules = rules
        self._read = partial(read_answers, rules=rules, items=items, class_names=class_names)
        self._answer_check = AnswerCheck().saved_as("own_labels")
        self._given: Any = None if answers is None else self._read(answers)
        self._is_given = answers is not None
        self._numbered: tuple[Any, Crowd, Any] | None = None
        self._crowd: Crowd | None = None
        self._result: tuple[Any, CrowdAudit] | None = None
        self._labels = torch.empty(0)
        self._answered = True

    @property
    def result(self) -> CrowdAudit | None:
        """``None`` before the first step."""
        if self._layout is None:
            return None
        tracker = self.tracker
        noise = tracker.noise_model
        basis = self._fitted_to, None if noise is None else noise.support
        if self._result is None or self._result[0] != basis:
            crowd = self._with_predictions()
            checked = tracker.checked
            audit = checked_crowd_audit(crowd, self._roster, tracker.taught_posterior(), checked)
            if (probe := tracker.probe) is not None:
                audit.duplicates = None if probe.duplicates is None else probe.duplicates.cpu()
                audit.outliers = None if probe.outliers is None else probe.outliers.cpu()
            self._result = basis, audit
        return self._result[1]

    @property
    def description(self) -> str:
        crowd = self._alone
        answers = crowd.answers
        what, who = ("votes", "rules") if crowd.rules else ("answers", "annotators")
        left = f", and not on {none:,} rows with none" if (none := answers.size - len(answers.rows)) else ""
        trained = f"trained on {len(answers.item):,} {what} from {answers.num_workers:,} {who}{left}."
        if (audit := self.result) is None:
            return trained
        return " ".join([trained, "Its result audits their majority.", *audit.summary()[:2]])

    def setup_run(self, run: Run) -> None:
        if not self._is_given:
            if (answers := getattr(getattr(run.trainer, "datamodule", None), "answers", None)) is None:
                raise ValueError("CrowdCallback has no answers. Pass them, or fit on a data module that has `answers`.")
            self._given = self._read(answers)
            self._numbered = None

    def begin_training(self, run: Run) -> None:
        if self._layout is not None:
            if self._digest != self._digest_of_answers():
                raise ValueError(
                    "The answers differ from those that this fit began with. Start a new fit, from its weights."
                )
            self._attach(run)
            if not self._revised_after:
                self._store(self._with_predictions(), run)
        super().begin_training(run)

    def prepare(self, run: Run) -> None:
        names = run.class_names
        self._layout = {"size": run.num_examples, "count": run.num_classes, "rows": run.source_rows}
        self._layout["names"] = None if names is None else [str(name) for name in names]
        self._digest = self._digest_of_answers()
        self._attach(run)
        self._store(self._taught, run)
        if self._alone.rules and not self._rules:
            run.warn(
                worded(TAKEN_FOR_RULES, "Each annotator gives only one class, as labelling rules do. Pass --rules.")
            )
        given = self._given
        rows = run.source_rows
        if rows is not None and given.extent < len(rows) and not rows.equal(torch.arange(len(rows))):
            run.warn(_AMBIGUOUS)
        super().prepare(run)

    def end_training(self, run: Run) -> None:
        if self._unrelated and not run.fast_dev_run:
            run.warn(UNRELATED)

    def decide(self, step: Step) -> tuple[Tensor | None, Tensor | None]:
        """As if the consensus were the label. A row with no answer has a weight of 0."""
        assert step.ids is not None
        self._answer_check.record(step)
        labels = self._labels.index_select(0, step.ids).long()
        valid = step.valid if self._answered else step.valid & (labels >= 0)
        step = replace(step, labels=labels if self._answered else labels.clamp_min(0), valid=valid)
        self.tracker.record(step)
        target, weights = super().decide(step)
        if not self._answered:
            weights = valid if weights is None else valid * weights
        return as_distribution(step.labels, step.probs) if target is None else target, weights

    def update(self, run: Run) -> None:
        self._answer_check.compare(run, self._alone.answers.majority, self._roster.classes)
        self.tracker.update()
        super().update(run)

    @property
    def _alone(self) -> Crowd:
        """The fit to the answers and nothing else."""
        return self._number_answers()[0]

    @property
    def _roster(self) -> Any:
        """The names of the tasks, workers and classes."""
        return self._number_answers()[1]

    def _number_answers(self) -> tuple[Crowd, Any]:
        """Place the answers in the dataset and fit them, once for each layout."""
        if self._numbered is None or self._numbered[0] is not self._layout:
            assert self._layout is not None
            if (given := self._given) is None:
                raise RuntimeError("A checkpoint does not hold the answers. Pass them to CrowdCallback.")
            size = self._layout["size"]
            rows = self._layout["rows"]
            if rows is not None and given.placed and given.extent > size and (given.length or 1e18) > rows.max():
                given = given.of_rows(rows.cpu().numpy())
            given.check_fits(size, "the training dataset")
            answers, roster = given.number(size, self._layout["count"], self._layout["names"])
            if roster.rows is None and rows is not None:
                roster = roster._replace(rows=rows.tolist())
            self._numbered = (self._layout, Crowd.of(answers, bool(self._rules)), roster)
            self._crowd = None
        return self._numbered[1:]

    @property
    def _taught(self) -> Crowd:
        """The fit to the answers and the checked labels."""
        alone = self._alone
        self._crowd = self._crowd or alone.taught(self.tracker.checked)
        return self._crowd

    def _digest_of_answers(self) -> int:
        answers = self._alone.answers
        digest = int(self._alone.rules)
        for column in (answers.rows, answers.item, answers.worker, answers.label):
            digest = zlib.crc32(column.data, digest)
        return digest

    def _attach(self, run: Run) -> None:
        alone = self._alone
        tracker = self.tracker
        self._crowd = None
        self._result = None
        self._labels = (labels := alone.consensus).to(run.device, torch.int32)
        self._answered = bool((labels != NO_LABEL).all())
        assert tracker.probe is not None
        tracker.probe.other = self._probe if alone.judges_itself else None
        tracker.crowd = self._with_predictions if alone.judges_itself else None

    def _probe(self, views: list[Tensor], rows: Tensor, labels: Tensor) -> TopPredictions:
        return self._taught.probe(views, rows, labels)

    def _with_predictions(self) -> Crowd:
        if (noise := self.tracker.noise_model) is None:
            return self._taught
        return self._taught.given(tree_map_only(Tensor, Tensor.cpu, self.tracker.evidence), noise.cpu(), most=1.0)

    def _store(self, crowd: Crowd, run: Run) -> None:
        self._unrelated = crowd.unrelated
        if not crowd.judges_itself:
            return
        labels = self._labels.cpu().long()
        count = crowd.answers.num_classes
        table = crowd.top_with(labels)
        answered = labels >= 0
        noise = Confusion.counted(table.predicted[answered], crowd.answers.majority[answered], count, count)
        table.classes[:, 0] = labels
        self.strength = 1.0
        self._keep(TopPredictions(table.classes, normalize(table.probs.float(), p=1)), noise, run)

    def _revise(self, run: Run, epochs: int) -> None:
        tracker = self.tracker
        probe = self.tracker.evidence.probe
        seen = tracker.trusted_predictions()[1]
        probed = 0 if probe is None else int(probe.present.sum())
        if (state := (tracker.trusted_epoch, int(seen.sum()), probed)) != self._fitted_to:
            self._fitted_to = state
            self._store(self._with_predictions(), run)
        if self._alone.judges_itself:
            self._revised_after = epochs
        else:
            super()._revise(run, epochs)

    def _lifts(self) -> Tensor:
        crowd = self._with_predictions()
        lifts = torch.zeros(crowd.answers.size, dtype=torch.float32)
        lifts[crowd.answers.rows] = torch.from_numpy(crowd.model.table.sum(1)).float()
        return self.strength * lifts

    def reset(self) -> None:
        super().reset()
        self._crowd = self._result = None
