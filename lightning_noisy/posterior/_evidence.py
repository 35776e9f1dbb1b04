"""What is known of every example's class apart from its label, and what follows from it under a noise model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_noisy.estimation import TopPredictions, shuffled
from lightning_noisy.posterior._candidates import Candidates, log_probabilities
from lightning_noisy.posterior._posterior import NoiseModel, fit_noise

# A larger dataset is sampled, so that the cost stops growing: this many rows, or more until they hold this many
# disputed labels, or this many rows of each class.
_SAMPLE_ROWS, _SAMPLE_DISPUTES, _SAMPLE_PER_CLASS, _MOST_ROWS = 8192, 1000, 50, 1 << 17
# The prior probability that anchor points must reach. A model fitted to the labels predicts their noise too, and
# without anchors no noise would be found. The probe is refitted to the posterior, so it needs less sharpening.
NETWORK_ANCHORS, PROBE_ANCHORS = 0.997, 0.98
_CHUNK = 1 << 15


class Calibration(NamedTuple):
    """What turns predictions into a prior: the ``weights`` and ``bias`` of a :class:`NoiseModel`."""

    weights: Tensor
    bias: Tensor


class Evidence(NamedTuple):
    """Predictions of each example.

    Attributes:
        network: A model's.
        probe: Those from features, if there are any; all 0 for a row that has none.
        num_classes: Of both.
    """

    network: TopPredictions
    probe: TopPredictions | None
    num_classes: int

    def rows(self, index: Tensor | slice) -> Self:
        return type(self)(self.network.rows(index), self.probe and self.probe.rows(index), self.num_classes)

    def fit(self, seen: Tensor, anchors: float | None = None) -> NoiseModel:
        """The noise model of these rows, on the CPU."""
        rows = seen.nonzero()[:, 0]
        disputes = int((self.network.disagrees & seen).count_nonzero())
        wanted = max(_SAMPLE_PER_CLASS * self.num_classes, _SAMPLE_DISPUTES * len(rows) // max(disputes, 1))
        rows = sample_of(rows, min(max(wanted, _SAMPLE_ROWS), _MOST_ROWS))
        sample = self.rows(rows)
        by_probe = sample.probe is not None and bool(sample.probe.disagrees.sum() <= sample.network.disagrees.sum())
        if anchors is None:
            anchors = PROBE_ANCHORS if by_probe else NETWORK_ANCHORS
        return replace(fit_noise(Candidates.of(*sample, torch.float64), self.num_classes, anchors), by_probe=by_probe)

    def log_prior(self, noise: NoiseModel | Calibration) -> Tensor:
        """``[n, C]`` logits, with no wait for the device."""
        network = log_probabilities(self.network, self.num_classes)
        if self.probe is None:
            return torch.addcmul(noise.bias, network, noise.weights)
        beside, probe, alone = noise.weights
        # A row with no probe has the same score in every class.
        weight = torch.where(self.probe.present[:, None], beside, alone)
        return torch.addcmul(noise.bias, network, weight).addcmul_(
            log_probabilities(self.probe, self.num_classes), probe
        )

    def chunks(self) -> Iterator[tuple[slice, Candidates]]:
        for start in range(0, len(self.network.probs), _CHUNK):
            rows = slice(start, start + _CHUNK)
            yield rows, Candidates.of(*self.rows(rows), torch.float32)


def sample_of(rows: Tensor, count: int) -> Tensor:
    """At most ``count`` of them, the same every time."""
    if len(rows) <= count:
        return rows
    if len(rows) > 64 * count:
        generator = torch.Generator().manual_seed(0)
        return rows[torch.randint(len(rows), (count,), generator=generator).to(rows.device)]
    return rows[shuffled(len(rows))[:count].to(rows.device)]
