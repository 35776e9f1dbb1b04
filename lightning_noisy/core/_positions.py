"""Labels per token or pixel. Each position is a row of the step, and this says where the rows lie."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Positions:
    """Where a step's rows lie in its examples. Crops and flips may put a position elsewhere at the next visit.

    Attributes:
        shape: The examples, and then the size of each: ``(B, T)``, ``(B, H, W)`` or ``(B, D, H, W)``.
        places: Each row's place in that grid, flattened; ``None`` if the rows are all of it, in order.
        ids: ``[B]`` positions of the examples in the training dataset, or ``None`` if the loader cannot tell.
    """

    shape: tuple[int, ...]
    places: Tensor | None = None
    ids: Tensor | None = None

    @property
    def is_sequence(self) -> bool:
        """Whether the examples have one dimension, as sentences do."""
        return len(self.shape) == 2

    def grid(self, values: Tensor) -> Tensor:
        """Values for each row, as ``[*shape, ...]``. A position that the loss left out gets zeros."""
        if self.places is not None:
            values = values.new_zeros(math.prod(self.shape), *values.shape[1:]).index_copy(0, self.places, values)
        return values.reshape(*self.shape, *values.shape[1:])

    def rows(self, values: Tensor) -> Tensor:
        """The reverse of :meth:`grid`."""
        values = values.flatten(0, len(self.shape) - 1)
        return values if self.places is None else values.index_select(0, self.places)

    def spread(self, values: Tensor) -> Tensor:
        """A value for each example, as one for each row."""
        return self.rows(values.view(-1, *[1] * (len(self.shape) - 1)).expand(self.shape))

    def sample(self, values: Tensor, stride: int) -> Tensor:
        """:meth:`grid`, at every ``stride``-th pixel down and across."""
        return self.grid(values)[(*[slice(None)] * (len(self.shape) - 2), *[slice(None, None, stride)] * 2)]


def without_channel(labels: Tensor) -> Tensor:
    """Masks ``[B, 1, H, W]`` as ``[B, H, W]``."""
    return labels[:, 0] if labels.ndim > 3 and labels.shape[1] == 1 else labels


def class_axis(logits: torch.Size, grid: tuple[int, ...]) -> int | None:
    """Which dimension of the logits is not one of the grid's: 1 or -1. If both fit: -1 for tokens, 1 for pixels."""
    first = (logits[0], *logits[2:]) == grid
    last = tuple(logits[:-1]) == grid
    return -1 if last and (not first or len(grid) == 2) else 1 if first else None
