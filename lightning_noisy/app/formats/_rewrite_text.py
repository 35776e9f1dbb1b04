"""Copying delimited text and JSON with a revision. All else stays as it was written."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_noisy._spelling import tidy
from lightning_noisy.app.formats._delimited import MAX_CELL, has_quoting
from lightning_noisy.app.formats._json import rows_within, spans
from lightning_noisy.app.formats._revision import Revision
from lightning_noisy.app.formats._table import Layout
from lightning_noisy.app.formats._tagged_records import Record


def revised_delimited(text: str, separator: str, layout: Layout, revision: Revision) -> str:
    """Titles, remarks and totals stay where they are. A table with no header gets one."""
    quoting = has_quoting(text, separator)
    records = dict(_records(text, separator, quoting))
    quoted = r'"[^"]*(?:""[^"]*)*"|' * quoting
    mark = re.escape(separator)
    one_cell = re.compile(rf"( *(?:{quoted}[^{mark}]*)){mark}")

    def written(value: Any) -> str:
        cell = "" if value is None else str(value)
        return '"{}"'.format(cell.replace('"', '""')) if quoting and re.search(rf'["\r\n{mark}]', cell) else cell

    def revise(line: int, changed: dict[int, Any], more: Sequence[Any]) -> None:
        raw = records[line][0]
        body = raw.rstrip("\r\n")
        cells = one_cell.findall((body.rstrip(" ") if separator == " " else body) + separator)
        cells += [""] * (layout.width - len(cells))
        for position, value in changed.items():
            cells[position] = written(value)
        cells[layout.width : layout.width] = map(written, more)
        # Between spaces, an empty cell would vanish.
        records[line] = separator.join(cell or '""' * (separator == " ") for cell in cells) + raw[len(body) :], []

    places = {name: layout.positions[name] for name in revision.columns}
    stored = {name: ["".join(records[line][1][i : i + 1]) for line in layout.lines] for name, i in places.items()}
    edits, added = revision.of(stored)
    for row, line in enumerate(layout.lines):
        changed = {places[name]: new[row] for name, new in edits.items() if row in new}
        revise(line, changed, [values[row] for values in added.values()])
    for line in layout.header_lines:
        revise(line, {}, list(added))
    if not layout.header_lines:
        first = records[layout.lines[0]][0]
        names = [*(f"column{i + 1}" for i in range(layout.width)), *added]
        records[layout.lines[0]] = separator.join(names) + first[len(first.rstrip("\r\n")) :] + first, []
    return "".join(raw for raw, _ in records.values())


def _records(text: str, separator: str, quoting: bool) -> Iterator[tuple[int, tuple[str, list[str]]]]:
    """By its last line, each record as it was written and its cells."""
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, quotechar='"' * quoting or None)
    limit = csv.field_size_limit(MAX_CELL)
    try:
        start = 0
        for cells in reader:
            yield reader.line_num, ("".join(lines[start : reader.line_num]), cells)
            start = reader.line_num
    finally:
        csv.field_size_limit(limit)


def revised_json(text: str, revision: Revision) -> str:
    """JSON Lines, or an array of records. Only a record that changes is spelled anew."""
    found = list(spans(text))
    edits, added = revision.of({name: [_get(record, name) for _, _, record in found] for name in revision.columns})
    pieces, done = [], 0
    for row, (start, end, record) in enumerate(found):
        raw = text[start:end]
        more = {name: values[row] for name, values in added.items()}
        if _edit(record, edits, row) or not record:
            raw = json.dumps(record | more, ensure_ascii=raw.isascii())
        else:
            body = raw[:-1].rstrip()
            raw = f"{body}, {json.dumps(more, ensure_ascii=raw.isascii())[1:-1]}{raw[len(body) :]}"
        pieces += [text[done:start], raw]
        done = end
    return "".join(pieces) + text[done:]


def as_lines(path: Path, text: str, asked: Sequence[str], split: str = "") -> str:
    """The rows of any JSON text as JSON Lines, with their split if they have one."""
    records = [record for _, _, record in spans(text)]
    if len(records) == 1 and not re.match(r"\s*\[", text):
        records = rows_within(path, records[0], asked) or records
    return "".join(json.dumps(row | ({"split": split} if split else {}), ensure_ascii=False) + "\n" for row in records)


def _holder(record: Record, name: str) -> tuple[Record, str]:
    """The object and the key of the column ``name``, which has dots if it is nested."""
    for key, value in record.items():
        if tidy(key) == name:
            return record, key
        if isinstance(value, dict) and name.startswith(f"{key}."):
            return _holder(value, name[len(key) + 1 :])
    return record, name


def _get(record: Record, name: str) -> Any:
    holder, key = _holder(record, name)
    return holder.get(key)


def _edit(record: Record, edits: dict[str, Any], row: int) -> bool:
    """Whether the record changed."""
    for name in (changed := [name for name, new in edits.items() if row in new]):
        holder, key = _holder(record, name)
        holder[key] = edits[name][row]
    return bool(changed)
