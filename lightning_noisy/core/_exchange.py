"""The collectives of one step, combined into one wherever that is possible."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_noisy.core._ranks import Ranks


class Exchange:
    """Every collective also carries what the objective divides by, so the reduction needs none of its own.

    Args:
        counts: ``[B, 2]``: each row's part in the loss's denominator before any selection, and whether it is valid.
        capacity: A batch length that no rank exceeds, if one is known.
    """

    def __init__(self, ranks: Ranks, counts: Tensor, capacity: int | None) -> None:
        self.ranks = ranks
        self._counts = counts
        self._capacity = capacity
        self._all_counts: Tensor | None = None
        self._totals: Tensor | None = None
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._declared: list[tuple[Tensor, Tensor]] = []

    def gather(self, values: Tensor) -> Tensor:
        if (known := self._global(values)) is not None:
            return known
        if self._capacity is None:
            self._capacity = int(self.ranks.max(torch.tensor(len(values), device=values.device)))
        length = max(self._capacity, len(values))
        padded = _padded(values.detach(), length, torch.inf if values.is_floating_point() else 0)
        # As raw bytes, two tensors of any types travel as one.
        parts = [
            part.reshape(length, -1).contiguous().view(torch.uint8)
            for part in (padded, _padded(self._counts, length, 0))
        ]
        gathered, counts = self.ranks.gather(torch.cat(parts, 1)).split([part.shape[1] for part in parts], 1)
        self._all_counts = counts.flatten().clone().view(self._counts.dtype).view(-1, 2)
        self._totals = self._all_counts.sum(0)
        gathered = gathered.flatten().clone().view(values.dtype).view(-1, *values.shape[1:])
        self._pairs.append((values, gathered))
        return gathered

    def local(self, values: Tensor) -> Tensor:
        rows = self.ranks.local(values)[: len(self._counts)]
        self._pairs.append((rows, values))
        return rows

    def sum(self, values: Tensor) -> Tensor:
        """A vector's sum over the ranks."""
        sums = self.ranks.sum(torch.cat([values, self._counts.sum(0)]))
        self._totals = sums[-2:]
        return sums[:-2]

    def declare(self, mask: Tensor, total: Tensor) -> None:
        """Note what a selection adds to the loss's denominator over all ranks, which :meth:`sum` has shown."""
        self._declared.append((mask, total))

    def totals(self, factors: Sequence[Tensor] = ()) -> Tensor | None:
        """The sums of ``counts``, the first weighted by ``factors``, if what has been exchanged is enough."""
        if not factors:
            return self._totals
        for mask, total in self._declared if len(factors) == 1 else ():
            if mask is factors[0] and self._totals is not None:
                return torch.stack([total.to(self._totals.dtype), self._totals[1]])
        known = [self._global(factor) for factor in factors]
        if self._all_counts is None:
            return None
        counted, valid = self._all_counts.unbind(1)
        for factor in known:
            if factor is None:
                return None
            counted = torch.where(valid > 0, counted * factor.detach(), 0)
        return torch.stack([counted, valid]).sum(1)

    def _global(self, local: Tensor) -> Tensor | None:
        return next((everyone for mine, everyone in self._pairs if mine is local), None)


def _padded(rows: Tensor, length: int, fill: float) -> Tensor:
    missing = length - len(rows)
    return torch.cat([rows, rows.new_full((missing, *rows.shape[1:]), fill)]) if missing else rows
