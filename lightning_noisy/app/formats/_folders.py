"""Folders: the files below one, class folders as a table, and the cache."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lightning_noisy._spelling import SPLITS
from lightning_noisy.app.formats._cells import looks_like_picture
from lightning_noisy.app.formats._decode import read_text
from lightning_noisy.app.formats._file_types import split_of
from lightning_noisy.app.formats._pictures import is_picture
from lightning_noisy.app.formats._table import Table, listed

_UNLABELLED = {"unlabeled", "unlabelled", "unsup"}
_SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")


@dataclass
class _TextFiles(Table):
    """A file is read only when its cell is asked for."""

    encoding: str | None = None

    def cells(self, column: str, rows: Iterable[int]) -> list[str]:
        if column != "text":
            return super().cells(column, rows)
        decoded = {file: read_text(self.path / file, self.encoding) for file in super().cells(column, rows)}
        if guessed := {file: found[0] for file, (_, found) in decoded.items() if found}:
            self.notes.append(f"{listed(guessed, 3)}: {next(iter(guessed.values()))}")
        return [text for text, _ in decoded.values()]


def list_folder(root: Path, encoding: str | None) -> Table:
    """The columns path, label and split, and text if the files are ``.txt``. A file in no class folder has no label."""
    files = files_under(root)
    pictures = [
        file for file in files if looks_like_picture(file) or (not Path(file).suffix and is_picture(root / file))
    ]
    texts = [file for file in files if file.lower().endswith(".txt")]
    chosen = max(pictures, texts, key=len)
    if not chosen:
        raise ValueError(f"{root} holds no pictures and no .txt files.{tables_in(root)}")
    has_text = chosen is texts
    tops = {file.split("/")[0].lower() for file in chosen if "/" in file}
    # A folder called "train" may be a class among vehicles, unless it is alone or beside another split.
    has_splits = bool(tops & {"train", "training"}) and (len(tops - _UNLABELLED) == 1 or len(tops & SPLITS.keys()) > 1)
    splits = {top: top for top in tops if top in SPLITS}
    # So are seg_train and seg_test, unless they hold examples themselves beside other classes.
    named = {top: split for top in tops if (split := split_of(top))}
    flat = {file.split("/")[0].lower() for file in chosen if file.count("/") == 1}
    if "train" in named.values() and len(set(named.values())) == len(named) > 1 and not has_splits:
        has_splits, splits = named.keys() == tops or not flat & named.keys(), named
    if has_splits:
        chosen = [file for file in chosen if file.split("/")[0].lower() in splits]
    columns: dict[str, list[str]] = {"path": chosen, "label": [], "split": []}
    for file in chosen:
        folders = file.split("/")[:-1]
        columns["split"].append(_split_name(folders.pop(0), splits) if has_splits else "train")
        columns["label"].append(folders[0].strip() if folders else "")
    skipped = sorted(set(files) - set(chosen))
    notes = [f"Skipped {len(skipped):,} other files: {listed(skipped, 3)}."] * bool(skipped)
    if not has_splits and tops & {"train", "training"} and all(file.count("/") > 1 for file in chosen):
        notes.append(f"Took {listed(sorted(tops), 5)} for classes. If they are splits, name them train, val and test.")
    lines = list(range(1, len(chosen) + 1))
    if has_text:
        return _TextFiles(root, columns | {"text": chosen}, lines, notes, encoding=encoding)
    return Table(root, columns, lines, notes)


def _split_name(folder: str, splits: dict[str, str]) -> str:
    return folder if folder.lower() in SPLITS else splits[folder.lower()]


def cache_folder() -> Path:
    """Where encoded features and unpacked pictures are kept between runs."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lightning_noisy"
    return Path(os.environ.get("LIGHTNING_NOISY_CACHE") or home).expanduser()


def tables_in(root: Path) -> str:
    """A hint for a folder whose labels seem to be in a table."""
    tables = sorted(path for path in root.iterdir() if path.name.lower().endswith((".csv", ".tsv", ".gz", ".npz")))
    return f" If the labels are in {tables[0]}, give that file." if tables else ""


def files_under(root: Path) -> list[str]:
    """The paths from ``root`` of all the files below it, in order, without hidden ones and those of runs."""
    files: list[str] = []
    visited: set[str] = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        # Links may form a loop, and a run's own folder may lie among the classes.
        if (real := os.path.realpath(folder)) in visited or (visited and "run.json" in names):
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _SYSTEM_FILES)
        inside = Path(folder).relative_to(root)
        files += [(inside / name).as_posix() for name in sorted(names) if name[0] != "." and name not in _SYSTEM_FILES]
    return files
