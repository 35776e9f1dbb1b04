"""What the binary and multi-label modules share: yes-or-no labels that flip at two rates (Natarajan et al., 2013)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy import NoisyClassifier, Step, saved
from lightning_noisy._checks import check_choice
from lightning_noisy.losses import both_losses, cost_weights, importance_weights, log_odds, unbiased_weights
from lightning_noisy.parts import NO_LABEL, FlipRates
from lightning_noisy.tasks import YesNoTask


class FlipClassifier(NoisyClassifier):
    """Corrects a margin loss on ``[B, q]`` scores and labels; a binary problem has one column.

    Args:
        model: From inputs to scores.
        num_classes: The width of the task's logits.
        flip_rates: The rates, which also name the task.
        correction: See :class:`BinaryNoisyClassifier`.
        non_negative: See :class:`BinaryNoisyClassifier`.
        **kwargs: See :class:`NoisyClassifier`.
    """

    label_task: YesNoTask
    # Moving unbiased estimates of the training error on the true positives and on the true negatives.
    _errors: Tensor | float = saved("errors", 0.0)

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        flip_rates: FlipRates,
        correction: str | None = None,
        non_negative: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, num_classes, **kwargs)
        if self.loss is not None:
            raise ValueError(f"{type(self).__name__} corrects a margin loss; choose it with margin_loss=, not loss=.")
        self.flip_rates = flip_rates.saved_as("rates")
        self.label_task = flip_rates.task
        self.margin_loss = self.label_task.margin_loss
        self.estimation_epochs = flip_rates.estimation_epochs
        if correction is None:
            correction = "reweighting" if self.margin_loss == "logistic" else "unbiased"
        self.correction = check_choice(correction, "correction", ("unbiased", "costs", "reweighting"))
        self.non_negative = check_choice(non_negative, "non_negative", (True, False))

    @property
    def needs_ids(self) -> bool:
        return self.flip_rates.estimated or super().needs_ids

    def compute_loss(self, step: Step) -> Tensor:
        scores, labels = self.label_task.columns(step.logits, step.labels)
        trained = self.flip_rates.trained_on(step)
        predicted = scores >= 0
        # Everything that the ranks must agree on travels in one vector.
        given = torch.stack([labels == 0, labels == 1], 1)
        cells = torch.stack([~predicted, predicted], 1)[:, :, None] & given[:, None]
        sums = (torch.cat([cells.flatten(1), trained[:, None]], 1) & trained[:, None]).sum(0)
        sums = step.sum(torch.cat([sums, step.valid.sum(0, keepdim=True)]).to(scores.dtype))
        used, size = sums[-2:].clamp_min(1)
        self.note_confusion(sums[:-2].view(2, 2, -1), size)
        weights = self.loss_weights(scores.detach(), (labels == 1).to(scores.dtype))
        # The clean risk is that of the true positives plus that of the true negatives.
        risks = torch.stack(weights, 1) * torch.stack(both_losses(scores, self.margin_loss), 1)
        risks = torch.where(((labels != NO_LABEL) & trained[:, None])[:, None], risks, 0)
        if self.non_negative:
            # Neither class's error can be below zero. Where its estimate is, the flips are being memorised.
            risks = torch.where(torch.as_tensor(self._errors) < -1e-6, 0, risks)
        return step.objective(risks.sum((1, 2)) * (size / used))

    def note_confusion(self, counts: Tensor, size: Tensor) -> None:
        """From the global batch's ``[predicted, given, q]`` counts, move the unbiased estimates of the two errors."""
        positive, negative = self.flip_rates.values.to(counts)
        true = (counts[:, 1] - negative * counts.sum(1)) / (1 - positive - negative)
        errors = torch.stack([true[0], counts[1].sum(0) - true[1]]) / size
        self._errors = 0.9 * self._errors + 0.1 * errors

    def loss_weights(self, scores: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """On each score's loss as a positive, and as a negative."""
        positive, negative = self.flip_rates.values.to(scores)
        if self.correction == "unbiased":
            return unbiased_weights(given, positive, negative)
        if self.correction == "costs":
            return cost_weights(given, self._alpha(scores))
        return importance_weights(given, positive, negative, self._odds(scores).sigmoid())

    def _odds(self, scores: Tensor) -> Tensor:
        return self.sample_log_odds(log_odds(scores, self.margin_loss))

    def sample_log_odds(self, odds: Tensor) -> Tensor:
        """Log-odds at the training set's own share of positives."""
        return odds

    def noisy_probs(self, scores: Tensor) -> Tensor:
        """The probability that each label reads positive."""
        positive, negative = self.flip_rates.values.to(scores)
        if self.correction == "costs":
            return (log_odds(scores, self.margin_loss) + self._alpha(scores).logit()).sigmoid()
        return negative + (1 - positive - negative) * self._odds(scores).sigmoid()

    def _alpha(self, scores: Tensor) -> Tensor:
        """The probability that a label reads positive, on the clean decision boundary."""
        positive, negative = self.flip_rates.values.to(scores)
        return negative + (1 - positive - negative) * self.sample_log_odds(torch.zeros_like(positive)).sigmoid()

    def validation_scores(self, logits: Tensor, labels: Tensor, inputs: Any) -> dict[str, tuple[Tensor, Tensor]]:
        scores, labels = self.label_task.columns(logits, labels)
        probs = self.noisy_probs(scores)
        given = labels == 1
        if_positive, if_negative = unbiased_weights(given.to(scores), *self.flip_rates.values.to(scores))
        return self.label_task.over_entries(
            labels,
            loss=-torch.where(given, probs, 1 - probs).clamp_min(1e-7).log(),
            accuracy=(probs >= 0.5) == given,
            clean_accuracy=torch.where(scores >= 0, if_positive, if_negative),
        )
