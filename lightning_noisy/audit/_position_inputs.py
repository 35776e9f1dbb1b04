"""Reading labels and probabilities per token or pixel, as arrays or as lists of examples, a batch at a time."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._checked_input import Marks, read_checks
from lightning_noisy.audit._classes import as_array, distinct_labels, number_classes, without_minus_one
from lightning_noisy.audit._indexes import as_names, ids_of, index_of, paired, readings
from lightning_noisy.audit._position_audit import PositionAudit
from lightning_noisy.audit._position_pass import PositionBatch, audit_position_batches
from lightning_noisy.estimation import read_rows

_BATCH_VALUES = 1 << 20
# The examples whose sums tell which axis has the classes.
_TRIED = 8
# What marks a pixel with no label in an 8-bit mask, or the object in a black and white one.
_WHITE = 255


def is_per_position(probs: Any) -> bool:
    """Whether an example's probabilities have more than one dimension."""
    if len(shape := getattr(probs, "shape", ())) > 1:
        return len(shape) > 2
    entries = map(_as_python, probs if hasattr(probs, "__len__") else ())
    first: Any = next((entry for entry in entries if not hasattr(entry, "__len__") or len(entry)), None)
    if not isinstance(first, list | tuple | np.ndarray | Tensor):
        return False
    return isinstance(first[0], list | tuple) or getattr(first[0], "ndim", 0) > 0


def audit_given_positions(
    labels: Any, probs: Any, verified: Any, reviewed: Any, class_names: Any, ids: Any, background: Any
) -> PositionAudit:
    """The arguments are those of ``find_label_issues``."""
    index, (probs, ids) = paired(index_of(labels), "labels", probs=probs, ids=ids)
    examples = _Examples(labels, probs)
    ids = ids_of(index) if ids is None else as_names(ids)
    if ids is not None and len(ids) != examples.size:
        raise ValueError(f"There are {examples.size:,} examples and {len(ids):,} ids. Give one for each.")
    found = Counter[Any]()
    for rows in examples.groups:
        distinct, codes = distinct_labels(examples.flat_labels(rows))
        for label, count in zip(distinct, np.bincount(codes, minlength=len(distinct)).tolist(), strict=True):
            found[label] += count
    numbers, names = _number([label for label in found if label is not None], examples.width, class_names)
    counts = torch.zeros(examples.width, dtype=torch.float64)
    for label, number in numbers.items():
        counts[number] += found[label]
    audit = audit_position_batches(
        examples.batches(numbers),
        examples.size,
        class_names=names,
        verified=_checks(verified, index, "verified", numbers),
        reviewed=_checks(reviewed, index, "reviewed", numbers),
        background=numbers.get(background, background),
        counts=counts.float(),
        order_is_assumed=class_names is None and names is not None,
    )
    return replace(audit, ids=ids, frame_index=index)


def _number(present: list[Any], width: int, class_names: Any) -> tuple[dict[Any, int], list[str] | None]:
    """The class of each label that has one, and the classes' names."""
    names = None if class_names is None else as_names(class_names)
    if width == 2 and set(present) == {0, _WHITE}:
        return {0: 0, _WHITE: 1}, names
    listed = names or ()
    # Beside class 0, -1 is padding, whatever the number of columns.
    marks = [_WHITE] * (width <= _WHITE) + [-1] * (0 in present)
    present = [label for label in present if label not in marks or str(label) in listed]
    if not (present := [label for label in without_minus_one(present, width, names) if label is not None]):
        return {}, names
    numbers, _, names = number_classes(np.array(present, object), width, names)
    return dict(zip(present, numbers.tolist(), strict=True)), names


def _checks(checks: Any, index: Any, name: str, numbers: dict[Any, int]) -> Any:
    """By row, and as class numbers if the labels are other numbers, since they are written as the labels are."""
    checks, *others = readings(checks, index, name)
    if others:
        raise ValueError(
            f"The index of {name} may hold positions or entries of the labels' index. Pass {name}.to_dict() for "
            f"positions, or {name}.reindex(labels.index)."
        )
    codes = {label: number for label, number in numbers.items() if isinstance(label, int) and label != number}
    if not codes or (given := read_checks(checks, name)) is None:
        return checks
    renumbered: dict[int, Any] = dict(given.entries)
    for row, marks in given.entries:
        if isinstance(marks, Marks) and isinstance(marks.values, bytes):
            true = np.frombuffer(marks.values, np.int32).reshape(marks.shape)
            renumbered[row] = np.select([true == label for label in codes], list(codes.values()), true)
        elif isinstance(marks, Marks):
            renumbered[row] = marks.values
    return renumbered


