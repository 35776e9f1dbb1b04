"""Tables with a column of 0 and 1 for each class."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from lightning_noisy._spelling import class_key
from lightning_noisy.app.columns._columns import chosen_columns, likely_labels, named_columns
from lightning_noisy.app.columns._label_cells import IN_LISTS, as_cell
from lightning_noisy.app.formats import LABEL_NAMES, Request, Table, kind_of, listed

_TICKS: dict[str, bool | None] = dict.fromkeys(("1", "true", "yes", "x"), True)
_TICKS |= dict.fromkeys(("0", "false", "no"), False) | dict.fromkeys(("", "-1"))


def are_ticks(cells: list[str]) -> bool:
    return all(class_key(cell) in _TICKS for cell in cells[:20]) and set(map(class_key, set(cells))) <= _TICKS.keys()


def ticked(table: Table, columns: list[str]) -> list[list[str] | None]:
    """The columns that are ticked in each row; ``None`` where none is filled in, or only Roboflow's Unlabeled."""
    ticks, uncertain = [], []
    for name in columns:
        cells = table.columns[name]
        if not are_ticks(cells):
            row = next(row for row, cell in enumerate(cells) if class_key(cell) not in _TICKS)
            raise ValueError(
                f"{table.where(row)}: {name} is {cells[row][:60]!r}, and a class's column holds 0 and 1. Correct it; "
                "if the columns are annotators, list them in --answers."
            )
        keys = list(map(class_key, cells))
        ticks.append([_TICKS[key] for key in keys])
        uncertain.append([key == "-1" for key in keys])
    blank = [name for name in columns if class_key(name) in ("unlabeled", "unlabelled") and len(columns) > 2]
    if blank:
        table.notes.append(f"Took the column {listed(blank)} for no label. If it is a class, rename it.")
    if count := sum(any(row) and not all(row) for row in zip(*uncertain, strict=True)):
        table.notes.append(f"Took -1 for 0 in {count:,} rows. To leave single entries unknown, use NaN in an .npz.")
    labels: list[list[str] | None] = []
    for cells_of_row in zip(*ticks, strict=True):
        names = [name for name, tick in zip(columns, cells_of_row, strict=True) if tick]
        classes = [name for name in names if name not in blank]
        labels.append(classes if classes or (False in cells_of_row and not names) else None)
    return labels


def asked_class_columns(table: Table, request: Request) -> list[str]:
    """The columns of ``--label a,b,c``."""
    is_list = request.label and "," in request.label and not table.find(request.label)
    return list(dict.fromkeys(named_columns(table, [request.label or ""], "--label"))) if is_list else []


def find_class_columns(table: Table, request: Request, reserved: Collection[str]) -> list[str]:
    """Columns of 0 and 1 beside texts or pictures, if nothing else could be the labels."""
    if request.label or table.find(*LABEL_NAMES):
        return []
    left_out = {*reserved, *chosen_columns(table, request)}
    ticks = [name for name, cells in table.columns.items() if name not in left_out and are_ticks(cells)]
    if len(ticks) < 2:
        return []
    kinds = {name: kind_of(name, cells) for name, cells in table.columns.items() if name not in reserved}
    found = likely_labels(table, {name: kind for name, kind in kinds.items() if name not in left_out})
    # With nothing else to train on, the ids are probably names of pictures.
    rest = {kind for name, kind in kinds.items() if name not in ticks}
    has_contents = rest & {"text", "pictures"} or request.image_folder or rest == {"ids"}
    if len(found) < 2 or not set(found) <= set(ticks) or not has_contents:
        return []
    matrix = np.array([[bool(_TICKS[class_key(cell)]) for cell in table.columns[name][:5000]] for name in found])
    if matrix.sum(0).max() <= 1:
        return found
    # Two columns, or several that all agree, may be annotators, or a label and its truth.
    matrix = matrix[matrix.any(1) & ~matrix.all(1)]
    return found if len(matrix) > 2 and np.corrcoef(matrix).min() < 0.2 else []


def with_one_label_column(table: Table, columns: list[str], request: Request) -> tuple[Table, Request]:
    labels = ticked(table, columns)
    name = listed(columns)
    several = request.label_separator not in (None, "none") or any(len(classes or ()) > 1 for classes in labels)
    notes = [*table.notes, f"Found a column for each class: {name}. To choose others, list them in --label."]
    if not several and (count := labels.count([])):
        notes.append(
            f"Took {count:,} rows with no 1 for unlabelled. If none of the classes applies to them, pass "
            "--label-separator ',' to learn each class apart."
        )
    table = table.without(columns).with_column(name, [as_cell(classes, several) for classes in labels])
    return replace(table, notes=notes), replace(request, label=name, label_separator=IN_LISTS if several else "none")
