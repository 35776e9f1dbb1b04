"""Finding the pictures and the masks in a folder, and pairing them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from lightning_noisy._spelling import SPLITS, tidy
from lightning_noisy.app.formats import files_under, listed, looks_like_picture, name_words

_PICTURES = "jpegimages|images?|imgs?|pictures|photos|leftimg8bit"
_MASKS = "segmentationclass|segmentations?|masks?|labels?|annotations?|annots?|anns?|gt|groundtruths?|segs?"
_SPLIT = "|".join(SPLITS)
_FOLDER = re.compile(f"({_SPLIT})?(?:({_PICTURES})|({_MASKS}))?(?:dir)?({_SPLIT})?")
_PICTURE_AFFIX = re.compile(rf"[-_. ]({_PICTURES}|sat|rgb)$|^({_PICTURES})[-_. ]?(?=.)")
_MASK_AFFIX = re.compile(rf"[-_. ](gtfine_labelids|{_MASKS}|lab|l|m|p)$|^({_MASKS})[-_. ]?(?=.)")


class File(NamedTuple):
    """``key`` is its path below the folders that name its split and its role, without the extension."""

    path: Path
    split: str | None
    key: str


def list_pictures(root: Path, without: Iterable[Path] = ()) -> list[str]:
    """Paths relative to ``root``, except those inside the other folders."""
    base = root.resolve()
    skipped = [real.relative_to(base) for folder in without if (real := folder.resolve()).is_relative_to(base)]
    starts = tuple(f"{folder.as_posix()}/" for folder in skipped)
    return [file for file in files_under(root) if looks_like_picture(file) and not file.startswith(starts)]


def sort_files(root: Path, without: Iterable[Path] = ()) -> tuple[list[File], list[File], list[str]]:
    """The pictures, the masks, and the picture files that are in a folder of neither."""
    pictures, masks, others = list[File](), list[File](), list[str]()
    for name in list_pictures(root, without):
        file, is_known, is_mask = _parse(root, name)
        if is_known:
            (masks if is_mask else pictures).append(file)
        else:
            others.append(name)
    return pictures, masks, others


def masks_in(folder: Path, split: str | None) -> list[File]:
    """Every picture file in a folder that was named as one of masks. Those in no split's folder get ``split``."""
    files = (_parse(folder, name)[0] for name in list_pictures(folder))
    return [File(file.path, file.split or split, file.key) for file in files]


def find_folder(root: Path, name: str) -> Path | None:
    """A folder that a flag names, from the working folder or else from the data's."""
    return next((folder for folder in (Path(name).expanduser(), root / name) if folder.is_dir()), None)


def match(pictures: Sequence[File], masks: Sequence[File]) -> list[list[int]]:
    """For each mask, the pictures that it may belong to. Equal names come before those with a word such as _mask."""
    exact, loose = dict[str, list[int]](), dict[str, list[int]]()
    for row, picture in enumerate(pictures):
        exact.setdefault(picture.key, []).append(row)
        for key in {_without(_PICTURE_AFFIX, picture.key), picture.key.rpartition("/")[2]}:
            loose.setdefault(key, []).append(row)

    def owners(mask: File) -> list[int]:
        keys = (mask.key, _without(_MASK_AFFIX, mask.key))
        for rows in (table.get(key, ()) for table in (exact, loose) for key in keys):
            if rows := [row for row in rows if mask.split in (None, pictures[row].split or mask.split)]:
                return rows
        return []

    return list(map(owners, masks))


def pair(pictures: Sequence[File], masks: Sequence[File], notes: list[str]) -> dict[int, File]:
    """The mask of each picture that has one."""
    paired: dict[int, File] = {}
    spare: list[str] = []
    for mask, rows in zip(masks, match(pictures, masks), strict=True):
        if len(rows) > 1:
            raise ValueError(
                f"{mask.path} may be the mask of {pictures[rows[0]].path} or of {pictures[rows[1]].path}. Rename or "
                "remove one, or put the mask in a subfolder named as its picture's is."
            )
        if not rows:
            spare.append(mask.path.name)
        elif (other := paired.setdefault(rows[0], mask)) is not mask:
            raise ValueError(
                f"{pictures[rows[0]].path} has two masks, {other.path} and {mask.path}. Remove one, or choose the "
                "folder to train on with --label DIR."
            )
    if spare:
        notes.append(f"Left out {len(spare):,} masks that have no picture: {listed(spare, 5)}.")
    return paired


def role_of(name: str) -> str:
    """``pictures`` or ``masks`` if a word of the name says so, as in gt_masks or SegmentationClass; else empty."""
    words = [*name_words(name), name.casefold()]
    if any(re.fullmatch(_MASKS, word) for word in words):
        return "masks"
    return "pictures" if any(re.fullmatch(_PICTURES, word) for word in words) else ""


def _parse(root: Path, name: str) -> tuple[File, bool, bool]:
    """The file, whether it is in a folder that is named for a split or a role, and whether that role is masks."""
    *folders, stem = tidy(name).casefold().split("/")
    split = None
    is_known = is_mask = False
    while folders and (found := _FOLDER.fullmatch(re.sub(r"[-_. ]", "", folders[0]))) and any(found.groups()):
        split = SPLITS.get(found[1] or found[4], split)
        is_known = True
        is_mask |= bool(found[3])
        del folders[0]
    while looks_like_picture(stem):
        stem = stem.rpartition(".")[0]
    return File(root / name, split, "/".join([*folders, stem])), is_known, is_mask


def _without(affix: re.Pattern[str], key: str) -> str:
    folders, slash, stem = key.rpartition("/")
    return folders + slash + affix.sub("", stem)
