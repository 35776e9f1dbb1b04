"""Training on a reviewer's decisions as they are, beside any robust method."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy import NoisyClassifier, ObjectiveCallback, RobustTrainingCallback, Run, Step
from lightning_noisy._checks import check_range
from lightning_noisy.parts import NO_LABEL, checked_weight


class TrustCorrections(ObjectiveCallback):
    """Train on the checked labels of a :class:`FileDataModule`, whatever the method, on this package's modules.

    If the data keeps its given labels, a :class:`RobustTrainingCallback` or a :class:`FineTuningModule` gets them as
    ``verified`` and ``reviewed``.
    Any other method sees those rows as unlabelled, so it cannot drop, relabel or flag them, and they are trained on
    with plain cross-entropy. Without this callback they are ordinary labels.

    To choose an epoch, monitor ``val_reviewed_accuracy``. It is ``val_accuracy`` blended with the accuracy on the
    reviewed rows, which noisy validation labels alone would outvote.

    Args:
        weight: How many unreviewed labels a reviewed one counts for. Default: from 2 when many are reviewed
            to 20 when few are, so that together they have about a tenth of the loss.
            Giving one also chooses cross-entropy beside a :class:`RobustTrainingCallback`.
    """

    needs_ids = True
    #: Whether the checked labels go to a :class:`RobustTrainingCallback`.
    hands_over = False

    def __init__(self, weight: float | None = None) -> None:
        super().__init__()
        # `weight` is also the name of a hook. Only an override in a class counts as one, so this attribute does not.
        vars(self)["weight"] = self._asked = None if weight is None else check_range(weight, "weight", 1e-6)

    def setup_run(self, run: Run) -> None:
        data: Any = getattr(run.trainer, "datamodule", None)
        if not isinstance(run.module, NoisyClassifier) or not getattr(data, "is_reviewed", False):
            raise ValueError(
                "TrustCorrections needs NoisyClassifier or a subclass, fitted on a FileDataModule with corrections=, "
                "verified= or reviewed=. Otherwise remove it."
            )
        robust = any(isinstance(callback, RobustTrainingCallback) for callback in run.trainer.callbacks)
        robust |= getattr(run.module, "learns_from_checked", False)
        self.hands_over = robust and data.keep_given_labels and self._asked is None
        if self.hands_over:
            labels, verified = data.reviewed_labels, data.verified_rows
            self.share_checked(labels.where(verified, NO_LABEL), labels.where(~verified, NO_LABEL))

    def begin_training(self, run: Run) -> None:
        self._module = run.module
        self._labels = run.trainer.datamodule.reviewed_labels.to(run.device)
        self._share = float((self._labels != NO_LABEL).float().mean())
        self._weight = self._asked or checked_weight(self._share)
        self._total = 1 - self._share + self._weight * self._share

    def finish_loss(self, step: Step, loss: Tensor) -> Tensor:
        if self.hands_over:
            return loss
        losses = []
        for network, seen in zip(self._module.networks(), step.networks or [step], strict=True):
            # A method that trains on mixed examples has computed the unmixed batch's logits with no gradient.
            logits = seen.logits if seen.logits.requires_grad else self._module.run_network(network, step.inputs)
            losses.append(F.cross_entropy(logits, self._labels[step.ids], reduction="none").mean())
        return ((1 - self._share) * loss + self._weight * torch.stack(losses).sum()) / self._total

    def end_validation(self, run: Run, accuracy: float) -> None:
        blended = torch.tensor(accuracy)
        if self._share:
            logits, labels = run.predict(dataset=run.trainer.datamodule.reviewed_dataset())
            on_reviewed = float((logits.argmax(1) == labels).float().mean())
            blended = blended + self._weight * self._share / self._total * (on_reviewed - blended)
        # ModelCheckpoint reads it before the epoch ends, which is when run.log would write it.
        run.trainer.callback_metrics["val_reviewed_accuracy"] = blended
