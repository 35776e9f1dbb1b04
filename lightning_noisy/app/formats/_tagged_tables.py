"""Tables of tagged sentences: with a word on each row, or with a sentence's words and tags in two cells."""

import ast
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import NamedTuple

from lightning_noisy._spelling import WORKER_NAMES
from lightning_noisy._tags import OUTSIDE
from lightning_noisy.app.formats._cells import LABEL_NAMES, name_words
from lightning_noisy.app.formats._conll import TAG_NAMES, WORD_NAMES, annotators_columns
from lightning_noisy.app.formats._request import Request
from lightning_noisy.app.formats._table import Table, listed
from lightning_noisy.app.formats._tag_names import SPAN_BLANKS, Sentence, is_span_tag, marks_spans
from lightning_noisy.app.formats._tagged_records import Record, read_records, split_words

#: So many rows decide whether a table holds tagged sentences.
FIRST_ROWS = 2000
# In a wider table, the columns of words and tags must go by their usual names.
_NARROW = 12
_SENTENCE_WORDS = {"sentence", "sent", "sentenceid", "sentid", "utterance"}
_ENTRY = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")


class TaggedColumns(NamedTuple):
    """``tags`` has a column for each annotator. ``in_lists`` is whether a row is a sentence, and not a word."""

    words: str
    tags: list[str]
    in_lists: bool


def find_tagged_columns(table: Table, request: Request) -> TaggedColumns | None:
    """The columns of words and of tags, if the table holds tagged sentences."""
    named = table.find(*request.inputs) or table.find(*WORD_NAMES)
    asked = (table.find(request.label) or table.find(*request.label.split(","))) if request.label else []
    free = list(table.without(table.find(*request.truths.values())).columns)
    unnamed = free * (len(free) <= _NARROW)
    if request.literal or request.label_separator or (request.label and not asked) or not (named or unnamed):
        return None
    table = table.take(range(min(len(table.lines), FIRST_ROWS)))
    usual = [name for name in table.find(*TAG_NAMES, *LABEL_NAMES) if name in free]
    for tags in (asked or usual or unnamed)[::-1]:
        if words := _words_in_lists(table, tags, [name for name in (*named, *unnamed) if name != tags]):
            return TaggedColumns(words, asked or [tags], True)
    spans = [name for name in asked or free if _holds_span_tags(table.columns[name])]
    if spans and not asked:
        spans = [spans[i] for i in annotators_columns([table.columns[name] for name in spans])]
    chosen = asked or spans or usual[-1:]
    others = [name for name in named or unnamed * bool(spans) if name not in chosen and _holds_words(table, name)]
    if not chosen or not others:
        return None
    words = max(others, key=lambda name: len(set(table.columns[name])))
    return TaggedColumns(words, chosen, False) if spans or _has_sentences(table, words, chosen[0]) else None


def _holds_span_tags(cells: Sequence[str]) -> bool:
    """A row's class may be called B-cell or O. Tags have a type, and an O or an I- beside it."""
    if not any(cell in SPAN_BLANKS or is_span_tag(cell) for cell in cells[:3]) or not marks_spans(cells):
        return False
    return any(len(cell) > 2 for cell in cells) and any(re.match(r"[Oo]$|I[-_:]|.*[-_:]I$", cell) for cell in cells)


def _has_sentences(table: Table, words: str, tags: str) -> bool:
    """Bare types and parts of speech are tags only where the rows fall into sentences, within which they differ."""
    cells = table.columns[tags]
    is_marking = 2 * cells.count(OUTSIDE) > len(cells)
    free = table.without((words, tags)).columns
    names = [name for name in free if is_marking or (name_words(name) & _SENTENCE_WORDS and not _are_texts(free[name]))]
    names = [name for name in names if _numbers_sentences(name, free[name], [""] * len(cells))]
    starts = _starts(table, names, places := [name for name in free if _numbers_words(free[name])])
    mixed = sum(len(set(cells[start:end])) > 1 for start, end in pairwise(starts))
    is_divided = len(starts) > 3 if names else len(cells) > 3 * len(starts) > (9 if places else 30)
    return is_divided and len(set(table.columns[words])) > 10 and (is_marking or 2 * mixed >= len(starts) - 1)


