"""Writing files so that an interruption never leaves half of one, and telling a damaged one."""

import csv
import os
import stat
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` once the block has succeeded."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        os.replace(scratch, target)
    except OSError as error:
        # A failed write names no file, or the scratch file, which the user never asked for.
        if error.errno and error.filename in (None, str(scratch)):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        with suppress(OSError):
            scratch.unlink()


def clear_scratch(folder: Path, pattern: str) -> None:
    """Remove what a killed process had begun to write for the files that match ``pattern``."""
    for scratch in folder.glob(f".{pattern}.{'[0-9a-f]' * 8}.tmp"):
        scratch.unlink(missing_ok=True)


def check_archive(path: str | os.PathLike[str]) -> None:
    """Raise ``BadZipFile`` if a member of a zip archive fails its checksum. Any other file passes.

    ``torch.save`` writes such an archive, and ``torch.load`` does not test it.
    """
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # torch does not read a member that has the attribute of a folder, and leaves its tensor unfilled.
            if member.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY and not member.is_dir():
                raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
        # After torch.serialization.set_crc32_options(False), every checksum is 0.
        if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_csv(path: str | os.PathLike[str], chunks: Iterable[Mapping[str, Iterable[Any]]], **formats: str) -> None:
    """Write a table atomically, from chunks of named columns. ``formats`` has a format string for some columns."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        for number, chunk in enumerate(chunks):
            if number == 0:
                writer.writerow(chunk)
            cells = (map(formats[name].format if name in formats else escape_formula, chunk[name]) for name in chunk)
            writer.writerows(zip(*cells, strict=True))


def escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    is_number = cell[0] in "+-" and cell[1:].replace(".", "", 1).isdecimal()
    return cell if is_number else f"'{cell}"
