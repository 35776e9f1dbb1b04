"""Reading a large matrix a few rows at a time, so that it is never copied whole and may be memory-mapped."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CHUNK_VALUES = 1 << 18


class Subset:
    """Some rows of a matrix, read only when they are asked for."""

    ndim = 2

    def __init__(self, matrix: Any, rows: Tensor) -> None:
        self.matrix = matrix
        self.rows = rows
        self.shape = (len(rows), matrix.shape[1])

    def __getitem__(self, rows: Any) -> Any:
        return self.matrix[self.rows[rows].numpy()]


def as_matrix(values: Any, name: str) -> Any:
    """Return a tensor, an array or a SciPy sparse matrix with a row per example. No value is read."""
    matrix: Any
    if isinstance(values, Tensor):
        matrix = values.detach()
    elif isinstance(values, Subset):
        matrix = values
    elif hasattr(values, "tocsr"):
        matrix = values.tocsr()
    else:
        try:
            matrix = np.asarray(values)
            if matrix.dtype.kind not in "fiub":
                matrix = matrix.astype(np.float32)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a regular array of numbers, got {values!r:.80}.") from error
    if matrix.ndim != 2 or 0 in matrix.shape:
        hint = " For two classes, pass np.column_stack([1 - p, p])." * (name == "probs" and matrix.ndim == 1)
        hint += " Flatten each example first." * (matrix.ndim > 2)
        raise ValueError(f"{name} must be a matrix with a row per example, got shape {tuple(matrix.shape)}.{hint}")
    return matrix


def read_rows(matrix: Any, rows: slice | Tensor) -> Tensor:
    """A float32 copy of some rows."""
    part = matrix[rows.numpy() if isinstance(rows, Tensor) else rows]
    if isinstance(part, Tensor):
        return part.to(torch.float32, copy=True)
    return torch.from_numpy(np.array(part.toarray() if hasattr(part, "toarray") else part, np.float32, order="C"))


def row_chunks(matrix: Any, size: int | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Yield positions and a float32 copy of the rows there."""
    count, width = matrix.shape
    size = size or max(_CHUNK_VALUES // width, 1)
    for start in range(0, count, size):
        rows = slice(start, min(start + size, count))
        yield rows, read_rows(matrix, rows)


def check_finite(features: Any) -> None:
    """Refuse missing values, naming the first row that has one."""
    for rows, part in row_chunks(features):
        if not part.isfinite().all():
            row = rows.start + int((~part.isfinite().all(1)).nonzero()[0])
            row = int(features.rows[row]) if isinstance(features, Subset) else row
            raise ValueError(f"Row {row} of features holds NaN or infinity. Fill in or drop the missing values.")
