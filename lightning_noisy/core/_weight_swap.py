"""Leaving other weights in a module than the trained ones, until training goes on."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_noisy.core._network import copy_weights, load_weights
from lightning_noisy.core._part import ManagedPart, saved
from lightning_noisy.core._ranks import Ranks


class WeightSwap(ManagedPart):
    """Swaps other weights (the best, an average) into a module. The engine swaps them out before training goes on.

    Validation, checkpoints and the end of the fit see those, and a resumed fit continues from the trained ones.
    """

    trained: dict[str, Tensor] | None = saved("training")
    _left: int | None = None

    def swap_in(self, module: nn.Module, weights: Mapping[str, Tensor]) -> None:
        if self.trained is None:
            self.trained = copy_weights(module)
        load_weights(module, weights)

    def swap_out(self, module: nn.Module) -> None:
        load_weights(module, self.trained or {})
        self.trained = None

    def leave(self, module: nn.Module) -> None:
        """When a fit stops: note the weights that it leaves. Only the first call counts."""
        if self._left is None:
            self._left = _checksum(module)

    def was_overruled(self, module: nn.Module, ranks: Ranks) -> bool:
        """When a fit starts: whether the weights have changed since :meth:`leave`. If so, none are put back."""
        left, self._left = self._left, None
        if left is None:
            return False
        # DDP has just given every rank the first one's batch-norm statistics, so only that one can tell.
        if changed := bool(ranks.max(torch.tensor(int(not ranks.rank and _checksum(module) != left)).to(ranks.device))):
            self.trained = None
        return changed

    def reset(self) -> None:
        super().reset()
        self._left = None


def _checksum(module: nn.Module) -> int:
    total = 0
    for value in module.state_dict().values():
        if type(value) is Tensor and value.is_floating_point() and value.layout == torch.strided and not value.is_meta:
            total = zlib.crc32(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, total)
    return total
