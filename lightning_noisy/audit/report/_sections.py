"""The tables and the matrix that stand between a report's headline and its review."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lightning_noisy.audit.report._examples import display

_MATRIX_CLASSES = 20
# The pixels and the characters of an example in a table.
_THUMBNAIL, _EXCERPT = 96, 160


def percent(share: float) -> str:
    """A share with two significant digits, and at most one decimal."""
    return f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}"


class Cell(NamedTuple):
    """One cell of a table.

    Attributes:
        text: What it shows.
        style: Its CSS classes: any of ``number``, ``given``, ``suggested``, ``wide``, ``example`` and ``heading``.
        link: The filters of the suspects that a click opens, such as ``given=3``.
        bar: The share of the cell to fill.
        note: A second line, in small print.
        picture: A data URL.
    """

    text: Any
    style: str = ""
    link: str = ""
    bar: float | None = None
    note: str = ""
    picture: str = ""

    @classmethod
    def of_example(cls, example: Any, name: Any) -> Self:
        """A small copy of what ``show`` gave, above the example's id."""
        shown = display(example, _THUMBNAIL, _EXCERPT)
        note = f"#{name}" if isinstance(name, int) else name
        return cls(shown.get("text", ""), "example", note=note, picture=shown.get("picture", ""))

    @classmethod
    def of_count(cls, count: int, link: str = "") -> Self:
        return cls(f"{count:,}", "number", link)

    @classmethod
    def of_share(cls, share: float) -> Self:
        return cls(f"{share:.1%}", "number", bar=share)


class Table(NamedTuple):
    """A table under a title and an introduction. ``anchor`` is the id of its element."""

    anchor: str
    title: str
    introduction: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


class Matrix(NamedTuple):
    """As much as fits the page of a matrix with a column for each given label: of counts, or of shares of a row."""

    anchor: str
    title: str
    introduction: str
    names: list[Any]
    values: list[list[float]]
    num_classes: int
    are_counts: bool

    @classmethod
    def of(cls, transition: Tensor, name: Callable[[int], Any], first: Iterable[int] = ()) -> Self:
        """Of T. Keep the classes in ``first``, and then the noisiest."""
        shown = _fitting([*first, *transition.diagonal().argsort(stable=True).tolist()])
        introduction = (
            "Each row is a true class, and shows the estimated percent of it that got each label. A class of which few "
            "examples were checked is less sure than the overall share."
        )
        names, values = list(map(name, shown)), transition[shown][:, shown].clamp(0, 1).tolist()
        return cls("transition", "How classes get labelled", introduction, names, values, len(transition), False)

    @classmethod
    def of_flags(
        cls, given: Tensor, suggested: Tensor, name: Callable[[int], Any], num_classes: int, what: str = "labels"
    ) -> Self:
        """Count the two class numbers of each flag, where it has both. Keep the classes of the commonest pairs."""
        known = (given >= 0) & (suggested >= 0)
        pairs, counts = (suggested[known] * num_classes + given[known]).unique(return_counts=True)
        rows, columns = pairs // num_classes, pairs % num_classes
        commonest = torch.stack([rows, columns], 1)[counts.argsort(descending=True, stable=True)[: _MATRIX_CLASSES**2]]
        shown = _fitting([*commonest.flatten().tolist(), *range(min(num_classes, _MATRIX_CLASSES))])
        # The classes that are left out share a last row and column.
        places = torch.full((num_classes,), len(shown))
        places[shown] = torch.arange(len(shown))
        values = counts.new_zeros(len(shown) + 1, len(shown) + 1)
        values = values.index_put_((places[rows], places[columns]), counts, accumulate=True)[:-1, :-1]
        introduction = (
            f"The number of disputed {what} with each suggested class (a row) and given label (a column). Some may "
            "be right, and some wrong ones may be missing."
        )
        names = list(map(name, shown))
        return cls("disputes", "What is disputed", introduction, names, values.tolist(), num_classes, True)


def _fitting(classes: Iterable[int]) -> list[int]:
    return sorted(list(dict.fromkeys(classes))[:_MATRIX_CLASSES])


Section = Table | Matrix
