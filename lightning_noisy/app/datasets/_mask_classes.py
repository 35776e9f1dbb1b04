"""What the values in a dataset's masks mean."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.formats import COLOUR, Mask, colour_codes, colours_of, listed, read_lines

_MOST_UNNAMED = 200
_NO_CLASS = ("void", "ignore")
_VALUE = r"#[0-9a-fA-F]{6}|\d{1,3}[ ,\t]+\d{1,3}[ ,\t]+\d{1,3}|-?\d{1,5}"
_LABELMAP = "labelmap.txt"
_LABELMAP_LINE = re.compile(r"(.+?)\s*:\s*(\d{1,3}\s*,\s*\d{1,3}\s*,\s*\d{1,3})?\s*:[^:]*:[^:]*")
_LINES = (rf"(?P<value>{_VALUE})[\s,;:=]+(?P<name>.+)", rf"(?P<name>.+?)\s*[\t,;:=]\s*(?P<value>{_VALUE})")


class MaskClasses(NamedTuple):
    """The classes' names, the code that each has in a mask, and each mask as class numbers and ``-100``."""

    names: list[str]
    codes: list[int]
    labels: list[np.ndarray]


def find_classes(masks: Sequence[Mask], file: Path, encoding: str | None, notes: list[str]) -> MaskClasses:
    """``file`` is where classes.txt would be."""
    named = _read_names(file, encoding) if file.is_file() else None
    example = "7 road"
    if named is None and (named := _read_labelmap(labelmap := file.with_name(_LABELMAP), masks, encoding)):
        notes.append(f"Names of the classes from {_LABELMAP}.")
        file, example = labelmap, "road:128,64,128::"
    masks = _as_colours(masks) if _colours_decide(masks, named) else masks
    pixels, solid = Counter[int](), Counter[int]()
    for mask in masks:
        pixels.update(dict(mask.counts[[0, 1]].T.tolist()))
        solid.update(dict(mask.counts[[0, 2]].T.tolist()))
    meant = {code: code for code in pixels} | _sharpened(masks, pixels, solid, named, file, notes)
    codes = sorted(set(meant.values()))
    names = named if isinstance(named, dict) else _default_names(codes, masks, named, file)
    if unknown := [_spelled(code) for code in codes if code not in names and code not in (255, 65535)]:
        raise ValueError(
            f"The masks hold {listed(unknown)}, which {file} does not name. Add lines such as {example!r}."
        )
    kept = [code for code in codes if code in names and names[code].strip("_").casefold() not in _NO_CLASS]
    if void := [_spelled(code) for code in codes if code not in kept]:
        notes.append(f"Pixels of value {listed(void)} have no label. To make that a class, name it in {file.name}.")
    classes = list(dict.fromkeys(names[code] for code in kept))
    if len(classes) < 2:
        raise ValueError(f"The masks hold only {listed(map(_spelled, codes))}; two or more classes are needed.")
    number = {code: classes.index(names[code]) for code in kept}
    found = np.array(sorted(meant))
    numbers = np.array([number.get(meant[code], NO_LABEL) for code in found.tolist()], np.int16)
    first = [next(code for code in kept if names[code] == name) for name in classes]
    return MaskClasses(classes, first, [numbers[found.searchsorted(mask.codes)] for mask in masks])


def _colours_decide(masks: Sequence[Mask], named: list[str] | dict[int, str] | None) -> bool:
    """Indices into a palette are the classes, unless files have palettes of their own or are beside plain colours."""
    entries = {entry for mask in masks for entry in (mask.palette or {}).items()}
    plain = [mask for mask in masks if mask.palette is None]
    if any(mask.counts[0, -1] >= COLOUR for mask in plain) or (isinstance(named, dict) and max(named) >= COLOUR):
        return True
    # A palette of all blacks says nothing.
    if len({colour for _, colour in entries}) < 2:
        return False
    return len(dict(entries)) < len(entries) or (bool(plain) and all(colour < COLOUR for _, colour in entries))


def _as_colours(masks: Sequence[Mask]) -> list[Mask]:
    found = []
    for mask in masks:
        if mask.palette is not None:
            table = np.array([mask.palette.get(index, 0) for index in range(256)], np.int32)
            mask = replace(mask, codes=table[mask.codes], counts=np.vstack([table[mask.counts[0]], mask.counts[1:]]))
        found.append(mask)
    return found


