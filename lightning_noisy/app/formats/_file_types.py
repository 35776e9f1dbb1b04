"""Telling a table's format by its content, since files are often misnamed."""

import os
import re
import zipfile
from pathlib import Path

from lightning_noisy._spelling import SPLITS
from lightning_noisy.app.formats._cells import looks_like_picture

ARROW, WORKBOOK, TEXT = "arrow", "workbook", "text"
_SHARD = re.compile(r"(part|shard|chunk)[-_]?\d|\d-of-\d")
_RESAVE = "Save it as .xlsx or CSV."
_DOWNLOAD = "Download the file itself, or save the table as .xlsx or CSV."
_REFUSED = {
    rb"\xd0\xcf\x11\xe0": f"an old .xls workbook, or one with a password. {_RESAVE[:-1]}, with no password.",
    rb"ARROW1\0|FEA1\0": "a Feather file. Convert it: pandas.read_feather(path).to_parquet(new_path).",
    rb"\xff{4}": "one Arrow file. If it is part of a saved dataset, give that folder; or save it as Parquet.",
    rb"\x80[\2-\5]": "a pickle, which is not loaded because it can run code. Save the table with to_parquet.",
    rb"version https://git-lfs": "only a pointer to a file in Git LFS. Fetch that with `git lfs pull`.",
    rb"(?i)\s*<(!doctype html|html)\b[^,;\t]*>\s*(\n|<|$)": f"a web page, not a table. {_DOWNLOAD}",
}
_ZIPPED = {"xl/workbook.bin": f"an .xlsb workbook. {_RESAVE}", "content.xml": f"an OpenDocument file. {_RESAVE}"}


def format_of(path: Path) -> str:
    """``ARROW`` for Parquet and for folders of tables, ``WORKBOOK`` or ``TEXT``. Other known formats are refused."""
    if not path.is_file():
        return ARROW if path.is_dir() else TEXT
    with path.open("rb") as file:
        start = file.read(200)
    # A column may be called PAR1, but no control character follows it.
    if re.match(rb"PAR1([\0-\x08\x0e-\x1f]|$)", start) or start in (b"PA", b"PAR"):
        return ARROW
    if start.startswith(b"PK\3\4") or start in (b"PK", b"PK\3"):
        try:
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise ValueError(
                f"{path} is a truncated or damaged workbook or archive. Save it as CSV or .xlsx, or download it again."
            ) from None
        if any(re.fullmatch(r"xl/workbook\d*\.xml", name) for name in names):
            return WORKBOOK
        other = "a zip archive, not a table. Unzip it; or, if it holds NumPy's arrays, end its name with .npz."
        raise ValueError(f"{path} is {next((_ZIPPED[name] for name in names if name in _ZIPPED), other)}")
    for mark, what in _REFUSED.items():
        if re.match(mark, start):
            raise ValueError(f"{path} is {what}")
    return TEXT


def is_saved_dataset(path: Path) -> bool:
    """Whether ``save_to_disk`` of Hugging Face's library wrote this folder."""
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def is_table_folder(path: Path) -> bool:
    """Whether it is a saved dataset, or holds the shards of a table."""
    return path.is_dir() and (is_saved_dataset(path) or bool(shard_files(path)))


def has_suffix(path: Path, *suffixes: str) -> bool:
    """Whether its name ends with one of these, in any case, and gzipped or not."""
    return path.name.lower().removesuffix(".gz").endswith(suffixes)


def is_example(name: str) -> bool:
    """Whether a file of this name is one picture or text."""
    return looks_like_picture(name) or name.lower().endswith(".txt")


def split_of(name: str) -> str:
    """The split that a path names, as ``data/train-00000-of-00002.parquet`` does. Folders come before the file."""
    for part in name.lower().split("/"):
        if "=" not in part and (found := [SPLITS[word] for word in re.split(r"[-._ 0-9]+", part) if word in SPLITS]):
            return found[0]
    return ""


def shard_files(root: Path) -> list[Path]:
    """A folder's Parquet files, or else its JSON Lines that are named as shards.

    It has none if several of its subfolders hold pictures or texts, since those may be classes.
    """
    parquet: list[Path] = []
    lines: list[Path] = []
    with_examples = 0
    for folder, folders, names in os.walk(root):
        if "run.json" in names and folder != str(root):
            folders.clear()
            continue
        # Spark keeps its own files under names that start with an underscore.
        folders[:] = [name for name in folders if name[0] not in "._"]
        names = [name for name in names if name[0] not in "._"]
        with_examples += folder != str(root) and any(map(is_example, names))
        if with_examples > 1:
            return []
        parquet += [Path(folder, name) for name in names if name.lower().endswith((".parquet", ".parq", ".pq"))]
        lines += [Path(folder, name) for name in names if name.lower().endswith((".jsonl", ".jsonl.gz", ".ndjson"))]
    # Files with other names may each be an annotator's.
    named = [file.relative_to(root).as_posix() for file in lines]
    has_examples = with_examples or any(map(is_example, os.listdir(root)))
    if not parquet and (has_examples or not any(split_of(name) or _SHARD.search(name) for name in named)):
        return []
    # part-2 comes before part-10.
    return sorted(parquet or lines, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(12), file.as_posix()))


def check_readable(path: Path) -> None:
    """Refuse a missing or empty file."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if path.is_file() and path.stat().st_size == 0:
        raise ValueError(f"{path} is empty (0 bytes). Save or download it again.")
