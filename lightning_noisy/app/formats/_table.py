"""A table as columns of strings, and reading one from a delimited text file as people save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from lightning_noisy._memory import check_memory
from lightning_noisy._spelling import name_key, tidy
from lightning_noisy.app.formats._cells import StoredPicture, looks_like_picture, name_words, picture_files
from lightning_noisy.app.formats._decode import TOO_LARGE, is_json, read_text
from lightning_noisy.app.formats._formats import ARROW, WORKBOOK, format_of
from lightning_noisy.app.formats._header import LABEL_NAMES, Row, filled, find_header
from lightning_noisy.app.formats._numbers import decimal_mark

MAX_CELL = 1_000_000
# Of two that fit equally well the earlier wins, so decimal commas do not split a table of semicolons.
_SEPARATORS = "\t;,| "
_NO_SEPARATOR = "\x1f"
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


@dataclass
class Table:
    """Named columns, and the line of the file on which each row ends.

    Attributes:
        unit: What ``lines`` counts, for messages.
        typed: The columns whose numbers were stored as numbers, and so say nothing of how the others are written.
        tags: The columns with a tag for each word, which must not pass for several labels of the row.
        uneven: The columns of lists of numbers that must not pass for texts or labels, and why.
        vectors: For each column of lists of numbers, the columns that it became.
    """

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]
    notes: list[str] = field(default_factory=list)
    separator: str = ","
    unit: str = "line"
    typed: set[str] = field(default_factory=set)
    tags: set[str] = field(default_factory=set)
    uneven: dict[str, str] = field(default_factory=dict)
    vectors: dict[str, list[str]] = field(default_factory=dict)

    def find(self, *names: str) -> list[str]:
        """The columns that go by any of these names."""
        keys = {name_key(name) for name in names}
        return [column for column, key in self._keys.items() if key in keys]

    def named(self, name: str, flag: str) -> str:
        """The column that the user asked for."""
        if found := [name] if name in self.columns else self.find(name) or self.find(name.removeprefix("Input.")):
            if flag not in ("--input", "--ignore"):
                self._refuse_tags(found[0])
            return found[0]
        if own := self.vectors.get(name):
            raise ValueError(
                f"{name} in {self.path} holds lists of {len(own):,} numbers, which are read as the inputs {own[0]} to "
                f"{own[-1]}, so {flag} cannot name it. If they are labels, call the column labels."
            )
        raise ValueError(f"{self.path} has no column {name!r}. Pass {flag} with one of: {listed(self.columns, 40)}.")

    def all_named(self, name: str, flag: str) -> list[str]:
        """The same, or every column that a column of lists of numbers became."""
        own = [column for key, own in self.vectors.items() if name_key(key) == name_key(name) for column in own]
        return own or [self.named(name, flag)]

    def cells(self, column: str, rows: Iterable[int]) -> list[str]:
        """Pictures that the table holds as bytes are written out now, and their cells become their files' paths."""
        if name_key(column) in LABEL_NAMES or name_words(column) & {"label", "labels"}:
            self._refuse_tags(column)
        if column in self.uneven:
            raise ValueError(self.uneven[column])
        values = self.columns[column]
        cells = [values[row] for row in rows]
        return picture_files(cells) if any(isinstance(cell, StoredPicture) for cell in cells) else cells

    def cells_or_blanks(self, *names: str) -> list[str]:
        """The column that goes by the first of these names that any does, or else empty cells."""
        column = self.first_of(names)
        return [""] * len(self.lines) if column is None else self.columns[column]

    def first_of(self, names: Iterable[str], but: Collection[str] = ()) -> str | None:
        """The column that goes by the earliest of these names."""
        return next((column for name in names if name for column in self.find(name) if column not in but), None)

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def _refuse_tags(self, column: str) -> None:
        if column in self.tags:
            raise ValueError(
                f"{column} in {self.path} has a tag for each word, not the labels of a row. PositionDataModule and "
                "`lightning-noisy run` read those from a file. If the labels are in another column, name it with "
                f"--label, and pass --ignore {column}."
            )

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark of the table's unambiguous numbers, if it has any."""
        written = (cells for name, cells in self.columns.items() if name not in self.typed)
        return decimal_mark(cell for cells in written for cell in cells[:50])

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {column: name_key(column) for column in self.columns}


