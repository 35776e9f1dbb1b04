"""Matching the names of a table's columns with the classes."""

from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from lightning_noisy._spelling import WHOLE_NUMBER, class_key, name_key

_TRUTH_VALUES = {"false": "0", "true": "1"}


def column_names(table: Any) -> list[str] | None:
    """Of a dict, or a pandas, Polars or Arrow table; ``None`` if it has none, or only a library's defaults."""
    columns = getattr(table, "column_names", getattr(table, "columns", table if isinstance(table, Mapping) else None))
    if columns is None:
        return None
    counted = list(range(len(columns)))
    # Of a header with several levels, the last names the class.
    names = [str(column[-1] if isinstance(column, tuple) else column) for column in columns]
    return None if list(columns) == counted or names == [f"column_{place}" for place in counted] else names


def match_names(labels: Sequence[Any], names: Sequence[str], *, loosely: bool = True) -> tuple[list[int], list[str]]:
    """Each label's place among the names, or -1 if it has no clear one; and the names without their common affixes.

    Case, spaces and a number's type do not matter, unless they tell two names apart. ``loosely``, nor do a prefix and
    a suffix that all the names have, and ``True`` is 1.

    >>> match_names(["cow", "cat", "fox"], ["P(Cat)", "P(Cow)", "P(Crab)"])
    ([1, 0, -1], ['Cat', 'Cow', 'Crab'])
    """
    found = []
    for number, bare in enumerate(_without_affixes(names) if loosely else [list(names)]):
        for key in (str, _loose_key if loosely else _key):
            place_of = {key(name): place for place, name in enumerate(bare)}
            if len(place_of) == len(names):
                found.append(([place_of.get(key(str(label)), -1) for label in labels], bare))
                if not number and -1 not in found[-1][0]:
                    return found[-1]
    fewest = min((places.count(-1) for places, _ in found), default=0)
    best = [(places, bare) for places, bare in found if places.count(-1) == fewest]
    return best[0] if len({tuple(places) for places, _ in best}) == 1 else ([-1] * len(labels), list(names))


def in_order_of(names: Sequence[str], columns: Sequence[str] | None, may_rename: bool) -> list[int]:
    """The column of each class. If none stands under another class's name, the classes ``may_rename`` the columns."""
    in_place = list(range(len(names)))
    if columns is None or len(columns) != len(names):
        return in_place
    places, _ = match_names(names, columns)
    if sorted(places) == in_place:
        return places
    if may_rename and all(found in (-1, place) for place, found in enumerate(places)):
        numbers = as_numbers(columns) or in_place
        return sorted(in_place, key=numbers.__getitem__) if sorted(numbers) == in_place else in_place
    raise no_column(names, places, columns)


def no_column(labels: Sequence[Any], places: list[int], columns: Sequence[str]) -> ValueError:
    return ValueError(
        f"No one column among {list(columns)!r:.120} is named for the class {labels[places.index(min(places))]!r}. "
        "Name each column of probs for its class, and add one of zeros for a class that the model lacks; or pass "
        "np.asarray(probs), and list the classes in the columns' order as class_names=."
    )


def as_numbers(names: Sequence[str], *, loosely: bool = True) -> list[int] | None:
    """The whole numbers that the names are, ``loosely`` apart from a common prefix and suffix."""
    for bare in _without_affixes(names) if loosely else [names]:
        keys = [_key(name.lstrip(" _-") if name not in names else name) for name in bare]
        if all(map(WHOLE_NUMBER.fullmatch, keys)):
            return list(map(int, keys))
    return None


def _without_affixes(names: Sequence[str]) -> Iterator[list[str]]:
    """The names as they are, and then without more and more of what they all begin and end with."""
    prefix, suffix = (commonprefix([name[::step] for name in names]) for step in (1, -1))  # noqa: RUF071
    for start in range(len(prefix) + 1):
        for end in range(len(suffix) + 1):
            cuts = ((name, cut) for name in names for cut in (start, len(name) - end) if 0 < cut < len(name))
            # A number is never cut, nor parted from its sign unless a word comes before that.
            if any(name[cut - 1 : cut + 1].strip(".").isdecimal() or name[:cut] == "-" for name, cut in cuts):
                continue
            yield [name[start : len(name) - end] for name in names]


def _key(name: str) -> str:
    key = class_key(name)
    return key if WHOLE_NUMBER.fullmatch(key) else name_key(key)


def _loose_key(name: str) -> str:
    return _TRUTH_VALUES.get(key := _key(name), key)
