"""A bounded record of one visit of each sentence or picture: its labels, and what the network disputed."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy.audit import Snapshots, class_type, most_positions
from lightning_noisy.core import ExampleTable, ManagedPart, Ranks, Step, tensors_in


class _GrowingTable(ExampleTable):
    """As wide as the widest row so far, so that short sentences take little room."""

    def __init__(self, dtype: torch.dtype, width: int = 1) -> None:
        super().__init__(width, dtype=dtype)

    def write(self, step: Step, values: Tensor) -> None:
        self._widen(values.shape[1])
        super().write(step, F.pad(values, (0, self._rows.shape[1] - values.shape[1])))

    def read_as(self, step: Step, like: Tensor) -> Tensor:
        """The step's rows, as wide as these."""
        self._widen(like.shape[1])
        return self.read(step)[:, : like.shape[1]]

    def _widen(self, width: int) -> None:
        if width > (present := self._rows.shape[1]):
            # By at least a quarter, so that the table is seldom copied.
            self._stored = F.pad(self._rows, (0, max(width, present * 5 // 4) - present))

    def merge(self, ranks: Ranks) -> None:
        if ranks.world > 1 and self._written is not None:
            missing = int(ranks.max(torch.tensor(self._rows.shape[1], device=ranks.device))) - self._rows.shape[1]
            self._stored = F.pad(self._rows, (0, missing)) if missing else self._stored
        super().merge(ranks)


class SnapshotTables(ManagedPart):
    """The :class:`Snapshots` of a fit."""

    def __init__(self) -> None:
        # Labels are stored plus one, so that 0 is a position with none.
        self._labels, self._others, self._doubts, self._pictures = (
            _GrowingTable(torch.uint8).saved_as(key) for key in ("labels", "others", "doubts", "pictures")
        )
        self._places = _GrowingTable(torch.int32).saved_as("places")
        # Height (0 for a sentence), width, stride, offset, the picture's channels, and a sentence's length or a
        # volume's depth.
        self._layouts = _GrowingTable(torch.int32, 6).saved_as("layouts")

    def read(self) -> Snapshots:
        tables = (self._labels, self._others, self._doubts, self._pictures, self._places, self._layouts)
        return Snapshots(*(table.values.to("cpu", copy=True) for table in tables))

    def write(self, examples: Step, visit: Snapshots, weight: Tensor) -> None:
        """``weight`` is the visit's part in the mean of the doubts, if the example is demonstrably as it was."""
        columns = [(self._labels, visit.labels), (self._layouts, visit.layouts)]
        is_same = torch.ones_like(weight, dtype=torch.bool)
        for table, values in [*columns, (self._pictures, visit.pictures)] if visit.pictures.numel() else columns:
            is_same &= (table.read_as(examples, values) == values).all(1)
            table.write(examples, values)
        if visit.places.numel():
            self._places.write(examples, visit.places)
        earlier = self._doubts.read_as(examples, visit.doubts).float()
        self._doubts.write(examples, earlier.lerp(visit.doubts, weight.where(is_same, 1)[:, None]).round().byte())
        self._others.write(examples, visit.others)

    def allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        self._labels.dtype = self._others.dtype = class_type(num_classes)

    def bytes_needed(self, num_examples: int, num_classes: int) -> int:
        # Not yet knowing whether they are pictures, it counts what sentences would take.
        return num_examples * most_positions(num_examples, num_classes, True) * 7 * (not self._layouts.allocated)


def find_picture(inputs: Any, shape: tuple[int, ...]) -> Tensor | None:
    """Among the network's inputs, the first that can be the pictures of masks with this shape."""
    for tensor in tensors_in(inputs):
        tensor = tensor[:, None] if tensor.shape == shape else tensor
        tensor = tensor.movedim(-1, 1) if tensor.shape[:-1] == shape and tensor.shape[2:] != shape[1:] else tensor
        is_picture = tensor.ndim == len(shape) + 1 and len(tensor) == shape[0] and math.prod(tensor.shape[2:]) > 1
        if is_picture and (tensor.is_floating_point() or tensor.dtype == torch.uint8):
            return tensor
    return None
