"""Telling tagged sentences and folders of masks from tables and class folders, which win in case of doubt."""

from pathlib import Path
from typing import NamedTuple

from lightning_noisy.app.datasets._mask_folders import File, find_folder, match, sort_files
from lightning_noisy.app.datasets._source import MASKS, SENTENCES
from lightning_noisy.app.formats import (
    Request,
    check_readable,
    files_under,
    holds_sentences,
    is_example,
    is_stored,
    sentence_files,
)


class Kind(NamedTuple):
    """``SENTENCES``, ``MASKS`` or ``None``; and, if it nearly is the first, advice."""

    name: str | None = None
    hint: str = ""


def find_kind(path: Path, request: Request) -> Kind:
    check_readable(path)
    if not path.is_dir() or is_stored(path):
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
        return Kind(MASKS if 2 * paired > len(masks) and not are_photos else None)
    if not (files := sentence_files(path).get("train")):
        return Kind()
    examples = (Path(name) for name in files_under(path) if is_example(name))
    has_classes = len({file.parent for file in examples} - {Path()}) > 1
    return Kind() if has_classes else _of_file(files[0], request)


def _folder(file: File) -> str:
    return file.key.rpartition("/")[0]


def _of_file(path: Path, request: Request) -> Kind:
    is_tagged, hint = holds_sentences(path, request)
    return Kind(SENTENCES if is_tagged else None, hint)
