"""Reading the logits of a user's unchanged module, and editing its loss before the backward pass.

The first step is recorded to learn which submodule gives the logits and how cross-entropy enters the loss. After
that a forward hook is enough, and only each epoch's first step is recorded again, in case the user's weights follow
a schedule. If they change from step to step, or no submodule returns the logits, every step is recorded.
"""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._lightning._discovery import STATE_THE_TERM, LossCall, LossCallRecorder, find_classification
from lightning_noisy._lightning._internals import is_compiled
from lightning_noisy.core import BaseLoss, Step
from lightning_noisy.core._engine import Engine
from lightning_noisy.core._network import find_logits
from lightning_noisy.losses import LossFunction, full_precision

_UNEVEN = f"training_step gives each example's cross-entropy a weight of its own. {STATE_THE_TERM}"


@dataclass(frozen=True)
class Term:
    """The classification term of a user's loss: ``scale`` times the mean of ``base``, or its sum if ``summed``."""

    base: BaseLoss = field(default_factory=BaseLoss)
    scale: Tensor | float = 1.0
    summed: Tensor | bool = False
    ignore_index: int = NO_LABEL
    # A term that the user stated as a function to a scalar, which can only be subtracted whole.
    whole: LossFunction | None = None

    @classmethod
    def measured(cls, call: LossCall, slope: Tensor) -> tuple[Self, Tensor]:
        """Read the term off a call and the loss's gradient with respect to its result.

        Also returns whether the rows were weighted unevenly, which a term cannot express.
        """
        base = BaseLoss(None, call.class_weights, call.smoothing, call.reduction == "mean")
        if call.reduction != "none":
            return cls(base, slope, call.reduction == "sum", call.ignore_index), slope.new_zeros((), dtype=torch.bool)
        labelled = call.target != call.ignore_index
        count = labelled.sum().clamp_min(1)
        mean = (slope * labelled).sum() / count
        uneven = (((slope - mean).abs() > 1e-3 * mean.abs()) & labelled).any()
        summed = ((mean - 1).abs() < 1e-4) & (count > 1)
        return cls(base, torch.where(summed, mean, mean * count), summed, call.ignore_index), uneven

    @classmethod
    def stated(cls, function: LossFunction, logits: Tensor, labels: Tensor) -> Self:
        """Build the term from the ``classification_term`` argument."""
        if isinstance(function, nn.CrossEntropyLoss):
            weights = None if function.weight is None else function.weight.to(logits.device)
            base = BaseLoss(None, weights, function.label_smoothing, function.reduction == "mean")
            return cls(base, 1.0, function.reduction == "sum", function.ignore_index)
        if function(logits.detach(), labels).ndim:
            return cls(BaseLoss(function))
        return cls(whole=function)

    def value(self, step: Step, labels: Tensor) -> Tensor:
        """As a mean, before ``scale``."""
        base = self.base
        if base.function is None and base.divide_by_class_weights:
            weights = None if base.class_weights is None else base.class_weights.to(step.logits.dtype)
            # With no label in the batch this is NaN with a zero gradient, as the user's own is.
            return F.cross_entropy(step.logits, labels, weights, label_smoothing=base.smoothing)
        labelled, losses, rows = labels != NO_LABEL, base(step.logits, step.labels), base._row_weights(step.labels)
        return torch.where(labelled, losses if rows is None else losses * rows, 0).sum() / labelled.sum().clamp_min(1)

    def equals(self, other: Self) -> bool:
        a, b = self.base.class_weights, other.base.class_weights
        return (
            (a is b or (a is not None and b is not None and torch.equal(a, b)))
            and self.base.smoothing == other.base.smoothing
            and math.isclose(float(self.scale), float(other.scale), rel_tol=1e-7)
        )


class _Place(NamedTuple):
    """The position of one among several things recorded in a step."""

    position: int
    total: int


