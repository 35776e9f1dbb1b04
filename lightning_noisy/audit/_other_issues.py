"""What an audit finds besides wrong labels: copies, rows shared with the test part, and rows that resemble no class."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit.report import Cell, Table

#: A row is listed as resembling no class if its ``outliers`` is above this.
OUTLIER = 0.5
_LISTED_ROWS, _LISTED_GROUPS, _LISTED_VARIANTS = 30, 15, 4

#: From rows, the cells that describe each: its example and id, and its label.
Describe = Callable[[Tensor], list[list[Cell]]]


class OtherIssues(NamedTuple):
    """An audit's fields of these names, and its ``[n]`` or ``[n, tags]`` labels. Each may be missing."""

    duplicates: Tensor | None
    outliers: Tensor | None
    shared_with_test: Tensor | None
    labels: Tensor | None

    def counts(self) -> dict[str, tuple[str, int]]:
        """By its name in ``metrics.json``, the caption and the number of each kind that was found."""
        found = {
            "rows_with_copies": ("Rows that have a copy", _rows(self._copied)),
            "conflicting_groups": ("Groups of copies whose labels conflict", self._conflicting()),
            "shared_with_test": ("Rows shared with the test part", _rows(self.shared_with_test)),
            "outliers": ("Rows that resemble no class", _rows(self._strays)),
        }
        return {name: (caption, len(items)) for name, (caption, items) in found.items() if len(items)}

    def columns(self) -> dict[str, Tensor]:
        """For the table, a value for each row under each kind that was found."""
        kinds = {
            "duplicate_group": (self.duplicates, self._copied),
            "shared_with_test": (self.shared_with_test, self.shared_with_test),
            "outlier": (self._strays, self._strays),
        }
        return {name: values for name, (values, found) in kinds.items() if values is not None and len(_rows(found))}

    def tables(self, describe: Describe) -> list[Table]:
        """For the report. Their size does not grow with the dataset."""
        tables = [self._conflicts_table(describe), self._shared_table(describe), self._outliers_table(describe)]
        return [table for table in tables if table is not None]

    @property
    def _copied(self) -> Tensor | None:
        return None if self.duplicates is None else self.duplicates >= 0

    @property
    def _strays(self) -> Tensor | None:
        return None if self.outliers is None else self.outliers > OUTLIER

    def _conflicting(self) -> Tensor:
        """The groups in which two rows have different labels, the largest first."""
        rows = _rows(self._copied)
        if self.duplicates is None or self.labels is None or not len(rows):
            return rows[:0]
        groups, places, sizes = self.duplicates[rows].unique(return_inverse=True, return_counts=True)
        labels = self.labels[rows].view(len(rows), -1)
        places = places[:, None].expand_as(labels)
        highest = labels.new_full((len(groups), labels.shape[1]), NO_LABEL).scatter_reduce_(0, places, labels, "amax")
        differs = ((labels != NO_LABEL) & (labels != highest.gather(0, places))).any(1)
        conflicting = places[differs, 0].unique()
        return groups[conflicting[sizes[conflicting].argsort(descending=True, stable=True)]]

    def _conflicts_table(self, describe: Describe) -> Table | None:
        if self.duplicates is None or self.labels is None or not len(groups := self._conflicting()):
            return None
        lines = []
        for group in groups[:_LISTED_GROUPS].tolist():
            rows = _rows(self.duplicates == group)
            labels = self.labels[rows].view(len(rows), -1)
            labelled = (labels != NO_LABEL).any(1)
            _, variants, sizes = labels[labelled].unique(dim=0, return_inverse=True, return_counts=True)
            for place, variant in enumerate(sizes.argsort(descending=True, stable=True)[:_LISTED_VARIANTS]):
                (cells,) = describe(rows[labelled][variants == variant][:1])
                lines.append([Cell("" if place else group, "heading"), *cells, Cell.of_count(int(sizes[variant]))])
        introduction = (
            "Each group holds copies or near copies of one example, under different labels. One row is shown for each "
            f"label. {_listed(len(groups), _LISTED_GROUPS, 'largest')}"
        )
        columns = ["Group", "Example", "Label", "Rows"]
        return Table("conflicts", "Copies whose labels conflict", introduction, columns, lines)

    def _shared_table(self, describe: Describe) -> Table | None:
        if not len(rows := _rows(self.shared_with_test)):
            return None
        introduction = (
            "These training rows have a copy or a near copy among the test rows, so test scores flatter a model that "
            f"has learned them by heart. {_listed(len(rows), _LISTED_ROWS, 'first')}"
        )
        lines = describe(rows[:_LISTED_ROWS])
        return Table("shared", "Rows shared with the test part", introduction, ["Example", "Label"], lines)

    def _outliers_table(self, describe: Describe) -> Table | None:
        if self.outliers is None or not len(rows := _rows(self._strays)):
            return None
        introduction = (
            "These are far from the examples of every class. They may be broken or out of place, and then no label "
            f"fits them. {_listed(len(rows), _LISTED_ROWS, 'farthest')}"
        )
        lines = describe(rows[self.outliers[rows].argsort(descending=True, stable=True)[:_LISTED_ROWS]])
        return Table("outliers", "Rows that resemble no class", introduction, ["Example", "Label"], lines)


def _rows(marks: Tensor | None) -> Tensor:
    return torch.zeros(0, dtype=torch.long) if marks is None else marks.nonzero()[:, 0]


def _listed(count: int, most: int, order: str) -> str:
    return f"These are the {order} {most} of {count:,}; the audit's CSV file marks them all." * (count > most)
