"""Applying a review: sets of checked labels, and files of corrections."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.columns import OTHER_CLASS
from lightning_noisy.app.datasets._corrections_file import LEAVING_OUT, OUTCOMES, Line, read_decisions
from lightning_noisy.app.datasets._mask_cells import AtSize, MaskCells, pack_mask
from lightning_noisy.app.datasets._row_finder import AGAIN, OTHER_DATA, RowFinder, id_of
from lightning_noisy.app.datasets._saved_names import SavedNames
from lightning_noisy.app.datasets._source import MASKS, ROWS, SENTENCES, Review, Source, blank_like, labelled_rows
from lightning_noisy.app.formats import TagScheme, listed
from lightning_noisy.audit import COLUMNS, SPOT_CHECK, class_cells, sample_turns

_SUSPICIOUSLY_MANY = 100
_IF_CHANGED = f"If a spreadsheet has changed or emptied the cell: {AGAIN}."
_OTHER = f"{OTHER_DATA} {_IF_CHANGED}"
# The level at which rows that were chosen in another way may be taken for the spot check.
_BY_CHANCE = 0.001


def apply_review(source: Source, paths: Sequence[Path], limited: bool, at_size: AtSize | None = None) -> None:
    """Change the source's labels, and record the review in it. Files win over columns, and later files over earlier.

    Args:
        source: Changed in place; its file is not.
        paths: The files of decisions.
        limited: Whether the source is only part of its file, so that a decision may be about a row that is not there.
        at_size: For masks that were reviewed at another size.
    """
    if source.kind == ROWS:
        reader: _Reader = _RowReader(source)
    else:
        reader = _SentenceReader(source) if source.kind == SENTENCES else _MaskReader(source, at_size)
    for role in sorted(source.checked):
        reader.apply_checked(role)
    for path in paths:
        reader.apply_file(path, limited)
    reader.finish()
    source.review = reader.review


def position_cell(source: Source, labels: Tensor) -> str:
    """A sentence's tags or a mask, as a cell of the corrections. It is empty if nothing has a label."""
    if (labels == NO_LABEL).all():
        return ""
    if source.kind == MASKS:
        return pack_mask(source, labels)
    names = source.class_names
    tags = [names[number] for number in labels.tolist() if number != NO_LABEL]
    has_spaces = any(" " in name for name in names)
    return json.dumps(tags, ensure_ascii=False, separators=(",", ":")) if has_spaces else " ".join(tags)


