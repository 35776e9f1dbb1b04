"""Reading a table, or its records, in whichever format it was saved.

The readers of Parquet and of workbooks are imported only when they are needed, because their libraries load slowly.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from lightning_noisy.app.formats._decode import read_text
from lightning_noisy.app.formats._delimited import read_delimited
from lightning_noisy.app.formats._file_types import ARROW, WORKBOOK, check_readable, format_of
from lightning_noisy.app.formats._json import is_json, objects, read_json
from lightning_noisy.app.formats._table import Table
from lightning_noisy.app.formats._tagged_records import Record


def read_table(path: Path, asked: Collection[str] = (), encoding: str | None = None, lines_too: bool = False) -> Table:
    """Read a table.

    Args:
        path: A file in any of the formats, or a folder of which ``is_table_folder`` holds.
        asked: Names of columns that are expected, which help to find the header.
        encoding: Default: UTF-8, UTF-16 or Windows-1252.
        lines_too: Where no separator fits nearly every line, take the lines as one column.
    """
    check_readable(path)
    if (stored := format_of(path)) == ARROW:
        from lightning_noisy.app.formats._arrow import read_arrow

        return read_arrow(path, asked, encoding)
    if stored == WORKBOOK:
        from lightning_noisy.app.formats._workbook import read_workbook

        return read_workbook(path, asked)
    text, notes = read_text(path, encoding)
    if fenced := re.fullmatch(r"\s*```\w*(\r?\n.*\n)```\s*", text, re.DOTALL):
        text = fenced[1]
    if is_json(text) or (".json" in path.name.lower() and re.match(r"\s*((#|//).*\s+)*[\[{]", text)):
        return read_json(path, text, asked, notes)
    return read_delimited(path, text, asked, notes, lines_too)


def json_records(path: Path, text: str) -> Iterator[tuple[str, Record]]:
    """Where each record of a JSON text stands, and its fields, with dotted names for nested ones."""
    return ((f"{path}, line {line}", fields) for line, _, fields in objects(path, text))


def stored_records(path: Path, most: int | None = None) -> list[tuple[str, Record]]:
    """The same for Parquet or a saved dataset. With ``most``, only so many rows of its first shard."""
    from lightning_noisy.app.formats._arrow import read_columns

    columns = read_columns(path, [], None, most)[0]
    rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    return [(f"{path}, row {row}", fields) for row, fields in enumerate(rows)]
