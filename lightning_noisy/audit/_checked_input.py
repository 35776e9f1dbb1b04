"""Reading ``verified=`` and ``reviewed=``."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import class_key
from lightning_noisy.audit._classes import normalise_label
from lightning_noisy.posterior import Checked

_FORMS = f"{{row: label}}, a pandas Series indexed by row, or an array with {NO_LABEL} for the other rows"
_CONFLICT = "verified and reviewed give row {} different labels. Keep one."
# What marks a pixel with no label in an 8-bit mask.
_VOID = 255


class Marks(NamedTuple):
    """One example's labels per position as plain values: names, or the bytes of 32-bit numbers."""

    shape: tuple[int, ...]
    values: tuple[str, ...] | bytes

    @classmethod
    def read(cls, value: Any, name: str) -> "Marks | None":
        """``None`` if no position has a label."""
        labels = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        labels = labels[0] if labels.ndim > 2 and len(labels) == 1 else labels
        if labels.ndim == 1 and all(isinstance(tag, str) for tag in value):
            return cls(labels.shape, tuple(map(str, labels))) if len(labels) else None
        if labels.dtype.kind not in "biuf" or (labels != labels // 1).any():
            raise TypeError(f"{name} must hold a class for each row, or for each of its positions; got {value!r:.60}.")
        return cls(labels.shape, labels.astype(np.int32).tobytes()) if (labels != NO_LABEL).any() else None

    def has_void(self) -> bool:
        return isinstance(self.values, bytes) and _VOID in np.frombuffer(self.values, np.int32)

    def numbers(self, num_classes: int, names: Sequence[str] | None, where: str) -> Tensor:
        """Class numbers, and ``-100``. Of a sequence, only the labelled positions."""
        if isinstance(self.values, tuple):
            by_name = _numbers_by_name(names)
            if unknown := [tag for tag in self.values if tag not in by_name]:
                raise ValueError(
                    f"{where} the tag {unknown[0]!r}, which is not in class_names={list(by_name)!r:.80}. Give "
                    "LabelAuditCallback the names of all tags, or give class numbers."
                )
            return torch.tensor([by_name[tag] for tag in self.values])
        labels = torch.frombuffer(bytearray(self.values), dtype=torch.int32).view(self.shape).long()
        labels = labels.where((labels >= 0) & ((labels != _VOID) | (num_classes > _VOID)), NO_LABEL)
        if (largest := int(labels.max())) >= num_classes:
            raise ValueError(
                f"{where} the label {largest}, and the classes are 0 to {num_classes - 1}. Mark a position that has "
                f"none with {NO_LABEL}."
            )
        return labels[labels != NO_LABEL] if labels.ndim == 1 else labels


class GivenChecks(NamedTuple):
    """One of the two arguments as plain values, so that those of two callbacks can be compared.

    Attributes:
        entries: Rows and their labels.
        length: That of an array, which must be the dataset's.
        unordered: That of a Series whose index is out of order. At the dataset's length it has two meanings.
    """

    entries: tuple[tuple[int, int | str | Marks], ...]
    length: int | None = None
    unordered: int | None = None


def read_checks(value: Any, name: str) -> GivenChecks | None:
    if value is None:
        return None
    length = unordered = None
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif hasattr(value, "iloc") and value.ndim == 1:
        pairs = list(value.dropna().items())
        unordered = None if value.index.is_monotonic_increasing else len(value)
    else:
        values = value.detach().cpu().numpy() if isinstance(value, Tensor) else value
        if isinstance(values, list | tuple) or np.ndim(values) > 1:
            # An entry may be a sentence's tags or a mask.
            values = np.fromiter(values, object, len(values))
        values = values if isinstance(values, np.ndarray) else np.asarray(values, object)
        if values.ndim != 1:
            raise TypeError(f"{name} must be {_FORMS}; got {value!r:.60}.")
        rows = np.arange(len(values)) if values.dtype == object else np.flatnonzero(values != NO_LABEL)
        pairs, length = list(zip(rows.tolist(), values[rows].tolist(), strict=True)), len(values)
        if values.dtype == bool and length:
            raise TypeError(f"{name} is a mask, and must hold the true labels: np.where(mask, labels, {NO_LABEL}).")
    entries: dict[int, int | str | Marks] = {}
    for key, cell in pairs:
        if (label := _label(cell, name)) is not None and entries.setdefault(row := _row(key, name), label) != label:
            raise ValueError(f"{name} gives row {row} both {entries[row]!r} and {label!r}. Keep one.")
    return GivenChecks(tuple(sorted(entries.items())), length, unordered)


def number_checks(
    verified: GivenChecks | None,
    reviewed: GivenChecks | None,
    size: int,
    num_classes: int,
    names: Sequence[Any] | None,
    numbers_are_names: bool = False,
) -> Checked | None:
    """Both arguments for a dataset of ``size`` rows; ``None`` if no label is checked."""
    by_name = _numbers_by_name(names)
    by_key = {class_key(name): number for name, number in by_name.items()}
    found: dict[int, tuple[int, bool]] = {}
    for name, row, label in _entries(verified, reviewed, size):
        if isinstance(label, Marks) and label.shape == (1,):
            label = label.values[0] if isinstance(label.values, tuple) else int(np.frombuffer(label.values, "i4")[0])
        if isinstance(label, Marks):
            raise TypeError(f"{name} must hold one class for each row, as {_FORMS}; row {row} has {label.shape}.")
        if str(label) == "-1" and "-1" not in by_name:
            continue
        number: int | None
        if isinstance(label, str) or numbers_are_names:
            number = by_name.get(str(label), by_key.get(class_key(str(label))) if len(by_key) == len(by_name) else None)
        else:
            number = label
        if number is None:
            known = f"is not one of {list(by_name)!r:.80}" if by_name else "is not a class number"
            raise ValueError(f"{name} gives row {row} the label {label!r}, which {known}. List it in class_names=.")
        if not 0 <= number < num_classes:
            remedy = f"Mark a row that was not checked with {NO_LABEL}."
            if str(label) in by_name:
                remedy = f"A number is a class's position. To give classes by name, write them as text: '{label}'."
            raise ValueError(
                f"{name} gives row {row} the label {label!r}, and the classes are 0 to {num_classes - 1}. {remedy}"
            )
        if row in found and found[row][0] != number:
            raise ValueError(_CONFLICT.format(row))
        found[row] = number, name == "verified"
    if not found:
        return None
    rows = sorted(found)
    return Checked(torch.tensor(rows), *(torch.tensor([found[row][part] for row in rows]) for part in (0, 1)))


def number_position_checks(
    verified: GivenChecks | None, reviewed: GivenChecks | None, size: int, num_classes: int, names: Sequence[str] | None
) -> tuple[list[int], list[Tensor], list[bool]]:
    """With labels per token or pixel: the checked rows, their labels, and which were drawn at random."""
    found: dict[int, tuple[Tensor, bool]] = {}
    has_void = False
    for name, row, marks in _entries(verified, reviewed, size):
        if not isinstance(marks, Marks):
            raise TypeError(
                f"{name} gives row {row} the one label {marks!r}, and the labels are per token or pixel. Give a "
                "list of its true tags, or its true mask."
            )
        has_void = has_void or marks.has_void()
        labels = marks.numbers(num_classes, names, f"{name} gives row {row}")
        if row in found and not torch.equal(found[row][0], labels):
            raise ValueError(_CONFLICT.format(row))
        found[row] = labels, name == "verified"
    rows = sorted(found)
    if has_void and not any((labels > 0).any() for labels, _ in found.values()):
        raise ValueError(
            "The checked masks hold only 0 and 255, which marks no label. Give class numbers: mask // 255."
        )
    return rows, [found[row][0] for row in rows], [found[row][1] for row in rows]


def _entries(
    verified: GivenChecks | None, reviewed: GivenChecks | None, size: int
) -> Iterator[tuple[str, int, int | str | Marks]]:
    """Each label with its argument's name and its row. The verified come last, so a row in both counts as verified."""
    for name, given in (("reviewed", reviewed), ("verified", verified)):
        if given is not None:
            _check_rows(given, name, size)
            yield from ((name, row, label) for row, label in given.entries)


def _numbers_by_name(names: Sequence[Any] | None) -> dict[str, int]:
    return {str(name): number for number, name in enumerate(() if names is None else names)}


def _check_rows(given: GivenChecks, name: str, size: int) -> None:
    if given.length not in (None, size):
        raise ValueError(f"{name} has {given.length:,} entries, and the dataset {size:,} rows. Give {_FORMS}.")
    if given.unordered == size:
        raise ValueError(
            f"{name} has an entry for every row, but its index is not in order. Pass {name}.to_numpy() if it is in "
            f"the dataset's order, or {name}.sort_index() if the index holds the rows."
        )
    for row, _ in given.entries:
        if not 0 <= row < size:
            raise ValueError(
                f"{name} has row {row}, and the dataset's are 0 to {size - 1}. Rows are positions in the training "
                "dataset, counted after any split."
            )


def _label(value: Any, name: str) -> int | str | Marks | None:
    value = value.item() if isinstance(value, Tensor) and not value.ndim else value
    if not isinstance(value, str | bytes) and np.ndim(value):
        return Marks.read(value, name)
    try:
        return normalise_label(value)
    except ValueError:
        raise ValueError(f"{name} holds {value!r}, which is not a class. Give whole numbers or names.") from None


def _row(key: Any, name: str) -> int:
    key = key.item() if isinstance(key, Tensor) and key.numel() == 1 else key
    # JSON writes keys as text.
    if (isinstance(key, str) and key.isdecimal()) or (isinstance(key, Real) and float(key).is_integer()):
        return int(key)  # type: ignore[arg-type]
    raise TypeError(f"{name} has the row {key!r:.60}. Rows are positions in the training dataset, from 0.")
