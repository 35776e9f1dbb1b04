"""Pairing the words that ``show`` gives with a sentence's labelled positions."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_noisy.audit._snapshots import PositionView

# Such as [CLS] and </s>. An unknown word's token has a label, so it is not among them.
_SPECIAL = re.compile(r"\[(CLS|SEP|PAD|BOS|EOS)\]|</?(s|cls|sep|pad|bos|eos)>|<\|\w+\|>|", re.IGNORECASE)
# How SentencePiece and byte-level BPE mark the start of a word, and WordPiece its continuation.
_STARTS, _CONTINUES = "▁Ġ", "##"
# The most characters that are shown of a word, and of a text that could not be aligned.
_LETTERS, _TEXT = 100, 5000


@dataclass(frozen=True)
class Words:
    """For each entry of a view, its word and the unlabelled text after it. ``problem`` says why they are numbers."""

    words: list[str]
    after: list[str]
    problem: str = ""
    text: str = ""


def align(views: Sequence[PositionView], examples: Sequence[Any]) -> list[Words]:
    """``examples`` are what ``show`` gave for each view, or ``None``."""
    lists = list(map(_as_list, examples))
    # A list with an entry for each labelled position, and too few for the tokens, shows which kind ``show`` gives.
    by_word = any(len(texts) == view.length <= _places(view)[-1] for view, texts in zip(views, lists, strict=True))
    return [_align(view, texts, by_word) for view, texts in zip(views, lists, strict=True)]


def _as_list(example: Any) -> list[str]:
    if hasattr(example, "tolist"):
        example = example.tolist()
    if isinstance(example, Iterable) and not isinstance(example, str):
        return list(map(str, example))
    return [] if example is None else str(example).split()


def _places(view: PositionView) -> list[int]:
    assert view.places is not None
    return view.places.tolist()


def _align(view: PositionView, entries: list[str], by_word: bool) -> Words:
    window = range(view.offset, view.offset + len(view.labels))
    if len(entries) == view.length:
        return Words([entries[place][:_LETTERS] for place in window], [""] * len(window))
    if not by_word and _are_tokens(view, entries):
        return _join_pieces(entries, _places(view), view.offset + len(window) == view.length)
    problem = (
        f"Positions are shown as numbers: the text has {len(entries):,} words, which fits neither the "
        f"{view.length:,} labelled positions nor the model's tokens."
    )
    return Words(list(map(str, window)), [""] * len(window), problem * bool(entries), " ".join(entries)[:_TEXT])


def _are_tokens(view: PositionView, entries: list[str]) -> bool:
    """Being long enough is not proof, since the words of a truncated sentence are too."""
    places = _places(view)
    spare = len(entries) - 1 - places[-1] - (view.length - view.offset - len(places))
    if spare < 0 or any(_SPECIAL.fullmatch(entries[place]) for place in places):
        return False
    from_tokenizer = any(_SPECIAL.fullmatch(text) or text.startswith((*_STARTS, _CONTINUES)) for text in entries)
    # A row that opens with an unlabelled token may close with one.
    return from_tokenizer or spare <= (places[0] > view.offset)


def _join_pieces(tokens: list[str], places: list[int], to_the_end: bool) -> Words:
    marks_starts = any(token.startswith(tuple(_STARTS)) for token in tokens)

    def spell(token: str) -> str:
        if marks_starts:
            return " " + token[1:] if token.startswith(tuple(_STARTS)) else token
        return token.removeprefix(_CONTINUES) if token.startswith(_CONTINUES) else " " + token

    words, after = [], []
    for start, end in zip(places, [*places[1:], len(tokens) if to_the_end else places[-1] + 1], strict=True):
        text = "".join(spell(token) for token in tokens[start:end] if not _SPECIAL.fullmatch(token))
        word, _, rest = text.strip().partition(" ")
        words.append((word or tokens[start])[:_LETTERS])
        after.append(rest[:_LETTERS])
    return Words(words, after)
