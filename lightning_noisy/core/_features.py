"""Reading a network's features with forward hooks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisy.core._graph import graph_nodes
from lightning_noisy.core._network import LayerHook, call_network, find_submodule
from lightning_noisy.losses import full_precision


class LayerCall(NamedTuple):
    """One call of a layer. ``input`` is its first argument, or ``None`` if that was passed by keyword."""

    layer: nn.Module
    input: Any
    output: Any


def linear_layers(module: nn.Module) -> list[nn.Module]:
    """The input of the last of these to be called is a network's features."""
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


class FeatureHook:
    """Keeps the latest call of some layers, between :meth:`attach` and :meth:`detach`.

    Args:
        training_only: Whether to ignore calls with no gradient, which are another network's, and those in compiled
            code, which would keep the hook after it is removed.
    """

    def __init__(self, training_only: bool = False) -> None:
        self._training_only = training_only
        self._hook = LayerHook(self._record)
        self.last: LayerCall | None = None

    def attach(self, layers: Iterable[nn.Module]) -> None:
        self._hook.attach(layers)

    def detach(self) -> None:
        self._hook.detach()
        self.last = None

    @contextmanager
    def attached(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """For a pass of our own. It runs uncompiled, since a hook added after compilation would never fire."""
        self.attach(layers)
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.detach()

    def _record(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if self._training_only and (torch.compiler.is_compiling() or not getattr(output, "requires_grad", False)):
            return
        self.last = LayerCall(layer, next(iter(inputs), None), output)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a LayerHook does nothing, and a method's copy in a spawned worker needs one that works.
        return FeatureHook, (self._training_only,)


class FeatureReader:
    """Reads a network's features: the output of the submodule named, or else the input of the last linear layer.

    Args:
        module: The network, or a module that holds it.
        name: The submodule's dotted name.
    """

    def __init__(self, module: nn.Module, name: str | None = None) -> None:
        self._source = _FeatureSource(module, name, "Pass features=,")
        self._hook = FeatureHook()

    def __call__(self, forward_fn: Callable[[Any], Any], inputs: Any) -> tuple[Tensor, Tensor]:
        """Run ``forward_fn`` on a batch, and return the logits and the flattened features."""
        with self._hook.attached(self._source.layers):
            logits = full_precision(call_network(forward_fn, inputs))
            return logits, self._source.rows(self._hook.last, logits)


class StepFeatures(FeatureHook):
    """Reads the features of each step. With several heads, the autograd graph says which gave the logits."""

    def __init__(self, module: nn.Module, name: str | None) -> None:
        super().__init__()
        self._source = _FeatureSource(module, name, "Set needs_features to")
        self._calls: list[LayerCall] = []

    def begin_step(self) -> None:
        self.attach(self._source.layers)

    def detach(self) -> None:
        super().detach()
        self._calls = []

    def take(self, each_logits: list[Tensor]) -> list[Tensor]:
        """The features behind each network's logits."""
        calls = [self._call_behind(logits) for logits in each_logits]
        features = [self._source.rows(call, logits) for call, logits in zip(calls, each_logits, strict=True)]
        # The other layers' inputs would be held for nothing, and undo activation checkpointing.
        self._source.layers = [call.layer for call in calls if call]
        self._calls.clear()
        return features

    def _record(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if torch.is_grad_enabled():
            self._calls.append(LayerCall(layer, next(iter(inputs), None), output))

    def _call_behind(self, logits: Tensor) -> LayerCall | None:
        if call := next((call for call in self._calls if call.output is logits), None):
            return call
        # Under a cosine head the nearest linear layer gives the features, not the logits, so the size must fit.
        # A single score for each example has been padded to two logits.
        sizes = (logits.numel(), len(logits) if logits.shape[1:] == (2,) else None)
        calls = (call for call in self._calls if isinstance(call.output, Tensor))
        by_node = {call.output.grad_fn: call for call in calls if self._source.named or call.output.numel() in sizes}
        for node in graph_nodes(logits.grad_fn):
            if node in by_node:
                return by_node[node]
        # A frozen submodule is not in the graph.
        return self._calls[0] if self._source.named and len(self._calls) == 1 and None in by_node else None


class _FeatureSource:
    """The layers that may give the features. ``remedy`` begins the advice if they do not."""

    def __init__(self, module: nn.Module, name: str | None, remedy: str) -> None:
        self.named = name is not None
        self.layers = linear_layers(module) if name is None else [find_submodule(module, name, "features")]
        self._remedy = remedy
        if not self.layers:
            raise ValueError(
                f"{type(module).__name__} has no linear layer, whose input would be its features. "
                f"{remedy} the name of the submodule that gives them."
            )

    def rows(self, call: LayerCall | None, logits: Tensor) -> Tensor:
        features = None if call is None else call.output if self.named else call.input
        if not isinstance(features, Tensor) or len(features) != len(logits):
            raise ValueError(
                f"The forward pass gave no features with a row for each example. {self._remedy} the name of a "
                "submodule that it calls once and that returns them as one tensor."
            )
        return features.reshape(len(logits), -1).to(torch.promote_types(logits.dtype, torch.float32))
