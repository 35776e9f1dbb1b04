"""CoNLL files: a word on each line with its tags, and an empty line after each sentence."""

import re
import statistics
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from lightning_noisy._spelling import name_key
from lightning_noisy._tags import OUTSIDE
from lightning_noisy.app.formats._file_types import has_suffix
from lightning_noisy.app.formats._tag_names import BLANKS, PREFIXED, SPAN_BLANKS, Sentence, is_span_tag, marks_spans

_SUFFIXES = (".conll", ".conllu", ".conllx", ".conll03", ".iob", ".iob1", ".iob2", ".bio", ".bioes", ".bmes")
WORD_NAMES = ("word", "words", "token", "tokens", "form", "text")
TAG_NAMES = ("tag", "tags", "label", "labels", "ner", "nertag", "nertags", "pos", "upos", "entity")
# CoNLL-U has ten columns, and the fourth is the part of speech.
_CONLLU = 10
_UPOS = 3
_LINE_END = r"\r*\n|\r"
# What Label Studio writes between a word and its tag.
_LABEL_STUDIO = ["-X-", "_"]


class Line(NamedTuple):
    number: int
    cells: list[str]


def has_conll_suffix(path: Path) -> bool:
    return has_suffix(path, *_SUFFIXES)


def split_blocks(text: str) -> list[list[Line]]:
    """The lines of each sentence, without comments, marks of documents or a header."""
    lines = re.split(_LINE_END, text)
    tabs = 2 * sum("\t" in line for line in lines) > sum(bool(line.strip()) for line in lines)
    rows = [Line(number, _cells(line, tabs)) for number, line in enumerate(lines, 1)]
    if tabs and '"' in text and not any('"' in cells for _, cells in rows):
        # No cell is a lone quotation mark, so the marks are not words: a spreadsheet has quoted the cells.
        rows = [Line(number, list(map(_unquoted, cells)) if set(cells) - {'""'} else []) for number, cells in rows]
    if not tabs and (outside := [len(cells) for _, cells in rows if cells[-1:] == [OUTSIDE]]):
        width = statistics.mode(outside)
        rows = [
            Line(row.number, _with_whole_types(row.cells, width)) if len(row.cells) > width else row for row in rows
        ]
    plain = [cells for _, cells in rows if cells and not cells[0].startswith("#")]
    widths = set(map(len, plain))
    last_cells = {cells[-1] for cells in plain}
    blocks: list[list[Line]] = [[]]
    for row in rows:
        cells = row.cells
        if not cells or cells[0].upper() == "-DOCSTART-":
            blocks.append([])
        elif not cells[0].startswith("#") or (len(cells) in widths and _is_word(cells, last_cells, bool(blocks[-1]))):
            blocks[-1].append(row)
    blocks = [block for block in blocks if block]
    if blocks and (keys := set(map(name_key, blocks[0][0].cells))) & set(WORD_NAMES) and keys & set(TAG_NAMES):
        del blocks[0][0]
    return [block for block in blocks if block]


def span_columns(blocks: Sequence[Sequence[Line]]) -> list[int]:
    """The columns, from 0, of tags like B-PER."""
    rows = [cells for block in blocks for _, cells in block]
    return [i for i in range(usual_width(blocks)) if marks_spans(cells[i] for cells in rows if i < len(cells))]


def annotators_columns(columns: Sequence[Sequence[str]]) -> list[int]:
    """Among columns of tags like B-PER, the places of those that are annotators'; or else that of the last.

    Columns of chunks have other tags, and those of nested entities disagree. Of two, one may be the truth.
    """
    marked = [{cell for cell in cells if cell not in SPAN_BLANKS and cell != OUTSIDE} for cells in columns]
    alike = [i for i, tags in enumerate(marked) if tags & marked[-1]]
    votes = (
        [cell for i, cell in zip(alike, cells, strict=True) if cell in marked[i]]
        for cells in zip(*(columns[i] for i in alike), strict=True)
    )
    agree = Counter(len(set(cells)) < len(cells) for cells in votes if len(cells) > 1)
    return alike if len(alike) > 2 and agree[True] > agree[False] else [len(columns) - 1]


def usual_width(blocks: Sequence[Sequence[Line]]) -> int:
    return statistics.mode([len(cells) for block in blocks for _, cells in block] or [0])


