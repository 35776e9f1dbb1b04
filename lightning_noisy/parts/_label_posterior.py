"""The belief about each example's true class while a network trains on it."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_noisy.core import Part, Run, Step, saved
from lightning_noisy.core._lost_classes import hardly_predicted
from lightning_noisy.estimation._candidates import log_probabilities
from lightning_noisy.estimation._evidence import Calibration, sample_of
from lightning_noisy.estimation._noise import certainty, least_rate, ramp, unlearned_classes
from lightning_noisy.estimation._posterior import NoiseModel
from lightning_noisy.parts._checked_tracker import CheckedTracker
from lightning_noisy.parts._teaching import Teaching
from lightning_noisy.parts._tracking import RunningPredictions
from lightning_noisy.parts._withheld import WithheldLabels, lead_of, likeliest_weights

# As in early-learning regularisation.
_RECENT_RATE = 0.3
_FLOOR = 1e-6
# The memorised share at which a stalled network is held in full.
_HELD = 0.1
# These only bound the cost of an epoch's end, and of the tables that spare a step most of its work.
_SAMPLE_ROWS, _SAMPLE_VALUES, _TABLE_VALUES = 4096, 1 << 20, 1 << 22


class Beliefs(NamedTuple):
    """About a step's examples.

    Attributes:
        prior: ``[B, C]``, before the label is read.
        posterior: ``[B, C]``, after it.
        doubted: ``[B]``, from 0 to 1: how far the label may be overruled. It is 0 for a class not yet learned.
        leaning: ``[B]``: how far the target may lean on the prior. It is more where a class is held unlearned.
    """

    prior: Tensor
    posterior: Tensor
    doubted: Tensor
    leaning: Tensor


class _PriorTracker(CheckedTracker):
    """A held network's later epochs make a better prior, but they echo it. So the estimate shown is from before."""

    _before: dict[str, Any] | None = saved("before")

    @property
    def _shown(self) -> NoiseModel | None:
        return self._noise if self._before is None else NoiseModel(**self._before)

    def _meet_echo(self, learning: bool | None) -> bool | None:
        self._before = self._before or self._fitted
        return learning


