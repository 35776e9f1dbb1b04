"""Recording one ``training_step`` of a user's module, to find its logits and its cross-entropy."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_noisy._checks import NO_LABEL, check_labels
from lightning_noisy.core._network import find_logits, find_submodule
from lightning_noisy.losses import full_precision

STATE_THE_TERM = (
    "Pass classification_term=, a function from (logits, labels) to that part of your loss: "
    "our objective takes its place and the rest is kept."
)
_SIGNATURES: dict[Any, inspect.Signature] = {
    F.cross_entropy: inspect.signature(F.cross_entropy),
    F.nll_loss: inspect.signature(F.nll_loss),
}


@dataclass(eq=False)
class LossCall:
    """The arguments and result of one ``cross_entropy`` or ``nll_loss``."""

    logits: Tensor
    target: Tensor
    class_weights: Tensor | None
    smoothing: float
    ignore_index: int
    reduction: str
    is_nll: bool
    output: Tensor


class LossCallRecorder(TorchFunctionMode):
    """Active from construction until :meth:`close`, with compilation set aside so that it sees every call.

    Args:
        module: Whose submodules to record the outputs of.
        check: Whether to check the labels, which waits for the device.
    """

    def __init__(self, module: nn.Module, check: bool) -> None:
        super().__init__()
        self.calls: list[LossCall] = []
        self.outputs: list[tuple[nn.Module, Tensor]] = []
        self._check = check
        self._stack = ExitStack()
        for layer in module.modules():
            with suppress(RuntimeError):  # Scripted modules take no hooks.
                self._stack.callback(layer.register_forward_hook(self._record).remove)
        self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        self._stack.enter_context(self)

    def close(self) -> None:
        self._stack.close()

    def _record(self, layer: nn.Module, _: Any, output: Any) -> None:
        if (logits := find_logits(output)) is not None and logits.ndim == 2 and logits.requires_grad:
            self.outputs.append((layer, logits))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.cross_entropy and func is not F.nll_loss:
            return func(*args, **kwargs)
        bound = _SIGNATURES[func].bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        logits, target, ignored = given["input"], given["target"], given["ignore_index"]
        if self._check and logits.ndim == 2 and target.ndim == 1:
            check_labels(torch.where(target == ignored, NO_LABEL, target), logits.shape[1], "The batch's labels")
        output = func(*args, **kwargs)
        if logits.ndim == 2 and output.requires_grad:
            smoothing, reduction = given.get("label_smoothing", 0.0), given["reduction"]
            self.calls.append(
                LossCall(logits, target, given["weight"], smoothing, ignored, reduction, func is F.nll_loss, output)
            )
        return output


def find_classification(
    module: nn.Module, name: str | None, outputs: list[tuple[nn.Module, Tensor]], calls: list[LossCall], labels: Tensor
) -> tuple[tuple[nn.Module, Tensor] | None, LossCall | None, str | None]:
    """The submodule that gave the logits, the call that scored them, and what keeps that call from being replaced.

    One of the first two may be missing.
    """
    outputs = [(layer, logits) for layer, logits in outputs if len(logits) == len(labels)]
    if name is not None:
        named = find_submodule(module, name, "logits")
        outputs = [(layer, logits) for layer, logits in outputs if layer is named]
        calls = [call for call in calls if any(_same_logits(call.logits, logits) for _, logits in outputs)]
    call, obstacle = _choose_call(calls, labels)
    if call is not None:
        outputs = [(layer, logits) for layer, logits in outputs if _same_logits(call.logits, logits)]
    # The last to return is the outermost. Under DDP the root also "returns" training_step's result.
    outputs = sorted(
        (pair for pair in outputs if not _is_distribution(pair[1])), key=lambda pair: pair[0] is not module
    )
    if call is None and not outputs:
        raise ValueError(
            f"No submodule{f' named {name!r}' if name else ''} returned [batch, classes] "
            "logits in training_step. Pass logits=, the name of the submodule that gives them."
        )
    return outputs[-1] if outputs else None, call, obstacle


def _choose_call(calls: list[LossCall], labels: Tensor) -> tuple[LossCall | None, str | None]:
    """The call that scores the logits against the labels, and what keeps it from being replaced."""
    plain = [call for call in calls if call.target.ndim == 1]
    matching = [call for call in plain if torch.equal(call.target.long(), labels)]
    if plain and not matching:
        raise ValueError(
            "training_step's cross-entropy uses other labels than the batch's second item. "
            "Pass unpack=, a function from a batch to (inputs, labels) that gives the labels it uses."
        )
    matching = [call for call in matching if not call.is_nll or _is_distribution(call.logits.exp())]
    if not matching:
        return None, f"training_step's loss holds no cross-entropy on the batch's labels. {STATE_THE_TERM}"
    call = matching[0]
    if any(not _same_logits(call.logits, other.logits) for other in matching):
        raise ValueError(
            f"training_step takes cross-entropy of {len(matching)} different outputs. "
            "Pass logits=, the name of the submodule whose output is the prediction."
        )
    if any(other is not call and _same_logits(call.logits, other.logits) for other in calls):
        return call, f"training_step takes several cross-entropies of the same logits. {STATE_THE_TERM}"
    return call, None


def _same_logits(first: Tensor, second: Tensor) -> bool:
    """Whether one is the other, or the other after ``log_softmax``, a cast or a view."""
    if first is second:
        return True
    if first.shape != second.shape or not (_derives(first, second) or _derives(second, first)):
        return False
    tolerance = 8 * max(torch.finfo(first.dtype).eps, torch.finfo(second.dtype).eps)
    a, b = (full_precision(logits.detach()).log_softmax(1) for logits in (first, second))
    return torch.allclose(a, b.to(a.dtype), rtol=tolerance, atol=tolerance)


def _derives(later: Tensor, earlier: Tensor) -> bool:
    # Equal values are not enough: a learned temperature starts at 1.
    node: Any = later.grad_fn
    while node is not None and node is not earlier.grad_fn:
        if not node.name().startswith(("LogSoftmax", "ToCopy", "View", "Squeeze", "Unsqueeze", "Clone", "Alias")):
            return False
        node = node.next_functions[0][0]
    return node is not None


def _is_distribution(values: Tensor) -> bool:
    return bool((values >= 0).all() and ((values.float().sum(1) - 1).abs() < 2e-2).all())
