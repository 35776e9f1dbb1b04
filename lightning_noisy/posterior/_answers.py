"""Annotators' answers as arrays whose size follows their number, and what a model of them returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lightning_noisy._checks import NO_LABEL

#: The log odds that stand for certainty.
CERTAIN = 20.0
# With fewer second answers than this, annotators cannot be judged by each other.
_FEWEST_REPEATS = 30


@dataclass(frozen=True, eq=False)
class Answers:
    """Sorted by item and then by label. An item is a row with an answer, and a cell is a label given to an item.

    Attributes:
        rows: For each item, its row of the dataset.
        item: For each answer.
        worker: For each answer.
        label: For each answer.
    """

    rows: np.ndarray
    item: np.ndarray
    worker: np.ndarray
    label: np.ndarray
    size: int
    num_workers: int
    num_classes: int

    @classmethod
    def of(cls, row: np.ndarray, worker: np.ndarray, label: np.ndarray, size: int, workers: int, classes: int) -> Self:
        order = ((row.astype(np.int64) * classes + label) * workers + worker).argsort()
        row, worker, label = (column.astype(np.int32, copy=False)[order] for column in (row, worker, label))
        first = np.r_[True, row[1:] != row[:-1]]
        return cls(row[first].astype(np.int64), first.cumsum(dtype=np.int32) - 1, worker, label, size, workers, classes)

    @cached_property
    def counts(self) -> np.ndarray:
        """For each item, its answers."""
        return np.bincount(self.item)

    @cached_property
    def cell(self) -> np.ndarray:
        """For each answer."""
        return np.r_[0, (np.diff(self.item) != 0) | (np.diff(self.label) != 0)].cumsum(dtype=np.int32)

    @cached_property
    def cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each cell's item and label, and where each item's cells start."""
        first = np.r_[True, np.diff(self.cell) != 0]
        item = self.item[first]
        return item, self.label[first], np.flatnonzero(np.r_[True, np.diff(item) != 0])

    @property
    def overlap(self) -> bool:
        """Whether the annotators can be judged by each other."""
        return len(self.item) - len(self.rows) >= min(_FEWEST_REPEATS, len(self.rows) / 2)

    @cached_property
    def names_several(self) -> np.ndarray:
        """For each worker, whether it ever gives two different labels."""
        some = np.zeros(self.num_workers, np.int32)
        some[self.worker] = self.label
        return np.bincount(self.worker[self.label != some[self.worker]], minlength=self.num_workers) > 0

    @cached_property
    def like_rules(self) -> bool:
        """Whether nearly all come from workers who give one class only, which says nothing unless silence does too."""
        steady = ~self.names_several[self.worker]
        plenty = steady.sum() >= max(0.9 * len(self.label), 5 * len(np.unique(self.worker[steady])))
        return bool(plenty and len(np.unique(self.label[steady])) > 1 and self.overlap)

    @cached_property
    def copies(self) -> np.ndarray:
        """For each worker, how many say the same: the sum of its squared Jaccard indices, 1 of which is with itself."""
        given = np.bincount(self.worker)
        cast = sparse.csr_array((np.ones(len(self.worker), np.float32), (self.cell, self.worker)))
        both = (cast.T @ cast).tocoo()
        return np.bincount(both.row, (both.data / (given[both.row] + given[both.col] - both.data)) ** 2)

    def label_shares(self) -> np.ndarray:
        return (np.bincount(self.label, minlength=self.num_classes) + 1) / (len(self.label) + self.num_classes)

    @cached_property
    def majority(self) -> Tensor:
        """For each row, or ``-100``. Ties are broken at random, the same way every time."""
        item, label, starts = self.cells
        scores = np.bincount(self.cell) + np.random.default_rng(0).random(len(item)) / 2
        top = np.flatnonzero(scores == np.maximum.reduceat(scores, starts)[item])
        labels = np.full(self.size, NO_LABEL)
        labels[self.rows[item[top]]] = label[top]
        return torch.from_numpy(labels)

    @cached_property
    def most_voted(self) -> Any:
        """A sparse ``[items, C]`` matrix, which is 1 for the labels that no other has more votes than."""
        item, _, starts = self.cells
        votes = np.bincount(self.cell)
        return self.by_cell(votes == np.maximum.reduceat(votes, starts)[item])

    @cached_property
    def tied(self) -> np.ndarray:
        """For each item, whether several labels have the most votes."""
        return self.most_voted.sum(1) > 1

    @cached_property
    def dissent(self) -> float:
        """The share of the answers that are not their item's majority."""
        return float((self.majority.numpy().astype(np.int32)[self.rows][self.item] != self.label).mean())

    def by_cell(self, values: np.ndarray) -> Any:
        """A sparse ``[items, C]`` matrix."""
        _, label, starts = self.cells
        shape = len(self.rows), self.num_classes
        return sparse.csr_array((values.astype(np.float32), label, np.r_[starts, len(label)]), shape)

    def chances(self, lifts: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From each cell's log-likelihood ratio and prior chance: its posterior, and each item's other classes'."""
        item, _, starts = self.cells
        most = np.maximum(np.maximum.reduceat(lifts, starts), 0)
        rest = np.maximum(1 - np.add.reduceat(prior, starts), 1e-12) * np.exp(-most)
        joint = np.exp(lifts - most[item]) * prior
        total = np.add.reduceat(joint, starts) + rest
        joint /= total[item]
        return joint, rest / total


class Model(NamedTuple):
    """What the answers say.

    Attributes:
        table: ``[items, C]`` log-likelihoods, dense or sparse.
        offset: ``[C]``, added to every row of it.
        shares: Of the true classes.
        support: For each answer, the log-likelihood ratio for its being right, from all else about its item.
    """

    table: Any
    offset: np.ndarray
    shares: np.ndarray
    support: np.ndarray

    def logs(self, items: np.ndarray) -> Tensor:
        some = self.table[items]
        return torch.from_numpy((some.toarray() if sparse.issparse(some) else some) + self.offset.astype(np.float32))


def log_odds(chances: Any) -> Any:
    return np.log(np.maximum(chances, 1e-14) / np.maximum(1 - chances, 1e-14))


def support_of(answers: Answers, odds: np.ndarray, shares: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """From each answer's log odds of being right, were it not there. ``truth`` is negative for unchecked items."""
    support = odds.astype(np.float32) - log_odds(shares).astype(np.float32)[answers.label]
    known = np.flatnonzero((truth >= 0)[answers.item])
    support[known] = np.where(truth[answers.item[known]] == answers.label[known], CERTAIN, -CERTAIN)
    return support.clip(-CERTAIN, CERTAIN, out=support)
