"""Files of sentences in any format: CoNLL, JSON, Parquet, a saved dataset, or plain lines."""

import io
import json
import re
import statistics
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path

from lightning_noisy._spelling import SPLITS, name_key
from lightning_noisy.app.formats._cells import name_words
from lightning_noisy.app.formats._conll import (
    TAG_NAMES,
    WORD_NAMES,
    Line,
    has_conll_suffix,
    read_conll,
    span_columns,
    split_blocks,
    usual_width,
)
from lightning_noisy.app.formats._decode import read_text
from lightning_noisy.app.formats._delimited import read_delimited
from lightning_noisy.app.formats._file_types import (
    ARROW,
    TEXT,
    WORKBOOK,
    check_readable,
    format_of,
    has_suffix,
    is_table_folder,
)
from lightning_noisy.app.formats._json import is_json
from lightning_noisy.app.formats._read import json_records, read_table, stored_records
from lightning_noisy.app.formats._request import Request
from lightning_noisy.app.formats._table import Table, listed
from lightning_noisy.app.formats._tag_names import Sentence, is_span_tag
from lightning_noisy.app.formats._tagged_records import Record, are_tagged, read_records, split_words
from lightning_noisy.app.formats._tagged_tables import (
    FIRST_ROWS,
    find_tagged_columns,
    find_word_column,
    read_tagged_table,
)
from lightning_noisy.app.formats._values import cell_of

_SPLITS = SPLITS | {"testa": "validation", "devel": "validation", "testb": "test"}
_SUFFIXES = ("", ".txt", ".tsv", ".json", ".jsonl", ".ndjson", *(f".{name}" for name in _SPLITS))
# So many characters of a text, or so many records, decide whether a file holds tagged sentences.
_START = 1_000_000
_FIRST = 200
_MAX_WORDS = 10_000


def split_files(root: Path) -> dict[str, list[Path]]:
    """A folder's files that are named for a split, as train.txt and eng.testa are."""
    found: dict[str, list[Path]] = {}
    for path in sorted(root.iterdir()):
        splits = {_SPLITS[word] for word in name_words(path.name) & _SPLITS.keys()}
        is_text = has_conll_suffix(path) or Path(path.name.lower().removesuffix(".gz")).suffix in _SUFFIXES
        if len(splits) == 1 and is_text and path.is_file() and not path.name.startswith("."):
            found.setdefault(splits.pop(), []).append(path)
    return found


def sentence_files(root: Path) -> dict[str, list[Path]]:
    """By split, the files that may hold a folder's sentences. If none is called train, each is an annotator's."""
    if "train" in (named := split_files(root)):
        return named
    paths = [path for path in sorted(root.iterdir()) if not path.name.lower().startswith((".", "readme", "classes."))]
    files = [path for path in paths if path.is_file() and path.stat().st_size]
    plain = [path for path in files if has_suffix(path, ".txt", ".tsv", ".jsonl")] * (len(files) == len(paths))
    files = [path for path in files if has_conll_suffix(path)] or plain
    rest = [path for path in files if not any(path in others for others in named.values())]
    return named | {"train": rest} if rest else {}


def holds_sentences(path: Path, request: Request) -> tuple[bool, str]:
    """Whether a file or a saved dataset holds tagged sentences; and advice, if it only nearly does."""
    if has_suffix(path, ".npz"):
        return False, ""
    if is_stored(path):
        return _are_sentences(path, stored_records(path, FIRST_ROWS), request), ""
    if format_of(path) == WORKBOOK:
        # It cannot be read in part. A larger one is not read twice, and is refused if it turns out to hold sentences.
        return path.stat().st_size < _START and _starts_tagged_table(path, "", request), ""
    text = read_text(path, request.encoding)[0]
    if is_json(text):
        return _are_sentences(path, json_records(path, text), request), ""
    if has_conll_suffix(path) or _starts_tagged_table(path, text, request):
        return True, ""
    blocks = [] if has_suffix(path, ".csv") else split_blocks(text[:_START])
    lines = [cells for block in blocks for _, cells in block]
    has_texts = sum(any(" " in cell and not is_span_tag(cell) for cell in cells) for cells in lines) > len(lines) / 2
    if has_texts or usual_width(blocks) < 2 or _names_columns(request):
        return False, ""
    has_spans = bool(span_columns(blocks))
    has_sentences = sum(len(block) > 1 for block in blocks) > 1
    if has_spans and has_sentences:
        return True, ""
    hint = f"If {path} holds tagged sentences, end its name with .conll, and each sentence with an empty line."
    if not has_sentences or len(blocks) < 10:
        return False, hint * has_spans
    # In a list of words that is grouped by class, a group has one label.
    is_mixed = statistics.median(len({cells[-1] for _, cells in block}) for block in blocks) > 1
    has_words = 2 * sum(cells[0].isalpha() for cells in lines) > len(lines)
    is_tagged = is_mixed and has_words and statistics.median(map(len, blocks)) > 2 and not request.label_separator
    return is_tagged, hint * (not is_tagged)