class LossCapture:
    """Hands the logits of a user's ``training_step`` to the engine, and puts the objective in place of their term."""

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._trainer, self._engine, composition = trainer, engine, engine.composition
        self._name, self._stated = composition.option("logits"), composition.option("classification_term")
        self._measures = composition.edits_loss and self._stated is None
        self._term: Term | None = None
        self._ignore_index, self._missed = NO_LABEL, 0
        self._recorder: LossCallRecorder | None = None
        self._hook: Any = None
        self._captured: list[Tensor] = []
        self._output: _Place | None = None
        self._call: _Place | None = None
        self._found = self._confirmed = self._varies = self._new_epoch = self._warned = False
        self._uneven: Tensor | None = None

    def begin_step(self) -> None:
        self._captured.clear()
        remeasure = self._measures and self._call and (self._new_epoch or self._varies or not self._confirmed)
        if not self._found or remeasure or self._output is None:
            self._recorder = LossCallRecorder(self._trainer.lightning_module, check=not self._found)
        self._new_epoch = False
        if self._found and (self._varies or self._output is None) and not self._warned:
            self._warned = True
            if is_compiled(self._trainer.lightning_module):
                warnings.warn(
                    "Every training step has to be watched, and so runs without torch.compile. To avoid that, let "
                    "a submodule return the logits, and keep the factor on cross-entropy constant within an epoch.",
                    stacklevel=2,
                )

    def edit(self, loss: Tensor) -> None:
        """Run the methods' step, and change the loss in place. It arrives divided for accumulation and scaled."""
        engine, edits = self._engine, self._engine.composition.edits_loss
        if engine.batch is None or (engine.observed and not edits):
            return
        labels = engine.batch.labels
        if (logits := self._logits(loss, labels)) is None:
            self._missed += 1
            if self._missed > 10:
                raise RuntimeError(
                    "training_step keeps changing how often it calls its network or cross-entropy, so its logits "
                    "cannot be followed. Pass logits=, the name of a submodule called once in every step."
                )
            return
        with engine.without_autocast():
            step = engine.make_step([logits], BaseLoss() if self._term is None else self._term.base, self._ignore_index)
            # Across ranks even an untouched loss is replaced, to leave the padding out.
            if edits and (step.distributed or not self._keeps_term(step) or step._penalty is not None):
                change = self._change(loss, step, labels)
                loss.add_(self._as_lightning_scales(change).to(loss.dtype))

    def end_step(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
        self._recorder = None
        self._captured.clear()

    def end_epoch(self) -> None:
        self._new_epoch, self._missed = True, 0
        if self._uneven is not None and self._uneven:
            raise ValueError(_UNEVEN)

    def remove(self) -> None:
        self.end_step()
        if self._hook is not None:
            self._hook.remove()

    def _keeps_term(self, step: Step) -> bool:
        return step._keeps_loss and not self._engine.composition.finishers

    def _change(self, loss: Tensor, step: Step, labels: Tensor) -> Tensor:
        """What to add to the user's loss so that the objective stands in for the term."""
        term, finish = self._term, self._engine.finish_loss
        if term is None:
            return finish(step, step.objective(torch.zeros_like(step.logits[:, 0])))
        if not self._keeps_term(step) and self._is_only_the_term(loss, step, term):
            # Cutting the graph spares computing the term again, and going back through it twice.
            loss.detach_().zero_()
            return finish(step, step.objective()) * term.scale
        if self._ignore_index != NO_LABEL:
            labels = torch.where(labels == self._ignore_index, NO_LABEL, labels)
        if term.whole is not None:
            return finish(step, step.objective()) - term.whole(step.logits, labels)
        if not step.distributed and self._keeps_term(step):
            change = finish(step, step._objective.mean_penalty(step))
        else:
            change = finish(step, step.objective()) - term.value(step, labels)
        if term.summed is not False:
            change = change * (1 + term.summed * ((labels != NO_LABEL).sum() - 1))
        return change * term.scale

    def _is_only_the_term(self, loss: Tensor, step: Step, term: Term) -> bool:
        # A wrapper may have hooked the loss that passed through it.
        unwrapped = self._trainer.strategy.model is self._trainer.lightning_module and not step.distributed
        return unwrapped and self._measures and term.summed is False and _is_cross_entropy_of(loss, step.logits)

    def _as_lightning_scales(self, value: Tensor) -> Tensor:
        if self._trainer.accumulate_grad_batches > 1:
            value = value / self._trainer.accumulate_grad_batches
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return value if scaler is None else scaler.scale(value)

    def _logits(self, loss: Tensor, labels: Tensor) -> Tensor | None:
        """This step's logits; ``None`` if ``training_step`` changed unrecorded, and is to be recorded next step."""
        recorder, captured = self._recorder, list(self._captured)
        self.end_step()
        calls_changed = recorder is not None and self._call and len(recorder.calls) != self._call.total
        if not self._found or calls_changed or (self._output and len(captured) != self._output.total):
            self._found = False
            return None if recorder is None else self._discover(recorder, loss, labels)
        call = recorder.calls[self._call.position] if recorder is not None and self._call else None
        if call is not None and self._measures:
            self._remeasure(call, loss)
        if self._output is not None:
            return captured[self._output.position]
        return None if call is None else call.logits

    def _slope(self, call: LossCall, loss: Tensor) -> Tensor | None:
        """How much of the call's result is in the loss that ``training_step`` returned."""
        (slope,) = torch.autograd.grad(loss, call.output, retain_graph=True, allow_unused=True)
        if slope is None:
            return None
        slope = full_precision(slope)
        return slope / self._as_lightning_scales(slope.new_ones(()))

    def _remeasure(self, call: LossCall, loss: Tensor) -> None:
        slope, earlier = self._slope(call, loss), self._term
        self._term, uneven = Term.measured(call, torch.zeros_like(call.output) if slope is None else slope)
        self._uneven = uneven if self._uneven is None else self._uneven | uneven
        if not self._confirmed and earlier is not None:
            self._confirmed, self._varies = True, not earlier.equals(self._term)

    def _discover(self, recorder: LossCallRecorder, loss: Tensor, labels: Tensor) -> Tensor | None:
        calls = [call for call in recorder.calls if len(call.logits) == len(labels)]
        if self._measures:
            calls = [call for call in calls if self._slope(call, loss) is not None]
        module = self._trainer.lightning_module
        output, call, obstacle = find_classification(module, self._name, recorder.outputs, calls, labels)
        self._call = None if call is None else _Place(recorder.calls.index(call), len(recorder.calls))
        self.remove()
        self._output, logits = None, None if call is None else call.logits
        if output is not None:
            layer, logits = output
            returned = [own is logits for source, own in recorder.outputs if source is layer]
            self._output = _Place(returned.index(True), len(returned))
            self._hook = layer.register_forward_hook(self._capture)
        assert logits is not None
        if self._stated is not None:
            self._term = Term.stated(self._stated, logits, labels)
        elif self._measures:
            self._first_measure(call, loss, obstacle)
        if (source := self._term or call) is not None:
            self._ignore_index = source.ignore_index
        self._found = True
        return logits

    def _first_measure(self, call: LossCall | None, loss: Tensor, obstacle: str | None) -> None:
        self._term, self._uneven, self._confirmed = None, None, False
        if call is not None and obstacle is None:
            self._remeasure(call, loss)
            obstacle = _UNEVEN if self._uneven else None
        if obstacle is not None:
            if not self._engine.composition.only_penalties:
                raise ValueError(obstacle)
            # A penalty is simply added, whatever the rest of the loss is.
            self._term, self._uneven, self._measures = None, None, False

    def _capture(self, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        logits = output if isinstance(output, Tensor) else find_logits(output)
        if logits is not None and logits.ndim == 2 and logits.requires_grad:
            self._captured.append(logits)


def _is_cross_entropy_of(loss: Tensor, logits: Tensor) -> bool:
    """Whether the loss is one cross-entropy of these logits times constants, and nothing more."""
    node: Any = loss.grad_fn
    while node is not None and node.name() in ("DivBackward0", "MulBackward0") and node.next_functions[1][0] is None:
        node = node.next_functions[0][0]
    if node is None or node.name() != "NllLossBackward0":
        return False
    node = node.next_functions[0][0]
    if node is not logits.grad_fn and node.name() == "LogSoftmaxBackward0":
        node = node.next_functions[0][0]
    return node is logits.grad_fn
