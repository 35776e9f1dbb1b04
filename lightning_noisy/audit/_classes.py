"""Converting labels of any type to class numbers and names."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import WHOLE_NUMBER, class_key, minus_one_is_class
from lightning_noisy.audit._columns import match_names
from lightning_noisy.audit._warn import warn

# T is a dense matrix, and a few copies of it must fit in memory.
MAX_CLASSES = 25_000


def number_classes(
    labels: Any, num_classes: int | None, class_names: Sequence[Any] | None
) -> tuple[Tensor, int, list[str] | None]:
    """Return a class number per example, the number of classes, and their names if they have any.

    Whole numbers that fit are their own class numbers. Other labels are numbered by their position in
    ``class_names``, or else in sorted order.
    """
    values = as_vector(labels)
    names = None if class_names is None else [str(name) for name in class_names]
    if names is not None:
        if len(set(names)) != len(names) or len(names) != (num_classes or len(names)):
            raise ValueError(
                f"class_names must be {num_classes or 'all'} different names, in the order of the classes; "
                f"got {len(names)}, of which {len(set(names))} differ."
            )
        num_classes = len(names)
    # Small whole numbers, the usual case, need no table of the distinct ones.
    if values.dtype.kind in "iub" and not (names and any(WHOLE_NUMBER.fullmatch(class_key(name)) for name in names)):
        size = num_classes or int(values.max()) + 1
        if size <= (num_classes or 1000) and values.max() < size and ((values >= 0) | (values == NO_LABEL)).all():
            return torch.from_numpy(values.astype(np.int32)), _check_count(size), names
    distinct, codes = distinct_labels(values)
    present = [value for value in distinct if value is not None]
    number_of = _class_numbers(present, num_classes, names)
    size = _check_count(num_classes or max(number_of.values(), default=-1) + 1)
    if names is None and any(value != number for value, number in number_of.items()):
        names = [str(value) for value in number_of]
    numbers = np.array([number_of.get(value, NO_LABEL) for value in distinct], np.int32)
    return torch.from_numpy(numbers[codes]), size, names


def in_class_order(labels: Iterable[Any]) -> list[Any]:
    """Whole numbers by value, and then names."""
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def without_minus_one(distinct: list[Any], num_classes: int | None, names: Sequence[str] | None) -> list[Any]:
    """The different labels, with ``None`` for -1 where it means no label. The columns or the names may tell."""
    keys = {class_key(str(label)) for label in distinct if label is not None}
    if "-1" not in keys or (names is not None and "-1" in map(class_key, names)):
        return distinct
    is_class = minus_one_is_class(keys)
    if len(keys) - 1 == num_classes:
        is_class = False
    elif names is None and (
        (keys == {"-1", "0", "1"} and not num_classes) or (len(keys) == num_classes and not is_class)
    ):
        is_class = True
        warn(f"Took -1 for a class. If it is one, list it in class_names=; if it means no label, write {NO_LABEL}.")
    return [None if not is_class and class_key(str(label)) == "-1" else label for label in distinct]


def as_array(labels: Any) -> np.ndarray:
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu()
        labels = labels.double() if labels.is_floating_point() else labels
    values = np.asarray(labels)
    # NumPy would have turned a missing value among strings into the class "nan".
    return np.asarray(labels, object) if values.dtype.kind == "U" and not isinstance(labels, np.ndarray) else values


def as_vector(labels: Any) -> np.ndarray:
    try:
        values = as_array(labels)
    except ValueError:
        values = np.empty((len(labels), 0))
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or not len(values):
        raise ValueError(
            f"labels must hold one label per example, got {labels!r:.60} of shape {values.shape}. Convert one-hot "
            "rows with .argmax(1). For several labels per example, give a 0 or 1 for each column of probs; for a "
            "label per token or pixel, give each a probability of every class."
        )
    return values


def distinct_labels(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The different labels, with ``None`` for a missing one, and which of them each example has."""
    if values.dtype.kind in "iu" and int(values.max()) - (least := int(values.min())) < MAX_CLASSES:
        # Counting is many times as fast as sorting.
        shifted = values.astype(np.intp) - least
        occurs = np.bincount(shifted) > 0
        return [normalise_label(least + value) for value in np.flatnonzero(occurs).tolist()], (occurs.cumsum() - 1)[
            shifted
        ]
    if values.dtype != object:
        found, codes = np.unique(values, return_inverse=True)
        return [normalise_label(value) for value in found.tolist()], codes
    seen: dict[Any, int] = {}
    try:
        codes = np.fromiter((seen.setdefault(value, len(seen)) for value in values), np.int32, len(values))
    except TypeError as error:
        raise TypeError(f"labels must hold one string or whole number per example: {error}.") from None
    return [normalise_label(value) for value in seen], codes


def normalise_label(value: Any) -> int | str | None:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Real | np.bool_):
        number = float(value)
        if number != number or number == NO_LABEL:
            return None
        if not number.is_integer():
            raise ValueError(f"labels contain {value!r}, which is not a class. Give whole numbers or strings.")
        return int(value)  # type: ignore[arg-type]
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text if text.strip() else None


def _class_numbers(present: list[Any], num_classes: int | None, names: list[str] | None) -> dict[Any, int]:
    if names is not None and -1 not in (places := match_names(present, names, loosely=False)[0]):
        return dict(zip(present, places, strict=True))
    limit = num_classes or max(1000, 2 * len(present))
    if all(isinstance(value, int) and 0 <= value < limit for value in present):
        return {value: value for value in present}
    if names is not None:
        if -1 not in (places := match_names(present, names)[0]):
            return dict(zip(present, places, strict=True))
        unknown = present[places.index(-1)]
        raise ValueError(f"The label {unknown!r} is not among class_names ({names!r:.80}). Add it, or correct it.")
    ordered = in_class_order(set(present))
    if num_classes not in (None, len(ordered)):
        raise ValueError(
            f"There are {len(ordered):,} different labels ({ordered!r:.80}), but probs has {num_classes:,} columns. "
            f"Name the columns with class_names=, and mark an example with no label by None or {NO_LABEL}."
        )
    return {value: number for number, value in enumerate(ordered)}


def _check_count(num_classes: int) -> int:
    if not 2 <= num_classes <= MAX_CLASSES:
        raise ValueError(
            f"An audit needs from 2 to {MAX_CLASSES:,} classes, got {max(num_classes, 0):,}. Check that labels "
            "holds the classes, and that probs has a column for each."
        )
    return num_classes
