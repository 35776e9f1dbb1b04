"""JSON Lines with a sentence's words and tags in each record."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_noisy._spelling import class_key, name_key
from lightning_noisy.data._folders import SPLITS
from lightning_noisy.data._table import listed
from lightning_noisy.data._tag_names import Sentence

_USUAL = {"input": ("tokens", "words"), "label": ("tags", "ner_tags", "labels", "ner", "label", "bio_tags")}
# What may stand between two records, so that one JSON array of them is read too.
_BETWEEN = re.compile(r"[\s,\[\]]*")

Record = dict[str, Any]


def is_json(text: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"', text) is not None


def records(path: Path, text: str) -> Iterator[tuple[str, Record]]:
    """Where each stands, and its fields, with dotted names for nested ones."""
    decoder, line, start, end = json.JSONDecoder(strict=False), 1, 0, 0
    while (following := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            record, end = decoder.raw_decode(text, start)
            fields = _flattened(record)
        except (ValueError, RecursionError, AttributeError):
            raise ValueError(
                f"{path}, line {line}: {text[start : start + 40].splitlines()[0]!r} does not start a whole JSON "
                "object. Mend or remove that line; if it is the last, the file may be truncated."
            ) from None
        yield f"{path}, line {line}", fields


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


def _flattened(record: Mapping[str, Any], prefix: str = "") -> Record:
    fields: Record = {}
    for name, value in record.items():
        fields |= _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return fields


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