def _names_columns(request: Request) -> bool:
    """Whether a flag gives a column's name, where CoNLL has numbers."""
    names = [request.label, *request.truths.values(), *request.inputs]
    return not all(part.strip().isdecimal() for name in names if name for part in name.split(","))


def _are_sentences(path: Path, records: Iterable[tuple[str, Record]], request: Request) -> bool:
    rows = [fields for _, fields in islice(records, FIRST_ROWS)]
    if are_tagged(rows[:_FIRST], request.label, request.inputs):
        return True
    names = [name for name, value in (rows[0] if rows else {}).items() if isinstance(value, str | int)]
    table = Table(path, {name: [cell_of(row.get(name)) for row in rows] for name in names}, list(range(len(rows))))
    return find_tagged_columns(table, request) is not None


def _starts_tagged_table(path: Path, text: str, request: Request) -> bool:
    """Whether a workbook, or a text that is not laid out as CoNLL, is a table of tagged sentences."""
    lines = list(islice(io.StringIO(text[:_START].lstrip(), newline=""), FIRST_ROWS))
    lines = lines[:-1] if len(text) > _START else lines
    if text and not (lines and (has_suffix(path, ".csv") or _names_columns(request) or _is_table(lines, request))):
        return False
    # A quoted cell may span lines, and must not be cut.
    ends = [end for end, quotes in enumerate(accumulate(line.count('"') for line in lines), 1) if quotes % 2 == 0]
    start, names = "".join(lines[: ends[-1] if ends else None]), _expected_names(request)
    try:
        table = read_delimited(path, start, names, [], False) if text else read_table(path, names)
    except ValueError:
        return False  # What is wrong with it is for the reader of tables to say.
    return find_tagged_columns(table, request) is not None


def _is_table(lines: Sequence[str], request: Request) -> bool:
    """Whether it has a header that names sentences, or several columns and no empty lines."""
    if lines[0][0] == "#" or any(name and name[0].isdecimal() for name in (request.label, *request.truths.values())):
        return False
    words = name_words(lines[0])
    has_header = bool(words & set(TAG_NAMES) and words & {"sentence", "sent", "text", "tokens", "words"})
    return has_header or (lines[0].count("\t") > 1 and all(line.strip() for line in lines[:-1]))


def _expected_names(request: Request) -> list[str]:
    return [*WORD_NAMES, *TAG_NAMES, *(request.label or "label").split(","), *request.inputs]


def read_new_sentences(path: Path, request: Request) -> tuple[list[Sentence], list[str], bool]:
    """Sentences to be tagged, notes, and whether they were JSON."""
    if has_suffix(path, ".npz", ".npy") or (path.is_dir() and not is_table_folder(path)):
        raise ValueError(
            f"The model tags sentences, so it cannot read {path}. Give a CoNLL file, JSON Lines, a table, or a text "
            "file with a sentence on each line."
        )
    text, notes = ("", []) if format_of(path) != TEXT else read_text(path, request.encoding)
    was_json = format_of(path) == ARROW or is_json(text)
    if (
        format_of(path) != TEXT
        or was_json
        or request.inputs
        or has_conll_suffix(path)
        or has_suffix(path, ".csv")
        or _has_columns(split_blocks(text))
    ):
        sentences, more = _read_file(path, text, request, _asked(request), False)
    else:
        sentences = [
            Sentence(words, {}, f"{path}, line {number}")
            for number, line in enumerate(re.split("\r\n?|\n", text), 1)
            if (words := split_words(line))
        ]
        more = ["Took each line for a sentence, and split it at spaces and punctuation."]
    if not any(sentence.words for sentence in sentences):
        raise ValueError(f"{path} has no words to tag.")
    return _checked(sentences), notes + more, was_json


