"""JSON Lines with a sentence's words and tags in each record."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_noisy._spelling import class_key, name_key
from lightning_noisy.data._folders import SPLITS
from lightning_noisy.data._header import LABEL_NAMES, TEXT_NAMES
from lightning_noisy.data._json import objects
from lightning_noisy.data._source import Request
from lightning_noisy.data._table import listed
from lightning_noisy.data._tag_names import Sentence, marks_spans
from lightning_noisy.data._values import Record

_USUAL = {"input": ("tokens", "words"), "label": ("tags", "ner_tags", "labels", "ner", "label", "bio_tags")}


def records(path: Path, text: str) -> Iterator[tuple[str, Record]]:
    """Where each stands, and its fields, with dotted names for nested ones."""
    return ((f"{path}, line {line}", fields) for line, _, fields in objects(path, text))


def are_tagged(rows: Sequence[Record], request: Request) -> bool:
    """Whether records have a tag for each word. A list of labels, of spans or of numbers is not that."""
    names = {name_key(name): name for row in rows for name in row}
    asked = [request.label] if request.label else _USUAL["label"]
    labels = [names[key] for key in map(name_key, asked) if key in names][:1]
    named = [names[key] for key in map(name_key, request.inputs or _USUAL["input"]) if key in names]
    lists = [name for name in names.values() if any(_is_flat(row.get(name)) for row in rows)]
    if not labels and not names.keys() & set(LABEL_NAMES) and set(named) & set(lists) and not request.inputs:
        return True
    for tags in labels or lists:
        cells = [cell for row in rows for cell in _entries(row.get(tags))]
        has_spans = len(cells) > len(rows) and marks_spans(cells)
        if has_spans and (named or tags in lists):
            return True
        texts = [name for name in lists if name_key(name) in (*TEXT_NAMES, "token", "word")]
        for words in {*named, *texts} - {tags}:
            pairs = [(len(_entries(row.get(words))), len(_entries(row.get(tags)))) for row in rows]
            fitting = [count for count, own in pairs if count == own > 0]
            is_long = {words, tags} <= set(lists) or sum(fitting) > 1.5 * len(fitting)
            has_letters = any(isinstance(word, str) for row in rows for word in _list(row.get(words)))
            if is_long and has_letters and 2 * len(fitting) > sum(own > 0 for _, own in pairs):
                return True
    return False


def read_json_lines(path: Path, text: str, asked: Mapping[str, str], tagged: bool) -> tuple[list[Sentence], list[str]]:
    """``asked`` has, by flag, the fields that were chosen. Unless ``tagged``, only the words are read."""
    rows = list(records(path, text))
    lists = list(dict.fromkeys(name for _, row in rows for name, value in row.items() if isinstance(value, list)))
    known = {name_key(name) for _, row in rows for name in row}
    fields = {}
    for flag in dict.fromkeys(["input", *["label"] * tagged, *asked]):
        usual = (name for name in _USUAL.get(flag, ()) if name_key(name) in known and name not in asked.values())
        fields[flag] = name = asked.get(flag) or next(usual, "text" if flag == "input" and not tagged else "")
        if name_key(name) not in known:
            wanted = f"field {name!r}" if flag in asked else f"field called {' or '.join(_USUAL[flag][:3])}"
            raise ValueError(f"{path} has no {wanted}. Pass --{flag} with one of: {listed(lists, 40) or 'its fields'}.")
    sentences = []
    for where, row in rows:
        row = {name_key(name): value for name, value in row.items()}
        tags = {flag: _cells(row.get(name_key(name)), name, where) for flag, name in fields.items()}
        if row.get(name_key(fields["input"])) is None:
            raise ValueError(f"{where}: the field {fields['input']} is missing. Add it, or remove the line.")
        words = tags.pop("input")
        if not tagged and isinstance(running := row[name_key(fields["input"])], str) and fields["input"] == "text":
            words = split_words(running)
        for flag, own in tags.items():
            if own and len(own) != len(words):
                raise ValueError(
                    f"{where}: {len(words)} words, and {len(own)} in {fields[flag]}. Give each word a tag."
                )
        split = _split(row.get("split"), where) if tagged and "split" in known else "train"
        sentences.append(Sentence(words, tags, where, split, _cell(row.get("id"))))
    return sentences, [f"Words from {fields['input']}" + (f", and tags from {fields['label']}." if tagged else ".")]


def split_words(text: str) -> list[str]:
    """Running text, split at spaces and around the punctuation at a word's ends."""
    parts = (re.fullmatch(r"([\"'“‘(\[{¿¡«]*)(.*?)(['’]s)?([\"'”’)\]}.,;:!?»]*)", own) for own in text.split())
    return [word for own in parts if own for word in (*own[1], own[2], own[3], *own[4]) if word]


def _is_flat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not any(isinstance(own, list | dict) for own in value)


def _list(value: Any) -> list[Any]:
    return value.split() if isinstance(value, str) else value if _is_flat(value) else []


def _entries(value: Any) -> list[str]:
    return list(map(_cell, _list(value)))


def _cell(value: Any) -> str:
    # A lone surrogate is valid JSON, and cannot be written anywhere else.
    return "" if value is None or value != value else str(value).encode(errors="replace").decode()


def _cells(value: Any, name: str, where: str) -> list[str]:
    values: Sequence[Any] = value.split() if isinstance(value, str) else value if _cell(value) else []
    if not isinstance(values, list) or any(isinstance(own, list | dict) for own in values):
        raise ValueError(f"{where}: {name} is {value!r:.60}. Write it as a list with an entry for each word.")
    return list(map(_cell, values))


def _split(value: Any, where: str) -> str:
    if (split := SPLITS.get(class_key(_cell(value)))) is None:
        raise ValueError(f"{where}: the split is {value!r:.60}. Use train, val or test.")
    return split
