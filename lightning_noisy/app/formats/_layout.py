"""Finding the header and the data among the rows of a text file or a sheet, between titles, remarks and totals."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from lightning_noisy._spelling import name_key, tidy
from lightning_noisy.app.formats._cells import LABEL_NAMES, PATH_NAMES, TEXT_NAMES, count_words, looks_like_picture
from lightning_noisy.app.formats._numbers import is_missing, is_number
from lightning_noisy.app.formats._table import Layout, Table, listed
from lightning_noisy.audit import ORIGINAL

#: A row's last line in the file, and its cells.
Row = tuple[int, list[str]]

_USUAL_NAMES = {*LABEL_NAMES, *TEXT_NAMES, *PATH_NAMES, "id", "split"}
_TOP = 30
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


class _Column:
    """A column's type, inferred from rows below any titles and header."""

    def __init__(self, cells: list[str]) -> None:
        self.counts = Counter(cells)
        some = [cell for cell in cells[:40] if not is_missing(cell)]
        self.numbers = 2 * sum(map(is_number, some)) > len(some)
        self.pictures = 2 * sum(map(looks_like_picture, some)) > len(some)
        self.repeats = 0 < 2 * len(self.counts) <= len(cells) + 1

    def vote(self, cell: str) -> int:
        """1 if the cell looks like this column's heading, and -1 if like one of its values."""
        if not cell or (self.numbers and is_missing(cell)):
            return 0
        if self.numbers or self.pictures:
            return -1 if is_number(cell) or looks_like_picture(cell) else 1
        if cell in self.counts or count_words(cell) >= 5:
            return -1
        return int(self.repeats)


def _find_header(rows: Sequence[Row], asked: Collection[str]) -> tuple[list[str], int]:
    """The header, which is empty if there is none, and the position of the first row of data.

    Args:
        rows: The rows that are not blank.
        asked: Names that the header is expected to have.
    """
    top = [cells for _, cells in rows[:_TOP]]
    body = [cells for _, cells in rows[min(_TOP, (len(rows) + 1) // 2) :][:400]]
    columns = [
        _Column([cells[i] for cells in body if i < len(cells) and cells[i] and cells not in top[:1]])
        for i in range(min(max(map(len, top)), 2000))
    ]
    votes = [[column.vote(cell) for column, cell in zip(columns, cells, strict=False)] for cells in top]
    after_gap = [i > 0 and rows[i][0] > rows[i - 1][0] + 1 + "".join(top[i]).count("\n") for i in range(len(top))]
    single_column = max(_filled(cells) for cells in top + body) == 1
    expected = {name_key(name) for name in asked} | {"label", "labels", name_key(ORIGINAL)}

    def known_names(i: int) -> int:
        known = expected | _USUAL_NAMES if sum(votes[i]) >= 0 else expected
        return sum(
            name_key(cell) in known and not any(cells[j : j + 1] == [cell] and cells != top[i] for cells in body)
            for j, cell in enumerate(top[i])
        )

    candidates: list[int] = []
    data_seen = 0
    for i, cells in enumerate(top):
        if _filled(cells) > 1 or single_column:
            numbered = i == 0 and len(cells) > 2 and cells == [str(j) for j in range(len(cells))]
            unclear = not candidates and not single_column and not any(votes[i]) and not any(map(is_number, cells))
            # A preamble such as "Rows,30" can look like data, but a blank line follows it.
            may_begin = not data_seen or (after_gap[i] and data_seen < 10)
            if (known_names(i) and data_seen < 10) or (may_begin and (sum(votes[i]) > 0 or numbered or unclear)):
                candidates.append(i)
            elif sum(votes[i]) < 0:
                data_seen += 1
    if not candidates:
        is_title = [_filled(cells) == 1 and (len(cells) == 1 or sum(votes[i]) >= 0) for i, cells in enumerate(top)]
        return [], 0 if single_column or all(is_title) else is_title.index(False)
    best = max(candidates, key=lambda i: (known_names(i), _filled(list(set(top[i]))), after_gap[i], -i))
    below = votes[best + 1] if best + 1 < len(top) else []
    units = -1 not in below and any(vote > 0 and column.numbers for vote, column in zip(below, columns, strict=False))
    dashes = bool(below) and not "".join(top[best + 1]).strip("-–—=: ")
    return top[best], best + 1 + (units or dashes)


def table_of_rows(
    path: Path,
    rows: list[Row],
    asked: Collection[str],
    notes: list[str],
    separator: str = "",
    unterminated: int | None = None,
    typed: Collection[int] = (),
) -> Table:
    """The table among the rows of a text or, with no ``separator``, of a sheet.

    ``unterminated`` is the last line if it has no line end, and ``typed`` are the columns of stored numbers.
    """
    unit = "line" if separator else "row"
    if not rows:
        raise ValueError(f"{path} is empty: it has no rows.")
    header, start = _find_header(rows, asked)
    if skipped := [line for line, cells in rows[:start] if cells != header]:
        notes.append(f"Skipped titles or units above the data: {unit} {listed(map(str, skipped))}.")
    header_lines = [line for line, cells in rows if cells == header]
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
    columns: dict[str, list[str]] = {}
    stored: set[str] = set()
    positions: dict[str, int] = {}
    for i in range(width):
        name = tidy(header[i]) if i < len(header) else ""
        values = [cells[i] if i < len(cells) else "" for _, cells in rows]
        if name in columns and values != columns[name]:
            raise ValueError(f"{path} has two columns named {name!r}. Rename one.")
        if name or any(values):
            columns[name := name or f"column{i + 1}"] = values
            positions[name] = i
            if i in typed:
                stored.add(name)
    if not header:
        notes.append("Found no header, so the columns are called column1, column2 and so on.")
    layout = Layout(header_lines, [line for line, _ in rows], positions, width)
    return Table(path, columns, layout.lines, notes, separator or ",", unit, stored, layouts=[layout])


def _without_remarks(rows: list[Row], unterminated: int | None, notes: list[str], unit: str) -> list[Row]:
    """Drop comments, notes between the paths of pictures, and a row of totals."""
    has_pictures = 2 * sum(any(map(looks_like_picture, cells)) for _, cells in rows[:50]) > len(rows[:50])
    wide = any(len(cells) > 1 for _, cells in rows[:50])
    remarks = {
        line
        for line, cells in rows
        if (wide and len(cells) == 1 and cells[0].startswith("#"))
        or (has_pictures and _filled(cells) == 1 and line != unterminated and not any(map(looks_like_picture, cells)))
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
