"""The cleaned dataset of a run: the user's rows, with the cleaned label, the original, and why it changed."""

import os
import zipfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import place_finder
from lightning_noisy.app.columns import MAJORITY, Locator
from lightning_noisy.app.datasets import DEMOS, ROWS, Source, as_list
from lightning_noisy.app.formats import (
    NotRewritable,
    Revision,
    is_frame,
    read_table,
    rewrite_npz,
    rewrite_table,
    table_of_frame,
    write_listing,
)
from lightning_noisy.app.run._folder import RunFolder
from lightning_noisy.app.run._settings import Settings, is_file_or_folder
from lightning_noisy.audit import Changes, changes_of, of_tag, record_names, relabelled

_STEM = "cleaned"


def with_pictures_of_run(settings: Settings) -> Settings:
    """A cleaned table's paths are as the user wrote them, so they are relative to where its source's were."""
    if settings.image_folder or not is_file_or_folder(settings.data):
        return settings
    path = Path(settings.data).expanduser()
    try:
        recorded = RunFolder(path.parent).recorded if _STEM in path.name else {}
    except ValueError:
        return settings
    folder = recorded.get("image_folder")
    is_cleaned = path.name.partition(".")[0] == recorded.get(_STEM)
    return replace(settings, image_folder=folder) if is_cleaned and folder and os.path.isdir(folder) else settings


class CleanedDataset:
    """It is planned before training, and written after it.

    Attributes:
        record: For ``run.json``: the file's name without its suffix, and the folder of its pictures.
    """

    def __init__(self, settings: Settings, source: Source, folder: RunFolder) -> None:
        self._settings, self._source = settings, source
        self._path = Path(settings.data).expanduser() if is_file_or_folder(settings.data) else None
        self._stamp = self._path and _stamp(self._path)
        self._stem = folder.path / self._free_stem(folder)
        self.record: dict[str, Any] = {_STEM: self._stem.name}
        if source.origin and source.origin.pictures:
            self.record["image_folder"] = str(source.origin.picture_folder.absolute())

    @staticmethod
    def is_possible(settings: Settings, source: Source) -> bool:
        """Not for a demo, and not for labels per word or pixel."""
        return source.kind == ROWS and (is_frame(settings.data) or settings.data not in DEMOS)

    def write(self, audit: Any) -> str:
        """Returns what the summary says of it."""
        if self._path and self._stamp != _stamp(self._path):
            return f"not written, since {self._path} changed during the run"
        changes = self._changes(audit)
        out = self._write(changes)
        counts = Counter(changes.reasons.values())
        changed = ", ".join(f"{number:,} {reason}" for reason, number in counts.most_common())
        advice = f"; {left:,} disputed ones await a spot check" if (left := changes.left_alone(audit)) else ""
        return f"{out} (labels changed: {changed or 'none'}{advice})"

    def _changes(self, audit: Any) -> Changes:
        source, review = self._source, self._source.review
        changes = changes_of(audit)
        if review is not None:
            checked = review.corrected | (review.truth != NO_LABEL)
            changes = changes._replace(given=review.given.long().where(checked, changes.given))
            changes = changes.settled(checked, review.truth.long())
        if self._settings.positive and source.class_names[0].startswith("not "):
            # The other rows have no one label, and an empty cell counts as one of them.
            given, cleaned = (labels.masked_fill(labels == 0, NO_LABEL) for labels in changes[:2])
            changes = Changes(given, cleaned, changes.reasons)
        return changes

    def _write(self, changes: Changes) -> Path:
        settings, origin = self._settings, self._source.origin
        if origin is None:
            assert self._path is not None
            with zipfile.ZipFile(self._path) as archive:
                taken = [name.removesuffix(".npy") for name in archive.namelist()]
            return rewrite_npz(self._path, self._stem, self._revision(changes, [settings.label or "y_train"], taken))
        table, columns = origin.table, [] if origin.label == MAJORITY else [origin.label]
        if origin.stored_in is not None:
            frame = None if self._path else settings.data
            try:
                revision = self._revision(changes, origin.stored_in, origin.names)
                return rewrite_table(table, self._stem, revision, settings.encoding, frame)
            except NotRewritable:
                columns = origin.stored_in
                table = read_table(self._path, columns, settings.encoding) if self._path else table_of_frame(frame)
        rows = range(len(table.lines))
        listed = {name: table.columns[name] for name in table.columns if name != MAJORITY}
        for name in {"text", origin.pictures} & listed.keys():
            listed[name] = table.cells(name, rows)
        if (name := origin.pictures) in listed:
            locate = Locator(origin.picture_folder, listed[name])
            listed[name] = [cell and str(locate(cell).absolute()) for cell in listed[name]]
        return write_listing(listed, self._stem, self._revision(changes, columns, list(listed)))

    def _revision(self, changes: Changes, columns: list[str], taken: list[str]) -> Revision:
        """``columns`` hold the labels: one, one for each class, or none beside a crowd's answers."""
        source, origin = self._source, self._source.origin
        rows, names = source.index.tolist(), source.class_names
        find = place_finder(names)

        def edits(column: str, cells: list[Any]) -> Mapping[int, Any]:
            if len(columns) == 1 or not source.multi_label:
                return relabelled(cells, rows, changes, names, origin.separator if origin else None)
            tag = find(column)
            return {} if tag is None else relabelled(cells, rows, of_tag(changes, tag), "01")

        original, reason = record_names(taken)
        reasons = [""] * (len(origin.table.lines) if origin else self._npz_rows(columns[0]))
        for row, why in changes.reasons.items():
            reasons[rows[row]] = why
        if len(columns) == 1:
            return Revision(columns, edits, {original: columns[0]}, {reason: reasons})
        assert origin is not None
        given = [
            cell if (number := find(cell)) is None else names[number] for cell in origin.table.columns[origin.label]
        ]
        added = {original: given, reason: reasons}
        if not columns:
            cleaned = list(given)
            for place, before, after in zip(rows, changes.given.tolist(), changes.cleaned.tolist(), strict=True):
                given[place], cleaned[place] = (names[number] if number >= 0 else "" for number in (before, after))
            has_label = "label" in map(str.casefold, taken)
            added = {original.replace("original", "consensus") if has_label else "label": cleaned} | added
        return Revision(columns, edits, {}, added)

    def _npz_rows(self, label: str) -> int:
        assert self._path is not None
        with np.load(self._path) as archive:
            return len(archive[label])

    def _free_stem(self, folder: RunFolder) -> str:
        """One that names no file but this run's own, and none of the files that it reads."""
        settings = self._settings
        named = [self._path, *as_list(settings.corrections), *(settings.answers or ())]
        inputs = [path for name in named if name and (path := Path(name).expanduser()).exists()]
        # Readers of a folder of shards pass over names with an underscore.
        first = "_" * (folder.path.exists() and any(map(folder.path.samefile, inputs))) + _STEM

        def is_free(stem: str) -> bool:
            files = list(folder.path.glob(f"{stem}.*"))
            is_read = any(file.exists() and any(map(file.samefile, inputs)) for file in files)
            return not files or (stem == folder.recorded.get(_STEM) and not is_read)

        return next(filter(is_free, (f"{first}-{n}" if n > 1 else first for n in count(1))))


def _stamp(path: Path) -> tuple[int, int] | None:
    """What changes when a file does."""
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
