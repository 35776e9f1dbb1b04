"""Finding the class scores and the labels of a step that has no gradient, and so no graph to follow."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._lightning.capture._calls import EvaluationRecorder, LossCall, StepScored
from lightning_noisy._lightning.capture._discovery import (
    fits_grid,
    is_mixture,
    is_whole_loss_in_pieces,
    of_one_kind,
    rank,
)
from lightning_noisy._lightning.capture._grids import Grids
from lightning_noisy.core import PASS_UNPACK, LayerHook, class_axis, find_logits, tensors_in, without_channel

# How many of a step's last outputs may be its logits. Keeping all would cost as much memory as training.
_LAST_OUTPUTS = 8


class Reading(NamedTuple):
    """What a step made of a batch, on the CPU.

    Attributes:
        scores: Logits or probabilities, with the classes last: ``[B, C]``, or ``[B, *positions, C]``.
        labels: ``[B]`` or ``[B, *positions]``; or ``[B, C]`` for tags and soft labels.
        size: The batch's length.
        rows: Which of its rows these are.
    """

    scores: Tensor
    labels: Tensor
    size: int
    rows: Tensor


class OutputReader:
    """Reads the loss that scores the batch's labels; or, if the step calls none, the last output that can be logits.

    The first batch is recorded whole, and shows where to look in the others.

    Args:
        module: Whose steps are read.
        heads: The submodules that give the logits, if they are known. Several are averaged.
        reads_losses: Whether a loss may say what the logits and labels are.
        stops: Whether a step may be broken off at that loss.

    Attributes:
        mixes: Whether the first step scored a mixture of labels.
        guessed: Whether nothing but its shape shows that the output is logits.
    """

    def __init__(
        self, module: nn.Module, heads: Sequence[nn.Module] = (), reads_losses: bool = True, stops: bool = False
    ) -> None:
        self._module = module
        self._heads = list(heads)
        self._reads_losses = reads_losses
        self._stops = stops
        self._recorder = EvaluationRecorder()
        self._hook = LayerHook(self._on_output)
        self._grids = Grids()
        self._found = self.mixes = self.guessed = False
        self._call: int | None = None
        self._trigger: nn.Module | None = None
        self._paused: nn.Module | None = None
        # The submodule that gives the logits, or None for the step's own result; and their place in its output.
        self._place: tuple[nn.Module | None, int] | None = None
        self._returned: list[nn.Module] = []
        self._features: list[Tensor] = []
        self._outputs: deque[tuple[nn.Module | None, Any]] = deque(maxlen=_LAST_OUTPUTS)

    def run(self, step: Callable[[], Any], labels: Tensor | None, is_forward: bool = False) -> Any:
        """Run a step and return its result. That of a forward pass is the first place to look for logits."""
        recorder = self._recorder
        self._clear()
        recorder.labels = labels
        recorder.checks = not self._found
        layers = {self._trigger, self._place and self._place[0], *self._heads}
        self._hook.attach([layer for layer in layers if layer is not None] if self._found else self._module.modules())
        # Under the recorder these would leave their fast path, whose outputs at the padding are different.
        encoders = [] if self._found else [m for m in self._module.modules() if isinstance(m, nn.TransformerEncoder)]
        pauses = [encoder.register_forward_pre_hook(self._pause) for encoder in encoders]
        result = None
        try:
            if self._reads_losses and (not self._found or (self._call is not None and self._trigger is None)):
                recorder.start()
            result = step()
        except StepScored:
            pass
        except Exception:
            # What follows the loss may need a Trainer or a gradient, and the later steps end before it.
            if self._found or not self._stops or not recorder.calls:
                raise
        finally:
            recorder.stop()
            self._hook.detach()
            for pause in pauses:
                pause.remove()
        # A bare tensor from a step may be anything, such as each row's loss.
        if is_forward or not self._outputs or (not isinstance(result, Tensor) and find_logits(result) is not None):
            self._outputs.append((None, result))
        return result

    def read(self, batch: Any, labels: Tensor | None, size: int | None) -> Reading | None:
        """After :meth:`run`, on a batch of ``size`` examples. ``None`` if a later step left its loss out."""
        try:
            if not self._found:
                self._search(batch, labels, size)
            if self._call is None:
                assert self._place is not None
                if labels is None:
                    raise ValueError(f"A batch has no labels. {PASS_UNPACK}")
                return _of_output(self._logits(*self._place), labels)
            calls = self._recorder.calls
            return self._of_call(calls[self._call], labels, size) if self._call < len(calls) else None
        finally:
            self._clear()

    def _clear(self) -> None:
        self._recorder.clear()
        self._recorder.time = 0
        self._returned, self._features = [], []
        self._outputs.clear()

    def _pause(self, layer: nn.Module, inputs: Any) -> None:
        self._paused = layer if self._recorder.stop() else self._paused

    def _on_output(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if not self._found:
            self._returned.append(layer)
            self._recorder.time = len(self._returned)
            self._recorder.forget_views()
            if isinstance(layer, nn.Linear) and inputs and inputs[0].ndim == 2:
                self._features.append(inputs[0])
        if layer in self._heads or (not self._heads and any(tensor.ndim for tensor in _scores_in(output))):
            self._outputs.append((layer, output))
        if layer is self._trigger or (layer is self._paused and not self._found):
            self._recorder.start()

    def _search(self, batch: Any, labels: Tensor | None, size: int | None) -> None:
        calls = self._recorder.calls
        if (call := self._choose_call(batch, labels, size)) is not None:
            self._call = calls.index(call)
            first = min(other.time for other in calls)
            self._trigger = self._returned[first - 1] if first else None
            self._recorder.limit = self._call + 1 if self._stops else None
        elif labels is None:
            raise ValueError(f"The batches have no labels that could be found. {PASS_UNPACK}")
        else:
            self._place = self._choose_output(labels)
            self.guessed = not self._heads
        self._found = True

    def _choose_call(self, batch: Any, labels: Tensor | None, size: int | None) -> LossCall | None:
        # Under a margin such as ArcFace's the labels enter the logits, and the network's own output is wanted.
        calls = [call for call in self._recorder.calls if not self._recorder.is_from_labels(call.input)]
        if self._heads:
            outputs = [tensor for _, output in self._outputs for tensor in _scores_in(output)]
            same = [call for call in calls if any(call.source is tensor for tensor in outputs)]
            calls = same or [call for call in calls if any(call.source.shape == tensor.shape for tensor in outputs)]
        groups = of_one_kind([[call] for call in calls], batch, labels)
        if not groups or is_whole_loss_in_pieces(groups, labels):
            return None
        (call,) = best = max(groups, key=lambda group: rank(group, batch, labels))
        assert call.target is not None
        surely = rank(best, batch, labels)
        is_soft = surely < 2 and not call.hard and bool((call.target != call.target.round()).any())
        together = [other for other in calls if other.hard and other.source is call.source]
        self.mixes = is_soft or (len(together) > 1 and is_mixture(together, batch))
        return None if surely < 0 or is_soft or self._of_call(call, labels, size) is None else call

    def _choose_output(self, labels: Tensor) -> tuple[nn.Module | None, int]:
        shapes = []
        for layer, output in reversed(self._outputs):
            for place, tensor in enumerate(_scores_in(output)):
                shapes.append(tuple(tensor.shape))
                is_other = self._recorder.is_from_labels(tensor) or any(tensor is other for other in self._features)
                if not is_other and _fits(tensor, labels):
                    return layer, place
            if layer is None and shapes:
                break
        raise ValueError(
            f"The labels have shape {tuple(labels.shape)}, and no output has class scores for them"
            f"{f' (the last has shape {shapes[0]})' if shapes else ''}. {PASS_UNPACK[:-1]}; or logits=, the name of "
            "the submodule that gives the scores."
        )

    def _logits(self, layer: nn.Module | None, place: int) -> Tensor:
        outputs = dict(self._outputs)
        each = [_scores_in(outputs[head])[place] for head in self._heads or (layer,)]
        return each[0] if len(each) == 1 else torch.stack(each).mean(0)

    def _of_call(self, call: LossCall, labels: Tensor | None, size: int | None) -> Reading | None:
        assert call.target is not None
        if call.yes_no and call.source.ndim == call.input.ndim:
            _refuse_several_masks(call.input)
        target = call.target.where(call.target != call.ignore_index, NO_LABEL) if call.hard else call.target
        # Several views of each example repeat its one label.
        has_one = labels is not None and labels.numel() == len(labels) and not call.has_grid
        if not has_one and (positions := self._grids.find(call, labels, size)) is not None:
            scores = call.input.reshape(-1, 1) if call.yes_no else call.rows(call.input)
            target = target.flatten().round() if call.hard or call.yes_no else call.rows(target).argmax(1)
            # A position that the loss left out gets zeros, which thus become "no label".
            return _reading(positions.grid(scores), positions.grid(target.long() - NO_LABEL) + NO_LABEL)
        chosen = call.chosen
        if chosen is None or chosen.shape is None or (size not in (None, chosen.shape[0]) and size == len(target)):
            return _reading(call.input, target) if size in (None, len(target)) and not call.has_grid else None
        rows = torch.arange(chosen.shape[0], device=target.device)
        for index in chosen.indices:
            if getattr(index, "ndim", 1) > 1:
                return None
            rows = rows[index]
        return _reading(call.input, target)._replace(size=chosen.shape[0], rows=rows.cpu())


def _scores_in(output: Any) -> list[Tensor]:
    logits = find_logits(output)
    tensors = tensors_in(output) if logits is None else [logits]
    return [tensor for tensor in tensors if tensor.is_floating_point() and not tensor.is_nested]


def _fits(scores: Tensor, labels: Tensor) -> bool:
    if fits_grid(scores, labels):
        return True
    # A convolution leaves its logits as [B, C, 1, 1], and squeeze() leaves those of one example as [C].
    is_flat = sum(length > 1 for length in scores.shape[1:]) <= 1
    has_rows = scores.shape[:1] == labels.shape[:1] or (len(labels) == 1 and scores.ndim < 2)
    return is_flat and has_rows and labels.numel() in (len(labels), scores.numel())


def _of_output(scores: Tensor, labels: Tensor) -> Reading:
    if fits_grid(scores, labels):
        labels = without_channel(labels)
        if (axis := class_axis(scores.shape, tuple(labels.shape))) is None:
            _refuse_several_masks(scores)
        return _reading(scores[..., None] if axis is None else scores.movedim(axis, -1), labels)
    if not _fits(scores, labels):
        raise ValueError(f"The output has shape {tuple(scores.shape)}, and the labels {tuple(labels.shape)}.")
    return _reading(scores.reshape(len(labels), -1), labels)


def _refuse_several_masks(scores: Tensor) -> None:
    if scores.ndim > 3 and scores.shape[1] > 1:
        raise ValueError(
            f"Each picture has {scores.shape[1]} masks, and an audit needs one class for each pixel. If they never "
            "overlap, give it their argmax over the channels, with a class for the background."
        )


def _reading(scores: Tensor, labels: Tensor) -> Reading:
    if scores.ndim <= 2:
        scores = scores[:, None] if scores.ndim == 1 else scores
        labels = labels.reshape(scores.shape if labels.numel() > len(scores) else -1)
    # Copies, since the step may use its tensors again.
    scores = scores.detach().to("cpu", torch.float32, copy=True)
    return Reading(scores, labels.detach().to("cpu", copy=True), len(scores), torch.arange(len(scores)))
