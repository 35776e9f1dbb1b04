"""Writing a copy of a user's table, with a revision, in the format that it came in."""

import gzip
import json
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._files import atomic_path, escape_formula, write_csv, write_text
from lightning_noisy.app.formats._decode import decode, read_text
from lightning_noisy.app.formats._file_types import ARROW, WORKBOOK, format_of
from lightning_noisy.app.formats._json import spans
from lightning_noisy.app.formats._revision import Columns, Revision
from lightning_noisy.app.formats._rewrite_text import as_lines, revised_delimited, revised_json
from lightning_noisy.app.formats._table import Table

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson")


def rewrite_table(table: Table, stem: Path, revision: Revision, encoding: str | None, frame: Any = None) -> Path:
    """Copy the file, the folder or the ``frame`` that ``table`` was read from. Returns ``stem`` with a suffix."""
    path = table.path
    if frame is not None or format_of(path) == ARROW:
        from lightning_noisy.app.formats._arrow import json_shards
        from lightning_noisy.app.formats._rewrite_arrow import rewrite_arrow, rewrite_frame

        if frame is None and (splits := json_shards(path, [])):
            texts = (as_lines(path, read_text(path / name, encoding)[0], (), split) for name, split in splits.items())
            return _write(stem, ".jsonl", revised_json("".join(texts), revision), "utf-8")
        with atomic_path(out := stem.with_suffix(".parquet")) as scratch:
            rewrite_arrow(path, scratch, revision) if frame is None else rewrite_frame(frame, scratch, revision)
        return out
    if format_of(path) == WORKBOOK:
        from lightning_noisy.app.formats._rewrite_workbook import rewrite_workbook

        with atomic_path(out := stem.with_suffix(".xlsx")) as scratch:
            rewrite_workbook(path, scratch, table.layouts, revision)
        return out
    text, codec, _ = decode(path, encoding)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if table.layouts:
        text = revised_delimited(text, table.separator, table.layouts[0], revision)
        suffix = suffix if suffix in _TEXT_SUFFIXES else ".csv"
    else:
        text = text.strip("` \r\n").partition("\n")[2] if text.lstrip().startswith("```") else text
        if sum(1 for _ in spans(text)) != len(table.lines):
            text, suffix = as_lines(path, text, revision.columns), ".jsonl"
        text, suffix = revised_json(text, revision), suffix if suffix in _TEXT_SUFFIXES else ".jsonl"
    return _write(stem, suffix + ".gz" * path.name.lower().endswith(".gz"), text, codec)


def rewrite_npz(path: Path, stem: Path, revision: Revision) -> Path:
    """The other arrays are copied as they are stored."""
    (label,) = revision.columns
    with np.load(path) as archive:
        old = archive[label]
    flat = old[:, 0] if old.shape[1:] == (1,) else old
    values = flat.tolist()
    edits = revision.edits(label, values)
    blank = {"U": "", "S": b"", "f": np.nan}.get(old.dtype.kind, NO_LABEL)
    for row, value in edits.items():
        values[row] = np.full(flat.shape[1:], blank).tolist() if value is None else value
    dtype = np.promote_types(old.dtype, np.int8) if None in edits.values() and blank == NO_LABEL else old.dtype
    arrays = {label: np.array(values, dtype.kind if dtype.kind in "US" else dtype).reshape(old.shape)}
    arrays |= dict.fromkeys(revision.copies, old) | {name: np.array(text) for name, text in revision.added.items()}
    out = stem.with_suffix(".npz")
    with atomic_path(out) as scratch, zipfile.ZipFile(path) as source, zipfile.ZipFile(scratch, "w") as copy:
        members = {member.filename.removesuffix(".npy"): member for member in source.infolist()}
        for name in dict.fromkeys([*members, *arrays]):
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.compress_type = members.get(name, members[label]).compress_type
            with copy.open(entry, "w", force_zip64=True) as file:
                if name in arrays:
                    np.lib.format.write_array(file, arrays[name], allow_pickle=False)
                else:
                    with source.open(members[name]) as stored:
                        shutil.copyfileobj(stored, file)
    return out


def write_listing(columns: Columns, stem: Path, revision: Revision) -> Path:
    """A new table of these cells: CSV, or JSON Lines if a spreadsheet would run one of them as a formula."""
    edits, added = revision.of(columns)
    edited = {name: [new.get(row, cell) or "" for row, cell in enumerate(columns[name])] for name, new in edits.items()}
    columns = columns | edited | added
    if all(escape_formula(cell) == cell for name, cells in columns.items() for cell in (name, *cells)):
        write_csv(out := stem.with_suffix(".csv"), [columns])
        return out
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    write_text(out := stem.with_suffix(".jsonl"), "".join(json.dumps(row) + "\n" for row in rows))
    return out


def _write(stem: Path, suffix: str, text: str, codec: str) -> Path:
    content = text.encode(codec, "backslashreplace")
    with atomic_path(out := stem.with_name(stem.name + suffix)) as scratch:
        scratch.write_bytes(gzip.compress(content, 6, mtime=0) if suffix.endswith(".gz") else content)
    return out