def read_conll(path: Path, text: str, asked: Mapping[str, str], tagged: bool) -> tuple[list[Sentence], list[str]]:
    """``asked`` has, by flag, the columns that were chosen. Unless ``tagged``, only the words are read."""
    blocks = split_blocks(text)
    if not blocks:
        raise ValueError(f"{path} has no words, only comments or empty lines.")
    width = usual_width(blocks)
    spans = span_columns(blocks)
    widest = max(len(cells) for block in blocks for _, cells in block)
    columns = {flag: _column(value, flag, widest, path) for flag, value in asked.items() if flag != "label"}
    labels = [_column(part.strip(), "label", widest, path) for part in asked.get("label", "").split(",") if part]
    numbered = width > 1 + tagged and all(re.fullmatch(r"\d+([-.]\d+)?", cells[0]) for _, cells in blocks[0])
    word = columns.pop("input", int(numbered or spans == [0]))
    free = [i for i in range(numbered, width) if i not in (word, *columns.values())]
    if tagged and not labels:
        if not free:
            raise ValueError(
                f"{path} has no column of tags to train on. Write each word and its tag on a line, with a tab or "
                "a space between them, and an empty line after each sentence."
            )
        labels = [_UPOS if numbered and width == _CONLLU else free[-1]]
        if found := [i for i in spans if i in free]:
            whole = [cells for block in blocks for _, cells in block if len(cells) >= width]
            labels = [found[i] for i in annotators_columns([[cells[i] for cells in whole] for i in found])]
    # Columns of true tags may be left off where they are empty.
    optional = set(columns.values())
    needed = max(word, 0, *labels, *(i for i in range(width) if i not in optional))
    fits = range(needed + 1, max([width, *(i + 1 for i in optional)]) + 1) if tagged else range(word + 1, widest + 1)
    sentences: list[Sentence] = []
    ids = _sentence_ids(text)
    for block in blocks:
        rows = [_fitted(line, fits, path) for line in block if not (numbered and re.search("[-.]", line.cells[0]))]
        words, where = [cells[word] for cells in rows], f"{path}, sentence at line {block[0].number}"
        item: Hashable = where if labels[1:] else None
        if block[0].cells[1:3] == _LABEL_STUDIO:
            # It writes a task's annotations one after the other.
            item = sentences[-1].item if sentences and sentences[-1].words == words else where
        for chosen in [columns | {"label": i} for i in labels] or [columns]:
            tags = {flag: [cells[i] if i < len(cells) else "" for cells in rows] for flag, i in chosen.items()}
            sentences.append(Sentence(words, tags, where, id=ids.get(block[0].number, ""), item=item))
    if not any(any(sentence.words) for sentence in sentences):
        raise ValueError(f"Column {word + 1} of {path} is empty. Give the number of the words' column with --input.")
    numbers = ", ".join(str(i + 1) for i in labels)
    note = f"Words from column {word + 1}" + (f", and tags from column {numbers}." if tagged else ".")
    if tagged and "label" not in asked and (others := [str(i + 1) for i in spans if i in free and i not in labels]):
        note += f" Column {' and '.join(others)} has such tags too; --label chooses by number, or lists annotators'."
    return sentences, [note]


def _sentence_ids(text: str) -> dict[int, str]:
    """By the number of each sentence's first line, the id that a comment above it gives."""
    ids, pending = {}, ""
    for number, line in enumerate(re.split(_LINE_END, text) if "sent_id" in text else (), 1):
        if match := re.match(r"#\s*sent_id\s*=(.*)", line):
            pending = match[1].strip()
        elif pending:
            ids[number] = pending
            pending *= line.startswith("#")
    return ids


def _cells(line: str, tabs: bool) -> list[str]:
    if not line.strip():
        return []
    if tabs and "\t" in line:
        return [cell.strip(" ") for cell in line.rstrip("\t ").split("\t")]
    # str.split would also split at a no-break space, which may be a word or part of one.
    return [line] if tabs and line.startswith("# ") and line.count(" ") > 1 else re.findall(r"[^ \t]+", line)


def _with_whole_types(cells: list[str], width: int) -> list[str]:
    """With B-Drug name as one cell, if the line is then as wide as the others."""
    joined = cells[:2]
    for cell in cells[2:]:
        if PREFIXED.fullmatch(joined[-1]) and not PREFIXED.fullmatch(cell) and cell not in (OUTSIDE, "_", "?"):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined if len(joined) == width and cells[-1] not in BLANKS else cells


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def _is_word(cells: Sequence[str], last_cells: set[str], in_sentence: bool) -> bool:
    """Whether a line that starts with #, and has as many cells as the others, is a word and not a comment."""
    if len(cells) == 1:
        return " " not in cells[0]
    last = cells[-1]
    return in_sentence or last in {"#", *BLANKS} or last in last_cells or (is_span_tag(last) and last != "0")


def _column(value: str, flag: str, widest: int, path: Path) -> int:
    if not value.isdecimal() or not 1 <= int(value) <= widest:
        raise ValueError(f"--{flag} is {value!r}, and the columns of {path} go by number. Give one from 1 to {widest}.")
    return int(value) - 1


def _fitted(line: Line, fits: range, path: Path) -> list[str]:
    if len(line.cells) in fits:
        return line.cells
    remedy = "Give the word its tag; if this is the last line, the file may be truncated."
    if len(line.cells) > fits[-1]:
        remedy = "If a cell holds a space, separate all columns by tabs. Name a column of checked tags with --verified."
    raise ValueError(
        f"{path}, line {line.number}: {' '.join(line.cells)[:60]!r} has {len(line.cells)} columns where {fits[-1]} "
        f"are expected. {remedy}"
    )
