"""The belief about each example's true class while a network trains on it."""

import torch
from torch import Tensor

from lightning_noisy.core import Part, Run, Step, saved
from lightning_noisy.estimation._candidates import log_probabilities
from lightning_noisy.estimation._evidence import sample_of
from lightning_noisy.estimation._noise import certainty, unlearned_classes
from lightning_noisy.estimation._posterior import NoiseModel
from lightning_noisy.parts._tracking import NoiseTracker, RunningPredictions
from lightning_noisy.parts._withheld import W, lead_of, WithheldLabels, likeliest_weights

# As in early-learning regularisation.
_RECENT_RATE = 0.3
_FLOOR = 1e-6
_SAMPLE_ROWS, _SAMPLE_VALUES = 1 << 15, 1 << 20
J = dict(release=2.0, align=1, hold=1, centre=1)


class LabelPosterior(Part):
    depends_on_labels = True
    _weights: tuple[float, ...] = saved("weights", (1.0, 0.0))
    _bias: Tensor | None = saved("bias")
    _doubted: Tensor | None = saved("doubted")

    def __init__(self) -> None:
        self.tracker = NoiseTracker().saved_as("tracker")
        self._recent = RunningPredictions().saved_as("recent")
        self._withheld = WithheldLabels().saved_as("withheld")

    @property
    def certainty(self) -> float:
        return certainty(self.tracker._noise)

    @property
    def memorised(self) -> float:
        return self._withheld.memorised

    def record(self, step: Step) -> Tensor:
        self.tracker.record(step)
        return self._recent.blend(step.unweighted, _RECENT_RATE)

    def withheld(self, step: Step) -> Tensor | None:
        return self._withheld.holds(step.ids) if self._withheld.share else None

    def beliefs(self, step: Step, recent: Tensor, correction: float) -> tuple[Tensor, Tensor]:
        fixed = self._fixed_logits(step.ids) if self._cache is None else self._cache[0].index_select(0, step.ids)
        prior = torch.add(fixed, (recent + _FLOOR).log_(), alpha=self._weights[1]).softmax(1)
        likelihoods = self._likelihoods(step.labels) if self._cache is None else self._cache[1].index_select(0, step.labels)
        posterior = (prior + _FLOOR).mul_(likelihoods)
        return prior, posterior.div_(posterior.sum(1, keepdim=True))

    def _fixed_logits(self, rows: Tensor) -> Tensor:
        return self._bias.add(self.tracker._evidence.rows(rows).log_prior(self.tracker._noise), alpha=self._weights[0])

    def _likelihoods(self, labels: Tensor) -> Tensor:
        doubt = self._doubted.index_select(0, labels)[:, None]
        return (self.tracker._noise.likelihoods(labels) * doubt).scatter_add_(1, labels[:, None], 1 - doubt)

    def update(self, run: Run) -> None:
        self.tracker.update(self._has_improved())
        if (noise := self.tracker._noise) is None:
            return
        rows = self.tracker._seen.nonzero()[:, 0]
        withheld = self._withheld
        most = max(min(_SAMPLE_ROWS // 8, _SAMPLE_VALUES // run.num_classes), 1)
        self._weights = centre = (1.0, 0.0) if noise.by_probe else (0.0, 1.0)
        if withheld.share:
            held, trained = (sample_of(rows[own], most) for own in (withheld.holds(rows), ~withheld.holds(rows)))
            scores, others = self._scores(held, noise), self._scores(trained, noise)
            labels = self._recent.values.classes[:, 0].long()
            withheld.measure(scores.argmax(2) != labels[held], others.argmax(2) != labels[trained])
            scores[1] += self._aligned(others[1], noise)
            self._weights = likeliest_weights(scores, noise.likelihoods(labels[held]), centre)
        if run.epoch + 2 < run.planned_epochs and J["hold"]:
            withheld.begin(noise.disagreement * len(rows))
        scores = self._scores(sample_of(rows, most), noise)
        self._bias = self._aligned(self._weights[0] * scores[0] + self._weights[1] * scores[1], noise) * J["align"]
        self._doubted = ~unlearned_classes(noise) * certainty(noise)
        self.label_counts = self._recent.values.classes[rows, 0].bincount(minlength=run.num_classes)
        self._cache = self._fixed_logits(torch.arange(run.num_examples)), self._likelihoods(torch.arange(run.num_classes))

    def _has_improved(self) -> bool | None:
        if (noise := self.tracker._noise) is None or not noise.by_probe or not self.certainty:
            return None
        if not self._withheld.share:
            return False
        rows = self.tracker._seen.nonzero()[:, 0]
        held = sample_of(rows[self._withheld.holds(rows)], 4096)
        new = self.tracker._running.values.rows(held)
        old = self.tracker._evidence.rows(held).log_prior(self.tracker._noise).argmax(1) != new.labels
        lead, error = lead_of(torch.stack([old, new.disagrees]))
        return lead > W['zp'] * error

    def _scores(self, rows: Tensor, noise: NoiseModel) -> Tensor:
        recent = log_probabilities(self._recent.values.rows(rows), len(noise.bias))
        return torch.stack([self.tracker._evidence.rows(rows).log_prior(noise), recent.exp().add(_FLOOR).log()]).double()

    def _aligned(self, logits: Tensor, noise: NoiseModel) -> Tensor:
        bias, wanted = torch.zeros_like(logits[0]), noise.label_shares.lerp(noise.shares, certainty(noise)) * len(logits) + 1
        for _ in range(10):
            bias += (wanted / ((logits + bias).softmax(1).sum(0) + 1)).log()
        return bias.float()
