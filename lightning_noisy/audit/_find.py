"""Finding wrong labels from any model's probabilities, from features, or from both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import check_count
from lightning_noisy.audit._inputs import Inputs, read_inputs
from lightning_noisy.audit._label_audit import LabelAudit, audit_from_predictions
from lightning_noisy.audit._position_inputs import audit_given_positions, is_per_position
from lightning_noisy.audit._tag_inputs import are_tags, audit_given_tags
from lightning_noisy.audit._warn import warn
from lightning_noisy.audit._weigh import are_memorised, may_hide_noise, weigh
from lightning_noisy.audit._with_checks import with_accuracy, with_checks
from lightning_noisy.estimation import Subset, check_finite, read_rows, row_chunks
from lightning_noisy.posterior import (
    Checked,
    Evidence,
    NoiseModel,
    copies_and_strays,
    probe_of_rows,
    taught_posterior,
    taught_without_copies,
)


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
    background: int | str | None = None,
) -> Any:
    """Rank the labels to re-check and estimate the noise, with no training. Give ``probs``, ``features`` or both.

    Both may be tensors, arrays, data frames or memory-mapped files, and are read a few rows at a time. Pandas
    inputs are paired by their index, which gives the ids and is the index of ``to_frame()``.

    It returns a :class:`LabelAudit`. A label and probabilities for each token or pixel, as arrays or as lists of
    examples, give a :class:`PositionAudit`. ``[n, T]`` tags of 0 and 1, with a probability for each, give a
    :class:`MultiLabelAudit`.

    Args:
        labels: A string or whole number per example. ``None``, NaN, an empty string and ``-100`` mean no label. So
            does ``-1``, except as one of two classes or on a scale around 0, and ``255`` in a mask.
        probs: ``[n, C]`` probabilities from a model that did not train on the row, as from cross-validation.
            Those of a model that did are set aside for the ``features``. Per
            token or pixel, the classes come second or last.
        features: ``[n, d]`` embeddings or measurements, dense or sparse. Each example's neighbours vote on it.
        verified: True labels of rows drawn at random, as by ``sample``: ``{row: label}``, a Series indexed as
            ``labels`` or by row, or an array with -100 elsewhere. The rate, the flags' precision and the accuracy of
            ``probs`` then have 95% confidence intervals. Leave ``labels`` as they were given.
        reviewed: True labels of rows chosen in any other way. They revise the ranking, and not the rate.
        class_names: The classes, in the order of the columns of ``probs``; named columns are matched by name. Without
            either, labels from 0 to ``C - 1`` are column numbers, and others are in sorted order.
        ids: Shown beside each position, such as file names.
        neighbours: How many vote. By default 40, or fewer where classes are small.
        background: Per token or pixel, the class of what is not marked. By default the label of most positions.

    >>> probs = [[0.9, 0.1], [0.8, 0.2], [0.1, 0.9], [0.2, 0.8], [0.1, 0.9], [0.95, 0.05]]
    >>> audit = find_label_issues(["cat", "cat", "dog", "dog", "dog", "dog"], probs)
    >>> audit.flagged.nonzero().flatten().tolist(), audit.class_names[audit.suggested[5]]
    ([5], 'cat')
    """
    if probs is None and features is None:
        raise ValueError("Give probs (out-of-sample probabilities), features (embeddings), or both.")
    if neighbours is not None:
        check_count(neighbours, "neighbours")
    if is_per_position(probs):
        _refuse("labels per token or pixel", features=features)
        return audit_given_positions(labels, probs, verified, reviewed, class_names, ids, background)
    _refuse("labels of whole examples", background=background)
    if are_tags(labels, probs):
        _refuse("several tags per example", features=features, verified=verified, reviewed=reviewed)
        return audit_given_tags(labels, probs, class_names, ids)
    return audit_inputs(read_inputs(labels, probs, features, verified, reviewed, class_names, ids), neighbours)


def _refuse(kind: str, **arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise ValueError(f"An audit of {kind} takes no {given[0]}=. Leave it out.")


def audit_inputs(inputs: Inputs, neighbours: int | None = None) -> LabelAudit:
    labels, features, num_classes = inputs.labels, inputs.features, inputs.num_classes
    duplicates = outliers = probe = None
    if features is not None:
        check_finite(features if inputs.seen.all() else Subset(features, inputs.seen.nonzero()[:, 0]))
        duplicates, outliers = copies_and_strays(features, labels, num_classes)
        probe = probe_of_rows(features, labels, inputs.seen, num_classes, duplicates=duplicates)
    memorised = inputs.probs is not None and are_memorised(inputs.probs, labels, probe, num_classes)
    probs = None if memorised and features is not None else inputs.probs
    evidence, noise = weigh(labels, probs, features, probe, num_classes, neighbours, duplicates)
    if memorised:
        noise = replace(noise, memorised=features is None or may_hide_noise(evidence.rows(inputs.seen), noise))
        # A model's accuracy on rows that it has memorised says nothing of its accuracy on others.
        inputs = replace(inputs, probs=None)
    return finish(inputs, evidence, noise, duplicates, outliers)


def finish(
    inputs: Inputs,
    evidence: Evidence,
    noise: NoiseModel,
    duplicates: Tensor | None = None,
    outliers: Tensor | None = None,
) -> LabelAudit:
    """The audit from weighed evidence, with the inputs' names and ids, and revised by their checked labels."""
    audit = audit_from_predictions(evidence, inputs.seen, noise, class_names=inputs.names, in_fit=False)
    audit = replace(audit, ids=inputs.ids, frame_index=inputs.index, duplicates=duplicates, outliers=outliers)
    checked = inputs.checked(audit.suggested)
    return audit if checked is None else _revise(audit, evidence, noise, checked, inputs.probs, inputs.features)


def _revise(
    audit: LabelAudit, evidence: Evidence, noise: NoiseModel, checked: Checked, probs: Any, features: Any
) -> LabelAudit:
    seen = audit.seen
    rows = seen.nonzero()[:, 0]
    taught = None
    if evidence.probe is not None:
        points = read_rows(features, rows).cpu()
        taught = taught_without_copies(points, rows, evidence.probe, checked, evidence.num_classes, audit.duplicates)
    audit = with_checks(audit, seen, checked, taught_posterior(evidence, seen, noise, checked, taught))
    if audit.checks_warning:
        warn(audit.checks_warning)
    if probs is None:
        return audit
    return with_accuracy(audit, rows, torch.cat([part.argmax(1).cpu() for _, part in row_chunks(probs)])[rows])
