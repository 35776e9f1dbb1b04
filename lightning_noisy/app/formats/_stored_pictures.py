"""Pictures that a table holds as bytes. Those that are used become files in the cache, named by their content."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from lightning_noisy._files import atomic_path
from lightning_noisy._spelling import name_key
from lightning_noisy.app.formats._cells import StoredPicture, looks_like_picture
from lightning_noisy.app.formats._folders import cache_folder
from lightning_noisy.app.formats._pictures import is_picture
from lightning_noisy.app.formats._table import Table


class PictureColumn:
    """``take`` gives rows of the column, in order, each with its bytes or as ``{"bytes": ..., "path": ...}``."""

    def __init__(self, path: Path, take: Callable[[Sequence[int]], Iterable[tuple[int, Any]]]) -> None:
        self._path = path
        self._take = take
        self._files: dict[int, str] = {}

    def cell(self, name: str, row: int) -> StoredPicture:
        cell = StoredPicture(name)
        cell.files, cell.row = self.files, row
        return cell

    def files(self, rows: Sequence[int]) -> list[str]:
        """A path for each, or nothing for a row that has no picture."""
        folder = cache_folder().absolute() / "pictures"
        for row, value in self._take(sorted(set(rows) - self._files.keys())):
            data, name = bytes_and_path(value)
            self._files[row] = str(self._write(folder, data, row)) if isinstance(data, bytes) else name
        return [self._files[row] for row in rows]

    def _write(self, folder: Path, data: bytes, row: int) -> Path:
        name = hashlib.sha256(data).hexdigest()
        file = folder / name[:2] / name
        if file.is_file() and file.read_bytes() == data:
            return file
        if not is_picture(io.BytesIO(data)):
            raise ValueError(f"{self._path}, row {row}: the picture is damaged or of no known format. Remove the row.")
        try:
            with atomic_path(file) as scratch:
                scratch.write_bytes(data)
        except OSError as error:
            raise ValueError(
                f"The pictures in {self._path} cannot be unpacked into {folder} ({error.strerror}). Make room, or set "
                "LIGHTNING_NOISY_CACHE to another folder."
            ) from None
        return file


def bytes_and_path(value: Any) -> tuple[bytes | None, str]:
    return (value.get("bytes"), value.get("path") or "") if isinstance(value, dict) else (value, "")


def are_pictures(values: Iterable[Any]) -> bool:
    pairs = map(bytes_and_path, values)
    return any(
        is_picture(io.BytesIO(data)) if isinstance(data, bytes) else looks_like_picture(name) for data, name in pairs
    )


def name_pictures(table: Table) -> None:
    """A stored picture's cell is its row's id: that of the table, the name of its file, or its place in its split."""
    for column, cells in table.columns.items():
        if isinstance(cells[0], StoredPicture):
            choices = [*(ids for name, ids in table.columns.items() if name_key(name) in ("id", "imageid")), cells]
            names = next((ids for ids in choices if all(ids) and len(set(ids)) == len(ids)), None)
            if names is None:
                counts = defaultdict[str, Iterator[int]](count)
                names = [f"{split} {next(counts[split])}" for split in table.columns.get("split", ["row"] * len(cells))]
            pairs = zip(cells, names, strict=True)
            table.columns[column] = [
                cell.renamed(name) if isinstance(cell, StoredPicture) else cell for cell, name in pairs
            ]
