"""Yes-or-no labels: one per example, or one for each of several tags."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, as_labels, as_tensor, check_choice, check_count
from lightning_noisy.core import BaseLoss, RunInfo, Scores, Step, Task
from lightning_noisy.losses import SURROGATES, log_odds, margin_loss
from lightning_noisy.tasks._multiclass import MulticlassTask
from lightning_noisy.tasks._pair_auditor import PairAuditor

# Stands for a label that is no whole number. Refusing it at once would wait for the device.
_FRACTION = -1
_REMEDY = f"Use 1 for yes, 0 for no and {NO_LABEL} for unobserved; convert labels of ±1 with y > 0."


class YesNoTask(Task):
    """Labels are 0 and 1 (integer, bool or float), or ``-100``. Metrics are means over the observed entries.

    Args:
        margin_loss: The base loss; see :func:`lightning_noisy.losses.margin_loss`.
    """

    def __init__(self, margin_loss: str = "logistic") -> None:
        self.margin_loss = check_choice(margin_loss, "margin_loss", SURROGATES)
        self._invalid: Tensor | int = 0

    def columns(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Scores and labels, both ``[B, q]``. A score of 0 or more predicts a yes."""
        raise NotImplementedError

    def read_labels(self, labels: Any, name: str) -> Tensor:
        labels = as_tensor(labels, name)
        return (torch.where(labels.frac() == 0, labels, _FRACTION) if labels.is_floating_point() else labels).long()

    def check_labels(self, labels: Tensor, num_classes: int, name: str) -> None:
        if len(invalid := labels[_is_invalid(labels)]):
            value = "-1, a fraction or NaN" if invalid[0] == _FRACTION else int(invalid[0])
            raise ValueError(f"{name} contain {value}. {_REMEDY}")

    def check_first_step(self, run: RunInfo, logits: Tensor, labels: Tensor, ignore_index: int) -> int:
        self._invalid = 0
        return super().check_first_step(run, logits, labels, ignore_index)

    def check_epoch(self, run: RunInfo) -> None:
        invalid = torch.as_tensor(self._invalid, device=run.device)
        self._invalid = 0
        if count := int(run.ranks.sum(invalid)):
            raise ValueError(f"{count:,} training labels are not 0, 1 or {NO_LABEL}. {_REMEDY}")

    def make_step(self, logits: Tensor, labels: Tensor, ignore_index: int = NO_LABEL) -> Step:
        self._invalid = self._invalid + _is_invalid(labels).sum()
        observed = labels != NO_LABEL
        # In a matrix of labels, the unobserved entries stay marked.
        return Step(logits, labels * observed, observed) if labels.ndim == 1 else Step(logits, labels, observed.any(1))

    def base_loss(self, loss: Any = None) -> BaseLoss:
        return BaseLoss(loss or self._margin_losses)

    def scores(self, logits: Tensor, labels: Tensor, log_probs: Callable[[Tensor], Tensor] | None = None) -> Scores:
        scores, labels = self.columns(logits, labels)
        given = labels == 1
        predicted = scores >= 0
        loss = margin_loss(log_odds(scores, self.margin_loss), labels)
        sums = self.over_entries(labels, loss=loss, accuracy=predicted == given, f1=2 * (predicted & given))
        return sums | {"f1": (sums["f1"][0], ((predicted.int() + given) * (labels != NO_LABEL)).sum(1))}

    def over_entries(self, labels: Tensor, **values: Tensor) -> Scores:
        """Metrics that are means of ``[B, q]`` values over the observed entries."""
        observed = labels != NO_LABEL
        return {name: (torch.where(observed, value, 0).sum(1), observed.sum(1)) for name, value in values.items()}

    def _margin_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        return margin_loss(*self.columns(logits, target), loss=self.margin_loss).sum(1)


class BinaryTask(YesNoTask):
    """One yes-or-no label per example. The network gives one score or two logits; methods see two logits."""

    def columns(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return logits[:, 1:] - logits[:, :1], labels[:, None]

    def read_labels(self, labels: Any, name: str) -> Tensor:
        return as_labels(super().read_labels(labels, name), name)

    def read_logits(self, logits: Tensor) -> Tensor:
        # squeeze() leaves a batch of one with no dimension at all.
        logits = logits.reshape(-1, 1) if logits.ndim < 2 else logits
        if logits.ndim != 2 or logits.shape[1] > 2:
            raise ValueError(f"The network must return one score or two logits, got shape {tuple(logits.shape)}.")
        return logits if logits.shape[1] == 2 else torch.cat([torch.zeros_like(logits), logits], 1)

    def base_loss(self, loss: Any = None) -> BaseLoss:
        # Cross-entropy of the two logits is the logistic loss, and also takes a callback's soft targets.
        return MulticlassTask().base_loss(loss) if loss or self.margin_loss == "logistic" else super().base_loss()

    def predict(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return MulticlassTask().predict(logits)


class MultiLabelTask(YesNoTask):
    """A yes-or-no label for each of several tags: labels and logits are both ``[B, num_classes]``."""

    single_label = False

    def __init__(self, num_classes: int, margin_loss: str = "logistic") -> None:
        super().__init__(margin_loss)
        self.num_classes = check_count(num_classes, "num_classes")

    def columns(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if logits.shape != labels.shape:
            raise ValueError(
                f"Expected logits of shape {tuple(labels.shape)}, but the network returned {tuple(logits.shape)}. "
                "Make its last layer as wide as the number of labels."
            )
        return logits, labels

    def read_labels(self, labels: Any, name: str) -> Tensor:
        if isinstance(labels, list | tuple) and labels and isinstance(labels[0], Tensor):
            # A dataset that gives lists is collated into a tensor per label.
            labels = torch.stack(list(labels), 1)
        labels = super().read_labels(labels, name)
        if labels.shape[1:] != (self.num_classes,):
            raise ValueError(
                f"{name} must have a column of 0 and 1 for each of {self.num_classes} labels, got shape "
                f"{tuple(labels.shape)}. For one class per example, or per token or pixel, use NoisyClassifier."
            )
        return labels

    def predict(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return (logits >= 0).long(), logits.abs().amin(1).sigmoid()

    def classes_of(self, labels: Tensor) -> list[list[int]]:
        return [(row == 1).nonzero()[:, 0].tolist() for row in labels]

    def summarise(self, predicted: Tensor, labels: Tensor) -> dict[str, float]:
        # Nearly every entry is a right "no", so accuracy says little.
        known = labels != NO_LABEL
        found = (predicted == 1) & known
        given = labels == 1
        total = int(found.sum() + given.sum())
        return {"f1": 2 * int((found & given).sum()) / total if total else 1.0} | super().summarise(predicted, labels)

    def auditor(self) -> PairAuditor:
        return PairAuditor()


def _is_invalid(labels: Tensor) -> Tensor:
    return (labels != 0) & (labels != 1) & (labels != NO_LABEL)
