"""Finding the row that a line of corrections names."""

from collections.abc import Callable, Sequence
from functools import cached_property

from lightning_noisy.app.datasets._saved_names import SavedNames, numbers_in
from lightning_noisy.app.datasets._sentence_names import hash_in, hash_of
from lightning_noisy.app.datasets._source import SENTENCES, Source

OTHER_DATA = "These corrections belong to other data, or rows have been added, removed or sorted since the report."
AGAIN = "Download the file again from the report, which remembers the decisions, and use it as it is"
_BY_ID = "If only rows have moved, empty the cells of the column index: each decision then finds its row by its id."
_BY_INDEX = "If a spreadsheet has changed the ids, and the rows have not moved, empty the cells of the column id."


class RowFinder:
    """For the lines of one file.

    Args:
        source: Its training rows are searched.
        limited: Whether it is only part of its file, so that a line may be about a row beyond it.
        cells: The file's column of ids.
    """

    def __init__(self, source: Source, limited: bool, cells: Sequence[str]) -> None:
        self._source = source
        self._limited = limited
        self._cells = cells
        self._rows = {index: row for row, index in enumerate(source.index.tolist())}

    def find(self, index: str, name: str, given: str, label: str, where: str) -> int | None:
        """The training row with this index, or else this id. ``None`` if it may lie beyond the limit."""
        id_is_position = not self._source.ids and _whole_number(name) is not None
        if name and not index and not id_is_position:
            return self._find_by_id(name, given, label, where)
        if (position := _whole_number(index or name)) is None:
            raise ValueError(f"{where}: the index is {index!r}, not a row's number. {AGAIN}.")
        advice = OTHER_DATA if id_is_position or not name else f"{OTHER_DATA} {_BY_ID}"
        if (row := self._rows.get(position)) is None:
            if not self._limited:
                raise ValueError(f"{where}: the data has no training row {position}. {advice}")
        elif name and not self._has_hash(row, name):
            in_data = str(position) if id_is_position else id_of(self._source, row)
            if not SavedNames([in_data]).find(name):
                raise ValueError(
                    f"{where}: row {position} is {in_data!r} in the data, not {name!r}. {advice} {_BY_INDEX}"
                )
        return row

    def _find_by_id(self, name: str, given: str, label: str, where: str) -> int | None:
        found = self._ids.find(name) or self._ids.find(_refiled(name, given, label))
        if not found and self._source.kind == SENTENCES and (key := hash_in(name)):
            found = self._hashes.find(key)
        if len(found) > 1 or not (found or self._limited):
            raise ValueError(
                f"{where}: {len(found) or 'no'} training rows have the id {name!r}, or one that a spreadsheet saves "
                "so. Write the id as the data has it, after an apostrophe; or write the row's number, from 0, as its "
                "index; or remove this line."
            )
        return found[0] if found else None

    def _has_hash(self, row: int, name: str) -> bool:
        """A sentence stays the same if its file is renamed, or lines are added above it."""
        return self._source.kind == SENTENCES and hash_in(name) == hash_of(self._source.train.inputs[row])

    def _names(self, name: Callable[[int], str]) -> SavedNames:
        return SavedNames(list(map(name, range(len(self._rows)))), self._cells)

    @cached_property
    def _ids(self) -> SavedNames:
        return self._names(lambda row: id_of(self._source, row))

    @cached_property
    def _hashes(self) -> SavedNames:
        return self._names(lambda row: hash_of(self._source.train.inputs[row]))


def id_of(source: Source, row: int) -> str:
    return source.ids[row] if source.ids else source.content_id(row)


def _refiled(name: str, given: str, label: str) -> str:
    """The id of a picture that has been moved into the folder of its corrected class."""
    *folders, file = name.replace("\\", "/").split("/")
    return "/".join([*(label if SavedNames([folder]).find(given) else folder for folder in folders), file])


def _whole_number(cell: str) -> int | None:
    return next((int(value) for value in numbers_in(cell.lower()) if value >= 0 and value == int(value)), None)
