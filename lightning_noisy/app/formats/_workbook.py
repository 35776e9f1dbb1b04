"""Reading an Excel workbook as people lay it out."""

import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape

from lightning_noisy._memory import check_memory
from lightning_noisy._spelling import name_key
from lightning_noisy.app.formats._cells import LABEL_NAMES
from lightning_noisy.app.formats._file_types import split_of
from lightning_noisy.app.formats._layout import Row, table_of_rows
from lightning_noisy.app.formats._splits import Part, choose_parts, joined
from lightning_noisy.app.formats._table import Table, check_shape, listed
from lightning_noisy.app.formats._values import cell_of, check_cells

# Bytes of memory for each byte of a workbook's XML.
_GROWTH = 4
_BOOK = "xl/workbook.xml"


@dataclass
class _Sheet:
    """``typed`` are the columns with stored numbers, and ``errors`` the cells such as #N/A."""

    name: str
    rows: list[Row] = field(default_factory=list)
    typed: set[int] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)
    uncalculated: str | None = None


def read_workbook(path: Path, asked: Collection[str]) -> Table:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
    check_memory(_GROWTH * size, f"The workbook {path}", "Keep fewer sheets, rows or columns.")
    with _opened(path, values=True) as book:
        names = [sheet.title for sheet in book.worksheets]
        sheets = [_read_sheet(path, sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if not (sheets := [sheet for sheet in sheets if sheet.rows or sheet.uncalculated]):
        raise ValueError(f"{path} is empty: no sheet that is shown has any rows.")
    notes: list[str] = []
    chosen = _choose(path, sheets, asked, notes)
    tables = {sheet.name: _table(path, sheet, asked) for sheet in sheets if sheet.name in chosen}
    if len(names) > 1:
        notes.insert(0, f"Read the sheet {listed(chosen)}, out of {listed(names)}.")
    if len(tables) == 1:
        (table,) = tables.values()
        table.notes[:0] = notes
        return table
    parts = [Part(name, split, tables[name].columns, len(tables[name].lines)) for name, split in chosen.items()]
    notes += [f"{name}: {note}" for name in chosen for note in tables[name].notes]
    lines = [line for name in chosen for line in tables[name].lines]
    typed = {name for table in tables.values() for name in table.typed}
    layouts = [layout for name in chosen for layout in tables[name].layouts]
    return Table(path, joined(path, parts, notes, ""), lines, notes, unit="a sheet's row", typed=typed, layouts=layouts)


@contextmanager
def _opened(path: Path, values: bool) -> Iterator[Any]:
    """With the values of formulas, or else with their text."""
    try:
        # Given a name, the library would judge it by its ending. It warns of styles and charts, which do not matter.
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)) as book,
        ):
            yield book
    except MemoryError:
        raise
    except Exception as error:  # The library raises a different error for each kind of damage.
        if str(error).startswith(str(path)):
            raise
        raise ValueError(f"{path} is truncated or damaged ({error!s:.100}). Open it and save it again.") from None


def _read_sheet(path: Path, stored: Any) -> _Sheet:
    sheet = _Sheet(stored.title)
    rows: dict[int, list[str]] = {}
    # The cells that hold 0 or nothing, as a formula that was never calculated does.
    unsure: dict[str, Any] = {}
    # Some programs write the wrong size, and rows past it would be lost.
    stored.reset_dimensions()
    # The library's streaming reader tells nothing of merged cells.
    with stored._get_source() as source:
        xml = source.read()
    merged = re.findall(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml)
    has_formulas = re.search(rb"<(\w+:)?f[ >]", xml) is not None
    del xml
    for number, row in enumerate(stored.iter_rows(), 1):
        cells = [""] * len(row)
        for i, cell in enumerate(row):
            if cell.data_type == "e":
                sheet.errors.append(cell.coordinate)
            elif isinstance(value := cell.value, str):
                cells[i] = cell_of(unescape(value))
            elif value is not None:
                cells[i] = cell_of(value)
                sheet.typed.add(i)
                # A postcode is often stored as a number, and shown with its zeros by a format such as 00000.
                if cells[i].isdecimal() and not (shown := cell.number_format).strip("0"):
                    cells[i] = cells[i].zfill(len(shown))
            if has_formulas and cell.data_type == "n" and not cell.value and hasattr(cell, "coordinate"):
                unsure[cell.coordinate] = cell.value
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[number] = cells
    # A value merged down a column stands for each of its rows.
    for column, top, _, bottom in (range_boundaries(area.decode()) for area in merged):
        if value := "".join(rows.get(top, ())[column - 1 : column]):
            for cells in (rows[number] for number in range(top + 1, bottom + 1) if number in rows):
                cells += [""] * (column - len(cells))
                cells[column - 1] = value
    sheet.rows = list(rows.items())
    sheet.uncalculated = _uncalculated(path, sheet.name, unsure) if unsure else None
    return sheet


