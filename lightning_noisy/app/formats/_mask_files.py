"""Decoding one mask into codes: a grey value or an index as it is, and a colour as ``COLOUR`` plus its 24 bits."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lightning_noisy.app.formats._pictures import MAX_PIXELS, open_stored

COLOUR = 1 << 24
# How far JPEG moves the channels of a grey pixel apart.
_TINT = 16
_FEW_COLOURS = 24


@dataclass
class Mask:
    """A mask at the size of training.

    Attributes:
        codes: ``[H, W]``.
        counts: Three rows, counted at full size: each code, its pixels, and its solid squares of two by two pixels.
        palette: If the codes are indices, the code of each one's colour.
        problem: Why it does not fit its picture.
        guessed: Whether the picture is stored turned, and the mask could have been drawn either way.
    """

    path: Path
    codes: np.ndarray
    counts: np.ndarray
    palette: dict[int, int] | None
    is_jpeg: bool
    problem: str = ""
    guessed: bool = False


def upright_size(path: Path) -> tuple[tuple[int, int], int]:
    """A picture's width and height once it is upright, and its EXIF orientation."""
    with open_stored(path) as stored:
        orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
        # Pillow already gives a TIFF's size as it will be.
        turned = orientation in (5, 6, 7, 8) and stored.format != "TIFF"
        return ((stored.height, stored.width) if turned else stored.size), orientation


def looks_like_mask(path: Path) -> bool:
    """Whether a few colours fill nearly all of it, as they do even in a JPEG of a mask, and not in a photograph."""
    try:
        with open_stored(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                return False
            codes = _codes(stored.resize((64, 64), Image.Resampling.NEAREST), False)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False  # Reported with the other unreadable pictures.
    return bool(np.sort(np.unique(codes, return_counts=True)[1])[-_FEW_COLOURS:].sum() >= 0.9 * codes.size)


def read_mask(path: Path, picture: Path, size: tuple[int, int]) -> Mask:
    """Upright as its picture is, and resized to ``size``, a width and a height, by the nearest pixel."""
    wanted, orientation = upright_size(picture)
    with open_stored(path) as stored:
        if stored.width * stored.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        is_jpeg = stored.format in ("JPEG", "MPO")
        # The picture is stored turned or mirrored, and the mask does not say whether it is.
        may_be_turned = orientation in range(2, 9) and stored.getexif().get(ExifTags.Base.Orientation, 1) == 1
        mask = ImageOps.exif_transpose(stored)
    if may_be_turned and orientation > 4 and wanted != mask.size == wanted[::-1]:
        mask.getexif()[ExifTags.Base.Orientation] = orientation
        mask = ImageOps.exif_transpose(mask)
    problem = "" if mask.size == wanted else "{} is {}x{}, and its picture {}x{}".format(path, *mask.size, *wanted)
    codes = _codes(mask, is_jpeg)
    values, pixels = np.unique(codes, return_counts=True)
    corner = codes[:-1, :-1]
    solid = corner[(corner == codes[1:, :-1]) & (corner == codes[:-1, 1:]) & (corner == codes[1:, 1:])]
    counts = np.stack([values, pixels, np.bincount(values.searchsorted(solid), minlength=len(values))])
    palette = None
    if mask.mode == "P":
        colours = colour_codes(np.array([*(mask.getpalette() or ()), *[0] * 768]).reshape(-1, 3))
        palette = {int(value): int(colours[value]) for value in values}
    small = np.asarray(Image.fromarray(codes).resize(size, Image.Resampling.NEAREST))
    guessed = may_be_turned and (orientation < 5 or wanted[0] == wanted[1])
    return Mask(path, small, counts, palette, is_jpeg, problem, guessed)


def colour_codes(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def colours_of(codes: np.ndarray) -> np.ndarray:
    """The reverse of :func:`colour_codes`."""
    return np.where(codes[..., None] < COLOUR, codes[..., None], codes[..., None] >> np.array([16, 8, 0]) & 255)


def _codes(mask: Image.Image, is_jpeg: bool) -> np.ndarray:
    if mask.mode in ("L", "P", "I", "F") or mask.mode.startswith("I;16"):
        values = np.asarray(mask)
        if mask.mode == "F" and (values != values.round()).any():
            raise ValueError("it holds fractions, and a mask needs whole numbers")
        return values.astype(np.int32)
    pixels = np.asarray(mask.convert("RGBA"))
    rgb, alpha = pixels[..., :3], pixels[..., 3]
    if is_jpeg and np.ptp(rgb, axis=-1).max() <= _TINT:
        return rgb[..., 1].astype(np.int32)
    if alpha.min() < 255 and not rgb[alpha > 0].any():
        # Black paint on a clear layer.
        return alpha.astype(np.int32)
    return colour_codes(rgb * (alpha > 0)[..., None])
