"""Cells of labels that are not classes as they stand: lists, Label Studio's choices, and -1."""

import ast
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lightning_noisy._spelling import WHOLE_NUMBER, class_key
from lightning_noisy.app.formats import Table

#: The separator of a column whose cells are lists.
IN_LISTS = ","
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
    """``None`` if the value is something else, such as a span or a box."""
    if isinstance(value, dict):
        if value.keys() & PLACES:
            return None
        if isinstance(paths := value.get("taxonomy"), list):
            return [" > ".join(map(str, path)) if isinstance(path, list) else str(path) for path in paths]
        return labels_in(value[key]) if (key := next((k for k in ("choices", "rating") if k in value), "")) else None
    if not isinstance(value, list):
        return [] if value is None or not str(value).strip() else [str(value)]
    parts = [None if isinstance(own, list) else labels_in(own) for own in value]
    return None if None in parts else [*dict.fromkeys(label for part in parts for label in part or ())]


def as_cell(labels: Sequence[str] | None, several: bool) -> str:
    """With several labels a row, an empty list says that none applies; an empty cell always says nothing."""
    return "" if labels is None else json.dumps(list(labels), ensure_ascii=False) if several else "".join(labels)


def unwrap_lists(table: Table, label: str, others: Collection[str]) -> bool:
    """Write lists of one label as that label, in these columns. Whether some rows have several, which stay lists."""
    values = {cell: parsed(cell) for cell in dict.fromkeys(table.columns[label])}
    lists = {cell: labels_in(value) for cell, value in values.items() if not isinstance(value, str)}
    if odd := next((cell for cell, labels in lists.items() if labels is None), None):
        raise ValueError(
            f"{table.where(table.columns[label].index(odd))}: {label} holds {odd:.80}, which looks like spans, boxes "
            "or polygons and not like classes. Name a column with a class for each whole row with --label, or pass "
            "--label-separator none to take each cell as it is."
        )
    # Among bins such as (5,10], the first is written [0,5].
    if any(cell[:1] + cell[-1:] in ("(]", "[)") for cell in values):
        return False
    several = any(len(labels or ()) > 1 for labels in lists.values())
    for name in [label, *others] if lists else []:
        own = {cell: labels_in(parsed(cell)) for cell in set(table.columns[name]) - {""}}
        cells = {
            cell: as_cell(got, several) for cell, got in own.items() if got is not None and (several or not got[1:])
        }
        table.columns[name] = [cells.get(cell, cell) for cell in table.columns[name]]
    if several and (count := table.columns[label].count("[]")):
        table.notes.append(f"Took [] in {count:,} rows for none of the classes. For no label, empty those cells.")
    elif [] in lists.values():
        table.notes.append(f"Took [] in {label} for no label.")
    return several


def settle_minus_one(table: Table, label: str, others: Collection[str], splits: Mapping[str, list[int]]) -> None:
    """Empty the cells of -1 where it means no label, as for Hugging Face and scikit-learn, and say how it was read."""
    cells = table.columns[label]
    keys = {class_key(cell) for cell in set(cells)} - {""}
    if "-1" not in keys:
        return
    numbers = {int(key) for key in keys - {"-1"} if WHOLE_NUMBER.fullmatch(key)}
    in_splits = [{class_key(cells[row]) for row in rows} - {""} for rows in splits.values() if len(rows) >= 5]
    # A scale of sentiment is balanced about 0, and a test set whose labels are withheld has nothing else.
    is_scale = bool(numbers) and (min(numbers) < 0 or max(numbers) < 2)
    if len(keys) < 3 or (is_scale and {"-1"} not in in_splits):
        table.notes.append(f"Took -1 in {label} for a class. If it means no label, empty those cells.")
        return
    for name in [label, *others]:
        table.columns[name] = ["" if class_key(cell) == "-1" else cell for cell in table.columns[name]]
    table.notes.append(
        f"Took -1 in {label} for no label, in {table.columns[label].count('') - cells.count(''):,} rows. If it is a "
        "class, pass --label-separator none, which takes each cell as it is."
    )
