"""An example as the report shows it: a small picture, or text."""

import base64
import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_PICTURE = (384, 384)
_TEXT, _NUMBERS = 20_000, 1000


def display(example: Any) -> dict[str, str]:
    if isinstance(example, np.ndarray) and example.dtype.kind in "fiub":
        example = torch.from_numpy(example.copy())
    if isinstance(example, Tensor):
        pixels = example.detach().cpu()
        if pixels.ndim not in (2, 3) or not pixels.numel():
            return {"text": ", ".join(f"{value:.3g}" for value in pixels.flatten()[:_NUMBERS].tolist())}
        example = _as_picture(pixels)
    if not isinstance(example, Image.Image):
        text = str(example)
        return {} if example is None else {"text": text if len(text) <= _TEXT else f"{text[:_TEXT]}…"}
    if example.mode.startswith(("I", "F")):
        example = _as_picture(torch.from_numpy(np.array(example, np.float32)))
    picture, buffer = example.convert("RGB"), io.BytesIO()
    picture.thumbnail(_PICTURE)
    kind = "png" if max(picture.size) <= 64 else "jpeg"
    picture.save(buffer, kind)
    return {"picture": f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"}


def _as_picture(pixels: Tensor) -> Image.Image:
    if pixels.ndim == 3:
        pixels = pixels.permute(1, 2, 0) if len(pixels) in (1, 3, 4) else pixels
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != torch.uint8:
        pixels = pixels.float().nan_to_num()
        pixels = (255 * (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-12)).byte()
    return Image.fromarray(pixels.contiguous().numpy())
