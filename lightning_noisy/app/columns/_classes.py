"""Turning labels as people write them into class numbers."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import WHOLE_NUMBER, are_codes, class_key, code_key, group_spellings, place_finder
from lightning_noisy.app.columns._label_cells import split_labels
from lightning_noisy.app.formats import listed

#: A true or test label that no training row carries: known, but impossible to predict.
OTHER_CLASS = -1
_SHEET_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!")


class Classes:
    """The classes among some labels. Spellings that differ only in case or spaces are one class.

    So are 1 and 1.0, unless the labels are codes and ``keep_codes`` is set.
    """

    def __init__(self, labels: Iterable[str], separator: str | None = None, keep_codes: bool = True) -> None:
        self._separator = separator
        if separator:
            labels = (label for cell in labels for label in split_labels(cell, separator))
        written = Counter(labels)
        # A single odd label is a slip.
        codes = keep_codes and are_codes(label for label, count in written.items() if count > 1)
        spellings = group_spellings(written, code_key if codes else class_key)
        words = [key for key in spellings if not WHOLE_NUMBER.fullmatch(key)]
        totals = Counter({key: counts.total() for key, counts in spellings.items()})
        # Under --positive 1, an empty cell has become "not 1".
        strays = [key for key in words if not WHOLE_NUMBER.fullmatch(key.removeprefix("not "))]
        if strays and not codes and len(spellings) > 2 and 10 * sum(totals[key] for key in words) < totals.total():
            raise ValueError(
                f"The labels are class numbers, except for {next(iter(spellings[strays[0]]))!r}. "
                "Correct it, or leave the cell empty for an example with no label."
            )
        if keep_codes and (error := next((label for label in written if label in _SHEET_ERRORS), None)):
            raise ValueError(
                f"Some labels are {error}, a spreadsheet's error. Correct them, or leave the cells empty for no label."
            )
        keys = sorted(spellings, key=lambda key: (0 if words else int(class_key(key)), key))
        self.names = [spellings[key].most_common(1)[0][0] for key in keys]
        self._find = place_finder(self.names)
        self.notes = [
            f"Merged the spellings {', '.join(map(repr, spellings[key]))} into one class."
            for key in keys
            if len(spellings[key]) > 1
        ]
        if len(self.notes) > 10:
            self.notes[10:] = [f"Merged spellings in {len(self.notes) - 10:,} more classes."]

    def encode(self, labels: Sequence[str], where: str) -> Tensor:
        """Class numbers, or with a separator a row of 0 and 1 for each cell. An empty cell means no label."""
        separator = self._separator
        cells = {cell: split_labels(cell, separator) if separator else [cell] for cell in dict.fromkeys(labels)}
        numbers = {name: self._number(name) for names in cells.values() for name in names}
        if OTHER_CLASS in numbers.values() and max(numbers.values()) < 0:
            raise ValueError(
                f"{where} has values such as {list(numbers)[:3]}, none of which is among the training classes "
                f"{self.names[:5]}. Write both the same way."
            )
        if not separator:
            return torch.tensor([numbers[label] for label in labels], dtype=torch.long)
        if unknown := [name for name, number in numbers.items() if number == OTHER_CLASS]:
            self.notes.append(f"{where}: left out {listed(unknown, 3)}, which no training row has.")
        sets = {cell: row for row, cell in enumerate(cells)}
        matrix = torch.zeros(len(sets), len(self.names), dtype=torch.int8)
        for cell, row in sets.items():
            matrix[row, [numbers[name] for name in cells[cell] if numbers[name] >= 0]] = 1
        if "" in sets:
            matrix[sets[""]] = NO_LABEL
        return matrix[[sets[cell] for cell in labels]]

    def _number(self, label: str) -> int:
        if not class_key(label):
            return NO_LABEL
        return OTHER_CLASS if (number := self._find(label)) is None else number
