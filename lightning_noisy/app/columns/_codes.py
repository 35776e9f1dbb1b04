"""Measuring whether whole numbers are codes, such as postcodes that have no leading zero to show it."""

import math
from collections.abc import Mapping

import numpy as np

from lightning_noisy.app.formats import Table
from lightning_noisy.estimation import SURE, agreement_of

_ROWS, _DIGITS = 20_000, 3


def unordered_columns(table: Table, kinds: Mapping[str, str], labels: np.ndarray) -> list[str]:
    """The columns in which two rows with one number agree in their labels, and two with the next numbers do not."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))[:_ROWS].tolist()
    found, distinct = [], list[int]()
    for name in (name for name in kinds if kinds[name] == "numbers"):
        cells = table.columns[name]
        first = [cells[row].removesuffix(".0") for row in rows[:50] if cells[row]]
        if not all(map(str.isdecimal, first)) or 2 * sum(len(cell) >= _DIGITS for cell in first) <= len(first):
            continue
        if not distinct:
            # Copies of a row agree whatever its numbers mean.
            columns = [table.columns[other] for other in kinds]
            keys = (hash(tuple(column[row] for column in columns)) if len(kinds) > 1 else row for row in rows)
            distinct = list(dict(zip(keys, rows, strict=True)).values())
        groups: dict[str, list[int]] = {}
        for row in distinct:
            groups.setdefault(cells[row].removesuffix(".0"), []).append(labels[row])
        in_order = [groups[cell] for cell in sorted(groups, key=lambda cell: (len(cell), cell))]
        if len(pairs := np.array([group[:2] for group in in_order if len(group) > 1])) < 2:
            continue
        same, near = agreement_of(pairs[:, 0], pairs[:, 1]), agreement_of(pairs[1:, 0], pairs[:-1, 1])
        gap = SURE * math.hypot(same.kappa_error, near.kappa_error)
        if near.kappa < SURE * near.kappa_error and same.kappa - near.kappa > gap:
            found.append(name)
    return found
