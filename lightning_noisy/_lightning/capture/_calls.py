"""Recording the loss functions that a user's ``training_step`` calls, without changing what they compute."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from lightning_noisy._checks import NO_LABEL, check_labels
from lightning_noisy.core import BaseLoss, tensors_in
from lightning_noisy.losses import as_distribution, full_precision

# What each function's first argument is: a row of logits, log-odds of "yes", or probabilities of "yes".
_FORMS: dict[Any, str] = {
    F.cross_entropy: "logits",
    F.nll_loss: "log-probabilities",
    F.binary_cross_entropy_with_logits: "scores",
    F.binary_cross_entropy: "probabilities",
}
_PARAMETERS = {function: list(inspect.signature(function).parameters) for function in _FORMS}
_LOG_SOFTMAX = {F.log_softmax, torch.log_softmax, Tensor.log_softmax}
_VIEWS = ("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone")
_CASTS = ("to", "type", "type_as", "float", "double", "long", "int")
_KEEPS_ENTRIES = {getattr(Tensor, name) for name in _VIEWS + _CASTS} | {torch.squeeze, torch.flatten, torch.unsqueeze}


class Origin(NamedTuple):
    """Where a tensor's entries came from, before any view or cast.

    Attributes:
        tensor: The earliest tensor with the same entries.
        shape: If that was made by choosing rows of another tensor, the other's shape.
        indices: The choices, in order.
        time: When the first of them was made.
        of_labels: Whether the other tensor held labels, not logits.
    """

    tensor: Tensor
    shape: torch.Size | None = None
    indices: tuple[Any, ...] = ()
    time: int = 0
    of_labels: bool = False


@dataclass(eq=False)
class LossCall:
    """One call of a loss function; or of ``log_softmax``, with no target, from which a loss is written by hand.

    Attributes:
        source: The network's output that it scored, before any view or cast.
        chosen: The rows of the batch that it scored, if not all.
        node: Its result's node in the autograd graph.
        time: When it was made, or its rows were chosen.
        version: Of ``source``, which tells whether that has since been changed in place.
        axis: That of the classes in ``input``, if it has more than two.
        slope: In the backward pass, the gradient of the whole loss with respect to its result.
    """

    form: str
    input: Tensor
    source: Tensor
    target: Tensor | None = None
    chosen: Origin | None = None
    node: Any = None
    weight: Tensor | None = None
    pos_weight: Tensor | None = None
    label_smoothing: float = 0.0
    ignore_index: int = NO_LABEL
    reduction: str = "mean"
    time: int = 0
    version: int = 0
    slope: Tensor | None = None
    axis: int = 1

    @property
    def yes_no(self) -> bool:
        return self.form in ("scores", "probabilities")

    @property
    def hard(self) -> bool:
        """Whether the target is a class number for each row."""
        return self.target is not None and not self.target.is_floating_point() and not self.yes_no

    @property
    def scores_mask(self) -> bool:
        """Whether the yes-or-no entries are tokens or pixels, and not an example's tags."""
        shape = self.source.shape if self.chosen is None or self.chosen.shape is None else self.chosen.shape
        return self.yes_no and (self.input.ndim > 2 or (len(shape) > 3 and shape[1] == 1 < shape[1:].numel()))

    @property
    def has_grid(self) -> bool:
        """Whether the call's own shapes show tokens or pixels."""
        return self.scores_mask or self.input.ndim > 2

    @property
    def num_rows(self) -> int:
        return self.input.numel() // (1 if self.yes_no else self.input.shape[self.axis])

    def rows(self, values: Tensor) -> Tensor:
        """Values for each class, shaped as the input, as ``[rows, classes]``."""
        return values if values.ndim <= 2 else values.movedim(self.axis, -1).flatten(0, -2)

    def logits(self, values: Tensor) -> Tensor:
        """Values shaped as the input, as ``[rows, classes]`` logits. Each yes-or-no entry is a row of two."""
        values = full_precision(values)
        if not self.yes_no:
            return self.rows(values)
        scores = values.logit(1e-7) if self.form == "probabilities" else values
        return F.pad(scores.reshape(-1, 1), (1, 0))

    def source_gradient(self, gradient: Tensor) -> Tensor:
        """From a gradient with respect to :meth:`logits`."""
        if self.yes_no:
            gradient = gradient[:, 1]
        elif self.input.ndim > 2:
            gradient = gradient.reshape(self.input.movedim(self.axis, -1).shape).movedim(-1, self.axis)
        if self.form == "probabilities":
            probs = full_precision(self.input.detach()).flatten().clamp(1e-7, 1 - 1e-7)
            gradient = gradient / (probs * (1 - probs))
        return gradient.reshape(self.source.shape).to(self.source.dtype)

    def base_loss(self) -> BaseLoss:
        """That of a cross-entropy against class numbers."""
        return BaseLoss(None, self.weight, self.label_smoothing, self.reduction == "mean")

    def class_weights(self) -> Tensor | None:
        """``[classes]``, or ``[rows, 2]`` for yes-or-no entries."""
        if not self.yes_no:
            return self.weight
        if self.pos_weight is None:
            return None
        return F.pad(full_precision(self.pos_weight).expand(self.input.shape).reshape(-1, 1), (1, 0), value=1.0)

    def label_weights(self, logits: Tensor) -> Tensor:
        """``[rows, classes]``: the factor on each ``-log p`` in the whole loss, apart from class weights."""
        slope = logits.new_ones(()) if self.slope is None else self.slope.to(logits.dtype)
        if self.target is None:
            return -self.rows(slope)
        total: Any = len(logits)
        if self.yes_no:
            yes = self.target.detach().reshape(-1, 1).to(logits.dtype)
            weights = torch.cat([1 - yes, yes], 1)
            if self.weight is not None:
                weights = weights * self.weight.detach().expand(self.input.shape).reshape(-1, 1)
        else:
            labelled = self.target != self.ignore_index
            smoothing = self.label_smoothing
            given = self.target * labelled if self.hard else self.rows(self.target.detach()).to(logits.dtype)
            weights = (1 - smoothing) * as_distribution(given, logits) + smoothing / logits.shape[1]
            if self.hard:
                weights = weights * labelled[:, None]
                total = (labelled if self.weight is None else labelled * self.weight[given]).sum().clamp_min(1e-12)
        return weights * (slope.reshape(-1, 1) / (total if self.reduction == "mean" else 1))


