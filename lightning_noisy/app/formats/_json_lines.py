"""JSON Lines, Parquet and saved datasets with a sentence's words and tags in each record."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_noisy._spelling import SPLITS, class_key, name_key
from lightning_noisy.app.formats._json import objects
from lightning_noisy.app.formats._table import listed
from lightning_noisy.app.formats._tag_names import Sentence
from lightning_noisy.app.formats._tagged import USUAL
from lightning_noisy.app.formats._values import Record


def records(path: Path, text: str) -> Iterator[tuple[str, Record]]:
    """Where each stands, and its fields, with dotted names for nested ones."""
    return ((f"{path}, line {line}", fields) for line, _, fields in objects(path, text))


def stored_records(path: Path, most: int | None = None) -> list[tuple[str, Record]]:
    """The same of Parquet or a saved dataset."""
    from lightning_noisy.app.formats._arrow import arrow_records

    return arrow_records(path, most)


def read_records(
    path: Path, rows: Sequence[tuple[str, Record]], asked: Mapping[str, str], tagged: bool
) -> tuple[list[Sentence], list[str]]:
    """``asked`` has, by flag, the fields that were chosen. Unless ``tagged``, only the words are read."""
    lists = list(dict.fromkeys(name for _, row in rows for name, value in row.items() if isinstance(value, list)))
    known = {name_key(name) for _, row in rows for name in row}
    fields = {}
    for flag in dict.fromkeys(["input", *["label"] * tagged, *asked]):
        usual = (name for name in USUAL.get(flag, ()) if name_key(name) in known and name not in asked.values())
        fields[flag] = name = asked.get(flag) or next(usual, "text" if flag == "input" and not tagged else "")
        if name_key(name) not in known:
            wanted = f"field {name!r}" if flag in asked else f"field called {' or '.join(USUAL[flag][:3])}"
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
