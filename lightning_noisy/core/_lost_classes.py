"""The check that a method has not trained a class away, which overall accuracy hides."""

import torch
from torch import Tensor

from lightning_noisy._checks import listed_classes, worded
from lightning_noisy.core._run import Run
from lightning_noisy.core._step import Step
from lightning_noisy.core._tables import Buffered
from lightning_noisy.estimation import lost_classes


class LostClasses(Buffered):
    """Counts an epoch's predictions and labels. It only warns, so this rank's rows will do, and nothing is saved."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Tensor | None = None

    def begin_epoch(self, run: Run) -> None:
        self.reset()
        self._counts = None

    def observe(self, step: Step) -> None:
        self._buffer(step.probs, step.labels, step.valid)

    def report(self, run: Run, name: str) -> None:
        self.flush()
        if self._counts is None or run.fast_dev_run or not (lost := lost_classes(*self._counts)):
            return
        method, safer = worded(name, "this method"), worded("RobustTrainingCallback", "--method auto")
        run.warn(
            f"In its last epoch with {method}, the model hardly ever gave class "
            f"{listed_classes(lost, run.class_names)}. The method may have taken a rare or hard class for noise: "
            f"compare with plain training, or use {safer}, which guards against that."
        )

    def _process(self, *columns: Tensor) -> None:
        probs, labels, valid = columns
        # A yes-or-no label that is neither is refused when the epoch ends.
        known = labels.clamp(0, probs.shape[1] - 1)
        if self._counts is None:
            self._counts = labels.new_zeros(2, probs.shape[1])
        self._counts.scatter_add_(1, torch.stack([probs.argmax(1), known]), valid.long().expand(2, -1))
