"""Decoding pictures."""

import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lightning_noisy._memory import check_memory
from lightning_noisy.app.formats._lazy import Inputs, LazyInputs, can_hold
from lightning_noisy.app.process import progress

MAX_PIXELS = 150_000_000
MAX_SIDE = 2048
_DEFAULT_SIZE = 64
# Not all that Pillow knows: some of its formats start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
_LISTED = 50
_Result = TypeVar("_Result")
#: From an RGB picture to ``[height, width, 3]`` bytes, in place of stretching it.
Resize = Callable[[Image.Image], Any]


def is_picture(path: Path | BinaryIO) -> bool:
    """Judged by the file's first bytes."""
    try:
        with open_stored(path):
            return True
    except Image.DecompressionBombError:
        return True
    except _UNREADABLE:
        return False


def open_picture(path: Path, side: int | None = None) -> Image.Image:
    """Upright RGB, with transparency over white. Given ``side``, a large JPEG is decoded at a smaller scale."""
    with open_stored(path) as stored:
        if stored.width * stored.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if side:
            stored.draft(None, (2 * side, 2 * side))
        picture = ImageOps.exif_transpose(stored)
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        values = np.nan_to_num(np.asarray(picture, dtype=np.float64)).clip(0)
        white = next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
        picture = Image.fromarray((values * 255 / white).round().astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def check_pictures_fit(size: int, count: int, side: int) -> None:
    """Refuse ``count`` pictures that take ``size`` bytes together, if those are too many."""
    check_memory(size, f"{count:,} pictures of {side} pixels", "Lower --image-size, or pass --limit.")


def check_pictures(paths: Sequence[Path]) -> None:
    """Refuse missing and unreadable pictures now, and not in the middle of training."""
    for_each_picture(paths, lambda row: open_picture(paths[row], 8).close(), "Checking pictures")


def load_pictures(
    paths: Sequence[Path], width: int, height: int | None = None, quiet: bool = False, resize: Resize | None = None
) -> Tensor:
    """``[n, 3, height, width]`` bytes; square if there is no ``height``."""
    size = width, height or width
    check_pictures_fit(3 * len(paths) * size[0] * size[1], len(paths), max(size))
    pixels = np.zeros((len(paths), size[1], size[0], 3), dtype=np.uint8)

    def load(row: int) -> None:
        picture = open_picture(paths[row], max(size))
        pixels[row] = np.asarray(resize(picture) if resize else picture.resize(size, Image.Resampling.BILINEAR))

    for_each_picture(paths, load, None if quiet else "Reading pictures")
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def held_or_streamed(paths: Sequence[Path], side: int, processes: int, resize: Resize | None = None) -> Inputs:
    """Square pictures: decoded now if they are few or small, and otherwise whenever a batch needs them."""
    if can_hold(3 * len(paths) * side**2, processes):
        return load_pictures(paths, side, resize=resize)
    check_pictures(paths)
    # Loader workers share the memory of an array. They would each copy a list, by changing its reference counts.
    files = np.array(list(map(os.fsencode, paths)))
    return LazyInputs(partial(_read_files, files, side, resize), torch.arange(len(paths)), (3, side, side))


def _read_files(files: np.ndarray, side: int, resize: Resize | None, rows: Tensor) -> Tensor:
    return load_pictures([Path(os.fsdecode(name)) for name in files[rows.numpy()]], side, quiet=True, resize=resize)


def for_each_picture(paths: Sequence[Path], action: Callable[[int], _Result], title: str | None) -> list[_Result]:
    """What ``action`` gives for each row. All the files that are missing or unreadable are refused together."""
    results: dict[int, _Result] = {}

    def attempt(rows: range) -> list[str]:
        problems = []
        for row in rows:
            try:
                results[row] = action(row)
            except FileNotFoundError:
                problems.append(f"{paths[row]}: missing")
            except Image.DecompressionBombError:
                problems.append(f"{paths[row]}: over {MAX_PIXELS // 10**6} megapixels, the limit")
            except _UNREADABLE as error:
                problems.append(f"{paths[row]}: unreadable ({str(error).partition(' file ')[0]})")
        return problems

    problems: list[str] = []
    chunks = [range(start, min(start + 16, len(paths))) for start in range(0, len(paths), 16)]
    # A loader worker makes no progress bar, because it may have inherited tqdm's lock while that was held.
    with (
        ThreadPoolExecutor(4) as pool,
        progress(title, len(paths), delay=3, leave=False) if title else nullcontext() as bar,
    ):
        try:
            for chunk, found in zip(chunks, pool.map(attempt, chunks), strict=True):
                problems += found
                if bar is not None:
                    bar.update(len(chunk))
        finally:
            pool.shutdown(cancel_futures=True)
    if problems:
        raise ValueError(
            f"{len(problems):,} of {len(paths):,} pictures cannot be read. Mend or remove them. A table's paths "
            f"are relative to its own folder, or to --image-folder.{problem_lines(problems)}"
        )
    return [results[row] for row in range(len(paths))]


def problem_lines(problems: Sequence[str], most: int = _LISTED) -> str:
    """The first of them, each on an indented line, for the end of a message."""
    more = [f"and {len(problems) - most:,} more"] if len(problems) > most else []
    return "".join(f"\n  {line}" for line in [*problems[:most], *more])


def usual_size(paths: Sequence[Path]) -> int:
    """The pictures' own size, up to 64 pixels."""
    sides = []
    for path in paths[:: max(1, len(paths) // 50)]:
        try:
            with open_stored(path) as picture:
                sides.append(max(picture.size))
        except _UNREADABLE:
            continue  # Reported with the others when they are loaded.
    return min(statistics.median_low(sides or [_DEFAULT_SIZE]), _DEFAULT_SIZE)


def open_stored(path: Path | BinaryIO) -> Image.Image:
    """A picture as it is stored, not yet decoded."""
    if isinstance(path, Path) and path.exists() and not path.is_file():
        raise OSError("not a regular file")
    Image.init()
    return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])
