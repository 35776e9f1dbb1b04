"""The audit of several tags per example, gathered during a fit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit import MultiLabelAudit, audit_pairs
from lightning_noisy.core import ExampleTable, Run, Step, saved
from lightning_noisy.tasks._auditor import Auditor


class PairAuditor(Auditor):
    """Keeps each (example, label) pair's mean prediction and given label, in 5 bytes.

    The module's ``positive_rate`` and ``negative_rate`` say how many pairs are wrong, and the predictions say which.
    """

    key = "auditor"
    rates: Tensor | None = saved("rates")

    def __init__(self) -> None:
        self.probs = ExampleTable("classes").saved_as("probs")
        self._labels = ExampleTable("classes", fill=NO_LABEL, dtype=torch.int8).saved_as("labels")
        self._visits = ExampleTable(dtype=torch.int32).saved_as("visits")

    def setup_run(self, run: Run) -> None:
        if not all(hasattr(run.module, name) for name in ("positive_rate", "negative_rate")):
            raise ValueError(
                f"An audit of several labels per example needs their flip rates, and {type(run.module).__name__} "
                "has no positive_rate and negative_rate. Train with MultiLabelNoisyClassifier, which estimates them."
            )

    def record(self, step: Step) -> None:
        visits = self._visits.read(step) + 1
        probs = self.probs.read(step)
        # Every epoch counts alike, so the predictions from before memorisation are never lost.
        self.probs.write(step, probs + (step.logits.detach().sigmoid() - probs) / visits[:, None])
        self._labels.write(step, step.labels)
        self._visits.write(step, visits)

    def end_epoch(self, run: Run) -> None:
        self.rates = torch.stack([run.module.positive_rate, run.module.negative_rate])

    def result(self, class_names: Sequence[str] | None = None) -> MultiLabelAudit | None:
        if self.rates is None:
            return None
        return audit_pairs(self._labels.values, self.probs.values, *self.rates, class_names=class_names)
