"""T from anchor points (Liu and Tao, 2016; Patrini et al., 2017), and Dual-T (Yao et al., 2020)."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, as_float64, as_tensor, check_labels, check_range, listed_classes
from lightning_noisy.noise import count_transition, normalise_rows


def anchor_transition(probs: Any, quantile: float | None = None, *, class_names: Sequence[str] | None = None) -> Tensor:
    """Read row ``i`` of T from the example that is almost surely of class ``i``.

    Args:
        probs: ``[n, C]`` predictions of a network trained on the noisy labels, before it memorises them.
        quantile: Where in column ``i`` the anchor lies. The default is the usual 0.97, raised for a
            class too rare for that: the anchor stays in the top 30% of its own class.
        class_names: For warnings.

    >>> anchor_transition([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]], quantile=1).tolist()
    [[0.9, 0.1], [0.2, 0.8]]
    """
    probs = as_tensor(probs, "probs").detach()
    if probs.ndim != 2 or len(probs) == 0 or not (probs.isfinite() & (probs >= 0)).all():
        raise ValueError(
            f"probs must be a non-empty [examples, classes] matrix of finite probabilities, got {probs!r:.80}. "
            "Apply softmax to logits first."
        )
    size, num_classes = probs.shape
    predicted = torch.bincount(probs.argmax(1), minlength=num_classes).tolist()
    if quantile is not None:
        check_range(quantile, "quantile", 0, 1)
    rows = probs.new_zeros(num_classes, num_classes)
    for c, count in enumerate(predicted):
        if count:
            level = max(0.97, 1 - 0.3 * count / size) if quantile is None else quantile
            rows[c] = probs[probs[:, c].argsort(stable=True)[math.ceil(level * (size - 1) - 1e-9)]]
    if missing := [c for c, count in enumerate(predicted) if not count]:
        warnings.warn(
            f"{len(missing)} classes are never predicted ({listed_classes(missing, class_names)}), so they have no "
            "anchor and their labels are taken as clean. Train for longer before estimating T.",
            stacklevel=2,
        )
    return normalise_rows(as_float64(rows))


def dual_t_transition(probs: Any, labels: Any, quantile: float | None = 1.0) -> Tensor:
    """Factor T through the network's prediction: anchors for clean to predicted, counts for predicted to noisy.

    It helps when the network is overconfident at its anchors. A well calibrated one makes it overstate the
    noise, up to ``T @ T``.

    Args:
        probs: ``[n, C]`` predictions of a network trained on the noisy labels.
        labels: The noisy labels; ``-100`` for none.
        quantile: See :func:`anchor_transition`. The default takes each class's surest example.

    >>> dual_t_transition([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]], [0, 1, 1]).tolist()
    [[0.5, 0.5], [0.0, 1.0]]
    """
    probs = as_tensor(probs, "probs").detach()
    return dual_t_from_anchors(anchor_transition(probs, quantile), probs, labels)


def dual_t_from_anchors(
    anchors: Tensor, probs: Tensor, labels: Any, class_names: Sequence[str] | None = None
) -> Tensor:
    """:func:`dual_t_transition`, given the result of :func:`anchor_transition`."""
    labels = paired_labels(labels, probs, "probs", len(anchors))
    warn_if_absent(labels, len(anchors), class_names)
    return anchors @ count_transition(probs.argmax(1), labels, len(anchors))


def paired_labels(labels: Any, rows: Tensor, name: str, num_classes: int | None) -> Tensor:
    """Check that there is a label for each row, and put them on the rows' device."""
    labels = check_labels(labels, num_classes)
    if len(labels) != len(rows):
        raise ValueError(f"Got {len(rows)} rows of {name} and {len(labels)} labels; they must pair up.")
    return labels.to(rows.device)


def warn_if_absent(labels: Tensor, num_classes: int, class_names: Sequence[str] | None) -> Tensor:
    """Warn about the classes that no example is labelled with, and return their mask."""
    absent = labels[labels != NO_LABEL].bincount(minlength=num_classes) == 0
    if missing := absent.nonzero()[:, 0].tolist():
        warnings.warn(
            f"{len(missing)} classes are absent from the labels ({listed_classes(missing, class_names)}), so the "
            "data says nothing about their noise. Add examples of them, or renumber the classes without them.",
            stacklevel=3,
        )
    return absent
