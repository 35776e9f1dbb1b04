"""Exports of labelling tools, as plain tables. Each tool has a file, and ``_export`` has what they share."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from lightning_noisy._spelling import SPLITS
from lightning_noisy.app.columns import Request
from lightning_noisy.app.exports._class_folders import as_exported
from lightning_noisy.app.exports._cvat import from_cvat
from lightning_noisy.app.exports._doccano import from_annotators_files, from_doccano, from_fasttext
from lightning_noisy.app.exports._export import Export
from lightning_noisy.app.exports._label_studio import from_label_studio, with_choices_rejoined
from lightning_noisy.app.exports._mturk import from_mturk
from lightning_noisy.app.exports._prodigy import from_prodigy
from lightning_noisy.app.exports._roboflow import are_renamed, from_roboflow, from_split_folders, keep_copies_together
from lightning_noisy.app.formats import Table


def export_in_table(table: Table, request: Request) -> Export | None:
    tools = (from_label_studio, from_mturk, from_prodigy, from_roboflow, from_doccano)
    return next(filter(None, (tool(table, request) for tool in tools)), None)


def export_at(path: Path, request: Request) -> Export | None:
    """An export that is a folder, or a file that is no table."""
    if not path.is_dir():
        is_lines = path.name.lower().removesuffix(".gz").endswith((".txt", ".train", ".valid", ".test"))
        return from_cvat(path, request) or (from_fasttext(path, request) if is_lines else None)
    if export := from_split_folders(path, request):
        return export
    folders = {own.name for own in path.iterdir() if own.is_dir() and own.name[0] not in "._"} - {"annotations"}
    if (len(folders) > 1 and "images" not in folders) or {name.lower() for name in folders} & SPLITS.keys():
        return None
    return from_cvat(path, request) or from_annotators_files(path, request)


def without_bookkeeping(table: Table, needed: Collection[str], request: Request) -> tuple[Table, Request]:
    """New data, with the ``needed`` columns named as in training if it is an export. Every row is kept."""
    export = export_in_table(table, request)
    if export is None or (not export.pictures and all(table.find(name) for name in needed)):
        return table, request
    return export.inputs(replace(request, ignore=list(needed)))
