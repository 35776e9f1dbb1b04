"""A class for each token or pixel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, as_tensor, check_labels
from lightning_noisy.core import BaseLoss, Scores, Step, Task, class_axis, without_channel
from lightning_noisy.losses import pick
from lightning_noisy.tasks._multiclass import MulticlassTask


class PositionTask(Task):
    """Labels are ``[B, T]``, ``[B, H, W]`` or ``[B, D, H, W]`` class numbers. Each position is a row of the step.

    Logits have the classes second or last; a single channel is the log-odds of class 1. Validation gives
    ``mean_iou`` beside ``loss`` and ``accuracy``. A module takes this task by itself when it meets such labels.

    Args:
        ignore_index: Marks a position with no label, as ``-100`` always does.
    """

    per_position = True

    def __init__(self, ignore_index: int = NO_LABEL) -> None:
        self.ignore_index = ignore_index
        self._rows = MulticlassTask()
        # Where the classes were last seen, for a batch whose length happens to equal their number.
        self._axis: int | None = None

    def read_labels(self, labels: Any, name: str) -> Tensor:
        labels = without_channel(as_tensor(labels, name))
        if labels.ndim < 2:
            raise ValueError(f"{name} must hold a class for each token or pixel, got shape {tuple(labels.shape)}.")
        labels = (labels.round() if labels.is_floating_point() else labels).long()
        return labels if self.ignore_index == NO_LABEL else labels.where(labels != self.ignore_index, NO_LABEL)

    def as_rows(self, logits: Tensor, grid: tuple[int, ...]) -> Tensor:
        if logits.shape == grid:
            logits, axis = logits[..., None], -1
        elif (found := class_axis(logits.shape, grid)) is None:
            raise ValueError(
                f"The labels have shape {grid}, a class per token or pixel, so the logits need that shape with "
                f"the classes second or last; the network returned {tuple(logits.shape)}. If an example has only one "
                "class, give one label for each."
            )
        elif logits.shape[1:] == logits.shape[1:2] * len(grid):
            axis = self._axis or found
        else:
            axis = self._axis = found
        rows = logits.movedim(axis, -1).flatten(0, -2)
        return F.pad(rows, (1, 0)) if rows.shape[1] == 1 else rows

    def check_labels(self, labels: Tensor, num_classes: int, name: str) -> None:
        try:
            check_labels(labels.flatten(), num_classes, name)
        except ValueError as error:
            remedy = "If another number marks that, pass loss=nn.CrossEntropyLoss(ignore_index=...)."
            raise ValueError(f"{str(error).replace('an example', 'a position')} {remedy}") from None

    def make_step(self, logits: Tensor, labels: Tensor, ignore_index: int = NO_LABEL) -> Step:
        if labels.ndim > 1:
            logits, labels = self.as_rows(logits, tuple(labels.shape)), labels.flatten()
        return self._rows.make_step(logits, labels, ignore_index)

    def base_loss(self, loss: Any = None) -> BaseLoss:
        return self._rows.base_loss(loss)

    def scores(self, logits: Tensor, labels: Tensor, log_probs: Callable[[Tensor], Tensor] | None = None) -> Scores:
        rows = self.as_rows(logits, tuple(labels.shape))
        labels = labels.flatten(1)
        values = rows.log_softmax(1) if log_probs is None else log_probs(rows)
        labelled = labels != NO_LABEL
        given = labels * labelled
        predicted = values.argmax(1).view_as(labels)
        size = labelled.sum(1)

        def count(classes: Tensor, where: Tensor) -> Tensor:
            return values.new_zeros(len(labels), values.shape[1]).scatter_add_(1, classes, where.to(values.dtype))

        right = count(given, labelled & (predicted == given))
        union = count(given, labelled) + count(predicted, labelled) - right
        losses = torch.where(labelled, -pick(values, given.flatten()).view_as(labels), 0)
        overlaps = {f"mean_iou/{c}": pair for c, pair in enumerate(zip(right.T, union.T, strict=True))}
        return {"loss": (losses.sum(1), size), "accuracy": (right.sum(1), size), **overlaps}

    def predict(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        axis = self._axis or (-1 if logits.ndim == 3 else 1)
        if logits.shape[axis] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], axis)
        return logits.argmax(axis), logits.softmax(axis).amax(axis)


def task_for(task: Task, labels: Any, num_classes: int = 0, ignore_index: int = NO_LABEL) -> Task:
    """The task itself; or, if it is the default one and the labels have a class for each position, that task."""
    if type(task) is not MulticlassTask or not isinstance(labels, Tensor) or labels.ndim < 2:
        return task
    if labels.ndim == 2:
        # A column of classes, soft targets, and a 0 or 1 for each class have advice of their own.
        if labels.shape[1] == 1 or labels.is_floating_point():
            return task
        if labels.shape[1] == (num_classes or labels.shape[1]) and ((labels == 0) | (labels == 1)).all():
            return task
    return PositionTask(ignore_index)