def _sharpened(
    masks: Sequence[Mask], pixels: Counter[int], solid: Counter[int], named: object, file: Path, notes: list[str]
) -> dict[int, int]:
    """If compression or smoothing has blended the classes, the class that each value stands for."""
    thin = [code for code in pixels if solid[code] < 0.05 * pixels[code] and 32 <= code != 255]
    blended = len(thin) >= 3 and 2 * len(thin) > sum(code >= 32 for code in pixels)
    jpeg = next((mask for mask in masks if mask.is_jpeg), None)
    if not (jpeg or blended) or (isinstance(named, dict) and pixels.keys() <= named.keys()):
        return {}
    example = jpeg or max(masks, key=lambda mask: mask.counts.shape[1])
    cause = f"{example.path} is a JPEG" if jpeg else f"{example.path} has smoothed outlines"
    if isinstance(named, dict) and len(named) > 1 and max(pixels) < 2 * COLOUR:
        from scipy.spatial import KDTree

        tree = KDTree(colours_of(np.array(list(named))))
        # Nearer than this, JPEG turns one class into another.
        if tree.query(tree.data, 2)[0][:, 1].min() >= 48:
            notes.append(f"{cause}, so each pixel took the nearest value in {file.name}. Outlines may be a little off.")
            nearest = np.array(list(named))[tree.query(colours_of(np.array(list(pixels))))[1]]
            return dict(zip(pixels, nearest.tolist(), strict=True))
    middle, white = (sum(solid[code] for code in greys) for greys in (range(48, 208), range(208, 256)))
    if max(pixels) < 256 and middle < 0.02 * white:
        notes.append(f"{cause}, so the masks were read as black and white, divided at 128.")
        return {code: 255 * (code >= 128) for code in pixels}
    raise ValueError(
        f"The masks have {len(pixels):,} different values, which cannot all be classes: {cause}. Export them as PNG "
        f"with no smoothing; or, if the classes' colours are far apart, list them in {file}, as in '#ff0000 car'."
    )


def _default_names(codes: list[int], masks: Sequence[Mask], names: list[str] | None, file: Path) -> dict[int, str]:
    """White is a class beside black, or among greys that are spread out; beside class numbers it is no label."""
    *others, last = codes
    if last in (255, 65535) and len(others) > 1 and others[-1] < max(4 * len(others), 50, len(names or ())):
        white = [mask for mask in masks if last in mask.counts[0]]
        if others == [0, 1] and not any(1 in mask.counts[0] for mask in white):
            raise ValueError(
                f"{white[0].path} holds {last} and no 1, and other masks hold 1 and no {last}. Say what {last} means "
                f"in {file}: '0 background', '1 object', and '{last} object' or '{last} void', one a line."
            )
        codes = others
    if names is None:
        if len(codes) > _MOST_UNNAMED:
            raise ValueError(
                f"The masks have {len(codes):,} different values, so they may be photographs, or number each object. "
                f"Give masks of classes; or, if there really are so many, name them in {file}."
            )
        return {code: _spelled(code, codes[-1] >= COLOUR) for code in codes}
    if codes[0] >= 0 and codes[-1] < len(names):
        return dict(enumerate(names))
    if len(codes) == len(names) and codes[-1] < COLOUR:
        return dict(zip(codes, names, strict=True))
    raise ValueError(
        f"{file} has {len(names)} names, and the masks hold {listed(map(_spelled, codes))}. Put each class's value "
        "before its name, as in '7 road' or '#ff0000 car'."
    )


def _read_names(file: Path, encoding: str | None) -> list[str] | dict[int, str]:
    """Names in order from 0, or by value."""
    lines = [line for line in read_lines(file, encoding) if not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    for pattern in _LINES:
        found = [match for line in lines if (match := re.fullmatch(pattern, line))]
        if found and len(found) == len(lines):
            return {_code(match["value"]): match["name"] for match in found}
        if 2 * len(found) > len(lines):
            odd = next(line for line in lines if not re.fullmatch(pattern, line))
            raise ValueError(
                f"{file}: {odd[:60]!r} has no value, as the other lines do. Write it like them, or remove it."
            )
    return lines


def _read_labelmap(file: Path, masks: Sequence[Mask], encoding: str | None) -> list[str] | dict[int, str] | None:
    """CVAT's lines of name:colour:parts:actions. In masks with no colours, a value is the number of its line."""
    lines = [line for line in read_lines(file, encoding) if line[0] != "#"] if file.is_file() else []
    if not (found := [match for line in lines if (match := _LABELMAP_LINE.fullmatch(line))]):
        return None
    if odd := [line for line in lines if not _LABELMAP_LINE.fullmatch(line)]:
        raise ValueError(f"{file}: {odd[0][:60]!r} is not like road:128,64,128::, as the other lines are. Correct it.")
    # That is its name for VOC's outlines.
    names = ["void" if match[1] == "ignored" else match[1] for match in found]
    by_colour: dict[int, str] = {}
    for name, code in ((name, _code(match[2])) for name, match in zip(names, found, strict=True) if match[2]):
        by_colour[code] = f"{by_colour[code]} or {name}" if code in by_colour else name
    values = {code for mask in masks for code in (mask.palette.values() if mask.palette else mask.counts[0].tolist())}
    are_indices = max(values) < COLOUR and not values <= by_colour.keys() | {0}
    return names if are_indices or not by_colour else {0: "background"} | by_colour


def _code(value: str) -> int:
    parts = list(bytes.fromhex(value[1:]) if value[0] == "#" else map(int, re.findall(r"-?\d+", value)))
    return parts[0] if len(parts) == 1 else int(colour_codes(np.array(parts)))


def _spelled(code: int, as_colour: bool = False) -> str:
    return f"#{code - COLOUR:06x}" if code >= COLOUR else f"#{code * 0x10101:06x}" if as_colour else str(code)
