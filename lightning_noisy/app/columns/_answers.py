"""From the answers found in a table to a column of majority labels, and to numbered answers."""

import random
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_noisy._spelling import NO_ANSWER, SILENCE, class_key, key_among, tidy
from lightning_noisy.app.columns._classes import Classes
from lightning_noisy.app.columns._label_cells import find_label_separator, labels_by_cell
from lightning_noisy.app.formats import Request, Table, listed
from lightning_noisy.audit import GivenAnswers
from lightning_noisy.posterior import Answers

MAJORITY = "the answers"


@dataclass
class Found:
    """A table with a row for each item, and for each answer its row there, its annotator and its cell.

    ``form`` says how the answers were laid out, and ``rules`` whether they are the votes of labelling rules.
    """

    table: Table
    rows: list[int]
    workers: list[str]
    cells: list[str]
    form: str
    rules: bool = False

    def latest(self, blank: Collection[str] = ()) -> GivenAnswers:
        """Each annotator's last answer to each item, without the ``blank`` cells. Its labels are the cells."""
        keys = {name: class_key(name) for name in dict.fromkeys(self.workers)}
        first_names = {key: tidy(name) or "(no name)" for name, key in reversed(keys.items())}
        every = pd.DataFrame({"row": self.rows, "worker": [keys[name] for name in self.workers], "cell": self.cells})
        given = every[~every.cell.isin(blank)]
        last = given.drop_duplicates(["row", "worker"], keep="last")
        if repeats := len(given) - len(last):
            self.table.notes.append(
                f"{repeats:,} answers repeat an annotator's earlier one to the same item; kept the last."
            )
        worker, worker_keys = pd.factorize(last.worker, sort=True)
        label, cells = pd.factorize(last.cell)
        return GivenAnswers(last.row.to_numpy(), worker, label, [first_names[key] for key in worker_keys], list(cells))


class Annotations(NamedTuple):
    """Several annotators' answers about the training rows, their names, and whether they are rules."""

    answers: Answers
    workers: list[str]
    rules: bool


class TableAnswers:
    """The answers about a table's items. ``table`` has a row for each item, and a column of majorities."""

    def __init__(self, found: Found, request: Request) -> None:
        path = found.table.path
        self.rules = found.rules or request.rules
        if request.positive:
            raise ValueError(f"--positive needs one label per row, and {path} has answers. Pass --answers none.")
        if request.label_separator != "none":
            lists = labels_by_cell(found.cells)
            bare = {cell: "".join(labels) for cell, labels in lists.items() if labels is not None and len(labels) < 2}
            found = replace(found, cells=[bare.get(cell, cell) for cell in found.cells])
            if request.label_separator or find_label_separator(found.cells, str(path)):
                raise ValueError(
                    f"The answers in {path} hold several labels each, and annotators are compared on one. Pass "
                    "--label-separator none to take each whole cell as a class, or --answers none."
                )
        blank = {cell for cell in set(found.cells) if class_key(cell) in (SILENCE if self.rules else NO_ANSWER)}
        if not (filled := set(found.cells) - blank):
            raise ValueError(
                f"{path} holds no answer: found {found.form}, with empty cells. Name others with --answers."
            )
        if {"-1", "0"} <= set(map(class_key, filled)):
            found.table.notes.append("Took -1 for a class. If it means no answer, empty those cells, or pass --rules.")
        self._key = key_among(filled) if request.inspect_values else class_key
        self._given = given = found.latest(blank)
        answers, annotators = ("votes", "rules") if self.rules else ("answers", "annotators")
        self.notes = [f"Found {found.form}: {len(given.row):,} {answers} from {len(given.workers):,} {annotators}."]
        if blank - {""}:
            self.notes.append(f"Took {listed(sorted(blank - {''}))} for no answer.")
        self.table = found.table.with_column(MAJORITY, self._majority(len(found.table.lines)))

    def cells(self, rows: list[int]) -> list[str]:
        """The answers about these rows of the table, as they were written."""
        return cells_of(self._given, np.isin(self._given.row, rows))

    def numbered(self, rows: list[int], classes: Classes) -> Annotations:
        """The same answers as numbers, with the annotators who gave any."""
        given = self._given.of_rows(np.array(rows))
        active, worker = np.unique(given.worker, return_inverse=True)
        labels = classes.encode(cells_of(given), "The answers").numpy()
        answers = Answers.of(given.row, worker, labels, len(rows), len(active), len(classes.names))
        return Annotations(answers, [given.workers[number] for number in active], self.rules or answers.like_rules)

    def _majority(self, size: int) -> list[str]:
        """Each row's commonest answer. Ties are broken at random."""
        votes: list[Counter[str]] = [Counter() for _ in range(size)]
        for row, cell in zip(self._given.row.tolist(), cells_of(self._given), strict=True):
            votes[row][self._key(cell)] += 1
        rng = random.Random(0)
        return [max(sorted(counts), key=lambda key: counts[key] + rng.random() / 2, default="") for counts in votes]


def cells_of(given: GivenAnswers, chosen: np.ndarray | slice = slice(None)) -> list[str]:
    """The cell of each answer."""
    return [str(given.labels[label]) for label in given.label[chosen].tolist()]
