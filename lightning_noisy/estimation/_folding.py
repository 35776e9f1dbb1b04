"""A random projection that needs no matrix."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad


def folded(values: Tensor, width: int) -> Tensor:
    """With at most ``width`` columns: the columns get random signs, and are summed in turn."""
    if values.shape[1] <= width:
        return values
    signed = values * _signs(values.shape[1], values.device)
    return pad(signed, (0, -values.shape[1] % width)).view(len(values), -1, width).sum(1)


@cache
def _signs(count: int, device: torch.device) -> Tensor:
    return (2 * torch.randint(2, (count,), generator=torch.Generator().manual_seed(0)) - 1).to(device, torch.float32)
