"""Tags as files spell them, and the one scheme that training uses."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from lightning_noisy._spelling import WHOLE_NUMBER, tidy
from lightning_noisy._tags import OUTSIDE, find_spans, write_spans

#: A word with no tag.
BLANKS = frozenset({"", "_", "-", "-100"})
#: The same among tags like B-PER. Elsewhere a question mark may be a part of speech.
SPAN_BLANKS = BLANKS | {"?"}
PREFIXED = re.compile(r"(?P<prefix>[BIELSUM])[-_:](?P<kind>\S.*)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<kind>.*\S)[-_:](?P<prefix>[BIELSUM])", re.IGNORECASE)
_OUTSIDE = (OUTSIDE, "o", "0")
_BARE = ("B", "I", "E", "S")
_UNNAMED = "ENT"


@dataclass
class Sentence:
    """``tags`` has those of ``label``, ``true-label``, ``verified`` and ``reviewed``, as far as the file has them.

    Several annotators' versions of a sentence have the same words and the same ``item``.
    """

    words: list[str]
    tags: dict[str, list[str]]
    where: str
    split: str = "train"
    id: str = ""
    item: Hashable = None
    annotator: str = ""


def is_span_tag(cell: str) -> bool:
    return cell in _OUTSIDE or cell in _BARE or bool(PREFIXED.fullmatch(cell) or _SUFFIXED.fullmatch(cell))


def marks_spans(cells: Iterable[str]) -> bool:
    """Whether nearly all are O or like B-PER or PER-B, and some begin or continue a span."""
    counts = Counter(cell for cell in cells if cell not in SPAN_BLANKS)
    fitting = sum(count for cell, count in counts.items() if is_span_tag(cell))
    first, last = ({m["prefix"] for m in map(form.fullmatch, counts) if m} for form in (PREFIXED, _SUFFIXED))
    # b-movie and plan-B are names, unless the other tags say otherwise.
    has_both = {"B", "I"} <= set(map(str.upper, first | last))
    has_outside = bool(counts.keys() & {OUTSIDE, "o"}) and bool((first | last) & set("BIbi"))
    has_spans = bool(first & set("BISU")) or has_both or has_outside or {"B", "O"} <= set(counts)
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
        usual = [cell for cell, _ in counts.most_common(1) if cell in ("_", "-", "")]
        #: What is written in place of O, if anything is.
        self.outside = usual[0] if usual and self.has_spans and not counts.keys() & set(_OUTSIDE) else None
        # E-MAIL-B fits both forms.
        self._forms = sorted((PREFIXED, _SUFFIXED), key=lambda form: sum(not form.fullmatch(cell) for cell in counts))
        kinds = (match["kind"] for cell, _ in counts.most_common() if (match := self._match(tidy(cell))))
        self._spellings = {kind.casefold(): kind for kind in reversed(list(kinds))}

    def read(self, cells: Sequence[str], where: str) -> list[str]:
        """A sentence's tags, with an empty one for a word that has none."""
        tags = [OUTSIDE if cell == self.outside else plain_tag(cell) for cell in cells]
        if not self.has_spans:
            return tags
        tags = ["" if tag in SPAN_BLANKS else tag for tag in tags]
        spans = find_spans([self._prefixed(tag or OUTSIDE, where) for tag in tags])
        return [new if old else "" for old, new in zip(tags, write_spans(spans, len(tags)), strict=True)]

    def classes(self, tags: Iterable[str]) -> list[str]:
        """O first, and numbers in their order. Each type has both its tags, so that a review may use either."""
        names = set(tags) - {""}
        if self.has_spans:
            return [OUTSIDE, *(f"{p}-{kind}" for kind in sorted({n[2:] for n in names - {OUTSIDE}}) for p in "BI")]
        return sorted(names, key=lambda name: (name != OUTSIDE, len(name) * name.isdecimal(), name))

    def _match(self, tag: str) -> re.Match[str] | None:
        return self._forms[0].fullmatch(tag) or self._forms[1].fullmatch(tag)

    def _prefixed(self, tag: str, where: str) -> str:
        if tag in _OUTSIDE:
            return OUTSIDE
        if not (match := self._match(f"{tag}-{_UNNAMED}" if tag in _BARE else tag)):
            raise ValueError(f"{where}: the tag {tag[:60]!r} is not O or like B-PER, as the others are. Correct it.")
        kind = self._spellings.setdefault(match["kind"].casefold(), match["kind"])
        return f"{match['prefix'].upper().replace('M', 'I')}-{kind}"
