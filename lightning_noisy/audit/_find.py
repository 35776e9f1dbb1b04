"""Finding wrong labels from any model's probabilities, from features, or from both."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy.audit._checked_input import number_checks, read_checks
from lightning_noisy.audit._classes import as_vector, number_classes
from lightning_noisy.audit._indexes import as_names, ids_of, index_of, likelier, paired, readings
from lightning_noisy.audit._label_audit import LabelAudit, audit_from_predictions
from lightning_noisy.audit._with_checks import with_accuracy, with_checks
from lightning_noisy.estimation import (
    WIDTH,
    Agreement,
    TopPredictions,
    as_matrix,
    check_probabilities,
    read_rows,
    row_chunks,
)
from lightning_noisy.posterior import (
    Checked,
    Evidence,
    NoiseModel,
    certain_rate_of_probe,
    least_rate,
    neighbours_of,
    probe_of_rows,
    sample_of,
    shown_without_anchors,
    taught_posterior,
    taught_scores,
)

_VOTES_WEIGHT = 0.35
_SAMPLE_ROWS = 50_000


def find_label_issues(
    labels: Any,
    probs: Any = None,
    features: Any = None,
    verified: Any = None,
    reviewed: Any = None,
    *,
    class_names: Sequence[Any] | None = None,
    ids: Sequence[Any] | None = None,
    neighbours: int | None = None,
) -> LabelAudit:
    """Rank the labels to re-check and estimate the noise, with no training. Give ``probs``, ``features`` or both.

    Both may be tensors, arrays, data frames or memory-mapped files, and are read a few rows at a time. Pandas
    inputs are paired by their index, which gives the ids and is the index of ``to_frame()``.

    Args:
        labels: A string or whole number per example. ``None``, NaN, an empty string and ``-100`` mean no label.
        probs: ``[n, C]`` probabilities from a model that did not train on the row, as from cross-validation.
        features: ``[n, d]`` embeddings or measurements, dense or sparse. Each example's neighbours vote on it.
        verified: True labels of rows drawn at random, as by ``sample``: ``{row: label}``, a Series indexed as
            ``labels`` or by row, or an array with -100 elsewhere. The rate, the flags' precision and the accuracy of
            ``probs`` then have 95% confidence intervals. Leave ``labels`` as they were given.
        reviewed: True labels of rows chosen in any other way. They revise the ranking, and not the rate.
        class_names: The classes, in the order of the columns of ``probs``. By default a data frame's column names
            if they match; else labels from 0 to ``C - 1`` are column numbers, and others are in sorted order.
        ids: Shown beside each position, such as file names.
        neighbours: How many vote. By default 40, or fewer where classes are small.

    >>> probs = [[0.9, 0.1], [0.8, 0.2], [0.1, 0.9], [0.2, 0.8], [0.1, 0.9], [0.95, 0.05]]
    >>> audit = find_label_issues(["cat", "cat", "dog", "dog", "dog", "dog"], probs)
    >>> audit.flagged.nonzero().flatten().tolist(), audit.class_names[audit.suggested[5]]
    ([5], 'cat')
    """
    if probs is None and features is None:
        raise ValueError("Give probs (out-of-sample probabilities), features (embeddings), or both.")
    if neighbours is not None:
        check_count(neighbours, "neighbours")
    index, (probs, features, ids) = paired(index_of(labels), "labels", probs=probs, features=features, ids=ids)
    columns = getattr(probs, "columns", None)
    probs = None if probs is None else as_matrix(probs, "probs")
    features = None if features is None else as_matrix(features, "features")
    given = labels
    labels, num_classes, names = _number(labels, None if probs is None else probs.shape[1], class_names, columns)
    ids = ids_of(index) if ids is None else as_names(ids)
    for name, values in (("probs", probs), ("features", features), ("ids", ids)):
        if values is not None and (size := getattr(values, "shape", None) or (len(values),))[0] != len(labels):
            raise ValueError(f"There are {len(labels):,} labels and {size[0]:,} rows of {name}. Give one for each.")
    seen = labels != NO_LABEL
    if (labelled := int(seen.count_nonzero())) < 2:
        raise ValueError(f"Only {labelled} of the {len(labels):,} examples have a label; an audit needs more.")
    checks = {"verified": readings(verified, index, "verified"), "reviewed": readings(reviewed, index, "reviewed")}
    # Bad ones are refused before the slow part, unless it takes the audit to tell which rows they are about.
    if is_clear := all(len(both) == 1 for both in checks.values()):
        checked = _number_checks(checks["verified"][0], checks["reviewed"][0], given, labels, num_classes, names)

    probe = None if features is None else probe_of_rows(features, labels, seen, num_classes)
    evidence, noise = weigh(labels, probs, features, probe, num_classes, neighbours)
    del labels
    audit = replace(audit_from_predictions(evidence, seen, noise, class_names=names), ids=ids, frame_index=index)
    if not is_clear:
        verified, reviewed = (likelier(both, audit.suggested, names, name) for name, both in checks.items())
        checked = _number_checks(verified, reviewed, given, audit.labels, num_classes, names)
    return audit if checked is None else _revise(audit, evidence, noise, checked, probs, features)


def weigh(
    labels: Tensor, probs: Any, features: Any, probe: TopPredictions | None, num_classes: int, neighbours: int | None
) -> tuple[Evidence, NoiseModel]:
    """The predictions in compact form, and the noise of the labels under them."""
    seen = labels != NO_LABEL
    top = TopPredictions(*(torch.zeros(len(labels), WIDTH, dtype=dtype) for dtype in (torch.int16, torch.float32)))
    for rows, part in _predictions(labels, seen, probs, features, num_classes, neighbours):
        likeliest = TopPredictions.from_dense(part, labels[rows].clamp_min(0).long())
        top.classes[rows], top.probs[rows] = likeliest.classes.short(), likeliest.probs
    evidence = Evidence(top, probe, num_classes)
    sample = sample_of(seen.nonzero()[:, 0], _SAMPLE_ROWS)
    noise = evidence.fit(seen)
    if probs is None and probe is not None:
        noise = replace(noise, support=certain_rate_of_probe(probe.rows(seen), num_classes))
    elif features is None and _rules_out_labels(top.rows(sample)):
        noise = replace(noise, support=0.0)
    else:
        noise = replace(noise, support=shown_without_anchors(least_rate(noise), evidence, seen))
    _warn_if_at_chance(top.rows(sample), num_classes)
    return evidence, noise


def _number_checks(
    verified: Any, reviewed: Any, given: Any, labels: Tensor, num_classes: int, names: list[str] | None
) -> Checked | None:
    """They are written as the given labels are."""
    if verified is None and reviewed is None:
        return None
    known = labels != NO_LABEL
    by_name = names is not None and not np.array_equal(as_vector(given)[known.numpy()], labels[known].numpy())
    both = read_checks(verified, "verified"), read_checks(reviewed, "reviewed")
    return number_checks(*both, len(labels), num_classes, names, by_name)


def _revise(
    audit: LabelAudit, evidence: Evidence, noise: NoiseModel, checked: Checked, probs: Any, features: Any
) -> LabelAudit:
    seen = audit.seen
    rows = seen.nonzero()[:, 0]
    taught = None
    if evidence.probe is not None:
        taught = taught_scores(read_rows(features, rows).cpu(), rows, evidence.probe, checked, evidence.num_classes)
    audit = with_checks(audit, seen, checked, taught_posterior(evidence, seen, noise, checked, taught))
    if audit.checks_warning:
        warnings.warn(audit.checks_warning, stacklevel=3)
    if probs is None:
        return audit
    return with_accuracy(audit, rows, torch.cat([part.argmax(1).cpu() for _, part in row_chunks(probs)])[rows])


def _number(labels: Any, width: int | None, names: Any, columns: Any) -> tuple[Tensor, int, list[str] | None]:
    if names is None and columns is not None and list(columns) != list(range(len(columns))):
        with suppress(ValueError):
            return number_classes(labels, width, columns)
    return number_classes(labels, width, names)


def _predictions(
    labels: Tensor, seen: Tensor, probs: Any, features: Any, num_classes: int, neighbours: int | None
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
        for some in neighbours_of(features, labels, seen.nonzero()[:, 0], num_classes, neighbours):
            votes = some.votes(labels, num_classes)
            yield some.rows, votes if probs is None else read_rows(probs, some.rows).cpu().lerp(votes, _VOTES_WEIGHT)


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
