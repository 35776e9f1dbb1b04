"""Mechanical Turk's file of results."""

import json
from dataclasses import replace
from typing import Any

from lightning_noisy._spelling import name_key
from lightning_noisy.data._answer_rows import Found, collapsed, first_of
from lightning_noisy.data._source import Request
from lightning_noisy.data._table import Table, listed


def from_mturk(table: Table, request: Request) -> Found | None:
    item, worker = first_of(table, ["hitid"]), first_of(table, ["workerid"])
    fields = [name for name in table.columns if name.lower().startswith("answer.")]
    if item is None or worker is None or not fields:
        return None
    if request.label:
        cells = table.columns[(table.find(f"Answer.{request.label}") or [table.named(request.label, "--label")])[0]]
    else:
        cells = _mturk_answers(table, fields)
    status = table.columns.get(first_of(table, ["assignmentstatus"]) or "", [""] * len(cells))
    cells = [
        "" if own.lower() == "rejected" else _from_json(cell, table, row)
        for row, (cell, own) in enumerate(zip(cells, status, strict=True))
    ]
    rejected = sum(own.lower() == "rejected" for own in status)
    notes = [*table.notes, *[f"Left out {rejected:,} rejected assignments."] * bool(rejected)]
    inputs = {name[6:]: own for name, own in table.columns.items() if name.lower().startswith("input.")}
    kept = {name: own for name, own in table.columns.items() if name in (item, worker) or name_key(name) == "split"}
    # An item that was posted again has another HITId.
    first: dict[tuple[str, ...], str] = {}
    same: dict[str, str] = {}
    hits = zip(zip(*(inputs or kept).values(), strict=True), kept[item], strict=True)
    kept[item] = [same.setdefault(hit, first.setdefault(values, hit)) for values, hit in hits]
    if again := len(set(table.columns[item])) - len(set(kept[item])):
        notes.append(f"Merged {again:,} HITs into earlier ones with the same inputs.")
    return collapsed(replace(table, columns=inputs | kept, notes=notes), [item], worker, cells, [], "MTurk's results")


def _mturk_answers(table: Table, fields: list[str]) -> list[str]:
    """The one field that is a choice; or, for radio buttons, the field that is true."""
    ticks = [name for name in fields if {cell.lower() for cell in set(table.columns[name])} <= {"true", "false", ""}]
    ticked = [[name for name in ticks if table.columns[name][row].lower() == "true"] for row in range(len(table.lines))]
    choices = [name for name in fields if name not in ticks and 2 * len(set(table.columns[name])) <= len(table.lines)]
    choices = [name for name in choices if 2 * table.columns[name].count("") < len(table.lines)] or choices
    if len(fields) == 1 or len(choices) == 1:
        return table.columns[(choices or fields)[0]]
    if len(ticks) > 1 and not choices and max(map(len, ticked)) == 1:
        return [own[0].removesuffix(".on").rsplit(".", 1)[-1] if own else "" for own in ticked]
    raise ValueError(
        f"{table.path} has several answers for each assignment. Pass --label with one of: {listed(fields)}."
    )


def _from_json(cell: str, table: Table, row: int) -> str:
    """Crowd forms may write an answer as ``[{"sentiment": {"label": "Positive"}}]``."""
    if not cell.startswith(("[{", '{"')):
        return cell

    def leaves(value: Any, key: str) -> list[str]:
        if isinstance(value, dict):
            return [leaf for name, own in value.items() for leaf in leaves(own, key if name == "on" else name)]
        if isinstance(value, list):
            return [leaf for own in value for leaf in leaves(own, key)]
        return [key] if value is True else [] if value in (False, None, "") else [str(value)]

    try:
        (answer,) = leaves(json.loads(cell), "") or [""]
    except ValueError:
        raise ValueError(
            f"{table.where(row)}: the answer {cell:.80} is not one choice. Put that in a column."
        ) from None
    return answer
