"""Pairing each label with its column of ``probs``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._spelling import WHOLE_NUMBER
from lightning_noisy.audit._classes import (
    as_vector,
    distinct_labels,
    in_class_order,
    normalise_label,
    number_classes,
    without_minus_one,
)
from lightning_noisy.audit._columns import as_numbers, column_names, in_order_of, match_names, no_column
from lightning_noisy.audit._indexes import as_names
from lightning_noisy.audit._warn import warn
from lightning_noisy.estimation import as_matrix, folded, read_rows, stands_apart

# The rows that tell in which of two orders the columns are.
_TRIED = 2000
_FOLDED_WIDTH = 256


def pair_classes(
    labels: Any, probs: Any, class_names: Any, features: Any = None
) -> tuple[Tensor, int, list[str] | None, Any]:
    """Class numbers, the number of classes, their names if they have any, and ``probs`` as a matrix in their order."""
    values, columns = as_vector(labels), column_names(probs)
    if isinstance(probs, Mapping):
        probs = np.column_stack(list(probs.values()))
    probs = None if probs is None else as_matrix(probs, "probs")
    width = None if probs is None else probs.shape[1]
    names = None if class_names is None else as_names(class_names)
    categories = getattr(getattr(labels, "dtype", None), "categories", None)
    if columns is None and categories is None and values.dtype.kind in "iub" and values.min() >= 0:
        return *number_classes(values, width, names), probs

    distinct, codes = distinct_labels(values)
    listed = names
    if names is None and columns is not None:
        are_named = -1 not in match_names([label for label in distinct if label is not None], columns)[0]
        listed = ["-1"] * are_named
        # A file keeps the default numbers of columns as text.
        if not are_named and _are_counted(columns):
            columns, listed = None, None
    settled = without_minus_one(distinct, width, listed)
    may_tell = probs is None and names is None and features is not None and features.shape[0] == len(codes)
    if not (may_tell and settled != distinct and _is_a_class(distinct, settled, codes, features)):
        distinct = settled
    present = [label for label in distinct if label is not None]
    if columns is not None:
        names, order = _by_name(present, columns) if names is None else (names, in_order_of(names, columns, True))
        probs = probs if order == sorted(order) else probs[:, order]
    elif names is None and categories is not None and len(categories) == width and len(codes) == probs.shape[0]:
        names = _by_categories(list(map(normalise_label, categories)), distinct, codes, probs)
    numbers, size, names = number_classes(np.array(distinct, object), width, names)
    if class_names is None and _are_counted(names or []) and not any(isinstance(label, str) for label in present):
        names = None
    return torch.from_numpy(numbers.numpy()[codes]), size, names, probs


def _is_a_class(distinct: list[Any], settled: list[Any], codes: np.ndarray, features: Any) -> bool:
    """Whether the features set apart the rows of the class number that is not among the ``settled`` ones."""

    def inputs_of(rows: np.ndarray) -> np.ndarray:
        values = folded(read_rows(features, torch.from_numpy(rows)).cpu().nan_to_num(0, 0, 0), _FOLDED_WIDTH)
        return ((values - values.mean(0)) / values.std(0).clamp_min(1e-30)).numpy()

    if not all(label is None or WHOLE_NUMBER.fullmatch(str(label)) for label in distinct):
        return False
    numbers = np.array([-1 if label is None else number for number, label in enumerate(distinct)])
    dropped = next(number for number, label in enumerate(distinct) if label != settled[number])
    return stands_apart(inputs_of, numbers[codes], dropped)


def _are_counted(names: list[str]) -> bool:
    return names == as_names(range(len(names)))


def _by_name(labels: list[Any], columns: list[str]) -> tuple[list[str], list[int]]:
    """The classes, spelt as the labels are, and the column of each. Numbers come in their own order."""
    order = list(range(len(columns)))
    places, bare = match_names(labels, columns)
    if -1 not in places:
        spelt = dict(zip(places, map(str, labels), strict=True))
        names = [spelt.get(place, name.strip(" _")) for place, name in enumerate(bare)]
        if (numbers := as_numbers(names, loosely=False)) is None:
            return names, order
        return list(map(str, sorted(numbers))), sorted(order, key=numbers.__getitem__)
    are_places = all(isinstance(label, int) and 0 <= label < len(columns) for label in labels)
    if not are_places or as_numbers(columns) or max(places) >= 0:
        raise no_column(labels, places, columns)
    warn(
        f"The labels are numbers and the columns of probs have names, so 0 was taken for {columns[0]!r}, and so on in "
        "the columns' order. To confirm or change that, list the names of classes 0, 1 and so on as class_names=."
    )
    return columns, order


def _by_categories(categories: list[Any], distinct: Sequence[Any], codes: np.ndarray, probs: Any) -> list[str]:
    """scikit-learn sorts the classes, and a model of the codes keeps their order. The predictions tell which."""
    rows = slice(None, None, -(-len(codes) // _TRIED))
    pairs = list(zip(codes[rows].tolist(), read_rows(probs, rows).argmax(1).tolist(), strict=True))
    orders = in_class_order(categories), categories
    return as_names(max(orders, key=lambda order: sum(distinct[code] == order[column] for code, column in pairs)))