class _Reader:
    """What reviews of every kind of label share. A subclass says how its labels are written in a cell.

    An ``entry`` indexes the labels: it is a row, or a row and a tag. A label is the ``tolist()`` of what stands there.
    """

    decisions: tuple[str, ...]

    def __init__(self, source: Source) -> None:
        self.source = source
        self.in_data = labels = source.train.labels
        none = torch.zeros(labels.shape if source.kind == ROWS else len(labels), dtype=torch.bool)
        copy: Any = torch.clone if source.kind == ROWS else list
        self.review = Review(copy(labels), blank_like(labels), none, none.clone())
        source.train.labels = copy(labels)

    def parse(self, cell: str, entry: Any, line: Line) -> Any:
        """The label that a cell names, or ``None`` if it names none."""
        raise NotImplementedError

    def spell(self, label: Any) -> str:
        """The reverse of :meth:`parse`."""
        raise NotImplementedError

    def apply_checked(self, role: str) -> None:
        """Take the labels of ``--verified`` or ``--reviewed``."""
        raise NotImplementedError

    def entry(self, row: int, line: Line) -> Any:
        return row

    def parse_given(self, entry: Any, line: Line) -> Any:
        return self.parse(line.given, entry, line)

    def completed(self, row: int, line: Line) -> Line:
        """With what the data says of any cell that may be empty."""
        return line

    def superseded(self, entry: Any, line: Line) -> str | None:
        """What has overtaken this decision, if anything has."""
        return None

    def finish(self) -> None:
        """Once all has been applied."""

    def apply_file(self, path: Path, limited: bool) -> None:
        self.apply_lines(path, read_decisions(path, self.source.multi_label), limited)

    def apply_lines(self, path: Path, lines: Sequence[Line], limited: bool) -> None:
        source, review = self.source, self.review
        finder = RowFinder(source, limited, [line.id for line in lines])
        decided: dict[Any, Any] = {}
        counts: Counter[str] = Counter()
        skipped = "skipped for --limit"
        for line in lines:
            if line.decision not in self.decisions:
                raise ValueError(f"{line.where}: the decision is {line.decision!r}. Use {', '.join(self.decisions)}.")
            row = finder.find(line.position, line.id, line.given, line.label, line.where)
            if row is None:
                counts[skipped] += 1
                review.lines[line.position or line.id, line.tag] = list(line[: len(COLUMNS) + source.multi_label])
                continue
            line = self.completed(row, line)
            entry = self.entry(row, line)
            if outcome := self.superseded(entry, line):
                counts[outcome] += 1
                continue
            label = self._decide(row, entry, line)
            is_repeated = entry in decided
            if decided.setdefault(entry, label) != label:
                raise ValueError(f"{line.where}: this row was decided differently further up. Remove one of the two.")
            is_kept = label != blank_like(self.in_data[entry]).tolist()
            counts["redrawn" if is_kept and line.decision == "redraw" else OUTCOMES[line.decision]] += not is_repeated
            # Only a blind answer measures the rate, also if it is repeated with the label showing.
            stands = bool(review.verified[entry].all()) and (is_repeated or label == review.truth[entry].tolist())
            review.verified[entry] = (stands or line.queue == SPOT_CHECK) and (is_kept or source.kind == ROWS)
            review.lines[entry] = self._handed_on(row, entry, line, label)
        if counts.total() == counts[skipped]:
            raise ValueError(f"{path} has no decision about any training row of this data.")
        for entry, label in decided.items():
            source.train.labels[entry] = review.truth[entry] = self.in_data[entry].new_tensor(label)
            review.corrected[entry] = True
        summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if count)
        source.notes.append(f"Corrections from {path.name}: {summary}.")
        if not source.multi_label and not any(line.queue for line in lines):
            self._without_queues(path, set(decided))
        if counts["accepted"] == counts.total() >= _SUSPICIOUSLY_MANY:
            source.notes.append(
                "Every suggestion was accepted. They are the model's guesses: if accepted unread, they teach it its "
                "own mistakes and hide them from the estimate. A spot check will show."
            )

    def _without_queues(self, path: Path, decided: set[int]) -> None:
        """Refuse a file that has lost its spot check, which shows in that it has the first rows that would be drawn."""
        rows = sample_turns(len(self.source.index)).argsort()
        order = rows[labelled_rows(self.in_data)[rows]].tolist()
        chance = 1.0
        for drawn, row in enumerate(order):
            if row not in decided:
                break
            chance *= (len(decided) - drawn) / (len(order) - drawn)
        if chance < _BY_CHANCE:
            raise ValueError(
                f"{path} has answers of the spot check, and has lost the column queue, which says which they are. "
                f"{AGAIN}; or add that column, with '{SPOT_CHECK}' in those lines and 'suspects' in the others."
            )
        self.source.notes.append(
            f"No line of {path.name} names its queue, so none counts as checked at random. Those of the spot check "
            f"need '{SPOT_CHECK}' in a column queue."
        )

    def _decide(self, row: int, entry: Any, line: Line) -> Any:
        """The label that the line leaves, once the line has been checked against the data."""
        blank = blank_like(self.in_data[entry]).tolist()
        before = self.parse_given(entry, line)
        if line.decision == "drop" and line.label not in ("", line.given):
            note = "A line that says drop has a new label, which was not used. To use it, write change."
            if note not in self.source.notes:
                self.source.notes.append(note)
        if line.decision in LEAVING_OUT:
            after = blank
        elif line.decision == "keep" and line.label in ("", line.given):
            after = before
        else:
            after = self.parse(line.label, entry, line)
        # A majority changes with the answers, so there the line may be about any class.
        if before is None or not (self.is_current(entry, before) or self.source.annotations):
            if before is None or after != self.in_data[entry].tolist():
                in_data = self.spell(self.in_data[entry].tolist())
                state = f"is {in_data!r:.80}" if in_data else "has no label"
                position = int(self.source.index[row])
                raise ValueError(f"{line.where}: row {position} {state} in the data, not {line.given!r:.80}. {_OTHER}")
            # It has been corrected in the data too. Its mistake still says how the unchecked labels err.
            self.review.given[entry] = self.in_data[entry].new_tensor(before)
        if line.decision in LEAVING_OUT:
            return blank
        if after is None or after == blank:
            names = ["0", "1"] if self.source.multi_label else self.source.class_names
            raise ValueError(f"{line.where}: the label {line.label!r} is not one of {listed(names, 30)}. {_IF_CHANGED}")
        if line.decision == "keep" and after != before and after != self.in_data[entry].tolist():
            raise ValueError(
                f"{line.where}: keep, but the label is {line.label!r} and was {line.given!r}. Write change."
            )
        return after

    def is_current(self, entry: Any, label: Any) -> bool:
        """Whether the entry has this label in the data, or has got it from an earlier part of the review."""
        return label in (self.in_data[entry].tolist(), self.source.train.labels[entry].tolist())

    def _handed_on(self, row: int, entry: Any, line: Line, label: Any) -> list[Any]:
        """The line as the next report hands it on: about the label as it was first given."""
        given = self.review.given[entry].tolist()
        decision = line.decision
        if decision not in LEAVING_OUT:
            decision = "keep" if label == given else decision.replace("keep", "change")
        queue = SPOT_CHECK if self.review.verified[entry] else line.queue
        cells = self.spell(given), decision, self.spell(label)
        return [int(self.source.index[row]), id_of(self.source, row), *cells, queue]


