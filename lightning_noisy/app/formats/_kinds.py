"""What kind of values a column holds."""

import re
from collections.abc import Sequence
from itertools import pairwise

from lightning_noisy._spelling import name_key
from lightning_noisy.app.formats._cells import count_words, looks_like_date, looks_like_picture, name_words, sample
from lightning_noisy.app.formats._header import TEXT_NAMES
from lightning_noisy.app.formats._numbers import is_missing, is_number

ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "idx", "unnamed"}
_ID_NAMES = {"index", "key", "no", "no.", "nr", "#", "row", "rownumber", "url", "rowid", "userid"}


def kind_of(name: str, cells: Sequence[str]) -> str:
    """One of empty, pictures, ids, dates, numbers, categories and text."""
    some = [cell for cell in sample(cells) if not is_missing(cell)]
    distinct = set(cells) - {""}
    if len(distinct) <= 1 and (not some or "" not in cells):
        return "empty"
    if 2 * sum(map(looks_like_picture, some)) > len(some):
        return "pictures"
    words = name_words(name)
    if words & ID_WORDS or name_key(name) in _ID_NAMES:
        return "ids"
    if words & {"date", "timestamp", "datetime"} or 2 * sum(map(looks_like_date, some)) > len(some):
        return "dates"
    filled = len(cells) - cells.count("")
    numbers = sum(map(is_number, some))
    # Few values, of which a word recurs, are grades such as 1, 2, 3 and "4+".
    grades = len(distinct) <= 20 and any(
        cells.count(cell) > 1 for cell in distinct if not is_number(cell) and not is_missing(cell)
    )
    if some and numbers >= min(0.9 * len(some), max(len(some) - 2, 0.6 * len(some))) and not grades:
        return "ids" if len(distinct) > 0.98 * filled and _are_numeric_ids(cells) else "numbers"
    length = sum(map(count_words, some)) / max(len(some), 1)
    if length >= 4 or (name_key(name) in TEXT_NAMES and len(distinct) > 20):
        return "text"
    if 2 * len(distinct) <= filled:
        return "categories" if length < 2 or len(distinct) <= 200 else "text"
    return "text" if length >= 1.5 or name_key(name) in TEXT_NAMES else "ids"


def _are_numeric_ids(cells: Sequence[str]) -> bool:
    """Whether numbers that hardly repeat are ids: padded with zeros, long, in order, or filling their range."""
    filled = [cell for cell in cells if cell]
    if not all(re.fullmatch(r"\d{1,40}(\.0)?", cell) for cell in filled):
        return False
    values = [int(cell.removesuffix(".0")) for cell in filled]
    return (
        any(cell[0] == "0" and value for cell, value in zip(filled, values, strict=True))
        or (min(values) >= 10**6 and len(str(min(values))) == len(str(max(values))))
        or sum(a < b for a, b in pairwise(values)) > 0.9 * len(values)
        or max(values) - min(values) < 2 * len(values)
    )
