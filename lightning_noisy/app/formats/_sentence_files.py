"""Files of sentences in any format: CoNLL, JSON, Parquet, a saved dataset, or plain lines."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from lightning_noisy._spelling import SPLITS
from lightning_noisy.app.formats._cells import name_words
from lightning_noisy.app.formats._conll import (
    Line,
    has_conll_suffix,
    read_conll,
    span_columns,
    split_blocks,
    usual_width,
)
from lightning_noisy.app.formats._decode import read_text
from lightning_noisy.app.formats._file_types import (
    ARROW,
    WORKBOOK,
    check_readable,
    format_of,
    has_suffix,
    is_table_folder,
)
from lightning_noisy.app.formats._json import is_json
from lightning_noisy.app.formats._read import json_records, stored_records
from lightning_noisy.app.formats._request import Request
from lightning_noisy.app.formats._table import listed
from lightning_noisy.app.formats._tag_names import Sentence
from lightning_noisy.app.formats._tagged_records import Record, are_tagged, read_records, split_words

_SPLITS = SPLITS | {"testa": "validation", "devel": "validation", "testb": "test"}
_SUFFIXES = ("", ".txt", ".tsv", ".json", ".jsonl", ".ndjson", *(f".{name}" for name in _SPLITS))
# So many characters of a text, or so many records, decide whether a file holds tagged sentences.
_START = 1_000_000
_FIRST = 200


def split_files(root: Path) -> dict[str, list[Path]]:
    """A folder's files that are named for a split, as train.txt and eng.testa are."""
    found: dict[str, list[Path]] = {}
    for path in sorted(root.iterdir()):
        splits = {_SPLITS[word] for word in name_words(path.name) & _SPLITS.keys()}
        is_text = has_conll_suffix(path) or Path(path.name.lower().removesuffix(".gz")).suffix in _SUFFIXES
        if len(splits) == 1 and is_text and path.is_file() and not path.name.startswith("."):
            found.setdefault(splits.pop(), []).append(path)
    return found


def holds_sentences(path: Path, request: Request) -> tuple[bool, str]:
    """Whether a file or a saved dataset holds tagged sentences; and advice, if it only nearly does."""

    def are_sentences(records: Iterable[tuple[str, Record]]) -> bool:
        return are_tagged([fields for _, fields in islice(records, _FIRST)], request.label, request.inputs)

    if path.suffix.lower() != ".npz" and is_stored(path):
        return are_sentences(stored_records(path, _FIRST)), ""
    if has_suffix(path, ".csv", ".npz") or format_of(path) == WORKBOOK:
        return False, ""
    text = read_text(path, request.encoding)[0]
    if is_json(text):
        return are_sentences(json_records(path, text)), ""
    if has_conll_suffix(path):
        return True, ""
    blocks = split_blocks(text[:_START])
    names = [request.label, *request.truths.values(), *request.inputs]
    lines = [cells for block in blocks for _, cells in block]
    has_texts = sum(any(" " in cell for cell in cells) for cells in lines) > len(lines) / 2
    if has_texts or usual_width(blocks) < 2 or not all(name.isdecimal() for name in names if name):
        return False, ""
    has_spans = bool(span_columns(blocks))
    has_sentences = sum(len(block) > 1 for block in blocks) > 1
    if has_spans and has_sentences:
        return True, ""
    hint = f"If {path} holds tagged sentences, end its name with .conll, and each sentence with an empty line."
    return False, hint if has_spans or (has_sentences and len(blocks) >= 10) else ""


def read_new_sentences(path: Path, request: Request) -> tuple[list[Sentence], list[str], bool]:
    """Sentences to be tagged, notes, and whether they were JSON."""
    is_table = has_suffix(path, ".csv", ".npz", ".npy") or format_of(path) == WORKBOOK
    if is_table or (path.is_dir() and not is_table_folder(path)):
        raise ValueError(
            f"The model tags sentences, so it cannot read {path}. Give a CoNLL file, JSON Lines, or a text file with "
            "a sentence on each line."
        )
    if format_of(path) == ARROW:
        return *read_records(path, stored_records(path), _asked(request), False), True
    text, notes = read_text(path, request.encoding)
    blocks = [] if is_json(text) else split_blocks(text)
    if is_json(text) or request.inputs or has_conll_suffix(path) or _has_columns(blocks):
        sentences, more = _read_text(path, text, _asked(request), False)
    else:
        sentences = [Sentence(words, {}, "") for line in re.split("[\r\n]", text) if (words := split_words(line))]
        more = ["Took each line for a sentence, and split it at spaces and punctuation."]
    if not any(sentence.words for sentence in sentences):
        raise ValueError(f"{path} has no words to tag.")
    return sentences, notes + more, is_json(text)


def _has_columns(blocks: Sequence[Sequence[Line]]) -> bool:
    widths = {len(cells) for block in blocks for _, cells in block}
    return (
        widths == {1}
        or (len(widths) == 1 and len(blocks) > 1)
        or bool(usual_width(blocks) > 1 and span_columns(blocks))
    )


def _asked(request: Request) -> dict[str, str]:
    if len(request.inputs) > 1:
        raise ValueError(f"--input is {listed(request.inputs)}. Name only the column or field of the words.")
    chosen = {"input": "".join(request.inputs), "label": request.label}
    return {flag: name for flag, name in chosen.items() if name} | request.truths


def is_stored(path: Path) -> bool:
    """Whether it is Parquet or a saved dataset. A folder that also has a text file of training sentences is not."""
    if path.is_dir():
        return is_table_folder(path) and "train" not in split_files(path)
    return format_of(path) == ARROW


def _read_text(path: Path, text: str, asked: dict[str, str], tagged: bool) -> tuple[list[Sentence], list[str]]:
    if is_json(text):
        return read_records(path, list(json_records(path, text)), asked, tagged)
    return read_conll(path, text, asked, tagged)


def read_tagged(path: Path, request: Request) -> tuple[list[Sentence], list[str]]:
    """The sentences of a file, or of a folder with a file for each split, and notes."""
    if is_stored(path):
        return read_records(path, stored_records(path), _asked(request), True)
    files = split_files(path) if path.is_dir() else {"train": [path]}
    sentences: list[Sentence] = []
    notes: list[str] = []
    asked = _asked(request)
    for part in (part for part in ("train", "validation", "test") if part in files):
        file, *others = files[part]
        if others:
            raise ValueError(
                f"{path} has several {part} files: {listed(other.name for other in files[part])}. Keep one."
            )
        check_readable(file)
        text, guessed = read_text(file, request.encoding)
        # Only the training file needs every column.
        asked_here = asked if part == "train" else {flag: name for flag, name in asked.items() if _has(text, name)}
        if part == "test" and "true-label" in asked_here:
            asked_here.setdefault("label", asked_here["true-label"])
        found, said = _read_text(file, text, asked_here, True)
        for sentence in found:
            sentence.split = sentence.split if part == "train" else part
        sentences += found
        notes += [f"{file.name}: {note}" if path.is_dir() else note for note in guessed + said]
    return sentences, notes


def _has(text: str, name: str) -> bool:
    """Whether the text of a file has the field of this name, or the column of this number."""
    if is_json(text):
        return json.dumps(name.rpartition(".")[2].casefold(), ensure_ascii=False) in text.casefold()
    return int(name) <= usual_width(split_blocks(text)) if name.isdecimal() else False
