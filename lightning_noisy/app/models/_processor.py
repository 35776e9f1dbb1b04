"""A pretrained model's own image processor, split into what makes bytes of a picture and what scales those.

Bytes take a quarter of the memory, and are scaled a batch at a time. No processor is known by name: the scaling is
measured on plain pictures, and a processor that it does not describe is refused.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

#: From an RGB picture to what the model reads.
Processor = Callable[[Image.Image], Tensor]

# Processors enlarge the short side before they crop, which would make gigabytes of a thin strip.
_MOST_ASPECT = 64
_SIZES = ("size", "crop_size", "pad_size")


def of_timm(config: Mapping[str, Any], side: int) -> Processor:
    """From a model's ``pretrained_cfg``, for pictures of that ``side``."""
    from timm.data import create_transform, resolve_data_config

    return create_transform(**resolve_data_config({"img_size": side}, dict(config)))


def of_transformers(processor: Any, side: int, usual_side: int) -> Processor:
    """With all its sizes scaled alike, from pictures of its ``usual_side`` to those of ``side``."""
    given = processor.to_dict()
    sizes = {name: given[name] for name in _SIZES if side != usual_side and isinstance(given.get(name), dict)}
    sizes = {name: {key: round(n * side / usual_side) for key, n in size.items() if n} for name, size in sizes.items()}
    return partial(_call, processor, sizes)


def _call(processor: Any, sizes: Mapping[str, Any], picture: Image.Image) -> Tensor:
    return processor(picture, return_tensors="pt", **sizes)["pixel_values"][0].float()


def measure_scaling(processor: Processor, side: int) -> dict[str, list[float]] | None:
    """Each channel's ``mean`` and ``std``; ``None`` unless it makes square pictures that those describe."""
    black, white = (processor(Image.new("RGB", (side, side), colour)) for colour in ("black", "white"))
    if black.shape != (3, side, side):
        return None
    black, white = (pixels[:, side // 2, side // 2].double() for pixels in (black, white))
    scaling = {"mean": black / (black - white), "std": 1 / (white - black)}
    found = {name: [float(f"{value:.6g}") for value in values.tolist()] for name, values in scaling.items()}
    colours = (250, 120, 10)
    centre = to_bytes(processor, found | {"size": side}, Image.new("RGB", (side, side), colours))[side // 2, side // 2]
    # In any order, since some models read BGR.
    return found if sorted(centre.tolist()) == sorted(colours) else None


def to_bytes(processor: Processor, encoder: Mapping[str, Any], picture: Image.Image) -> np.ndarray:
    """``[size, size, 3]``: what the processor makes of an RGB picture, before its scaling."""
    longest, square = _MOST_ASPECT * min(picture.size), (encoder["size"],) * 2
    # A side of 1 or 3 pixels may be taken for the channels.
    picture = picture.resize((max(min(picture.width, longest), 4), max(min(picture.height, longest), 4)))
    if (pixels := processor(picture)).shape[1:] != square:
        # This processor keeps a picture's shape, and a batch needs one for all.
        pixels = processor(picture.resize(square))
    values = pixels.permute(1, 2, 0) * torch.tensor(encoder["std"]) + torch.tensor(encoder["mean"])
    return (255 * values).round().clamp(0, 255).byte().numpy()
