"""Copying a workbook with a revision."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import openpyxl

from lightning_noisy.app.formats._revision import Revision
from lightning_noisy.app.formats._table import Layout


def rewrite_workbook(path: Path, out: Path, layouts: Sequence[Layout], revision: Revision) -> None:
    """Formulas become their values, since the library cannot store both, and a reader needs the values."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(file, data_only=True, keep_links=False)
    for layout in layouts:
        _unmerge(book[layout.sheet], layout, revision.columns)
    rows = [(book[layout.sheet], layout, line) for layout in layouts for line in layout.lines]

    def cell_of(row: int, name: str) -> Any:
        sheet, layout, line = rows[row]
        return sheet.cell(line, layout.positions[name] + 1) if name in layout.positions else None

    stored = {
        name: [getattr(cell_of(row, name), "value", None) for row in range(len(rows))] for name in revision.columns
    }
    edits, added = revision.of(stored)
    for name, new in edits.items():
        for row, value in new.items():
            _put(cell_of(row, name), value)
    for layout in layouts:
        # Notes to the right of the table move aside.
        book[layout.sheet].insert_cols(layout.width + 1, len(added))
    for row, (sheet, layout, line) in enumerate(rows):
        for column, values in enumerate(added.values(), layout.width + 1):
            _put(sheet.cell(line, column), values[row])
    for layout in layouts:
        sheet, names = book[layout.sheet], dict(enumerate(added, layout.width + 1))
        if not layout.header_lines:
            sheet.insert_rows(layout.lines[0])
            names |= {column: f"column{column}" for column in range(1, layout.width + 1)}
        for line in layout.header_lines or layout.lines[:1]:
            for column, name in names.items():
                _put(sheet.cell(line, column), name)
    book.save(out)


def _unmerge(sheet: Any, layout: Layout, columns: Sequence[str]) -> None:
    """Give each row its own label, and clear the way for the new columns."""
    labels = {layout.positions[name] + 1 for name in columns if name in layout.positions}
    for area in list(sheet.merged_cells.ranges):
        has_labels = area.max_row >= layout.lines[0] and labels.intersection(range(area.min_col, area.max_col + 1))
        if has_labels or area.max_col > layout.width or not layout.header_lines:
            sheet.unmerge_cells(area.coord)
            for line in set(layout.lines).intersection(range(area.min_row + 1, area.max_row + 1)):
                _put(sheet.cell(line, area.min_col), sheet.cell(area.min_row, area.min_col).value)


def _put(cell: Any, value: Any) -> None:
    cell.value = None if value == "" else value
    if isinstance(cell.value, str):
        # The library takes text that starts with = for a formula.
        cell.data_type = "s"
