"""Robust training with nothing to choose, by this project's own recipe (docs/methods/robust-training.md).

1. Track the noise from the training logits (:class:`NoiseTracker`).
2. Train on the posterior of each true label: its recent predictions times the column of T for its label.
3. As the network grows confident, add early-learning regularisation, so that it cannot drift back to
   the wrong labels.
4. Scale both by how sure it is that there is noise. On clean labels that is zero.
5. Average the weights along the way.
"""

from collections.abc import Sequence

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_noisy import NoiseTracker, ObjectiveCallback, Run, Step, saved
from lightning_noisy.core import IdSource, Summary, Unpack
from lightning_noisy.estimation import NoiseEstimate, ramp
from lightning_noisy.losses import LossFunction
from lightning_noisy.parts import RunningPredictions, WeightAverage, check_range

_TARGET_RATE = 0.3
# Before this many steps, fitting more labels is usually still learning.
_LEARNING_STEPS = 500


class RobustTrainingCallback(ObjectiveCallback):
    """Train any classifier on noisy labels, with no noise rate, clean data or validation set.

    It makes no extra pass over the data, and keeps about 100 bytes per example and two copies of the weights.

    Args:
        strength: Of the early-learning regulariser, when fully on.
        average_weights: Validation, checkpoints at an epoch's end and the model after ``fit`` get a moving
            average of the weights. It is off if the Trainer has a weight-averaging callback of its own, or
            shards the weights.
        unpack: This and the arguments after it are those of :class:`ObjectiveCallback`.
    """

    depends_on_labels = takes_tags = True
    #: From 0, when it has stepped aside and the loss is the module's own, to 1.
    correction: float = saved("correction", 0.0)
    # Row y is the likelihood of label y under each true class.
    _likelihoods: Tensor = saved("likelihoods")
    # The regulariser's weight, overall and for each label.
    _elr_weight: float = saved("elr_weight", 0.0)
    _elr_weights: Tensor = saved("elr_weights")
    _num_tags: int = saved("num_tags", 0)
    _at_risk: Sequence[int] = saved("at_risk", ())
    # The share of the regulariser that is on, which is a fifth before any memorisation is seen.
    _memorisation_score: float = saved("memorisation_score", 0.2)
    # 1 or 0 once overfitting is seen: whether it began early, in a network that had learned well.
    _memorised: float | None = saved("memorised")
    _disputed_when_learned: float | None = saved("when_learned")

    def __init__(
        self,
        *,
        strength: float = 3.0,
        average_weights: bool = True,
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
        self._tracker = NoiseTracker().saved_as("tracker")
        self._targets = RunningPredictions().saved_as("targets")
        self._average = WeightAverage(self._recency, average_weights).saved_as("average")
        self._sums = Summary(_count_predictions).saved_as("sums")
        self._tag_sums = Summary(self._count_tags).saved_as("tag_sums")
        self._recent = self._rows = torch.empty(0)

    @property
    def estimate(self) -> NoiseEstimate | None:
        """The noise rate with its interval, and T; ``None`` before the first epoch has ended."""
        return self._tracker.estimate

    @property
    def classes_at_risk(self) -> list[int]:
        """Classes that the network hardly predicts. Their labels are taken at face value until it does."""
        return list(self._at_risk)

    def prepare(self, run: Run) -> None:
        self._num_tags = run.num_tags

    def observe(self, step: Step) -> None:
        # With tags, each has its own two rows of likelihoods and weights.
        self._rows = step.labels
        if self._num_tags and step.ids is not None:
            self._rows = step.labels + 2 * (step.ids % self._num_tags)
            self._tag_sums.add(step.unweighted.probs, self._rows, step.valid)
        self._tracker.record(step)
        self._recent = self._targets.blend(step.unweighted, _TARGET_RATE)
        self._sums.add(step.unweighted.probs, step.labels, step.valid)

    def target(self, step: Step) -> Tensor | None:
        if not self.correction:
            return None
        posterior = (self._recent + 1e-6) * self._likelihoods.index_select(0, self._rows)
        return posterior.div_(posterior.sum(1, keepdim=True))

    def penalty(self, step: Step) -> Tensor | None:
        if not self._elr_weight:
            return None
        # The chance of disagreeing with the recent predictions.
        apart = (step.unweighted.logits.softmax(1) * (1 - self._recent)).sum(1)
        return self._elr_weights.index_select(0, self._rows) * apart.clamp_min(1e-4).log()

    def end_epoch(self, run: Run) -> None:
        self._tracker.update()
        sums, estimate = self._sums.take(), self.estimate
        if estimate is None or sums is None:
            return
        disputed, confidence = (sums[1:3] / sums[0].clamp_min(1)).tolist()
        confident = ramp(confidence, 0.4, 0.6)
        learned = confident > 0 and run.epoch > 0 and run.global_step >= _LEARNING_STEPS
        self.correction = correction = self._evidence_of_noise(estimate, disputed, confidence, learned, run)
        at_risk, safe = _class_health(estimate, sums[3:].float())
        identity, likelihoods = torch.eye(run.num_classes, device=run.device), estimate.smoothed_transition.T
        if (tag_sums := self._tag_sums.take()) is not None:
            # A tag that is yet to be learned has all its rarer answers disputed, and no count tells that from noise.
            safe = _safety(*tag_sums.float()).view(-1, 2).amin(1).repeat_interleave(2)
            identity, likelihoods = identity.repeat(self._num_tags, 1), likelihoods.repeat(self._num_tags, 1)
        # Only the noise counted among the anchors: correcting for more would erase hard classes.
        counted = estimate.anchor_rate / max(estimate.rate, 1e-9)
        self._likelihoods = identity.lerp(likelihoods, correction * counted * safe[:, None])
        self._update_memorisation_score(estimate, disputed, learned)
        self._elr_weight = self.strength * correction * confident * self._memorisation_score
        self._elr_weights, self._at_risk = self._elr_weight * safe, at_risk.nonzero()[:, 0].tolist()
        run.log("robust/noise_rate", estimate.rate)
        run.log("robust/noise_rate_low", estimate.interval[0])
        run.log("robust/noise_rate_high", estimate.interval[1])
        run.log("robust/correction", correction)
        run.log("robust/regulariser", self._elr_weight)
        run.log("robust/classes_at_risk", len(self.classes_at_risk))

    def end_training(self, run: Run) -> None:
        if run.mixed_share:
            say = run.warn if self.estimate is None else rank_zero_info
            say(f"{type(self).__name__} left {run.mixed_share:.0%} of the rows as they were, being too mixed to trace.")
        if (estimate := self.estimate) is None:
            return
        low, high = estimate.interval
        action = "corrected for them" if self.correction else "saw too little evidence of noise to change the loss"
        rank_zero_info(
            f"{type(self).__name__}: about {estimate.rate:.1%} of the labels look wrong ({low:.0%} to {high:.0%}); "
            f"it {action}."
        )
        if self.classes_at_risk and not run.fast_dev_run:
            run.warn(
                f"The model hardly ever predicts class {str(self.classes_at_risk[:10])[1:-1]}, so training is "
                "starving it. Check those labels, add examples or weight the class."
            )

    def _count_tags(self, probs: Tensor, rows: Tensor, valid: Tensor) -> Tensor:
        """How often each tag's two answers are predicted, and how often they are given."""
        counts, predicted = probs.new_zeros(2, 2 * self._num_tags), rows - rows % 2 + probs.argmax(1)
        return counts.scatter_add_(1, torch.stack([predicted, rows]), valid.to(probs.dtype).expand(2, -1))

    def _recency(self) -> float:
        # Noisy gradients reward a longer average; on clean labels a long one would only lag.
        return 2 * 12 ** (1 - self.correction)

    def _evidence_of_noise(
        self, estimate: NoiseEstimate, disputed: float, confidence: float, learned: bool, run: Run
    ) -> float:
        """How much to correct: the stronger of two kinds of evidence that there is noise."""
        if self._num_tags and not self._tracker.has_learned:
            return 0.0
        # A network's own mistakes are rare among its most confident predictions; wrong labels are not.
        # The thresholds are lower once it has had time to learn.
        evidence = ramp(_persisting(estimate), *((0.2, 0.4) if learned else (0.3, 0.7)))
        evidence *= ramp(estimate.floor, 0.02, 0.06 if learned else 0.08)
        # An underconfident network is underfitted, and its disagreements are no evidence.
        chance = 1 / run.num_classes
        evidence *= ramp((confidence - chance) / max(1 - disputed - chance, 1e-9), 0.45, 0.65)
        # Annotators err mostly on hard examples, which looks like underfitting. But if a well-calibrated network
        # starts to memorise in the first half of the run, its earlier predictions are the better targets.
        overfitting = self._tracker.settled and disputed < 0.8 * estimate.disagreement
        if overfitting and self._memorised is None:
            early = run.epoch < run.planned_epochs / 2
            self._memorised = float(early and estimate.anchor_rate > 0.01 and self._tracker.calibration > 0.67)
            if self._memorised:
                self._targets.restart_from(*self._tracker.trusted_predictions())
        return max(evidence, self._memorised or 0.0)

    def _update_memorisation_score(self, estimate: NoiseEstimate, disputed: float, learned: bool) -> None:
        """Raise the ELR weight only when memorisation is detected, since ELR also preserves early mistakes.

        The correction slows memorisation enough to hide it from the tracker, but not these two signs of it.
        """
        score = max(self._memorisation_score, self._memorised or 0.0)
        if learned:
            if self._disputed_when_learned is None:
                self._disputed_when_learned = disputed
            # Training on wrong labels has lowered their examples' confidence, so the most confident hold few.
            score = max(score, 1 - ramp(_persisting(estimate), 0.6, 0.75))
            # Many labels that were disputed are now fitted.
            score = max(score, ramp(self._disputed_when_learned - disputed, 0.05, 0.09))
        self._memorisation_score = score


def _count_predictions(probs: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """The rows, the disputed labels and the summed confidence; then how often each class is predicted."""
    confidence, predicted = probs.max(1)
    valid = valid & confidence.isfinite()
    totals = torch.where(valid, torch.stack([valid, predicted != labels, confidence]), 0).sum(1)
    return torch.cat([totals, probs.new_zeros(probs.shape[1]).index_add_(0, predicted, valid.to(probs.dtype))])


def _class_health(estimate: NoiseEstimate, predicted: Tensor) -> tuple[Tensor, Tensor]:
    """Which classes are hardly predicted, and how safe it is to correct each label, from 0 to 1.

    A class that is predicted less often than it is labelled would be explained away as noise, and so be predicted
    less still. Its labels are believed more, until it recovers.
    """
    count, total = len(predicted), predicted.sum()
    shares = estimate.label_counts / estimate.label_counts.sum()
    at_risk = (10 * predicted < shares * total) & (shares * total >= 5)
    # Many labels of a rare class are noise from the others, so it is rightly predicted less often.
    received = estimate.anchor_rate / (count - 1)
    own = ((shares - received) / max(1 - count * received, 0.1)).clamp(shares / 4, shares)
    expected = torch.where(shares < 0.7 / count, own, shares) * total
    return at_risk, _safety(predicted, expected)


def _safety(predicted: Tensor, expected: Tensor) -> Tensor:
    return ((predicted / expected.clamp_min(1e-9) - 0.5) / 0.4).clamp(0, 1)


def _persisting(estimate: NoiseEstimate) -> float:
    """The share of the disputes that would remain among the very surest predictions."""
    return estimate.floor / max(estimate.anchor_rate, 1e-9)