class _RowReader(_Reader):
    """A class for each row. With several labels a row, the classes of each are 0 and 1."""

    decisions = ("accept", "keep", "change", "drop")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._cells = class_cells(source.class_names)
        self._dropped: set[int] = set()

    def apply_lines(self, path: Path, lines: Sequence[Line], limited: bool) -> None:
        cells = (cell for line in lines for cell in (line.given, line.label, line.tag))
        self._classes = SavedNames(self.source.class_names, cells)
        self._labels = SavedNames("01") if self.source.multi_label else self._classes
        super().apply_lines(path, lines, limited)

    def parse(self, cell: str, entry: Any, line: Line) -> int | None:
        return self._only(self._labels.find(cell), cell, line) if cell else NO_LABEL

    def parse_given(self, entry: Any, line: Line) -> int | None:
        current = [label for label in self._labels.find(line.given) if self.is_current(entry, label)]
        return current[0] if current else super().parse_given(entry, line)

    def _only(self, found: list[int], cell: str, line: Line) -> int | None:
        if len(names := dict.fromkeys(self.source.class_names[number] for number in found)) > 1:
            raise ValueError(
                f"{line.where}: {cell!r} may be any of {listed(names)}, which a spreadsheet saves alike. Write the "
                f"class after an apostrophe, as in '{next(iter(names))}, which is taken as it is."
            )
        return found[-1] if found else None

    def spell(self, label: int) -> str:
        return "" if label == NO_LABEL else str(label) if self.source.multi_label else self._cells[label]

    def entry(self, row: int, line: Line) -> Any:
        if not self.source.multi_label or line.decision == "drop":
            return row
        if (tag := self._only(self._classes.find(line.tag), line.tag, line)) is None:
            names = listed(self.source.class_names, 30)
            raise ValueError(f"{line.where}: the tag {line.tag!r} is not one of {names}. {_IF_CHANGED}")
        return row, tag

    def _decide(self, row: int, entry: Any, line: Line) -> Any:
        if self.source.multi_label and entry == row:
            self._dropped.add(row)
            return blank_like(self.in_data[row]).tolist()
        return super()._decide(row, entry, line)

    def _handed_on(self, row: int, entry: Any, line: Line, label: Any) -> list[Any]:
        if not self.source.multi_label:
            return super()._handed_on(row, entry, line, label)
        if entry == row:
            return [int(self.source.index[row]), id_of(self.source, row), line.given, "drop", "", line.queue, line.tag]
        return [*super()._handed_on(row, entry, line, label), self._cells[entry[1]]]

    def finish(self) -> None:
        # With several labels, a drop is of the whole example, whatever other lines say about its tags.
        rows = sorted(self._dropped)
        self.source.train.labels[rows] = self.review.truth[rows] = NO_LABEL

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
    """A label for each word or pixel.

    What cannot be edited on the page is redrawn in the data. Such a line has the labels as they were first given, and
    in ``label`` those that the reviewer saw, if they were others. It is settled once the data differs from the latter.
    """

    def spell(self, label: Any) -> str:
        return position_cell(self.source, torch.tensor(label))

    def completed(self, row: int, line: Line) -> Line:
        return line if line.given else line._replace(given=position_cell(self.source, self.in_data[row]))

    def _decide(self, row: int, entry: int, line: Line) -> Any:
        if line.decision != "redraw":
            return super()._decide(row, entry, line)
        self.review.given[row] = self.in_data[row].new_tensor(self.parse_given(row, line))
        is_waiting = self.is_current(row, self.parse(line.label or line.given, row, line))
        return (blank_like(self.in_data[row]) if is_waiting else self.in_data[row]).tolist()

    def _handed_on(self, row: int, entry: int, line: Line, label: Any) -> list[Any]:
        if line.decision != "redraw" and self.source.kind != MASKS:
            return super()._handed_on(row, entry, line, label)
        queue = SPOT_CHECK if self.review.verified[row] else line.queue
        return [int(self.source.index[row]), id_of(self.source, row), line.given, line.decision, line.label, queue]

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

    def finish(self) -> None:
        source, labelled = self.source, self.source.train.labelled
        lines = {row: line for row, line in self.review.lines.items() if isinstance(row, int)}
        if not (waiting := [line for row, line in lines.items() if line[3] == "redraw" and not labelled[row]]):
            return
        source.notes.append(
            f"{len(waiting):,} {source.kind} are still to be redrawn, and are not trained on: "
            f"{listed((line[1] for line in waiting), 5)}. Correct each in the data; if it is right by now, change its "
            "decision to keep."
        )
        if count := sum(line[-1] == SPOT_CHECK for line in waiting):
            source.notes.append(f"{count:,} of those are in the spot check, {self._without_some_answers(list(lines))}.")

    def _without_some_answers(self, rows: list[int]) -> str:
        """What follows for the spot check among these decided rows."""
        return "and are not counted, so the noise rate is too low"


