"""Numbers as people write them: decimal commas, grouped thousands, units, and marks for a missing value."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

_MISSING = {"", "na", "n/a", "n.a.", "nan", "null", "none", "<na>", "?", "-", "--", "–", "—", ".", "#n/a", "\\n"}
_MISSING |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_PARTS = re.compile(
    r"([-+]?)([$€£¥₹]?) ?(-?)([.,]?\d(?:[\d.,' ]*\d)?\.?)([eE][-+]?\d+)?(-?) ?((?:[^\W\d]|[%$€£¥₹°/]){0,5}[23]?)"
)
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{group}' ]\d{{2,3}})*[{group}' ]\d{{3}})([{mark}]\d*)?")
    for mark, group in (".,", ",.")
}


class _Number(NamedTuple):
    #: The value if the decimal mark is each of those that the digits allow.
    values: dict[str, float]
    unit: str


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def is_number(cell: str) -> bool:
    return _parse(cell) is not None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The commonest decimal mark among unambiguous cells, such as ``2,5`` but not ``2,500``."""
    numbers = (_parse(cell) for cell in cells if "," in cell or "." in cell)
    votes = Counter(next(iter(number.values)) for number in numbers if number and len(number.values) == 1)
    return votes.most_common(1)[0][0] if votes else None


def is_ambiguous(cell: str) -> bool:
    """Whether the value depends on the decimal mark."""
    return (number := _parse(cell)) is not None and len(set(number.values.values())) > 1


def parse_numbers(cells: Sequence[str], mark: str) -> tuple[np.ndarray, list[int]]:
    """The values, NaN where missing, and the rows that are not finite numbers in the column's usual unit."""
    try:
        values = np.array([cell or "nan" for cell in cells], np.float64) if mark == "." else _written(cells, mark)
    except ValueError:
        values = _written(cells, mark)
    return values, np.flatnonzero(np.abs(values) > 1e30).tolist()


def _written(cells: Sequence[str], mark: str) -> np.ndarray:
    """The values of cells that are not all plain numbers. Infinity stands for a cell that cannot be read."""
    numbers = {cell: _parse(cell) for cell in dict.fromkeys(cells) if not is_missing(cell)}
    units = Counter(number.unit for number in numbers.values() if number)
    # A unit on most cells is the column's. On a few, it is a typing slip or another scale.
    allowed = {"", *(unit for unit, _ in units.most_common(1))}
    known = {
        cell: number.values.get(mark, np.inf) if number and number.unit in allowed else np.inf
        for cell, number in numbers.items()
    }
    return np.array([known.get(cell, np.nan) for cell in cells])


def _parse(cell: str) -> _Number | None:
    return _parse_short(cell) if len(cell) <= 100 else None


@lru_cache(4096)
def _parse_short(cell: str) -> _Number | None:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("–", "-").replace("’", "'")
    if cell.startswith("(") and cell.endswith(")"):
        cell = f"-{cell[1:-1]}"
    if not (match := _PARTS.fullmatch(cell)):
        return None
    sign, currency, inner_sign, digits, exponent, last_sign, unit = match.groups("")
    factor = -1 if "-" in (sign, inner_sign, last_sign) else 1
    values = {
        mark: factor * float(re.sub(rf"[^\d{mark}]", "", digits).replace(",", ".") + exponent)
        for mark, pattern in _DIGITS.items()
        if pattern.fullmatch(digits)
    }
    return _Number(values, currency + unit) if values else None
