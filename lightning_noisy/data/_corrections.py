"""Applying a reviewer's ``corrections.csv``, as the report wrote it or a spreadsheet saved it again."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import torch

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.data._cells import tidy
from lightning_noisy.data._labels import class_key
from lightning_noisy.data._source import Source, check_readable
from lightning_noisy.data._table import Table, listed, read_table

_COLUMNS = ("index", "id", "given_label", "decision", "label")
_DECISIONS = {"accept": "accepted", "keep": "kept", "change": "changed", "drop": "dropped"}
_OTHER_DATA = "These corrections belong to other data, or rows have been added, removed or sorted since the report."


def apply_corrections(source: Source, paths: Sequence[Path], limited: bool) -> None:
    """Change the source's labels and mark them as trusted. Later files win over earlier ones.

    Args:
        source: Changed in place; its file is not.
        paths: The files of decisions.
        limited: Whether the source is only part of its file, so that a decision may be about a row that is not there.
    """
    if source.multi_label:
        raise ValueError("--corrections needs one label per row. With several, correct the table itself.")
    rows = {index: row for row, index in enumerate(source.index.tolist())}
    original, labels = source.train.labels.tolist(), source.train.labels.tolist()
    find_class, trusted = cache(partial(_find_class, source.class_names)), torch.full((len(labels),), NO_LABEL)
    for path in paths:
        check_readable(path)
        table = read_table(path, _COLUMNS)
        decided: dict[int, int] = {}
        counts: Counter[str] = Counter()
        for line, (index, name, given, decision, label) in enumerate(zip(*_columns(table), strict=True)):
            where, decision = table.where(line), class_key(decision)
            if not decision and not label:
                continue
            if decision not in _DECISIONS:
                raise ValueError(f"{where}: the decision is {decision!r}. Use {', '.join(_DECISIONS)}.")
            position = _position(index, where)
            if (row := rows.get(position)) is None:
                if not limited:
                    raise ValueError(f"{where}: the data has no training row {position}. {_OTHER_DATA}")
                counts["skipped for --limit"] += 1
                continue
            own_id = source.ids[row] if source.ids else str(position)
            if name and not _same(name, own_id):
                raise ValueError(f"{where}: row {position} is {own_id!r} in the data, not {name!r}. {_OTHER_DATA}")
            before, after = find_class(given), find_class(label or given * (decision == "keep"))
            # The label may have been corrected already, in the data or by an earlier file.
            if before not in (original[row], labels[row]) and (before is None or after != original[row]):
                now = "has no label" if labels[row] == NO_LABEL else f"is {source.class_names[labels[row]]!r}"
                raise ValueError(f"{where}: row {position} {now} in the data, not {given!r}. {_OTHER_DATA}")
            if decision == "drop":
                after = NO_LABEL
            elif after is None or after == NO_LABEL:
                raise ValueError(f"{where}: the label {label!r} is not one of {listed(source.class_names, 30)}.")
            elif decision == "keep" and after != before:
                raise ValueError(f"{where}: keep, but the label is {label!r} and was {given!r}. Write change.")
            if decided.setdefault(row, after) != after:
                raise ValueError(f"{where}: row {position} was decided differently further up. Remove one of the two.")
            counts[_DECISIONS[decision]] += 1
        if not decided:
            raise ValueError(f"{path} has no decision about any training row of this data.")
        for row, number in decided.items():
            labels[row] = trusted[row] = number
        source.notes.append(f"Corrections from {path.name}: {', '.join(f'{n:,} {d}' for d, n in counts.items())}.")
    source.train.labels, source.trusted = torch.tensor(labels), trusted


def _find_class(names: Sequence[str], cell: str) -> int | None:
    """The number of the class that the cell names, exactly or else as the only near match."""
    if not cell:
        return NO_LABEL
    exact = [number for number, name in enumerate(names) if name == cell]
    found = exact[-1:] or [number for number, name in enumerate(names) if _same(cell, name)]
    return found[0] if len(found) == 1 else None


def _columns(table: Table) -> list[list[str]]:
    if missing := [name for name in _COLUMNS if name != "id" and not table.find(name)]:
        raise ValueError(
            f"{table.path} has no column {listed(missing)}. --corrections takes the file that the report "
            f"downloads, with the columns {','.join(_COLUMNS)}."
        )
    return [table.columns[found[0]] if (found := table.find(name)) else [""] * len(table.lines) for name in _COLUMNS]


def _position(cell: str, where: str) -> int:
    key = class_key(cell)
    if re.fullmatch(r"\d{1,3}([,. ]\d{3})+|\d{1,18}", key):
        return int(re.sub(r"\D", "", key))
    raise ValueError(f"{where}: the index is {cell!r}, not a row's number. Leave that column as the report wrote it.")


def _same(saved: str, own: str) -> bool:
    """Spreadsheets drop apostrophes and leading zeros, change the decimal mark, and round long numbers."""
    saved, own = (tidy(text).removeprefix("'").replace("\\", "/") for text in (saved, own))
    if class_key(saved) == class_key(own):
        return True
    try:
        a, b = (float(text.replace(",", ".")) for text in (saved, own))
    except ValueError:
        return False
    return math.isfinite(a) and math.isclose(a, b, rel_tol=5e-3 if "e+" in saved.lower() else 1e-14)
