"""Copies and strays among the examples, and the one row of each group of copies that is evidence for the others."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_noisy.estimation import Sketch, TopPredictions, find_copies, first_of, first_rows, stray_scores
from lightning_noisy.posterior._candidates import log_probabilities
from lightning_noisy.posterior._evidence import sample_of

_CHUNK = 4096
# More rows of zeros than this share are an ordinary value, as in a table of rare symptoms.
_FEW_BLANK = 0.05


class CopiesAndStrays(NamedTuple):
    """The fields of an audit that have these names."""

    duplicates: Tensor
    outliers: Tensor


def copies_and_strays(features: Any, labels: Tensor, num_classes: int) -> CopiesAndStrays:
    """Of every row of a dense or sparse matrix, on the CPU. A label may be ``-100``."""
    sketch = Sketch.of(features)
    duplicates = find_copies(sketch, num_classes)
    return CopiesAndStrays(duplicates, find_strays(sketch, labels, duplicates))


def find_strays(sketch: Sketch, labels: Tensor, duplicates: Tensor | None) -> Tensor:
    """Repeats count once, or a stray would resemble its own copies."""
    same = first_of(sketch.hashes.sum(1))
    labels = labels.cpu().long()
    groups = same if duplicates is None else same[first_rows(duplicates)]
    rows, places = stand_ins(groups, labels).unique(return_inverse=True)
    points = sketch.points if len(rows) == len(labels) else sketch.points[rows]
    scores = stray_scores(points, sketch.origin, labels[rows])[places]
    # An empty text or a black picture lies amid all the classes, and resembles none.
    blank = (sketch.hashes == 0).all(1) & (labels >= 0)
    return scores.masked_fill(blank, 1) if sketch.origin is not None and blank.float().mean() < _FEW_BLANK else scores


def stand_ins(duplicates: Tensor | None, labels: Tensor) -> Tensor:
    """For each row, the first in its group of copies that has the group's commonest label; or itself."""
    stand_in = torch.arange(len(labels))
    if duplicates is None or not len(rows := (duplicates.cpu() >= 0).nonzero()[:, 0]):
        return stand_in
    groups, given = duplicates.cpu()[rows].long(), labels.cpu()[rows].long().clamp_min(-1)
    _, pairs, counts = (groups * (int(given.max()) + 2) + given).unique(return_inverse=True, return_counts=True)
    order = (counts[pairs] * (given >= 0)).argsort(descending=True, stable=True)
    return stand_in.index_copy_(0, rows[order], rows[order][first_of(groups[order])])


def without_memory(network: TopPredictions, probe: TopPredictions, copied: Tensor, num_classes: int) -> TopPredictions:
    """A network has trained on a row's copies, so the probe speaks for the ``copied`` rows, and just as confidently."""
    both = network.present & probe.present
    if not len(rows := (copied & both).nonzero()[:, 0]):
        return network
    sample = sample_of(both.nonzero()[:, 0], _CHUNK)
    logs = (log_probabilities(top.rows(sample), num_classes) for top in (network, probe))
    wanted, found = ((values.amax(1) - values.mean(1)).mean().clamp_min(1e-6) for values in logs)
    network = TopPredictions(*map(Tensor.clone, network))
    for some in rows.split(_CHUNK):
        probs = (log_probabilities(probe.rows(some), num_classes) * (wanted / found)).softmax(1)
        top = TopPredictions.from_dense(probs, network.labels[some])
        network.classes[some], network.probs[some] = top.classes.to(network.classes), top.probs.to(network.probs)
    return network


def shared(top: TopPredictions, sources: Tensor, labels: Tensor, num_classes: int) -> TopPredictions:
    """The predictions of the rows ``sources``, as those of rows with these labels."""
    top = top.rows(sources)
    for rows in (top.labels != labels).nonzero()[:, 0].split(_CHUNK):
        other = TopPredictions.from_dense(log_probabilities(top.rows(rows), num_classes).exp(), labels[rows].long())
        top.classes[rows], top.probs[rows] = other.classes.to(top.classes), other.probs
    return top
