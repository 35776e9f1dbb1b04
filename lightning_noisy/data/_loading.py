"""Batches from tensors in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler


@dataclass(eq=False, repr=False)
class BatchedDataset(Dataset[tuple[Tensor, ...]]):
    """The chosen ``rows`` of inputs and labels. A whole batch is fetched and transformed at a time."""

    inputs: Tensor
    labels: Tensor
    rows: Tensor
    transform: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(part[0] for part in self.__getitems__([index]))

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        rows = self.rows[indices]
        return self.transform(self.inputs.index_select(0, rows)), self.labels[rows].long()

    def loader(
        self, trainer: Trainer | None, batch_size: int, seed: int, shuffle: bool, num_workers: int = 0
    ) -> DataLoader[Any]:
        return shared_loader(self, trainer, batch_size, seed, shuffle, collate_fn=tuple, num_workers=num_workers)


def shared_loader(
    dataset: Dataset[Any], trainer: Trainer | None, batch_size: int, seed: int, shuffle: bool, **options: Any
) -> DataLoader[Any]:
    """This process's share of each batch."""
    world, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
    # On one device too: the order then depends on the seed and the epoch alone, also after a resume.
    sampler: Any = DistributedSampler(dataset, world, rank, shuffle=shuffle, seed=seed)
    return DataLoader(dataset, batch_size=max(1, round(batch_size / world)), sampler=sampler, **options)
