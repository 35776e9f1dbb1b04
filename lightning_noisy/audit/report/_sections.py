"""The tables and the matrix that stand between a report's headline and its review."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

_MATRIX_CLASSES = 20


def percent(share: float) -> str:
    """A share with two significant digits, and at most one decimal."""
    return f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}"


class Cell(NamedTuple):
    """One cell of a table.

    Attributes:
        text: What it shows.
        style: Its CSS classes: any of ``number``, ``given``, ``suggested``, ``wide`` and ``heading``.
        link: The filters of the suspects that a click opens, such as ``given=3``.
        bar: The share of the cell to fill.
        note: A second line, in small print.
    """

    text: Any
    style: str = ""
    link: str = ""
    bar: float | None = None
    note: str = ""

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
    """The part of a transition matrix that fits the page."""

    names: list[Any]
    values: list[list[float]]
    num_classes: int

    @classmethod
    def of(cls, transition: Tensor, name: Callable[[int], Any], first: Iterable[int] = ()) -> Self:
        """Keep the classes in ``first``, and then the noisiest."""
        classes = dict.fromkeys([*first, *transition.diagonal().argsort(stable=True).tolist()])
        shown = sorted(list(classes)[:_MATRIX_CLASSES])
        return cls(list(map(name, shown)), transition[shown][:, shown].clamp(0, 1).tolist(), len(transition))


Section = Table | Matrix
