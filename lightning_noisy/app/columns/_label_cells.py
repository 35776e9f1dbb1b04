"""Cells of labels that are not classes as they stand: several labels, lists, Label Studio's choices, and -1."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_noisy._spelling import WHOLE_NUMBER, class_key, minus_one_is_class
from lightning_noisy.app.columns._sample import Sample, numbered
from lightning_noisy.app.formats import Table, is_number
from lightning_noisy.estimation import stands_apart

#: The separator of a column whose cells are lists.
IN_LISTS = ","
#: The keys of an object that marks a span or a region, and not a class.
PLACES = {"start", "start_offset", "startOffset", "x", "points", "rle", "bbox", "xmin"}
_VALUE = r"""(?:'[^']*'|"[^"]*"|-?\d+)"""
_PRINTED_ARRAY = re.compile(rf"\[\s*{_VALUE}(\s+{_VALUE})+\]")


def parsed(cell: str) -> Any:
    """The list or object that JSON, Python or NumPy wrote, or else the cell."""
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return cell
    text = f"[{','.join(re.findall(_VALUE, cell))}]" if _PRINTED_ARRAY.fullmatch(cell) else cell
    for parse in (json.loads, ast.literal_eval):
        try:
            return value if isinstance(value := parse(text), list | dict) else cell
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def labels_in(value: Any) -> list[str] | None:
    """The labels in a parsed cell, or ``None`` if it holds something else, such as a span or a box."""
    if isinstance(value, dict):
        if value.keys() & PLACES:
            return None
        if isinstance(paths := value.get("taxonomy", value.get("choices")), list):
            return [" > ".join(map(str, path)) if isinstance(path, list) else str(path) for path in paths]
        return next((labels_in(value[key]) for key in ("choices", "rating") if key in value), None)
    if not isinstance(value, list):
        return [] if value is None or not str(value).strip() else [str(value)]
    parts = [None if isinstance(entry, list) else labels_in(entry) for entry in value]
    return None if None in parts else [*dict.fromkeys(label for part in parts for label in part or ())]


def labels_by_cell(cells: Iterable[str]) -> dict[str, list[str] | None]:
    """The labels in each different cell, which may be a list or an object."""
    return {cell: labels_in(parsed(cell)) for cell in set(cells)}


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


def as_cell(labels: Sequence[str] | None, several: bool) -> str:
    """Labels as a cell. If rows have ``several``, ``[]`` says that no class applies. An empty cell is unlabelled."""
    return "" if labels is None else json.dumps(list(labels), ensure_ascii=False) if several else "".join(labels)


def unwrap_lists(table: Table, label: str, others: Collection[str]) -> bool:
    """Whether some rows have a list of several labels. If none has, each list in these columns becomes its label."""
    values = {cell: parsed(cell) for cell in dict.fromkeys(table.columns[label])}
    lists = {cell: labels_in(value) for cell, value in values.items() if not isinstance(value, str)}
    if odd := next((cell for cell, labels in lists.items() if labels is None), None):
        raise ValueError(
            f"{table.where(table.columns[label].index(odd))}: {label} holds {odd:.80}, which looks like spans, boxes "
            "or polygons and not like classes. Name a column with a class for each whole row with --label, or pass "
            "--label-separator none to take each cell as it is."
        )
    # Beside intervals such as (5,10], the cell [0,5] is an interval too, and not a list.
    if any(cell[:1] + cell[-1:] in ("(]", "[)") for cell in values):
        return False
    several = any(len(labels or ()) > 1 for labels in lists.values())
    for name in [label, *others] if lists else []:
        cells = {
            cell: as_cell(labels, several)
            for cell, labels in labels_by_cell(table.columns[name]).items()
            if cell and labels is not None and (several or len(labels) < 2)
        }
        table.columns[name] = [cells.get(cell, cell) for cell in table.columns[name]]
    if several and (count := table.columns[label].count("[]")):
        table.notes.append(f"Took [] in {count:,} rows for none of the classes. For no label, empty those cells.")
    elif [] in lists.values():
        table.notes.append(f"Took [] in {label} for no label.")
    return several


def settle_minus_one(
    table: Table, label: str, others: Collection[str], splits: Mapping[str, list[int]], inputs: Mapping[str, str]
) -> None:
    """Empty the cells of -1 where it means no label, as for Hugging Face and scikit-learn, and say how it was read.

    ``inputs`` are the kinds of the columns that may show it to be a class, beside other numbers.
    """
    cells = table.columns[label]
    keys = {class_key(cell) for cell in set(cells)} - {""}
    if "-1" not in keys:
        return
    in_splits = [{class_key(cells[row]) for row in rows} - {""} for rows in splits.values() if len(rows) >= 5]
    # A split that -1 fills has had its labels withheld.
    is_withheld = len(keys) > 2 and {"-1"} in in_splits
    inputs = inputs if all(map(is_number, keys)) else {}
    if not is_withheld and (minus_one_is_class(keys) or _minus_one_stands_apart(table, cells, inputs)):
        table.notes.append(f"Took -1 in {label} for a class. If it means no label, empty those cells.")
        return
    for name in [label, *others]:
        table.columns[name] = ["" if class_key(cell) == "-1" else cell for cell in table.columns[name]]
    table.notes.append(
        f"Took -1 in {label} for no label, in {table.columns[label].count('') - cells.count(''):,} rows. If it is a "
        "class, pass --label-separator none, which takes each cell as it is."
    )


def _minus_one_stands_apart(table: Table, cells: list[str], inputs: Mapping[str, str]) -> bool:
    if not inputs or "pictures" in inputs.values():
        return False

    def inputs_of(rows: np.ndarray) -> Any:
        return Sample(table, inputs, rows.tolist()).matrix(list(inputs))

    labels = numbered(cells, [""])
    return stands_apart(inputs_of, labels, labels[next(i for i, cell in enumerate(cells) if class_key(cell) == "-1")])
