"""Finding the row and the class that a line of corrections names, after a spreadsheet may have changed its cells."""

import math
import re
from collections.abc import Sequence
from functools import cached_property

from lightning_noisy._spelling import class_key, tidy
from lightning_noisy.app.datasets._source import Source

OTHER_DATA = "These corrections belong to other data, or rows have been added, removed or sorted since the report."
_BY_ID = "If only rows have moved, empty the cells of the column index: each decision then finds its row by its id."


class RowFinder:
    """``limited`` says that the source is only part of its file, so that a line may be about a row beyond it."""

    def __init__(self, source: Source, limited: bool) -> None:
        self._source = source
        self._limited = limited
        self._rows = {index: row for row, index in enumerate(source.index.tolist())}

    def id_of(self, row: int) -> str:
        return self._source.ids[row] if self._source.ids else self._source.content_id(row)

    def find(self, index: str, name: str, given: str, label: str, where: str) -> int | None:
        """The training row with this index, or else this id. ``None`` if it may lie beyond the limit."""
        if name and not index:
            found = self._rows_by_id.get(_id_key(name)) or self._rows_by_id.get(_refiled(name, given, label), [])
            if len(found) > 1 or not (found or self._limited):
                raise ValueError(f"{where}: {len(found)} training rows have the id {name!r}. Remove this line.")
            return found[0] if found else None
        position = _position(index, where)
        id_is_position = not self._source.ids and class_key(name).isdecimal()
        advice = OTHER_DATA if id_is_position or not name else f"{OTHER_DATA} {_BY_ID}"
        if (row := self._rows.get(position)) is None:
            if not self._limited:
                raise ValueError(f"{where}: the data has no training row {position}. {advice}")
        elif name and not _same(name, in_data := str(position) if id_is_position else self.id_of(row)):
            raise ValueError(f"{where}: row {position} is {in_data!r} in the data, not {name!r}. {advice}")
        return row

    @cached_property
    def _rows_by_id(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row in range(len(self._rows)):
            rows.setdefault(_id_key(self.id_of(row)), []).append(row)
        return rows


def find_class(names: Sequence[str], cell: str) -> int | None:
    """The number of the class that the cell names, exactly or else as the only near match."""
    exact = [number for number, name in enumerate(names) if name == cell]
    found = exact[-1:] or [number for number, name in enumerate(names) if _same(cell, name)]
    return found[0] if len(found) == 1 else None


def _id_key(name: str) -> str:
    return class_key(tidy(name).removeprefix("'").replace("\\", "/"))


def _refiled(name: str, given: str, label: str) -> str:
    """The key of the id of a picture that has been moved into the folder of its corrected class."""
    *folders, file = name.replace("\\", "/").split("/")
    return _id_key("/".join([*(label if _id_key(folder) == _id_key(given) else folder for folder in folders), file]))


def _position(cell: str, where: str) -> int:
    key = class_key(cell)
    if re.fullmatch(r"\d{1,3}([,. ]\d{3})+|\d{1,18}", key):
        return int(re.sub(r"\D", "", key))
    raise ValueError(f"{where}: the index is {cell!r}, not a row's number. Leave that column as the report wrote it.")


def _same(saved: str, original: str) -> bool:
    """Spreadsheets drop apostrophes and leading zeros, change the decimal mark, and round long numbers."""
    if _id_key(saved) == _id_key(original):
        return True
    saved, original = (tidy(text).removeprefix("'") for text in (saved, original))
    try:
        a, b = (float(text.replace(",", ".")) for text in (saved, original))
    except ValueError:
        return False
    return math.isfinite(a) and math.isclose(a, b, rel_tol=5e-3 if "e+" in saved.lower() else 1e-14)
