"""Finding the files that a table's cells name."""

import os
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from lightning_noisy.app.formats import looks_like_picture, sample

_ADDRESS = re.compile(r"[a-z][a-z0-9-]+://[^/]*/([^?#]*)", re.IGNORECASE)
# Label Studio serves files from these, and puts eight hexadecimal digits before the name of an upload.
_LOCAL_FILE = re.compile(r"/data/local-files/?\?d=(.*)")
_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?([0-9a-f]{8}-([^/]+))$")
_UPLOAD_DEPTH = 3


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Locator:
    """Finds a file despite backslashes, a missing extension, another letter case, or another machine's folders.

    A URL is looked for by its path, and is never downloaded. An upload to Label Studio is matched to its original.

    Args:
        folder: What paths are relative to. If they are not found there, its subfolders are tried.
        cells: Some paths of the column. One way of resolving them is chosen for all, so that a missing picture is
            never replaced by another file of the same name.
    """

    def __init__(self, folder: Path, cells: Sequence[str]) -> None:
        self._listings: dict[Path, dict[str, str | None]] = {}
        self._folder = folder
        self._owners: dict[Path, str] = {}
        some = sample(cells, 20)
        # Paths are looked for under each of the bases, by so many of their last parts, or by all if that is 0.
        self._bases = [folder]
        self._kept = 0
        self.share_found = self._share(some)
        if self.share_found > 0.5:
            return
        inside = [folder / name for name in sorted(set(filter(None, self._listing(folder).values())))[:200]]
        inside = [path for path in inside if path.is_dir()]
        depth = max((len(_parts(_plain(cell))) for cell in some), default=0)
        best = (self.share_found, self._bases, 0)
        for bases, kept in [(inside, 0), *(([folder], kept) for kept in range(min(depth, 8) - 1, 0, -1))]:
            self._bases, self._kept = bases, kept
            if (share := self._share(some)) > max(best[0], 0.5):
                best = (share, bases, kept)
        self.share_found, self._bases, self._kept = best

    def __call__(self, cell: str) -> Path:
        """The file, or where it was expected."""
        if found := self._find(cell):
            first = self._owners.setdefault(found, cell) if self._kept or _UPLOAD.search(cell) else cell
            if first != cell and _parts(_key(_plain(first))) != _parts(_key(_plain(cell))):
                raise ValueError(
                    f"{first} and {cell} would both be {found}, and may be different pictures. Give --image-folder a "
                    "folder that has each under its own name, such as Label Studio's media/upload, or remove one."
                )
            return found
        if (upload := _UPLOAD.search(_plain(cell))) and len(alike := self._uploads.get(_upload_key(upload[2]), [])) > 1:
            raise ValueError(
                f"{cell} could be {alike[0]} or {alike[1]}. Give --image-folder a folder that has only one of them, "
                "or Label Studio's media/upload."
            )
        base = self._bases[0] if len(self._bases) == 1 else self._bases[0].parent
        return base / (upload[2] if upload else _plain(cell).replace("\\", "/"))

    def _share(self, cells: Sequence[str]) -> float:
        found = filter(None, map(self._find, cells))
        return sum(looks_like_picture(path.name) or not path.suffix for path in found) / max(len(cells), 1)

    def _find(self, cell: str) -> Path | None:
        if not cell or len(cell) > 1000:
            return None
        bases = self._bases
        cell = _plain(cell)
        if (upload := _UPLOAD.search(cell)) and not os.path.isfile(self._folder / cell):
            stored, original = (self._uploads.get(_upload_key(name), []) for name in upload.groups())
            return stored[0] if stored else original[0] if len(original) == 1 else None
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
            name = part if os.path.exists(path / part) else self._listing(path).get(_key(part))
            if not (name := name or self._listing(path).get(_key(unquote(part)))):
                return None
            path /= name
        return path if os.path.isfile(path) else None

    @cached_property
    def _uploads(self) -> dict[str, list[Path]]:
        """The pictures in and below the folder, by the names that they would get as uploads."""
        found: dict[str, list[Path]] = {}
        for folder, folders, names in os.walk(self._folder):
            is_deep = len(Path(folder).relative_to(self._folder).parts) >= _UPLOAD_DEPTH
            folders[:] = [] if is_deep else sorted(name for name in folders if name[0] != ".")
            for name in filter(looks_like_picture, sorted(names)):
                found.setdefault(_upload_key(name), []).append(Path(folder, name))
        return found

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


def _plain(cell: str) -> str:
    match = _LOCAL_FILE.search(cell) or _ADDRESS.match(cell) if ":/" in cell or "?" in cell else None
    if match is None:
        return unquote(cell) if _UPLOAD.search(cell) else cell
    return "/" * cell.startswith("file:") + unquote(match[1])


def _upload_key(name: str) -> str:
    """An upload's name has underscores for spaces, and no other punctuation than these, dots and hyphens."""
    return re.sub(r"[^\w.-]+", "", _key(name).replace(" ", "_"))


def _parts(cell: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", cell) if part]
