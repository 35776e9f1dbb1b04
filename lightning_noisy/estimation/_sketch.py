"""A narrow, dense stand-in for any matrix, and a hash of each of its rows, from one pass."""

from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_noisy.estimation._rows import read_rows, row_chunks

#: Columns are measurements, and no embedding, if they are fewer than this or their scales are this uneven.
FEW_COLUMNS, _UNEVEN = 32, 2.5
# These only bound the cost: the widths of a sketch, the values in it, and those that the columns' scales go by.
_WIDTHS, _MOST_VALUES, _SAMPLED_VALUES = (64, 384), 1 << 25, 1 << 22


class Sketch(NamedTuple):
    """On the CPU.

    Attributes:
        points: ``[n, w]``, whose distances are about those of the rows, once no column is on a scale of its own.
        origin: Where a row of zeros would be among them; ``None`` for measurements, whose angles mean nothing.
        hashes: ``[n, 2]``, of the first and the second half of each row. A half of zeros has the hash 0.
    """

    points: Tensor
    origin: Tensor | None
    hashes: Tensor

    @classmethod
    def of(cls, features: Any, first: int | None = None) -> Self:
        """A row that holds NaN or infinity counts as all zeros. Dense rows after the ``first`` change no other."""
        size, columns = features.shape
        first = first or size
        width = min(max(_MOST_VALUES // first, _WIDTHS[0]), _WIDTHS[1], columns)
        factors = torch.randint(1 << 62, (columns,), generator=torch.Generator().manual_seed(0)) * 2 + 1
        origin: Tensor | None
        if hasattr(features[:1], "tocsr") and columns > width:
            points, hashes = _of_sparse(features[:], width, factors)
            origin = points.new_zeros(width)
        else:
            points, hashes = torch.empty(size, width, dtype=torch.float32), torch.empty(size, 2, dtype=torch.long)
            sample = read_rows(features, slice(0, first, -(-first // max(_SAMPLED_VALUES // columns, 16)))).cpu()
            sample = sample.nan_to_num_(0, 0, 0).double()
            mean, scale = sample.mean(0).float(), _scales(sample.std(0, correction=0).float())
            are_measurements = columns < FEW_COLUMNS or scale.quantile(0.9) > _UNEVEN * scale.median()
            origin = None if are_measurements else folded(-(mean / scale)[None], width)[0]
            for rows, part in row_chunks(features):
                part = part.cpu()
                terms = _bits(part).mul_(factors).tensor_split(2, 1)
                hashes[rows] = torch.stack([half.sum(1) for half in terms], 1)
                points[rows] = folded(part.sub_(mean).div_(scale), width)
        unusable = ~points.norm(dim=1, keepdim=True).isfinite()
        return cls(points.masked_fill_(unusable, 0), origin, hashes.masked_fill_(unusable, 0))

    def rows(self, index: slice) -> Self:
        return self._replace(points=self.points[index], hashes=self.hashes[index])


def folded(values: Tensor, width: int) -> Tensor:
    """A random projection that needs no matrix: the columns get random signs, and are summed in turn."""
    if values.shape[1] <= width:
        return values
    signed = values * _signs(values.shape[1], values.device)
    return pad(signed, (0, -values.shape[1] % width)).view(len(values), -1, width).sum(1)


@lru_cache(16)
def _signs(count: int, device: torch.device) -> Tensor:
    return (2 * torch.randint(2, (count,), generator=torch.Generator().manual_seed(0)) - 1).to(device, torch.float32)


def _of_sparse(matrix: Any, width: int, factors: Tensor) -> tuple[Tensor, Tensor]:
    size, count = matrix.shape
    entries = matrix.tocoo()
    rows, columns = (torch.from_numpy(index.astype(np.int64)) for index in (entries.row, entries.col))
    values = torch.from_numpy(entries.data.astype(np.float32))
    mean, square = (columns.bincount(values.double().nan_to_num(0, 0, 0) ** power, count) / size for power in (1, 2))
    weights = _signs(count, values.device) / _scales((square - mean**2).clamp_min(0).sqrt().float())
    points = values.new_zeros(size, width).index_put_((rows, columns % width), values * weights[columns], True)
    halves = (2 * columns >= count).long()
    hashes = rows.new_zeros(size, 2).index_put_((rows, halves), _bits(values) * factors[columns], True)
    return points, hashes


def _bits(values: Tensor) -> Tensor:
    # Adding 0 turns -0 into 0. Round numbers end in many zero bits, which a product would keep.
    bits = (values + 0.0).view(torch.int32)
    return (bits ^ (bits >> 16)).long()


def _scales(spread: Tensor) -> Tensor:
    """Columns on a large scale are brought down, and those that hardly vary are not blown up."""
    return spread + spread[spread > 0].median().nan_to_num(1.0)
