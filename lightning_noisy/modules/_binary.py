"""Binary classification under flipped labels (Natarajan et al., NeurIPS 2013), positive-unlabelled data included.

Departures from the papers:

- Rates left to ``"auto"`` are read off held-out scores in the one fit, not cross-validated over many.
- The non-negative risk (Kiryo et al., 2017) covers both classes and every correction. It watches a moving estimate
  of each class's 0-1 error, and pauses that class's part of the loss. Theirs watches the batch's surrogate risk
  and climbs it, which with an unbounded loss and a rare class ends in never predicting that class.
- Importance weights come from the network being trained, not from a separate density estimate.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy import Run, saved
from lightning_noisy._checks import check_choice, check_rate
from lightning_noisy.modules._flips import FlipClassifier
from lightning_noisy.parts import FlipRates
from lightning_noisy.tasks import BinaryTask

_PU = "positive-unlabelled"


class BinaryNoisyClassifier(FlipClassifier):
    """Learn the clean classifier from yes-or-no labels that flip at given or estimated rates.

    Labels are 0 and 1 (integer, bool or float), or ``-100``. Calling the module returns two clean-class logits.
    It logs ``positive_rate``, ``negative_rate``, ``val_clean_accuracy`` (estimated from the noisy labels) and
    ``test_f1`` besides what :class:`NoisyClassifier` does. To choose an epoch, monitor ``val_loss``:
    ``val_accuracy`` is blind once over half of a class is mislabelled, as is usual with unlabelled data.

    Args:
        model: From inputs to one score (``[B]`` or ``[B, 1]``) or two logits.
        num_classes: Always 2.
        noise: ``"class-conditional"``; ``"random"``, where the two rates are one; or ``"positive-unlabelled"``,
            where label 0 means unlabelled and ``negative_rate`` is 0.
        positive_rate: The share of true positives labelled 0, or ``"auto"``.
        negative_rate: The share of true negatives labelled 1, or ``"auto"``.
        class_prior: For positive-unlabelled data, in place of ``positive_rate``: the population's share of positives.
        separate_sets: For positive-unlabelled data: the unlabelled examples are a sample of the whole population,
            and the positives were collected separately. Otherwise there is one sample, with some positives labelled.
        correction: ``"unbiased"``, ``"costs"`` (label-dependent) or ``"reweighting"`` (by importance).
            Default: reweighting for the logistic loss, and unbiased for the others.
        margin_loss: ``"logistic"``, ``"hinge"``, ``"least-squares"``, ``"modified-least-squares"`` or
            ``"exponential"``. Only the first makes the logits log-probabilities, and not with ``"costs"``.
        non_negative: Pause a class's part of the loss while the unbiased estimate of its training error is below
            zero. This gives up unbiasedness, and stops a flexible network from memorising the flips.
        estimation_epochs: While rates are estimated, a quarter of the examples is left out of the loss.
            Default: half the run.
        **kwargs: See :class:`NoisyClassifier`.
    """

    _label_counts: Tensor | None = saved("labels")

    def __init__(
        self,
        model: nn.Module,
        num_classes: int = 2,
        *,
        noise: str = "class-conditional",
        positive_rate: float | str = "auto",
        negative_rate: float | str = "auto",
        class_prior: float | None = None,
        separate_sets: bool = False,
        correction: str | None = None,
        margin_loss: str = "logistic",
        non_negative: bool = True,
        estimation_epochs: int | None = None,
        **kwargs: Any,
    ) -> None:
        if num_classes != 2:
            raise ValueError(f"num_classes must be 2, got {num_classes}. For more, use LossCorrectionCallback.")
        check_choice(noise, "noise", ("class-conditional", "random", _PU))
        if noise != _PU and (class_prior is not None or separate_sets):
            raise ValueError(f"class_prior and separate_sets describe unlabelled data; pass noise={_PU!r} with them.")
        prior = None if class_prior is None else check_rate(class_prior, "class_prior")
        if prior is not None and (prior == 0 or positive_rate != "auto"):
            raise ValueError(
                f"Give either a class_prior above 0 or a positive_rate, got {class_prior!r} and {positive_rate!r}."
            )
        given = (positive_rate if prior is None else 0.0, negative_rate)
        rates = FlipRates(BinaryTask(margin_loss), 1, noise, *given, estimation_epochs=estimation_epochs)
        super().__init__(model, num_classes, rates, correction, non_negative, **kwargs)
        self.noise = noise
        self.separate_sets = separate_sets
        self._prior = prior

    @property
    def positive_rate(self) -> float:
        """The share of true positives labelled 0: as given, or as estimated so far."""
        return float(self.flip_rates.values[0])

    @property
    def negative_rate(self) -> float:
        """The share of true negatives labelled 1: as given, or as estimated so far."""
        return float(self.flip_rates.values[1])

    @property
    def class_prior(self) -> float | None:
        """The population's share of true positives: as given, or from the rates; unknown before training."""
        if self._prior is not None or self._label_counts is None:
            return self._prior
        return float(self._priors()[1])

    @property
    def transition_matrix(self) -> Tensor:
        """``T[i, j] = P(noisy = j | clean = i)``."""
        positive, negative = self.flip_rates.values[:, 0]
        return torch.stack([1 - negative, negative, positive, 1 - positive]).view(2, 2)

    def noisy_log_probs(self, logits: Tensor) -> Tensor:
        probs = self.noisy_probs(logits[:, 1:] - logits[:, :1])
        return torch.cat([1 - probs, probs], 1).clamp_min(1e-12).log()

    def claims(self) -> set[str]:
        # The rates describe the given labels, so those cannot be replaced either.
        return {"target", "loss"}

    def note_confusion(self, counts: Tensor, size: Tensor) -> None:
        seen = counts.sum((0, 2)).long()
        self._label_counts = seen if self._label_counts is None else self._label_counts + seen
        if self._prior is not None:
            labelled = self._labelled_share()
            positives = labelled + self._prior * (1 - labelled) if self.separate_sets else self._prior
            missed = (1 - labelled / positives).clamp_min(0)
            self.flip_rates.current = torch.stack([missed, torch.zeros_like(missed)])[:, None]
        super().note_confusion(counts, size)

    def end_epoch(self, run: Run) -> None:
        if self._prior is not None and not self.separate_sets and run.epoch == 0 and self.positive_rate == 0:
            run.warn(
                f"{float(self._labelled_share()):.1%} of the examples are labelled positive, but class_prior is only "
                f"{self._prior:g}, so nothing is corrected. Raise it, or pass separate_sets=True if the positives "
                "were collected separately."
            )

    def _labelled_share(self) -> Tensor:
        assert self._label_counts is not None
        counts = self._label_counts + 0.5
        return counts[1] / counts.sum()

    def _priors(self) -> tuple[Tensor, Tensor]:
        """The share of true positives in the training set, and in the population."""
        labelled = self._labelled_share()
        positive, negative = self.flip_rates.values[:, 0].to(labelled)
        sample = ((labelled - negative) / (1 - positive - negative)).clamp(1e-6, 1 - 1e-6)
        if not self.separate_sets or (self.flip_rates.likelihood is None and self.flip_rates.estimated):
            return sample, sample
        return sample, ((sample - labelled) / (1 - labelled)).clamp(1e-3, 1 - 1e-3)

    def sample_log_odds(self, odds: Tensor) -> Tensor:
        if not self.separate_sets or self._label_counts is None:
            return odds
        sample, population = self._priors()
        return odds + (sample.logit() - population.logit()).to(odds)

    def loss_weights(self, scores: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        as_positive, as_negative = super().loss_weights(scores, given)
        if not self.separate_sets or self.correction == "costs":
            return as_positive, as_negative
        # Pooled, the two sets are one sample with too many positives.
        sample, population = self._priors()
        return as_positive * population / sample, as_negative * (1 - population) / (1 - sample)
