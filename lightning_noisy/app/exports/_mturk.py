"""Mechanical Turk's file of results."""

import json
from dataclasses import replace
from typing import Any

from lightning_noisy._spelling import name_key
from lightning_noisy.app.columns import labels_in, parsed
from lightning_noisy.app.exports._export import Answer, Export, regions
from lightning_noisy.app.formats import Request, Table, flattened, listed

_TICKED = ("true", "on")
_SHAPES = {"boundingBoxes": "boxes", "polygons": "polygons", "entities": "spans", "keypoints": "points"}


def from_mturk(table: Table, request: Request) -> Export | None:
    item, worker = table.first_of(["hitid"]), table.first_of(["workerid"])
    if item is None or worker is None or not any(name.lower().startswith("answer.") for name in table.columns):
        return None
    inputs = [name for name in table.columns if name.lower().startswith("input.")]
    # An item that was posted again has another HITId.
    first: dict[tuple[str, ...], str] = {}
    same: dict[str, str] = {}
    hits = zip(zip(*(table.columns[name] for name in inputs or [item]), strict=True), table.columns[item], strict=True)
    items = [same.setdefault(hit, first.setdefault(values, hit)) for values, hit in hits]
    status = table.cells_or_blanks("assignmentstatus")
    marks = table.columns.get("Reject", [""] * len(items))
    rows = [row for row, state in enumerate(status) if state.lower() != "rejected" and not marks[row]]
    notes = list(table.notes)
    if rejected := len(items) - len(rows):
        notes.append(f"Left out {rejected:,} rejected assignments.")
    if again := len(set(table.columns[item])) - len(set(items)):
        notes.append(f"Merged {again:,} HITs into earlier ones with the same inputs.")
    table = replace(table, columns=table.columns | {item: items}, notes=notes)
    export = Export("MTurk's results", table, [*inputs, item], "the answers", items=items, prefix="Input.")
    fields = _fields(table)
    if shapes := [kind for name in fields for key, kind in _SHAPES.items() if name.endswith(f".{key}")]:
        export.problem = regions(shapes) * (not request.label)
    names = _asked(table, fields, request.label) if request.label else _question(fields)
    if not names:
        cause = (
            f"has no answer called {request.label!r}" if request.label else "has several answers for each assignment"
        )
        export.problem = export.problem or f"{cause}. Pass --label with one of: {listed(fields)}"
    elif len(names) < len(fields) and not request.label:
        notes.append(f"The answers are those in {listed(names)}. Choose others with --label.")
    export.data = [name for name in export.data if name not in names]
    columns = [fields.get(name) or table.columns[name] for name in names]
    for row in rows if names else ():
        cells = [column[row] for column in columns]
        if len(names) > 1:
            ticked = (name for name, cell in zip(names, cells, strict=True) if cell.lower() in (*_TICKED, "1"))
            labels = [name.removesuffix(".on").rsplit(".", 1)[-1] for name in ticked]
        else:
            labels = labels_in(parsed(cells[0])) or []
        if any(cells):
            export.answers.append(Answer(row, table.columns[worker][row], labels))
    return export


def _fields(table: Table) -> dict[str, list[str]]:
    """The columns of answers, where ``[{"sentiment": {"label": "Positive"}}]`` gives Answer.sentiment.label."""
    fields: dict[str, list[str]] = {}

    def add(name: str, value: Any, row: int) -> None:
        for field, entry in flattened({name: value}).items():
            if entry is not None:
                cells = fields.get(field) or fields.setdefault(field, [""] * len(table.lines))
                cells[row] = entry if isinstance(entry, str) else json.dumps(entry)

    for name, cells in table.columns.items():
        for row, cell in enumerate(cells if name.lower().startswith("answer.") else ()):
            value = parsed(cell) if cell.startswith(("[{", '{"')) else cell
            if name_key(name) != "answer.taskanswers":
                add(name, value if isinstance(value, dict) else cell, row)
            elif cell.startswith("[{") and value == cell:
                raise ValueError(f"{table.where(row)}: the answer {cell:.80} is not whole JSON. Mend or remove it.")
            elif cell:
                add("Answer", value[0] if isinstance(value, list) and len(value) == 1 else value, row)
    return fields


def _asked(table: Table, fields: dict[str, list[str]], label: str) -> list[str]:
    """A field, the fields of one question, or a list of boxes to tick."""
    names = []
    for part in (name.strip().lower().removeprefix("answer.") for name in label.split(",")):
        found = {name: cells for name, cells in fields.items() if f".{part}." in f"{name.lower()}."}
        names += _question(found) or table.find(part, f"Input.{part}")[:1] or [""]
    return names if all(names) else []


def _question(fields: dict[str, list[str]]) -> list[str]:
    """The one field that is a choice, or else the buttons or boxes, which are true or false."""
    ticks = [name for name, cells in fields.items() if {cell.lower() for cell in set(cells)} <= {*_TICKED, "false", ""}]
    choices = [name for name, cells in fields.items() if name not in ticks and 2 * len(set(cells)) <= len(cells)]
    filled = [name for name in choices if 2 * fields[name].count("") < len(fields[name])]
    choices = filled or [name for name in choices if any(fields[name]) and len(ticks) < 2]
    if len(fields) == 1 or len(choices) == 1:
        return choices or list(fields)
    # A box that everybody ticked is a consent, not a class.
    ticks = [name for name in ticks if any(fields[name]) and not all(cell.lower() in _TICKED for cell in fields[name])]
    # Buttons of several questions are not one list of classes.
    groups = {name.removesuffix(".on").rpartition(".")[0] for name in ticks}
    is_one = len(groups) == 1 or all(
        sum(cell.lower() in _TICKED for cell in row) < 2 for row in zip(*map(fields.__getitem__, ticks), strict=True)
    )
    return ticks if is_one and not choices else []
