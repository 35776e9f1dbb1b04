"""A bounded record of one visit of each sentence or picture: its labels, and what the network disputed."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy.audit import Snapshots
from lightning_noisy.core import ExampleTable, ManagedPart, Ranks, Step, tensors_in

# All snapshots take about this much, unless that would leave an example fewer positions than the least.
_BUDGET = 128 << 20
_PIXELS, _TOKENS = (32 * 32, 128 * 128), (64, 1024)


def most_positions(num_examples: int, num_classes: int, is_sequence: bool) -> int:
    """How many of an example's positions are kept."""
    least, most = _TOKENS if is_sequence else _PIXELS
    size = 1 + 2 * _class_type(num_classes).itemsize + (4 if is_sequence else 3)
    return min(max(_BUDGET // (max(num_examples, 1) * size), least), most)


def _class_type(num_classes: int) -> torch.dtype:
    return torch.uint8 if num_classes < 256 else torch.int16


class Visit(NamedTuple):
    """A batch's positions: their labels (``-1`` for none), the likeliest other classes, and the doubts.

    ``weight`` is each example's part in the running mean of its doubts.
    """

    labels: Tensor
    others: Tensor
    doubts: Tensor
    weight: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Visit":
        return Visit(function(self.labels), function(self.others), function(self.doubts), self.weight)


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
    """Of a long sentence it keeps the part around the most disputed position, and of a volume one slice."""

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

    def write_sentences(self, examples: Step, visit: Visit, most: int) -> None:
        """The visit's tensors are ``[B, T]``."""
        labelled = visit.labels >= 0
        width = min(visit.labels.shape[1], most)
        order = (~labelled).byte().argsort(dim=1, stable=True)
        lengths = labelled.sum(1)
        offsets = (visit.doubts.gather(1, order).argmax(1) - width // 2).minimum(lengths - width).clamp_min(0)
        places = order.gather(1, offsets[:, None] + torch.arange(width, device=order.device))
        self._places.write(examples, places)
        visit = visit.map(lambda grid: grid.gather(1, places))
        self._write(examples, visit, [0, lengths.clamp_max(width), 1, offsets, 0, lengths], None)

    def write_pictures(self, examples: Step, visit: Visit, stride: int, picture: Tensor | None) -> None:
        """They are ``[B, H, W]`` or ``[B, D, H, W]``, at a stride. ``picture`` has its channels second, at any size."""
        slices: Any = 0
        if depth := visit.labels.shape[1:-2].numel() * (visit.labels.ndim > 3):
            visit = visit.map(lambda grid: grid.flatten(1, -3))
            rows = torch.arange(len(visit.labels), device=visit.labels.device)
            slices = visit.doubts.pow(8).sum((2, 3)).argmax(1)
            visit = visit.map(lambda grid: grid[rows, slices])
            if picture is not None:
                picture = picture.flatten(2, -3)[rows, :, slices * picture.shape[2:-2].numel() // depth]
        size = visit.labels.shape[1:]
        channels = 0 if picture is None else 3 if picture.shape[1] >= 3 else 1
        if picture is not None:
            picture = F.interpolate(picture[:, :channels].detach(), size).float().flatten(1).nan_to_num()
            low, high = picture.aminmax(dim=1, keepdim=True)
            picture = ((picture - low) * (255 / (high - low).clamp_min(1e-12))).byte()
        self._write(examples, visit, [*size, stride, slices, channels, depth], picture)

    def _write(self, examples: Step, visit: Visit, layout: list[Any], picture: Tensor | None) -> None:
        """The doubts are averaged with those stored only if the example is demonstrably as it was."""
        visit = visit.map(lambda grid: grid.flatten(1))
        blank = visit.labels.new_zeros(len(visit.labels))
        columns = [
            (self._labels, visit.labels + 1),
            (self._layouts, torch.stack([blank + entry for entry in layout], 1)),
        ]
        is_same = blank == 0
        for table, values in columns if picture is None else [*columns, (self._pictures, picture)]:
            is_same &= (table.read_as(examples, values) == values).all(1)
            table.write(examples, values)
        earlier = self._doubts.read_as(examples, visit.doubts).float()
        doubts = earlier.lerp(255 * visit.doubts, visit.weight.where(is_same, 1)[:, None])
        self._doubts.write(examples, doubts.round().byte())
        self._others.write(examples, visit.others)

    def allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        self._labels.dtype = self._others.dtype = _class_type(num_classes)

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
