"""Finding ids and class names again after a spreadsheet has taken them for numbers, dates or truth values."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import combinations

from lightning_noisy._spelling import tidy

# A spreadsheet keeps this many digits of a number.
_DIGITS = 15
_NUMBER = re.compile(r"[+-]?(\d{1,100}([.,]\d{0,100})?|[.,]\d{1,100})(e[+-]?\d{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,. '’]\d{3}){1,9}")
_SHORTEST = re.compile(r"-?(0|[1-9]\d*)([.,]\d*[1-9])?")
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:end]: n for n, name in enumerate(_MONTHS.split(), 1) for end in (3, 4, None)}
_TIME = re.compile(r"(?:^|[ t])(\d\d?):(\d\d)(?::\d\d(?:[.,]\d+)?)? ?([ap]m)?$")


class SavedNames:
    """The names as the data has them. ``cells`` are a file's, which may show that nothing has rewritten its numbers."""

    def __init__(self, names: Sequence[str], cells: Iterable[str] = ()) -> None:
        self._names = names
        self._exact = self._by(str)
        self._is_intact = any(cell in self._exact and _would_be_rewritten(_text(cell)) for cell in cells)

    def find(self, cell: str) -> list[int]:
        """The places of the names that the cell may stand for. After an apostrophe, a name is meant as it is."""
        text = _text(cell)
        values = numbers_in(text)
        if cell in self._exact and (self._is_intact or not values or _would_be_rewritten(text)):
            return self._exact[cell]
        if cell.startswith("'") and cell[1:] in self._exact:
            return self._exact[cell[1:]]
        found = set(self._by_text.get(text, ()))
        for value in values:
            margin = _margin(text, value)
            start = bisect_right(self._numbers, value - margin, key=lambda pair: pair[0])
            end = bisect_left(self._numbers, value + margin, key=lambda pair: pair[0])
            found.update(place for _, place in self._numbers[start:end])
        if not found and (moment := _moment(text)):
            # A spreadsheet adds the year or the day that a date lacks.
            date, time = moment
            for parts in {date, *combinations(date, 2)}:
                found.update(self._by_moment.get((parts, time), ()))
        return sorted(found)

    def _by(self, key: Callable[[str], Hashable]) -> dict[Hashable, list[int]]:
        places: dict[Hashable, list[int]] = {}
        for place, name in enumerate(self._names):
            places.setdefault(key(name), []).append(place)
        return places

    @cached_property
    def _by_text(self) -> dict[Hashable, list[int]]:
        return self._by(_text)

    @cached_property
    def _by_moment(self) -> dict[Hashable, list[int]]:
        return self._by(lambda name: _moment(_text(name)))

    @cached_property
    def _numbers(self) -> list[tuple[Decimal, int]]:
        return sorted((value, place) for place, name in enumerate(self._names) for value in numbers_in(_text(name)))


def numbers_in(text: str) -> list[Decimal]:
    """What a number in lower case may mean: first with marks between its thousands, then with a decimal mark."""
    if text.endswith("%"):
        return [value / 100 for value in numbers_in(text.rstrip("% "))]
    grouped = [Decimal(re.sub(r"[^\d-]", "", text))] if _GROUPED.fullmatch(text) else []
    return grouped + ([Decimal(text.replace(",", "."))] if _NUMBER.fullmatch(text) else [])


def _text(name: str) -> str:
    text = unicodedata.normalize("NFKC", tidy(name)).removeprefix("'").casefold()
    return text.replace("\\", "/").replace("−", "-")


def _has_many_digits(text: str) -> bool:
    return len(re.sub(r"\D", "", text).strip("0")) > _DIGITS


def _would_be_rewritten(text: str) -> bool:
    """Whether it is a number that a spreadsheet writes in another way."""
    return bool(numbers_in(text)) and (not _SHORTEST.fullmatch(text) or _has_many_digits(text))


def _margin(text: str, value: Decimal) -> Decimal:
    """The number that was saved as this text is less than this far from its value."""
    if text.isdecimal() and _has_many_digits(text):
        return Decimal(1)
    last_kept = Decimal(1).scaleb(value.adjusted() + 1 - _DIGITS)
    return last_kept + Decimal("0.5").scaleb(int(value.as_tuple().exponent)) * ("e" in text)


def _moment(text: str) -> tuple[tuple[int, ...], int] | None:
    """The numbers of a date, sorted since their order varies by country, and the minute of the day."""
    minute = 0
    if time := _TIME.search(text):
        hour = int(time[1]) % 12 + 12 * (time[3] == "pm") if time[3] else int(time[1])
        text, minute = text[: time.start()], 60 * hour + int(time[2])
    words = re.findall(r"\d+|[^\d\s,./-]+", text)
    if len(words) not in ((0, 2, 3) if time else (2, 3)):
        return None
    if not all(word in _MONTH_NUMBERS or (word.isdecimal() and len(word) <= 4) for word in words):
        return None
    return tuple(sorted(_MONTH_NUMBERS.get(word) or int(word) % 100 for word in words)), minute
