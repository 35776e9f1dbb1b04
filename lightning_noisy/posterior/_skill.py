"""How often each annotator is right, as far as everything else about their items can tell."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import logsumexp, softmax

from lightning_noisy.posterior._answers import CERTAIN

# Accuracies that are spaced so that equal weights on them are Jeffreys's prior.
_EDGES = np.sin(np.linspace(0, np.pi / 2, 257)) ** 2
_GRID = (_EDGES[1:] + _EDGES[:-1]) / 2
_BINS_PER_UNIT, _CHUNK = 8, 4096
# How many answers the crowd's accuracy may count for, and the share of annotators who are nothing like the crowd.
_PULLS, _OUTLIERS = (4, 16, 64, 256), 0.1


class Skill(NamedTuple):
    """For each annotator: the accuracy, pulled toward the crowd's, and the ends of its 95% interval."""

    accuracy: np.ndarray
    low: np.ndarray
    high: np.ndarray


def measure_skill(worker: np.ndarray, support: np.ndarray, num_workers: int) -> Skill:
    """At accuracy ``a``, an answer has the likelihood ``a × exp(support) + 1 - a``."""
    levels = np.linspace(-CERTAIN, CERTAIN, round(2 * CERTAIN * _BINS_PER_UNIT) + 1)
    bins = np.rint((support + CERTAIN) * _BINS_PER_UNIT).astype(np.int32)
    counts = sparse.csr_array((np.ones(len(bins), np.float32), (worker, bins)), (num_workers, len(levels)))
    fits = np.log(np.exp(levels)[:, None] * _GRID + 1 - _GRID)
    usual = softmax(counts.sum(0) @ fits) @ _GRID
    some = counts[:: 1 + num_workers // _CHUNK] @ fits
    priors = (softmax(pull * (usual * np.log(_GRID) + (1 - usual) * np.log1p(-_GRID))) for pull in _PULLS)
    logs = [np.log((1 - _OUTLIERS) * weights + _OUTLIERS / len(_GRID)) for weights in priors]
    prior = max(logs, key=lambda log_prior: logsumexp(some + log_prior, 1).sum())
    parts = []
    for start in range(0, num_workers, _CHUNK):
        log_likelihoods = counts[start : start + _CHUNK] @ fits
        accuracy = softmax(log_likelihoods + prior, 1) @ _GRID
        below = softmax(log_likelihoods, 1).cumsum(1)
        low, high = _EDGES[(below < 0.025).sum(1)], _EDGES[(below < 0.975).sum(1) + 1]
        parts.append([accuracy, np.minimum(low, accuracy), np.maximum(high, accuracy)])
    return Skill(*np.concatenate(parts, 1))
