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
    # Of a header with several levels, the last names the class.
    names = [str(column[-1] if isinstance(column, tuple) else column) for column in columns]
    is_counted = any(names == [f"{prefix}{place}" for place in range(len(names))] for prefix in ("", "column_"))
    return None if is_counted else names


def match_names(
    labels: Sequence[Any], names: Sequence[str], *, loosely: bool = True
) -> tuple[list[int], list[str]] | None:
    """Each label's place among the names, and the names without their common affixes; ``None`` if that is not clear.

    Case, spaces and a number's type do not matter, unless they tell two names apart. ``loosely``, nor do a prefix and
    a suffix that all the names have.

    >>> match_names(["cow", "cat"], ["P(Cat)", "P(Cow)", "P(Crab)"])
    ([1, 0], ['Cat', 'Cow', 'Crab'])
    """
    found = []
    for bare in _without_affixes(names) if loosely else [list(names)]:
        for key in (str, _key):
            place_of = {key(name): place for place, name in enumerate(bare)}
            if len(place_of) == len(names) and all(key(str(label)) in place_of for label in labels):
                found.append(([place_of[key(str(label))] for label in labels], bare))
                break
        if found and found[0][1] == list(names):
            break
    return found[0] if found and all(places == found[0][0] for places, _ in found) else None


def in_order_of(names: Sequence[str], columns: Sequence[str] | None, may_rename: bool) -> list[int]:
    """The column of each class. If none has a class's name, the classes ``may_rename`` them as they stand."""
    in_place = list(range(len(names)))
    if columns is None or len(columns) != len(names):
        return in_place
    if (found := match_names(names, columns)) and len(set(found[0])) == len(names):
        return found[0]
    places = [match_names([name], columns) for name in names]
    if may_rename and all(found is None or found[0] == [place] for place, found in enumerate(places)):
        numbers = as_numbers(columns) or in_place
        return sorted(in_place, key=numbers.__getitem__) if sorted(numbers) == in_place else in_place
    raise no_column(names, columns)


def no_column(labels: Sequence[Any], columns: Sequence[str]) -> ValueError:
    unmatched = next((label for label in labels if not match_names([label], columns)), labels[0])
    return ValueError(
        f"No one column among {list(columns)!r:.120} is named for the class {unmatched!r}. Name each column of probs "
        "for its class, and add one of zeros for a class that the model lacks; or pass np.asarray(probs), and list the "
        "classes in the columns' order as class_names=."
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
    return key if WHOLE_NUMBER.fullmatch(key) else _TRUTH_VALUES.get(key) or name_key(key)
