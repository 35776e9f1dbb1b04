"""Groups of rows that are the same, or far nearer to each other than chance would put them."""

import math

import torch
from torch import Tensor

from lightning_noisy.estimation._neighbours import close_neighbours, distances_between
from lightning_noisy.estimation._sampling import shuffled
from lightning_noisy.estimation._sketch import Sketch

#: Near copies are at most this part as far from each other as from any other row, and as rows usually are.
NEARNESS = 0.45
# The chance of finding near copies where there are none; and if there are some, the share that may be false
# (Benjamini and Hochberg, 1995).
_ANY_BY_CHANCE, _FALSE_SHARE = 0.001, 0.05
# A table is one of a few discrete columns if chance explains this share of its repeats.
_CHANCE_SHARE = 0.1
# The most near copies that a row can have, and exact ones on average; and the rows that the groups must leave.
_MOST_COPIES, _LEAST_PER_CLASS = 24, 10
_SAMPLE = 128


def find_copies(sketch: Sketch, num_classes: int) -> Tensor:
    """The number of each row's group of copies and near copies, or -1."""
    points, _, hashes = sketch
    size = len(points)
    itself = torch.arange(size)
    # A row of zeros, such as a text with no known word, says nothing about its example.
    known = (hashes != 0).any(1)
    exact = first_of(hashes.sum(1)).where(known, itself)
    distinct = ((exact == itself) & known).nonzero()[:, 0]
    # So few rows are the values of a category, or all that a collapsed network gives.
    is_few = len(distinct) < max(min(2 * num_classes + 1, size / 2), int(known.sum()) / _MOST_COPIES, 1)
    if is_few or _repeat_by_chance(hashes[known]):
        return torch.full((size,), -1)
    near = _first_near(points if len(distinct) == size else points[distinct])
    # Groups that swallow the classes are the classes.
    if len(near.unique()) < min(_LEAST_PER_CLASS * num_classes, len(distinct) / 2):
        return numbered(exact)
    return numbered(itself.index_copy(0, distinct, distinct[near])[exact])


def numbered(first: Tensor) -> Tensor:
    """From the first row of each row's group to the group's number, which is -1 for a row on its own."""
    has_copies = first.bincount(minlength=len(first)) > 1
    return (has_copies.cumsum(0) - 1).where(has_copies, -1)[first]


def first_rows(duplicates: Tensor) -> Tensor:
    """The inverse of :func:`numbered`."""
    duplicates = duplicates.cpu()
    return first_of(duplicates).where(duplicates >= 0, torch.arange(len(duplicates)))


def first_of(keys: Tensor) -> Tensor:
    """For each row, the first that has its key."""
    inverse = keys.unique(return_inverse=True)[1]
    rows = torch.arange(len(keys))
    return rows.scatter_reduce(0, inverse, rows, "amin", include_self=False)[inverse]


def _repeat_by_chance(hashes: Tensor) -> bool:
    """Whether other rows' halves, paired at random, would give many of the repeats. They are then separate examples."""

    def counts(keys: Tensor) -> Tensor:
        _, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
        return counts[inverse].double()

    # One column, or one category as columns of 0 and 1.
    if (hashes == 0).any(1).all() and len(hashes) > 2 * len(hashes.sum(1).unique()):
        return True
    whole, left, right = map(counts, (hashes.sum(1), *hashes.T))
    expected = ((left - whole) * (right - whole)).sum() / max(len(hashes), 1)
    return bool(expected > _CHANCE_SHARE * (whole - 1).sum() > 0)


def _first_near(points: Tensor) -> Tensor:
    """Among distinct rows. A row's near copies are the neighbours before a wide gap in its distances."""
    size = len(points)
    if size < 2 * _LEAST_PER_CLASS:
        return torch.arange(size)
    distances, nearest = close_neighbours(points, min(_MOST_COPIES, size // 2) + 1)
    inner, outer = distances[:, :-1], distances[:, 1:]
    gaps = inner < NEARNESS * outer
    if not gaps.any():
        return torch.arange(size)
    usual, dimension = _spacing(points[_joined(nearest, gaps) == torch.arange(size)])
    ratios = inner / outer.clamp(1e-30, usual)
    ranked = ratios.amin(1).sort().values
    # Among rows that are spread over so many dimensions, the power is the chance of a gap as wide.
    false_shares = (ranked.double() ** dimension).where(ranked < NEARNESS, 1) * size / torch.arange(1, size + 1)
    if false_shares.min() > _ANY_BY_CHANCE:
        return torch.arange(size)
    return _joined(nearest, ratios <= ranked[false_shares <= _FALSE_SHARE][-1])


def _spacing(points: Tensor) -> tuple[float, float]:
    """The median distance to the nearest row, and the dimension in which the rows lie (Levina and Bickel, 2004)."""
    queries = points[shuffled(len(points))[:_SAMPLE]]
    if (count := min(20, len(points) - 1)) < 4:
        return 1e-30, 1.0
    parts = [distances_between(queries, part) for part in points.split(1 << 15)]
    nearest = torch.cat(parts, 1).topk(count + 1, largest=False).indices
    steps = points[nearest] - queries[:, None]
    distances = steps.norm(dim=2).sort(1).values[:, 1:]
    growth = (distances[:, -1] / distances[:, count // 4 - 1]).log().nanmedian().clamp_min(1e-6)
    # Where most columns are discrete, neighbours differ in only a few.
    columns = steps[:, 1].count_nonzero(1).median()
    dimension = min(math.log(count / (count // 4)) / float(growth), int(columns))
    return max(float(distances[:, 0].median()), 1e-30), max(dimension, 1.0)


def _joined(nearest: Tensor, gaps: Tensor) -> Tensor:
    """The first row of each one's group, where rows join the neighbours before their last gap."""
    before = gaps.flip(1).cumsum(1, dtype=torch.uint8).flip(1) > 0
    rows, places = before.nonzero().T
    rows, others = torch.cat([rows, nearest[rows, places]]), torch.cat([nearest[rows, places], rows])
    first = torch.arange(len(nearest))
    while not torch.equal(first[rows], first[others]):
        first = first.scatter_reduce(0, rows, first[others], "amin")
        first = first[first]
    # A chain of short steps is no group: one of its rows must be near all the others.
    reach = torch.zeros_like(first).scatter_reduce(0, first, before.sum(1), "amax")
    return first.where(first.bincount()[first] <= reach[first] + 1, torch.arange(len(first)))
