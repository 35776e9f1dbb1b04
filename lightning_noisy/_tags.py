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


def split_tag(tag: str, scheme: str = "") -> tuple[str, str]:
    """``B-PER`` as its prefix and its type, or ``PER-B`` if that is the ``scheme``.

    A tag with no prefix continues a span of its own type.
    """
    prefix, separator, kind = (tag[-1:], tag[-2:-1], tag[:-2]) if scheme[4:] else (tag[:1], tag[1:2], tag[2:])
    return (prefix, kind) if kind and prefix in "BIELSU" and separator in "-_" else ("", tag)


def find_spans(tags: Sequence[str], scheme: str = "") -> list[Span]:
    """Those of IOB1, IOB2, BIOES or BILOU tags, or of bare types. ``scheme`` is from :func:`scheme_of`.

    >>> find_spans(["B-PER", "I-PER", "O", "I-LOC"])
    [Span(start=0, end=2, kind='PER'), Span(start=3, end=4, kind='LOC')]
    """
    spans: list[Span] = []
    is_open = False
    for place, tag in enumerate(tags):
        prefix, kind = split_tag(tag, scheme)
        if tag != OUTSIDE and is_open and prefix not in OPENING and spans[-1].kind == kind:
            spans[-1] = Span(spans[-1].start, place + 1, kind)
        elif tag != OUTSIDE:
            spans.append(Span(place, place + 1, kind))
        is_open = tag != OUTSIDE and prefix not in CLOSING
    return spans


def write_spans(spans: Iterable[Span], length: int, prefixes: str = "BIIB") -> list[str]:
    """Tags for spans. ``prefixes`` are those of a first, inner, last and only word; empty for bare types.

    If they start with a separator, as ``-BIIB`` does, they are written after the type.
    """
    tags = [OUTSIDE] * length
    separator, prefixes = prefixes[:-4], prefixes[-4:]
    for start, end, kind in spans:
        for place in range(start, end):
            role = 3 if end - start == 1 else 0 if place == start else 2 if place == end - 1 else 1
            prefix = prefixes[role : role + 1]
            tags[place] = f"{prefix}-{kind}" if prefix and not separator else kind + separator + prefix
    return tags


def scheme_of(tags: Iterable[str]) -> str:
    """The ``prefixes`` for :func:`write_spans` that these tags use."""
    names = sorted(set(tags) - {OUTSIDE})
    first, last = ([split_tag(name, scheme)[0] for name in names] for scheme in ("BIIB", "-BIIB"))
    # VITAMIN-B among bare types is one of them.
    separator = names[0][-2] if all(last) and not all(first) else ""
    used = set(last if separator else first)
    if used & {"L", "U"}:
        return separator + "BILU"
    return separator + ("BIES" if used & {"E", "S"} else "BIIB" if "B" in used else "IIII" if "I" in used else "")


def entity_f1(predicted: Iterable[Sequence[str]], true: Iterable[Sequence[str]]) -> float:
    """The F1 of whole entities, each right only if its type and both its ends are, as in CoNLL's evaluation.

    >>> entity_f1([["B-PER", "O", "B-LOC"]], [["B-PER", "I-PER", "B-LOC"]])
    0.5
    """
    right = total = 0
    pairs = list(zip(predicted, true, strict=True))
    scheme = scheme_of(tag for pair in pairs for tags in pair for tag in tags)
    for ours, theirs in pairs:
        found, wanted = set(find_spans(ours, scheme)), set(find_spans(theirs, scheme))
        right += len(found & wanted)
        total += len(found) + len(wanted)
    return 2 * right / total if total else 1.0
