"""Choosing, from one recorded step, which of a module's losses classifies the batch. This waits for the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisy._lightning.capture._calls import LossCall, reaches
from lightning_noisy.core import class_axis, tensors_in, without_channel
from lightning_noisy.losses import full_precision

#: The calls that score one output. There are several under mixup.
Group = list[LossCall]

_KEEPS_LOGITS = ("LogSoftmax", "ToCopy", "View", "Squeeze", "Unsqueeze", "Clone", "Alias")
_KEEPS_POSITIONS = ("Permute", "Transpose", "UnsafeView", "ReshapeAlias")


class Output(NamedTuple):
    """A tensor that a submodule returned, and its position among all those that it returned in the step."""

    layer: nn.Module
    position: int
    tensor: Tensor


class Head(NamedTuple):
    """How to find the same loss in later steps: its kind, and its position among those of that kind."""

    yes_no: bool
    width: tuple[int, ...]
    position: int

    @classmethod
    def of(cls, group: Group, groups: Sequence[Group]) -> "Head":
        kind = _kind(group[0])
        return cls(*kind, [other for other in groups if _kind(other[0]) == kind].index(group))

    def find(self, groups: Sequence[Group]) -> Group | None:
        alike = [group for group in groups if _kind(group[0]) == self[:2]]
        return alike[min(self.position, len(alike) - 1)] if alike else None


def _kind(call: LossCall) -> tuple[bool, tuple[int, ...]]:
    # Treat [B, 1] like [B], and leave out the number of positions, which may change from step to step.
    shape = call.input.shape
    if call.has_grid:
        return call.yes_no, (0,) if call.yes_no else (0, shape[1])
    return call.yes_no, (shape[1],) if len(shape) > 1 and shape[1] > 1 else ()


def group_calls(calls: Sequence[LossCall]) -> list[Group]:
    """Soft targets or a ``log_softmax`` beside a hard label are other terms, such as distillation."""
    if len(calls) == 1:
        return [[calls[0]]]
    by_source: dict[int, Group] = {}
    # The log_softmax that feeds an nll_loss is no loss of its own.
    fed = {call.source.grad_fn for call in calls}
    for call in calls:
        if call.target is not None or call.node not in fed:
            by_source.setdefault(id(call.source), []).append(call)
    return [
        [call for call in group if call.hard] or [call for call in group if call.target is not None] or group
        for group in by_source.values()
    ]


def is_sound(call: LossCall) -> bool:
    """``nll_loss`` of anything but log-probabilities is some other loss."""
    return call.form != "log-probabilities" or is_distribution(call.rows(call.input.detach()).exp())


def scores_labels(call: LossCall, labels: Any) -> bool:
    """Whether the call's target is these labels, or the rows of them that it chose."""
    if call.target is None or not isinstance(labels, Tensor):
        return False
    if call.chosen is not None and call.chosen.shape is not None and call.chosen.shape.numel() == labels.numel():
        labels = labels.reshape(call.chosen.shape)
    if call.chosen is not None and call.chosen.shape is not None and labels.shape[:1] == call.chosen.shape[:1]:
        for index in call.chosen.indices:
            is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
            if is_mask and index.shape != labels.shape[: index.ndim]:
                return False
            labels = labels[index.to(labels.device) if isinstance(index, Tensor) else index]
    given = labels.detach().flatten().to(call.target.device)
    target = call.target.detach().flatten()
    return len(given) in (len(target), len(target) / 2) and bool((target.view(-1, len(given) or 1) == given).all())


def rank(group: Group, batch: Any, labels: Any) -> int:
    """How surely these calls classify the batch: 2 or more if they score something in it."""
    if any(scores_labels(call, labels) for call in group):
        return 3
    if any(scores_labels(call, tensor) for call in group for tensor in tensors_in(batch)):
        return 2
    target = group[0].target
    # A contrastive loss pairs row i with column i.
    contrastive = group[0].hard and scores_labels(group[0], torch.arange(len(group[0].input)))
    return -1 if contrastive else int(target is not None)


def of_one_kind(groups: list[Group], batch: Any, labels: Any) -> list[Group]:
    """A loss over positions beside one that classifies the examples is an auxiliary term, as a reconstruction is."""
    plain = [group for group in groups if not group[0].has_grid]
    if any(rank(group, batch, labels) >= 2 for group in plain):
        return plain
    return [group for group in groups if not group[0].has_grid or _has_classes(group[0]) or not plain]


