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
from lightning_noisy.app.formats._cells import LABEL_NAMES, StoredPicture, name_words
from lightning_noisy.app.formats._decode import TOO_LARGE
from lightning_noisy.app.formats._table import MAX_CELL, Table, check_shape
from lightning_noisy.app.formats._tagged_records import Record, are_tagged, is_flat_list

_CELL_BYTES = 100
_BOOLEANS = (bool, np.bool_)
_FRACTIONS = (float, np.floating, Decimal)
_NESTED = (list, tuple, dict, np.ndarray)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}(?!\d)")
_MANY_NUMBERS = re.compile(r"([-+\d.e\[\] ]+,){7,}[-+\d.e\[\] ]+")
_LABEL_WORDS = {*LABEL_NAMES, "targets", "tag", "answer", "answers", "annotations", "votes", "accept", "choices"}


def check_cells(path: Path, cells: int, text_bytes: int = 0) -> None:
    """Refuse a table that cannot fit, before it is read."""
    check_memory(cells * _CELL_BYTES + 2 * text_bytes, f"The {cells:,} cells of {path}", TOO_LARGE)


def cell_of(value: Any) -> str:
    """The value as a clean CSV file would spell it."""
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
        # 1.234 is written 1.2340, so that it is not read as 1,234 where the decimal mark is a comma.
        return f"{grouped[0]}0{text[grouped.end() :]}" if (grouped := _GROUPED.match(text := str(value))) else text
    if isinstance(value, _NESTED):
        return cell_of(json.dumps(value, ensure_ascii=False, default=_plain))
    return cell_of(value.total_seconds()) if isinstance(value, timedelta) else str(value).strip()


def flattened(record: Mapping[Any, Any], prefix: str = "") -> Record:
    """With dotted names for nested fields. Raises ``KeyError`` if two fields get one name.

    ``pandas.json_normalize`` would round long ids to floats if a record lacks one, and hide such a clash.
    """
    fields: Record = {}
    for name, value in record.items():
        added = flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
        if twice := [
            key for key in added if fields.get(key, added[key]) is not added[key] and fields[key] != added[key]
        ]:
            raise KeyError(twice[0])
        fields |= added
    return fields


def columns_of_records(path: Path, rows: Sequence[Record]) -> dict[str, list[Any]]:
    """A column for each key of any record, with ``None`` where a record lacks it."""
    names = dict.fromkeys(name for row in rows for name in row)
    check_shape(path, len(rows), len(names))
    check_cells(path, len(rows) * len(names))
    columns = {name: [row.get(name) for row in rows] for name in names}
    # An object that is null in some records is no column beside its own fields.
    parents = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
    return {
        name: values for name, values in columns.items() if name not in parents or any(v is not None for v in values)
    }


def table_of_values(
    path: Path, columns: Iterable[tuple[str, Sequence[Any]]], lines: list[int], notes: list[str], unit: str = "row"
) -> Table:
    """A table of cells. A column of equally long lists of numbers becomes a column for each position."""
    if not lines:
        raise ValueError(f"{path} is empty: it has no rows.")
    table = Table(path, {}, lines, notes, unit=unit)
    # The first values of each column of lists, which may be words and their tags.
    firsts: dict[str, list[Any]] = {}
    for position, (name, values) in enumerate(columns, 1):
        name = tidy(cell_of(name)) or f"column{position}"
        if any(map(is_flat_list, some := list(map(_as_list, values[:50])))):
            firsts[name] = some
        for column, cells in _columns(table, name, values).items():
            if table.columns.setdefault(column, cells) != cells:
                raise ValueError(f"{path} has two columns named {column!r}. Rename one.")
    if not table.columns:
        raise ValueError(f"{path} is empty: it has no columns.")
    rows = [dict(zip(firsts, values, strict=True)) for values in zip(*firsts.values(), strict=True)]
    table.tags = {name for name in firsts if are_tagged(rows, name)}
    return table


def _as_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _columns(table: Table, name: str, values: Sequence[Any]) -> dict[str, list[str]]:
    if (vectors := _vectors(values)) is not None:
        is_label = bool(name_words(name) & _LABEL_WORDS)
        filled = vectors[~np.isnan(vectors).all(1)]
        if name_words(name) & {*LABEL_NAMES, "targets"} and np.isin(filled, (0, 1)).all():
            table.notes.append(f"Took each 1 in the lists of {name} for the class with that position, from 0.")
            return {name: _ticked(vectors)}
        if name_key(name) in LABEL_NAMES and (filled % 1).any():
            table.uneven[name] = (
                f"{name} in {table.path} holds lists of fractions, not classes. Save each row's likeliest class, or "
                "name another column with --label."
            )
        elif not is_label or (filled % 1).any():
            check_shape(table.path, len(vectors), len(table.columns) + vectors.shape[1])
            check_cells(table.path, vectors.size)
            digits = len(str(vectors.shape[1] - 1))
            columns = {f"{name}.{i:0{digits}}": list(map(cell_of, numbers)) for i, numbers in enumerate(vectors.T)}
            table.vectors[name] = list(columns)
            table.typed.update(columns)
            return columns
    elif not name_words(name) & _LABEL_WORDS and (fault := _uneven(table, name, values)):
        table.uneven[name] = f"{fault} Give each row one flat list of one length, or pass --ignore {name}."
    if not any(isinstance(value, str) for value in values):
        table.typed.add(name)
    cells = list(map(cell_of, values))
    # Only texts count: a list or an object, such as a tool's mask, is no input.
    if len(longest := max(cells, key=len)) > MAX_CELL and isinstance(values[row := cells.index(longest)], str):
        raise ValueError(
            f"{table.where(row)}: a cell of {name} is longer than {MAX_CELL:,} characters, the limit. Shorten it."
        )
    return {name: cells}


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
    sizes = [len(value) if isinstance(value, _NESTED) else None if value is None else 1 for value in values]
    if (other := next((row for row, size in enumerate(sizes) if size not in (None, sizes[first])), None)) is None:
        return f"{table.where(first)}: {name} holds lists within lists, or numbers beside text."
    return f"{table.where(other)}: {name} has {sizes[other]:,} numbers, and further up {sizes[first]:,}."


def _ticked(vectors: np.ndarray) -> list[str]:
    ticks = [None if np.isnan(vector).all() else np.flatnonzero(vector).tolist() for vector in vectors]
    several = any(classes and len(classes) > 1 for classes in ticks)
    return [cell_of(classes if several else classes[0] if classes else None) for classes in ticks]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return None if isinstance(value, bytes) else str(value)
