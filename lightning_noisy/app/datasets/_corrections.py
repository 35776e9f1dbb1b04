"""Applying a review: sets of checked labels, and ``corrections.csv`` as the report or a spreadsheet saved it."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import class_key
from lightning_noisy.app.columns import OTHER_CLASS
from lightning_noisy.app.datasets._row_finder import OTHER_DATA, RowFinder, find_class
from lightning_noisy.app.datasets._source import MASKS, ROWS, SENTENCES, Review, Source, blank_like, labelled_rows
from lightning_noisy.app.formats import TagScheme, listed, read_table
from lightning_noisy.audit import COLUMNS, SPOT_CHECK

_NEEDED = ("index", "given_label", "decision", "label")
_OUTCOMES = {"accept": "accepted", "keep": "kept", "change": "changed", "drop": "dropped", "redraw": "to redraw"}
_LEAVING_OUT = ("drop", "redraw")
_SUSPICIOUSLY_MANY = 100


class _Line(NamedTuple):
    """A line of corrections. With several labels a row, it is about one of them, its ``tag``."""

    position: str
    id: str
    given: str
    decision: str
    label: str
    queue: str
    tag: str
    where: str


def apply_review(source: Source, paths: Sequence[Path], limited: bool) -> None:
    """Change the source's labels, and record the review in it. Files win over columns, and later files over earlier.

    Args:
        source: Changed in place; its file is not.
        paths: The files of decisions.
        limited: Whether the source is only part of its file, so that a decision may be about a row that is not there.
    """
    reader = _READERS[source.kind](source, limited)
    for role in sorted(source.checked):
        reader.apply_checked(role)
    for path in paths:
        reader.apply_file(path)
    source.notes += reader.remarks()
    source.review = reader.review


class _Reader:
    """What reviews of every kind of label share. A subclass says how its labels are written in a cell.

    An ``entry`` indexes the labels: it is a row, or a row and a tag. A label is the ``tolist()`` of what stands there.
    """

    decisions: tuple[str, ...]

    def __init__(self, source: Source, limited: bool) -> None:
        self.source = source
        self.finder = RowFinder(source, limited)
        self.in_data = labels = source.train.labels
        none = torch.zeros(labels.shape if source.kind == ROWS else len(labels), dtype=torch.bool)
        copy: Any = torch.clone if source.kind == ROWS else list
        self.review = Review(copy(labels), blank_like(labels), none, none.clone())
        source.train.labels = copy(labels)

    def parse(self, cell: str, entry: Any, line: _Line) -> Any:
        """The label that a cell names, or ``None`` if it names none."""
        raise NotImplementedError

    def spell(self, label: Any) -> str:
        """The reverse of :meth:`parse`."""
        raise NotImplementedError

    def apply_checked(self, role: str) -> None:
        """Take the labels of ``--verified`` or ``--reviewed``."""
        raise NotImplementedError

    def entry(self, row: int, line: _Line) -> Any:
        return row

    def superseded(self, entry: Any, line: _Line) -> str | None:
        """What has overtaken this decision, if anything has."""
        return None

    def is_verified(self, entry: Any, line: _Line) -> bool:
        """Whether the entry, once it is decided so, is part of a random sample."""
        return bool(self.review.verified[entry]) or class_key(line.queue) == SPOT_CHECK

    def remarks(self) -> list[str]:
        return []

    def apply_file(self, path: Path) -> None:
        source, review = self.source, self.review
        decided: dict[Any, Any] = {}
        counts: Counter[str] = Counter()
        skipped = "skipped for --limit"
        for line in _read_lines(path, source.multi_label):
            if line.decision not in self.decisions:
                raise ValueError(f"{line.where}: the decision is {line.decision!r}. Use {', '.join(self.decisions)}.")
            row = self.finder.find(line.position, line.id, line.given, line.label, line.where)
            if row is None:
                counts[skipped] += 1
                review.lines[line.position or line.id, line.tag] = list(line[: len(COLUMNS) + source.multi_label])
                continue
            entry = self.entry(row, line)
            if outcome := self.superseded(entry, line):
                counts[outcome] += 1
                continue
            label = self._decide(row, entry, line)
            if decided.setdefault(entry, label) != label:
                raise ValueError(f"{line.where}: this row was decided differently further up. Remove one of the two.")
            counts[_OUTCOMES[line.decision]] += 1
            review.verified[entry] = self.is_verified(entry, line)
            review.lines[entry] = self._handed_on(row, entry, line, label)
        if counts.total() == counts[skipped]:
            raise ValueError(f"{path} has no decision about any training row of this data.")
        for entry, label in decided.items():
            source.train.labels[entry] = review.truth[entry] = self.in_data[entry].new_tensor(label)
            review.corrected[entry] = True
        summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
        source.notes.append(f"Corrections from {path.name}: {summary}.")
        if counts["accepted"] == counts.total() >= _SUSPICIOUSLY_MANY:
            source.notes.append(
                "Every suggestion was accepted. They are the model's guesses: if accepted unread, they teach it its "
                "own mistakes and hide them from the estimate. A spot check will show."
            )

    def _decide(self, row: int, entry: Any, line: _Line) -> Any:
        """The label that the line leaves, once the line has been checked against the data."""
        blank = blank_like(self.in_data[entry]).tolist()
        before = self.parse(line.given, entry, line)
        after = blank
        if line.decision not in _LEAVING_OUT:
            after = self.parse(line.label or (line.given if line.decision == "keep" else ""), entry, line)
        # A majority changes with the answers, so there the line may be about any class.
        if before is None or not (self.is_current(entry, before) or self.source.annotations):
            if before is None or after != self.in_data[entry].tolist():
                in_data = self.spell(self.in_data[entry].tolist())
                state = f"is {in_data!r:.80}" if in_data else "has no label"
                position = int(self.source.index[row])
                raise ValueError(f"{line.where}: row {position} {state} in the data, not {line.given!r}. {OTHER_DATA}")
            # It has been corrected in the data too. Its mistake still says how the unchecked labels err.
            self.review.given[entry] = self.in_data[entry].new_tensor(before)
        if line.decision in _LEAVING_OUT:
            return blank
        if after is None or after == blank:
            names = ["0", "1"] if self.source.multi_label else self.source.class_names
            raise ValueError(f"{line.where}: the label {line.label!r} is not one of {listed(names, 30)}.")
        if line.decision == "keep" and after != before:
            raise ValueError(
                f"{line.where}: keep, but the label is {line.label!r} and was {line.given!r}. Write change."
            )
        return after

    def is_current(self, entry: Any, label: Any) -> bool:
        """Whether the entry has this label in the data, or has got it from an earlier part of the review."""
        return label in (self.in_data[entry].tolist(), self.source.train.labels[entry].tolist())

    def _handed_on(self, row: int, entry: Any, line: _Line, label: Any) -> list[Any]:
        """The line as the next report hands it on: about the label as it was first given."""
        given = self.review.given[entry].tolist()
        decision = line.decision
        if decision not in _LEAVING_OUT:
            decision = "keep" if label == given else decision.replace("keep", "change")
        queue = SPOT_CHECK if self.review.verified[entry] else line.queue
        cells = [int(self.source.index[row]), self.finder.id_of(row), self.spell(given), decision, self.spell(label)]
        return [*cells, queue, self.source.class_names[entry[1]]] if self.source.multi_label else [*cells, queue]


class _RowReader(_Reader):
    """A class for each row. With several labels a row, the classes of each are 0 and 1."""

    decisions = ("accept", "keep", "change", "drop")

    def __init__(self, source: Source, limited: bool) -> None:
        super().__init__(source, limited)
        self._names = ["0", "1"] if source.multi_label else source.class_names
        self._find_class = cache(partial(find_class, self._names))

    def parse(self, cell: str, entry: Any, line: _Line) -> int | None:
        return self._find_class(cell) if cell else NO_LABEL

    def spell(self, label: int) -> str:
        return "" if label == NO_LABEL else self._names[label]

    def entry(self, row: int, line: _Line) -> Any:
        if not self.source.multi_label:
            return row
        if (tag := find_class(self.source.class_names, line.tag)) is None:
            raise ValueError(f"{line.where}: the tag {line.tag!r} is not one of {listed(self.source.class_names, 30)}.")
        return row, tag

    def apply_checked(self, role: str) -> None:
        source, review = self.source, self.review
        if source.multi_label:
            raise ValueError(f"--{role} needs one label per row. With several, use --corrections.")
        truth = source.checked[role]
        if not (known := truth != NO_LABEL).any():
            raise ValueError(f"The column of --{role} is empty in every training row. Fill in the checked ones.")
        review.truth[known] = truth[known]
        review.verified[known] = role == "verified"
        source.train.labels[known] = truth.masked_fill(truth == OTHER_CLASS, NO_LABEL)[known]
        changed = int((truth != review.given)[known].sum())
        source.notes.append(f"{int(known.sum()):,} {role} labels, of which {changed:,} differ from the given ones.")
        if unknown := int((truth == OTHER_CLASS).sum()):
            source.notes.append(
                f"{unknown:,} of those are not among the classes, so their rows count as wrong and are not trained on. "
                "Check their spelling; to add a class, give some rows that label."
            )


class _PositionReader(_Reader):
    """A label for each word or pixel."""

    def apply_checked(self, role: str) -> None:
        source, review = self.source, self.review
        if not (rows := labelled_rows(source.checked[role]).nonzero()[:, 0].tolist()):
            raise ValueError(f"--{role} has labels for none of the training examples. Fill in the checked ones.")
        changed = 0
        for row in rows:
            truth = source.checked[role][row].masked_fill(review.given[row] == NO_LABEL, NO_LABEL)
            source.train.labels[row] = review.truth[row] = truth
            changed += bool((truth != review.given[row])[truth != NO_LABEL].any())
        review.verified[rows] = role == "verified"
        source.notes.append(f"{len(rows):,} {role} {source.kind}, of which {changed:,} differ from the given ones.")

    def remarks(self) -> list[str]:
        if not (self.review.corrected & ~self.source.train.labelled).any():
            return []
        remedy = " Once a mask is redrawn, remove its line." if self.source.kind == MASKS else ""
        return [f"Examples that are dropped or to be redrawn are not trained on.{remedy}"]

    def spot_check(self) -> list[str]:
        """The decisions that were made in the spot check."""
        return [decision for *_, decision, _, queue in self.review.lines.values() if class_key(queue) == SPOT_CHECK]


class _SentenceReader(_PositionReader):
    """A cell has a tag for each word of the sentence that has one, between spaces or as a JSON list."""

    decisions = ("keep", "accept", "change", "drop", "redraw")

    def __init__(self, source: Source, limited: bool) -> None:
        super().__init__(source, limited)
        self._scheme = TagScheme(source.class_names)

    def parse(self, cell: str, entry: int, line: _Line) -> list[int]:
        names = self.source.class_names
        is_tagged = (self.in_data[entry] != NO_LABEL).tolist()
        # The report puts an apostrophe before what a spreadsheet would take for a formula.
        cell = re.sub(r"^'(?=[=+@-])", "", cell)
        try:
            written = list(map(str, json.loads(cell))) if re.match(r'\[\s*"', cell) else cell.split()
        except ValueError:
            raise ValueError(
                f"{line.where}: {cell[:60]!r} is not a JSON list. Close its quotes and its bracket."
            ) from None
        if len(written) != sum(is_tagged):
            raise ValueError(
                f"{line.where}: {len(written)} tags, and row {int(self.source.index[entry])} has {sum(is_tagged)} "
                f"tagged words. Give one for each. If the file is as the report wrote it: {OTHER_DATA}"
            )
        remaining = iter(written)
        tags = self._scheme.read([next(remaining) if tagged else "" for tagged in is_tagged], line.where)
        if unknown := [tag for tag, tagged in zip(tags, is_tagged, strict=True) if tagged and tag not in names]:
            raise ValueError(f"{line.where}: the tag {unknown[0]!r} is not one of {listed(names, 30)}.")
        return [names.index(tag) if tag else NO_LABEL for tag in tags]

    def spell(self, label: list[int]) -> str:
        names = self.source.class_names
        tags = [names[number] for number in label if number != NO_LABEL]
        return json.dumps(tags, ensure_ascii=False) if tags and any(" " in name for name in names) else " ".join(tags)

    def superseded(self, entry: int, line: _Line) -> str | None:
        is_redrawn = line.decision == "redraw" and not self.is_current(entry, self.parse(line.given, entry, line))
        return "redrawn in the data" if is_redrawn else None

    def is_verified(self, entry: int, line: _Line) -> bool:
        return line.decision not in _LEAVING_OUT and super().is_verified(entry, line)

    def remarks(self) -> list[str]:
        if not (count := self.spot_check().count("redraw")):
            return super().remarks()
        return [
            *super().remarks(),
            f"{count:,} sentences of the spot check are to be redrawn, and are not counted, so the noise rate is too "
            "low.",
        ]


class _MaskReader(_PositionReader):
    """A mask does not fit in a cell, so a line is always about the one in the data."""

    decisions = ("keep", "drop", "redraw")

    def parse(self, cell: str, entry: int, line: _Line) -> Any:
        if written := line.given or line.label:
            raise ValueError(f"{line.where}: a label, {written[:60]!r}, and the data has masks. {OTHER_DATA}")
        return self.in_data[entry].tolist()

    def spell(self, label: Any) -> str:
        return ""

    def superseded(self, entry: int, line: _Line) -> str | None:
        is_checked = any((masks[entry] != NO_LABEL).any() for masks in self.source.checked.values())
        return "replaced by a checked mask" if is_checked and line.decision != "drop" else None

    def is_verified(self, entry: int, line: _Line) -> bool:
        return False

    def remarks(self) -> list[str]:
        if not self.spot_check() or self.review.verified.any():
            return super().remarks()
        return [
            *super().remarks(),
            "The spot check does not say which pixels are wrong, so it does not set the noise rate. For that, put the "
            "true mask of every checked picture in a folder, and pass it as --verified.",
        ]


_READERS = {ROWS: _RowReader, SENTENCES: _SentenceReader, MASKS: _MaskReader}


def _read_lines(path: Path, has_tags: bool) -> Iterator[_Line]:
    """The lines that decide something."""
    table = read_table(path, COLUMNS[:5])
    tag = ("tag",) if has_tags else ()
    if missing := [name for name in _NEEDED + tag if not table.find(name)]:
        raise ValueError(
            f"{table.path} has no column {listed(missing)}. --corrections takes the file that the report "
            f"downloads, with the columns {','.join(COLUMNS + tag)}."
        )
    for row, cells in enumerate(zip(*map(table.cells_or_blanks, (*COLUMNS, "tag")), strict=True)):
        position, name, given, decision, label, queue, tag_name = cells
        if decision or label:
            yield _Line(position, name, given, class_key(decision), label, queue, tag_name, table.where(row))