def _uncalculated(path: Path, name: str, unsure: dict[str, Any]) -> str | None:
    """The first formula that no spreadsheet has run. Libraries store nothing for those, or 0 for every one."""
    with _opened(path, values=False) as book:
        book[name].reset_dimensions()
        formulas = [cell.coordinate for row in book[name].iter_rows() for cell in row if cell.data_type == "f"]
    with zipfile.ZipFile(path) as archive:
        is_stale = _BOOK in archive.namelist() and b'fullCalcOnLoad="1"' in archive.read(_BOOK)
    if is_stale and all(cell in unsure for cell in formulas):
        return next(iter(formulas), None)
    return next((cell for cell in formulas if unsure.get(cell, 0) is None), None)


def _choose(path: Path, sheets: list[_Sheet], asked: Collection[str], notes: list[str]) -> dict[str, str]:
    """The sheets that hold the data, and the split of each."""
    if "train" in (splits := {split_of(sheet.name) for sheet in sheets}) and len(splits - {""}) > 1:
        return choose_parts(path, [sheet.name for sheet in sheets], notes)
    keys = {sheet.name: {name_key(cell) for _, cells in sheet.rows[:30] for cell in cells} for sheet in sheets}
    wanted = set(map(name_key, asked))
    fit = {name: (len(names & wanted), bool(names & set(LABEL_NAMES))) for name, names in keys.items()}
    longest = max(len(sheet.rows) for sheet in sheets)
    headings = {sheet.name: max((cells for _, cells in sheet.rows[:5]), key=len, default=[]) for sheet in sheets}
    long = [sheet.name for sheet in sheets if 5 * len(sheet.rows) >= longest]
    # A short sheet is a legend or a summary, unless it has the columns of a long one or more of those asked for.
    best = [name for name in long if fit[name] == max(map(fit.__getitem__, long))]
    if max(score[0] for score in fit.values()) > fit[best[0]][0]:
        best = [name for name in fit if fit[name] == max(fit.values())]
    if len(best := [name for name in fit if name in best or headings[name] == headings[best[0]]]) > 1:
        raise ValueError(
            f"{path} has several sheets that may hold the data: {listed(best)}. Hide all but one, or name them train, "
            "validation and test."
        )
    return {best[0]: ""}


def _table(path: Path, sheet: _Sheet, asked: Collection[str]) -> Table:
    if sheet.uncalculated:
        raise ValueError(
            f"{path}, sheet {sheet.name}: the formula in {sheet.uncalculated} has no stored value. Open the workbook "
            "in a spreadsheet, recalculate it and save it."
        )
    width = max(len(cells) for _, cells in sheet.rows)
    check_shape(path, len(sheet.rows) - 1, width)
    check_cells(path, width * len(sheet.rows) // 10)
    notes = [f"Took errors such as #N/A for empty cells: {listed(sheet.errors, 5)}."] * bool(sheet.errors)
    rows = [(number, cells + [""] * (width - len(cells))) for number, cells in sheet.rows]
    table = table_of_rows(path, rows, asked, notes, typed=sheet.typed)
    table.layouts = [table.layouts[0]._replace(sheet=sheet.name)]
    return table
