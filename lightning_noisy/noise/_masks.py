"""Planting the mistakes that people make when they draw masks. An object is a connected region of one class."""

import random
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import as_tensor, check_count, check_range

# From an object's pixels, its class, the mask around it and a generator, to the pixels to change and their new classes.
_Change = Callable[[np.ndarray, int, np.ndarray, random.Random], tuple[np.ndarray, Any]]


def drop_objects(
    masks: Any,
    rate: float,
    *,
    background: int = 0,
    classes: Collection[int] | None = None,
    ignore_index: int = 255,
    seed: int = 0,
) -> Tensor:
    """Leave each object unmarked with probability ``rate``, so that it becomes background.

    Args:
        masks: Class numbers, ``[N, H, W]`` or ``[N, D, H, W]``.
        rate: The chance that an object is affected.
        background: The class of what is not marked.
        classes: Those whose regions are objects. Default: all but the background.
        ignore_index: Marks pixels with no label, which never change. Neither do those with a negative number.
        seed: Seeds the choice.

    >>> drop_objects([[[0, 1], [255, 1]]], 1.0).tolist()
    [[[0, 0], [255, 0]]]
    """
    masks, classes = _read(masks, background, classes, ignore_index)
    return _change_objects(masks, rate, classes, ignore_index, f"drop {seed}", lambda region, *_: (region, background))


def swap_objects(
    masks: Any,
    rate: float,
    *,
    background: int = 0,
    classes: Collection[int] | None = None,
    ignore_index: int = 255,
    seed: int = 0,
) -> Tensor:
    """Give each object, with probability ``rate``, another of the ``classes``. See :func:`drop_objects`."""
    masks, kinds = _read(masks, background, classes, ignore_index)
    if len(kinds) < 2:
        raise ValueError(f"Swapping needs two classes besides the background, and there are {kinds}. Use drop_objects.")

    def swap(region: np.ndarray, kind: int, _: np.ndarray, generator: random.Random) -> tuple[np.ndarray, int]:
        return region, generator.choice([other for other in kinds if other != kind])

    return _change_objects(masks, rate, kinds, ignore_index, f"swap {seed}", swap)


def erode_objects(
    masks: Any,
    rate: float,
    *,
    pixels: int = 1,
    background: int = 0,
    classes: Collection[int] | None = None,
    ignore_index: int = 255,
    seed: int = 0,
) -> Tensor:
    """Draw each object, with probability ``rate``, too small by ``pixels``. See :func:`drop_objects`.

    Each pixel that it loses goes to the nearest other class. The picture's edge is not an outline.
    """
    from scipy import ndimage

    masks, classes = _read(masks, background, classes, ignore_index)
    pixels = check_count(pixels, "pixels")

    def erode(region: np.ndarray, _: int, mask: np.ndarray, __: random.Random) -> tuple[np.ndarray, Any]:
        if not (others := ~region & (mask != ignore_index) & (mask >= 0)).any():
            return others, background
        distances, nearest = ndimage.distance_transform_edt(~others, return_indices=True)
        lost = region & (distances <= pixels)
        return lost, mask[tuple(nearest)][lost]

    return _change_objects(masks, rate, classes, ignore_index, f"erode {seed}", erode)


def dilate_objects(
    masks: Any,
    rate: float,
    *,
    pixels: int = 1,
    background: int = 0,
    classes: Collection[int] | None = None,
    ignore_index: int = 255,
    seed: int = 0,
) -> Tensor:
    """Draw each object, with probability ``rate``, too large by ``pixels``. See :func:`drop_objects`."""
    from scipy import ndimage

    masks, classes = _read(masks, background, classes, ignore_index)
    pixels = check_count(pixels, "pixels")

    def dilate(region: np.ndarray, kind: int, *_: Any) -> tuple[np.ndarray, int]:
        return ndimage.distance_transform_edt(~region) <= pixels, kind

    return _change_objects(masks, rate, classes, ignore_index, f"dilate {seed}", dilate)


def _read(masks: Any, background: int, classes: Collection[int] | None, ignore_index: int) -> tuple[Tensor, list[int]]:
    masks = as_tensor(masks, "masks")
    if masks.ndim < 3 or masks.is_floating_point():
        raise ValueError(
            f"masks must be class numbers of shape [N, H, W] or [N, D, H, W], got {masks.dtype} of shape "
            f"{tuple(masks.shape)}. For one mask pass mask[None], and for whole numbers stored as floats, .long()."
        )
    found = [int(value) for value in masks.unique() if value >= 0] if classes is None else classes
    return masks, sorted(set(found) - {background, ignore_index})


def _change_objects(
    masks: Tensor, rate: float, classes: list[int], ignore_index: int, seed: str, change: _Change
) -> Tensor:
    from scipy import ndimage

    # The seed names the kind of noise, so that two kinds with one seed do not choose the same objects.
    rate = check_range(rate, "rate", 0, 1)
    generator = random.Random(seed)
    before = masks.cpu().numpy()
    after = before.copy()
    touching = np.ones((3,) * (masks.ndim - 1))
    for mask, changed in zip(before, after, strict=True):
        for kind in classes:
            objects, count = ndimage.label(mask == kind, touching)
            for number in range(1, count + 1):
                if generator.random() < rate:
                    where, values = change(objects == number, kind, mask, generator)
                    changed[where] = values
        np.copyto(changed, mask, where=(mask == ignore_index) | (mask < 0))
    return torch.from_numpy(after).to(masks.device)
