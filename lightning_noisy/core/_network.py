"""Calling a network, finding its layers, and copying or redrawing its weights."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


class TakesInputsWhole:
    """Marks a module whose ``forward`` takes a dict of inputs as one argument, as those of this package do."""


def find_logits(output: Any) -> Tensor | None:
    """The tensor that a network returned, bare or under the name ``logits``."""
    if not isinstance(output, Tensor):
        output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return output if isinstance(output, Tensor) else None


def call_network(network: Callable[..., Any], inputs: Any) -> Tensor:
    """Run a network, passing a dict of inputs by keyword, and return its logits."""
    by_keyword = isinstance(inputs, Mapping) and not isinstance(network, TakesInputsWhole)
    output = network(**inputs) if by_keyword else network(inputs)
    logits = find_logits(output)
    if logits is None:
        raise TypeError(
            f"The network returned a {type(output).__name__}; it must return a tensor or have .logits. "
            "Wrap it in a module that returns the logits."
        )
    return logits


class LayerHook:
    """A forward hook that is on its layers only within a step, so that a network saved between steps has none.

    A copy made within a step gets one that does nothing, and does not take the fit with it.
    """

    def __init__(self, function: Callable[[nn.Module, Any, Any], None] | None) -> None:
        # One key for the whole fit, so that compiled code finds the same hooks at every step.
        self._function = function
        self._key = RemovableHandle(OrderedDict()).id
        self._layers: list[nn.Module] = []

    def attach(self, layers: Iterable[nn.Module]) -> None:
        self.detach()
        self._layers = [layer for layer in layers if not isinstance(layer, torch.jit.ScriptModule)]
        for layer in self._layers:
            layer._forward_hooks[self._key] = self

    def detach(self) -> None:
        while self._layers:
            self._layers.pop()._forward_hooks.pop(self._key, None)

    def __call__(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if self._function is not None:
            self._function(layer, inputs, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerHook, (None,)


def find_submodule(module: nn.Module, name: str, argument: str) -> nn.Module:
    """Look a submodule up by its dotted name, listing the choices if there is none."""
    try:
        return module.get_submodule(name)
    except AttributeError:
        names = [path for path, _ in module.named_modules() if path]
        near = [path for path in names if path.endswith(f".{name}")]
        shown = near or sorted(names, key=lambda path: path.count("."))[:30]
        raise ValueError(
            f"{argument} names {name!r}, which is not a submodule of {type(module).__name__}. "
            f"{'Did you mean' if near else 'Choose from'}: {', '.join(shown)}{'?' if near else '.'}"
        ) from None


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode, after which each submodule gets its own mode back."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


@contextmanager
def untouched(module: nn.Module) -> Iterator[None]:
    """Eval mode, on copies of the buffers and other attributes. The parameters are not copied."""
    states = [(layer, layer.training, dict(vars(layer))) for layer in module.modules()]
    try:
        for layer, _, state in states:
            vars(layer).update(_scratch_copy(state))
            # Not eval(), which some layers override to change their weights.
            layer.training = False
        yield
    finally:
        for layer, mode, state in states:
            layer.training = mode
            vars(layer).clear()
            vars(layer).update(state)


def _scratch_copy(value: Any) -> Any:
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.detach().clone()
    if type(value) in (dict, OrderedDict, defaultdict):
        value = copy.copy(value)
        value.update({key: _scratch_copy(item) for key, item in value.items()})
        return value
    return copy.copy(value) if type(value) in (list, set, deque) else value


def plain_precision(device: torch.device, default: torch.dtype) -> AbstractContextManager[None]:
    """Leave a Trainer's precision: the autocast of the mixed kinds, and the default dtype that the true kinds set."""
    is_plain = torch.get_default_dtype() == default and not torch.is_autocast_enabled(device.type)
    return nullcontext() if is_plain else _switched_precision(device, default)


@contextmanager
def _switched_precision(device: torch.device, default: torch.dtype) -> Iterator[None]:
    outer = torch.get_default_dtype()
    torch.set_default_dtype(default)
    try:
        with torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext():
            yield
    finally:
        torch.set_default_dtype(outer)


def parameters_of(parts: Iterable[nn.Module | nn.Parameter]) -> list[nn.Parameter]:
    """The distinct parameters of modules and bare parameters."""
    groups = (part.parameters() if isinstance(part, nn.Module) else [part] for part in parts)
    return list(dict.fromkeys(parameter for group in groups for parameter in group))


def _resetter(layer: nn.Module) -> Callable[[], Any] | None:
    # MultiheadAttention has only the private name.
    return getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)


def check_resettable(block: nn.Module, name: str, remedy: str) -> None:
    """Refuse a block with parameters that :func:`reset_block` would leave as they are."""
    for path, layer in block.named_modules(prefix=name):
        trainable = [key for key, value in layer.named_parameters(path, recurse=False) if value.requires_grad]
        if trainable and _resetter(layer) is None:
            raise ValueError(
                f"Cannot re-initialise {', '.join(trainable)}: {type(layer).__name__} has no reset_parameters(). "
                + remedy
            )


def reset_block(block: nn.Module) -> None:
    """Draw new weights in place, children first as at construction. Layers the user froze stay."""

    def reset(layer: nn.Module) -> None:
        parameters = list(layer.parameters(recurse=False))
        if (resetter := _resetter(layer)) and (not parameters or any(value.requires_grad for value in parameters)):
            resetter()

    block.apply(reset)


def fresh_copy(network: nn.Module, name: str, remedy: str) -> nn.Module:
    """A copy with newly drawn weights. ``name`` and ``remedy`` are for the error if some cannot be drawn."""
    check_resettable(network, name, remedy)
    reset_block(network := copy.deepcopy(network))
    return network


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """A copy of a module's parameters and buffers."""
    return {name: value.clone() for name, value in module.state_dict().items() if isinstance(value, Tensor)}


@torch.no_grad()
def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """``load_state_dict`` without its cost per tensor, unless the module's state is not its own tensors."""
    tensors = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    if weights and all(name in tensors and tensors[name].shape == value.shape for name, value in weights.items()):
        for names in by_dtype(weights):
            torch._foreach_copy_([tensors[name] for name in names], [weights[name] for name in names])
    elif unknown := module.load_state_dict(weights, strict=False).unexpected_keys:
        raise ValueError(
            f"A method keeps a copy of the weight {unknown[0]!r}, which {type(module).__name__} no longer has. Resume "
            "with the names that the checkpoint was saved with, or start a new fit from the weights alone."
        )


def by_dtype(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Names in groups that one fused operation can take."""
    groups: dict[torch.dtype, list[str]] = {}
    for name, value in tensors.items():
        groups.setdefault(value.dtype, []).append(name)
    return list(groups.values())
