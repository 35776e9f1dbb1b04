"""Planting the mistakes that people make when they tag text. Each changes whole spans, not single words."""

import random
from collections.abc import Callable, Sequence

from lightning_noisy._checks import check_count, check_range
from lightning_noisy._tags import Span, find_spans, scheme_of, write_spans

Sentences = Sequence[Sequence[str]]
# From a span, the room between its neighbours and a generator, to what takes its place.
_Change = Callable[[Span, range, random.Random], Span | None]


def drop_spans(tags: Sentences, rate: float, *, seed: int = 0) -> list[list[str]]:
    """Leave each entity unmarked with probability ``rate``.

    Args:
        tags: For each sentence, a tag per word, such as ``B-PER`` or ``O``: IOB, BIOES, BILOU or bare types.
        rate: The chance that a span is affected.
        seed: Seeds the choice.

    >>> drop_spans([["B-PER", "I-PER", "O"]], 1.0)
    [['O', 'O', 'O']]
    """
    return _change_spans(tags, rate, f"drop {seed}", lambda *_: None)


def retype_spans(tags: Sentences, rate: float, *, seed: int = 0) -> list[list[str]]:
    """Give each entity, with probability ``rate``, another of the types in ``tags``. See :func:`drop_spans`."""
    scheme = scheme_of(tag for sentence in _checked(tags) for tag in sentence)
    kinds = sorted({span.kind for sentence in tags for span in find_spans(sentence, scheme)})
    if len(kinds) < 2:
        raise ValueError(f"Retyping needs two types of entity, and the tags have {kinds}. Use drop_spans.")

    def retype(span: Span, _: range, generator: random.Random) -> Span:
        return span._replace(kind=generator.choice([kind for kind in kinds if kind != span.kind]))

    return _change_spans(tags, rate, f"retype {seed}", retype)


def shift_spans(tags: Sentences, rate: float, *, distance: int = 1, seed: int = 0) -> list[list[str]]:
    """Move one end of each entity, with probability ``rate``, by up to ``distance`` words. See :func:`drop_spans`.

    A span keeps at least one word and never runs into another, so one with no room stays as it is.
    """
    moves = [move for move in range(-check_count(distance, "distance"), distance + 1) if move]

    def shift(span: Span, room: range, generator: random.Random) -> Span:
        moved = [span._replace(start=span.start + move) for move in moves]
        moved += [span._replace(end=span.end + move) for move in moves]
        return generator.choice([new for new in moved if room.start <= new.start < new.end <= room.stop] or [span])

    return _change_spans(tags, rate, f"shift {seed}", shift)


def _change_spans(tags: Sentences, rate: float, seed: str, change: _Change) -> list[list[str]]:
    # The seed names the kind of noise, so that two kinds with one seed do not choose the same spans.
    rate = check_range(rate, "rate", 0, 1)
    generator = random.Random(seed)
    changed = []
    scheme = scheme_of(tag for sentence in _checked(tags) for tag in sentence)
    for sentence in tags:
        spans = find_spans(sentence, scheme)
        kept = list[Span]()
        for span, limit in zip(spans, [*(later.start for later in spans[1:]), len(sentence)], strict=False):
            room = range(kept[-1].end if kept else 0, limit)
            if (altered := change(span, room, generator) if generator.random() < rate else span) is not None:
                kept.append(altered)
        changed.append(list(sentence) if kept == spans else write_spans(kept, len(sentence), scheme))
    return changed


def _checked(tags: Sentences) -> Sentences:
    for sentence in tags:
        if isinstance(sentence, str) or not all(isinstance(tag, str) for tag in sentence):
            raise TypeError(
                f"tags must be a list of sentences, each a list of names such as 'B-PER'; got {sentence!r:.60}. "
                "Look class numbers up first: [[names[i] for i in sentence] for sentence in tags]."
            )
    return tags
