"""Finding the files that a table's cells name."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from lightning_noisy.data._cells import looks_like_picture, sample


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Locator:
    """Finds a file despite backslashes, a missing extension, another letter case, or another machine's folders.

    Args:
        folder: What paths are relative to. If they are not found there, its subfolders are tried.
        cells: Some paths of the column. One way of resolving them is chosen for all, so that a missing picture is
            never replaced by another file of the same name.
    """

    def __init__(self, folder: Path, cells: Sequence[str]) -> None:
        self._listings: dict[Path, dict[str, str | None]] = {}
        some = sample(cells, 20)
        self._bases, self._kept = [folder], 0
        self.share_found = self._share(some)
        if self.share_found > 0.5:
            return
        inside = [folder / name for name in sorted(set(filter(None, self._listing(folder).values())))[:200]]
        inside = [path for path in inside if path.is_dir()]
        depth = max((len(_parts(cell)) for cell in some), default=0)
        best = (self.share_found, self._bases, 0)
        for bases, kept in [(inside, 0), *(([folder], kept) for kept in range(min(depth, 8) - 1, 0, -1))]:
            self._bases, self._kept = bases, kept
            if (share := self._share(some)) > max(best[0], 0.5):
                best = (share, bases, kept)
        self.share_found, self._bases, self._kept = best

    def __call__(self, cell: str) -> Path:
        """The file, or where it was expected."""
        if found := self._find(cell):
            return found
        base = self._bases[0] if len(self._bases) == 1 else self._bases[0].parent
        return base / cell.replace("\\", "/")

    def _share(self, cells: Sequence[str]) -> float:
        found = filter(None, map(self._find, cells))
        return sum(looks_like_picture(path.name) or not path.suffix for path in found) / max(len(cells), 1)

    def _find(self, cell: str) -> Path | None:
        if not cell or len(cell) > 1000:
            return None
        bases = self._bases
        if len(bases) > 1:
            first = _key("".join(_parts(cell)[:1]))
            bases = [base for base in bases if first in self._listing(base)]
        found = {path for base in bases if (path := self._under(base, cell))}
        return found.pop() if len(found) == 1 else None

    def _under(self, base: Path, cell: str) -> Path | None:
        if not self._kept and os.path.isfile(base / cell):
            return base / cell
        path = Path("/") if cell.startswith(("/", "\\")) and not self._kept else base
        for part in _parts(cell)[-self._kept :]:
            if not (name := part if os.path.exists(path / part) else self._listing(path).get(_key(part))):
                return None
            path /= name
        return path if os.path.isfile(path) else None

    def _listing(self, folder: Path) -> dict[str, str | None]:
        """File names by normalised name, with and without extension; ``None`` where several match."""
        if folder not in self._listings:
            self._listings[folder] = listing = {}
            try:
                names = os.listdir(folder)
            except OSError:
                names = []
            for name in names:
                for key in {_key(name), _key(name.rpartition(".")[0] if looks_like_picture(name) else name)}:
                    listing[key] = None if key in listing else name
        return self._listings[folder]


def _parts(cell: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", cell) if part]
