"""A probability per example and class, whole or as its largest few entries."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_noisy._checks import check_count
from lightning_noisy.core import ExampleTable, ManagedPart, Run, Step, first_visits


class TopClassesTable(ManagedPart):
    """Reads and writes ``[B, C]`` like ``ExampleTable("classes")``, and keeps 8 bytes for each of ``top`` classes."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._classes = ExampleTable(top, dtype=torch.int32).saved_as("classes")
        self._values = ExampleTable(top).saved_as("values")

    def read(self, step: Step) -> Tensor:
        values = self._values.read(step)
        return values.new_zeros(step.logits.shape).scatter_add_(1, self._classes.read(step).long(), values)

    def write(self, step: Step, values: Tensor) -> None:
        assert step.ids is not None
        step = Step(step.logits, step.labels, first_visits(step.ids, step.valid & values.sum(1).isfinite()), step.ids)
        top = values.topk(self._values.values.shape[1], dim=1)
        self._classes.write(step, top.indices)
        self._values.write(step, top.values)

    def allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        self._classes.width = self._values.width = min(self._top, num_classes)


def every_example(run: Run) -> Iterator[Step]:
    """Stand-ins for steps, through which to read and write whole tables a part at a time."""
    for ids in torch.arange(run.num_examples, device=run.device).split(max((1 << 20) // run.num_classes, 1)):
        blank = torch.zeros((), device=run.device).expand(len(ids), run.num_classes)
        yield Step(blank, torch.zeros_like(ids), torch.ones_like(ids, dtype=torch.bool), ids)


def class_table(top_classes: int | None) -> ExampleTable | TopClassesTable:
    """A ``[examples, classes]`` table that keeps every class, or only each row's ``top_classes`` largest."""
    return ExampleTable("classes") if top_classes is None else TopClassesTable(check_count(top_classes, "top_classes"))