def read_tagged_table(table: Table, found: TaggedColumns, asked: Mapping[str, str]) -> tuple[list[Sentence], list[str]]:
    """``asked`` has, by flag, the columns that were chosen. With no ``found.tags``, only the words are read."""
    truths = {flag: table.named(name, f"--{flag}") for flag, name in asked.items() if flag not in ("input", "label")}
    if "label" in asked and not table.find(asked["label"]):
        found = found._replace(tags=[table.named(name, "--label") for name in asked["label"].split(",")])
    lists = [found.words, *found.tags, *truths.values()]
    if found.in_lists:
        columns = table.columns | {
            name: [_entries(c, name != found.words) for c in table.columns[name]] for name in lists
        }
        if not found.tags and table.columns[found.words][0][:1] != "[":
            columns[found.words] = list(map(split_words, table.columns[found.words]))
        rows = zip(*columns.values(), strict=True)
        records = [(table.where(row), dict(zip(columns, cells, strict=True))) for row, cells in enumerate(rows)]
        source = list[str]()
    else:
        records, source = _grouped(table, lists)
    fields = {"input": found.words} | ({"label": ",".join(found.tags)} if found.tags else {}) | truths
    sentences, notes = read_records(table.path, records, fields, bool(found.tags))
    return sentences, [*notes, *source, *table.notes]


def find_word_column(table: Table, request: Request) -> TaggedColumns:
    """That of new sentences, which need have no tags."""
    names = (
        [table.named(name, "--input") for name in request.inputs] or table.find(*WORD_NAMES) or table.find("sentence")
    )
    if not names and (found := find_tagged_columns(table, request)):
        return found._replace(tags=[])
    if not names:
        raise ValueError(f"{table.path} has no column of words. Pass --input with one of: {listed(table.columns, 40)}.")
    words = next((name for name in names if _holds_words(table, name)), None)
    return TaggedColumns(words or names[0], [], words is None)


def _grouped(table: Table, lists: Sequence[str]) -> tuple[list[tuple[str, Record]], list[str]]:
    """A record for each sentence of a table with a word on each row, and a note."""
    workers, splits = table.find(*WORKER_NAMES)[:1], table.find("split")
    if workers and all(cells := table.columns[workers[0]]):
        table = table.take(sorted(range(len(cells)), key=cells.__getitem__))
    free = [name for name in table.columns if name not in (*lists, *workers, *splits)]
    names = [name for name in free if _numbers_sentences(name, table.columns[name], table.cells_or_blanks(*workers))]
    if any(name_words(name) & _SENTENCE_WORDS for name in names):
        names = [name for name in names if name_words(name) & {*_SENTENCE_WORDS, "doc", "document", "file", "id"}]
    places = [name for name in free if name not in names and _numbers_words(table.columns[name])]
    if len(starts := _starts(table, names, places)) < 3 and lists[1:]:
        raise ValueError(
            f"{table.path} has a word on each row, in {lists[0]}, and nothing shows where a sentence ends. Put each "
            "sentence's rows together, with its number in a column called sentence or an empty line after it. To "
            "classify each row by itself, pass --label-separator none."
        )
    starts = sorted({*starts, *(row for name in (*workers, *splits) for row in _changes(table.columns[name]))})
    records = []
    current = dict.fromkeys([*names, *workers, *splits], "")
    for start, end in pairwise(starts):
        current = {name: table.columns[name][start] or cell for name, cell in current.items()}
        record: Record = {name: current[name] for name in (*workers, *splits)}
        record["id"] = "/".join(current[name] for name in names if not _are_texts([current[name]]))
        records.append((table.where(start), record | {name: table.columns[name][start:end] for name in lists}))
    if max(Counter((record["id"], *map(record.get, (*workers, *splits))) for _, record in records).values()) > 1:
        records = [(where, record | {"id": ""}) for where, record in records]
    return records, [f"A word on each row; sentences from {listed(names + places) or 'the empty lines'}."]


