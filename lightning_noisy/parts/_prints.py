"""A few numbers for each example's inputs, by which its copies are known where the inputs are too large to keep."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_noisy.estimation import folded

PRINT_WIDTH = 64
# Whole numbers below this are pixels, counts or categories, and larger ones are tokens.
_LEAST_TOKEN = 256
# A longer row of whole numbers is a recording or a picture.
_MOST_TOKENS = 4096
# Odd, and with no pattern in their bits (SplitMix64).
_MIXERS = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def prints_of(inputs: Any, size: int, device: torch.device) -> Tensor:
    """``[size, PRINT_WIDTH]``, and all 0 for inputs with no row for each example. Padding with 0 changes nothing."""
    if isinstance(inputs, Mapping) and torch.is_tensor(tokens := inputs.get("input_ids")):
        mask = inputs.get("attention_mask")
        inputs = tokens * mask.to(tokens) if torch.is_tensor(mask) and mask.shape == tokens.shape else tokens
    parts = (
        list(inputs.values()) if isinstance(inputs, Mapping) else inputs if type(inputs) in (tuple, list) else [inputs]
    )
    prints = torch.zeros(size, PRINT_WIDTH, dtype=torch.float32, device=device)
    if all(_has_rows(part, size) for part in parts):
        for place, part in enumerate(parts):
            prints += _print(part.detach().reshape(size, -1)).to(device).roll(place, 1)
    return prints


def _has_rows(values: Any, size: int) -> bool:
    dense = isinstance(values, Tensor) and values.layout == torch.strided and not values.is_nested
    return dense and not values.is_complex() and values.shape[:1] == (size,) and values.numel() > 0


def _print(values: Tensor) -> Tensor:
    numbers = folded(pad(values.float(), (0, -values.shape[1] % PRINT_WIDTH)), PRINT_WIDTH)
    if values.is_floating_point() or values.dtype.itemsize == 1 or values.shape[1] > _MOST_TOKENS:
        return numbers
    # Each pair of neighbouring tokens adds its own random signs, so an edited text stays near its original.
    mixed = values.long() * _MIXERS[0] + pad(values.long()[:, 1:], (0, 1))
    for mixer in _MIXERS[1:]:
        mixed = (mixed ^ (mixed >> 30)) * mixer
    octets = mixed.contiguous().view(torch.uint8).view(*mixed.shape, 8)
    ones = torch.cat([(octets >> bit & 1).sum(1, dtype=torch.int16) for bit in range(8)], 1)
    signs = (2 * ones - (mixed != 0).sum(1, keepdim=True)).float()
    return signs.where(values.amax(1, keepdim=True) >= _LEAST_TOKEN, numbers)
