"""The lines of ``corrections.csv``, as the report or a spreadsheet saved it."""

import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from lightning_noisy._spelling import name_key
from lightning_noisy.app.datasets._row_finder import AGAIN
from lightning_noisy.app.formats import Table, listed, read_lines, read_table
from lightning_noisy.audit import COLUMNS, SPOT_CHECK

OUTCOMES = {"accept": "accepted", "keep": "kept", "change": "changed", "drop": "dropped", "redraw": "to redraw"}
LEAVING_OUT = ("drop", "redraw")
_DECISION = re.compile(rf'[,;\t]"?({"|".join(OUTCOMES)})"?[,;\t]', re.IGNORECASE)


class Line(NamedTuple):
    """With several labels a row, it is about one of them, its ``tag``."""

    position: str
    id: str
    given: str
    decision: str
    label: str
    queue: str
    tag: str
    where: str


def read_decisions(path: Path, has_tags: bool) -> list[Line]:
    """The lines that decide something."""
    table = read_table(path, COLUMNS[:5])
    tag = ("tag",) if has_tags else ()
    needed = ("id" if table.find("id") else "index", "given_label", "decision", "label", *tag)
    if missing := [name for name in needed if not table.find(name)]:
        raise ValueError(
            f"{table.path} has no column {listed(missing)}. --corrections takes the report's file, whose first line is "
            f"{','.join(COLUMNS + tag)}. {AGAIN}; or, if sorting has moved that line, put it back."
        )
    if _has_lines_above_header(table):
        raise ValueError(
            f"{table.path} has lines above its header, which would be lost. If sorting has moved the header, put it "
            "back at the top; otherwise remove them."
        )
    lines = []
    for row, cells in enumerate(zip(*map(table.cells_or_blanks, (*COLUMNS, "tag")), strict=True)):
        line = Line._make([*cells, table.where(row)])
        if line.decision or line.label:
            queue = SPOT_CHECK if name_key(line.queue) == name_key(SPOT_CHECK) else line.queue
            lines.append(line._replace(decision=name_key(line.decision).removesuffix("."), queue=queue))
    return lines


def _has_lines_above_header(table: Table) -> bool:
    """The reader of tables takes them for titles. In a text, only those with a decision matter."""
    if not table.layouts or table.layouts[0].header_lines[0] == 1:
        return False
    if table.unit != "line":
        return True
    return any(map(_DECISION.search, takewhile(lambda line: "decision" not in line.lower(), read_lines(table.path))))
