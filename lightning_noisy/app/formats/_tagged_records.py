"""Records of JSON, Parquet or a saved dataset that hold a sentence's words and a tag for each."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_noisy._spelling import SPLITS, WORKER_NAMES, class_key, name_key
from lightning_noisy.app.formats._cells import LABEL_NAMES, TEXT_NAMES
from lightning_noisy.app.formats._table import listed
from lightning_noisy.app.formats._tag_names import Sentence, marks_spans

Record = dict[str, Any]

_USUAL = {"input": ("tokens", "words"), "label": ("tags", "ner_tags", "labels", "ner", "label", "bio_tags")}


def are_tagged(rows: Sequence[Mapping[str, Any]], label: str | None, inputs: Sequence[str] = ()) -> bool:
    """Whether the records have a tag for each word, and not a list of labels, of spans or of numbers.

    ``label`` and ``inputs`` are the fields that the user named.
    """
    rows = [version for row in rows for version in _versions(row, label, inputs)]
    label = label and label.partition(",")[0] if rows and label not in rows[0] else label
    names = {name_key(name): name for row in rows for name in row}
    labels = [names[key] for key in map(name_key, [label] if label else _USUAL["label"]) if key in names][:1]
    named = [names[key] for key in map(name_key, inputs or _USUAL["input"]) if key in names]
    lists = [name for name in names.values() if any(is_flat_list(row.get(name)) for row in rows)]
    # With words and nothing like a label, the reader of sentences gives the best message.
    if not (labels or inputs or names.keys() & set(LABEL_NAMES)) and set(named) & set(lists):
        return True
    texts = [name for name in lists if name_key(name) in (*TEXT_NAMES, "token", "word")]
    for tags in labels or lists:
        cells = [str(cell) for row in rows for cell in _entries(row.get(tags)) if cell is not None]
        if len(cells) > len(rows) and "O" in cells and marks_spans(cells) and (named or tags in lists):
            return True
        for words in {*named, *texts} - {tags}:
            pairs = [(len(_entries(row.get(words))), len(_entries(row.get(tags)))) for row in rows]
            fitting = [count for count, tag_count in pairs if count == tag_count > 0]
            # A text of one word with one label is no sentence.
            is_long = {words, tags} <= set(lists) or sum(fitting) > 1.5 * len(fitting)
            has_letters = any(isinstance(word, str) for row in rows for word in _entries(row.get(words)))
            if is_long and has_letters and 2 * len(fitting) > sum(tag_count > 0 for _, tag_count in pairs):
                return True
    return False


def _versions(row: Mapping[str, Any], label: str | None, inputs: Sequence[str]) -> list[Mapping[str, Any]]:
    """A record for each annotator whose tags it holds: in several fields, or in a list or an object in one."""
    fields = {name_key(name): name for name in row}
    words = next((row[fields[key]] for key in map(name_key, inputs or _USUAL["input"]) if key in fields), None)
    if not is_flat_list(words):
        return [row]
    target, *others = label.split(",") if label and name_key(label) not in fields else [label or "tags"]
    found = [row.get(fields.get(name_key(name), "")) for name in (target, *others)] * bool(others)
    for key in map(name_key, [] if others else [label] if label else (*_USUAL["label"], "annotations")):
        if is_flat_list(value := row.get(fields.get(key, ""))):
            return [row]
        entries = value if isinstance(value, list) else [row[fields[k]] for k in fields if k.startswith(f"{key}.")]
        entries = [next(filter(None, map(e.get, _USUAL["label"])), None) if isinstance(e, dict) else e for e in entries]
        # A span is a list too, of two numbers and a name.
        entries = [e for e in entries if is_flat_list(e) and len(set(map(type, e)) - {type(None)}) == 1]
        if any(len(entry) == len(words) for entry in entries):  # type: ignore[arg-type]
            found = entries
            break
    kept = {name: value for name, value in row.items() if name_key(name) != name_key(target)}
    return [kept | {target: tags} for tags in found if tags] or [row]


def is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not any(isinstance(entry, list | dict) for entry in value)


def _entries(value: Any) -> list[Any]:
    return value.split() if isinstance(value, str) else value if is_flat_list(value) else []


def read_records(
    path: Path, rows: Sequence[tuple[str, Record]], asked: Mapping[str, str], tagged: bool
) -> tuple[list[Sentence], list[str]]:
    """``asked`` has, by flag, the fields that were chosen. Unless ``tagged``, only the words are read."""
    lists = list(dict.fromkeys(name for _, row in rows for name, value in row.items() if isinstance(value, list)))
    numbers: Sequence[int] = range(len(rows))
    if tagged:
        chosen = asked.get("label"), [asked["input"]] if "input" in asked else []
        versions = [(n, where, version) for n, (where, row) in enumerate(rows) for version in _versions(row, *chosen)]
        numbers, rows = [n for n, _, _ in versions], [(where, dict(version)) for _, where, version in versions]
    known = {name_key(name) for _, row in rows for name in row}
    worker = next((name for name in WORKER_NAMES if name in known), "")
    ids = [_cell(row.get("id")) for _, row in rows]
    is_shared = len(set(ids)) < len(ids)
    fields = {}
    for flag in dict.fromkeys(["input", *["label"] * tagged, *asked]):
        usual = (name for name in _USUAL.get(flag, ()) if name_key(name) in known and name not in asked.values())
        name = asked.get(flag) or next(usual, "text" if flag == "input" and not tagged else "")
        parts = name.split(",") if flag == "label" and name_key(name) not in known else [name]
        fields[flag] = parts[0]
        if unknown := [part for part in parts if name_key(part) not in known]:
            wanted = f"field {unknown[0]!r}" if flag in asked else f"field called {' or '.join(_USUAL[flag][:3])}"
            raise ValueError(f"{path} has no {wanted}. Pass --{flag} with one of: {listed(lists, 40) or 'its fields'}.")
    sentences = []
    for number, (where, row) in zip(numbers, rows, strict=True):
        row = {name_key(name): value for name, value in row.items()}
        tags = {flag: _cells(row.get(name_key(name)), name, where) for flag, name in fields.items()}
        if row.get(name_key(fields["input"])) is None:
            raise ValueError(f"{where}: the field {fields['input']} is missing. Add it, or remove the line.")
        words = tags.pop("input")
        if not tagged and isinstance(running := row[name_key(fields["input"])], str) and fields["input"] == "text":
            words = split_words(running)
        for flag, cells in tags.items():
            if cells and len(cells) != len(words):
                raise ValueError(
                    f"{where}: {len(words)} words, and {len(cells)} in {fields[flag]}. Give each word a tag."
                )
        split = _split(row.get("split"), where) if tagged and "split" in known else "train"
        # With a record for each annotation, its id may be the annotation's or the sentence's.
        item = (path, _cell(row.get("id")) * is_shared if worker else number)
        sentences.append(Sentence(words, tags, where, split, _cell(row.get("id")), item, _cell(row.get(worker))))
    source = f", and tags from {asked.get('label', fields['label'])}" if tagged else ""
    return sentences, [f"Words from {fields['input']}{source}."]


def split_words(text: str) -> list[str]:
    """Running text, split at spaces and around the punctuation at a word's ends."""
    parts = (re.fullmatch(r"([\"'“‘(\[{¿¡«]*)(.*?)(['’]s)?([\"'”’)\]}.,;:!?»]*)", token) for token in text.split())
    return [word for match in parts if match for word in (*match[1], match[2], match[3], *match[4]) if word]


def _cell(value: Any) -> str:
    # A lone surrogate is valid JSON, and cannot be written anywhere else.
    return "" if value is None or value != value else str(value).encode(errors="replace").decode()


def _cells(value: Any, name: str, where: str) -> list[str]:
    values: Sequence[Any] = value.split() if isinstance(value, str) else value if _cell(value) else []
    if not isinstance(values, list) or any(isinstance(entry, list | dict) for entry in values):
        raise ValueError(f"{where}: {name} is {value!r:.60}. Write it as a list with an entry for each word.")
    return list(map(_cell, values))


def _split(value: Any, where: str) -> str:
    if (split := SPLITS.get(class_key(_cell(value)))) is None:
        raise ValueError(f"{where}: the split is {value!r:.60}. Use train, val or test.")
    return split
