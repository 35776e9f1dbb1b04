"""What a cell, a column and a column's name look like."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from lightning_noisy._spelling import LETTERED, PADDED, are_codes, name_key
from lightning_noisy.app.formats._numbers import is_missing, is_number

LABEL_NAMES = (
    *("label", "labels", "class", "classes", "classname", "category", "categories"),
    *("target", "y", "tags", "noisylabel", "givenlabel"),
)
TEXT_NAMES = ("text", "sentence", "title", "headline", "body", "content", "review", "message", "question", "tweet")
PATH_NAMES = ("path", "file", "filename", "filepath", "image", "imagepath", "imagename", "img", "picture", "photo")
_FEW = 20
_SERIAL_NAME = re.compile(r"(#|(?<![a-z])(no|nr|number|phone))\.?\s*$", re.IGNORECASE)
_ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "idx", "unnamed"}
_ID_NAMES = {"index", "key", "no", "no.", "nr", "#", "row", "rownumber", "url", "rowid", "userid"}
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic"),
)
#: Thai, Lao, Myanmar, Khmer, kana and Chinese characters: scripts with no spaces between words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?[ -][^\W\d]{3,9}\.?[ -]\d{2,4}"
    r"|[^\W\d]{3,9}\.? \d\d?, \d{4})([ T]\d\d?:\d\d.{0,20})?"
)


class StoredPicture(str):
    """The cell of a picture that a table holds as bytes. Its text is the row's id, and it knows its picture."""

    __slots__ = ("files", "row")
    #: From rows to the paths of their pictures, which it writes out.
    files: Callable[[Sequence[int]], list[str]]
    row: int

    def renamed(self, name: str) -> "StoredPicture":
        cell = StoredPicture(name)
        cell.files, cell.row = self.files, self.row
        return cell


def picture_files(cells: Sequence[str]) -> list[str]:
    """The cells, with a path in place of each stored picture."""
    paths = list(cells)
    places: dict[Callable[[Sequence[int]], list[str]], dict[int, int]] = {}
    for place, cell in enumerate(cells):
        if isinstance(cell, StoredPicture):
            places.setdefault(cell.files, {})[place] = cell.row
    for files, rows in places.items():
        for place, path in zip(rows, files(list(rows.values())), strict=True):
            paths[place] = path
    return paths


def name_words(name: str) -> set[str]:
    """The words of ``trueLabel2`` or ``true_label_2``."""
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def looks_like_picture(cell: str) -> bool:
    return isinstance(cell, StoredPicture) or cell.lower().endswith(PICTURE_SUFFIXES)


def count_words(cell: str) -> float:
    """Roughly: where a script has no spaces, two characters make a word."""
    return max(len(cell[:500].split()), len(_UNSPACED_CHARACTER.findall(cell[:500])) / 2)


def sample(cells: Sequence[str], size: int = 200) -> list[str]:
    """Filled cells from all over a column."""
    filled = [cell for cell in cells if cell]
    return filled[:: max(1, len(filled) // size)]


def has_codes(cells: Sequence[str]) -> bool:
    """Whether a column of digits is written as no quantity is: 00417, V58 beside 250, or 250.0 beside 250.00."""
    counts = Counter(cell for cell in cells[:: max(1, len(cells) // 5000)] if not is_missing(cell))
    repeats = 2 * len(counts) <= counts.total()
    odd = [
        cell for cell in counts if not "1" <= cell[0] <= "9" and (PADDED.fullmatch(cell) or LETTERED.fullmatch(cell))
    ]
    # Some programs pad amounts too. A few odd cells among many of other lengths are slips.
    marked = sum(counts[cell] for cell in odd if repeats or "." not in cell)
    if marked > 1 and (100 * marked >= counts.total() or len(set(map(len, counts))) == 1):
        return True
    return len(counts) <= _FEW and any(f"{cell}0" in counts for cell in counts if "." in cell) and are_codes(counts)


def kind_of(name: str, cells: Sequence[str], keep_codes: bool = True) -> str:
    """One of empty, pictures, ids, dates, numbers, categories and text. Without ``keep_codes``, 00417 is a number."""
    some = [cell for cell in sample(cells) if not is_missing(cell)]
    distinct = set(cells) - {""}
    if len(distinct) <= 1 and (not some or "" not in cells):
        return "empty"
    if 2 * sum(map(looks_like_picture, some)) > len(some):
        return "pictures"
    words = name_words(name)
    if words & _ID_WORDS or name_key(name) in _ID_NAMES:
        return "ids"
    if words & {"date", "timestamp", "datetime"} or 2 * sum(bool(_DATE.fullmatch(cell)) for cell in some) > len(some):
        return "dates"
    filled = len(cells) - cells.count("")
    numbers = sum(map(is_number, some))
    # A few numbers beside a word that recurs, such as 1, 2, 3 and "4+", are grades, and so categories.
    grades = len(distinct) <= _FEW and any(
        cells.count(cell) > 1 for cell in distinct if not is_number(cell) and not is_missing(cell)
    )
    if some and numbers >= min(0.9 * len(some), max(len(some) - 2, 0.6 * len(some))) and not grades:
        if keep_codes and has_codes(cells):
            return "categories" if 2 * len(distinct) <= filled else "ids"
        is_serial = keep_codes and _SERIAL_NAME.search(name) and all(cell.lstrip("+").isdecimal() for cell in some)
        return "ids" if len(distinct) > 0.98 * filled and (is_serial or _are_numeric_ids(cells)) else "numbers"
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
