"""Transition matrices of the class-conditional noise models, in float64."""

import warnings
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import as_float64, as_tensor, check_count, check_labels, check_range, check_rate

MNIST_CLASS_MAP: Mapping[int, int] = MappingProxyType({2: 7, 3: 8, 5: 6, 6: 5, 7: 1})
CIFAR10_CLASS_MAP: Mapping[int, int] = MappingProxyType({9: 1, 2: 0, 4: 7, 3: 5, 5: 3})


def check_transition(matrix: Any, num_classes: int | None = None, name: str = "transition") -> Tensor:
    """Return ``matrix`` in float64 if it is square, finite, non-negative and its rows sum to 1."""
    matrix = as_float64(as_tensor(matrix, name).detach())
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) < 2:
        raise ValueError(f"{name} must be a square matrix, a row per class; got shape {tuple(matrix.shape)}.")
    if num_classes is not None and len(matrix) != num_classes:
        raise ValueError(f"{name} has {len(matrix)} rows, but there are {num_classes} classes.")
    bad = ~matrix.isfinite() | (matrix < 0)
    if bad.any():
        i, j = bad.nonzero()[0].tolist()
        raise ValueError(f"{name}[{i}, {j}] is {matrix[i, j]:g}; entries must be finite and non-negative.")
    error = (matrix.sum(1) - 1).abs()
    if error.max() > 1e-3:
        row = int(error.argmax())
        remedy = (
            "Its columns sum to 1, so transpose it (pass T.T)."
            if (matrix.sum(0) - 1).abs().max() <= 1e-3
            else "Divide each row by its sum."
        )
        raise ValueError(
            f"Row {row} of {name} sums to {matrix[row].sum():.4g}, but rows must sum to 1: "
            f"T[i, j] = P(noisy = j | clean = i). {remedy}"
        )
    return matrix / matrix.sum(1, keepdim=True)


def symmetric_transition(num_classes: int, rate: float) -> Tensor:
    """A label is wrong with probability ``rate``, and then any other class is equally likely.

    >>> symmetric_transition(3, 0.2)[0].tolist()
    [0.8, 0.1, 0.1]
    """
    num_classes = check_count(num_classes, "num_classes", 2)
    rate = check_rate(rate, "rate")
    _warn_if_unidentifiable(rate, (num_classes - 1) / num_classes)
    matrix = torch.full((num_classes, num_classes), rate / (num_classes - 1), dtype=torch.float64)
    return matrix.fill_diagonal_(1 - rate)


def pair_flip_transition(num_classes: int, rate: float) -> Tensor:
    """Each class turns into the next one, cyclically, with probability ``rate``."""
    return group_cycle_transition(num_classes, rate, [range(check_count(num_classes, "num_classes", 2))])


def group_cycle_transition(num_classes: int, rate: float, groups: Sequence[Sequence[int]]) -> Tensor:
    """Pair flips within each group of classes, such as the superclasses of CIFAR-100."""
    members = [c for group in groups for c in group]
    if len(set(members)) != len(members):
        repeated = next(c for c in members if members.count(c) > 1)
        raise ValueError(f"Class {repeated} appears twice in groups; put each class in one group at most.")
    mapping = {c: group[(i + 1) % len(group)] for group in groups for i, c in enumerate(group)}
    return class_map_transition(num_classes, rate, mapping)


def class_map_transition(num_classes: int, rate: float, mapping: Mapping[int, int]) -> Tensor:
    """Each key of ``mapping`` turns into its value with probability ``rate``; other classes never flip."""
    matrix = torch.eye(check_count(num_classes, "num_classes", 2), dtype=torch.float64)
    rate = check_rate(rate, "rate")
    _warn_if_unidentifiable(rate, 0.5)
    for source, destination in mapping.items():
        if not (0 <= source < num_classes and 0 <= destination < num_classes):
            raise ValueError(f"The pair {source} -> {destination} is outside classes 0 to {num_classes - 1}.")
        matrix[source, source] -= rate
        matrix[source, destination] += rate
    return matrix


def binary_transition(positive_rate: float, negative_rate: float) -> Tensor:
    """Positives (class 1) flip with ``positive_rate``, negatives (class 0) with ``negative_rate``."""
    positive, negative = check_rate(positive_rate, "positive_rate"), check_rate(negative_rate, "negative_rate")
    if positive + negative >= 1:
        raise ValueError(
            f"positive_rate + negative_rate must be below 1, got {positive:g} + {negative:g}. "
            "At 1 the labels carry no information; above it, swap the two classes."
        )
    return torch.tensor([[1 - negative, negative], [positive, 1 - positive]], dtype=torch.float64)


def positive_unlabelled_transition(class_prior: float, labelled_fraction: float) -> Tensor:
    """Unlabelled examples count as negatives. Both arguments are shares of the whole dataset."""
    prior = check_range(class_prior, "class_prior", 0, 1)
    labelled = check_range(labelled_fraction, "labelled_fraction", 0, 1)
    if not 0 < labelled <= prior:
        raise ValueError(
            f"labelled_fraction must be above 0 and at most class_prior ({prior:g}), got {labelled:g}: "
            "only positives are labelled."
        )
    return binary_transition(1 - labelled / prior, 0.0)


def count_transition(clean: Any, noisy: Any, num_classes: int) -> Tensor:
    """The matrix counted from true and noisy labels. A class with no example gets the identity row."""
    clean, noisy = check_labels(clean, num_classes, "clean labels"), check_labels(noisy, num_classes)
    if len(clean) != len(noisy):
        raise ValueError(f"Got {len(clean)} clean labels and {len(noisy)} noisy ones; they must pair up.")
    return normalise_rows(as_float64(count_pairs(clean, noisy, num_classes)))


def count_pairs(first: Tensor, second: Tensor, num_classes: int) -> Tensor:
    """``[C, C]`` counts of the pairs in which neither class is negative."""
    pairs = torch.where((first >= 0) & (second >= 0), first * num_classes + second, num_classes**2)
    return torch.bincount(pairs, minlength=num_classes**2 + 1)[:-1].view(num_classes, num_classes)


def normalise_rows(counts: Tensor) -> Tensor:
    """Scale each row of a square matrix to sum to 1; an empty row becomes the identity row."""
    counts = counts + torch.diag((counts.sum(1) == 0).to(counts.dtype))
    return counts / counts.sum(1, keepdim=True)


def _warn_if_unidentifiable(rate: float, limit: float) -> None:
    if rate >= limit:
        warnings.warn(
            f"At rate {rate:g} (limit {limit:.3g}) the true label is no longer the commonest one, "
            "so it cannot be recovered from the noisy labels alone.",
            stacklevel=3,
        )
