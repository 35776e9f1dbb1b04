"""Reading a trained network at several depths. Its early layers still describe a row that its last have memorised."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_noisy.core._network import LayerHook

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_POOLS = (functional.adaptive_avg_pool1d, functional.adaptive_avg_pool2d, functional.adaptive_avg_pool3d)
# These only bound the cost: how many depths are read, and how many values a picture's grid of averages may have.
_DEPTHS, _WIDTH = 6, 1024


class LayerReader:
    """Reads what some of a network's linear and convolutional layers are given, averaged over the positions.

    The first batch chooses the layers, evenly from the first to be called to the last.
    """

    def __init__(self, module: nn.Module) -> None:
        self._layers = [layer for layer in module.modules() if _has_matrix(layer)]
        self._hook = LayerHook(self._record)
        self._inputs: dict[nn.Module, Tensor] = {}
        self._has_chosen = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The pass runs uncompiled, since a hook added after compilation would never fire."""
        self._hook.attach(self._layers)
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._hook.detach()
            self._inputs = {}

    def take(self, batch_size: int, inputs: Any = None) -> list[Tensor]:
        """After a forward pass on ``inputs``: a ``[B, d]`` tensor on the CPU for each depth."""
        seen, self._inputs = self._inputs, {}
        mask = _token_mask(inputs)
        if not self._has_chosen:
            self._has_chosen = True
            # Layers that share an input, as an attention's three do, count once.
            distinct = {id(values): layer for layer, values in seen.items() if batch_size in values.shape[:2]}
            layers = list(distinct.values())
            places = torch.linspace(0, len(layers) - 1, min(_DEPTHS, len(layers))).round().long()
            self._layers = [layers[place] for place in places.tolist()]
            self._hook.attach(self._layers)
        return [_pooled(layer, seen[layer], batch_size, mask).cpu() for layer in self._layers]

    def _record(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        values = next(iter(inputs), None)
        if isinstance(values, Tensor) and values.is_floating_point() and values.ndim > 1 and not values.is_nested:
            self._inputs[layer] = values


def _has_matrix(layer: nn.Module) -> bool:
    return any(weight.ndim > 1 for weight in layer.parameters(recurse=False))


def _token_mask(inputs: Any) -> Tensor | None:
    """``[B, L]``: the tokens that are not padding. With no mask given, padding is the run of one id that ends a row."""
    if isinstance(inputs, Mapping):
        return inputs.get("attention_mask")
    if not isinstance(inputs, Tensor) or inputs.is_floating_point() or inputs.ndim != 2:
        return None
    return (inputs != inputs[:, -1:]).flip(1).cumsum(1).flip(1) > 0


def _pooled(layer: nn.Module, values: Tensor, batch_size: int, mask: Tensor | None) -> Tensor:
    values = (values if len(values) == batch_size else values.transpose(0, 1)).float()
    if values.ndim == 2:
        return values
    if isinstance(layer, _CONVOLUTIONS):
        if values.ndim > 3:
            side = max(int((_WIDTH / values.shape[1]) ** (1 / (values.ndim - 2))), 1)
            return _POOLS[values.ndim - 3](values, side).flatten(1)
        values = values.mT
    values = values.flatten(1, -2)
    if mask is None or mask.shape != values.shape[:2]:
        return values.mean(1)
    weights = mask.to(values)
    return (weights[:, None] @ values)[:, 0] / weights.sum(1, keepdim=True).clamp_min(1)
