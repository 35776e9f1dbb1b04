"""Robust training with nothing to choose, by this project's own recipe (docs/methods/robust-training.md).

1. Join the network's recent predictions and a probe of its inputs into a prior over each example's class.
2. Count which labels stand for which classes where that prior is confident, and how far that looks like noise.
3. Weigh each example by the posterior of its label. If the probe alone shows the noise, train on the whole posterior.
4. Given checked labels, train on them and on the posterior that they teach, as far as that proves better.
5. Average the weights along the way.

With labels per token or pixel, :class:`PositionTargets` takes the place of the first four.
"""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_noisy import ObjectiveCallback, Run, Step, saved
from lightning_noisy._checks import check_range, listed_classes, worded
from lightning_noisy.audit import bound_headline, count_disputed, interval_headline
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.estimation import NoiseEstimate
from lightning_noisy.losses import LossFunction
from lightning_noisy.parts import FitPosterior, LabelPosterior, PositionTargets, WeightAverage
from lightning_noisy.posterior import share_to_flag


class RobustTrainingCallback(ObjectiveCallback):
    """Train any classifier on noisy labels, with no noise rate, clean data or validation set.

    It makes no extra pass over the data, and keeps under 200 bytes per example and two copies of the weights.

    Args:
        strength: How firmly the network's own predictions dispute a label. They enter the prior at half this power.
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
    #: How much of the noise that it sees is acted on: from 0, when the labels could all be right, to 1.
    correction: float = saved("correction", 0.0)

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
        self.posterior = LabelPosterior(self.strength / 2).saved_as("posterior").only_for("examples")
        self._average = WeightAverage(2, average_weights, settling=8000).saved_as("average")
        self._target: Tensor | None = None
        self._weights: Tensor | None = None
        # Whether any epoch of this fit was corrected. ``correction`` may have gone back to 0 since.
        self._has_corrected = False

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
        """Classes that are hardly predicted."""
        return self._positions.tracker.unlearned if self.per_position else list(self.posterior.unlearned)

    def prepare(self, run: Run) -> None:
        self._has_corrected = False

    def observe(self, step: Step) -> None:
        decide = self._positions.record if self.per_position else self.posterior.decide
        self._target, self._weights = decide(step)

    def target(self, step: Step) -> Tensor | None:
        return self._target

    def weight(self, step: Step) -> Tensor | None:
        return self._weights

    def end_epoch(self, run: Run) -> None:
        if not self.per_position:
            self._revise(run)
        elif (estimate := self.estimate) is not None:
            self.correction = 1.0
            self._log_noise(run, estimate.interval[0], estimate.rate, estimate.interval[1])

    def end_training(self, run: Run) -> None:
        if not self.per_position:
            self._report(run)
        elif (estimate := self.estimate) is not None:
            rank_zero_info(f"{type(self).__name__}: {self._of_positions(estimate)}")
        if self.classes_at_risk and not run.fast_dev_run:
            run.warn(
                f"The model hardly ever predicts class {listed_classes(self.classes_at_risk, run.class_names)}, so "
                "training is starving it. Check those labels, add examples or weight the class."
            )

    def _revise(self, run: Run) -> None:
        posterior = self.posterior
        self._has_corrected |= self.correction > 0
        posterior.update(run)
        if (rates := posterior.tracker.rates) is None:
            return
        self.correction = posterior.strength
        self._log_noise(run, *rates)
        run.log("robust/correction", self.correction)
        run.log("robust/weighed_down", posterior.weighed_down)
        if posterior.unseen_agreement is not None:
            run.log("robust/withheld_agreement", posterior.unseen_agreement)
        if run.checked is not None:
            run.log("robust/taught", posterior.teaching.trust)

    def _log_noise(self, run: Run, low: float, rate: float, high: float) -> None:
        run.log("robust/noise_rate_low", low)
        run.log("robust/noise_rate", rate)
        run.log("robust/noise_rate_high", high)
        run.log("robust/classes_at_risk", len(self.classes_at_risk))

    def _report(self, run: Run) -> None:
        name = type(self).__name__
        tracker = self.posterior.tracker
        if run.mixed_share:
            say = run.warn if tracker.rates is None else rank_zero_info
            say(f"{name} left {run.mixed_share:.0%} of the rows as they were, being too mixed to trace.")
        if tracker.rates is None:
            return
        rank_zero_info(f"{name}: {self.posterior.description or self._summary(run)}")
        if run.checked is not None and not self.posterior.teaching.began and not run.fast_dev_run:
            run.warn(
                f"The fit ended after {run.epoch + 1} of {run.planned_epochs} planned epochs, before {name} began to "
                f"train on the checked labels. Let it run for over half of {worded('max_epochs', '--epochs')}, or "
                "lower that."
            )

    def _of_positions(self, estimate: NoiseEstimate) -> str:
        population = "the labelled positions"
        if count := self._positions.tracker.checks.count:
            sample = f"{count:,} example{'s' * (count > 1)} checked at random"
            headline = interval_headline(estimate.rate, estimate.interval, population, sample)
        else:
            headline = bound_headline(estimate.interval[0], population, f"{estimate.disagreement:.1%} are disputed")
        return " ".join(filter(None, [*headline[:2], estimate.caveat]))

    def _of_labels(self, run: Run) -> tuple[str, str]:
        """The first two sentences of this fit's audit. Only checked labels make it worth scoring every example."""
        tracker = self.posterior.tracker
        if tracker.checked is not None and isinstance(tracker, FitPosterior):
            audit = tracker.result(run.class_names)
            assert audit is not None
            return audit.summary()[:2]
        noise, rates, size = tracker.noise_model, tracker.rates, int(tracker.trusted_predictions()[1].sum())
        assert noise is not None and rates is not None
        return bound_headline(rates[0], f"the {size:,} labels", count_disputed(round(share_to_flag(noise) * size)))[:2]

    def _summary(self, run: Run) -> str:
        action = "Training could not tell wrong labels from hard examples, so it left the loss as it was."
        if run.epoch == 0:
            action = "The first epoch only gathers evidence, so nothing was corrected."
        elif self.posterior.teaching.trust:
            action = "Training corrected for the noise as the checked labels taught it."
        elif self._has_corrected and self.correction:
            strength, share = self.correction, self.posterior.weighed_down
            action = f"Training ended at a strength of {strength:.2f}, with {share:.0%} of the labels weighed down."
        elif self._has_corrected:
            action = "Training weighed some down for a time, and ended on the labels as they are."
        averaged = "The final weights are a moving average." if self._average.active else ""
        sentences = [*self._of_labels(run), action, averaged, _on_validation(run), self.posterior.tracker.caveat]
        return " ".join(filter(None, sentences))


def _on_validation(run: Run) -> str:
    if not run.agreements:
        return ""
    (last, _, size), (best, epoch, _) = run.agreements[-1], max(run.agreements)
    said = f"The model predicts {last:.1%} of the validation labels"
    # That is two standard errors of an agreement of a half, and more of any other.
    if best - last < size**-0.5:
        return f"{said}, which is about its best."
    return f"{said}, and predicted {best:.1%} in epoch {epoch}, so a checkpoint from then is the better model."
