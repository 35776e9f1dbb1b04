"""A consensus from several annotators' answers or from rules' votes, with no training."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_noisy._checks import NO_LABEL, check_choice
from lightning_noisy.audit._answers_input import index_of_rows, read_answers
from lightning_noisy.audit._checked_input import number_checks, read_checks
from lightning_noisy.audit._crowd_audit import TAKEN_FOR_RULES, CrowdAudit, checked_crowd_audit
from lightning_noisy.audit._find import weigh
from lightning_noisy.audit._indexes import ids_of, likelier, paired, readings
from lightning_noisy.estimation import as_matrix, read_rows
from lightning_noisy.posterior import (
    METHODS,
    Crowd,
    Evidence,
    copies_and_strays,
    probe_of_rows,
    taught_posterior,
    taught_without_copies,
)


def aggregate_labels(
    answers: Any,
    probs: Any = None,
    features: Any = None,
    rules: bool = False,
    *,
    method: str = "auto",
    verified: Any = None,
    reviewed: Any = None,
    class_names: Sequence[Any] | None = None,
    items: Any = None,
) -> CrowdAudit:
    """Find each item's likeliest class, and how reliable each annotator or rule is.

    Args:
        answers: A DataFrame with the columns ``task``, ``worker`` and ``label``, or a ``[rows, workers]`` table with
            NaN or ``-100`` for no answer. Tasks are rows, counted from 0; or names, which then come in sorted order.
        probs: ``[n, C]`` probabilities from a model that did not train on the row, as from cross-validation.
        features: ``[n, d]`` embeddings or measurements.
        rules: Whether the workers are labelling rules, which fire on some rows and whose silence says something. ``-1``
            is then silence too. Models that answer for every row are annotators.
        method: ``"auto"``; or, from the answers alone, ``"majority"`` or plain ``"dawid-skene"``.
        verified: True labels of rows drawn at random, as for :func:`find_label_issues`. They judge the annotators,
            and give the majority's noise rate and ``consensus_accuracy`` 95% confidence intervals.
        reviewed: True labels of rows chosen in any other way.
        class_names: The classes, in order. By default whole numbers are their own, and names are sorted.
        items: The task of each row, if tasks are names and the rows have an order of their own, as in ``probs``.

    >>> result = aggregate_labels([["cat", "cat", "dog"], ["dog", "dog", None], ["cat", None, "cat"], [None] * 3])
    >>> result.class_names, result.consensus.tolist(), result.next_to_ask(2)
    (['cat', 'dog'], [0, 1, 0, -100], [3, 0])
    """
    check_choice(method, "method", METHODS)
    if method != "auto" and (probs is not None or features is not None):
        raise ValueError(f"method={method!r} reads the answers alone. Leave out probs and features, or use 'auto'.")
    if method == "dawid-skene" and rules:
        raise ValueError("Dawid-Skene ignores a rule's silence, and gives every row one class. Use method='auto'.")
    given = read_answers(answers, rules, items, class_names)
    index = index_of_rows(answers, given, items, probs, features)
    index, (probs, features) = paired(index, "answers", probs=probs, features=features)
    if class_names is None and set(map(str, given.labels)) <= set(map(str, getattr(probs, "columns", ()))):
        class_names = list(probs.columns)
    probs = None if probs is None else as_matrix(probs, "probs")
    features = None if features is None else as_matrix(features, "features")
    size = next((matrix.shape[0] for matrix in (probs, features) if matrix is not None), given.extent)
    for name, values in (("probs", probs), ("features", features)):
        if values is not None:
            replace(given, length=given.length or size).check_fits(values.shape[0], name)
    numbered, roster = given.number(size, None if probs is None else probs.shape[1], class_names)
    # Checked labels are written as the answers are.
    numbers = {str(label) for label in given.labels if isinstance(label, int)}
    by_name = bool(numbers) and numbers <= set(roster.classes or ())
    tasks = None if given.placed else given.names
    both = []
    for name, checks in (("verified", verified), ("reviewed", reviewed)):
        forms = readings(checks, index, name) if tasks is None else [_by_row(checks, tasks)]
        both.append(read_checks(likelier(forms, numbered.majority, roster.classes, name), name))
    checked = number_checks(both[0], both[1], size, numbered.num_classes, roster.classes, by_name)
    del given

    alone = Crowd.of(numbered, bool(rules), method=method)
    crowd = alone.taught(checked)
    lesson = None
    duplicates = outliers = None
    if probs is not None or features is not None:
        labels, count = alone.consensus, numbered.num_classes
        seen = labels != NO_LABEL
        crowd_probe = crowd.probe if crowd.judges_itself else None
        probe = None
        if features is not None:
            duplicates, outliers = copies_and_strays(features, labels, count)
            probe = probe_of_rows(features, labels, seen, count, crowd_probe, duplicates)
        # Beside this probe, the neighbours' votes would only add the mistakes that neighbours share.
        if probe is not None and crowd_probe is not None and probs is None:
            evidence = Evidence(probe, None, count)
            noise = evidence.fit(seen)
        else:
            voting = None if probe and crowd_probe else features
            evidence, noise = weigh(labels, probs, voting, probe, count, None, duplicates)
        crowd = crowd.given(evidence, noise)
        if checked is not None:
            rows = seen.nonzero()[:, 0]
            taught = probe and taught_without_copies(
                read_rows(features, rows).cpu(), rows, probe, checked, count, duplicates
            )
            lesson = taught_posterior(
                evidence, seen, noise, checked, taught, crowd.scores if crowd.judges_itself else None
            )
    audit = checked_crowd_audit(crowd, roster, lesson, checked)
    audit = replace(audit, ids=audit.ids or ids_of(index), frame_index=index, duplicates=duplicates, outliers=outliers)
    for warning in filter(None, [TAKEN_FOR_RULES * (crowd.rules and not rules), audit.checks_warning]):
        warnings.warn(warning, stacklevel=2)
    return audit


def _by_row(checks: Any, names: Sequence[Any] | None) -> Any:
    """Where the tasks are names, checked labels may go by them."""
    if names is None or not (isinstance(checks, Mapping) or hasattr(checks, "iloc")):
        return checks
    rows, pairs = {name: row for row, name in enumerate(names)}, list(checks.items())
    if unknown := [task for task, _ in pairs if task not in rows]:
        raise ValueError(f"The checked labels have the task {unknown[0]!r}, and no answer does. Key them by task.")
    return {rows[task]: label for task, label in pairs}
