"""Finding several annotators' answers in a table, or in a file beside it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lightning_noisy._spelling import ITEM_NAMES, WORKER_NAMES, name_key
from lightning_noisy.app.columns import (
    ANSWER_NAMES,
    RULE_WORDS,
    Found,
    annotator_columns,
    in_columns,
    in_pairs,
    in_rows,
    named_columns,
)
from lightning_noisy.app.exports import export_in_table
from lightning_noisy.app.formats import PATH_NAMES, Request, Table, read_table


def find_answers(table: Table, request: Request, reserved: Sequence[str]) -> Found | None:
    """``reserved`` are the columns of the split and of true or checked labels."""
    asked = list(request.answers)
    if not asked or asked == ["none"]:
        return None
    if asked == ["auto"]:
        found = in_rows(table, request, reserved, None) or in_pairs(table, request)
        return found or in_columns(table, annotator_columns(table, request, reserved))
    if len(asked) == 1 and not table.find(asked[0]) and Path(asked[0]).suffix:
        return _joined(table, Path(asked[0]).expanduser(), request)
    columns = named_columns(table, asked, "--answers")
    if len(columns) > 1:
        return in_columns(table, columns)
    return in_rows(table, request, reserved, columns[0])


def _joined(table: Table, path: Path, request: Request) -> Found:
    """A file of answers in any of the forms, whose items are named as in a column of the table."""
    answers = read_table(path, [*ITEM_NAMES, *WORKER_NAMES], request.encoding)
    worker = answers.first_of((*WORKER_NAMES, "rule"))
    label = answers.first_of([request.label or "", *ANSWER_NAMES])
    export = export_in_table(answers, request)
    found = export.found(export.inputs(request)[0]) if export and any(a.worker for a in export.answers) else None
    unique = [name for name, cells in table.columns.items() if len(set(cells)) == len(cells)]
    theirs = (answers if found is None else found.table).columns
    item = answers.first_of((*ITEM_NAMES, "id"))
    ids = table.first_of(("id", *ITEM_NAMES, *PATH_NAMES))
    # If another column names the items, the one called id numbers the answers.
    not_items = [label, *answers.find("id") * (item not in answers.find("id"))]
    shared = [
        (name, other) for other in theirs if other not in not_items for name in table.find(other) if name in unique
    ]
    if not shared and (item is None or ids not in unique):
        raise ValueError(
            f"Cannot tell which row of {table.path} each answer in {path} is about. Give both a column called id, "
            "which does not repeat in the first."
        )
    name, other = shared[0] if shared else (ids or "", item or "")
    if found is None and worker is not None and label is not None:
        form = f"a row for each answer ({other}; {worker}; {label})"
        rules = name_key(worker) in RULE_WORDS
        found = Found(
            answers, list(range(len(answers.lines))), answers.columns[worker], answers.columns[label], form, rules
        )
    elif found is None and worker is None and label is None:
        found = in_columns(
            answers, [column for column in answers.columns if column != other and not table.find(column)]
        )
    if found is None:
        raise ValueError(f"{path} lacks a column. It needs the columns worker and label, or one for each annotator.")
    places = {cell: row for row, cell in enumerate(table.columns[name])}
    keys = theirs[other]
    if unknown := [row for row in found.rows if keys[row] not in places]:
        raise ValueError(
            f"{found.table.where(unknown[0])}: {other} {keys[unknown[0]]!r} is not in the column {name} of "
            f"{table.path}, like that of {len(unknown):,} answers in all. Correct them, or delete those lines."
        )
    table.notes += found.table.notes
    return replace(
        found, table=table, rows=[places[keys[row]] for row in found.rows], form=f"{path.name}, {found.form}"
    )
