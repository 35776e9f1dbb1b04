"""Robust training with nothing to choose, by this project's own recipe (docs/methods/robust-training.md).

1. Estimate the noise, and each example's class apart from its label (:class:`NoiseTracker`).
2. Train on the posterior of each true label, as far as the noise is beyond doubt.
3. Once a few withheld labels show memorisation, lean on the prior, and add early-learning regularisation.
4. Keep the balance between classes that the user's weights or sampler were meant to give.
5. Given checked labels, train on them and on the posterior that they teach, as far as that proves better.
6. Average the weights along the way.

With labels per token or pixel, :class:`PositionTargets` takes the place of the first five.
"""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_noisy import ObjectiveCallback, Run, Step, saved
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.estimation import NoiseEstimate, ramp
from lightning_noisy.losses import LossFunction, as_distribution
from lightning_noisy.parts import (
    ClassBalance,
    LabelPosterior,
    PositionTargets,
    WeightAverage,
    check_range,
    listed_classes,
)

# The prior's share of the target per share of labels memorised, and its limit.
_CAUTION, _MOST_CAUTION = 4.0, 0.9
# The memorised share at which the regulariser is fully on, and what is left of it where it may do harm.
_ALARM, _GENTLE = 0.04, 0.2
# The overconfidence over which it fades, where no noise is certain.
_TOO_SURE = (0.1, 0.15)
# The chance of disagreeing with the recent predictions, below which the regulariser lets go.
_LEAST_APART = 1e-4


