"""The common form of every tool's export: its items, and the answers about them."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_noisy._spelling import SPLITS, class_key, name_key
from lightning_noisy.app.columns import (
    IN_LISTS,
    Found,
    as_cell,
    cells_of,
    collapsed,
    find_label_separator,
    split_labels,
)
from lightning_noisy.app.formats import Request, Table, listed

_ITEM = "the item's id"


class Answer(NamedTuple):
    """An empty list says that no class applies, which counts only where an item can have several."""

    row: int
    worker: str
    labels: list[str]


@dataclass
class Export:
    """An export as it is, with nothing refused yet, since new data need have no labels.

    Attributes:
        form: The tool's name and what it calls such a file.
        table: All its columns.
        data: The columns that came with the items. The others are bookkeeping, and kept only if they are asked for.
        question: What the tool calls the labels.
        answers: In the order in which they were given.
        items: What the rows of one item share, if an item can have several.
        problem: Why it cannot be trained on, if it cannot.
        prefix: What the tool wrote before the names of ``data``.
        asked_several: Whether the user said that an item can have several labels.
    """

    form: str
    table: Table
    data: list[str]
    question: str = "label"
    answers: list[Answer] = field(default_factory=list)
    items: Sequence[Hashable] | None = None
    problem: str = ""
    prefix: str = ""
    asked_several: bool = False

    @property
    def several(self) -> bool:
        return self.asked_several or any(answer.labels[1:] for answer in self.answers)

    def separated(self, separator: str | None) -> "Export":
        """As ``--label-separator`` asks: each set of labels as one class, or each label split further."""
        if separator is None and not self.several:
            # A custom form may join labels in one string. A comma joins them only if each also occurs alone.
            cells = [label for answer in self.answers for label in answer.labels]
            alone = set(cells)
            cells = [cell for cell in cells if alone.issuperset(split_labels(cell, ","))]
            separator = find_label_separator(cells, str(self.table.path))
        if separator is None:
            return self

        def changed(labels: list[str]) -> list[str]:
            if separator == "none":
                return [" + ".join(sorted(labels))] * bool(labels)
            return [part for label in labels for part in split_labels(label, separator)]

        answers = [Answer(row, worker, changed(labels)) for row, worker, labels in self.answers]
        return replace(self, answers=answers, asked_several=separator != "none")

    def inputs(self, request: Request) -> tuple[Table, Request]:
        """The table without bookkeeping and the tool's prefix, and the request with its columns named likewise."""
        table = self.table

        def short(name: str) -> str:
            bare = name[len(self.prefix) :] if name.lower().startswith(self.prefix.lower()) else name
            return name if bare in table.columns or name_key(bare) == name_key(self.question) else bare

        def shorts(names: Iterable[str]) -> list[str]:
            parts = [part for name in names for part in ([name] if table.find(name) else name.split(","))]
            return [short((table.find(part) or table.find(self.prefix + part) or [part])[0]) for part in parts]

        request = replace(
            request,
            true_label=request.true_label and shorts([request.true_label])[0],
            checked={role: shorts([name])[0] for role, name in request.checked.items()},
            inputs=shorts(request.inputs),
            ignore=shorts(request.ignore),
        )
        asked = {request.true_label, *request.checked.values(), *request.inputs, *request.ignore}
        asked |= set(shorts(request.answers)) if len(shorts(request.answers)) > 1 else set()
        columns = {
            short(name): cells
            for name, cells in table.columns.items()
            if name in self.data or short(name) in asked or _is_split(name, cells)
        }
        notes = [f"Recognised {self.form}.", *table.notes]
        return replace(table, columns=columns, notes=notes, typed=set(map(short, table.typed))), request

    def found(self, table: Table) -> Found:
        """A row of ``table`` for each item, and each annotator's answers as cells."""
        if self.problem or not any(answer.labels for answer in self.answers):
            problem = self.problem or "has no labels. Export it again once some items are labelled"
            raise ValueError(f"{table.path} is {self.form}, and {problem}.")
        places: Sequence[int] = range(len(table.lines))
        if self.items is not None:
            numbers: dict[Hashable, str] = {}
            items = [numbers.setdefault(item, str(len(numbers))) for item in self.items]
            whole = collapsed(table.with_column(_ITEM, items).with_column("", items), [_ITEM], "", [], [], "")
            table = whole.table.without(whole.table.columns.keys() - table.columns.keys())
            places = whole.rows
        several = self.several
        given = [answer for answer in self.answers if answer.labels or several]
        rows = [places[answer.row] for answer in given]
        workers = [answer.worker for answer in given]
        return Found(table, rows, workers, [as_cell(answer.labels, several) for answer in given], self.form)

    def with_labels(self, table: Table, request: Request) -> tuple[Table, Request]:
        """A table with one cell of labels for each item: those that half of its annotators or more chose."""
        found = self.found(table)
        several = self.several
        latest = found.latest()
        chosen: list[list[list[str]]] = [[] for _ in found.table.lines]
        for row, cell in zip(latest.row.tolist(), cells_of(latest), strict=True):
            chosen[row].append(json.loads(cell) if several else [cell])
        cells = []
        for answers in chosen:
            votes = Counter(label for labels in answers for label in labels)
            agreed = [label for label, count in votes.items() if 2 * count >= len(answers)]
            cells.append(as_cell(agreed if several else agreed[:1], several) if answers else "")
        if any(len(answers) > 1 for answers in chosen):
            found.table.notes.append(
                "An item has the labels that half of its annotators or more chose; they are not compared."
            )
        request = replace(request, label=self.question, label_separator=IN_LISTS if several else "none")
        return found.table.with_column(self.question, cells), request

    def by_answer(self, table: Table) -> tuple["Export", Table]:
        """With each answer as an item of its own."""
        silent = set(range(len(table.lines))) - {answer.row for answer in self.answers}
        rows = sorted([*silent, *(answer.row for answer in self.answers)])
        places = (place for place, row in enumerate(rows) if row not in silent)
        ordered = sorted(self.answers, key=lambda answer: answer.row)
        answers = [Answer(place, worker, labels) for place, (_, worker, labels) in zip(places, ordered, strict=True)]
        return replace(self, answers=answers, items=None), table.take(rows)


def regions(kinds: Iterable[str]) -> str:
    """The problem of an export that labels parts of its items."""
    return (
        f"holds {listed(sorted(set(kinds)))}, not classes of whole items. Export a project that classifies them, or "
        "convert it to tagged sentences or masks"
    )


def choose(questions: Sequence[str], request: Request) -> tuple[str, str]:
    """The question that ``--label`` names, or the only one; and the problem, if there is no such question."""
    fitting = [name for name in questions if not request.label or name_key(name) == name_key(request.label)]
    if len(fitting) == 1 or not questions:
        return (fitting or ["label"])[0], ""
    cause = f"has no labels called {request.label!r}" if request.label else "has several sets of labels"
    return "label", f"{cause}. Pass --label with one of: {listed(questions)}"


def _is_split(name: str, cells: list[str]) -> bool:
    return name_key(name) == "split" or all(class_key(cell) in SPLITS for cell in cells)