class _SentenceReader(_PositionReader):
    """A cell has a tag for each word of the sentence that has one, between spaces or as a JSON list."""

    decisions = ("keep", "accept", "change", "drop", "redraw")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._scheme = TagScheme(source.class_names)

    def parse(self, cell: str, entry: int, line: Line) -> list[int]:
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


class _MaskReader(_PositionReader):
    decisions = ("keep", "drop", "redraw")

    def __init__(self, source: Source, at_size: AtSize | None) -> None:
        self._cells = MaskCells(source, at_size)
        super().__init__(source)

    def parse(self, cell: str, entry: int, line: Line) -> Any:
        return self._cells.read(cell, entry, line.where).tolist()

    def completed(self, row: int, line: Line) -> Line:
        if not line.given and line.queue == SPOT_CHECK and "verified" not in self.source.checked:
            # Nothing says what the wrong masks of this spot check were, and the kept ones alone would look perfect.
            line = line._replace(queue="")
        return super().completed(row, line)

    def superseded(self, entry: int, line: Line) -> str | None:
        if line.decision == "drop" or all((masks[entry] == NO_LABEL).all() for masks in self.source.checked.values()):
            return None
        self.review.given[entry] = self._cells.read(line.given, entry, line.where)
        return "replaced by a checked mask"

    def _decide(self, row: int, entry: int, line: Line) -> Any:
        if line.decision == "drop":
            return blank_like(self.in_data[row]).tolist()
        if line.decision == "keep" and not self.is_current(row, self.parse(line.label or line.given, row, line)):
            raise ValueError(
                f"{line.where}: the mask of {id_of(self.source, row)} was kept, and has changed since. If it was "
                "corrected, change the decision to redraw. Otherwise these corrections belong to other data."
            )
        return super()._decide(row, entry, line)

    def _without_some_answers(self, rows: list[int]) -> str:
        self.review.verified[rows] = False
        return "which measures the noise only once they are redrawn: the others alone would look too good"
