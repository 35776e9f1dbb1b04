"""Class probabilities from the labels of each example's neighbours (after SimiFeat; Zhu, Dong and Liu, 2022)."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_noisy.estimation import (
    FEW_COLUMNS,
    Subset,
    check_finite,
    nearest_neighbours,
    read_rows,
    row_chunks,
    shuffled,
)

_GROUP = 100_000


class Neighbours(NamedTuple):
    """Of some rows: the ``[B, k]`` positions of their nearest others, and those others' weights, which sum to ``k``."""

    rows: Tensor
    nearest: Tensor
    weights: Tensor

    def votes(self, labels: Tensor, num_classes: int) -> Tensor:
        """``[B, C]`` shares. One more vote is split evenly, so that no class has probability 0."""
        votes = torch.full((len(self.rows), num_classes), 1 / num_classes, dtype=torch.float32)
        votes.scatter_add_(1, labels[self.nearest].long(), self.weights)
        return votes / votes.sum(1, keepdim=True)


def neighbours_of(
    features: Any, labels: Tensor, rows: Tensor, num_classes: int, k: int | None, most: int | None = None
) -> Iterator[Neighbours]:
    """Those of ``rows``, a few at a time. An example is not its own neighbour.

    Very many rows are split at random into groups of ``most`` that vote among themselves, so the time stays linear.
    """
    order = rows[shuffled(len(rows))]
    for group in order.tensor_split(math.ceil(len(rows) / max(most or _GROUP, 200 * num_classes))):
        group = group.sort().values
        part = features if len(group) == features.shape[0] else Subset(features, group)
        # Use no more neighbours than half of the median class size.
        counts = labels[group].bincount()
        count = k or min(max(int(counts[counts > 0].median()) // 2, 3), 40)
        similarities, indices = nearest_neighbours(_for_cosine_search(part), count)
        count = indices.shape[1]
        for chunk, weights in row_chunks(similarities, max((1 << 18) // num_classes, 1)):
            weights = weights.clamp_min_(0) / torch.arange(1, count + 1).sqrt()
            weights *= count / weights.sum(1, keepdim=True).clamp_min(1e-30)
            yield Neighbours(group[chunk], group[indices[chunk]], weights)


def _for_cosine_search(features: Any) -> Any:
    """Few columns are measurements. Append a large constant, so that cosine ranking approximates Euclidean ranking."""
    if features.shape[1] >= FEW_COLUMNS:
        return features
    check_finite(features)
    points = read_rows(features, slice(None))
    points -= points.mean(0)
    constant = 3 * points.square().sum(1).mean().sqrt()
    return torch.cat([points, constant.expand(len(points), 1)], 1)
