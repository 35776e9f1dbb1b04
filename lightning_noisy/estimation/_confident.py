"""Confident learning (Northcutt, Jiang and Chuang, 2021): counting labels against confident predictions."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_labels, listed_classes
from lightning_noisy.estimation._rows import as_matrix, row_chunks
from lightning_noisy.noise import count_pairs, normalise_rows


def confident_learning_transition(probs: Any, labels: Any, *, class_names: Sequence[str] | None = None) -> Tensor:
    """Estimate ``T[i, j] = P(noisy = j | clean = i)`` from the confident joint.

    An example counts as class ``i`` if its probability of ``i`` reaches the mean over the examples labelled ``i``.

    Args:
        probs: ``[n, C]`` out-of-sample probabilities, such as from cross-validation. It may be memory-mapped.
        labels: ``[n]`` given class numbers; ``-100`` for an example with none.
        class_names: For warnings.

    >>> probs = [[0.9, 0.1], [0.8, 0.2], [0.2, 0.8], [0.3, 0.7], [0.3, 0.7], [0.3, 0.7]]
    >>> confident_learning_transition(probs, [0, 0, 0, 1, 1, 1]).tolist()
    [[1.0, 0.0], [0.25, 0.75]]
    """
    probs = as_matrix(probs, "probs")
    size, num_classes = probs.shape
    labels = check_labels(labels, num_classes).cpu()
    if len(labels) != size:
        raise ValueError(f"There are {len(labels):,} labels and {size:,} rows of probs. Give one row for each label.")
    joint = confident_joint(probs, labels)
    if missing := (joint.sum(0) == 0).nonzero()[:, 0].tolist():
        warnings.warn(
            f"{len(missing)} classes are absent or never predicted with confidence "
            f"({listed_classes(missing, class_names)}), so their labels are taken as clean. Use a better model, or "
            "more examples of them.",
            stacklevel=2,
        )
    # Each row of the joint is scaled to its label's count, with at least one example on the diagonal.
    joint = joint.double()
    joint.diagonal().clamp_(min=1)
    counts = labels[labels != NO_LABEL].bincount(minlength=num_classes)
    return normalise_rows(joint.mul_((counts / joint.sum(1))[:, None]).T)


def confident_joint(probs: Any, labels: Tensor) -> Tensor:
    """``J[given, likely]``: how many examples with each label are confidently of each class."""
    num_classes = probs.shape[1]
    labelled = labels != NO_LABEL
    safe = labels.clamp_min(0)
    label_probs = torch.empty(len(labels))
    for rows, part in row_chunks(probs):
        check_probabilities(part, rows.start)
        label_probs[rows] = part.cpu().gather(1, safe[rows, None])[:, 0]
    thresholds = class_thresholds(label_probs[labelled], labels[labelled], num_classes)
    likely = torch.empty_like(labels)
    for rows, part in row_chunks(probs):
        best = (part * (part >= thresholds.to(part.device))).max(1)
        likely[rows] = torch.where(best.values > 0, best.indices, -1).cpu()
    return count_pairs(labels, likely, num_classes)


def class_thresholds(label_probs: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """The mean probability of each class among the examples labelled so; out of reach for an absent class."""
    counts = torch.bincount(labels, minlength=num_classes)
    means = torch.bincount(labels, label_probs.double(), minlength=num_classes) / counts
    return torch.where(counts > 0, (means - 1e-6).clamp_min(1e-6), 2).float()


def check_probabilities(part: Tensor, first_row: int) -> None:
    """Refuse rows that are not probabilities. The tolerance allows for half precision and rounded files."""
    sums = part.sum(1)
    if not (part.amin() >= 0 and (sums - 1).abs().amax() <= 0.05):
        row = int((~((part.amin(1) >= 0) & ((sums - 1).abs() <= 0.05))).nonzero()[0])
        raise ValueError(
            f"Each row of probs must be probabilities that sum to 1, but row {first_row + row} has the sum "
            f"{float(sums[row]):.4g} and the minimum {float(part[row].amin()):.4g}. Apply softmax to logits first."
        )
