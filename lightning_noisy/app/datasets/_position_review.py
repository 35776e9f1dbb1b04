"""Applying a review to sentences or masks: sets of checked labels, and ``corrections.csv``."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import class_key
from lightning_noisy.app.datasets._corrections import OTHER_DATA, RowFinder, correction_columns
from lightning_noisy.app.datasets._position_source import MASKS, SENTENCES, PositionSource
from lightning_noisy.app.formats import TagScheme, check_readable, listed, read_table
from lightning_noisy.audit import COLUMNS, SPOT_CHECK

_DECISIONS = {
    SENTENCES: {"keep": "kept", "accept": "accepted", "change": "changed", "drop": "dropped", "redraw": "to redraw"},
    MASKS: {"keep": "kept", "drop": "dropped", "redraw": "to redraw"},
}
_LEFT_OUT = "Examples that are dropped or to be redrawn are not trained on. Once a mask is redrawn, remove its line."
_NOT_COUNTED = (
    "The spot check does not say which pixels are wrong, so it does not set the noise rate. For that, put the true "
    "mask of every checked picture in a folder, and pass it as --verified."
)
_TOO_LOW = "{:,} sentences of the spot check are to be redrawn, and are not counted, so the noise rate is too low."


class PositionReview(RowFinder):
    """By training row. Files win over columns and folders, and later files over earlier ones.

    Attributes:
        truth: The checked labels.
        verified: The rows among those that were drawn at random.
        left_out: Those that are dropped, or to be redrawn.
        decided: The rows that a file decided.
        lines: The last decision about each row, to be handed on to the next round.
    """

    _source: PositionSource

    def __init__(self, source: PositionSource, paths: Sequence[Path], limited: bool) -> None:
        super().__init__(source, limited)
        self.truth, self.lines = dict[int, Tensor](), dict[Any, list[Any]]()
        self.verified, self.left_out, self.decided = set[int](), set[int](), set[int]()
        self._scheme, self._in_data = TagScheme(source.class_names), list(source.labels)
        for role in (role for role in ("reviewed", "verified") if role in source.truths):
            self._apply_set(role)
        for path in paths:
            self._apply_file(path)
        spot_check = [line[3] for line in self.lines.values() if class_key(line[5]) == SPOT_CHECK]
        if self.left_out:
            source.notes.append(_LEFT_OUT if source.kind == MASKS else _LEFT_OUT.partition(" Once")[0])
        if source.kind == MASKS and spot_check and not self.verified:
            source.notes.append(_NOT_COUNTED)
        elif source.kind == SENTENCES and "redraw" in spot_check:
            source.notes.append(_TOO_LOW.format(spot_check.count("redraw")))

    def is_changed(self, row: int) -> bool:
        return row in self.truth and bool(
            ((self.truth[row] != self._source.labels[row]) & (self.truth[row] >= 0)).any()
        )

    def _apply_set(self, role: str) -> None:
        source = self._source
        if not (own := source.truths[role]):
            raise ValueError(f"--{role} has labels for none of the training examples. Fill in the checked ones.")
        self.truth |= {row: labels.masked_fill(source.labels[row] == NO_LABEL, NO_LABEL) for row, labels in own.items()}
        self.verified |= set(own) if role == "verified" else set()
        changed = sum(map(self.is_changed, own))
        source.notes.append(f"{len(own):,} {role} {source.kind}, of which {changed:,} differ from the given ones.")

    def _apply_file(self, path: Path) -> None:
        check_readable(path)
        table, decisions = read_table(path, COLUMNS[:5]), _DECISIONS[self._source.kind]
        counts, decided = Counter[str](), dict[int, Any]()
        for line, cells in enumerate(zip(*correction_columns(table, False)[:6], strict=True)):
            index, name, given, decision, label, queue = cells
            where, decision = table.where(line), class_key(decision)
            if not decision and not label:
                continue
            if self._source.kind == MASKS and (given or label):
                raise ValueError(f"{where}: a label, {(given or label)[:60]!r}, and the data has masks. {OTHER_DATA}")
            if decision not in decisions:
                raise ValueError(f"{where}: the decision is {decision!r}. Use {', '.join(decisions)}.")
            if (row := self._row(index, name, name, where)) is None:
                counts["skipped for --limit"] += 1
                self.lines[index or name] = list(cells)
                continue
            if decided.setdefault(row, outcome := (decision, label.split() * (decision == "change"))) != outcome:
                raise ValueError(f"{where}: this row was decided differently further up. Remove one of the two.")
            counts[self._decide(row, given, decision, label, queue, where) or decisions[decision]] += 1
        if not decided:
            raise ValueError(f"{path} has no decision about any training row of this data.")
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        self._source.notes.append(f"Corrections from {path.name}: {summary}.")

    def _decide(self, row: int, given: str, decision: str, label: str, queue: str, where: str) -> str | None:
        """Returns what happened, if that is not the decision."""
        source, gone = self._source, decision in ("drop", "redraw")
        at_random, truth = class_key(queue) == SPOT_CHECK, source.labels[row]
        if source.kind == MASKS:
            if decision != "drop" and any(row in source.truths.get(role, ()) for role in ("verified", "reviewed")):
                return "replaced by a checked mask"
        else:
            before = self._tags(row, given, where)
            truth = before if gone else self._tags(row, label or given * (decision == "keep"), where)
            if decision == "keep" and not truth.equal(before):
                raise ValueError(f"{where}: keep, but the label differs from the given one. Write change.")
            if not any(before.equal(own) for own in (self._in_data[row], self.truth.get(row, self._in_data[row]))):
                if decision == "redraw":
                    return "redrawn in the data"
                if not truth.equal(self._in_data[row]):
                    raise ValueError(f"{where}: row {int(source.index[row])} has other tags in the data. {OTHER_DATA}")
                # It has been corrected in the data too. Its mistakes still say how the unchecked tags err.
                source.labels[row] = before
            elif not before.equal(self._in_data[row]):
                given = self._cell(source.labels[row])
        self.decided.add(row)
        if gone:
            self.left_out.add(row)
            self.verified.discard(row)
            self.truth.pop(row, None)
        else:
            self.left_out.discard(row)
            self.truth[row] = truth
            self.verified |= {row} if at_random and source.kind == SENTENCES else set()
            decision = "keep" if not self.is_changed(row) else decision.replace("keep", "change")
        label = "" if gone or source.kind == MASKS else self._cell(truth)
        queue = SPOT_CHECK if row in self.verified else queue
        self.lines[row] = [int(source.index[row]), source.ids[row], given, decision, label, queue]
        return None

    def _tags(self, row: int, cell: str, where: str) -> Tensor:
        """A cell has a tag for each word of the sentence that has one."""
        labels, names = self._in_data[row], self._source.class_names
        cell = re.sub(r"^'(?=[=+@-])", "", cell)
        try:
            tags = list(map(str, json.loads(cell))) if re.match(r'\[\s*"', cell) else cell.split()
        except ValueError:
            raise ValueError(f"{where}: {cell[:60]!r} is not a JSON list. Close its quotes and its bracket.") from None
        if len(tags) != (count := int((labels != NO_LABEL).sum())):
            raise ValueError(
                f"{where}: {len(tags)} tags, and row {int(self._source.index[row])} has {count} tagged words. Give one "
                f"for each. If the file is as the report wrote it: {OTHER_DATA}"
            )
        spread = iter(tags)
        tags = self._scheme.read(["" if own == NO_LABEL else next(spread) for own in labels.tolist()], where)
        numbers = [NO_LABEL if own == NO_LABEL else tag for own, tag in zip(labels.tolist(), tags, strict=True)]
        if unknown := [tag for tag in numbers if tag != NO_LABEL and tag not in names]:
            raise ValueError(f"{where}: the tag {unknown[0]!r} is not one of {listed(names, 30)}.")
        return torch.tensor([tag if isinstance(tag, int) else names.index(tag) for tag in numbers])

    def _cell(self, labels: Tensor) -> str:
        names = self._source.class_names
        tags = [names[own] for own in labels[labels != NO_LABEL].tolist()]
        return json.dumps(tags, ensure_ascii=False) if any(" " in name for name in names) else " ".join(tags)
