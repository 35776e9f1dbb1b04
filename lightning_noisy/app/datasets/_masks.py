"""A folder of pictures with masks, as a dataset."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.datasets._mask_classes import find_classes
from lightning_noisy.app.datasets._mask_folders import File, find_folder, masks_in, pair, sort_files
from lightning_noisy.app.datasets._sentences import CLASSES_FILE
from lightning_noisy.app.datasets._source import MASKS, MIN_EXAMPLES, PARTS, Rows, Source
from lightning_noisy.app.formats import (
    Mask,
    Request,
    check_pictures_fit,
    for_each_picture,
    listed,
    problem_lines,
    read_mask,
    upright_size,
)

# The least and the default length of the longer side. Below the least, the U-Net's three halvings leave one pixel.
MIN_SIDE = 16
_USUAL_SIDE = 128


def read_masks(root: Path, request: Request) -> Source:
    notes = list[str]()
    pictures, found = _find(root, request, notes)
    given = found.pop("label")
    splits = [
        picture.split or (given[row].split if row in given else None) or "train" for row, picture in enumerate(pictures)
    ]
    given |= {row: mask for row, mask in found.get("true-label", {}).items() if splits[row] == "test"}
    if bare := [picture.path.name for row, picture in enumerate(pictures) if row not in given]:
        notes.append(f"Left out {len(bare):,} pictures that have no mask: {listed(bare, 5)}.")
    train, validation, test = ([row for row in sorted(given) if splits[row] == part] for part in PARTS)
    train = train[: request.limit]
    if len(train) < MIN_EXAMPLES:
        raise ValueError(
            f"{root} has {len(train)} training pictures with a mask; at least {MIN_EXAMPLES} are needed. A mask has "
            "its picture's name, or that with _mask after it."
        )
    rows = train + validation + test
    size = _training_size([pictures[row].path for row in rows], request.image_size)
    # All the masks are read together, because their values decide the classes.
    files = {("label", row): given[row] for row in rows}
    files |= {(role, row): true[row] for role, true in found.items() for row in train if row in true}
    masks = _read([(file.path, pictures[row].path) for (_, row), file in files.items()], size, notes)
    names, codes, arrays = find_classes(masks, root / CLASSES_FILE, request.encoding, notes)
    labels = dict(zip(files, map(torch.from_numpy, arrays), strict=True))
    if len(present := {int(c) for row in train for c in labels["label", row].unique() if c >= 0}) < 2:
        raise ValueError(f"The training masks hold only {listed(names[c] for c in present)}; two classes are needed.")

    def rows_of(part: Sequence[int]) -> Rows:
        return Rows([pictures[row].path for row in part], [labels["label", row] for row in part])

    blank = torch.full_like(labels["label", train[0]], NO_LABEL)
    truths = {role: [labels.get((role, row), blank) for row in train] for role in found}
    palette = {index: colour for mask in masks[: len(rows)] for index, colour in (mask.palette or {}).items()}
    colours = [palette[code] for code in codes] if palette.keys() >= set(codes) else None
    return Source(
        rows_of(train),
        names,
        torch.tensor(train),
        MASKS,
        ids=[pictures[row].path.relative_to(root).as_posix() for row in train],
        true_labels=truths.pop("true-label", None),
        checked=truths,
        validation=rows_of(validation) if validation else None,
        test=rows_of(test) if test else None,
        features={"kind": MASKS, "width": size[0], "height": size[1], "codes": codes, "palette": colours},
        notes=notes,
    )


def _find(root: Path, request: Request, notes: list[str]) -> tuple[list[File], dict[str, dict[int, File]]]:
    """The pictures, and by flag the masks that each has."""
    folders = {}
    for flag, name in (({"label": request.label} if request.label else {}) | request.truths).items():
        if (folder := find_folder(root, name)) is None:
            raise ValueError(
                f"--{flag} {name} is not a folder. Give one of masks that are named as their pictures are."
            )
        folders[flag] = folder
    pictures, masks, others = sort_files(root, folders.values())
    if others:
        notes.append(f"Skipped {len(others):,} pictures in other folders: {listed(others, 3)}.")
    # Checked masks belong to training pictures, even where a test picture has the same name.
    splits = dict.fromkeys(request.checked, "train")
    found = {flag: pair(pictures, masks_in(folder, splits.get(flag)), notes) for flag, folder in folders.items()}
    for flag, paired in found.items():
        if not paired:
            raise ValueError(f"--{flag} {folders[flag]} holds no mask that is named as a picture in {root} is.")
    if "label" not in found:
        found["label"] = pair(pictures, masks, notes)
    if not found["label"]:
        raise ValueError(f"{root} has no masks to train on, besides the true ones. Name their folder with --label.")
    tops = [{file.path.parent for file in files} for files in (pictures, found["label"].values())]
    names = [
        listed(sorted(str(folder.relative_to(root) if folder.is_relative_to(root) else folder) for folder in top), 3)
        for top in tops
    ]
    notes.insert(0, f"Pictures from {names[0]}; masks from {names[1]}.")
    return pictures, found


def _training_size(paths: Sequence[Path], side: int | None) -> tuple[int, int]:
    """The width and height of the usual picture, scaled so that the longer is ``side``."""
    sizes = for_each_picture(paths, lambda row: upright_size(paths[row])[0], "Checking pictures")
    width, height = sorted(sizes, key=lambda size: size[0] / size[1])[len(sizes) // 2]
    side = side or min(max(statistics.median_low(map(max, sizes)), MIN_SIDE), _USUAL_SIDE)
    size = max(1, round(side * width / max(width, height))), max(1, round(side * height / max(width, height)))
    # Three bytes for a pixel, and six for its label while that is read.
    check_pictures_fit(9 * len(paths) * size[0] * size[1], len(paths), side)
    return size


def _read(pairs: Sequence[tuple[Path, Path]], size: tuple[int, int], notes: list[str]) -> list[Mask]:
    masks = for_each_picture([mask for mask, _ in pairs], lambda row: read_mask(*pairs[row], size), "Reading masks")
    if problems := [mask.problem for mask in masks if mask.problem]:
        raise ValueError(
            f"{len(problems):,} masks are not of their picture's size. Export them again, or remove them."
            + problem_lines(problems, 20)
        )
    if guessed := [mask.path.name for mask in masks if mask.guessed]:
        notes.append(
            f"{len(guessed):,} pictures are stored turned or mirrored. Took their masks to be drawn on the upright "
            f"picture; check that in the report: {listed(guessed, 3)}."
        )
    return masks
