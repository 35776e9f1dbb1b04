"""Reading a trained network at several depths. Its early layers still describe a row that its last have memorised."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_noisy.core._network import LayerHook
from lightning_noisy.estimation import folded

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_POOLS = (functional.adaptive_avg_pool1d, functional.adaptive_avg_pool2d, functional.adaptive_avg_pool3d)
# These only bound the cost. Many rows get narrower layers and then fewer, so as to stay near this many values in all.
_VALUES, _DEPTHS, _WIDTHS = 1 << 27, (3, 6), (64, 1024)


class LayerReader:
    """Reads what some of a network's linear and convolutional layers are given, averaged over the positions.

    The first batch chooses the layers, evenly from the first to be called to the last.

    Args:
        module: The network, or a module that holds it.
        num_rows: How many rows will be read, or 0 if that is not known.
    """

    def __init__(self, module: nn.Module, num_rows: int = 0) -> None:
        self._layers = [layer for layer in module.modules() if _has_matrix(layer)]
        self._hook = LayerHook(self._record)
        self._inputs: dict[nn.Module, Tensor] = {}
        self._room = _VALUES // max(num_rows, 1)
        self._width = 0
        # The order in which the first batch called the layers.
        self._turns: dict[nn.Module, int] = {}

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
        """After a forward pass on ``inputs``: a ``[B, d]`` tensor on the CPU for each depth.

        For texts, the first says which tokens each has, since word vectors can memorise too.
        """
        seen, self._inputs = self._inputs, {}
        if not self._width:
            self._choose(seen, batch_size)
        tokens, mask = _tokens(inputs, batch_size)
        views = [_pooled(layer, seen[layer], batch_size, mask, self._width) for layer in self._layers]
        if tokens is not None:
            bag = torch.zeros(batch_size, self._width, dtype=torch.float32, device=tokens.device)
            views.insert(0, functional.normalize(bag.scatter_(1, tokens.long() % self._width, 1.0)))
        # A copy, since the network may write over its activations.
        return [folded(view, self._width).to("cpu", copy=True) for view in views]

    def _choose(self, seen: dict[nn.Module, Tensor], batch_size: int) -> None:
        layers = [layer for layer, values in seen.items() if batch_size in values.shape[:2]]
        depths = min(max(self._room // (2 * _WIDTHS[0]), _DEPTHS[0]), _DEPTHS[1], len(layers))
        self._layers = [layers[round(place)] for place in torch.linspace(0, len(layers) - 1, depths).tolist()]
        self._width = min(max(self._room // max(depths, 1), _WIDTHS[0]), _WIDTHS[1])
        self._hook.attach(self._layers)

    def _record(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        values = next(iter(inputs), None)
        is_dense = isinstance(values, Tensor) and values.layout == torch.strided and not values.is_nested
        if values is not None and is_dense and values.is_floating_point() and values.ndim > 1:
            if not self._width:
                self._make_room(layer, values)
            self._inputs[layer] = values

    def _make_room(self, called: nn.Module, values: Tensor) -> None:
        """While choosing, hold only a few activations, evenly spaced: all of them would take training's memory."""
        # Layers that share an input, as an attention's three do, count once.
        self._inputs = {layer: held for layer, held in self._inputs.items() if held is not values}
        self._turns.setdefault(called, len(self._turns))
        if len(layers := list(self._inputs)) > 2 * _DEPTHS[1]:
            turns = [self._turns[layer] for layer in layers]
            crowded = min(range(1, len(layers) - 1), key=lambda place: turns[place + 1] - turns[place - 1])
            del self._inputs[layers[crowded]]


def _has_matrix(layer: nn.Module) -> bool:
    return any(isinstance(weight, nn.UninitializedParameter) or weight.ndim > 1 for weight in layer.parameters(False))


def _tokens(inputs: Any, batch_size: int) -> tuple[Tensor | None, Tensor | None]:
    """``[B, L]`` ids, and which are not padding. With no mask given, padding is the run of one id that ends a row."""
    given = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.ndim != 2 or len(ids) != batch_size:
        return None, None
    mask = (ids != ids[:, -1:]).flip(1).cumsum(1).flip(1) > 0 if mask is None else mask.bool()
    # How far a batch is padded must not show in its rows.
    return ids.where(mask, ids.gather(1, mask.int().argmax(1, keepdim=True))), mask


def _pooled(layer: nn.Module, values: Tensor, batch_size: int, mask: Tensor | None, width: int) -> Tensor:
    """A picture keeps a grid of averages, as fine as the width allows."""
    values = (values if len(values) == batch_size else values.transpose(0, 1)).float()
    if values.ndim == 2:
        return values
    if isinstance(layer, _CONVOLUTIONS):
        if values.ndim > 3 or mask is None:
            side = max(int((width / values.shape[1]) ** (1 / (values.ndim - 2)) + 1e-6), 1)
            return _POOLS[values.ndim - 3](values, side).flatten(1)
        values = values.mT
    values = values.flatten(1, -2)
    if mask is None or mask.shape != values.shape[:2]:
        return values.mean(1)
    weights = mask.to(values)
    return (weights[:, None] @ values)[:, 0] / weights.sum(1, keepdim=True).clamp_min(1)