class LabelPosterior(Part):
    """A prior from the tracker's evidence and the network's recent predictions, times the likelihood of the label.

    A few labels are withheld from the network to weigh the two, and to measure memorisation. Call :meth:`record` from
    ``observe`` and :meth:`update` from ``end_epoch``, and train on no label that :meth:`withheld` marks.
    """

    depends_on_labels = True
    # Of the tracker's prior and of the recent predictions.
    _weights: tuple[float, ...] = saved("weights", (0.0, 1.0))
    _bias: Tensor | None = saved("bias")
    # For each label; with tags, for each answer to each.
    _doubted: Tensor | None = saved("doubted")
    _num_tags: int = saved("num_tags", 0)

    def __init__(self) -> None:
        self.tracker = _PriorTracker().saved_as("tracker")
        self._recent = RunningPredictions().saved_as("targets")
        self._withheld = WithheldLabels().saved_as("withheld")
        #: What the fit's checked labels change.
        self.teaching = Teaching().saved_as("teaching")
        self._tables: tuple[Tensor, Tensor] | None = None
        self._scale, self._leaning = 0.0, torch.empty(0)

    @property
    def certainty(self) -> float:
        """From 0, if the labels could all be right, to 1. T is scaled by it."""
        if (noise := self.tracker._noise) is None:
            return 0.0
        # A slow learner's own mistakes pass for certain noise, so only the probe of the inputs may vouch for any.
        return certainty(replace(noise, support=self.tracker._probe_support))

    @property
    def memorised(self) -> float:
        """The most that the network has yet memorised, as a share of the labels that it would otherwise dispute."""
        return self._withheld.memorised

    @property
    def stalled(self) -> bool:
        """Whether the network's gains have become mostly memorisation."""
        # Slow learning looks just like a stall.
        return False

    @property
    def holding(self) -> float:
        """From 0 to 1, how far a network that only memorises should be held, though the noise is not certain."""
        return self.stalled * (1 - self.certainty) * ramp(self.memorised, 0, _HELD)

    @property
    def overconfidence(self) -> float:
        """How much surer the network is on the withheld rows than it is right, less the certain noise."""
        if (noise := self.tracker._noise) is None or not len(rows := self._sample(withheld=True)):
            return 0.0
        recent = self._recent.values.rows(rows)
        return float((recent.confidence - 1 + recent.disagrees.float()).mean()) - least_rate(noise)

    @property
    def outgrown(self) -> float:
        """From 0 to 1, how sure it is that the network is a better model than the probe of the features."""
        return self._withheld.outgrown

    @property
    def is_behind(self) -> bool:
        """Whether the network is, on the withheld labels, a worse model than the probe."""
        return self._withheld.is_behind

    @property
    def label_counts(self) -> Tensor:
        """Of the examples met so far."""
        top, seen = self.tracker.trusted_predictions()
        return top.classes[:, 0][seen].bincount(minlength=self.tracker._num_classes)

    @property
    def unlearned(self) -> list[int]:
        """Classes that the network hardly predicts."""
        if (noise := self.tracker._noise) is None:
            return []
        recent = self._recent.values.rows(self._sample(withheld=False))
        predicted, given = (own.bincount(minlength=len(noise.bias)) for own in (recent.predicted, recent.labels))
        return hardly_predicted(predicted, given)

    def prepare(self, run: Run) -> None:
        self._num_tags = run.num_tags
        self.begin_epoch(run)

    def begin_training(self, run: Run) -> None:
        if (noise := self.tracker._noise) is not None and self._bias is not None:
            self._tabulate(noise)
        elif noise is not None:
            # A checkpoint of format 1 has the predictions, and nothing that is worked out from them.
            self._revise(noise, measure=False)
        if self.teaching.began:
            self.teaching.begin_if_due(run, self.tracker)
        run._echoing = self._echoes

    def begin_epoch(self, run: Run) -> None:
        self.teaching.begin_if_due(run, self.tracker)
        run._echoing = self._echoes

    @property
    def description(self) -> str | None:
        """For the log, if the noise of the labels is not what there is to say."""
        return None

    def relabel(self, step: Step) -> Step:
        """The step whose labels are the evidence. Give the other methods that one."""
        return step

    def standing(self, step: Step, recent: Tensor) -> Tensor | None:
        """``[B, C]``: the target while no noise is certain; ``None`` for the labels."""
        return None

    def record(self, step: Step) -> Tensor:
        """Note a step, and return the ``[B, C]`` recent predictions of its examples."""
        self.tracker.record(step)
        return self._recent.blend(step.unweighted, _RECENT_RATE)

    def withheld(self, step: Step) -> Tensor | None:
        """Which of the step's labels the network must not see."""
        assert step.ids is not None
        return self._withheld.among(step.ids)

    def beliefs(self, step: Step, recent: Tensor) -> Beliefs:
        """From the end of the first epoch on, given what :meth:`record` returned."""
        assert step.ids is not None and self._doubted is not None
        kinds = step.labels + 2 * (step.ids % self._num_tags) if self._num_tags else step.labels
        if self._tables is None:
            fixed, likelihoods = self._fixed_logits(step.ids), self._likelihoods(kinds)
        else:
            fixed, likelihoods = self._tables[0].index_select(0, step.ids), self._tables[1].index_select(0, kinds)
        prior = torch.add(fixed, (recent + _FLOOR).log_(), alpha=self._weights[1]).softmax(1)
        posterior = (prior + _FLOOR).mul_(self._of_step(step, likelihoods))
        posterior.div_(posterior.sum(1, keepdim=True))
        doubted = self._doubted.index_select(0, kinds)
        leaning = doubted if self._leaning is self._doubted else self._leaning.index_select(0, kinds)
        return Beliefs(prior, posterior, doubted, leaning)

    def update(self, run: Run) -> None:
        """Revise the beliefs with the epoch that has just ended."""
        self.tracker.update(self._has_improved())
        if (noise := self.tracker._noise) is not None:
            self._revise(noise, measure=bool(self._withheld.share))
            # One epoch to withhold them, and one to use what they show.
            if run.epoch + 2 < run.planned_epochs:
                self._withheld.begin(noise.disagreement * int(self.label_counts.sum()))

    @property
    def _echoes(self) -> bool:
        return self.holding > 0 or self.tracker._before is not None or self.teaching.began

    def _has_improved(self) -> bool | None:
        """A network trained on the probe's posterior echoes it, so only withheld labels can show it to be better."""
        if (noise := self.tracker._noise) is None or not self.tracker._rests_on_inputs(noise) or not certainty(noise):
            return None
        rows = self._sample(withheld=True)
        network, trusted = self.tracker._running.values.rows(rows), self.tracker._evidence.rows(rows).log_prior(noise)
        lead, error = lead_of(torch.stack([trusted.argmax(1) != network.labels, network.disagrees]))
        return lead > error

    def _revise(self, noise: NoiseModel, measure: bool) -> None:
        trained, (self._weights, shares) = self._sample(withheld=False), self._expected(noise)
        logits, shares = self._logits(trained, noise), shares.cpu().double()
        if measure and len(held := self._sample(withheld=True)):
            self._withheld.measure(self._disputes(held), self._disputes(trained))
            own, labels = self._logits(held, noise), self._recent.values.classes[held, 0].long()
            own[1] += _aligning_bias(logits[1], shares)
            self._weights = self._weigh(own, held, noise.likelihoods(labels))
        bias = _aligning_bias(self._weights[0] * logits[0] + self._weights[1] * logits[1], shares)
        self._bias = bias.float().to(noise.bias.device)
        self._doubted = self._doubted_tags() if self._num_tags else (~unlearned_classes(noise)).float()
        self._tabulate(noise)

    def _expected(self, noise: NoiseModel) -> tuple[tuple[float, ...], Tensor]:
        """The weights, until withheld labels say otherwise, and the classes' shares."""
        return (1.0, 0.0) if noise.by_probe else (0.0, 1.0), noise.label_shares.lerp(noise.shares, certainty(noise))

    def _weigh(self, logits: Tensor, rows: Tensor, likelihoods: Tensor) -> tuple[float, ...]:
        return likeliest_weights(logits, likelihoods.cpu().double(), self._weights)

    def _trusted_logits(self, rows: Tensor, noise: NoiseModel | Calibration) -> Tensor:
        return self.tracker._evidence.rows(rows).log_prior(noise)

    def _of_step(self, step: Step, likelihoods: Tensor) -> Tensor:
        """From the likelihoods of the step's labels, those of all its evidence."""
        return likelihoods

    def _sample(self, withheld: bool) -> Tensor:
        rows = self.tracker.trusted_predictions()[1].nonzero()[:, 0]
        most = max(min(_SAMPLE_ROWS, _SAMPLE_VALUES // self.tracker._num_classes), 1)
        return sample_of(rows[self._withheld.holds(rows) == withheld], most)

    def _logits(self, rows: Tensor, noise: NoiseModel) -> Tensor:
        recent = log_probabilities(self._recent.values.rows(rows), len(noise.bias)).exp_().add_(_FLOOR).log_()
        return torch.stack([self._trusted_logits(rows, noise), recent]).cpu().double()

    def _disputes(self, rows: Tensor) -> Tensor:
        network, probe = self._recent.values.rows(rows).disagrees, self.tracker._evidence.probe
        return torch.stack([torch.ones_like(network) if probe is None else probe.rows(rows).disagrees, network])

    def _doubted_tags(self) -> Tensor:
        """A tag that is yet to be learned has all its rarer answers disputed, and no count tells that from noise."""
        top, seen = self._recent.values, self.tracker.trusted_predictions()[1].view(-1, self._num_tags)
        given, predicted = (
            torch.stack([((answers.view_as(seen) == answer) & seen).sum(0) for answer in (0, 1)])
            for answers in (top.labels, top.predicted)
        )
        return (((predicted / given.clamp_min(1)).amin(0) - 0.5) / 0.4).clamp(0, 1).float().repeat_interleave(2)

    def _tabulate(self, noise: NoiseModel) -> None:
        assert self._doubted is not None
        rows, kinds, self._tables = len(self._recent.values.probs), len(self._doubted), None
        self._scale, self._leaning = self.certainty, self._doubted
        if self.stalled and not self._num_tags:
            # A stall is evidence about a class as far as its labels make up the disputed. Were only the other rows
            # held, this class would take them over.
            share = (noise.label_shares / max(noise.disagreement, _FLOOR)).clamp_max(1)
            self._leaning = torch.maximum(self._doubted, (1 - self._scale) * share)
        if max(rows, kinds) * len(noise.bias) <= _TABLE_VALUES:
            numbers = torch.arange(max(rows, kinds), device=noise.bias.device)
            self._tables = self._fixed_logits(numbers[:rows]), self._likelihoods(numbers[:kinds])

    def _fixed_logits(self, rows: Tensor) -> Tensor:
        noise = self.tracker._noise
        assert noise is not None and self._bias is not None
        return self._bias.add(self._trusted_logits(rows, noise), alpha=self._weights[0])

    def _likelihoods(self, kinds: Tensor) -> Tensor:
        noise = self.tracker._noise
        assert noise is not None and self._doubted is not None
        labels, doubt = kinds % len(noise.bias), self._scale * self._doubted.index_select(0, kinds)[:, None]
        return (noise.likelihoods(labels) * doubt).scatter_add_(1, labels[:, None], 1 - doubt)

    def _reset(self) -> None:
        super()._reset()
        self._tables = None


def _aligning_bias(logits: Tensor, shares: Tensor) -> Tensor:
    """What gives each class its share. It undoes a sampler's shift, and stops a hard class from wasting away."""
    bias, wanted = torch.zeros_like(shares), shares * len(logits) + 1
    for _ in range(10):
        bias += (wanted / ((logits + bias).softmax(1).sum(0) + 1)).log()
    return bias
