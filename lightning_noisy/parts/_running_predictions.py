"""A moving average of each example's prediction, in memory that does not grow with the classes."""

import torch
from torch import Tensor

from lightning_noisy.core import Buffered, ExampleTable, Step, first_visits
from lightning_noisy.estimation import WIDTH, TopPredictions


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

    def update(self, step: Step, rate: Tensor | float) -> None:
        """:meth:`blend` with no buffering. An example's first prediction is stored as it is."""
        is_new = self._probs.read(step).sum(1, keepdim=True) == 0
        self.blend(step, torch.where(is_new, 1.0, rate).to(step.logits))
        self.flush()

    def _process(self, *columns: Tensor) -> None:
        blended, labels, valid, ids = columns
        top = TopPredictions.from_dense(blended, labels)
        step = Step(blended, labels, first_visits(ids, valid & top.probs[:, 0].isfinite()), ids)
        self._classes.write(step, top.classes)
        self._probs.write(step, top.probs)

    def allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        self._classes.dtype = torch.int16 if num_classes <= 1 << 15 else torch.int32
