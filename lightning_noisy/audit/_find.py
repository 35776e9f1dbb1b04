"""Finding wrong labels from any model's probabilities, from features, or from both."""

import warnings
from collections.abc import Sequence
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
from lightning_noisy.audit._weigh import weigh
from lightning_noisy.audit._with_checks import with_accuracy, with_checks
from lightning_noisy.estimation import (
    as_matrix,
    read_rows,
    row_chunks,
)
from lightning_noisy.posterior import (
    Checked,
    Evidence,
    NoiseModel,
    probe_of_rows,
    taught_posterior,
    taught_scores,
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
