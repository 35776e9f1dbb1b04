"""From the answers found in a table to a column of majority labels, and to numbered answers."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np

from lightning_noisy._spelling import NO_ANSWER, SILENCE, class_key, tidy
from lightning_noisy.app.columns._answer_rows import Found
from lightning_noisy.app.columns._label_cells import labels_in, parsed
from lightning_noisy.app.columns._labels import Classes, find_label_separator
from lightning_noisy.app.columns._source import Annotations
from lightning_noisy.app.formats import Request, Table, listed
from lightning_noisy.posterior import Answers

MAJORITY = "the answers"


class TableAnswers:
    """The last answer of each annotator to each row. ``table`` has a row for each item, and a column of majorities."""

    def __init__(self, found: Found, request: Request) -> None:
        path, self.rules = found.table.path, found.rules or request.rules
        if request.positive:
            raise ValueError(f"--positive needs one label per row, and {path} has answers. Pass --answers none.")
        lists = {cell: labels_in(parsed(cell)) for cell in set(found.cells) if request.label_separator != "none"}
        bare = {cell: "".join(own) for cell, own in lists.items() if own is not None and len(own) < 2}
        found = replace(found, cells=[bare.get(cell, cell) for cell in found.cells])
        blank = {cell for cell in set(found.cells) if class_key(cell) in (SILENCE if self.rules else NO_ANSWER)}
        keys = {class_key(cell) for cell in set(found.cells) - blank}
        if {"-1", "0"} <= keys:
            found.table.notes.append("Took -1 for a class. If it means no answer, empty those cells, or pass --rules.")
        if request.label_separator != "none" and (
            request.label_separator or find_label_separator(found.cells, str(path))
        ):
            raise ValueError(
                f"The answers in {path} hold several labels each, and annotators are compared on one. Pass "
                "--label-separator none to take each whole cell as a class, or --answers none."
            )
        given = [
            answer for answer in zip(found.rows, found.workers, found.cells, strict=True) if answer[2] not in blank
        ]
        names = {name: class_key(name) for name in dict.fromkeys(worker for _, worker, _ in given)}
        self._answers = {(row, names[worker]): cell for row, worker, cell in given}
        self._names = {key: tidy(name) or "(no name)" for name, key in reversed(names.items())}
        if not given:
            raise ValueError(
                f"{path} holds no answer: found {found.form}, with empty cells. Name others with --answers."
            )
        kind = ("votes", "rules") if self.rules else ("answers", "annotators")
        self.notes = [f"Found {found.form}: {len(self._answers):,} {kind[0]} from {len(self._names):,} {kind[1]}."]
        if repeats := len(given) - len(self._answers):
            self.notes.append(f"{repeats:,} answers repeat an annotator's earlier one to the same item; kept the last.")
        if blank - {""}:
            self.notes.append(f"Took {listed(sorted(blank - {''}))} for no answer.")
        self.table = self._with_majority(found.table)

    def cells(self, rows: list[int]) -> list[str]:
        wanted = set(rows)
        return [cell for (row, _), cell in self._answers.items() if row in wanted]

    def numbered(self, rows: list[int], classes: Classes) -> Annotations:
        """Those about these rows of the table."""
        places = {row: place for place, row in enumerate(rows)}
        own = [(places[row], worker) for row, worker in self._answers if row in places]
        workers = {key: number for number, key in enumerate(sorted({worker for _, worker in own}))}
        row, worker = np.array([(place, workers[key]) for place, key in own]).T
        labels = classes.encode(self.cells(rows), "The answers").numpy()
        answers = Answers.of(row, worker, labels, len(rows), len(workers), len(classes.names))
        return Annotations(answers, [self._names[key] for key in workers], self.rules or answers.like_rules)

    def _with_majority(self, table: Table) -> Table:
        votes: list[Counter[str]] = [Counter() for _ in table.lines]
        for (row, _), cell in self._answers.items():
            votes[row][class_key(cell)] += 1
        rng = random.Random(0)
        column = [max(sorted(own), key=lambda key: own[key] + rng.random() / 2) if own else "" for own in votes]
        return replace(table, columns=table.columns | {MAJORITY: column})