def _has_classes(call: LossCall) -> bool:
    return call.hard or (call.target is not None and bool(((call.target == 0) | (call.target == 1)).all()))


def is_whole_loss_in_pieces(groups: Sequence[Group], labels: Tensor | None) -> bool:
    """Whether yes-or-no calls only build another loss: one for each column of tags, or one-hot rows of a class."""
    call = groups[0][0]
    if labels is None or call.target is None or not all(group[0].yes_no and not group[0].has_grid for group in groups):
        return False
    if len(groups) > 1:
        return labels.shape == (call.input.numel(), len(groups)) and len({g[0].time for g in groups}) == 1
    has_classes = labels.shape == call.input.shape[:1] and not labels.is_floating_point()
    return has_classes and call.input.numel() > len(labels) and bool(((call.target.sum(1) - 1).abs() < 0.3).all())


def is_mixture(group: Group, batch: Any) -> bool:
    """Whether a second hard target is that of partners in the batch, and not a teacher's or the network's own."""
    first, second = (call.target for call in group[:2])
    assert first is not None and second is not None
    shuffled = first.shape == second.shape and torch.equal(first.sort().values, second.sort().values)
    return shuffled or all(any(scores_labels(call, tensor) for tensor in tensors_in(batch)) for call in group)


def output_of(call: LossCall, outputs: Sequence[Output], root: nn.Module) -> Output | None:
    """The outermost submodule's output that holds the logits that the call scored."""
    same = [output for output in outputs if _same_logits(call, output.tensor)]
    return _outermost(same, root)


def guess_output(
    outputs: Sequence[Output], root: nn.Module, rows: int, labels: Tensor | None, loss: Tensor | None
) -> Output | None:
    """For a loss written by hand: the last output that is no probability, with a row for each example or position."""
    usable = [
        output
        for output in outputs
        if len(output.tensor) == rows
        and not is_distribution(output.tensor)
        and output.tensor.grad_fn is not None
        and not output.tensor.grad_fn.name().startswith(("Sigmoid", "Softmax")[: 1 + (output.tensor.ndim > 2)])
        and (loss is None or reaches(loss.grad_fn, output.tensor.grad_fn))
    ]
    return _outermost(
        [output for output in usable if output.tensor.ndim <= 2 or fits_grid(output.tensor, labels)], root
    )


def fits_grid(logits: Tensor, labels: Tensor | None) -> bool:
    """Whether the labels have a class for each position of the logits."""
    if labels is None or labels.ndim < 2 or labels.numel() == len(labels) or logits.ndim < 3:
        return False
    grid = tuple(without_channel(labels).shape)
    return logits.shape == grid or class_axis(logits.shape, grid) is not None


def is_distribution(values: Tensor) -> bool:
    return values.ndim == 2 and bool((values >= 0).all() and ((values.float().sum(1) - 1).abs() < 2e-2).all())


def _outermost(outputs: list[Output], root: nn.Module) -> Output | None:
    # The last to return is the outermost. Under DDP the root also "returns" training_step's result.
    inner = [output for output in outputs if output.layer is not root] or outputs
    # Of a submodule's several results, the one that was computed last.
    last = [output for output in inner if output.layer is inner[-1].layer]
    return max(last, key=lambda output: output.tensor.grad_fn._sequence_nr(), default=None)  # type: ignore[union-attr]


def _same_logits(call: LossCall, output: Tensor) -> bool:
    """Whether the call scored this output, or the output after ``log_softmax``, a cast or a view."""
    # Equal values are not enough: a learned temperature starts at 1.
    scored = call.input
    node: Any = scored.grad_fn
    while node is not None and node is not output.grad_fn:
        if not node.name().startswith(_KEEPS_LOGITS + _KEEPS_POSITIONS * (output.ndim > 2)):
            return False
        node = node.next_functions[0][0]
    if node is not None and output.ndim > 2:
        return scored.numel() == output.numel()
    if node is None or scored.shape != output.shape or scored.ndim != 2:
        return False
    tolerance = 8 * max(torch.finfo(scored.dtype).eps, torch.finfo(output.dtype).eps)
    a, b = (full_precision(logits.detach()).log_softmax(1) for logits in (scored, output))
    return torch.allclose(a, b.to(a.dtype), rtol=tolerance, atol=tolerance)
