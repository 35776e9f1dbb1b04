"""Per-example predictions gathered during training, and the noise estimate that they support."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_noisy.core import Buffered, ExampleTable, Run, Step, first_visits, saved
from lightning_noisy.estimation import WIDTH, NoiseEstimate, TopPredictions, ramp
from lightning_noisy.parts._probing import FeatureProbe
from lightning_noisy.posterior import (
    Checked,
    Evidence,
    NoiseModel,
    ProbeVerdict,
    caveat,
    describe,
    is_at_chance,
    least_rate,
    plausible_range,
    shown_without_anchors,
)

# Networks learn and memorise on a logarithmic scale of time, so the model is refitted when the run has grown this much.
_GROWTH = 1.3
# A network that has fitted its labels is about as sure as it is right. These are shares of that.
_UNDERFITTED, _FITTED = 0.5, 0.8
_RARER = "The network hardly ever gives the rarer answers, so their labels all look wrong to it."
_ONE_EPOCH = "One epoch's predictions are largely those of an untrained network, so the noise rate may be too high."


class RunningPredictions(Buffered):
    """A moving average of each example's prediction, as its label and top few classes: 30 bytes each."""

    def __init__(self) -> None:
        super().__init__()
        self._classes = ExampleTable(WIDTH, dtype=torch.int16).saved_as("classes")
        self._probs = ExampleTable(WIDTH).saved_as("probs")

    @property
    def values(self) -> TopPredictions:
        """Those of every example."""
        return TopPredictions(self._classes.values, self._probs.values)

    def blend(self, step: Step, rate: Tensor | float) -> Tensor:
        """Move the stored predictions ``rate`` of the way to the step's, and return them as ``[B, C]``."""
        assert step.ids is not None
        classes, stored = self._classes.read(step).long(), self._probs.read(step).to(step.probs.dtype)
        blended = stored.new_zeros(step.probs.shape).scatter_add_(1, classes, stored).lerp_(step.probs, rate)
        self._buffer(blended, step.labels, step.valid, step.ids)
        return blended

    def _process(self, *columns: Tensor) -> None:
        blended, labels, valid, ids = columns
        top = TopPredictions.from_dense(blended, labels)
        step = Step(blended, labels, first_visits(ids, valid & top.probs[:, 0].isfinite()), ids)
        self._classes.write(step, top.classes)
        self._probs.write(step, top.probs)

    def _allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        self._classes.dtype = torch.int16 if num_classes <= 1 << 15 else torch.int32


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
    num_classes: int = saved("num_classes", 0)
    num_tags: int = saved("num_tags", 0)
    # The share of labels that the running predictions dispute, after each epoch.
    disputed_shares: tuple[float, ...] = saved("disputed", ())
    # At each look: the predictions' mean lead over the labels, times their agreement with them.
    _protests: tuple[float, ...] = saved("protests", ())
    _looked: int = saved("looked", 0)
    _fitted: dict[str, Any] | None = saved("noise")
    # What a checkpoint of format 1 had estimated. It stands until a later epoch is trusted.
    standing_estimate: dict[str, Any] | None = saved("estimate")
    _predictions: list[Tensor] | None = saved("predictions")
    seen: Tensor | None = saved("seen")
    _complete: bool = saved("complete", False)

    def __init__(self, *, features: bool = True) -> None:
        super().__init__()
        self._running = RunningPredictions().saved_as("running")
        self.visits = ExampleTable(dtype=torch.int32).saved_as("visits")
        self.probe = FeatureProbe().saved_as("probe") if features else None
        self._is_last_epoch = self._echoing = False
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
        own = self.standing_estimate or {"rate": noise.rate, "interval": plausible_range(noise)}
        return own["interval"][0], own["rate"], own["interval"][1]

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
        return _ONE_EPOCH if len(self.disputed_shares) == 1 and not self._rests_on_inputs(noise) else caveat(noise)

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
        if self.probe is not None:
            self.probe.tags = max(run.num_tags, 1)

    def begin_training(self, run: Run) -> None:
        if self.probe is not None:
            self.probe.tags = max(self.num_tags, 1)
            if self.disputed_shares and not self.probe._epochs:
                self.probe.forgo_features()
        # A checkpoint of format 1 has the predictions without their model, which no step should have to fit.
        _ = self.noise_model

    def begin_epoch(self, run: Run) -> None:
        self._is_last_epoch = run.epoch + 1 == run.planned_epochs

    def end_epoch(self, run: Run) -> None:
        self._echoing = run._echoing

    def record(self, step: Step) -> None:
        """Note a step's predictions."""
        if self.probe is not None:
            self.probe.record(step)
        if not self._complete:
            assert step.ids is not None
            self._buffer(step.unweighted._kept_logits, step.labels, step.valid, step.ids)

    def update(self, learning: bool | None = None) -> None:
        """Revise the estimate with the epoch that has just ended.

        Args:
            learning: Whether the network's predictions are now better than those trusted, if you can measure that.
        """
        # A network that memorises, or is trained on its own beliefs, grows surer, which is not learning.
        learning = False if self._echoing else learning
        running, seen = self._running.values, self.visits.values > 0
        probed = self.probe is not None and self.probe.update(
            running.labels, seen, self.num_classes, self.checked, self._is_last_epoch
        )
        if not seen.any() or (self._complete and not probed):
            return
        if probed and self.seen is not None and (earlier := self.noise_model) is not None:
            self._refit(earlier, running, seen)
        if not self.settled:
            self.disputed_shares += (int((running.disagrees & seen).count_nonzero()) / int(seen.count_nonzero()),)
            if len(self.disputed_shares) >= _GROWTH * self._looked or self._is_last_epoch:
                self._look(running, seen, learning)
        self._admit(running, seen)
        self._complete = self.settled and bool(seen.all())

    def _refit(self, earlier: NoiseModel, running: TopPredictions, seen: Tensor) -> None:
        """With a new probe. The rows that a sampler draws first are not typical, so the latecomers count too."""
        assert self.probe is not None
        self._admit(running, seen)
        noise = self.evidence.fit(seen)
        if (noise if self.standing_estimate is None else earlier).rate < self._probe_support:
            # The stored predictions hide noise that the probe is sure of, so it takes their place.
            probe, network = self.probe.predictions, self.trusted_predictions()[0]
            assert probe is not None
            probed, self.standing_estimate = probe.confidence[:, None] > 0, None
            self._predictions = [new.to(old).where(probed, old) for new, old in zip(probe, network, strict=True)]
            noise = self.evidence.fit(seen)
        self._keep(noise, earlier.support and max(earlier.support - max(earlier.rate - noise.rate, 0.0), 0.0))

    def _admit(self, running: TopPredictions, seen: Tensor) -> None:
        """Examples met for the first time since the trusted epoch cannot have been memorised yet."""
        assert self.seen is not None
        pairs = zip(self._predictions or running, running, strict=True)
        self._predictions = [torch.where(self.seen[:, None], old, new) for old, new in pairs]
        self.seen = seen

    @property
    def noise_model(self) -> NoiseModel | None:
        if self._fitted is None and self.seen is not None and self._predictions is not None:
            self._keep(self.evidence.fit(self.seen), None)
        return None if self._fitted is None else NoiseModel(**self._fitted)

    @property
    def checked(self) -> Checked | None:
        return None

    @property
    def evidence(self) -> Evidence:
        return self.evidence_of(self.trusted_predictions()[0])

    def evidence_of(self, network: TopPredictions) -> Evidence:
        return Evidence(network, None if self.probe is None else self.probe.predictions, self.num_classes)

    def _look(self, running: TopPredictions, seen: Tensor, measured: bool | None) -> None:
        """Trust this epoch if the network is still learning, and hides no noise that the probe is sure of."""
        epochs, trusted, before = len(self.disputed_shares), self.noise_model, self._protests
        protest = float((running.confidence - running.probs[:, 0]).sum() / seen.sum()) * (1 - self.disputed_shares[-1])
        learning = measured
        if learning is None or trusted is None:
            learning = trusted is None or self._was_underfitted(trusted) or protest > max(before[-1], max(before) / 2)
        if measured and self.probe is not None:
            # What the probe took for noise may be its own mistakes.
            self.probe.least_rate = 0.0
        follows = self._looked == self.trusted_epoch + 1
        self._protests, self._looked = (*before, protest), epochs
        if learning or follows:
            evidence = self.evidence_of(running)
            noise, support = evidence.fit(seen), 0.0
            if trusted is not None:
                # Noise stays as training goes on. The mistakes of an underfitted network, which look like it, do not.
                fall = max(trusted.rate - noise.rate, 0.0) / math.log2(epochs / (self.trusted_epoch + 1))
                calibration = _calibration(running, seen, self.num_classes)
                support = (least_rate(noise) - fall) * ramp(calibration, _UNDERFITTED, _FITTED)
                if support > self._probe_support:
                    support = shown_without_anchors(support, evidence, seen)
            if trusted is None or (learning and noise.rate >= self._probe_support):
                self._keep(noise, support)
                self.trusted_epoch, self.seen, self.standing_estimate = epochs - 1, torch.zeros_like(seen), None
            else:
                self._keep(trusted, support)
        elif measured is None:
            self.settled = (
                protest < max(before) / 2 and self.disputed_shares[-1] < self.disputed_shares[self.trusted_epoch] / 2
            )

    def _was_underfitted(self, trusted: NoiseModel) -> bool:
        """Whether any later epoch is better than the trusted one. An untrained network also protests at many labels."""
        if self._rests_on_inputs(trusted):
            return False
        top, seen = self.trusted_predictions()
        unlearned = _misses_rarer_answers(top, seen, self.num_tags) if self.num_tags > 1 else is_at_chance(trusted)
        return self.trusted_epoch == 0 or unlearned or self.calibration < _UNDERFITTED

    def _rests_on_inputs(self, noise: NoiseModel) -> bool:
        return noise.by_probe and self.probe is not None and self.probe.reads_inputs

    @property
    def _verdict_on_table(self) -> ProbeVerdict | None:
        """The probe's, if the inputs are a table. It then decides whether there is any noise to be sure of."""
        return self.probe.verdict(self.num_classes) if self.probe is not None and self.probe.reads_table else None

    @property
    def _probe_support(self) -> float:
        return 0.0 if self.probe is None else self.probe.least_rate

    def _keep(self, noise: NoiseModel, support: float | None) -> None:
        if support and (verdict := self._verdict_on_table) is not None and not verdict.is_sound:
            # A network that is slow to learn a table makes steady mistakes, which look just like noise.
            support = 0.0
        fields = vars(noise) | {"support": None if support is None else max(support, self._probe_support)}
        self._fitted = tree_map_only(Tensor, lambda own: own.to(self.visits.values.device), fields)

    @property
    def _num_classes(self) -> Any:
        return self.num_classes

    @property
    def _disputed(self) -> Any:
        return self.disputed_shares

    @property
    def _inherited(self) -> Any:
        return self.standing_estimate

    @property
    def _noise(self) -> Any:
        return self.noise_model

    @property
    def _evidence(self) -> Any:
        return self.evidence

    @property
    def _checked(self) -> Any:
        return self.checked

    @property
    def _probe(self) -> Any:
        return self.probe

    @property
    def _seen(self) -> Any:
        return self.seen

    @property
    def _visits(self) -> Any:
        return self.visits

    def _allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        self.num_classes = num_classes

    def _process(self, *columns: Tensor) -> None:
        logits, labels, valid, ids = columns
        step = Step(logits, labels, first_visits(ids, valid & logits.amax(1).isfinite()), ids)
        visits = self.visits.read(step) + 1
        self.visits.write(step, visits)
        # Visit k gets weight k, so the guesses of the untrained network fade.
        self._running.blend(step, (2 / (visits + 1)).to(logits.dtype)[:, None])
        self._running._flush()


def _misses_rarer_answers(top: TopPredictions, seen: Tensor, tags: int) -> bool:
    """Whether each tag's rarer answer is predicted, over all tags, under half as often as it is given."""
    total = seen.view(-1, tags).sum(0)
    given, predicted = (((answers == 1) & seen).view(-1, tags).sum(0) for answers in (top.labels, top.predicted))
    given, predicted = (torch.where(2 * given < total, yes, total - yes).sum() for yes in (given, predicted))
    return bool(2 * predicted < given)


def _calibration(top: TopPredictions, seen: Tensor, num_classes: int) -> float:
    confidence, disputed = (float(values[seen].float().mean()) for values in (top.confidence, top.disagrees))
    chance = 1 / num_classes
    return (confidence - chance) / (1 - disputed - chance) if 1 - disputed > chance else 0.0
