"""Nearest neighbours: exact ones by cosine similarity, and close ones by distance in time linear in the rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import check_count
from lightning_noisy.estimation._rows import as_matrix, check_finite, read_rows

_BLOCK_VALUES = 1 << 22
# The most rows that are all compared with each other. More are dealt into leaves of at most this size, several times.
_ALL_PAIRS, _LEAF, _TREES = 2500, 256, 3


def nearest_neighbours(features: Any, k: int) -> tuple[Tensor, Tensor]:
    """Return ``[n, k]`` similarities and positions of each row's neighbours, nearest first, on the CPU.

    A row is never its own neighbour, so ``k`` is at most ``n - 1``. The time grows as ``n**2``, and is spent on
    the device that holds ``features``; beyond the result, the memory is constant.
    """
    features = as_matrix(features, "features")
    size, width = features.shape
    k = min(check_count(k, "k"), size - 1)
    check_finite(features)
    similarities, indices = torch.full((size, k), -torch.inf), torch.zeros(size, k, dtype=torch.long)

    def keep_nearest(rows: slice, candidates: Tensor, first: int) -> None:
        new = candidates.topk(min(k, candidates.shape[1]), sorted=False)
        best = torch.cat([similarities[rows], new.values.cpu()], 1).topk(k)
        indices[rows] = torch.cat([indices[rows], new.indices.cpu() + first], 1).gather(1, best.indices)
        similarities[rows] = best.values

    block = 2048 if hasattr(features[:1], "tocsr") else min(max(_BLOCK_VALUES // width, 64), 2048)
    blocks = [slice(start, start + block) for start in range(0, size, block)]
    for number, rows in enumerate(blocks):
        queries = _unit_rows(features, rows)
        keep_nearest(rows, _products(queries, queries).fill_diagonal_(-torch.inf), rows.start)
        # Similarity is symmetric, so each pair of blocks is multiplied once.
        for columns in blocks[:number]:
            products = _products(queries, _unit_rows(features, columns))
            keep_nearest(rows, products, columns.start)
            keep_nearest(columns, products.T.contiguous(), rows.start)
    return similarities, indices


def close_neighbours(points: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """``[n, k]`` distances and positions of close rows, nearest first.

    Past a few thousand rows, each is compared only with those that share its leaf in a random projection tree
    (Dasgupta and Freund, 2008). Rows that are very close nearly always do.
    """
    size = len(points)
    generator = torch.Generator().manual_seed(0)
    everything = torch.arange(size)
    is_small = size <= _ALL_PAIRS
    trees = [iter([everything])] if is_small else [_leaves(points, everything, generator) for _ in range(_TREES)]
    distances, nearest = points.new_full((size, k), torch.inf), torch.full((size, k), -1)
    for leaves in trees:
        for rows in leaves:
            leaf = points[rows]
            new = distances_between(leaf, leaf).fill_diagonal_(torch.inf).topk(k, largest=False, sorted=False)
            found, earlier = rows[new.indices], nearest[rows]
            values = new.values.masked_fill_((found[:, :, None] == earlier[:, None]).any(2), torch.inf)
            best = torch.cat([distances[rows], values], 1).topk(k, largest=False)
            distances[rows], nearest[rows] = best.values, torch.cat([earlier, found], 1).gather(1, best.indices)
    return distances, nearest


def distances_between(queries: Tensor, keys: Tensor) -> Tensor:
    """Products are quick, but lose the digits of short distances, which in few dimensions are all that there are."""
    centre = queries.mean(0)
    mode = "use_mm_for_euclid_dist" if keys.shape[1] > 16 else "donot_use_mm_for_euclid_dist"
    return torch.cdist(queries - centre, keys - centre, compute_mode=mode)


def _leaves(points: Tensor, rows: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    if len(rows) <= _LEAF:
        yield rows
        return
    # Rows spread most along the leading directions of a sample, so a cut across those parts few close pairs.
    sample = points[rows[torch.randint(len(rows), (64,), generator=generator)]]
    sample = sample - sample.mean(0)
    direction = (sample @ sample[0]) @ sample
    along = torch.cat([points[some] @ direction for some in rows.split(_ALL_PAIRS)])
    for half in rows[along.argsort(stable=True)].tensor_split(2):
        yield from _leaves(points, half, generator)


def _unit_rows(features: Any, rows: slice) -> Any:
    part = features[rows]
    if hasattr(part, "tocsr"):
        part = part.astype(np.float32)
        return part.multiply(1 / np.sqrt(part.multiply(part).sum(1).reshape(-1, 1)).clip(1e-30)).tocsr()
    part = read_rows(part, slice(None))
    return part.div_(part.norm(dim=1, keepdim=True).clamp_min(1e-30))


def _products(queries: Any, keys: Any) -> Tensor:
    products = queries @ keys.T
    return products if isinstance(products, Tensor) else torch.from_numpy(products.toarray())
