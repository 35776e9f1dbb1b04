"""Finding wrong labels from the fit that was running anyway."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

from torch import Tensor

from lightning_noisy._lightning import (
    FIT_VALIDATION,
    Evaluated,
    follow_evaluations,
    keep_hooks,
    kept,
    read_ids,
    row_ids,
    warning_instead,
)
from lightning_noisy.audit import Audit, LabelAudit, MultiLabelAudit, as_names, load_audit
from lightning_noisy.callbacks._auditing import AuditingCallback
from lightning_noisy.core import IdSource, Run, Step, Unpack, bookkeeping, progress_of, saved
from lightning_noisy.losses import LossFunction
from lightning_noisy.parts import FitPosterior, PositionAuditor
from lightning_noisy.tasks import AUDITORS, PairAuditor

_MIXED = (
    "Training mixed the examples, so each was scored only when it had most of its row: in {:.0%} of its "
    "visits. {:.0%} of the examples have no score. The noise rate is less sure than usual; a few epochs without mixing "
    "give a better audit."
)
_TAGS = (
    "Where tags are rare, the noise rate tends to be too low, and tags that were only left out are hardly seen. "
    "MultiLabelNoisyClassifier estimates each tag's rates from held-out rows."
)
_MARGIN = (
    "The logits are computed from the labels too, as under ArcFace's margin. That makes right labels look disputed, so "
    "the noise rate and the number of flags are too high. The ranking still holds."
)


class LabelAuditCallback(AuditingCallback):
    """Rank the labels to re-check, and estimate the noise. It only watches: training is unchanged.

    The answer rests on the predictions and margins from before the network began to memorise wrong labels, so
    training for longer does not wear it away. Under ``validate``, ``test`` and ``predict`` it audits the labels of
    those loaders, as :func:`audit_model` would; see :attr:`results`.

    Args:
        out: A folder for ``issues.csv``, ``report.html`` and ``metrics.json``, written when the fit ends. With this
            package's data modules they have the file's class names, ids and row numbers, and show the examples.
            Each of :attr:`results` gets a folder inside it, of the same name.
        validation: Whether a fit audits its validation labels too, by the epoch that predicted most of them.
        class_names: For messages, the CSV file and the report.
        verified: True labels of rows drawn at random, as by ``result.sample``: ``{row: label}``, a Series indexed by
            row, or an array with -100 elsewhere. The rate then has a 95% confidence interval.
        reviewed: True labels of rows chosen in any other way. They revise the ranking, and not the rate.
        background: With labels per token or pixel, the class of what is not marked. Default: a label that most
            positions have. ``verified`` and ``reviewed`` then hold a list of tags, or a mask, for each row.
        ids: As for :class:`ObjectiveCallback`; or a list of your own names, for the column ``id``: one for each row
            of the training dataset, or of the dataset that it is a ``Subset`` of. Default: that row's number.
        unpack: This and the other arguments are those of :class:`ObjectiveCallback`.
    """

    takes_tags = True
    _num_tags: int = saved("num_tags", 0)
    _mixed_share: float = saved("mixed_share", 0.0)
    _has_margin: bool = saved("has_margin", False)
    _source_rows: Tensor | None = saved("source_rows")

    def __init__(
        self,
        *,
        out: str | Path | None = None,
        validation: bool = False,
        class_names: Sequence[str] | None = None,
        verified: Any = None,
        reviewed: Any = None,
        background: int | str | None = None,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | Sequence[Any] | Any = None,
        num_examples: int | None = None,
    ) -> None:
        source, self._names = read_ids(ids)
        super().__init__(
            unpack=unpack, logits=logits, classification_term=classification_term, ids=source, num_examples=num_examples
        )
        self._set_folder(out)
        self.validation = validation
        # By the Trainer's call, the latest last; and then by the audit's name.
        self._evaluations: dict[str, dict[str, Evaluated]] = {}
        self.class_names = None if class_names is None else as_names(class_names)
        self.share_checked(verified, reviewed, self.class_names)
        self.share_missing(background)
        self._positions = PositionAuditor().saved_as("positions")
        #: What gathers the audit. The task chooses it.
        self.auditor: Any = FitPosterior().saved_as("tracker")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        keep_hooks(cls, LabelAuditCallback)
        super().__init_subclass__(**kwargs)

    @property
    def tracker(self) -> FitPosterior:
        """The noise estimate and the margins. It stays empty on :class:`MultiLabelNoisyClassifier`."""
        return self.auditor if isinstance(self.auditor, FitPosterior) else FitPosterior()

    @property
    def result(self) -> LabelAudit:
        """The fit's audit so far, also after ``load_state_dict``; with no fit, that of the latest evaluation.

        For tags it is a :class:`MultiLabelAudit`, and for labels per token or pixel a :class:`PositionAudit`.
        """
        latest = next(reversed(self._evaluations.values()), None)
        if latest and not self._has_fit:
            return cast(LabelAudit, next(iter(latest.values())).audit())
        return super().result

    @property
    def results(self) -> dict[str, Any]:
        """The audits of the latest ``"validate"``, ``"test"`` and ``"predict"``, and the ``"fit_validation"``.

        With several loaders each name ends in the loader's number or key, as in ``"test_0"``. Checkpoints do not hold
        these, and a new fit forgets them.
        """
        return self._evaluated(*self._evaluations)

    @kept
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._evaluations = {}
        if stage != "fit" or self.validation:
            follow_evaluations(trainer, self)

    def note_evaluation(self, trainer: Any, call: str, passes: dict[str, Evaluated]) -> None:
        """Keep what a Trainer's ``call`` has read of each loader."""
        earlier = self._evaluations.pop(call, {})
        for name, evaluated in passes.items():
            options = evaluated.options
            options.class_names = options.class_names or getattr(trainer.datamodule, "class_names", None)
            if call == FIT_VALIDATION:
                passes[name] = max(evaluated, earlier.get(name, evaluated), key=Evaluated.agreement)
            elif len(passes) == 1 and not self._has_fit:
                # Otherwise these are about the training rows.
                given = bookkeeping(self).options
                options.verified, options.reviewed, evaluated.names = given.verified, given.reviewed, self._names
        self._evaluations[call] = earlier | passes if call == FIT_VALIDATION else passes
        if call != FIT_VALIDATION:
            self._write_evaluation(trainer, call)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_fit_end(trainer, pl_module)
        self._write_evaluation(trainer, FIT_VALIDATION)

    def setup_run(self, run: Run) -> None:
        if (auditor := run.task.auditor()) is None and not run.task.single_label:
            raise ValueError(f"{type(run.task).__name__} has no audit. Give it an auditor(), or remove the callback.")
        self._use(auditor)
        super().setup_run(run)

    def restore_parts(self, keys: Collection[str]) -> None:
        # A checkpoint may be read with no fit, and so with no task to ask.
        if (stored := AUDITORS.keys() & keys) and isinstance(self.auditor, FitPosterior):
            self._use(AUDITORS[stored.pop()]())
        super().restore_parts(keys)

    def prepare(self, run: Run) -> None:
        width = run.num_tags if run.num_tags > 1 else run.num_classes
        if self.class_names is not None and len(self.class_names) != width:
            raise ValueError(
                f"class_names has {len(self.class_names)} names, but the network has {width} outputs. "
                "Give one name for each, in order."
            )
        if run.logits_see_labels:
            run.warn(_MARGIN)
        self._num_tags = run.num_tags
        self._has_margin = run.logits_see_labels
        self._source_rows = run.source_rows
        # Refuse the wrong number of ids now, and not after the fit.
        self._ids(run.num_examples // (run.num_tags or 1))

    def observe(self, step: Step) -> None:
        if not isinstance(self._in_use, FitPosterior):
            self._in_use.record(step)
            self._forget_audit()

    def end_epoch(self, run: Run) -> None:
        super().end_epoch(run)
        self._mixed_share = run.mixed_share or self._mixed_share
        self._source_rows = run.source_rows
        if self.per_position:
            if (noise := self._positions.tracker.noise) is not None:
                run.log("audit/noise_rate", noise.rate)
            return
        if not isinstance(self.auditor, FitPosterior):
            self.auditor.update()
        if (rates := self.tracker.rates) is not None:
            run.log("audit/noise_rate", rates[1])

    @property
    def _has_fit(self) -> bool:
        return "begun" in progress_of(self)

    def _evaluated(self, *calls: str) -> dict[str, Audit]:
        audits = {}
        for call in calls:
            for name, evaluated in self._evaluations.get(call, {}).items():
                with warning_instead(name):
                    audits[name] = evaluated.audit()
        return audits

    def _write_evaluation(self, trainer: Any, call: str) -> None:
        if self.out is not None and trainer.is_global_zero and not trainer.fast_dev_run:
            for name, audit in self._evaluated(call).items():
                with warning_instead(name):
                    self._check_folder(self.out, trainer.callbacks)
                    audit.write(self.out / quote(name, safe=" "))

    @property
    def _in_use(self) -> Any:
        return self._positions if self.per_position else self.auditor

    def _use(self, task_auditor: Any) -> None:
        key = getattr(task_auditor, "key", PairAuditor.key)
        auditor = FitPosterior().saved_as("tracker") if task_auditor is None else task_auditor.saved_as(key)
        if type(auditor) is not type(self.auditor):
            self.auditor = auditor.only_for("examples")

    def _work_out(self) -> Any:
        audit = self._in_use.result(self.class_names)
        # A task's own auditor may give anything.
        if not isinstance(audit, Audit):
            return audit
        if not (self.per_position or audit.num_verified):
            audit = replace(audit, caveat=self._caveat(audit))
        if isinstance(audit, LabelAudit) and self._num_tags > 1:
            audit = MultiLabelAudit.from_pairs(audit, self._num_tags)
        return self._named(audit)

    def _read_back(self, state: Mapping[str, Any]) -> Audit:
        supplied = {"snapshots": self._positions.snapshots.read()} if self.per_position else {}
        return self._named(load_audit(state, **supplied))

    def _why_no_audit(self) -> str:
        if self._evaluations and not self._has_fit:
            return "There is no audit: the last evaluation could not be read, and its warning says why."
        if self._mixed_share:
            return "There is no audit: every row was too mixed to stand for its example."
        return "There is no audit yet: fit for at least one epoch first."

    def _caveat(self, audit: Audit) -> str | None:
        """The audit's own, and what the way of training adds."""
        caveats = []
        if self._mixed_share:
            caveats.append(_MIXED.format(1 - self._mixed_share, (~audit.seen).float().mean()))
        if self._has_margin:
            caveats.append(_MARGIN)
        if audit.caveat:
            caveats.append(audit.caveat)
        if self._num_tags > 1:
            caveats.append(_TAGS)
        return " ".join(caveats) or None

    def _named(self, audit: Audit) -> Audit:
        return replace(audit, ids=self._ids(len(audit.scores)), class_names=self.class_names or audit.class_names)

    def _ids(self, count: int) -> Sequence[Any] | None:
        """The user's names for the training rows; or, for a ``Subset``, its rows in the dataset beneath it."""
        return row_ids(self._names, None if self._source_rows is None else self._source_rows.tolist(), count)
