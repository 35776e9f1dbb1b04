"""Inputs that are too large to hold, and are read a batch at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lightning_noisy._memory import free_memory

# The most bytes that all the processes together keep in memory, which is far quicker than decoding in every epoch.
_MOST_HELD = 5 << 28
_CHUNK_VALUES = 1 << 23


@dataclass(frozen=True, eq=False)
class LazyInputs:
    """Stands in for a tensor with a row for each example. Choosing rows reads nothing.

    Attributes:
        reader: From row numbers in the source to their values. It can be pickled, for loader workers.
        rows: Those numbers.
        row_shape: Of one example.
        on_disk: Whether reading is slow enough for workers to help.
    """

    reader: Callable[[Tensor], Tensor]
    rows: Tensor
    row_shape: tuple[int, ...]
    on_disk: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.row_shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, rows=self.rows[rows])


Inputs = Tensor | LazyInputs


def can_hold(size: int, processes: int = 1) -> bool:
    """Whether each process should keep a copy of that many bytes."""
    return size * processes <= min(_MOST_HELD, free_memory() / 4)


def read(inputs: Inputs, rows: Any = slice(None)) -> Tensor:
    """The values of the rows that a slice or a tensor chooses."""
    if isinstance(inputs, LazyInputs):
        return inputs.reader(inputs.rows[rows])
    return inputs.index_select(0, rows) if torch.is_tensor(rows) else inputs[rows]


def chunks(inputs: Inputs, most: int = 4096) -> Iterator[Tensor]:
    """All the values, at ``most`` that many rows at a time, and fewer if rows are large."""
    size = max(1, min(most, _CHUNK_VALUES // math.prod(inputs.shape[1:])))
    return (read(inputs, slice(start, start + size)) for start in range(0, len(inputs), size))
