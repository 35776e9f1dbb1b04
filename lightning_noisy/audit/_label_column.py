"""A user's column of labels: whether it is the audited one, and writing other labels as it writes its own."""

import json
import re
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import class_key
from lightning_noisy.audit._changes import Changes

#: How well a column holds the labels: not at all, in another code, or as their names or numbers.
OTHER, RECODED, SAME = range(3)
_LISTS = (list, tuple, set, frozenset, np.ndarray)
_SEPARATORS = ("; ", ";", "|", ", ", ",", "#")


def likeness(cells: Sequence[Any], labels: Sequence[Any], names: Sequence[str]) -> int:
    """``labels`` has a class number, or a list of 0 and 1, for each cell. Those with no label are passed over."""
    if isinstance(labels[0], list):
        spell = _tag_speller(cells, names, None)
        pairs = ((cell, tags) for cell, tags in zip(cells, labels, strict=True) if max(tags) >= 0)
        return SAME if all(_words(cell) == _words(spell(cell, tags)) for cell, tags in pairs) else OTHER
    found = {(str(cell), label) for cell, label in zip(cells, labels, strict=True) if label != NO_LABEL}
    keys = {(class_key(cell), label) for cell, label in found}
    codes = [list(map(class_key, names)), list(map(str, range(len(names))))]
    if any(all(key == code[label] for key, label in keys) for code in codes):
        return SAME
    values, classes = {key for key, _ in keys}, {label for _, label in keys}
    # The classes' own names in another order are another order of the rows, as when a sorted table is reversed.
    is_permuted = any(values == {code[label] for label in classes} for code in codes)
    return RECODED if len(keys) == len(values) == len(classes) and not is_permuted else OTHER


def relabelled(
    cells: Sequence[Any], rows: Sequence[int], changes: Changes, names: Sequence[str], separator: str | None = None
) -> dict[int, Any]:
    """By place, the new value of each cell that changes, or ``None`` for no label. ``rows`` places the audited rows."""
    given, cleaned = changes.given.tolist(), changes.cleaned.tolist()
    changed = [row for row in changes.reasons if given[row] != cleaned[row]]
    if changes.given.ndim == 2:
        spell = _tag_speller([cells[place] for place in rows], names, separator)
        return {rows[row]: spell(cells[rows[row]], cleaned[row]) if max(cleaned[row]) >= 0 else None for row in changed}
    # A class is written as in a row that has it. A row that changes may already have been corrected in the table.
    values: dict[int, Any] = {}
    for row in sorted(range(len(rows)), key=lambda row: row in changes.reasons):
        cell, label = cells[rows[row]], given[row]
        if label != NO_LABEL and (label not in values or (isinstance(cell, str) and cell == names[label])):
            values[label] = cell
    numbers: dict[int, Any] = {label: value for label, value in values.items() if isinstance(value, Real)}
    for label in {cleaned[row] for row in changed} - values.keys() - {NO_LABEL}:
        is_named = names[label].lstrip("-").isdecimal() and all(names[n] == str(int(v)) for n, v in numbers.items())
        values[label] = (int(names[label]) if is_named else label) if numbers else names[label]
    return {rows[row]: values.get(cleaned[row]) for row in changed}


def of_tag(changes: Changes, tag: int) -> Changes:
    """For a table that has a column for each tag."""
    return Changes(changes.given[:, tag], changes.cleaned[:, tag], changes.reasons)


def mapped(value: Any, mapping: dict[Any, Any]) -> Any:
    """Between a ``ClassLabel``'s numbers and its names, also within lists."""
    if not mapping:
        return value
    return [mapped(entry, mapping) for entry in value] if isinstance(value, list) else mapping.get(value, value)


def _tag_speller(cells: Sequence[Any], names: Sequence[str], separator: str | None) -> Callable[[Any, list[int]], Any]:
    """From a cell and a 0 or 1 for each tag to those tags in the column's form: ticks, a list or joined text."""
    lists = [list(cell) for cell in cells if isinstance(cell, _LISTS)]
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    entries = [entry for cell in lists for entry in cell if entry is not None]
    are_numbers = bool(entries) and all(isinstance(entry, Real | np.bool_) for entry in entries)
    widths = set(map(len, lists))
    are_ticks = are_numbers and len(widths) == 1 and max(widths) > 1 and not any(entry > 1 for entry in entries)
    is_named = all(name.isdecimal() for name in names) and not (are_ticks and widths == {len(names)})
    numbers = [int(name) if is_named else tag for tag, name in enumerate(names)]
    marks = [mark for mark in _SEPARATORS if separator in (None, mark.strip()) and not any(mark in n for n in names)]
    joint = next((mark for mark in marks if any(mark in text for text in texts)), separator or ";")

    def spell(cell: Any, tags: list[int]) -> Any:
        chosen = [tag for tag, tick in enumerate(tags) if tick == 1]
        if are_ticks and isinstance(cell, _LISTS):
            ticks = {numbers[tag]: tick for tag, tick in enumerate(tags) if tick != NO_LABEL}
            return [old if ticks.get(i, old) == old else type(old or 0)(ticks[i]) for i, old in enumerate(cell)]
        if lists:
            return [numbers[tag] if are_numbers else names[tag] for tag in chosen]
        written = [names[tag] for tag in chosen]
        # An empty cell would mean that the row has no label.
        is_list = not written or all(text.lstrip().startswith("[") for text in texts)
        return json.dumps(written, ensure_ascii=False) if is_list else joint.join(written)

    return spell


def _words(cell: Any) -> Any:
    """What is the same for all spellings of a cell's tags."""
    if not isinstance(cell, _LISTS):
        return set(re.findall(r"\w+", cell.casefold())) if isinstance(cell, str) else set()
    words = [class_key(str(entry)) for entry in cell]
    return words if len(words) > 1 and set(words) <= {"0", "1", "true", "false", "nan", "none", "-100"} else set(words)
