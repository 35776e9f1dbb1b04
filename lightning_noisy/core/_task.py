"""What the engine asks about a kind of label. The kinds themselves are in ``lightning_noisy.tasks``."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core._bookkeeping import Options
from lightning_noisy.core._ranks import Ranks
from lightning_noisy.core._step import BaseLoss, Step

#: By name, each example's part of a metric's numerator and of its denominator.
Scores = dict[str, tuple[Tensor, Tensor]]


class RunInfo(Protocol):
    """The attributes of a ``Run`` that a task's checks read."""

    device: torch.device
    ranks: Ranks
    loader: Any
    num_classes: int
    batch_has_labels: bool
    options: Options


class Task:
    """What a label is. A task parses and checks labels, and gives the base loss, the metrics and the kind of audit."""

    #: Whether an example has one class, as callbacks that decide about examples assume.
    single_label = True
    #: Whether each token or pixel has a label, and is a row of the step.
    per_position = False

    def read_labels(self, labels: Any, name: str) -> Tensor:
        """A batch's labels as a tensor, without reading any value. ``name`` is for messages."""
        raise NotImplementedError

    def read_logits(self, logits: Tensor) -> Tensor:
        """A network's output in the shape that the methods expect."""
        return logits

    def as_rows(self, logits: Tensor, grid: tuple[int, ...]) -> Tensor:
        """For a task that is ``per_position``: ``[positions, C]``, given the shape of the labels."""
        raise NotImplementedError

    def check_labels(self, labels: Tensor, num_classes: int, name: str) -> None:
        """Refuse values that are no labels. This waits for the device, so it is called for first batches only."""
        raise NotImplementedError

    def check_first_step(self, run: RunInfo, logits: Tensor, labels: Tensor, ignore_index: int) -> int:
        """Refuse logits and labels that do not fit each other, and return the number of classes."""
        expected = run.num_classes or max(logits.shape[-1], 2)
        if logits.shape != (len(labels), expected):
            raise ValueError(
                f"Expected logits of shape {(len(labels), expected)}, a column for each class, but the network "
                f"returned {tuple(logits.shape)}. Make its last layer as wide as the number of classes."
            )
        self.check_labels(torch.where(labels == ignore_index, NO_LABEL, labels), expected, "The batch's labels")
        return expected

    def check_epoch(self, run: RunInfo) -> None:
        """Refuse what :meth:`make_step` noted during the epoch."""

    def make_step(self, logits: Tensor, labels: Tensor, ignore_index: int = NO_LABEL) -> Step:
        """A step with its ``logits``, ``labels`` and ``valid``. The engine fills in the rest."""
        raise NotImplementedError

    def base_loss(self, loss: Any = None) -> BaseLoss:
        """The loss where no method sets one, given the user's ``loss=``."""
        raise NotImplementedError

    def scores(self, logits: Tensor, labels: Tensor, log_probs: Callable[[Tensor], Tensor] | None = None) -> Scores:
        """``loss``, ``accuracy`` and any other metric. ``log_probs`` replaces the softmax, where there is one."""
        raise NotImplementedError

    def predict(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted labels, and each example's confidence."""
        raise NotImplementedError

    def classes_of(self, labels: Tensor) -> list[list[int]]:
        """The class numbers that each example carries."""
        return labels[:, None].tolist()

    def summarise(self, predicted: Tensor, labels: Tensor) -> dict[str, float]:
        """Figures for a whole set of predictions, the headline first."""
        known = labels != NO_LABEL
        return {"accuracy": int((predicted == labels)[known].sum()) / max(int(known.sum()), 1)}

    def auditor(self) -> Any:
        """A ``lightning_noisy.tasks.Auditor`` for ``LabelAuditCallback``, or ``None`` for one class per example."""
        return None
