"""Argument checks shared by every layer. Each error names the value and the remedy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

NO_LABEL = -100
_IN_RUN = ContextVar("in_run", default=False)


def as_tensor(values: Any, name: str) -> Tensor:
    """Convert a list, an array or a pandas column of numbers."""
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a regular array of numbers, got {values!r:.80}.") from error


def as_float64(values: Tensor) -> Tensor:
    """In float64, on the same device; or on the CPU if that is MPS, which has no such type."""
    return (values.cpu() if values.is_mps else values).double()


def check_rate(value: Any, name: str) -> float:
    """Return a share in [0, 1)."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number in [0, 1), got {value!r}.")
    rate = float(value)
    if not 0 <= rate < 1:
        hint = f" For {rate:g}%, pass {rate / 100:g}." if 1 < rate < 100 else ""
        raise ValueError(f"{name} must be in [0, 1), got {value!r}.{hint}")
    return rate


def check_range(value: Any, name: str, low: float = 0.0, high: float = float("inf")) -> float:
    """Return a number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value!r}.")
    return float(value)


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    """Return a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value!r}.")
    return int(value)


def check_lengths(epochs: Any, *phases: str) -> list[int] | None:
    """Return a length for each named phase, or ``None`` for the defaults."""
    if epochs is None:
        return None
    if not isinstance(epochs, list | tuple) or len(epochs) != len(phases):
        raise ValueError(f"epochs must be {len(phases)} lengths ({', '.join(phases)}), got {epochs!r}.")
    return [check_count(length, "Each of epochs", 0) for length in epochs]


def check_prior(prior: Any, num_classes: int) -> Tensor:
    """Return the classes' shares; equal ones for ``None``."""
    if prior is None:
        return torch.full((num_classes,), 1 / num_classes)
    shares = as_tensor(prior, "prior").float()
    if shares.shape != (num_classes,) or not ((shares >= 0).all() and abs(shares.sum() - 1) < 1e-3):
        raise ValueError(f"prior must be {num_classes} shares that sum to 1, got {prior!r:.80}.")
    return shares


def check_choice(value: Any, name: str, choices: tuple[Any, ...]) -> Any:
    """Return one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def as_labels(labels: Any, name: str = "labels") -> Tensor:
    """Return a vector of class numbers, checking type and shape only: values are read just to word an error."""
    if not isinstance(labels, Tensor):
        try:
            labels = as_tensor(labels, name)
        except TypeError as error:
            raise TypeError(
                f"{name} must be integer class numbers, got {labels!r:.80}. Map class names to 0, 1, 2, ..."
            ) from error
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(
            f"{name} must be integer class numbers, got {labels.dtype} of shape {tuple(labels.shape)}. "
            + _remedy(labels)
        )
    if labels.ndim != 1:
        raise ValueError(
            f"{name} must hold one class number per example, got shape {tuple(labels.shape)}. {_remedy(labels)}"
        )
    return labels.long()


def _remedy(labels: Tensor) -> str:
    """Advice for labels of the wrong type or shape. It names a conversion only if that loses nothing."""
    values = labels.real.cpu().double()
    whole, binary = bool((values == values.round()).all()), bool(((values == 0) | (values == 1)).all())
    if labels.ndim < 2:
        return "Convert these whole numbers with .long()." if whole else "Fractions and NaN name no class."
    if labels.ndim == 2 and binary and (values.sum(1) == 1).all():
        return "If every example has exactly one class, as these have, convert them with .argmax(1)."
    if labels.ndim == 2 and binary:
        return "For several labels per example, use MultiLabelNoisyClassifier, or the callbacks on your own module."
    if labels.ndim == 2 and not whole:
        return "For soft or mixed targets, attach the callbacks to your own LightningModule."
    return "For labels per token or pixel, use NoisyClassifier, or the callbacks on your own module."


def check_labels(labels: Any, num_classes: int | None, name: str = "labels") -> Tensor:
    """Return a vector of class numbers in range. ``-100`` stands for "no label"."""
    labels = as_labels(labels, name)
    bad = labels < 0 if num_classes is None else (labels < 0) | (labels >= num_classes)
    bad &= labels != NO_LABEL
    if bad.any():
        allowed = "from 0" if num_classes is None else f"from 0 to {num_classes - 1} ({num_classes} classes)"
        raise ValueError(
            f"{name} contain {int(labels[bad][0])}, which is out of range. "
            f"Number the classes {allowed}, and use {NO_LABEL} for an example with no label."
        )
    return labels


def listed_classes(classes: Sequence[int], names: Sequence[Any] | None = None) -> str:
    """The first few, for a message: by name, if they have names.

    >>> listed_classes([0, 2]), listed_classes([0, 2], ["cat", "dog", "fox"])
    ('0, 2', "'cat', 'fox'")
    """
    shown = [str(number) for number in classes[:10]]
    # A data module's names need not be those of this network's outputs.
    if names is not None and max(classes, default=0) < len(names):
        shown = [repr(str(names[number])[:60]) for number in classes[:10]]
    return ", ".join(shown) + " and others" * (len(classes) > 10)


def worded(in_python: str, in_run: str) -> str:
    """The part of a message that names an option, as a caller in Python knows it or as the user of a run does."""
    return in_run if _IN_RUN.get() else in_python


@contextmanager
def worded_for_run() -> Iterator[None]:
    """Messages that are made meanwhile name the options of ``lightning-noisy run``."""
    token = _IN_RUN.set(True)
    try:
        yield
    finally:
        _IN_RUN.reset(token)
