"""The audit of several tags per example, from a probability for each."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._columns import column_names, in_order_of
from lightning_noisy.audit._indexes import as_names, ids_of, index_of, paired
from lightning_noisy.audit._multi_label_audit import MultiLabelAudit, audit_pairs
from lightning_noisy.estimation import as_matrix, count_scores, estimate_flip_rates, read_rows


def are_tags(labels: Any, probs: Any) -> bool:
    """Whether the labels are a matrix of the shape of ``probs``."""
    shape = _shape(labels)
    return len(shape) == 2 and shape[1] > 1 and shape == _shape(probs)


def audit_given_tags(labels: Any, probs: Any, class_names: Any, ids: Any) -> MultiLabelAudit:
    """The arguments are those of ``find_label_issues``."""
    index, (probs, ids) = paired(index_of(labels), "labels", probs=probs, ids=ids)
    names = column_names(labels) if class_names is None else as_names(class_names)
    columns = [column_names(table) for table in (labels, probs)]
    labels, probs = (
        read_rows(as_matrix(*given), slice(None)).cpu() for given in ((labels, "labels"), (probs, "probs"))
    )
    if names is not None and len(names) != labels.shape[1]:
        raise ValueError(
            f"class_names has {len(names)} names, and there are {labels.shape[1]} tags. Give one for each."
        )
    if names is not None:
        labels = labels[:, in_order_of(names, columns[0], class_names is not None)]
        probs = probs[:, in_order_of(names, columns[1], class_names is not None)]
    # Beside 0, -1 is an entry that nobody checked. Without, it is a no.
    labels = labels.nan_to_num(NO_LABEL).masked_fill_(labels == -1, NO_LABEL if (labels == 0).any() else 0)
    observed = labels != NO_LABEL
    if len(odd := labels[observed & (labels != 0) & (labels != 1)]):
        raise ValueError(
            f"labels has the shape of probs, as with several tags per example, and holds {odd[0]:g}. Tags are 0 or 1. "
            "For a class per token, give probs of shape [n, tokens, classes]."
        )
    if len(odd := probs[observed & ~((probs >= 0) & (probs <= 1))]):
        raise ValueError(
            f"probs holds {odd[0]:.4g}, and each tag's must be from 0 to 1. Apply sigmoid to logits first."
        )
    if ((labels == 1).sum(1) <= 1).all() and ((probs.sum(1) - 1).abs() < 0.01).all():
        raise ValueError("Each row of labels is one-hot, and each of probs sums to 1. Give labels.argmax(1).")
    ids = ids_of(index) if ids is None else as_names(ids)
    if ids is not None and len(ids) != len(labels):
        raise ValueError(f"There are {len(labels):,} examples and {len(ids):,} ids. Give one for each.")
    counts = count_scores(probs.logit(1e-6), labels == 1, observed)
    rates, _ = estimate_flip_rates(counts, torch.full((2, len(counts)), torch.nan), equal=False, per_label=True)
    return replace(audit_pairs(labels, probs, *rates, class_names=names or columns[1]), ids=ids, frame_index=index)


def _shape(values: Any) -> tuple[int, ...]:
    """Empty unless it is regular. A list of single labels is not converted to find that out."""
    if hasattr(values, "shape"):
        return tuple(values.shape)
    try:
        return np.shape(values) if isinstance(values, list | tuple) and np.ndim(values[0]) == 1 else ()
    except (ValueError, IndexError):
        return ()
