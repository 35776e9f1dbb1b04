"""Telling tagged sentences and folders of masks from tables and class folders, which win in case of doubt."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lightning_noisy.app.datasets._mask_folders import File, find_folder, match, sort_files
from lightning_noisy.app.datasets._sentences import is_stored, split_files
from lightning_noisy.app.datasets._source import MASKS, SENTENCES
from lightning_noisy.app.formats import (
    TEXT,
    Record,
    Request,
    are_tagged,
    check_readable,
    files_under,
    format_of,
    has_conll_suffix,
    has_suffix,
    is_example,
    is_json,
    json_records,
    read_text,
    span_columns,
    split_blocks,
    stored_records,
    usual_width,
)

_START = 1_000_000
_FIRST = 200
_RENAME = "If {} holds tagged sentences, end its name with .conll, and each sentence with an empty line."
_UNPAIRED = (
    "The folders in {} are taken for classes. If they hold pictures and their masks, give each mask its picture's "
    "name, or that with _mask after it, and name the masks' folder with --label."
)


class Kind(NamedTuple):
    """``SENTENCES``, ``MASKS`` or ``None``; and, if it nearly fits one of the first two, advice."""

    name: str | None = None
    hint: str = ""


def find_kind(path: Path, request: Request) -> Kind:
    check_readable(path)
    if path.suffix.lower() != ".npz" and is_stored(path):
        return _of_records(stored_records(path, _FIRST), request)
    if not path.is_dir():
        return _of_file(path, request)
    pictures, masks, others = sort_files(path)
    if pictures and request.label and find_folder(path, request.label):
        return Kind(MASKS)
    # In train/mask and train/no_mask, the names may be the same, and the second is no folder of pictures.
    folders = {_folder(file) for file in pictures} & {_folder(file) for file in masks}
    if folders:
        owners = zip(masks, match(pictures, masks), strict=True)
        paired = sum(any(_folder(pictures[row]) == _folder(mask) for row in rows) for mask, rows in owners)
        are_photos = others and all(file.path.suffix.lower() in (".jpg", ".jpeg") for file in masks)
        return Kind(MASKS) if 2 * paired > len(masks) and not are_photos else Kind(hint=_UNPAIRED.format(path))
    if not (files := split_files(path).get("train")):
        return Kind()
    examples = (Path(name) for name in files_under(path) if is_example(name))
    has_classes = len({file.parent for file in examples} - {Path()}) > 1
    return Kind() if has_classes else _of_file(files[0], request)


def _folder(file: File) -> str:
    return file.key.rpartition("/")[0]


def _of_records(rows: Iterable[tuple[str, Record]], request: Request) -> Kind:
    first = [row for _, row in islice(rows, _FIRST)]
    return Kind(SENTENCES if are_tagged(first, request.label, request.inputs) else None)


def _of_file(path: Path, request: Request) -> Kind:
    if has_suffix(path, ".csv", ".npz") or format_of(path) != TEXT:
        return Kind()
    text = read_text(path, request.encoding)[0]
    if is_json(text):
        return _of_records(json_records(path, text), request)
    if has_conll_suffix(path):
        return Kind(SENTENCES)
    blocks = split_blocks(text[:_START])
    names = [request.label, request.true_label, *request.checked.values(), *request.inputs]
    lines = [cells for block in blocks for _, cells in block]
    has_texts = sum(any(" " in cell for cell in cells) for cells in lines) > len(lines) / 2
    if has_texts or usual_width(blocks) < 2 or not all(name.isdecimal() for name in names if name):
        return Kind()
    has_spans, has_sentences = bool(span_columns(blocks)), sum(len(block) > 1 for block in blocks) > 1
    if has_spans and has_sentences:
        return Kind(SENTENCES)
    return Kind(hint=_RENAME.format(path) * (has_spans or (has_sentences and len(blocks) >= 10)))
