"""Random orders and subsets that are the same every time and on every rank, and leave the global generator alone."""

import torch
from torch import Tensor


def shuffled(size: int) -> Tensor:
    """The positions in a random order."""
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))


def hashed_share(ids: Tensor, share: float) -> Tensor:
    """Marks about this share of the ids.

    Fibonacci hashing spreads any run of ids evenly, so no regular order of the dataset lines up with the choice.
    """
    return ids * 2654435769 % 2**32 < int(share * 2**32)
