"""One class per example."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from lightning_noisy._checks import NO_LABEL, as_labels, check_labels
from lightning_noisy.core import BaseLoss, RunInfo, Scores, Step, Task, split_batch
from lightning_noisy.losses import pick


class MulticlassTask(Task):
    """Labels are ``[B]`` class numbers, or ``-100``, and logits ``[B, C]``. The base loss is cross-entropy."""

    def read_labels(self, labels: Any, name: str) -> Tensor:
        ready = isinstance(labels, Tensor) and labels.dtype == torch.long and labels.ndim == 1
        return labels if ready else as_labels(labels, name)

    def check_labels(self, labels: Tensor, num_classes: int, name: str) -> None:
        check_labels(labels, num_classes, name)

    def check_first_step(self, run: RunInfo, logits: Tensor, labels: Tensor, ignore_index: int) -> int:
        num_classes = super().check_first_step(run, logits, labels, ignore_index)
        # Where the dataset shows its labels without a pass over it, a bad one is refused now.
        stored = _stored_labels(getattr(run.loader, "dataset", None)) if run.batch_has_labels else None
        if ignore_index == NO_LABEL and stored is not None and getattr(run.loader, "batch_sampler", None) is not None:
            for row in (((stored < 0) | (stored >= num_classes)) & (stored != NO_LABEL)).nonzero()[:1, 0].tolist():
                # The dataset may renumber its labels on the way out, so judge the item itself.
                given = split_batch(run.loader.collate_fn([run.loader.dataset[row]]), run.options.unpack)[1]
                name = f"The training labels (example {row})"
                self.check_labels(self.read_labels(given, name), num_classes, name)
        return num_classes

    def make_step(self, logits: Tensor, labels: Tensor, ignore_index: int = NO_LABEL) -> Step:
        valid = labels != NO_LABEL
        if ignore_index != NO_LABEL:
            valid &= labels != ignore_index
        return Step(logits, labels * valid, valid)

    def base_loss(self, loss: Any = None) -> BaseLoss:
        if isinstance(loss, nn.CrossEntropyLoss):
            return BaseLoss(None, loss.weight, loss.label_smoothing)
        return BaseLoss(loss)

    def scores(self, logits: Tensor, labels: Tensor, log_probs: Callable[[Tensor], Tensor] | None = None) -> Scores:
        values = logits.log_softmax(1) if log_probs is None else log_probs(logits)
        labelled = labels != NO_LABEL
        return {
            "loss": (torch.where(labelled, -pick(values, labels * labelled), 0), labelled),
            "accuracy": (values.argmax(1) == labels, labelled),
        }

    def predict(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits.argmax(1), logits.softmax(1).amax(1)


def _stored_labels(dataset: Any) -> Tensor | None:
    if isinstance(dataset, Subset):
        inner = _stored_labels(dataset.dataset)
        return None if inner is None else inner[torch.as_tensor(dataset.indices, dtype=torch.long)]
    tensors = dataset.tensors if isinstance(dataset, TensorDataset) else ()
    try:
        labels = as_labels(tensors[1] if len(tensors) > 1 else dataset.targets)
        return labels if len(labels) == len(dataset) else None
    except (AttributeError, TypeError, ValueError):
        return None
