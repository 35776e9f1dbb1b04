"""Pairing each label with its column of ``probs``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
from lightning_noisy.estimation import as_matrix, read_rows

# The rows that tell in which of two orders the columns are.
_TRIED = 2000


def pair_classes(labels: Any, probs: Any, class_names: Any) -> tuple[Tensor, int, list[str] | None, Any]:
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
        listed = ["-1"] if match_names([label for label in distinct if label is not None], columns) else []
    distinct = without_minus_one(distinct, width, listed)
    present = [label for label in distinct if label is not None]
    if columns is not None:
        names, order = _by_name(present, columns) if names is None else (names, in_order_of(names, columns, True))
        probs = probs if order == sorted(order) else probs[:, order]
    elif names is None and categories is not None and len(categories) == width and len(codes) == probs.shape[0]:
        names = _by_categories(list(map(normalise_label, categories)), distinct, codes, probs)
    if class_names is None and names == list(map(str, range(len(names or ())))):
        names = None
    numbers, size, names = number_classes(np.array(distinct, object), width, names)
    return torch.from_numpy(numbers.numpy()[codes]), size, names, probs


def _by_name(labels: list[Any], columns: list[str]) -> tuple[list[str], list[int]]:
    """The classes, spelt as the labels are, and the column of each. Numbers come in their own order."""
    order = list(range(len(columns)))
    if found := match_names(labels, columns):
        spelt = dict(zip(found[0], map(str, labels), strict=True))
        names = [spelt.get(place, name.strip(" _")) for place, name in enumerate(found[1])]
        if (numbers := as_numbers(names, loosely=False)) is None:
            return names, order
        return list(map(str, sorted(numbers))), sorted(order, key=numbers.__getitem__)
    are_places = all(isinstance(label, int) and 0 <= label < len(columns) for label in labels)
    if not are_places or as_numbers(columns) or any(match_names([label], columns) for label in labels):
        raise no_column(labels, columns)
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
