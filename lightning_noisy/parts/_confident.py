"""The examples whose label the network predicts, as progressive early stopping chooses them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core import Buffered, ExampleTable, Run, Step, first_visits, saved
from lightning_noisy.selection import balancing_weights, label_margin


class ConfidentExamples(Buffered):
    """An example is confident if its label led, on average, over its last two visits."""

    #: Weights that give each class's confident examples the same total.
    class_weights: Tensor = saved("class_weights")

    def __init__(self) -> None:
        super().__init__()
        self._margins = ExampleTable(2).saved_as("margins")
        self._labels = ExampleTable(fill=NO_LABEL, dtype=torch.int32).saved_as("labels")
        #: Which examples are confident.
        self.mask = ExampleTable(fill=True, dtype=torch.bool).saved_as("mask")

    def record(self, step: Step) -> None:
        """Note a step's predictions."""
        assert step.ids is not None
        self._buffer(step.probs, step.labels, step.valid, step.ids)

    def _process(self, *columns: Tensor) -> None:
        probs, labels, valid, ids = columns
        margin = label_margin(probs, labels)
        step = Step(probs, labels, first_visits(ids, valid & margin.isfinite()), ids)
        self._margins.write(step, torch.stack([margin, self._margins.read(step)[:, 0].to(margin.dtype)], 1))
        self._labels.write(step, step.labels)

    def rescore(self, run: Run, forward_fn: Callable[[Any], Any]) -> None:
        """Replace the two visits by two passes in eval mode."""
        for view in range(2):
            logits, labels = run.predict(forward_fn, seed=2 * run.epoch + view)
            self._margins.values[:, view] = label_margin(
                run.task.read_logits(logits).softmax(1), labels.clamp_min(0)
            ).nan_to_num()
            self._labels.values[:] = labels

    def choose(self, run: Run) -> None:
        """Fix the mask and the class weights for this epoch."""
        labels = self._labels.values.long()
        seen = labels != NO_LABEL
        # An example not met yet counts as confident.
        self.mask.values[:] = confident = (self._margins.values.sum(1) > 0) | ~seen
        kept = torch.bincount(labels[confident & seen], minlength=run.num_classes)
        self.class_weights = balancing_weights(kept)
