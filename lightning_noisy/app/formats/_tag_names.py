"""Tags as files spell them, and the one scheme that training uses."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lightning_noisy._spelling import WHOLE_NUMBER, tidy
from lightning_noisy._tags import OUTSIDE, find_spans, write_spans

#: A word with no tag.
BLANKS = frozenset({"", "_", "-", "-100"})
_PREFIXED = re.compile(r"([BIELSUM])[-_](\S.*)", re.IGNORECASE)
_OUTSIDE = (OUTSIDE, "o", "0")
_BARE = ("B", "I", "E", "S")
_UNNAMED = "ENT"


@dataclass
class Sentence:
    """``tags`` has those of ``label``, ``true-label``, ``verified`` and ``reviewed``, as far as the file has them."""

    words: list[str]
    tags: dict[str, list[str]]
    where: str
    split: str = "train"
    id: str = ""


def is_span_tag(cell: str) -> bool:
    return cell in _OUTSIDE or cell in _BARE or _PREFIXED.fullmatch(cell) is not None


def marks_spans(cells: Iterable[str]) -> bool:
    """Whether nearly all are O or like B-PER, and some begin or continue a span."""
    counts = Counter(cell for cell in cells if cell not in BLANKS)
    fitting = sum(count for cell, count in counts.items() if is_span_tag(cell))
    has_spans = any(cell[0] in "BISU" and _PREFIXED.fullmatch(cell) for cell in counts) or {"B", "O"} <= set(counts)
    return has_spans and fitting >= 0.9 * counts.total()


def plain_tag(cell: str) -> str:
    """The tag in a cell, or an empty string if it has none."""
    cell = tidy(cell)
    cell = str(int(number[1])) if (number := WHOLE_NUMBER.fullmatch(cell)) else cell
    return "" if cell in BLANKS else cell


class TagScheme:
    """Rewrites IOB1, BIOES and the like as IOB2, since a network cannot learn a tag that depends on the one before.

    Args:
        cells: All the tags to train on, from which the scheme is told.
    """

    def __init__(self, cells: Sequence[str]) -> None:
        counts = Counter(cells)
        self.has_spans = marks_spans(cells)
        self.blank_is_outside = self.has_spans and not counts.keys() & set(_OUTSIDE) and counts["_"] > len(cells) / 2
        kinds = (match[2] for cell, _ in counts.most_common() if (match := _PREFIXED.fullmatch(tidy(cell))))
        self._spellings = {kind.casefold(): kind for kind in reversed(list(kinds))}

    def read(self, cells: Sequence[str], where: str) -> list[str]:
        """A sentence's tags, with an empty one for a word that has none."""
        tags = [OUTSIDE if cell == "_" and self.blank_is_outside else plain_tag(cell) for cell in cells]
        if not self.has_spans:
            return tags
        spans = find_spans([self._prefixed(tag or OUTSIDE, where) for tag in tags])
        return [new if old else "" for old, new in zip(tags, write_spans(spans, len(tags)), strict=True)]

    def classes(self, tags: Iterable[str]) -> list[str]:
        """O first, and numbers in their order. Each type has both its tags, so that a review may use either."""
        names = set(tags) - {""}
        if self.has_spans:
            return [OUTSIDE, *(f"{p}-{kind}" for kind in sorted({n[2:] for n in names - {OUTSIDE}}) for p in "BI")]
        return sorted(names, key=lambda name: (name != OUTSIDE, len(name) * name.isdecimal(), name))

    def _prefixed(self, tag: str, where: str) -> str:
        if tag in _OUTSIDE:
            return OUTSIDE
        if not (match := _PREFIXED.fullmatch(f"{tag}-{_UNNAMED}" if tag in _BARE else tag)):
            raise ValueError(f"{where}: the tag {tag[:60]!r} is not O or like B-PER, as the others are. Correct it.")
        return f"{match[1].upper().replace('M', 'I')}-{self._spellings.setdefault(match[2].casefold(), match[2])}"
