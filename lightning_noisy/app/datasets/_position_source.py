"""What the readers of tagged sentences and of masks return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_noisy._checks import NO_LABEL

SENTENCES, MASKS = "sentences", "masks"
PARTS = ("train", "validation", "test")
MIN_EXAMPLES = 10


@dataclass
class PositionSource:
    """A dataset with a label for each word or pixel. Its rows are the training examples, then the others.

    Attributes:
        kind: ``SENTENCES`` or ``MASKS``.
        items: Each row's words, or the path of its picture.
        labels: Class numbers, and ``-100``. Those past ``class_names`` are ``unseen_names``, which only scoring knows.
        parts: The rows of each of ``PARTS``.
        index: The position in the file of each training row.
        ids: Of the training rows.
        truths: For ``true-label``, ``verified`` and ``reviewed``, the labels of the training rows that have any.
        features: How inputs are made, and predictions written, as builtins.
        notes: What was read and how, for the user.
    """

    kind: str
    items: Sequence[Any]
    labels: list[Tensor]
    parts: dict[str, range]
    class_names: list[str]
    index: Tensor
    ids: list[str]
    truths: dict[str, dict[int, Tensor]]
    features: dict[str, Any]
    notes: list[str]
    unseen_names: list[str] = field(default_factory=list)

    def content_id(self, row: int) -> str:
        return self.ids[row]


def ranges(groups: Sequence[Sequence[Any]]) -> dict[str, range]:
    """The rows of each of ``PARTS``, once their examples are put in one list."""
    ends = [sum(map(len, groups[:count])) for count in range(len(PARTS) + 1)]
    return dict(zip(PARTS, map(range, ends, ends[1:]), strict=True))


def has_labels(labels: Tensor) -> bool:
    return bool((labels != NO_LABEL).any())
