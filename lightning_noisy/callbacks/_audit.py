"""Finding wrong labels from the fit that was running anyway."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_noisy import LabelAudit, MultiLabelAudit, ObjectiveCallback, Run, Step, saved
from lightning_noisy.audit.files import AuditFolder
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.losses import LossFunction
from lightning_noisy.parts import NO_LABEL, FitPosterior, PositionAuditor
from lightning_noisy.tasks import PairAuditor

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


class LabelAuditCallback(ObjectiveCallback):
    """Rank the labels to re-check, and estimate the noise. It only watches: training is unchanged.

    The answer rests on the predictions and margins from before the network began to memorise wrong labels, so
    training for longer does not wear it away.

    Args:
        out: A folder for ``issues.csv``, ``report.html`` and ``metrics.json``, written when the fit ends. With this
            package's data modules they have the file's class names, ids and row numbers, and show the examples.
        class_names: For the CSV file and the report.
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
    #: Where the files go, if anywhere.
    out: AuditFolder | None = None
    _num_tags: int = saved("num_tags", 0)
    _mixed_share: float = saved("mixed_share", 0.0)
    _has_margin: bool = saved("has_margin", False)
    _source_rows: Tensor | None = saved("source_rows")

    def __init__(
        self,
        *,
        out: str | Path | None = None,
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
        source: Any = ids
        self._names = None
        if hasattr(source, "__len__") and not isinstance(source, str):
            self._names, source = (
                [str(name) for name in (source.tolist() if hasattr(source, "tolist") else source)],
                None,
            )
        super().__init__(
            unpack=unpack, logits=logits, classification_term=classification_term, ids=source, num_examples=num_examples
        )
        self.out = None if out is None else AuditFolder(out)
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        self.share_checked(verified, reviewed, self.class_names)
        self.share_missing(background)
        self._positions = PositionAuditor().saved_as("positions")
        #: What gathers the audit. The task chooses it.
        self.auditor: Any = FitPosterior().saved_as("tracker")
        self._cached: tuple[Any, Any] = (None, None)

    @property
    def tracker(self) -> FitPosterior:
        """The noise estimate and the margins. It stays empty on :class:`MultiLabelNoisyClassifier`."""
        return self.auditor if isinstance(self.auditor, FitPosterior) else FitPosterior()

    @property
    def result(self) -> LabelAudit:
        """The audit so far, also after ``load_state_dict``.

        For tags it is a :class:`MultiLabelAudit`, and for labels per token or pixel a :class:`PositionAudit`.
        """
        if (audit := self._in_use.result(self.class_names)) is None:
            if self._mixed_share:
                raise RuntimeError("There is no audit: every row was too mixed to stand for its example.")
            raise RuntimeError("There is no audit yet: fit for at least one epoch first.")
        if audit is not self._cached[0]:
            self._cached = audit, self._for_the_user(audit)
        return self._cached[1]

    def setup_run(self, run: Run) -> None:
        if (auditor := run.task.auditor()) is None and not run.task.single_label:
            raise ValueError(f"{type(run.task).__name__} has no audit. Give it an auditor(), or remove the callback.")
        self._use(auditor)
        if self.out is not None and run.rank == 0:
            self.out.check(getattr(run.trainer, "callbacks", ()))

    def restore_parts(self, keys: Collection[str]) -> None:
        # A checkpoint may be read with no fit, and so with no task to ask.
        if "auditor" in keys and isinstance(self.auditor, FitPosterior):
            self._use(PairAuditor())

    def prepare(self, run: Run) -> None:
        width = run.num_tags if run.num_tags > 1 else run.num_classes
        if self.class_names is not None and len(self.class_names) != width:
            raise ValueError(
                f"class_names has {len(self.class_names)} names, but the network has {width} outputs. "
                "Give one name for each, in order."
            )
        if run.logits_see_labels:
            run.warn(_MARGIN)
        self._num_tags, self._has_margin, self._source_rows = run.num_tags, run.logits_see_labels, run.source_rows
        self._ids(run.num_examples // (run.num_tags or 1))

    def observe(self, step: Step) -> None:
        if not isinstance(self._in_use, FitPosterior):
            self._in_use.record(step)

    def end_epoch(self, run: Run) -> None:
        self._mixed_share, self._source_rows = run.mixed_share or self._mixed_share, run.source_rows
        if self.per_position:
            if (noise := self._positions.tracker.noise) is not None:
                run.log("audit/noise_rate", noise.rate)
            return
        if not isinstance(self.auditor, FitPosterior):
            self.auditor.update()
        if (rates := self.tracker.rates) is not None:
            run.log("audit/noise_rate", rates[1])

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        # Unlike end_training, this is also called when a resumed fit has no epoch left.
        if self.out is not None and trainer.is_global_zero and not trainer.fast_dev_run:
            self.out.write(self.result, trainer.datamodule)

    def end_training(self, run: Run) -> None:
        if self.out is not None and run.rank == 0 and run.trainer is None:
            self.out.write(self.result)

    @property
    def _in_use(self) -> Any:
        return self._positions if self.per_position else self.auditor

    def _use(self, own: Any) -> None:
        auditor = FitPosterior().saved_as("tracker") if own is None else own.saved_as("auditor")
        if type(auditor) is not type(self.auditor):
            self.auditor = auditor.only_for("examples")

    def _for_the_user(self, audit: Any) -> Any:
        if self.per_position:
            return replace(audit, ids=self._ids(len(audit.scores)))
        if not isinstance(audit, LabelAudit | MultiLabelAudit):
            return audit
        mixed = _MIXED.format(1 - self._mixed_share, (audit.labels == NO_LABEL).float().mean()) * bool(
            self._mixed_share
        )
        caveats = [mixed, _MARGIN * self._has_margin, audit.caveat, _TAGS * (self._num_tags > 1)]
        if not getattr(audit, "num_verified", 0):
            audit = replace(audit, caveat=" ".join(filter(None, caveats)) or None)
        if self._num_tags > 1:
            audit = MultiLabelAudit.from_pairs(audit, self._num_tags)
        return replace(audit, ids=self._ids(len(audit.labels)))

    def _ids(self, count: int) -> Sequence[Any] | None:
        rows = None if self._source_rows is None or len(self._source_rows) != count else self._source_rows.tolist()
        if self._names is None or (len(self._names) == count and (rows is None or max(rows) >= count)):
            return self._names or rows
        if rows is None or max(rows) >= len(self._names):
            raise ValueError(
                f"ids has {len(self._names):,} names, but the training dataset has {count:,} rows. Give one for "
                "each of them, or for each row of the dataset that it is a Subset of."
            )
        return [self._names[row] for row in rows]
