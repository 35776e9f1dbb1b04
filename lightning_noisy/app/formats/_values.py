"""From typed values, as JSON, Arrow and pandas hold them, to a table's cells."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from lightning_noisy._memory import check_memory
from lightning_noisy._spelling import name_key, tidy
from lightning_noisy.app.formats._cells import StoredPicture, name_words
from lightning_noisy.app.formats._decode import TOO_LARGE
from lightning_noisy.app.formats._header import LABEL_NAMES
from lightning_noisy.app.formats._table import Table
from lightning_noisy.app.formats._tagged import are_tagged, is_flat_list

Record = dict[str, Any]

_CELL_BYTES = 100
_BOOLEANS, _FRACTIONS, _NESTED = (bool, np.bool_), (float, np.floating, Decimal), (list, tuple, dict, np.ndarray)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}(?!\d)")
_MANY_NUMBERS = re.compile(r"([-+\d.e\[\] ]+,){7,}[-+\d.e\[\] ]+")
_LABEL_WORDS = {*LABEL_NAMES, "targets", "tag", "answer", "answers", "annotations", "votes", "accept", "choices"}


def check_cells(path: Path, cells: int, text_bytes: int = 0) -> None:
    """Refuse a table that cannot fit, before it is read."""
    check_memory(cells * _CELL_BYTES + 2 * text_bytes, f"The {cells:,} cells of {path}", TOO_LARGE)


def cell_of(value: Any) -> str:
    """As a clean CSV file would have it."""
    if isinstance(value, StoredPicture):
        return value
    if isinstance(value, str):
        # A lone surrogate is valid JSON, and cannot be written anywhere else.
        return (value if value.isascii() else value.encode(errors="replace").decode()).replace("\0", "").strip()
    if value is None:
        return ""
    if isinstance(value, _BOOLEANS):
        return "true" if value else "false"
    if isinstance(value, _FRACTIONS):
        if value != value:
            return ""
        if abs(float(value)) < 1e19 and value == int(value):
            return str(int(value))
        # With a fourth decimal, 1.234 cannot be taken for a thousand and more.
        return f"{own[0]}0{text[own.end() :]}" if (own := _GROUPED.match(text := str(value))) else text
    if isinstance(value, _NESTED):
        return cell_of(json.dumps(value, ensure_ascii=False, default=_plain))
    return cell_of(value.total_seconds()) if isinstance(value, timedelta) else str(value).strip()


def flattened(record: Mapping[Any, Any], prefix: str = "") -> Record:
    """With dotted names for nested fields."""
    fields: Record = {}
    for name, value in record.items():
        own = flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
        if twice := [key for key in own if fields.get(key, own[key]) is not own[key] and fields[key] != own[key]]:
            raise KeyError(twice[0])
        fields |= own
    return fields


def columns_of_records(path: Path, rows: Sequence[Record]) -> dict[str, list[Any]]:
    """Records may have different keys."""
    names = dict.fromkeys(name for row in rows for name in row)
    check_cells(path, len(rows) * len(names))
    columns = {name: [row.get(name) for row in rows] for name in names}
    # An object that is null in some records is no column beside its own fields.
    parents = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
    return {name: own for name, own in columns.items() if name not in parents or any(v is not None for v in own)}


def table_of_values(
    path: Path, columns: Iterable[tuple[str, Sequence[Any]]], lines: list[int], notes: list[str], unit: str = "row"
) -> Table:
    """A column of equally long lists of numbers becomes a column for each position."""
    if not lines:
        raise ValueError(f"{path} is empty: it has no rows.")
    table, firsts = Table(path, {}, lines, notes, unit=unit), dict[str, list[Any]]()
    for position, (name, values) in enumerate(columns, 1):
        name = tidy(cell_of(name)) or f"column{position}"
        if any(map(is_flat_list, some := list(map(_as_list, values[:50])))):
            firsts[name] = some
        for own, cells in _columns(table, name, values).items():
            if table.columns.setdefault(own, cells) != cells:
                raise ValueError(f"{path} has two columns named {own!r}. Rename one.")
    if not table.columns:
        raise ValueError(f"{path} is empty: it has no columns.")
    rows = [dict(zip(firsts, own, strict=True)) for own in zip(*firsts.values(), strict=True)]
    table.tags = {name for name in firsts if are_tagged(rows, name)}
    return table


def _as_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _columns(table: Table, name: str, values: Sequence[Any]) -> dict[str, list[str]]:
    if (vectors := _vectors(values)) is not None:
        is_label, filled = bool(name_words(name) & _LABEL_WORDS), vectors[~np.isnan(vectors).all(1)]
        if name_words(name) & {*LABEL_NAMES, "targets"} and np.isin(filled, (0, 1)).all():
            table.notes.append(f"Took each 1 in the lists of {name} for the class with that position, from 0.")
            return {name: _ticked(vectors)}
        if name_key(name) in LABEL_NAMES and (filled % 1).any():
            table.uneven[name] = (
                f"{name} in {table.path} holds lists of fractions, not classes. Save each row's likeliest class, or "
                "name another column with --label."
            )
        elif not is_label or (filled % 1).any():
            check_cells(table.path, vectors.size)
            digits = len(str(vectors.shape[1] - 1))
            columns = {f"{name}.{i:0{digits}}": list(map(cell_of, own)) for i, own in enumerate(vectors.T)}
            table.vectors[name] = list(columns)
            table.typed.update(columns)
            return columns
    elif not name_words(name) & _LABEL_WORDS and (fault := _uneven(table, name, values)):
        table.uneven[name] = f"{fault} Give each row one flat list of one length, or pass --ignore {name}."
    if not any(isinstance(value, str) for value in values):
        table.typed.add(name)
    return {name: list(map(cell_of, values))}


def _vectors(values: Sequence[Any]) -> np.ndarray | None:
    """``[rows, length]``, with NaN for what is missing, if all are equally long lists of numbers."""
    first = next((value for value in values if value is not None), None)
    if not isinstance(first, list | tuple | np.ndarray) or len(first) < 2:
        return None
    rows = [row for row, value in enumerate(values) if value is not None]
    try:
        found = np.array([values[row] for row in rows])
        if found.dtype == object and not any(isinstance(value, str) for value in found.flat):
            found = found.astype(float)
    except (ValueError, TypeError, OverflowError):
        return None
    if found.ndim != 2 or found.dtype.kind not in "biuf":
        return None
    vectors = np.full((len(values), found.shape[1]), np.nan, np.float32 if found.dtype == np.float32 else float)
    vectors[rows] = found
    return vectors


def _uneven(table: Table, name: str, values: Sequence[Any]) -> str | None:
    """Why a column of many numbers in each row cannot be inputs."""
    first = next((row for row, value in enumerate(values) if value is not None), 0)
    if not isinstance(values[first], _NESTED) or not _MANY_NUMBERS.fullmatch(cell_of(values[first])):
        return None
    sizes = [len(own) if isinstance(own, _NESTED) else None if own is None else 1 for own in values]
    if (other := next((row for row, size in enumerate(sizes) if size not in (None, sizes[first])), None)) is None:
        return f"{table.where(first)}: {name} holds lists within lists, or numbers beside text."
    return f"{table.where(other)}: {name} has {sizes[other]:,} numbers, and further up {sizes[first]:,}."


def _ticked(vectors: np.ndarray) -> list[str]:
    ticks = [None if np.isnan(own).all() else np.flatnonzero(own).tolist() for own in vectors]
    several = any(own and len(own) > 1 for own in ticks)
    return [cell_of(own if several else own[0] if own else None) for own in ticks]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return None if isinstance(value, bytes) else str(value)
