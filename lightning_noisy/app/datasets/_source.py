"""What every reader returns, whatever the kind of label, and the checks that they share."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.columns import OTHER_CLASS, Annotations
from lightning_noisy.app.formats import Table, read

ROWS, SENTENCES, MASKS = "rows", "sentences", "masks"
PARTS = ("train", "validation", "test")
MIN_EXAMPLES = 10
MAX_CLASSES = 20_000

#: For ``ROWS``, a tensor: ``[n]`` class numbers, or ``[n, classes]`` of 0 and 1. For ``SENTENCES`` and ``MASKS``, a
#: list with a tensor of class numbers for each row. ``-100`` marks no label.
Labels = Any


def labelled_rows(labels: Labels) -> Tensor:
    """For each row, whether it has any label."""
    if isinstance(labels, list):
        return torch.tensor([bool((row != NO_LABEL).any()) for row in labels], dtype=torch.bool)
    known = labels != NO_LABEL
    return known if known.ndim == 1 else known.any(1)


def blank_like(labels: Labels) -> Labels:
    """Labels of the same shapes, all of them unknown. Those of sentences and masks take no memory."""
    if isinstance(labels, list):
        return [row.new_tensor(NO_LABEL).expand_as(row) for row in labels]
    return torch.full_like(labels, NO_LABEL)


@dataclass
class Rows:
    """The examples of one split.

    Attributes:
        inputs: For ``ROWS``, ``[n, features]`` or ``[n, channels, height, width]``, as a tensor or as ``LazyInputs``.
            Otherwise a list of each sentence's words, or of the pictures' paths.
    """

    inputs: Any
    labels: Labels

    @property
    def labelled(self) -> Tensor:
        return labelled_rows(self.labels)


@dataclass
class Review:
    """What reviewers have settled about the training rows.

    Attributes:
        given: The labels before the review.
        truth: The checked labels, with ``OTHER_CLASS`` for one that is no class, and ``-100`` elsewhere.
        verified: Whether the row was drawn at random. With several labels a row, this is known for each label.
        corrected: Whether a file of corrections decided it, in the same shape.
        lines: The last decision about each row in those files, to be handed on to the next round.
    """

    given: Labels
    truth: Labels
    verified: Tensor
    corrected: Tensor
    lines: dict[Any, list[Any]] = field(default_factory=dict)


@dataclass
class Origin:
    """The table that a source was read from, for writing a cleaned copy of it.

    Attributes:
        table: With a row for each example. Where the file can be copied, only its column ``label`` is kept.
        separator: What joins several labels in a cell.
        pictures: The column of their paths, if there is one. Those are relative to ``picture_folder``.
        stored_in: If each row of the file is an example, the file's columns that hold the labels.
        names: Then, all the columns of the file.
    """

    table: Table
    label: str
    separator: str | None
    pictures: str
    picture_folder: Path
    stored_in: list[str] | None = None
    names: list[str] = field(default_factory=list)


@dataclass
class Source:
    """A dataset.

    Attributes:
        train: With the labels that the review has left, if there was one.
        index: The position in the file of each training row.
        kind: What has a label: whole ``ROWS``, the words of ``SENTENCES``, or the pixels of ``MASKS``.
        lines: Where each training row stands in the table as it was given, which may have had several lines for it.
        unseen_names: The classes, numbered after ``class_names``, that only true and test tags have.
        features: How the inputs were made from the file, as tensors and builtins; ``None`` if they are its arrays.
        digest: Identifies the inputs where they are computed, and so may differ in rounding between machines.
        show: From a training row to its picture or text.
        content: From a training row to the bytes of its inputs, if those differ from its tensor's.
        checked: The labels of the request's checked columns.
        annotations: If there are any, the training labels are their majority.
        notes: What was read and how, for the user.
    """

    train: Rows
    class_names: list[str]
    index: Tensor
    kind: str = ROWS
    lines: Sequence[int] = ()
    ids: list[str] | None = None
    true_labels: Labels | None = None
    validation: Rows | None = None
    test: Rows | None = None
    unseen_names: list[str] = field(default_factory=list)
    features: dict[str, Any] | None = None
    digest: str | None = None
    show: Callable[[int], Any] | None = None
    content: Callable[[int], bytes] | None = None
    checked: dict[str, Labels] = field(default_factory=dict)
    review: Review | None = None
    annotations: Annotations | None = None
    origin: Origin | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def multi_label(self) -> bool:
        return self.kind == ROWS and self.train.labels.ndim == 2

    @property
    def trusted(self) -> Tensor | None:
        """With one class a row and a review, the labels that it settled, and ``-100`` elsewhere."""
        if self.review is None or self.kind != ROWS or self.multi_label:
            return None
        return self.review.truth.masked_fill(self.review.truth == OTHER_CLASS, NO_LABEL)

    def content_id(self, row: int) -> str:
        """Names a training row that has no id."""
        return id_of_content(self.content(row) if self.content else self.values(row).contiguous().numpy().tobytes())

    def values(self, row: int) -> Tensor:
        """The inputs of a training row."""
        return read(self.train.inputs, slice(row, row + 1))[0]


def id_of_content(content: bytes) -> str:
    """A short hash. Its first letter stops a spreadsheet from taking it for a number."""
    return "r" + hashlib.blake2s(content, digest_size=5).hexdigest()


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
