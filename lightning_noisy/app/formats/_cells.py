"""What a single cell looks like."""

import re
from collections.abc import Callable, Sequence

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
    """The cell of a picture that a table holds as bytes. It reads as the row's id, and stays so when columns move."""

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
    paths, places = list(cells), dict[Callable[[Sequence[int]], list[str]], dict[int, int]]()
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


def looks_like_date(cell: str) -> bool:
    return _DATE.fullmatch(cell) is not None


def count_words(cell: str) -> float:
    """Roughly: where a script has no spaces, two characters make a word."""
    return max(len(cell[:500].split()), len(_UNSPACED_CHARACTER.findall(cell[:500])) / 2)


def sample(cells: Sequence[str], size: int = 200) -> list[str]:
    """Filled cells from all over a column."""
    filled = [cell for cell in cells if cell]
    return filled[:: max(1, len(filled) // size)]
