"""Turning labels as people write them into class numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import WHOLE_NUMBER, class_key, group_spellings
from lightning_noisy.app.columns._label_cells import IN_LISTS, labels_in, parsed
from lightning_noisy.app.columns._source import OTHER_CLASS, Source
from lightning_noisy.app.formats import listed


def split_labels(cell: str, separator: str) -> list[str]:
    """The labels in ``a;b`` or ``['a', 'b']``."""
    if separator == IN_LISTS and isinstance(value := parsed(cell), list) and (labels := labels_in(value)):
        return labels
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        parts = (re.sub(r"""^(['"])(.*)\1$""", r"\2", part.strip()) for part in cell[1:-1].split(separator))
        return [part for part in parts if part]
    return [part.strip() for part in cell.split(separator) if part.strip()]


def find_label_separator(cells: Sequence[str], where: str) -> str | None:
    """What joins several labels in a cell, if anything does. ``Food, drink`` alone is one class."""
    counts = Counter(cell for cell in cells if cell)
    if counts and all(cell[0] + cell[-1] == "[]" for cell in counts):
        return "," if any(len(split_labels(cell, ",")) > 1 for cell in counts) else None
    for separator in ";|,#":
        groups = {cell: set(map(class_key, split_labels(cell, separator))) for cell in counts}
        joined = [cell for cell, keys in groups.items() if len(keys) > 1 and not WHOLE_NUMBER.fullmatch(cell)]
        sets_with_key = Counter(key for keys in set(map(frozenset, groups.values())) for key in keys)
        parts = {key for cell in joined for key in groups[cell]}
        if not joined or 2 * sum(sets_with_key[key] > 1 for key in parts) <= len(parts):
            continue
        # FOOD#PRICE is one class, unless its parts are also labels on their own.
        if separator == "#" and 2 * len(parts & set(map(class_key, counts))) <= len(parts):
            continue
        if 50 * sum(counts[cell] for cell in joined) < counts.total():
            raise ValueError(
                f"{where} has several labels in a few cells only, such as {joined[0]!r}. Correct those, or pass "
                f"--label-separator '{separator}' if a row can have several, or --label-separator none."
            )
        return separator
    return None


class Classes:
    """The classes among some labels. Spellings that differ only in case or spaces are one class."""

    def __init__(self, labels: Iterable[str], separator: str | None = None) -> None:
        self._separator = separator
        if separator:
            labels = (label for cell in labels for label in split_labels(cell, separator))
        spellings = group_spellings(Counter(labels))
        words = [key for key in spellings if not WHOLE_NUMBER.fullmatch(key)]
        totals = Counter({key: counts.total() for key, counts in spellings.items()})
        # Under --positive 1, an empty cell has become "not 1".
        strays = [key for key in words if not WHOLE_NUMBER.fullmatch(key.removeprefix("not "))]
        if strays and len(spellings) > 2 and 10 * sum(totals[key] for key in words) < totals.total():
            raise ValueError(
                f"The labels are class numbers, except for {next(iter(spellings[strays[0]]))!r}. "
                "Correct it, or leave the cell empty for an example with no label."
            )
        keys = sorted(spellings, key=lambda key: (0 if words else int(key), key))
        self._numbers = {key: number for number, key in enumerate(keys)} | {"": NO_LABEL}
        self.names = [spellings[key].most_common(1)[0][0] for key in keys]
        self.notes = [
            f"Merged the spellings {', '.join(map(repr, spellings[key]))} into one class."
            for key in keys
            if len(spellings[key]) > 1
        ]
        self.notes[10:] = [f"Merged spellings in {len(self.notes) - 10:,} more classes."] * (len(self.notes) > 10)

    def encode(self, labels: Sequence[str], where: str) -> Tensor:
        """Class numbers, or with a separator a row of 0 and 1 for each cell. An empty cell means no label."""
        separator = self._separator
        cells = {cell: split_labels(cell, separator) if separator else [cell] for cell in dict.fromkeys(labels)}
        numbers = {name: self._numbers.get(class_key(name), OTHER_CLASS) for own in cells.values() for name in own}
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


def keep_positive(source: Source, name: str) -> None:
    """Leave two classes: 1 for rows with this label, and 0 for all others."""
    keys = [class_key(known) for known in source.class_names]
    if source.multi_label or class_key(name) not in keys:
        raise ValueError(f"--positive must be a class of single-label data: {source.class_names[:20]}; got {name!r}.")
    number = keys.index(class_key(name))
    source.train.labels = (source.train.labels == number).long()
    for rows in filter(None, (source.validation, source.test)):
        rows.labels = torch.where(rows.labelled, rows.labels == number, NO_LABEL)
    if (truth := source.true_labels) is not None:
        source.true_labels = torch.where(truth != NO_LABEL, truth == number, NO_LABEL)
    source.checked = {
        role: torch.where(own != NO_LABEL, own == number, NO_LABEL) for role, own in source.checked.items()
    }
    name = source.class_names[number]
    source.class_names = [source.class_names[1 - number] if len(keys) == 2 else f"not {name}", name]
    source.notes.append(f"Rows labelled {name} are positive; all the others count as {source.class_names[0]}.")
