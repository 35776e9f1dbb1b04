"""Masks in a folder that is about to be read as class folders."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lightning_noisy._spelling import SPLITS
from lightning_noisy.app.datasets._mask_folders import list_pictures, role_of
from lightning_noisy.app.formats import listed, looks_like_mask

_SAMPLE = 9


def find_stray_masks(root: Path) -> str:
    """What was found and what to do, if some of the pictures are masks; otherwise an empty string.

    Names alone do not tell, since faces with a mask are a class; nor does content, since line drawings are one too.
    """
    files = list_pictures(root) if root.is_dir() else []
    classes: dict[str, list[str]] = defaultdict(list)
    for file in files:
        classes[next((part for part in file.split("/")[:-1] if part.lower() not in SPLITS), "")].append(file)

    def are_masks(names: Sequence[str]) -> bool:
        some = names[:: len(names) // _SAMPLE + 1]
        return 2 * sum(looks_like_mask(root / name) for name in some) > len(some)

    # Each different name is judged once, whatever its numbers.
    parts = {file: re.sub(r"\d+", "0", file.rpartition(".")[0]).split("/") for file in files}
    roles = {part: role_of(part) for part in {part for names in parts.values() for part in names}}
    named = {file: {roles[part] for part in names} for file, names in parts.items()}
    masks = [file for file in files if "masks" in named[file]]
    others = [file for file in files if "masks" not in named[file]]
    if masks and are_masks(masks):
        has_both = {"pictures", "masks"} <= set(map(role_of, classes))
        if has_both or (others and not are_masks(others)) or (not others and set(map(role_of, classes)) == {"masks"}):
            return _problem(root, masks, others)
    if len(classes) == 2:
        first, second = sorted(classes.values(), key=len)
        stems = {Path(file).stem for file in second}
        if all(Path(file).stem in stems for file in first) and (is_first := are_masks(first)) != are_masks(second):
            return _problem(root, *((first, second) if is_first else (second, first)))
    return ""


def _problem(root: Path, masks: Sequence[str], pictures: Sequence[str]) -> str:
    beside = f"{len(pictures):,} pictures ({listed(pictures, 2)})" if pictures else "no pictures"
    return (
        f"{root} holds {len(masks):,} masks ({listed(masks, 2)}) and {beside}, so its folders are not classes as they "
        "stand. To segment, with `lightning-noisy run` or PositionDataModule, put the pictures in images/, and in "
        "masks/ one mask for each, with its picture's name and a value or a colour for each class. To classify the "
        "pictures, move the masks away; or, if they are examples too, pass --label-separator none."
    )
