"""Telling which tool an export comes from."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from lightning_noisy._spelling import SPLITS
from lightning_noisy.app.exports._cvat import from_cvat
from lightning_noisy.app.exports._doccano import from_annotators_files, from_doccano, from_fasttext
from lightning_noisy.app.exports._export import Export
from lightning_noisy.app.exports._label_studio import from_label_studio
from lightning_noisy.app.exports._mturk import from_mturk
from lightning_noisy.app.exports._prodigy import from_prodigy
from lightning_noisy.app.exports._roboflow import from_roboflow, from_split_folders
from lightning_noisy.app.formats import Request, Table, find_tagged_columns, has_suffix


def export_in_table(table: Table, request: Request) -> Export | None:
    tools = (from_label_studio, from_mturk, from_prodigy, from_roboflow, from_doccano, _of_sentences)
    return next(filter(None, (tool(table, request) for tool in tools)), None)


def _of_sentences(table: Table, request: Request) -> Export | None:
    if (found := find_tagged_columns(table, request)) is None or table.tags:
        return None
    problem = (
        f"has a tag for each word: {found.words} holds the words, and {found.tags[0]} their tags. "
        "PositionDataModule and `lightning-noisy run` read those from a CSV or CoNLL file. To classify each row by "
        "itself, pass --label-separator none"
    )
    return Export("a table of tagged sentences", table, list(table.columns), problem=problem)


def export_at(path: Path, request: Request) -> Export | None:
    """An export that is a folder, or a file that is no table."""
    if not path.is_dir():
        is_lines = has_suffix(path, ".txt", ".train", ".valid", ".test")
        return from_cvat(path, request) or (from_fasttext(path, request) if is_lines else None)
    if export := from_split_folders(path, request):
        return export
    folders = {child.name for child in path.iterdir() if child.is_dir() and child.name[0] not in "._"} - {"annotations"}
    if (len(folders) > 1 and "images" not in folders) or {name.lower() for name in folders} & SPLITS.keys():
        return None
    return from_cvat(path, request) or from_annotators_files(path, request)


def without_bookkeeping(table: Table, needed: Collection[str], request: Request) -> tuple[Table, Request]:
    """New data, with the ``needed`` columns named as in training if it is an export. Every row is kept."""
    export = export_in_table(table, request)
    if export is None or all(table.find(name) for name in needed):
        return table, request
    return export.inputs(replace(request, ignore=list(needed)))
