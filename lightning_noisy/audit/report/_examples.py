"""An example as the report shows it: a small picture or text, and a colour for each class."""

import base64
import colorsys
import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

# The most pixels on a side of a picture, characters of a text, and numbers of a vector.
_PICTURE, _TEXT, _NUMBERS = 384, 20_000, 1000
# Easy to tell apart. None is the yellow that marks a dispute.
_FIRST = "4363d8 e6194b 3cb44b 911eb4 f58231 42d4f4 f032e6 9a6324 469990 fabed4 000075 808000 aaffc3 800000 dcbeff"
_GOLDEN = 0.618034


def colour(number: int) -> str:
    """As ``#rrggbb``. After the first few, hues are spread by the golden ratio."""
    if number < len(first := _FIRST.split()):
        return f"#{first[number]}"
    shades = colorsys.hls_to_rgb(number * _GOLDEN % 1, (0.35, 0.5, 0.7)[number % 3], 0.75)
    return "#" + bytes(round(255 * shade) for shade in shades).hex()


def display(example: Any, pixels: int = _PICTURE, characters: int = _TEXT) -> dict[str, str]:
    """The ``picture`` or the ``text`` of a card; neither for ``None``."""
    if example is None:
        return {}
    if (picture := as_image(example)) is not None:
        picture.thumbnail((pixels, pixels))
        return {"picture": data_url(picture, "png" if max(picture.size) <= 64 else "jpeg")}
    if isinstance(example := as_tensor(example), Tensor):
        example = ", ".join(f"{value:.3g}" for value in example.flatten()[:_NUMBERS].tolist())
    text = str(example)
    return {"text": text if len(text) <= characters else f"{text[:characters]}…"}


def as_tensor(example: Any) -> Any:
    """An array of numbers as a tensor on the CPU, and anything else as it is."""
    if isinstance(example, np.ndarray) and example.dtype.kind in "fiub":
        return torch.from_numpy(example.copy())
    return example.detach().cpu() if isinstance(example, Tensor) else example


def as_image(example: Any) -> Image.Image | None:
    """An RGB copy, if the example is a picture."""
    if isinstance(example := as_tensor(example), Tensor) and example.ndim in (2, 3) and example.numel():
        example = _as_picture(example)
    if not isinstance(example, Image.Image):
        return None
    if example.mode.startswith(("I", "F")):
        example = _as_picture(torch.from_numpy(np.array(example, np.float32)))
    return example.convert("RGB")


def data_url(picture: Image.Image, kind: str, **options: Any) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _as_picture(pixels: Tensor) -> Image.Image:
    if pixels.ndim == 3:
        pixels = pixels.permute(1, 2, 0) if len(pixels) in (1, 3, 4) else pixels
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != torch.uint8:
        pixels = pixels.float().nan_to_num()
        pixels = (255 * (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-12)).byte()
    return Image.fromarray(pixels.contiguous().numpy())