class RobustTrainingCallback(ObjectiveCallback):
    """Train any classifier on noisy labels, with no noise rate, clean data or validation set.

    It makes no extra pass over the data, and keeps about 100 bytes per example and two copies of the weights.

    Args:
        strength: Of the early-learning regulariser, when fully on.
        average_weights: Validation, checkpoints at an epoch's end and the model after ``fit`` get a moving
            average of the weights. It is off if the Trainer has a weight-averaging callback of its own, or
            shards the weights.
        verified: True labels of rows drawn at random: ``{row: label}``, a Series indexed by row, or an array with
            -100 elsewhere. Leave the given labels in the dataset as they are, since their mistakes are what is learned.
        reviewed: True labels of rows chosen in any other way. They serve training, and not the estimate.
        background: With labels per token or pixel, the class of what is not marked. Default: a label that most
            positions have. ``verified`` and ``reviewed`` then hold a list of tags, or a mask, for each row.
        missing_rate: The share of the other classes' positions that were left unmarked, or one share for each class.
            Default: counted in the verified examples, or else estimated.
        unpack: This and the arguments after it are those of :class:`ObjectiveCallback`.
    """

    depends_on_labels = takes_tags = True
    normalise_weights = False
    #: How much of the estimated noise it corrects for: from 0, when the labels could all be right, to 1.
    correction: float = saved("correction", 0.0)
    # The prior's share of the target.
    _caution: float = saved("caution", 0.0)
    _elr_weight: float = saved("elr_weight", 0.0)

    def __init__(
        self,
        *,
        strength: float = 3.0,
        average_weights: bool = True,
        verified: Any = None,
        reviewed: Any = None,
        background: int | str | None = None,
        missing_rate: float | Sequence[float] | None = None,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__(
            unpack=unpack, logits=logits, classification_term=classification_term, ids=ids, num_examples=num_examples
        )
        self.strength = check_range(strength, "strength")
        self.share_checked(verified, reviewed)
        self.share_missing(background, missing_rate)
        self._positions = PositionTargets().saved_as("positions")
        #: What it believes of each example. A subclass may put its own in its place.
        self.posterior = LabelPosterior().saved_as("posterior").only_for("examples")
        self._balance = ClassBalance().saved_as("balance").only_for("examples")
        self._average = WeightAverage(2, average_weights, settling=8000).saved_as("average")
        self._recent = self._doubted = torch.empty(0)
        self._target: Tensor | None = None
        self._weights: Tensor | None = None
        # In any epoch of this fit, since the end of one may take back what it did.
        self._has_corrected = self._has_held = False

    @property
    def estimate(self) -> NoiseEstimate | None:
        """The noise rate with its range and caveat, and T; ``None`` before the first epoch has ended."""
        return (self._positions if self.per_position else self.posterior).tracker.estimate

    @property
    def missing_rate(self) -> float | None:
        """With labels per token or pixel and a background: the share of the other classes that is left unmarked."""
        return self._positions.tracker.missing_rate

    @property
    def classes_at_risk(self) -> list[int]:
        """Classes that are hardly predicted. Their labels are taken at face value until they are."""
        return self._positions.tracker.unlearned if self.per_position else self.posterior.unlearned

    def prepare(self, run: Run) -> None:
        self._has_corrected = self._has_held = False

    def observe(self, step: Step) -> None:
        if self.per_position:
            self._target, self._weights = self._positions.record(step)
            return
        valid, step = step.valid, self.posterior.relabel(step)
        self._recent, self._target, self._weights = self.posterior.record(step), None, None
        target, emphasis, withheld = self._believed(step), None, self.posterior.withheld(step)
        if (teaching := self.posterior.teaching).began:
            given = as_distribution(step.labels, step.probs) if target is None else target
            target, emphasis, free = teaching.apply(step, given)
            withheld = None if withheld is None else withheld & (free > 0)
            self._doubted = self._doubted * free if self._elr_weight else self._doubted
        if target is not None:
            self._target, self._weights = self._balance.apply(step, target)
        if step.valid is not valid:
            emphasis = step.valid if emphasis is None else step.valid * emphasis
            self._doubted = self._doubted * step.valid if self._elr_weight else self._doubted
        if emphasis is not None:
            self._weights = emphasis if self._weights is None else emphasis * self._weights
        if withheld is not None:
            given = as_distribution(step.labels, step.probs) if self._target is None else self._target
            # A row whose target is its own prediction has no gradient.
            self._target = torch.where(withheld[:, None], step.unweighted.probs, given)
            self._doubted = self._doubted.masked_fill(withheld, 0) if self._elr_weight else self._doubted

    def target(self, step: Step) -> Tensor | None:
        return self._target

    def weight(self, step: Step) -> Tensor | None:
        return self._weights

    def penalty(self, step: Step) -> Tensor | None:
        if not self._elr_weight:
            return None
        apart = (step.unweighted.logits.softmax(1) * (1 - self._recent)).sum(1)
        return self._elr_weight * self._doubted * apart.clamp_min(_LEAST_APART).log()

    def add_penalty_gradient(self, step: Step, gradient: Tensor) -> None:
        if self._elr_weight:
            shares = step.probs.addcmul(step.probs, self._recent, value=-1)
            apart = shares.sum(1, keepdim=True)
            factors = self._doubted[:, None] / torch.threshold(apart, _LEAST_APART, torch.inf)
            gradient.addcmul_(shares.addcmul_(step.probs, apart, value=-1), factors, value=self._elr_weight)

    def end_epoch(self, run: Run) -> None:
        if self.per_position:
            self._log_positions(run)
            return
        posterior = self.posterior
        self._has_corrected |= self.correction > 0
        self._has_held |= self._caution + self._elr_weight > 0
        posterior.update(run)
        if (rates := posterior.tracker.rates) is None:
            return
        self.correction = sure = posterior.certainty
        # With no certain noise, a network that fits its disputed labels may be learning them, until it stalls.
        self._caution = min(_CAUTION * posterior.memorised, _MOST_CAUTION * sure) + _MOST_CAUTION * posterior.holding
        # The regulariser holds on to the network's early mistakes too, which costs one that is still learning.
        alarm = ramp(posterior.memorised, 0, _ALARM) * (1 - (1 - _GENTLE) * posterior.outgrown)
        # It also sharpens the predictions without end, which is false confidence where classes overlap.
        room = 1 - ramp(posterior.overconfidence, *_TOO_SURE) if posterior.stalled else 0.0
        self._elr_weight = self.strength * max(sure**2 * alarm, _GENTLE * room * (1 - sure))
        self._balance.update(posterior.label_counts)
        for name, value in zip(("noise_rate_low", "noise_rate", "noise_rate_high"), rates, strict=True):
            run.log(f"robust/{name}", value)
        run.log("robust/correction", self.correction)
        run.log("robust/memorised", posterior.memorised)
        run.log("robust/regulariser", self._elr_weight)
        if run.checked is not None:
            run.log("robust/taught", posterior.teaching.trust)
        run.log("robust/classes_at_risk", len(self.classes_at_risk))

    def end_training(self, run: Run) -> None:
        if not self.per_position:
            self._report(run)
        elif (estimate := self.estimate) is not None:
            rank_zero_info(f"{type(self).__name__}: {self._positions.tracker.describe(estimate)}")
        if self.classes_at_risk and not run.fast_dev_run:
            run.warn(
                f"The model hardly ever predicts class {listed_classes(self.classes_at_risk)}, so training is "
                "starving it. Check those labels, add examples or weight the class."
            )

    def _log_positions(self, run: Run) -> None:
        if (estimate := self.estimate) is not None:
            self.correction = 1.0
            run.log("robust/noise_rate", estimate.rate)
            run.log("robust/noise_rate_low", estimate.interval[0])
            run.log("robust/noise_rate_high", estimate.interval[1])
            run.log("robust/classes_at_risk", len(self.classes_at_risk))

    def _report(self, run: Run) -> None:
        name, tracker = type(self).__name__, self.posterior.tracker
        if run.mixed_share:
            say = run.warn if tracker.rates is None else rank_zero_info
            say(f"{name} left {run.mixed_share:.0%} of the rows as they were, being too mixed to trace.")
        if tracker.rates is None:
            return
        rank_zero_info(f"{name}: {self.posterior.description or self._summary(run, tracker.rates)}")
        acted = (self._has_corrected or self._has_held) and not self.posterior.teaching.trust
        if acted and self.correction < 1 and self.posterior.is_behind:
            run.warn(
                f"{name} restrained the network although the noise is not certain, and it ended behind a simple model "
                "of its inputs. If it was still learning, plain training may be much better: compare the two."
            )
        if run.checked is not None and not self.posterior.teaching.began and not run.fast_dev_run:
            run.warn(
                f"The fit ended after {run.epoch + 1} of {run.planned_epochs} planned epochs, before {name} began to "
                "train on the checked labels. Let it run for over half of max_epochs, or lower that."
            )

    def _believed(self, step: Step) -> Tensor | None:
        """The target before any checked label is read; ``None`` while the labels stand."""
        if not (self.correction or self._caution or self._elr_weight):
            return self.posterior.standing(step, self._recent)
        prior, target, self._doubted, leaning = self.posterior.beliefs(step, self._recent)
        return target.lerp_(prior, (self._caution * leaning).to(prior.dtype)[:, None]) if self._caution else target

    def _summary(self, run: Run, rates: tuple[float, float, float]) -> str:
        low, rate, high = rates
        action = "It saw too little evidence of noise to correct any."
        if run.epoch == 0:
            action = "The first epoch only gathers evidence, so it corrected none."
        elif self.posterior.teaching.trust:
            action = "It corrected for them as the checked labels taught it."
        elif self._has_corrected:
            action = "It corrected for them."
        elif self._has_held:
            action = "It corrected none, but held back the memorising of the disputed ones."
        caveat = self.posterior.tracker.caveat or ""
        return f"about {rate:.1%} of the labels look wrong ({low:.0%} to {high:.0%}). {action} {caveat}".strip()
