"""The index of pandas inputs: pairing their rows by it, and keeping it in the results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_noisy.audit._classes import normalise_label
from lightning_noisy.audit._warn import warn

# How many standard errors more of the checked labels must agree with the audit under one reading of their index.
_DECISIVE = 2.5


def index_of(values: Any) -> Any:
    """``None`` unless it is a Series or a DataFrame."""
    return values.index if hasattr(values, "iloc") else None


def counts_rows(index: Any) -> bool:
    """Whether it is 0, 1, 2 and so on, which pandas gives to anything that had no index."""
    return bool(index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index))))


def as_names(values: Any) -> list[str]:
    """Each entry of a list, an array, a tensor or a pandas column, as text."""
    return [str(value) for value in (values.tolist() if hasattr(values, "tolist") else values)]


def ids_of(index: Any) -> list[str] | None:
    return None if index is None or counts_rows(index) else as_names(index)


def paired(index: Any, first: str, **others: Any) -> tuple[Any, list[Any]]:
    """The index of the result, and the other inputs with their rows in the order of ``first``, which has ``index``."""
    for name, values in others.items():
        other_index = index_of(values)
        if other_index is None or (index is not None and (len(other_index) != len(index) or other_index.equals(index))):
            continue
        if index is None:
            index, first = other_index, name
            continue
        shared = other_index.isin(index)
        both = f"{first} and {name}"
        by_place = f"If the rows are in the same order, pass {name}.to_numpy()"
        if counts_rows(other_index) or counts_rows(index):
            if shared.all() and index.isin(other_index).all():
                warn(
                    f"{both} have the same index in different orders, and were paired by position, since one only "
                    f"counts the rows. {by_place}; to pair them by index, pass {name}.loc[{first}.index]."
                )
            if counts_rows(index):
                index, first = other_index, name
        elif shared.all() and other_index.is_unique and index.is_unique:
            others[name] = values.iloc[other_index.get_indexer(index)]
        elif not shared.any():
            warn(f"{both} have unrelated indexes, and were paired by position. {by_place}.")
        else:
            fault = (
                "repeat in different orders"
                if shared.all()
                else f"differ: only {name} has {other_index[~shared].tolist()[0]!r}"
            )
            raise ValueError(f"The indexes of {both} {fault}. {by_place}; if not, give both the same index.")
    return index, list(others.values())


def readings(checks: Any, index: Any, name: str) -> list[Any]:
    """Checked labels by position. If their keys may be positions or entries of ``index``, both, in that order."""
    is_series = index_of(checks) is not None and checks.ndim == 1
    if index is None or counts_rows(index) or not (is_series or isinstance(checks, Mapping)):
        return [checks]
    if is_series and checks.index.equals(index):
        return [checks.reset_index(drop=True)]
    keys = checks.index.tolist() if is_series else list(checks)
    are_places = all(str(key).removesuffix(".0").isdecimal() and float(key) < len(index) for key in keys)
    if (are_places and not is_series) or any(isinstance(key, Tensor) for key in keys):
        return [checks]
    rows = dict(zip(index, range(len(index)), strict=True))
    if unknown := [key for key in keys if key not in rows]:
        if are_places:
            return [checks]
        raise ValueError(
            f"{name} has the row {unknown[0]!r}, which is not in the index of the labels. Key it by that index, or by "
            "positions from 0."
        )
    if not index.is_unique and index[index.duplicated()].isin(keys).any():
        if not are_places:
            raise ValueError(f"The index of the labels repeats, so {name} cannot go by it. Give {{position: label}}.")
        warn(f"Took the index of {name} for positions, since that of the labels repeats.")
        return [checks]
    places = [rows[key] for key in keys]
    if not is_series:
        return [dict(zip(places, checks.values(), strict=True))]
    by_index = checks.set_axis(places).sort_index()
    is_named = index.name is not None and checks.index.name == index.name
    return [checks.sort_index(), by_index] if are_places and places != keys and not is_named else [by_index]


def likelier(both: Sequence[Any], likeliest: Tensor, names: Sequence[str] | None, name: str) -> Any:
    """Of :func:`readings`. True labels mostly agree with the likeliest classes of their own rows, and not of others."""
    if len(both) == 1:
        return both[0]
    classes = likeliest.tolist()

    def agreeing(checks: Any) -> int:
        pairs = ((classes[int(row)], str(normalise_label(label))) for row, label in checks.dropna().items())
        known = ((number, label) for number, label in pairs if number >= 0)
        return sum(label == (names[number] if names and label in names else str(number)) for number, label in known)

    by_place, by_index = map(agreeing, both)
    count = max(int(both[0].count()), 1)
    share = (by_place + by_index) / (2 * count)
    if abs(by_place - by_index) > _DECISIVE * (2 * count * share * (1 - share)) ** 0.5:
        return both[by_index > by_place]
    warn(
        f"The index of {name} may hold positions or entries of the labels' index, and was taken for positions. If that "
        f"is right, pass {name}.to_dict(); if not, pass {name}.reindex(labels.index)."
    )
    return both[0]
