"""JSON Lines, an array of records, or one object as pandas writes it."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lightning_noisy._memory import check_memory
from lightning_noisy._spelling import SPLITS, name_key
from lightning_noisy.app.formats._cells import LABEL_NAMES, TEXT_NAMES
from lightning_noisy.app.formats._decode import TOO_LARGE
from lightning_noisy.app.formats._table import Table, listed
from lightning_noisy.app.formats._tagged_records import Record
from lightning_noisy.app.formats._values import columns_of_records, flattened, table_of_values

# What may stand between two records, so that one JSON array of them is read too.
_BETWEEN = re.compile(r"[\s,\[\]]*")
_RECORDS = 'Save a record for each row, as pandas does with to_json(orient="records", lines=True).'


def is_json(text: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"', text) is not None


def objects(path: Path, text: str) -> Iterator[tuple[int, Record, Record]]:
    """For each object: the line on which it starts, itself, and its fields with dotted names for nested ones."""
    decoder = json.JSONDecoder(strict=False)
    line = 1
    start = end = 0
    if re.match(r"\s*\[\s*[^\s{\]]", text):
        raise ValueError(f"{path} holds JSON lists, whose columns have no names. {_RECORDS}")
    while (following := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", start, following)
        start = following
        try:
            record, end = decoder.raw_decode(text, start)
            fields = flattened(record)
        except KeyError as error:
            raise ValueError(f"{path}, line {line}: two fields go by the name {error}. Rename one.") from None
        except (ValueError, RecursionError, AttributeError) as error:
            fault = f" ({error.msg} on line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
            raise ValueError(
                f"{path}, line {line}: {text[start : start + 40].splitlines()[0]!r} does not start a whole JSON "
                f"object{fault}. Mend or remove that line; if it is the last, the file may be truncated."
            ) from None
        yield line, record, fields
    if re.match(r"\s*\[", text) and "]" not in text[end:]:
        raise ValueError(f"{path} is truncated: its list of records has no closing ]. Save or download it again.")


def spans(text: str) -> Iterator[tuple[int, int, Record]]:
    """Where each object starts and ends, and itself, in a text that :func:`objects` has read."""
    decoder = json.JSONDecoder(strict=False)
    end = 0
    while (start := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        record, end = decoder.raw_decode(text, start)
        yield start, end, record


def read_json(path: Path, text: str, asked: Collection[str], notes: list[str]) -> Table:
    check_memory(2 * len(text) + 100 * text.count(","), f"The records of {path}", TOO_LARGE)
    lines, rows = [], []
    last: Record = {}
    for line, last, fields in objects(path, text):  # noqa: B007
        lines.append(line)
        rows.append(fields)
    if len(rows) == 1 and not re.match(r"\s*\[", text) and (inner := rows_within(path, last, asked)) is not None:
        columns = columns_of_records(path, list(map(flattened, inner)))
        return table_of_values(path, columns.items(), list(range(1, len(inner) + 1)), notes, "record")
    unit = "line" if len(set(lines)) == len(lines) else "record"
    lines = lines if unit == "line" else list(range(1, len(rows) + 1))
    return table_of_values(path, columns_of_records(path, rows).items(), lines, notes, unit)


def rows_within(path: Path, whole: Record, asked: Collection[str]) -> list[Record] | None:
    """The rows of a file that is one object, unless that is itself the only row."""
    values = list(whole.values())
    names, data = whole.get("columns"), whole.get("data")
    known = {*map(name_key, asked), *LABEL_NAMES, *TEXT_NAMES}

    def has_known(keys: Collection[str]) -> bool:
        return any(name_key(key) in known for key in keys)

    if isinstance(names, list) and isinstance(data, list):
        if len(set(map(str, names))) < len(names) or any(
            not isinstance(row, list) or len(row) != len(names) for row in data
        ):
            raise ValueError(f"{path} does not have one name in columns for each value of a row in data. {_RECORDS}")
        return [dict(zip(map(str, names), row, strict=True)) for row in data]
    if len(values) > 1 and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        outer, inner = (all(key.isdecimal() for key in keys) for keys in (whole, values[0]))
        by_column = inner if inner != outer else has_known(whole)
        if inner == outer and by_column == has_known(values[0]):
            raise ValueError(f"Cannot tell the rows of {path} from its columns. {_RECORDS}")
        if by_column:
            return [{"index": key} | {name: column[key] for name, column in whole.items()} for key in values[0]]
        return [{"index": key} | fields for key, fields in whole.items()]
    if lists := {name: value for name, value in whole.items() if _are_records(value)}:
        if all(name.lower() in SPLITS for name in lists):
            return [row | {"split": name} for name, records in lists.items() for row in records]
        if any(name_key(name) in known and not isinstance(value, list) for name, value in whole.items()):
            return None
        if len(lists) > 1:
            raise ValueError(f"{path} holds several lists of records ({listed(lists)}), not one table. {_RECORDS}")
        return next(iter(lists.values()))
    is_line = re.search(r"\.(jsonl|ndjson)", path.name.lower()) is not None
    if values and not is_line and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(entry, dict) for entry in value)
