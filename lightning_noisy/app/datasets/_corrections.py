"""Applying a review: columns of checked labels, and ``corrections.csv`` as the report or a spreadsheet saved it."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import class_key, tidy
from lightning_noisy.app.columns import OTHER_CLASS, Review, Source
from lightning_noisy.app.formats import Table, check_readable, listed, read_table
from lightning_noisy.audit import COLUMNS, SPOT_CHECK

_NEEDED = ("index", "given_label", "decision", "label")
_DECISIONS = {"accept": "accepted", "keep": "kept", "change": "changed", "drop": "dropped"}
_SUSPICIOUSLY_MANY = 100
OTHER_DATA = "These corrections belong to other data, or rows have been added, removed or sorted since the report."
_BY_ID = "If only rows have moved, empty the cells of the column index: each decision then finds its row by its id."


def apply_review(source: Source, paths: Sequence[Path], limited: bool) -> None:
    """Change the source's labels and mark them as trusted. Files win over columns, and later files over earlier ones.

    Args:
        source: Changed in place; its file is not.
        paths: The files of decisions.
        limited: Whether the source is only part of its file, so that a decision may be about a row that is not there.
    """
    labels = source.train.labels
    none = torch.zeros_like(labels, dtype=torch.bool)
    source.review = review = Review(labels.clone(), torch.full_like(labels, NO_LABEL), none, none.clone())
    source.train.labels = labels.clone()
    for role in sorted(source.checked):
        _apply_column(source, review, role)
    reader = _Corrections(source, review, limited)
    for path in paths:
        reader.apply(path)
    if not source.multi_label:
        source.trusted = review.truth.masked_fill(review.truth == OTHER_CLASS, NO_LABEL)


def _apply_column(source: Source, review: Review, role: str) -> None:
    if source.multi_label:
        raise ValueError(f"--{role} needs one label per row. With several, use --corrections.")
    truth = source.checked[role]
    if not (known := truth != NO_LABEL).any():
        raise ValueError(f"The column of --{role} is empty in every training row. Fill in the checked ones.")
    review.truth[known], review.verified[known] = truth[known], role == "verified"
    source.train.labels[known] = truth.masked_fill(truth == OTHER_CLASS, NO_LABEL)[known]
    changed = int((truth != review.given)[known].sum())
    source.notes.append(f"{int(known.sum()):,} {role} labels, of which {changed:,} differ from the given ones.")
    if unknown := int((truth == OTHER_CLASS).sum()):
        source.notes.append(
            f"{unknown:,} of those are not among the classes, so their rows count as wrong and are not trained on. "
            "Check their spelling; to add a class, give some rows that label."
        )


class RowFinder:
    """Finds the training row that a decision is about, in a source with ``index``, ``ids`` and ``content_id``."""

    def __init__(self, source: Any, limited: bool) -> None:
        self._source, self._limited = source, limited
        self._rows = {index: row for row, index in enumerate(source.index.tolist())}

    def _id(self, row: int) -> str:
        return self._source.ids[row] if self._source.ids else self._source.content_id(row)

    @cached_property
    def _rows_by_id(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row in range(len(self._rows)):
            rows.setdefault(_id_key(self._id(row)), []).append(row)
        return rows

    def _row(self, index: str, name: str, refiled: str, where: str) -> int | None:
        """``None`` if it may lie beyond the limit."""
        if name and not index:
            found = self._rows_by_id.get(_id_key(name)) or self._rows_by_id.get(_id_key(refiled), [])
            if len(found) > 1 or not (found or self._limited):
                raise ValueError(f"{where}: {len(found)} training rows have the id {name!r}. Remove this line.")
            return found[0] if found else None
        position, by_place = _position(index, where), not self._source.ids and class_key(name).isdecimal()
        advice = OTHER_DATA if by_place or not name else f"{OTHER_DATA} {_BY_ID}"
        if (row := self._rows.get(position)) is None:
            if not self._limited:
                raise ValueError(f"{where}: the data has no training row {position}. {advice}")
        elif name and not _same(name, own := str(position) if by_place else self._id(row)):
            raise ValueError(f"{where}: row {position} is {own!r} in the data, not {name!r}. {advice}")
        return row


class _Corrections(RowFinder):
    """With several labels per row, a line is about one of them, its ``tag``, and the classes are 0 and 1."""

    _source: Source

    def __init__(self, source: Source, review: Review, limited: bool) -> None:
        super().__init__(source, limited)
        self._review, self._in_data = review, review.given.clone()
        self._names = ["0", "1"] if source.multi_label else source.class_names
        self._find_class = cache(partial(_find_class, self._names))

    def apply(self, path: Path) -> None:
        check_readable(path)
        table, source, review = read_table(path, COLUMNS[:5]), self._source, self._review
        decided: dict[tuple[int, ...], int] = {}
        counts: Counter[str] = Counter()
        for line, cells in enumerate(zip(*correction_columns(table, source.multi_label), strict=True)):
            index, name, given, decision, label, queue, tag = cells
            where, decision, at_random = table.where(line), class_key(decision), class_key(queue) == SPOT_CHECK
            if not decision and not label:
                continue
            if decision not in _DECISIONS:
                raise ValueError(f"{where}: the decision is {decision!r}. Use {', '.join(_DECISIONS)}.")
            if (row := self._row(index, name, _refiled(name, given, label), where)) is None:
                counts["skipped for --limit"] += 1
                review.lines[index or name, tag] = list(cells[: 6 + source.multi_label])
                continue
            entry: tuple[int, ...] = (row, self._tag(tag, where)) if source.multi_label else (row,)
            after = self._label(entry, given, decision, label, where)
            if decided.setdefault(entry, after) != after:
                raise ValueError(f"{where}: this row was decided differently further up. Remove one of the two.")
            counts[_DECISIONS[decision]] += 1
            review.verified[entry] |= at_random
            review.lines[entry] = self._line(entry, decision, after, queue)
        if not decided:
            raise ValueError(f"{path} has no decision about any training row of this data.")
        for entry, number in decided.items():
            source.train.labels[entry] = review.truth[entry] = number
            review.corrected[entry] = True
        source.notes.append(f"Corrections from {path.name}: {', '.join(f'{n:,} {d}' for d, n in counts.items())}.")
        if counts["accepted"] == counts.total() >= _SUSPICIOUSLY_MANY:
            source.notes.append(
                "Every suggestion was accepted. They are the model's guesses: if accepted unread, they teach it its "
                "own mistakes and hide them from the estimate. A spot check will show."
            )

    def _tag(self, cell: str, where: str) -> int:
        if (tag := _find_class(self._source.class_names, cell)) is None or tag == NO_LABEL:
            raise ValueError(f"{where}: the tag {cell!r} is not one of {listed(self._source.class_names, 30)}.")
        return tag

    def _label(self, entry: tuple[int, ...], given: str, decision: str, label: str, where: str) -> int:
        before, after = self._find_class(given), self._find_class(label or given * (decision == "keep"))
        original, now = int(self._in_data[entry]), int(self._source.train.labels[entry])
        # An earlier file may have corrected the label already, and a majority changes with the answers.
        if before not in (original, now) and (self._source.annotations is None or before is None):
            if before is None or after != original:
                state = "has no label" if now == NO_LABEL else f"is {self._names[now]!r}"
                position = int(self._source.index[entry[0]])
                raise ValueError(f"{where}: row {position} {state} in the data, not {given!r}. {OTHER_DATA}")
            # It has been corrected in the data too. Its mistake still says how the unchecked labels err.
            self._review.given[entry] = before
        if decision == "drop":
            return NO_LABEL
        if after is None or after == NO_LABEL:
            raise ValueError(f"{where}: the label {label!r} is not one of {listed(self._names, 30)}.")
        if decision == "keep" and after != before:
            raise ValueError(f"{where}: keep, but the label is {label!r} and was {given!r}. Write change.")
        return after

    def _line(self, entry: tuple[int, ...], decision: str, after: int, queue: str) -> list[object]:
        """A decision as the next report hands it on: about the label as first given."""
        given = int(self._review.given[entry])
        decision = "drop" if after == NO_LABEL else "keep" if after == given else decision.replace("keep", "change")
        given_name, name = ("" if number == NO_LABEL else self._names[number] for number in (given, after))
        queue = SPOT_CHECK if self._review.verified[entry] else queue
        tags = [self._source.class_names[tag] for tag in entry[1:]]
        return [int(self._source.index[entry[0]]), self._id(entry[0]), given_name, decision, name, queue, *tags]


def _find_class(names: Sequence[str], cell: str) -> int | None:
    """The number of the class that the cell names, exactly or else as the only near match."""
    if not cell:
        return NO_LABEL
    exact = [number for number, name in enumerate(names) if name == cell]
    found = exact[-1:] or [number for number, name in enumerate(names) if _same(cell, name)]
    return found[0] if len(found) == 1 else None


def correction_columns(table: Table, has_tags: bool) -> list[list[str]]:
    if missing := [name for name in _NEEDED + ("tag",) * has_tags if not table.find(name)]:
        raise ValueError(
            f"{table.path} has no column {listed(missing)}. --corrections takes the file that the report "
            f"downloads, with the columns {','.join(COLUMNS + ('tag',) * has_tags)}."
        )
    empty = [""] * len(table.lines)
    return [table.columns[found[0]] if (found := table.find(name)) else empty for name in (*COLUMNS, "tag")]


def _id_key(name: str) -> str:
    return class_key(tidy(name).removeprefix("'").replace("\\", "/"))


def _refiled(name: str, given: str, label: str) -> str:
    """The id of a picture that has been moved into the folder of its corrected class."""
    *folders, file = name.replace("\\", "/").split("/")
    return "/".join([*(label if _id_key(folder) == _id_key(given) else folder for folder in folders), file])


def _position(cell: str, where: str) -> int:
    key = class_key(cell)
    if re.fullmatch(r"\d{1,3}([,. ]\d{3})+|\d{1,18}", key):
        return int(re.sub(r"\D", "", key))
    raise ValueError(f"{where}: the index is {cell!r}, not a row's number. Leave that column as the report wrote it.")


def _same(saved: str, own: str) -> bool:
    """Spreadsheets drop apostrophes and leading zeros, change the decimal mark, and round long numbers."""
    if _id_key(saved) == _id_key(own):
        return True
    saved, own = (tidy(text).removeprefix("'") for text in (saved, own))
    try:
        a, b = (float(text.replace(",", ".")) for text in (saved, own))
    except ValueError:
        return False
    return math.isfinite(a) and math.isclose(a, b, rel_tol=5e-3 if "e+" in saved.lower() else 1e-14)
