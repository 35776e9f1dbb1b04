"""Sentences as the report shows them: the given entities, and the disputed spans with their suggested tags."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from lightning_noisy._tags import OUTSIDE, Span
from lightning_noisy.audit._snapshots import PositionView
from lightning_noisy.audit._tagset import Tagset
from lightning_noisy.audit._words import Words, align
from lightning_noisy.audit.report import Cards, colour


def sentence_cards(
    views: Sequence[PositionView], shown: Sequence[Any], names: list[str], background: int | None, tagset: Tagset | None
) -> Cards:
    """``shown`` has what ``show`` gave for each view, or ``None``."""
    marker = _SpanMarker(names, background, tagset)
    sentences = align(views, shown)
    cards = list(map(marker.card, views, sentences))
    return Cards(
        template="sentences.html",
        script="sentences.js",
        class_names=names,
        for_template=[card for card, _ in cards],
        for_script=[row for _, row in cards],
        template_values={"unaligned": sum(bool(words.problem) for words in sentences)},
        script_values=marker.for_script(),
    )


class _SpanMarker:
    """If the class names do not mark spans, each word that is not background is a span of its own."""

    def __init__(self, names: list[str], background: int | None, tagset: Tagset | None) -> None:
        self.names = names
        self.background = background
        self.tagset = tagset
        kinds = self.tagset.kinds if self.tagset else [name for label, name in enumerate(names) if label != background]
        self.colours = {kind: colour(number) for number, kind in enumerate(kinds)}

    def for_script(self) -> dict[str, Any]:
        """What ``sentences.js`` needs besides the rows."""
        if self.tagset is None:
            return {"colours": [self.colours.get(name) for name in self.names]}
        return {
            "colours": [self.colours.get(kind) for _, kind in self.tagset.parts],
            "choices": [OUTSIDE, *self.tagset.kinds],
            "tagset": self.tagset.for_script(),
        }

    def card(self, view: PositionView, words: Words) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values for the template, and those for the script."""
        given, suggested = view.labels.tolist(), view.suggested.tolist()
        old, new = self._spans(given), self._spans(suggested)
        stretches = []
        for start, end, is_disputed in _stretches(view.flagged.tolist(), [*old, *new]):
            before, after = ([span for span in spans if start <= span.start < end] for spans in (old, new))
            pieces = [
                {"places": range(a, b), "kind": kind, "colour": self.colours.get(kind)}
                for a, b, kind in _with_gaps(before, start, end)
            ]
            hint = None
            if is_disputed and (before == after or self.tagset is None):
                changed = suggested[start:end] != given[start:end]
                hint = " ".join(self.names[label] for label in suggested[start:end]) * changed
            elif is_disputed:
                hint = _in_words(after, start, end, words.words)
            stretches.append({"start": start, "end": end, "pieces": pieces, "hint": hint})
        disputed = [[stretch["start"], stretch["end"]] for stretch in stretches if stretch["hint"] is not None]
        window = (view.offset, view.offset + len(given), view.length) if view.is_window else None
        card = vars(words) | {"stretches": stretches, "window": window, "direction": _direction(words.words)}
        return card, {"given": given, "suggested": suggested, "disputed": disputed, "whole": not view.is_window}

    def _spans(self, labels: list[int]) -> list[Span]:
        if self.tagset is not None:
            return self.tagset.spans(labels)
        marked = (place for place, label in enumerate(labels) if label != self.background)
        return [Span(place, place + 1, self.names[labels[place]]) for place in marked]


def _stretches(doubted: Sequence[bool], spans: Sequence[Span]) -> list[tuple[int, int, bool]]:
    """The sentence cut, never inside a span, into stretches that have a doubted word and stretches that have none."""
    inside = {place for span in spans for place in range(span.start + 1, span.end)}
    cuts = [place for place in range(len(doubted)) if place not in inside]
    stretches: list[tuple[int, int, bool]] = []
    for start, end in zip(cuts, [*cuts[1:], len(doubted)], strict=True):
        is_disputed = any(doubted[start:end])
        joins = bool(stretches) and stretches[-1][2] == is_disputed
        stretches.append((stretches.pop()[0] if joins else start, end, is_disputed))
    return stretches


def _with_gaps(spans: Sequence[Span], start: int, end: int) -> list[Span]:
    """The spans, and the words between them as spans of no type."""
    filled = []
    for span in [*spans, Span(end, end, "")]:
        filled += [Span(start, span.start, ""), span]
        start = span.end
    return [span for span in filled if span.start < span.end]


def _in_words(spans: Sequence[Span], start: int, end: int, words: Sequence[str]) -> str:
    if len(spans) == 1 and spans[0][:2] == (start, end):
        return spans[0].kind
    return ", ".join(f"{span.kind}: {' '.join(words[span.start : span.end])}" for span in spans) or OUTSIDE


def _direction(words: Sequence[str]) -> str:
    """That of most letters. A browser would go by the first, which may be a tag's or a foreign name's."""
    kinds = [unicodedata.bidirectional(letter) for word in words for letter in word]
    return "rtl" if kinds.count("R") + kinds.count("AL") > kinds.count("L") else "ltr"
