"""Reading CSV and other delimited text, as people save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from lightning_noisy._memory import check_memory
from lightning_noisy._spelling import name_key
from lightning_noisy.app.formats._decode import TOO_LARGE
from lightning_noisy.app.formats._layout import Row, table_of_rows
from lightning_noisy.app.formats._table import MAX_CELL, Table, check_shape

# Of two that fit equally well the earlier wins, so decimal commas do not split a table of semicolons.
_SEPARATORS = "\t;,| "
_NO_SEPARATOR = "\x1f"


def read_delimited(path: Path, text: str, asked: Collection[str], notes: list[str], lines_too: bool) -> Table:
    if hint := re.match(r'"?sep=(.)"?(?=[\r\n])', text):
        text = text[hint.end() :]
    limit = csv.field_size_limit(MAX_CELL)
    try:
        separator = hint[1] if hint else _separator(text, lines_too)
        if lines_too and _is_single_column(path, text, separator, asked):
            separator = _NO_SEPARATOR
        cells = text.count(separator) + text.count("\n")
        check_memory(20 * cells + 6 * len(text), f"The table {path}", TOO_LARGE)
        rows = _rows(path, text, separator)
    finally:
        csv.field_size_limit(limit)
    check_shape(path, len(rows) - 1, max((len(cells) for _, cells in rows), default=0))
    unterminated = rows[-1][0] if rows and not text.endswith(("\n", "\r")) else None
    return table_of_rows(path, rows, asked, notes, separator, unterminated)


def _separator(text: str, lines_too: bool) -> str:
    """The separator that splits most of the first rows into one width above 1. A space counts half.

    ``csv.Sniffer`` fails on title rows and on quotes within texts, and CleverCSV splits at the ``|`` of ``a|b`` labels.
    """
    shares = {}
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text[:MAX_CELL], newline=""), delimiter=separator, skipinitialspace=True)
        widths = [len(row) for row in islice(reader, 200) if row]
        count = max(Counter(width for width in widths if width > 1).values(), default=0)
        shares[separator] = count / max(len(widths), 1) / (2 if separator == " " else 1)
        if lines_too and widths[:1] == [1] and (len(widths) < 10 or count < 0.8 * len(widths)):
            shares[separator] = 0
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] > (0.5 if lines_too else 0) else _NO_SEPARATOR


def _is_single_column(path: Path, text: str, separator: str, asked: Collection[str]) -> bool:
    """Whether commas are only punctuation: under a heading of one name, or in a ``.txt`` file with no heading."""
    cells = "".join(text.lstrip()[:10_000].splitlines()[:1]).split(separator)
    has_header = bool({name_key(cell.strip('"')) for cell in cells} & set(map(name_key, asked)))
    return len(cells) == 1 if has_header else separator in ",;" and ".txt" in path.name.lower()


def _rows(path: Path, text: str, separator: str) -> list[Row]:
    lines = io.StringIO(text, newline="")
    quoting = has_quoting(text, separator)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, quotechar='"' * quoting or None)
    rows: list[Row] = []
    try:
        rows.extend((reader.line_num, cells) for row in reader if any(cells := list(map(str.strip, row))))
    except csv.Error as error:
        where = f"{path}, line {rows[-1][0] + 1 if rows else 1}"
        if "field limit" in str(error):
            raise ValueError(
                f"{where}: a cell is longer than {MAX_CELL:,} characters, the limit. Shorten it, or close its quotes."
            ) from None
        raise ValueError(
            f'{where}: {error}. The file is truncated or has an unmatched quotation mark; inside quotes, write "".'
        ) from None
    return rows


def has_quoting(text: str, separator: str) -> bool:
    """Many tab-separated files have none: each line is a row, and a quotation mark is an ordinary character."""
    if separator not in ("\t", _NO_SEPARATOR) or '"' not in text:
        return True
    lines = [line.split(separator) for line in re.split(r"[\r\n]+", text) if line.strip()]
    if len(set(map(len, lines))) > 1 or (separator == _NO_SEPARATOR and _parses(text)):
        return True
    cells = (cell.strip() for line in lines for cell in line)
    return all(re.fullmatch(r'"[^"]*(""[^"]*)*"', cell) for cell in cells if cell.startswith('"'))


def _parses(text: str) -> bool:
    try:
        return any(list(csv.reader(io.StringIO(text, newline=""), delimiter=_NO_SEPARATOR, strict=True)))
    except csv.Error:
        return False