class _Examples:
    """Labels with their probabilities, in groups of rows that make a batch.

    Attributes:
        size: The number of examples.
        width: That of classes.
    """

    def __init__(self, labels: Any, probs: Any) -> None:
        self._is_stacked = all(len(getattr(values, "shape", ())) > 1 for values in (labels, probs))
        if self._is_stacked:
            labels = as_array(labels) if hasattr(labels, "columns") else labels
            probs = probs.detach() if isinstance(probs, Tensor) else probs
        else:
            labels, probs = list(map(_example_labels, labels)), list(map(_example_probs, probs))
        if len(labels) != len(probs):
            raise ValueError(
                f"There are {len(labels):,} examples in labels and {len(probs):,} in probs, which is taken to be per "
                "token or pixel. Give both for each sentence or picture. If probs has an array for each tag, give "
                "np.stack(probs, 1)[..., 1]."
            )
        self._labels, self._probs, self.size = labels, probs, len(labels)
        rows = [
            row for row in range(min(self.size, 1) if self._is_stacked else self.size) if math.prod(labels[row].shape)
        ]
        if not rows:
            raise ValueError("labels holds no token or pixel. An audit needs some.")
        self._axis = self._class_axis(rows)
        widths = {1 if self._axis is None else probs[row].shape[self._axis] for row in rows}
        if len(widths) > 1:
            raise ValueError(
                f"Some examples have {min(widths)} classes in probs, and some {max(widths)}. Give all the same."
            )
        self.width = max(*widths, 2)
        self._are_sentences = not self._is_stacked and len(self._grid(rows[0])) == 1
        self.groups = list(self._group(rows))

    def flat_labels(self, rows: Sequence[int]) -> np.ndarray:
        if self._is_stacked:
            return as_array(self._labels[rows[0] : rows[-1] + 1]).ravel()
        return np.concatenate([self._labels[row].ravel() for row in rows])

    def batches(self, numbers: dict[Any, int]) -> Iterator[PositionBatch]:
        for rows in self.groups:
            distinct, codes = distinct_labels(self.flat_labels(rows))
            labels = torch.from_numpy(np.array([numbers.get(label, NO_LABEL) for label in distinct])[codes])
            if self._are_sentences:
                sentences = [read_rows(self._classes_last(self._probs[row], 0), slice(None)) for row in rows]
                labels = pad_sequence(list(labels.split(list(map(len, sentences)))), True, NO_LABEL)
                yield PositionBatch(torch.tensor(rows), labels, pad_sequence(sentences, True))
            else:
                probs = self._probs[rows[0] : rows[-1] + 1] if self._is_stacked else self._probs[rows[0]][None]
                labels = labels.view(len(rows), *self._grid(rows[0]))
                yield PositionBatch(torch.tensor(rows), labels, self._classes_last(probs, 1))

    def _group(self, rows: list[int]) -> Iterator[Sequence[int]]:
        if self._is_stacked:
            count = max(_BATCH_VALUES // (math.prod(self._grid(0)) * self.width), 1)
            yield from (range(start, min(start + count, self.size)) for start in range(0, self.size, count))
            return
        # Sentences go by length, so that a batch has little padding.
        rows, start = sorted(rows, key=lambda row: -self._labels[row].size), 0
        while start < len(rows):
            count = max(_BATCH_VALUES // 4 // (self._labels[rows[start]].size * self.width) * self._are_sentences, 1)
            yield rows[start : start + count]
            start += count

    def _grid(self, row: int) -> tuple[int, ...]:
        """The shape of an example's labels, without a mask's single channel."""
        shape = tuple(self._labels.shape[1:] if self._is_stacked else self._labels[row].shape)
        return shape if len(shape) < 3 else shape[1:] if shape[0] == 1 else shape[:-1] if shape[-1] == 1 else shape

    def _classes_last(self, probs: Any, leading: int) -> Any:
        if self._axis == 0:
            return probs.movedim(leading, -1) if isinstance(probs, Tensor) else np.moveaxis(probs, leading, -1)
        return probs[..., None] if self._axis is None else probs

    def _class_axis(self, rows: list[int]) -> int | None:
        """Of an example's probabilities: 0, -1, or ``None`` if they are those of class 1 alone."""
        axes: set[int | None] = {0, -1, None}
        for row in rows:
            grid, shape = self._grid(row), tuple(self._probs[row].shape)
            axes &= {axis for axis, rest in ((0, shape[1:]), (-1, shape[:-1]), (None, shape)) if rest == grid}
            if not axes or not grid or len(grid) != len(self._grid(rows[0])):
                raise ValueError(
                    f"Example {row} has labels of shape {grid} and probs of shape {shape}. Give a label for each token "
                    f"or pixel, with {NO_LABEL} for padding and special tokens, and probs of the same shape with the "
                    "classes first or last, in all examples alike."
                )
        if len(axes) == 1 and None not in axes:
            return axes.pop()
        rows = list(range(self.size)) if self._is_stacked else rows
        tried = [read_rows(self._probs[row], slice(None)) for row in rows[:: -(-len(rows) // _TRIED)]]
        # Padding may hold anything, so it is the share of the sums that counts.
        fits = {
            axis: float(torch.cat([((probs.sum(axis) - 1).abs() < 0.02).flatten() for probs in tried]).float().mean())
            for axis in (0, -1)
        }
        if None in axes:
            if max(fits.values()) == 1:
                raise ValueError(
                    "labels has the shape of probs, whose classes sum to 1. Convert one-hot labels with argmax."
                )
            return None
        if fits[0] == fits[-1] > 0:
            raise ValueError(
                f"An example's probs have the shape {shape}, and both its first and its last axis sum to 1, so either "
                "may be the classes. Add a token, or a row of pixels, to each example, and label it -100."
            )
        return 0 if fits[0] > fits[-1] else -1


def _as_python(entry: Any) -> Any:
    """An entry of an Arrow column as a list."""
    return entry.as_py() if hasattr(entry, "as_py") else entry


def _example_labels(labels: Any) -> np.ndarray:
    return as_array(_as_python(labels))


def _example_probs(probs: Any) -> Any:
    if isinstance(probs, Tensor):
        return probs.detach()
    if isinstance(probs, np.ndarray) and probs.dtype != object:
        return probs
    try:
        return np.array(list(_as_python(probs)), np.float32)
    except (TypeError, ValueError):
        raise TypeError(f"Each example's probs must be a regular array of numbers, got {probs!r:.80}.") from None
