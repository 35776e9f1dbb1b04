"""Batches from inputs in memory or on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import suggested_max_num_workers
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from lightning_noisy.app.formats import Inputs, LazyInputs, read

_MOST_WORKERS = 4


@dataclass
class _Unfinished:
    """A worker's batch, which is transformed as it arrives.

    Pictures so travel as bytes, at a quarter of the size, and need no shared memory, of which containers have little.
    """

    transform: Callable[[Tensor], Tensor]
    values: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        return _finish, (self.transform, self.values)


def _finish(transform: Callable[[Tensor], Tensor], values: np.ndarray) -> Tensor:
    return transform(torch.from_numpy(values))


@dataclass(eq=False, repr=False)
class BatchedDataset(Dataset[tuple[Tensor, ...]]):
    """The chosen ``rows`` of inputs and labels. A whole batch is fetched and transformed at a time."""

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
        return _Unfinished(self.transform, values.numpy()) if sent else self.transform(values), self.labels[rows].long()

    def loader(
        self, trainer: Trainer | None, batch_size: int, seed: int, shuffle: bool, num_workers: int = 0, **options: Any
    ) -> DataLoader[Any]:
        return shared_loader(
            self, trainer, batch_size, seed, shuffle, collate_fn=tuple, num_workers=num_workers, **options
        )


def default_workers(inputs: Inputs, trainer: Trainer | None) -> int:
    """For each process: none unless the inputs are on disk."""
    if not isinstance(inputs, LazyInputs) or not inputs.on_disk:
        return 0
    return min(suggested_max_num_workers(trainer.num_devices if trainer else 1), _MOST_WORKERS)


def shared_loader(
    dataset: Dataset[Any], trainer: Trainer | None, batch_size: int, seed: int, shuffle: bool, **options: Any
) -> DataLoader[Any]:
    """This process's share of each batch."""
    world, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
    # On one device too: the order then depends on the seed and the epoch alone, also after a resume.
    sampler: Any = DistributedSampler(dataset, world, rank, shuffle=shuffle, seed=seed)
    return DataLoader(dataset, batch_size=max(1, round(batch_size / world)), sampler=sampler, **options)
