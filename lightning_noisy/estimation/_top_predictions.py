"""Predictions kept as a few classes per example, so that memory does not grow with the class count."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_noisy.estimation._agreement import Agreement, lost_classes

WIDTH = 5


class TopPredictions(NamedTuple):
    """``[n, WIDTH]`` classes and their probabilities: the given label, then the likeliest others.

    With fewer than ``WIDTH`` classes the spare columns repeat the label with probability 0.
    """

    classes: Tensor
    probs: Tensor

    @classmethod
    def from_dense(cls, probs: Tensor, labels: Tensor) -> Self:
        others = min(WIDTH, probs.shape[1]) - 1
        label = labels[:, None]
        top = probs.scatter(1, label, -1.0).topk(others, dim=1)
        spare = label.expand(-1, WIDTH - 1 - others)
        return cls(
            torch.cat([label, top.indices, spare], 1),
            torch.cat([probs.gather(1, label), top.values, probs.new_zeros(spare.shape)], 1),
        )

    @classmethod
    def cat(cls, parts: Iterable[Self]) -> Self:
        """The rows of each part in turn."""
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def placed_at(self, rows: Tensor, size: int) -> Self:
        """As these ``rows`` among ``size``, on their device. The others are all 0, which stands for no prediction."""
        columns = (column.to(rows.device) for column in self)
        return type(self)(*(column.new_zeros(size, WIDTH).index_copy_(0, rows, column) for column in columns))

    def to_dense(self, num_classes: int) -> Tensor:
        dense = self.probs.new_zeros(len(self.probs), num_classes)
        return dense.scatter_add_(1, self.classes.long(), self.probs)

    def rows(self, index: Tensor | slice) -> Self:
        return type(self)(self.classes[index], self.probs[index])

    @property
    def labels(self) -> Tensor:
        return self.classes[:, 0].long()

    @property
    def disagrees(self) -> Tensor:
        """Whether another class is likelier than the label."""
        return self.probs[:, 1] > self.probs[:, 0]

    @property
    def predicted(self) -> Tensor:
        return torch.where(self.disagrees, self.classes[:, 1], self.classes[:, 0]).long()

    @property
    def confidence(self) -> Tensor:
        return torch.maximum(self.probs[:, 0], self.probs[:, 1])

    @property
    def present(self) -> Tensor:
        """Whether each row has a prediction."""
        return self.confidence > 0

    def agreement(self, num_classes: int) -> Agreement:
        """With the labels, over the rows that have a prediction."""
        return Agreement.of(self.predicted[self.present], self.labels[self.present], num_classes)

    def lost_classes(self, num_classes: int) -> list[int]:
        """Those that are predicted under a tenth as often as they are given, in the rows that have a prediction."""
        present = self.present
        found = self.predicted[present].bincount(minlength=num_classes)
        return lost_classes(found, self.labels[present].bincount(minlength=num_classes))
