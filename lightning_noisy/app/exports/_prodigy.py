"""Prodigy's JSON Lines: a record for each question that an annotator accepted, rejected or ignored."""

import base64
import hashlib
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_noisy._spelling import WORKER_NAMES, class_key, tidy
from lightning_noisy.app.columns import labels_in, parsed
from lightning_noisy.app.exports._export import Answer, Export, regions
from lightning_noisy.app.formats import PictureColumn, Request, Table

_DECISIONS = {"accept", "reject", "ignore", ""}
_BOOKKEEPING = ("answer", "accept", "label", "options", "config", "meta", "score", "priority", "spans", "tokens")
_EMBEDDED = re.compile(r"data:image/([a-z]+)[^,]*;base64,")


def from_prodigy(table: Table, request: Request) -> Export | None:
    blank = [""] * len(table.lines)
    if not table.has("answer") and not table.has("_input_hash"):
        return None
    decisions = list(map(class_key, table.columns.get("answer", blank)))
    has_marks = any(table.has(name) for name in ("accept", "label", "spans")) and "accept" in decisions
    if not table.has("_input_hash") and not (has_marks and set(decisions) <= _DECISIONS):
        return None
    contents = [name for name in ("image", "text", "html") if table.has(name)][:1]
    data = contents or [name for name in table.columns if name[0] != "_" and name.split(".")[0] not in _BOOKKEEPING]
    export = Export("Prodigy's export", table, [*dict.fromkeys([*table.find("id"), *data])])
    if odd := sorted(set(decisions) - _DECISIONS):
        export.problem = f"has the answer {odd[0]!r:.60}. Write accept, reject or ignore"
    if contents == ["image"] and any(map(_EMBEDDED.match, table.columns["image"])):
        table.columns["image"] = _embedded_pictures(table)
    # The hash alone has 32 bits, and so collides in large projects.
    export.items = list(
        zip(table.columns.get("_input_hash", blank), *(map(tidy, table.columns[name]) for name in data), strict=True)
    )
    workers = table.cells_or_blanks("_annotator_id", "_session_id", *WORKER_NAMES)
    # An unnamed session is called by the time at which the server started, which is no annotator's name.
    workers = ["" if re.search(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d$", name) else name for name in workers]
    filled = [name for name in ("accept", "label") if any(table.columns.get(name, ()))]
    export.question = table.named(request.label, "--label") if request.label else (filled or ["answer"])[0]
    cells = table.columns.get(export.question, blank)
    if export.question == "accept":
        options = table.columns.get("options", blank)
        rows = [row for row, decision in enumerate(decisions) if decision == "accept"]
        export.answers = [Answer(row, workers[row], _chosen(cells[row], options[row])) for row in rows]
        skipped = len(cells) - len(rows)
    elif export.question == "label":
        export.answers = _of_yes_or_no(table, export.items, workers, decisions)
        skipped = decisions.count("ignore")
    else:
        rows = [row for row, cell in enumerate(cells) if cell and (export.question != "answer" or cell != "ignore")]
        export.answers = [Answer(row, workers[row], labels_in(parsed(cells[row])) or []) for row in rows]
        skipped = len(cells) - len(rows)
        if not request.label and set(table.columns.get("spans", ())) - {"", "[]"}:
            export.problem = regions(["boxes or polygons" if contents == ["image"] else "spans"])
    if skipped:
        table.notes.append(f"Took {skipped:,} ignored or rejected tasks for no label.")
    export.data = [name for name in export.data if name != export.question]
    return export


def _chosen(cell: str, options: str) -> list[str]:
    """Options that are numbered go by their text."""
    offered: Any = parsed(options)
    names = {
        str(option["id"]): str(option["text"])
        for option in offered
        if isinstance(option, dict) and isinstance(option.get("id"), int) and option.get("text")
    }
    return [names.get(label, label) for label in labels_in(parsed(cell)) or ()]


def _of_yes_or_no(table: Table, items: Sequence[Hashable], workers: list[str], decisions: list[str]) -> list[Answer]:
    """Each record asks whether one label applies."""
    asked: dict[tuple[Hashable, str], tuple[int, dict[str, bool]]] = {}
    for row, (label, decision) in enumerate(zip(table.columns["label"], decisions, strict=True)):
        if label and decision in ("accept", "reject"):
            asked.setdefault((items[row], workers[row]), (row, {}))[1][label] = decision == "accept"
    names = {label for _, applies in asked.values() for label in applies}
    answers = []
    unknown = 0
    for (_, worker), (row, applies) in asked.items():
        accepted = [label for label in applies if applies[label]]
        if len(names) == 1:
            accepted = accepted or [f"not {label}" for label in applies]
        if accepted or len(applies) == len(names):
            answers.append(Answer(row, worker, accepted))
        unknown += not accepted
    if any(answer.labels[1:] for answer in answers):
        table.notes.append(
            "A label that was not asked about counts as absent; items with only some rejected have none."
        )
    elif unknown:
        table.notes.append(f"{unknown:,} answers only reject labels, which does not give the class: took no label.")
    return answers


def _embedded_pictures(table: Table) -> list[str]:
    """The cells of base64 as stored pictures, whose ids follow from their titles and their content."""
    cells = table.columns["image"]
    titles = table.columns.get("meta.file") or table.cells_or_blanks("path")

    def decoded(row: int) -> tuple[bytes, str]:
        with suppress(ValueError):
            if match := _EMBEDDED.match(cells[row]):
                return base64.b64decode(cells[row][match.end() :], validate=True), match[1]
        raise ValueError(
            f"{table.where(row)}: the image {cells[row]:.60} is not in base64, as others are. Remove the line."
        )

    column = PictureColumn(table.path, lambda rows: ((row, decoded(row)[0]) for row in rows))
    pictures = {"": ""}
    for row, cell in enumerate(cells):
        if cell not in pictures:
            content, suffix = decoded(row)
            title = re.sub(r"[^\w-]", "_", Path(titles[row].replace("\\", "/")).stem, flags=re.ASCII)[:60] or "picture"
            pictures[cell] = column.cell(f"{title}-{hashlib.sha256(content).hexdigest()[:20]}.{suffix}", row)
    return [pictures[cell] for cell in cells]