def _checked(sentences: list[Sentence]) -> list[Sentence]:
    if long := next((sentence for sentence in sentences if len(sentence.words) > _MAX_WORDS), None):
        raise ValueError(
            f"{long.where}: a sentence has {len(long.words):,} words, and the limit is {_MAX_WORDS:,}. Split it. In a "
            "CoNLL file, an empty line ends each sentence."
        )
    return sentences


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
        return is_table_folder(path) and not (split_files(path) and "train" in sentence_files(path))
    return format_of(path) == ARROW


def _read_file(
    path: Path, text: str, request: Request, asked: dict[str, str], tagged: bool
) -> tuple[list[Sentence], list[str]]:
    """``text`` is empty for a workbook, Parquet or a saved dataset."""
    request = replace(request, label=asked.get("label"), label_separator=None)
    records = stored_records(path) if is_stored(path) else list(json_records(path, text)) if is_json(text) else None
    if records is not None:
        first = [fields for _, fields in records[:_FIRST]]
        has_lists = any(isinstance(value, list) for fields in first for value in fields.values())
        has_word_rows = not tagged and not has_lists and any(name_key(name) in ("word", "token") for name in first[0])
        if are_tagged(first, request.label, request.inputs) or not (
            has_word_rows or _are_sentences(path, records, request)
        ):
            return read_records(path, records, asked, tagged)
    elif (
        text
        and not has_suffix(path, ".csv")
        and (has_conll_suffix(path) or not _starts_tagged_table(path, text, request))
    ):
        return read_conll(path, text, asked, tagged)
    table = read_table(path, _expected_names(request), request.encoding)
    if (found := find_tagged_columns(table, request) if tagged else find_word_column(table, request)) is None:
        raise ValueError(f"{path} has no column of words beside one of tags. Name them with --input and --label.")
    return read_tagged_table(table, found, asked if tagged else {})


def read_tagged(path: Path, request: Request) -> tuple[list[Sentence], list[str]]:
    """The sentences of a file, or of a folder with a file for each split or each annotator, and notes."""
    asked = _asked(request)
    is_folder = path.is_dir() and not is_stored(path)
    files = sentence_files(path) if is_folder else {"train": [path]}
    of_annotators = is_folder and "train" not in split_files(path)
    sentences: list[Sentence] = []
    notes: list[str] = []
    training: set[tuple[str, ...]] = set()
    for part, file in [(name, one) for name in ("train", "validation", "test") for one in files.get(name, ())]:
        if files[part][1:] and not (of_annotators and part == "train"):
            raise ValueError(
                f"{path} has several {part} files: {listed(other.name for other in files[part])}. Keep one."
            )
        check_readable(file)
        text, guessed = read_text(file, request.encoding) if format_of(file) == TEXT else ("", [])
        # Only the training file needs every column.
        asked_here = asked if part == "train" else {flag: name for flag, name in asked.items() if _has(text, name)}
        if part == "test" and "true-label" in asked_here:
            asked_here.setdefault("label", asked_here["true-label"])
        found, said = _read_file(file, text, request, asked_here, True)
        if of_annotators:
            _number_repeats(found)
            # An annotator may be called test.
            words = {tuple(sentence.words) for sentence in found}
            part = "train" if part == "train" or words <= training else part
            training |= words if part == "train" else set()
        for sentence in found:
            sentence.split = sentence.split if part == "train" else part
        sentences += found
        notes += [f"{file.name}: {note}" if is_folder else note for note in guessed + said]
    return _checked(sentences), notes


def _number_repeats(sentences: Sequence[Sentence]) -> None:
    """A sentence's second occurrence in one annotator's file is the same item as its second in another's."""
    items: dict[tuple[str, ...], dict[Hashable, int]] = {}
    for sentence in sentences:
        known = items.setdefault(tuple(sentence.words), {})
        sentence.item = known.setdefault(sentence.item or sentence.where, len(known))


def _has(text: str, name: str) -> bool:
    """Whether the text of a file has the field of this name, or the column of this number."""
    name = name.rpartition(",")[2].strip()
    if is_json(text):
        return json.dumps(name.rpartition(".")[2].casefold(), ensure_ascii=False) in text.casefold()
    if name.isdecimal():
        return int(name) <= usual_width(split_blocks(text))
    return name_key(name) in name_key(text[:10_000].lstrip().partition("\n")[0])
