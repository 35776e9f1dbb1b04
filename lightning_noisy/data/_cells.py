"""What a single cell looks like."""

import re
from collections.abc import Sequence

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


def name_words(name: str) -> set[str]:
    """The words of ``trueLabel2`` or ``true_label_2``."""
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def looks_like_picture(cell: str) -> bool:
    return cell.lower().endswith(PICTURE_SUFFIXES)


def looks_like_date(cell: str) -> bool:
    return _DATE.fullmatch(cell) is not None


def count_words(cell: str) -> float:
    """Roughly: where a script has no spaces, two characters make a word."""
    return max(len(cell[:500].split()), len(_UNSPACED_CHARACTER.findall(cell[:500])) / 2)


def sample(cells: Sequence[str], size: int = 200) -> list[str]:
    """Filled cells from all over a column."""
    filled = [cell for cell in cells if cell]
    return filled[:: max(1, len(filled) // size)]
