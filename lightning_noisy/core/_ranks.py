"""Collectives that do nothing on one process."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler


@dataclass(frozen=True)
class Ranks:
    """This process's place among the others."""

    rank: int = 0
    world: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def sum(self, values: Tensor) -> Tensor:
        return self._reduce(values, "SUM")

    def max(self, values: Tensor) -> Tensor:
        return self._reduce(values, "MAX")

    def gather(self, rows: Tensor) -> Tensor:
        """Interleave every rank's rows, which undoes how a ``DistributedSampler`` dealt them."""
        rows = rows.detach()
        if self.world == 1:
            return rows
        parts = [torch.empty_like(rows, memory_format=torch.contiguous_format) for _ in range(self.world)]
        dist.all_gather(parts, rows.contiguous())
        return torch.stack(parts, 1).flatten(0, 1)

    def concatenate(self, rows: Tensor) -> Tensor:
        """Every rank's rows, however many each has. It waits for the device."""
        if self.world == 1:
            return rows
        lengths = self.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
        padded = torch.cat([rows, rows.new_zeros(max(lengths) - len(rows), *rows.shape[1:])])
        everyone = self.gather(padded)
        return torch.cat([everyone[rank :: self.world][:length] for rank, length in enumerate(lengths)])

    def gather_objects(self, value: Any) -> list[Any]:
        """Each rank's value, which is pickled."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value)
        return values

    def local(self, rows: Tensor) -> Tensor:
        """This rank's share of gathered rows."""
        return rows[self.rank :: self.world]

    def broadcast_(self, values: Tensor) -> None:
        if self.world > 1:
            dist.broadcast(values, 0)

    def _reduce(self, values: Tensor, operation: str) -> Tensor:
        values = values.detach()
        if self.world > 1:
            values = values.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(values, getattr(dist.ReduceOp, operation))
        return values


def rows_before_padding(loader: Any) -> int | None:
    """How many of this rank's rows come before the repeats that even out the ranks, if there are any."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return None
    dataset: Any = sampler.dataset
    real = len(range(sampler.rank, len(dataset), sampler.num_replicas))
    return real if real < len(sampler) else None