def listed(names: Iterable[str], most: int = 12) -> str:
    """Names for a message."""
    names = [name if name.isprintable() and len(name) <= 60 else repr(name[:60]) for name in names]
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def read_table(path: Path, asked: Collection[str] = (), encoding: str | None = None, lines_too: bool = False) -> Table:
    """Read a table.

    Args:
        path: A file in any of the formats, or a folder of which ``is_table_folder`` holds.
        asked: Names of columns that are expected, which help to find the header.
        encoding: Default: UTF-8, UTF-16 or Windows-1252.
        lines_too: Where no separator fits nearly every line, take the lines as one column.
    """
    # The other readers build on this file, and their libraries are slow to load.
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
        from lightning_noisy.app.formats._json import read_json

        return read_json(path, text, asked, notes)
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
    unterminated = rows[-1][0] if rows and not text.endswith(("\n", "\r")) else None
    return table_of_rows(path, rows, asked, notes, separator, unterminated)


def table_of_rows(
    path: Path,
    rows: list[Row],
    asked: Collection[str],
    notes: list[str],
    separator: str = "",
    unterminated: int | None = None,
    typed: Collection[int] = (),
) -> Table:
    """Find the header and the data among the rows of a text or, with no separator, of a sheet."""
    unit = "line" if separator else "row"
    if not rows:
        raise ValueError(f"{path} is empty: it has no rows.")
    header, start = find_header(rows, asked)
    if skipped := [line for line, cells in rows[:start] if cells != header]:
        notes.append(f"Skipped titles or units above the data: {unit} {listed(map(str, skipped))}.")
    rows = _without_remarks([row for row in rows[start:] if row[1] != header], unterminated, notes, unit)
    if not rows:
        raise ValueError(f"{path} is empty: it has a header but no rows.")
    width = _width(header) or Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    if not separator and (beside := [line for line, cells in rows if _width(cells) > width]):
        notes.append(f"Skipped cells to the right of the last heading: row {listed(map(str, beside), 5)}.")
        rows = [(line, cells[:width]) for line, cells in rows if any(cells[:width])]
    for line, cells in rows:
        cut_off = len(cells) < width and line == unterminated
        if cut_off or (len(cells) > width and _width(cells) > width):
            cause = "The file looks truncated" if cut_off else f"Put quotes around cells that contain {separator!r}"
            raise ValueError(f"{path}, line {line}: {len(cells)} cells where {width} are expected. {cause}.")
    if short := [line for line, cells in rows if len(cells) < width]:
        notes.append(f"Too few cells on line {listed(map(str, short), 5)}; took the last ones as empty.")
    columns, stored = dict[str, list[str]](), set[str]()
    for i in range(width):
        name = tidy(header[i]) if i < len(header) else ""
        values = [cells[i] if i < len(cells) else "" for _, cells in rows]
        if name in columns and values != columns[name]:
            raise ValueError(f"{path} has two columns named {name!r}. Rename one.")
        if name or any(values):
            columns[name := name or f"column{i + 1}"] = values
            stored.update([name] * (i in typed))
    if not header:
        notes.append("Found no header, so the columns are called column1, column2 and so on.")
    return Table(path, columns, [line for line, _ in rows], notes, separator or ",", unit, stored)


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
    quoting = _has_quoting(text, separator)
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


def _has_quoting(text: str, separator: str) -> bool:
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


def _without_remarks(rows: list[Row], unterminated: int | None, notes: list[str], unit: str) -> list[Row]:
    """Drop comments, notes between the paths of pictures, and a row of totals."""
    has_pictures = 2 * sum(any(map(looks_like_picture, cells)) for _, cells in rows[:50]) > len(rows[:50])
    wide = any(len(cells) > 1 for _, cells in rows[:50])
    remarks = {
        line
        for line, cells in rows
        if (wide and len(cells) == 1 and cells[0].startswith("#"))
        or (has_pictures and filled(cells) == 1 and line != unterminated and not any(map(looks_like_picture, cells)))
    }
    if rows and wide:
        line, cells = rows[-1]
        first = next(cell for cell in cells if cell)
        if _TOTAL.fullmatch(first) and not any(first in other for _, other in rows[:-1]):
            remarks.add(line)
    if remarks:
        notes.append(f"Skipped remarks or totals: {unit} {listed(map(str, sorted(remarks)), 5)}.")
    return [row for row in rows if row[0] not in remarks]


def _width(cells: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)
