"""Reading a network's features with forward hooks."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisy.core._network import LayerHook, call_network, find_submodule
from lightning_noisy.losses import full_precision


class _Call(NamedTuple):
    layer: nn.Module
    features: Any
    output: Any


class FeatureReader:
    """Reads a network's features: the output of the submodule named, or else the input of the last linear layer.

    Args:
        module: The network, or a module that holds it.
        name: The submodule's dotted name.
    """

    _remedy = "Pass features=,"

    def __init__(self, module: nn.Module, name: str | None = None) -> None:
        self._named = name is not None
        self._layers: list[nn.Module] = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        if name is not None:
            self._layers = [find_submodule(module, name, "features")]
        if not self._layers:
            raise ValueError(
                f"{type(module).__name__} has no linear layer, whose input would be its features. "
                f"{self._remedy} the name of the submodule that gives them."
            )
        self._hook = LayerHook(self._record)
        self._calls: deque[_Call] | list[_Call] = []

    def __call__(self, forward_fn: Callable[[Any], Any], inputs: Any) -> tuple[Tensor, Tensor]:
        """Run ``forward_fn`` on a batch, and return the logits and the flattened features."""
        calls: deque[_Call] = deque(maxlen=1)
        self._calls = calls
        self._attach()
        try:
            # A hook added after compilation would never fire.
            with torch.compiler.set_stance("force_eager"):
                logits = full_precision(call_network(forward_fn, inputs))
        finally:
            self._detach()
        return logits, _rows(calls[0].features if calls else None, logits, self._remedy)

    def _attach(self) -> None:
        self._hook.attach(self._layers)

    def _detach(self) -> None:
        self._hook.detach()
        self._calls = []

    def _record(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self._calls.append(_Call(layer, output if self._named else next(iter(inputs), None), output))


class StepFeatures(FeatureReader):
    """Reads the features of each step. With several heads, the autograd graph says which gave the logits."""

    _remedy = "Set needs_features to"

    def take(self, logits: list[Tensor]) -> list[Tensor]:
        """The features behind each network's logits."""
        calls = [self._source(own) for own in logits]
        features = [_rows(call and call.features, own, self._remedy) for call, own in zip(calls, logits, strict=True)]
        # The other layers' inputs would be held for nothing, and undo activation checkpointing.
        self._layers = [call.layer for call in calls if call]
        self._calls.clear()
        return features

    def _record(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if torch.is_grad_enabled():
            super()._record(layer, inputs, output)

    def _source(self, logits: Tensor) -> _Call | None:
        if call := next((call for call in self._calls if call.output is logits), None):
            return call
        # Under a cosine head, the nearest linear layer gives the features and not the logits. One score becomes two.
        sizes = (logits.numel(), len(logits) if logits.shape[1:] == (2,) else None)
        calls = (call for call in self._calls if isinstance(call.output, Tensor))
        by_node = {call.output.grad_fn: call for call in calls if self._named or call.output.numel() in sizes}
        queue, seen = deque([logits.grad_fn]), set()
        while queue:
            if (node := queue.popleft()) is not None and node not in seen:
                if node in by_node:
                    return by_node[node]
                seen.add(node)
                queue.extend(following for following, _ in node.next_functions)
        # A frozen submodule is not in the graph.
        return self._calls[0] if self._named and len(self._calls) == 1 and None in by_node else None


def _rows(features: Any, logits: Tensor, remedy: str) -> Tensor:
    if not isinstance(features, Tensor) or len(features) != len(logits):
        raise ValueError(
            f"The forward pass gave no features with a row for each example. {remedy} the name of a "
            "submodule that it calls once and that returns them as one tensor."
        )
    return features.reshape(len(logits), -1).to(torch.promote_types(logits.dtype, torch.float32))