class LossCallRecorder(TorchFunctionMode):
    """Sees every torch function between :meth:`start` and :meth:`stop_all`. Compiled code is not seen.

    Attributes:
        calls: Those of the step so far.
        labels: The batch's labels, rows of which may be chosen by number.
        time: A clock that its owner advances.
        met_compiler: Whether compiled code has been run while it, or the hook that starts it, was on.
        checks: Whether to check the labels, which waits for the device, and to follow what is computed from them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[LossCall] = []
        self.labels: Any = None
        self.time = 0
        self.checks = self.met_compiler = False
        self._origins: dict[int, tuple[Tensor, Origin]] = {}
        self._from_labels: dict[int, Tensor] = {}
        self._entered: list[Any] = []

    def start(self, eager: bool = False) -> None:
        if not self._entered:
            self._entered = [torch.compiler.set_stance("force_eager"), self] if eager else [self]
            for context in self._entered:
                context.__enter__()

    def stop(self) -> bool:
        """Returns whether it had been started."""
        started = bool(self._entered)
        while self._entered:
            self._entered.pop().__exit__(None, None, None)
        return started

    @staticmethod
    def stop_all() -> None:
        """Each head of a module has a recorder, and they must be left in order."""
        while isinstance(top := _get_current_function_mode(), LossCallRecorder):
            if not top.stop():
                break

    def clear(self) -> None:
        self.calls = []
        self.labels = None
        self._origins = {}
        self._from_labels = {}

    def sees_labels(self, call: LossCall) -> bool:
        """Whether the labels entered the call's logits, as they do under a margin."""
        alike = (tensor for tensor in self._from_labels.values() if tensor.shape == call.input.shape)
        return any(reaches(call.input.grad_fn, tensor.grad_fn) for tensor in alike)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            self.met_compiler = True
            return func(*args, **kwargs)
        if func in _FORMS:
            return self._loss(func, dict(zip(_PARAMETERS[func], args, strict=False)) | kwargs)
        result = func(*args, **kwargs)
        if self.checks:
            self._follow_labels(func, args, args[0] if func is Tensor.__setitem__ else result)
        if not args or not isinstance(args[0], Tensor):
            return result
        if func in _KEEPS_ENTRIES and isinstance(result, Tensor):
            self._origins[id(result)] = result, self._origin(args[0])
        elif func is Tensor.__getitem__:
            self._choice(args[0], args[1], result)
        elif func in _LOG_SOFTMAX and result.ndim == 2 and (args[1] if args[1:] else kwargs.get("dim")) not in (0, -2):
            origin = self._origin(args[0])
            self._origins[id(result)] = result, origin._replace(tensor=result)
            self._add(LossCall("logits", args[0], origin.tensor, chosen=origin), result)
        return result

    def _follow_labels(self, func: Any, args: tuple[Any, ...], result: Any) -> None:
        # Indexing, views and casts take values from their first argument only. We stop following the labels at a linear
        # layer, or once they are part of a tensor with a gradient.
        sources = args[:1] if func is Tensor.__getitem__ or func in _KEEPS_ENTRIES else args
        if (
            isinstance(result, Tensor)
            and func is not F.linear
            and any(
                source is self.labels or (id(source) in self._from_labels and not source.requires_grad)
                for source in tensors_in(sources)
            )
        ):
            self._from_labels[id(result)] = result

    def _origin(self, tensor: Tensor) -> Origin:
        return self._origins[id(tensor)][1] if id(tensor) in self._origins else Origin(tensor)

    def _choice(self, tensor: Tensor, index: Any, result: Tensor) -> None:
        index = index[0] if isinstance(index, tuple) and index else index
        origin = self._origin(tensor)
        if index is Ellipsis or (isinstance(index, slice) and index == slice(None)):
            self._origins[id(result)] = result, origin._replace(tensor=result)
        # Numbers that index anything but the labels may be a look-up, such as of a class's new number.
        elif isinstance(index, slice) or (
            isinstance(index, Tensor) and index.ndim and (index.dtype == torch.bool or origin.tensor is self.labels)
        ):
            shape, time = (origin.shape, origin.time) if origin.indices else (tensor.shape, self.time)
            self._origins[id(result)] = result, Origin(result, shape, (*origin.indices, index), time)

    def _loss(self, func: Callable[..., Any], given: dict[str, Any]) -> Any:
        values = given["input"]
        target = given["target"]
        form = _FORMS[func]
        options = {k: given[k] for k in ("weight", "pos_weight", "label_smoothing", "ignore_index") if k in given}
        of_values = self._origin(values)
        of_target = self._origin(target)
        chosen = of_target._replace(of_labels=True) if of_target.indices else of_values
        call = LossCall(form, values, of_values.tensor, target, chosen, **options)
        if call.hard and values.ndim > 2:
            call.target = target.flatten().long()
        if self.checks and call.hard and call.target is not None and values.ndim > 1:
            labels = torch.where(call.target == call.ignore_index, NO_LABEL, call.target)
            check_labels(labels, values.shape[1], "The batch's labels")
        result = func(**given)
        # The old arguments size_average and reduce override reduction.
        summed = given.get("size_average") is False or (
            given.get("reduction") == "sum" and not given.get("size_average")
        )
        call.reduction = "none" if result.ndim else "sum" if summed else "mean"
        if values.ndim > 1 or call.yes_no:
            self._add(call, result)
        return result

    def _add(self, call: LossCall, result: Tensor) -> None:
        call.chosen = call.chosen if call.chosen and call.chosen.indices else None
        call.time = call.chosen.time if call.chosen else self.time
        self._keep(call, result)

    def _keep(self, call: LossCall, result: Tensor) -> None:
        if result.requires_grad and call.source.requires_grad:
            call.node = result.grad_fn
            call.version = call.source._version
            self.calls.append(call)


