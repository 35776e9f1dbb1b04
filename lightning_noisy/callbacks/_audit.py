"""Finding wrong labels from the fit that was running anyway."""

from collections.abc import Collection, Sequence
from typing import Any

from lightning_noisy import LabelAudit, ObjectiveCallback, Run, Step
from lightning_noisy.parts import ClassAuditor
from lightning_noisy.tasks import PairAuditor


class LabelAuditCallback(ObjectiveCallback):
    """Rank the labels to re-check, and estimate the noise. It only watches: training is unchanged.

    The answer rests on the predictions and margins from before the network began to memorise wrong labels, so
    training for longer does not wear it away.

    Args:
        class_names: For the CSV file and the report.
        **kwargs: See :class:`ObjectiveCallback`.
    """

    def __init__(self, *, class_names: Sequence[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        #: What gathers the audit. The task chooses it.
        self.auditor: Any = ClassAuditor().saved_as("tracker")

    @property
    def tracker(self) -> ClassAuditor:
        """The noise estimate and the margins. It stays empty where examples have several labels."""
        return self.auditor if isinstance(self.auditor, ClassAuditor) else ClassAuditor()

    @property
    def result(self) -> LabelAudit:
        """The audit so far. It is also there after ``load_state_dict``."""
        if (audit := self.auditor.result(self.class_names)) is None:
            raise RuntimeError("There is no audit yet: fit for at least one epoch first.")
        return audit

    def setup_run(self, run: Run) -> None:
        if (auditor := run.task.auditor()) is None and not run.task.single_label:
            raise ValueError(f"{type(run.task).__name__} has no audit. Give it an auditor(), or remove the callback.")
        self._use(auditor)

    def restore_parts(self, keys: Collection[str]) -> None:
        # A checkpoint may be read with no fit, and so with no task to ask.
        if "auditor" in keys and isinstance(self.auditor, ClassAuditor):
            self._use(PairAuditor())

    def prepare(self, run: Run) -> None:
        if self.class_names is not None and len(self.class_names) != run.num_classes:
            raise ValueError(
                f"class_names has {len(self.class_names)} names, but the network has {run.num_classes} outputs. "
                "Give one name for each, in order."
            )

    def observe(self, step: Step) -> None:
        self.auditor.record(step)

    def end_epoch(self, run: Run) -> None:
        self.auditor.update()
        if (estimate := self.tracker.estimate) is not None:
            run.log("audit/noise_rate", estimate.rate)

    def _use(self, own: Any) -> None:
        auditor = ClassAuditor().saved_as("tracker") if own is None else own.saved_as("auditor")
        if type(auditor) is not type(self.auditor):
            self.auditor = auditor
