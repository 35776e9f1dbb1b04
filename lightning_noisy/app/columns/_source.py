"""What every reader takes and returns, and the steps they share."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.formats import Inputs, read
from lightning_noisy.posterior import Answers

MAX_CLASSES = 20_000
# A true or test label that no training row carries: known, but impossible to predict.
OTHER_CLASS = -1


@dataclass(frozen=True)
class Request:
    """The user's choices; see :class:`FileDataModule`."""

    label: str | None = None
    true_label: str | None = None
    #: The column or array of ``"verified"`` labels, and that of ``"reviewed"`` ones.
    checked: Mapping[str, str] = field(default_factory=dict)
    answers: Sequence[str] = ()
    rules: bool = False
    inputs: Sequence[str] = ()
    ignore: Sequence[str] = ()
    label_separator: str | None = None
    positive: str | None = None
    encoding: str | None = None
    encoder: str | None = None
    image_folder: str | os.PathLike[str] | None = None
    image_size: int | None = None
    limit: int | None = None
    #: Where a pretrained encoder runs.
    device: torch.device | None = None
    #: Whether the inputs are the encoder's own, and not its features.
    fine_tune: bool = False
    #: Whether to read as for a run folder of version 1 or 2: whatever stands for "no label" is a class, and a
    #: tool's copies of one picture are examples of their own.
    literal: bool = False
    #: How many share this machine's memory.
    processes: int = 1


@dataclass
class Rows:
    """Inputs as ``[n, features]`` or ``[n, channels, height, width]``, with class numbers or rows of 0 and 1."""

    inputs: Inputs
    labels: Tensor

    @property
    def labelled(self) -> Tensor:
        known = self.labels != NO_LABEL
        return known if known.ndim == 1 else known.any(1)


@dataclass
class Review:
    """By training row.

    Attributes:
        given: The labels before it.
        truth: The checked labels, with ``OTHER_CLASS`` for one that is no class, and ``-100`` elsewhere.
        verified: Whether the row was drawn at random.
        corrected: Whether a file of corrections decided it.
        lines: The last decision about each row in those files, to be handed on to the next round.
    """

    given: Tensor
    truth: Tensor
    verified: Tensor
    corrected: Tensor
    lines: dict[tuple[Any, ...], list[Any]] = field(default_factory=dict)


class Annotations(NamedTuple):
    """Several annotators' answers about the training rows, their names, and whether they are rules."""

    answers: Answers
    workers: list[str]
    rules: bool


@dataclass
class Source:
    """A dataset.

    Attributes:
        index: The position in the file of each training row.
        lines: Where each stands in the table as it was given, which may have had several lines for it.
        features: How the inputs were made from the file, as tensors and builtins; ``None`` if they are its arrays.
        digest: Identifies the inputs where they are computed, and so may differ in rounding between machines.
        show: From a training row to its picture or text.
        content: From a training row to the bytes of its inputs, if those differ from its tensor's.
        checked: The labels of the request's checked columns.
        trusted: The labels that a reviewer has settled, and ``-100`` elsewhere.
        review: What else is known of the review, if there was one.
        annotations: If there are any, the training labels are their majority.
        notes: What was read and how, for the user.
    """

    train: Rows
    class_names: list[str]
    index: Tensor
    lines: Sequence[int] = ()
    ids: list[str] | None = None
    true_labels: Tensor | None = None
    validation: Rows | None = None
    test: Rows | None = None
    features: dict[str, Any] | None = None
    digest: str | None = None
    show: Callable[[int], Any] | None = None
    content: Callable[[int], bytes] | None = None
    checked: dict[str, Tensor] = field(default_factory=dict)
    trusted: Tensor | None = None
    review: Review | None = None
    annotations: Annotations | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def multi_label(self) -> bool:
        return self.train.labels.ndim == 2

    def content_id(self, row: int) -> str:
        """Names a row that has no id. Its letter stops a spreadsheet from taking it for a number."""
        content = self.content(row) if self.content else self.values(row).contiguous().numpy().tobytes()
        return "r" + hashlib.blake2s(content, digest_size=5).hexdigest()

    def values(self, row: int) -> Tensor:
        """The inputs of a training row."""
        return read(self.train.inputs, slice(row, row + 1))[0]


def limit_rows(labels: Tensor, limit: int | None) -> Tensor:
    """The first ``limit`` rows, or evenly spaced ones if the first miss a class, as in a sorted file."""
    rows = torch.arange(len(labels))
    if limit is None or limit >= len(labels):
        return rows
    if _classes_present(labels[:limit]) == _classes_present(labels):
        return rows[:limit]
    return rows[:limit] * len(labels) // limit


def check_class_count(names: Sequence[str], where: str) -> None:
    if len(names) > MAX_CLASSES:
        raise ValueError(
            f"{where} has {len(names):,} different values, and the limit is {MAX_CLASSES:,} classes. "
            "Name the labels with --label."
        )


def check_classes(names: Sequence[str], labels: Tensor, where: str) -> None:
    """Refuse training labels that cannot be classes."""
    check_class_count(names, where)
    count = _classes_present(labels)
    labelled = labels[labels != NO_LABEL] if labels.ndim == 1 else (labels == 1).nonzero()[:, 1]
    if count < 2:
        found = f"only the class {names[int(labelled[0])]!r}" if count else "no label"
        raise ValueError(f"{where} holds {found} in the training rows; two or more classes are needed.")
    if count > 20 and count > 0.9 * len(labelled):
        raise ValueError(
            f"{where} has {count:,} different values in {len(labelled):,} rows, so it does not look like classes. "
            "Name the labels with --label."
        )


def _classes_present(labels: Tensor) -> int:
    return len(labels[labels != NO_LABEL].unique()) if labels.ndim == 1 else int((labels == 1).any(0).sum())