class StepScored(BaseException):
    """Breaks off a step whose loss has been seen. A user's ``except Exception`` does not catch it."""


class EvaluationRecorder(LossCallRecorder):
    """For steps with no gradient.

    Attributes:
        limit: After so many calls it raises :class:`StepScored`.
    """

    limit: int | None = None

    def is_from_labels(self, tensor: Tensor) -> bool:
        return id(tensor) in self._from_labels

    def forget_views(self) -> None:
        """Let go of the activations, which a step with no gradient would have freed."""
        self._origins = {
            key: (tensor, origin)
            for key, (tensor, origin) in self._origins.items()
            if origin.indices or origin.tensor is self.labels
        }

    def _loss(self, func: Callable[..., Any], given: dict[str, Any]) -> Any:
        if given["target"].ndim or given.get("reduction") == "none":
            return super()._loss(func, given)
        # squeeze() has left a batch of one with no dimension for its rows.
        return super()._loss(func, given | {name: given[name][None] for name in ("input", "target")})

    def _keep(self, call: LossCall, result: Tensor) -> None:
        if call.target is not None:
            self.calls.append(call)
        if len(self.calls) == self.limit:
            raise StepScored


def reaches(start: Any, node: Any) -> bool:
    """Whether the gradient flows from one node of the autograd graph to another."""
    stack, seen = [start], set()
    while stack and node is not None:
        if (current := stack.pop()) is node:
            return True
        # Nodes are numbered as they are made, and none leads to a later one.
        if current is not None and current not in seen and current._sequence_nr() > node._sequence_nr():
            seen.add(current)
            stack.extend(following for following, _ in current.next_functions)
    return False
