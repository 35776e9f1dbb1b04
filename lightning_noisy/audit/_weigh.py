"""The evidence and the noise model, from probabilities and features that were not gathered in a fit."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.estimation import (
    WIDTH,
    Agreement,
    TopPredictions,
    check_probabilities,
    first_of,
    read_rows,
    row_chunks,
)
from lightning_noisy.posterior import (
    Evidence,
    NoiseModel,
    certain_rate_of_probe,
    least_rate,
    looks_memorised,
    neighbours_of,
    sample_of,
    shown_without_anchors,
    stand_ins,
    without_memory,
)

_VOTES_WEIGHT = 0.35
_FEW = 0.1
# A model that disputes at most this share has real anchors. A fit without them could not tell its doubt from noise.
_GOOD_MODEL = 0.15
# These only bound the cost.
_SAMPLE_ROWS, _JUDGED_ROWS = 50_000, 4096


def weigh(
    labels: Tensor,
    probs: Any,
    features: Any,
    probe: TopPredictions | None,
    num_classes: int,
    neighbours: int | None,
    duplicates: Tensor | None = None,
) -> tuple[Evidence, NoiseModel]:
    """The predictions in compact form, and the noise of the labels under them. Copies have one vote."""
    seen = labels != NO_LABEL
    stand_in = None if duplicates is None or not (duplicates >= 0).any() else stand_ins(duplicates, labels)
    distinct = seen if stand_in is None else seen & (stand_in == torch.arange(len(labels)))
    top = TopPredictions(*(torch.zeros(len(labels), WIDTH, dtype=dtype) for dtype in (torch.int16, torch.float32)))
    for rows, part in _predictions(labels, seen, probs, features, num_classes, neighbours, stand_in):
        likeliest = TopPredictions.from_dense(part, labels[rows].clamp_min(0).long())
        top.classes[rows], top.probs[rows] = likeliest.classes.short(), likeliest.probs
    if probs is not None and probe is not None and duplicates is not None:
        copied = seen & (duplicates >= 0)
        # Cross-validation that parted the copies has trained on their labels, and disputes far fewer of them.
        if 2 * top.disagrees[copied].sum() < probe.disagrees[copied].sum():
            top = without_memory(top, probe, copied, num_classes)
    evidence = Evidence(top, probe, num_classes)
    sample = sample_of(seen.nonzero()[:, 0], _SAMPLE_ROWS)
    noise = evidence.fit(seen)
    # Copies make the rate no surer.
    noise = replace(noise, size=min(noise.size, int(distinct.count_nonzero())))
    if features is None and _rules_out_labels(top.rows(sample)):
        noise = replace(noise, support=0.0)
    elif noise.disagreement > _GOOD_MODEL:
        if probs is None and probe is not None:
            support = certain_rate_of_probe(probe.rows(distinct), num_classes)
        else:
            support = shown_without_anchors(least_rate(noise), evidence, seen)
        noise = replace(noise, support=support)
    _warn_if_at_chance(top.rows(sample), num_classes)
    return evidence, noise


def are_memorised(probs: Any, labels: Tensor, probe: TopPredictions | None, num_classes: int) -> bool:
    """Whether the probabilities look like those of a model that trained on the rows."""
    rows = sample_of((labels != NO_LABEL).nonzero()[:, 0], _JUDGED_ROWS).sort().values
    some = read_rows(probs, rows).cpu()
    # Anything else is not set aside, but goes on to be refused.
    if some.min() < 0 or not torch.allclose(some.sum(1), torch.ones(1), atol=0.02):
        return False
    top = TopPredictions.from_dense(some, labels[rows].long())
    return looks_memorised(top, probe and probe.rows(rows), num_classes)


def may_hide_noise(by_features: Evidence, noise: NoiseModel) -> bool:
    """Whether the features look like a memorised model's own: they dispute few labels, but leave some in doubt."""
    return noise.disagreement < _FEW and bool(by_features.network.probs[:, 0].min() < 1 - _FEW)


def _predictions(
    labels: Tensor,
    seen: Tensor,
    probs: Any,
    features: Any,
    num_classes: int,
    neighbours: int | None,
    stand_in: Tensor | None,
) -> Iterator[tuple[Any, Tensor]]:
    """Yield positions and their ``[B, C]`` probabilities."""
    if probs is not None:
        # With features too, this pass only finds bad input before the slow search for neighbours.
        for rows, part in row_chunks(probs):
            part = part.cpu()
            if not seen[rows].all():
                part[~seen[rows]] = 1 / num_classes
            check_probabilities(part, rows.start)
            if features is None:
                yield rows, part
    if features is not None:
        for some, votes in _votes(features, labels, seen.nonzero()[:, 0], num_classes, neighbours, stand_in):
            yield some, votes if probs is None else read_rows(probs, some).cpu().lerp(votes, _VOTES_WEIGHT)


def _votes(
    features: Any, labels: Tensor, rows: Tensor, num_classes: int, neighbours: int | None, stand_in: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Copies take the votes of the row that stands in for them."""
    voters = rows if stand_in is None else stand_in[rows].unique()
    if stand_in is None or len(voters) < 2:
        for some in neighbours_of(features, labels, rows, num_classes, neighbours):
            yield some.rows, some.votes(labels, num_classes)
        return
    sources, order = stand_in[rows].sort()
    for some in neighbours_of(features, labels, voters, num_classes, neighbours):
        starts, ends = (torch.searchsorted(sources, some.rows, right=right) for right in (False, True))
        places = torch.repeat_interleave(ends - starts)
        copies = order[starts[places] + torch.arange(len(places)) - first_of(places)]
        yield rows[copies], some.votes(labels, num_classes)[places]


def _rules_out_labels(top: TopPredictions) -> bool:
    """Whether most disputed labels get next to no chance, as from one tree. Its mistakes then look just like noise."""
    return bool(2 * (top.probs[:, 0] < 1e-3).sum() > top.disagrees.sum())


def _warn_if_at_chance(top: TopPredictions, num_classes: int) -> None:
    agreement = Agreement.of(top.predicted, top.labels, num_classes)
    # Among very many classes, a small kappa can still be far better than guessing.
    if agreement.size >= 30 and agreement.is_at_chance() and agreement.observed < 5 * agreement.chance:
        warnings.warn(
            f"The predictions match {agreement.observed:.1%} of the labels, and guessing would match "
            f"{agreement.chance:.1%}, so the audit means little. Check that the rows line up, and that the columns of "
            "probs are in the classes' order.",
            stacklevel=4,
        )
