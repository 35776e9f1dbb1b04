"""A table as columns of strings, whatever file it came from."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lightning_noisy._spelling import name_key
from lightning_noisy.app.formats._cells import LABEL_NAMES, StoredPicture, name_words, picture_files
from lightning_noisy.app.formats._numbers import decimal_mark

MAX_ROWS, MAX_COLUMNS, MAX_CELL = 100_000_000, 100_000, 1_000_000


class Layout(NamedTuple):
    """Where a table stands in a text or a sheet: the lines of its headers and rows, and the place of each column."""

    header_lines: list[int]
    lines: list[int]
    positions: dict[str, int]
    width: int
    sheet: str = ""


@dataclass
class Table:
    """Named columns, and the line of the file on which each row ends.

    Attributes:
        unit: What ``lines`` counts, for messages.
        typed: The columns whose numbers were stored as numbers, and so say nothing of how the others are written.
        tags: The columns with a tag for each word, which must not pass for several labels of the row.
        uneven: The columns of lists of numbers that must not pass for texts or labels, and why.
        vectors: For each column of lists of numbers, the columns that it became.
        layouts: That of a delimited text, or of each sheet that was read.
        original_labels: If it has been cleaned, the labels that it had before.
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
    layouts: list[Layout] = field(default_factory=list)
    original_labels: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        # They are of no use once rows have been merged or left out.
        if len(self.original_labels) != len(self.lines):
            self.original_labels = []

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
        raise ValueError(f"{self.path} has no column {name!r}. Pass {flag} with one of: {listed(self.columns, 40)}.")

    def all_named(self, name: str, flag: str) -> list[str]:
        """The column that the user asked for, or all that it became if it held lists of numbers."""
        found = [column for key, parts in self.vectors.items() if name_key(key) == name_key(name) for column in parts]
        return found or [self.named(name, flag)]

    def cells(self, column: str, rows: Iterable[int]) -> list[str]:
        """Some cells of a column, for use. Stored pictures are written out now, and their cells become paths."""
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

    def take(self, rows: Sequence[int]) -> "Table":
        """A table of these rows."""
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=[self.lines[row] for row in rows])

    def without(self, names: Collection[str]) -> "Table":
        """A table of the other columns."""
        return replace(self, columns={name: cells for name, cells in self.columns.items() if name not in names})

    def with_column(self, name: str, cells: list[str]) -> "Table":
        return replace(self, columns=self.columns | {name: cells})

    def has(self, *names: str) -> bool:
        """Whether it has columns of exactly these names."""
        return all(name in self.columns for name in names)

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


def check_shape(path: Path, rows: int, columns: int) -> None:
    for count, limit, unit in ((rows, MAX_ROWS, "rows"), (columns, MAX_COLUMNS, "columns")):
        if count > limit:
            raise ValueError(f"{path} has over {limit:,} {unit}, the limit. Keep fewer, or save numbers as .npz.")


def listed(names: Iterable[str], most: int = 12) -> str:
    """The first names, joined for a message, and a count of the rest."""
    names = [name if name.isprintable() and len(name) <= 60 else repr(name[:60]) for name in names]
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def stacked(path: Path, tables: Sequence[Table], unit: str, blank: str = "") -> Table:
    """One table under the other, with ``blank`` where one lacks a column. ``unit`` counts the rows, from 1."""
    names = dict.fromkeys(name for table in tables for name in table.columns)
    columns = {
        name: [cell for table in tables for cell in table.columns.get(name, [blank] * len(table.lines))]
        for name in names
    }
    lines = list(range(1, sum(len(table.lines) for table in tables) + 1))
    return Table(path, columns, lines, [*dict.fromkeys(note for table in tables for note in table.notes)], unit=unit)
