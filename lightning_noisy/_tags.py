"""Tags per word, and the spans that they mark."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
OPENING = ("B", "S", "U")
CLOSING = ("E", "L", "S", "U")


class Span(NamedTuple):
    """The words from ``start`` up to ``end``, which is not included."""

    start: int
    end: int
    kind: str


def split_tag(tag: str) -> tuple[str, str]:
    """``B-PER`` as its prefix and its type. A tag with no prefix continues a span of its own type."""
    return (tag[0], tag[2:]) if len(tag) > 2 and tag[0] in "BIELSU" and tag[1] in "-_" else ("", tag)


def find_spans(tags: Sequence[str]) -> list[Span]:
    """Those of IOB1, IOB2, BIOES or BILOU tags, or of bare types.

    >>> find_spans(["B-PER", "I-PER", "O", "I-LOC"])
    [Span(start=0, end=2, kind='PER'), Span(start=3, end=4, kind='LOC')]
    """
    spans: list[Span] = []
    is_open = False
    for place, tag in enumerate(tags):
        prefix, kind = split_tag(tag)
        if tag != OUTSIDE and is_open and prefix not in OPENING and spans[-1].kind == kind:
            spans[-1] = Span(spans[-1].start, place + 1, kind)
        elif tag != OUTSIDE:
            spans.append(Span(place, place + 1, kind))
        is_open = tag != OUTSIDE and prefix not in CLOSING
    return spans


def write_spans(spans: Iterable[Span], length: int, prefixes: str = "BIIB") -> list[str]:
    """Tags for spans. ``prefixes`` are those of a first, inner, last and only word; empty for bare types."""
    tags = [OUTSIDE] * length
    for start, end, kind in spans:
        for place in range(start, end):
            role = 3 if end - start == 1 else 0 if place == start else 2 if place == end - 1 else 1
            tags[place] = f"{prefixes[role]}-{kind}" if prefixes else kind
    return tags


def scheme_of(tags: Iterable[str]) -> str:
    """The ``prefixes`` for :func:`write_spans` that these tags use."""
    used = {split_tag(tag)[0] for tag in tags if tag != OUTSIDE}
    if used & {"L", "U"}:
        return "BILU"
    return "BIES" if used & {"E", "S"} else "BIIB" if "B" in used else "IIII" if "I" in used else ""


def entity_f1(predicted: Iterable[Sequence[str]], true: Iterable[Sequence[str]]) -> float:
    """The F1 of whole entities, each right only if its type and both its ends are, as in CoNLL's evaluation.

    >>> entity_f1([["B-PER", "O", "B-LOC"]], [["B-PER", "I-PER", "B-LOC"]])
    0.5
    """
    right = total = 0
    for ours, theirs in zip(predicted, true, strict=True):
        found, wanted = set(find_spans(ours)), set(find_spans(theirs))
        right += len(found & wanted)
        total += len(found) + len(wanted)
    return 2 * right / total if total else 1.0
