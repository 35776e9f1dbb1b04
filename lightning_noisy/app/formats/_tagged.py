"""Telling records with a tag for each word from those with a list of labels, of spans or of numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_noisy._spelling import name_key
from lightning_noisy.app.formats._header import LABEL_NAMES, TEXT_NAMES
from lightning_noisy.app.formats._tag_names import marks_spans

USUAL = {"input": ("tokens", "words"), "label": ("tags", "ner_tags", "labels", "ner", "label", "bio_tags")}


def are_tagged(rows: Sequence[Mapping[str, Any]], label: str | None, inputs: Sequence[str] = ()) -> bool:
    """``label`` and ``inputs`` are the fields that the user named."""
    names = {name_key(name): name for row in rows for name in row}
    labels = [names[key] for key in map(name_key, [label] if label else USUAL["label"]) if key in names][:1]
    named = [names[key] for key in map(name_key, inputs or USUAL["input"]) if key in names]
    lists = [name for name in names.values() if any(is_flat_list(row.get(name)) for row in rows)]
    # Words and nothing like a label: the reader of sentences says best what is missing.
    if not (labels or inputs or names.keys() & set(LABEL_NAMES)) and set(named) & set(lists):
        return True
    texts = [name for name in lists if name_key(name) in (*TEXT_NAMES, "token", "word")]
    for tags in labels or lists:
        cells = [str(cell) for row in rows for cell in _entries(row.get(tags)) if cell is not None]
        if len(cells) > len(rows) and "O" in cells and marks_spans(cells) and (named or tags in lists):
            return True
        for words in {*named, *texts} - {tags}:
            pairs = [(len(_entries(row.get(words))), len(_entries(row.get(tags)))) for row in rows]
            fitting = [count for count, own in pairs if count == own > 0]
            # A text of one word with one label is no sentence.
            is_long = {words, tags} <= set(lists) or sum(fitting) > 1.5 * len(fitting)
            has_letters = any(isinstance(word, str) for row in rows for word in _entries(row.get(words)))
            if is_long and has_letters and 2 * len(fitting) > sum(own > 0 for _, own in pairs):
                return True
    return False


def is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not any(isinstance(own, list | dict) for own in value)


def _entries(value: Any) -> list[Any]:
    return value.split() if isinstance(value, str) else value if is_flat_list(value) else []
