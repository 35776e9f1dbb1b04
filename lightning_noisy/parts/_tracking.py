"""The noise estimate that the predictions of ordinary training steps support."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_noisy.core import Buffered, ExampleTable, Run, Step, first_visits, saved
from lightning_noisy.estimation import NoiseEstimate, TopPredictions, lost_classes, ramp
from lightning_noisy.parts._probing import FeatureProbe
from lightning_noisy.parts._running_predictions import RunningPredictions
from lightning_noisy.posterior import (
    Checked,
    Evidence,
    NoiseModel,
    ProbeVerdict,
    caveat,
    describe,
    dispute_margin,
    least_rate,
    looks_memorised,
    plausible_range,
    sample_of,
    shown_without_anchors,
)

# Networks learn and memorise on a logarithmic scale of time, so the model is refitted when the run has grown this much.
_GROWTH = 1.3
# Confidence over accuracy, both above chance. It is about 1 once a network has fitted its labels.
_UNDERFITTED, _FITTED = 0.5, 0.8
# This only bounds the cost.
_JUDGED_ROWS = 8192
_RARER = "The network hardly ever gives the rarer answers, so their labels all look wrong to it."
_ONE_EPOCH = "One epoch's predictions are largely those of an untrained network, so the noise rate may be too high."


class NoiseTracker(Buffered):
    """Estimates the noise from the logits and features of ordinary training steps, with no pass of its own.

    It averages each example's predictions over the epochs, and keeps the average as it stood before the network began
    to memorise. Assign it to an attribute, call :meth:`record` from ``observe`` and :meth:`update` from ``end_epoch``.

    Args:
        features: Whether a probe of the features joins the predictions.
    """

    depends_on_labels = True
    #: The last epoch, counted from the first recorded, whose predictions are in the estimate.
    trusted_epoch: int = saved("trusted", 0)
    #: Whether memorisation is far on, after which the estimate no longer changes.
    settled: bool = saved("settled", False)
    #: The width of the logits, and how many yes-or-no labels an example has, if any.
    num_classes: int = saved("num_classes", 0)
    num_tags: int = saved("num_tags", 0)
    #: The share of labels that the running predictions dispute, after each epoch.
    disputed_shares: tuple[float, ...] = saved("disputed", ())
    #: Which examples have a trusted prediction.
    seen: Tensor | None = saved("seen")
    #: The fields of a finished :class:`NoiseEstimate` that came with the state. It is reported in place of the noise
    #: model's until other predictions are trusted.
    standing_estimate: dict[str, Any] | None = saved("estimate")
    # At each assessment: the mean margin of the predictions over the labels, times their agreement with them. It rises
    # while the network learns the classes, and falls as it memorises.
    _dispute_margins: tuple[float, ...] = saved("protests", ())
    # The number of epochs at the last assessment.
    _assessed_after: int = saved("looked", 0)
    _fitted: dict[str, Any] | None = saved("noise")
    _predictions: list[Tensor] | None = saved("predictions")
    # Whether it is settled and has met every example, so that steps need no longer be recorded.
    _complete: bool = saved("complete", False)

    def __init__(self, *, features: bool = True) -> None:
        super().__init__()
        self._running = RunningPredictions().saved_as("running")
        #: How often each example has been recorded.
        self.visits = ExampleTable(dtype=torch.int32).saved_as("visits")
        self.probe = FeatureProbe().saved_as("probe") if features else None
        self._is_last_epoch = self._cannot_improve = False
        self._class_names: Sequence[str] | None = None
        self._described: tuple[Any, NoiseEstimate | None] = (None, None)

    @property
    def estimate(self) -> NoiseEstimate | None:
        """The current estimate; ``None`` before the first epoch has ended."""
        if self.standing_estimate is not None:
            return NoiseEstimate(**self.standing_estimate)
        if (noise := self.noise_model) is None or self.seen is None:
            return None
        if self._described[0] is not self.seen:
            self._described = self.seen, describe(noise, self.evidence, self.seen, self.caveat)
        return self._described[1]

    @property
    def rates(self) -> tuple[float, float, float] | None:
        """The low end of the range, the rate and the high end. Unlike :attr:`estimate`, this builds no T."""
        if (noise := self.noise_model) is None:
            return None
        if (standing := self.standing_estimate) is not None:
            return standing["interval"][0], standing["rate"], standing["interval"][1]
        low, high = plausible_range(noise)
        return low, noise.rate, high

    @property
    def model_rate(self) -> float | None:
        """The rate that the predictions show, whatever any checked labels say."""
        estimate = self.standing_estimate or self._fitted
        return None if estimate is None else estimate["rate"]

    @property
    def caveat(self) -> str | None:
        """That of the estimate."""
        return self.model_caveat

    @property
    def model_caveat(self) -> str | None:
        """Why the noise model's rate may be off, whatever any checked labels say."""
        if (noise := self.noise_model) is None:
            return None
        if self.num_tags > 1 and _misses_rarer_answers(*self.trusted_predictions(), self.num_tags):
            return _RARER
        if len(self.disputed_shares) == 1 and not (noise.memorised or self._rests_on_inputs(noise)):
            return _ONE_EPOCH
        return caveat(noise, self._class_names)

    @property
    def calibration(self) -> float:
        """Confidence over agreement, both above chance, at the trusted epoch: well below 1 if it was underfitted."""
        return _calibration(*self.trusted_predictions(), self.num_classes)

    def trusted_predictions(self) -> tuple[TopPredictions, Tensor]:
        """The network's predictions behind the estimate, and which examples have any."""
        if self._predictions is None or self.seen is None:
            raise RuntimeError("There are no predictions yet: fit for at least one epoch first.")
        return TopPredictions(*self._predictions), self.seen

    def prepare(self, run: Run) -> None:
        self.num_tags = run.num_tags
        self._class_names = run.class_names
        if self.probe is not None:
            self.probe.tags = max(run.num_tags, 1)

    def begin_training(self, run: Run) -> None:
        self._class_names = run.class_names
        if self.probe is not None:
            self.probe.resume(max(self.num_tags, 1), len(self.disputed_shares))

    def begin_epoch(self, run: Run) -> None:
        self._is_last_epoch = run.epoch + 1 == run.planned_epochs

    def end_epoch(self, run: Run) -> None:
        self._cannot_improve = run.predictions_dependent

    def record(self, step: Step) -> None:
        """Note a step's predictions."""
        if self.probe is not None:
            self.probe.record(step)
        if not self._complete:
            assert step.ids is not None
            self._buffer(step.unweighted.kept_logits, step.labels, step.valid, step.ids)

    def update(self, learning: bool | None = None) -> None:
        """Revise the estimate with the epoch that has just ended.

        Args:
            learning: Whether the network's predictions are now better than those trusted, if you can measure that.
        """
        # A network that memorises, or is trained toward this estimate, grows more confident without learning more.
        learning = False if self._cannot_improve else learning
        running, seen = self._running.values, self.visits.values > 0
        probed = self.probe is not None and self.probe.update(
            running.labels, seen, self.num_classes, self.checked, self._is_last_epoch
        )
        if not seen.any() or (self._complete and not probed):
            return
        is_first = self.noise_model is None
        if probed and (earlier := self.noise_model) is not None:
            self._refit(earlier, running, seen)
        if not self.settled:
            self.disputed_shares += (int((running.disagrees & seen).count_nonzero()) / int(seen.count_nonzero()),)
            if len(self.disputed_shares) >= _GROWTH * self._assessed_after or self._is_last_epoch:
                self._assess(running, seen, learning)
        self._add_newcomers(running, seen)
        if is_first and self.num_tags <= 1 and self._began_memorised(running, seen):
            self._set_network_aside(seen)
        self._complete = self.settled and bool(seen.all())

    def _refit(self, earlier: NoiseModel, running: TopPredictions, seen: Tensor) -> None:
        """With a new probe. The rows that a sampler draws first are not typical, so the latecomers count too."""
        self._add_newcomers(running, seen)
        noise = self.evidence.fit(seen)
        if (noise if self.standing_estimate is None else earlier).rate < self._certain_by_probe:
            # The stored predictions hide noise that the probe is sure of, so it takes their place.
            noise = self._fit_probe_alone(seen)
        support = earlier.support and max(earlier.support - max(earlier.rate - noise.rate, 0.0), 0.0)
        self._store(replace(noise, memorised=earlier.memorised), support)

    def _began_memorised(self, running: TopPredictions, seen: Tensor) -> bool:
        """A new network on easy labels disputes few too, but is unsure. Only a table's probe is a match for one."""
        probe = None if self.table_verdict is None else self.evidence.probe
        rows = sample_of((seen if probe is None else seen & probe.present).nonzero()[:, 0], _JUDGED_ROWS)
        is_fitted = _calibration(running, seen, self.num_classes) >= _FITTED
        return is_fitted and looks_memorised(running.rows(rows), probe and probe.rows(rows), self.num_classes)

    def _set_network_aside(self, seen: Tensor) -> None:
        """It had memorised the labels before the fit began, as a checkpoint may have, and no later epoch is better."""
        reads_table = self.probe is not None and self.probe.reads_table
        self._store(replace(self._fit_probe_alone(seen), memorised=not reads_table), 0.0)
        self.settled = True

    def _fit_probe_alone(self, seen: Tensor) -> NoiseModel:
        """Its predictions, where it has any, replace the network's."""
        network, probe, _ = self.evidence
        if probe is not None:
            probed = probe.present[:, None]
            self.standing_estimate = None
            self._predictions = [new.to(old).where(probed, old) for new, old in zip(probe, network, strict=True)]
        return self.evidence.fit(seen)

    def _add_newcomers(self, running: TopPredictions, seen: Tensor) -> None:
        """Examples met for the first time since the trusted epoch cannot have been memorised yet."""
        assert self.seen is not None
        pairs = zip(self._predictions or running, running, strict=True)
        self._predictions = [torch.where(self.seen[:, None], old, new) for old, new in pairs]
        self.seen = seen

    @property
    def noise_model(self) -> NoiseModel | None:
        """What was fitted to :attr:`evidence`; ``None`` before the first epoch has ended."""
        return None if self._fitted is None else NoiseModel(**self._fitted)

    @property
    def checked(self) -> Checked | None:
        """The checked labels that it goes by."""
        return None

    @property
    def evidence(self) -> Evidence:
        """The trusted predictions, and the probe's."""
        return self.evidence_of(self.trusted_predictions()[0])

    def evidence_of(self, network: TopPredictions) -> Evidence:
        """Other predictions of the network, and the probe's."""
        return Evidence(network, None if self.probe is None else self.probe.predictions, self.num_classes)

    def _assess(self, running: TopPredictions, seen: Tensor, measured: bool | None) -> None:
        """Trust this epoch if the network is still learning, and hides no noise that the probe is sure of."""
        epochs = len(self.disputed_shares)
        disputed = self.disputed_shares[-1]
        trusted = self.noise_model
        earlier = self._dispute_margins
        margin = dispute_margin(running.rows(seen))
        learning = measured
        if learning is None or trusted is None:
            learning = trusted is None or self._was_underfitted(trusted) or margin > max(earlier[-1], max(earlier) / 2)
        if measured and self.probe is not None:
            # What the probe took for noise may be its own mistakes.
            self.probe.least_rate = 0.0
        follows_trusted = self._assessed_after == self.trusted_epoch + 1
        self._dispute_margins += (margin,)
        self._assessed_after = epochs
        if learning or follows_trusted:
            noise = self.evidence_of(running).fit(seen)
            support = 0.0 if trusted is None else self._certain_rate(noise, trusted, running, seen)
            if trusted is None or (learning and noise.rate >= self._certain_by_probe):
                self._store(noise, support)
                self.trusted_epoch = epochs - 1
                # Every example now counts as new, and so takes its running prediction.
                self.seen = torch.zeros_like(seen)
                self.standing_estimate = None
            else:
                self._store(trusted, support)
        elif measured is None:
            self.settled = margin < max(earlier) / 2 and disputed < self.disputed_shares[self.trusted_epoch] / 2

    def _certain_rate(self, noise: NoiseModel, trusted: NoiseModel, running: TopPredictions, seen: Tensor) -> float:
        """The part of this epoch's rate that is beyond doubt.

        Noise stays as training goes on. The mistakes of an underfitted network, which look like it, do not. So the
        rate's fall since the trusted epoch, for each doubling of the run, is taken off.
        """
        fall = max(trusted.rate - noise.rate, 0.0) / math.log2(len(self.disputed_shares) / (self.trusted_epoch + 1))
        rate = (least_rate(noise) - fall) * ramp(_calibration(running, seen, self.num_classes), _UNDERFITTED, _FITTED)
        return shown_without_anchors(rate, self.evidence_of(running), seen) if rate > self._certain_by_probe else rate

    def _was_underfitted(self, trusted: NoiseModel) -> bool:
        """Whether any later epoch is better than the trusted one. An untrained network disputes many labels too."""
        if self._rests_on_inputs(trusted):
            return False
        if self.num_tags > 1:
            unlearned = _misses_rarer_answers(*self.trusted_predictions(), self.num_tags)
        else:
            unlearned = trusted.agreement.is_at_chance()
        return self.trusted_epoch == 0 or unlearned or self.calibration < _UNDERFITTED

    def _rests_on_inputs(self, noise: NoiseModel) -> bool:
        return noise.by_probe and self.probe is not None and self.probe.reads_inputs

    @property
    def table_verdict(self) -> ProbeVerdict | None:
        """The probe's, if the inputs are a table. It then decides whether there is any noise to be sure of."""
        return self.probe.verdict(self.num_classes) if self.probe is not None and self.probe.reads_table else None

    @property
    def _certain_by_probe(self) -> float:
        return 0.0 if self.probe is None else self.probe.least_rate

    def _store(self, noise: NoiseModel, support: float | None) -> None:
        if support and (verdict := self.table_verdict) is not None and not verdict.is_sound:
            # A network that is slow to learn a table makes steady mistakes, which look just like noise.
            support = 0.0
        fields = vars(noise) | {"support": None if support is None else max(support, self._certain_by_probe)}
        self._fitted = tree_map_only(Tensor, lambda tensor: tensor.to(self.visits.values.device), fields)

    def allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        self.num_classes = num_classes

    def _process(self, *columns: Tensor) -> None:
        logits, labels, valid, ids = columns
        step = Step(logits, labels, first_visits(ids, valid & logits.amax(1).isfinite()), ids)
        visits = self.visits.read(step) + 1
        self.visits.write(step, visits)
        # Visit k gets weight k, so the guesses of the untrained network fade.
        self._running.update(step, (2 / (visits + 1)).to(logits.dtype)[:, None])


def _misses_rarer_answers(top: TopPredictions, seen: Tensor, tags: int) -> bool:
    """Whether each tag's rarer answer is predicted, over all tags, under half as often as it is given."""
    total = seen.view(-1, tags).sum(0)
    given, predicted = (((answers == 1) & seen).view(-1, tags).sum(0) for answers in (top.labels, top.predicted))
    given, predicted = (torch.where(2 * given < total, yes, total - yes).sum() for yes in (given, predicted))
    return bool(lost_classes(predicted[None], given[None], factor=2, least=1))


def _calibration(top: TopPredictions, seen: Tensor, num_classes: int) -> float:
    confidence, disputed = (float(values[seen].float().mean()) for values in (top.confidence, top.disagrees))
    chance = 1 / num_classes
    return (confidence - chance) / (1 - disputed - chance) if 1 - disputed > chance else 0.0