def _starts(table: Table, names: Sequence[str], places: Sequence[str] = ()) -> list[int]:
    """The first row of each sentence, and the number of rows."""
    starts = {row for name in names for row in _changes(table.columns[name])}
    for cells in map(table.columns.__getitem__, places):
        starts |= {row for row, cell in enumerate(cells) if cell == cells[0]}
    if not any(name_words(name) & _SENTENCE_WORDS for name in names) and not places:
        starts |= {row for row, (a, b) in enumerate(pairwise(table.lines), 1) if b > a + 1}
    return sorted({0, *starts, len(table.lines)})


def _changes(cells: Sequence[str]) -> list[int]:
    """The rows at which a new value starts, if values come in runs. An empty cell repeats the one above."""
    filled = (row for row, cell in enumerate(cells) if cell)
    rows = [next(run) for _, run in groupby(filled, cells.__getitem__)]
    return rows if cells[0] and 3 * len(rows) <= 2 * len(cells) else []


def _numbers_sentences(name: str, cells: Sequence[str], workers: Sequence[str]) -> bool:
    """By its name, or because no value comes back once its run has ended."""
    rows = _changes(cells)
    is_named = bool(name_words(name) & _SENTENCE_WORDS)
    return len(rows) > 1 and (is_named or len({(cells[row], workers[row]) for row in rows}) == len(rows))


def _numbers_words(cells: Sequence[str]) -> bool:
    """Whether it counts up from 0 or 1, and starts again."""
    if cells[0] not in ("0", "1") or not all(cell.isdecimal() and len(cell) < 9 for cell in cells):
        return False
    steps = Counter("restart" if b == cells[0] else int(b) - int(a) for a, b in pairwise(cells))
    return steps.keys() == {"restart", 1} and steps[1] > steps["restart"]


def _are_texts(cells: Sequence[str]) -> bool:
    """``Sentence: 1`` is none."""
    return any(len(cell.split()) > 2 for cell in cells)


def _holds_words(table: Table, name: str) -> bool:
    cells = table.columns[name][:FIRST_ROWS]
    return 2 * sum(bool(re.fullmatch(r"[^\s\[]*[^\W\d_][^\s\]]*", cell[:60])) for cell in cells) > len(cells)


def _words_in_lists(table: Table, tags: str, names: Sequence[str]) -> str | None:
    """The column with a word for each of the tags that each cell of ``tags`` lists."""
    cells = table.columns[tags][:50]
    lists = [_entries(cell, True) for cell in cells]
    if sum(map(len, lists)) <= 1.5 * sum(map(bool, lists)):
        return None
    has_spans = any("O" in entries for entries in lists) and marks_spans(tag for entries in lists for tag in entries)
    for name in names:
        texts = table.columns[name][:50]
        if has_spans or (name in table.find("tokens", "words") and texts[0][:1] == cells[0][:1] == "["):
            pairs = [(_entries(text), entries) for text, entries in zip(texts, lists, strict=True) if entries]
            if 2 * sum(len(a) == len(b) and not all(map(is_span_tag, a)) for a, b in pairs) > len(pairs):
                return name
    return None


def _entries(cell: str, are_tags: bool = False) -> list[str]:
    """Those of a list as JSON, Python or NumPy writes it; or else what stands between spaces."""
    if not re.fullmatch(r"""\[\s*(['"].*|[-\d\s,]*)\]""", cell, re.DOTALL):
        return re.findall(r"[^\s,]+", cell) if are_tags else cell.split()
    entries = _ENTRY.findall(cell[1:-1])
    for place, entry in enumerate(entries):
        with suppress(ValueError, SyntaxError):
            entries[place] = ast.literal_eval(entry) if "\\" in entry else entry[1:-1] if entry[0] in "'\"" else entry
    return entries
