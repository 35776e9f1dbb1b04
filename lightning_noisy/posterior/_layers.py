"""A prior from a trained network: its own predictions, unless it has memorised, and a probe of each of its layers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_noisy.estimation import TopPredictions
from lightning_noisy.posterior._candidates import log_probabilities
from lightning_noisy.posterior._evidence import sample_of
from lightning_noisy.posterior._memorised import dispute_margin, looks_memorised
from lightning_noisy.posterior._noise import certain_rate_of_probe
from lightning_noisy.posterior._probe import probe_any_size, rows_to_fit
from lightning_noisy.posterior._votes import neighbours_of

# Added to a network's probabilities, so that its certainty about a label cannot outweigh all its layers.
_LEAST_PROBABILITY = 0.02
# These only bound the cost: the layers are judged on a sample of the rows, and the best few are probed on them all.
_SAMPLE, _PER_CLASS, _MOST_LAYERS = 5000, 20, 3


class LayersPrior(NamedTuple):
    """What a trained network says of its rows' classes.

    Attributes:
        probs: ``[n, C]``.
        best_layer: The one that counts most in them.
        memorised: Whether the network's agreement with a label was left out.
        certain_rate: The share of wrong labels that is beyond doubt.
    """

    probs: Tensor
    best_layer: int
    memorised: bool
    certain_rate: float


def prior_of_layers(layers: Sequence[Tensor], probs: Tensor, labels: Tensor, rows: Tensor) -> LayersPrior:
    """Of these ``rows``: the weighted geometric mean of the layers' probes, in equal shares with the ``probs``."""
    count = probs.shape[1]
    sample = sample_of(rows, max(_SAMPLE, _PER_CLASS * count))
    probes = {place: _probe(layer, labels, sample, count) for place, layer in enumerate(layers)}
    margins = torch.tensor([dispute_margin(probe) for probe in probes.values()])
    network = TopPredictions.from_dense(probs[sample], labels[sample])
    memorised = looks_memorised(network, probes[int(margins.argmax())], count)
    weights = torch.tensor([_odds_of_agreement(probe, count) for probe in probes.values()]) ** 2
    if memorised:
        # A layer that owes its agreement to memory has lost margin. At a tenth below the peak, it counts half.
        weights *= (margins / margins.max().clamp_min(1e-9) + 1e-3) ** 8
    if len(sample) < len(rows):
        chosen = weights.topk(min(_MOST_LAYERS, len(weights))).indices.tolist()
        probes = {place: _probe(layers[place], labels, rows, count) for place in chosen}
    scores = torch.zeros(len(rows), count, dtype=torch.float32)
    for place, probe in probes.items():
        scores.add_(log_probabilities(probe, count), alpha=float(weights[place] / weights[list(probes)].sum()))
    given, by_network = labels[rows], (probs[rows] + _LEAST_PROBABILITY).log()
    best = int(weights.argmax())
    if memorised:
        # Memorising only ever favours the label, so the network's disputes still count, but prove no noise.
        scores.addcmul_(by_network, (by_network.argmax(1) != given)[:, None], value=0.5)
        witness = probes[best]
    else:
        witness = TopPredictions.from_dense(scores.lerp_(by_network, 0.5).softmax(1), given)
    return LayersPrior(scores.softmax(1), best, memorised, certain_rate_of_probe(witness, count))


def _probe(layer: Tensor, labels: Tensor, rows: Tensor, num_classes: int) -> TopPredictions:
    """With too few rows in each class for a probe, the neighbours' votes."""
    points, labels = layer[rows], labels[rows]
    if rows_to_fit(len(rows), num_classes):
        return probe_any_size([points], rows, labels, num_classes)
    votes = torch.empty(len(rows), num_classes, dtype=torch.float32)
    for some in neighbours_of(points - points.mean(0), labels, torch.arange(len(rows)), num_classes, None):
        votes[some.rows] = some.votes(labels, num_classes)
    return TopPredictions.from_dense(votes, labels)


def _odds_of_agreement(probe: TopPredictions, num_classes: int) -> float:
    """Beyond chance. They are finite and above 0, however well or badly it does."""
    agreement = probe.agreement(num_classes)
    return max(agreement.kappa, 1 / agreement.size) / (1 - agreement.observed + 1 / agreement.size)
