"""Batches from inputs in memory or on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import suggested_max_num_workers
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from lightning_noisy.app.formats import Inputs, LazyInputs, read

_MOST_WORKERS = 4


@dataclass
class _RawBatch:
    """A worker's batch, which is transformed when the main process unpickles it.

    Pictures then travel as bytes, at a quarter of the size, and need no shared memory, of which containers have little.
    """

    transform: Callable[[Tensor], Tensor]
    values: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        return _transform, (self.transform, self.values)


def _transform(transform: Callable[[Tensor], Tensor], values: np.ndarray) -> Tensor:
    return transform(torch.from_numpy(values))


@dataclass(eq=False, repr=False)
class BatchedDataset(Dataset[tuple[Tensor, ...]]):
    """The chosen ``rows`` of inputs and labels. A whole batch is fetched and transformed at a time.

    Its loader needs ``collate_fn=tuple``.
    """

    inputs: Inputs
    labels: Tensor
    rows: Tensor
    transform: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        rows = self.rows[[index]]
        return self.transform(read(self.inputs, rows))[0], self.labels[rows].long()[0]

    def __getitems__(self, indices: list[int]) -> tuple[Any, ...]:
        rows = self.rows[indices]
        values = read(self.inputs, rows)
        sent = isinstance(self.inputs, LazyInputs) and get_worker_info() is not None
        return _RawBatch(self.transform, values.numpy()) if sent else self.transform(values), self.labels[rows].long()


def default_workers(inputs: Inputs, trainer: Trainer | None) -> int:
    """For each process: none unless the inputs are on disk."""
    if not isinstance(inputs, LazyInputs) or not inputs.on_disk:
        return 0
    return min(suggested_max_num_workers(trainer.num_devices if trainer else 1), _MOST_WORKERS)
