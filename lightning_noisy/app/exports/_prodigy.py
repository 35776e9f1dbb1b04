"""Prodigy's JSON Lines: a record for each question that an annotator accepted, rejected or ignored."""

import base64
import hashlib
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from lightning_noisy._files import atomic_path
from lightning_noisy._spelling import WORKER_NAMES, class_key, tidy
from lightning_noisy.app.columns import Request, first_of, labels_in, parsed
from lightning_noisy.app.exports._export import Answer, Export, has, regions
from lightning_noisy.app.formats import FeatureCache, Table

_DECISIONS = {"accept", "reject", "ignore", ""}
_BOOKKEEPING = ("answer", "accept", "label", "options", "config", "meta", "score", "priority", "spans", "tokens")
_EMBEDDED = re.compile(r"data:image/([a-z]+)[^,]*;base64,")


def from_prodigy(table: Table, request: Request) -> Export | None:
    blank = [""] * len(table.lines)
    if not has(table, "answer") and not has(table, "_input_hash"):
        return None
    decisions = list(map(class_key, table.columns.get("answer", blank)))
    has_marks = any(has(table, name) for name in ("accept", "label", "spans")) and "accept" in decisions
    if not has(table, "_input_hash") and not (has_marks and set(decisions) <= _DECISIONS):
        return None
    contents = [name for name in ("image", "text", "html") if has(table, name)][:1]
    data = contents or [name for name in table.columns if name[0] != "_" and name.split(".")[0] not in _BOOKKEEPING]
    export = Export("Prodigy's export", table, [*dict.fromkeys([*table.find("id"), *data])])
    if odd := sorted(set(decisions) - _DECISIONS):
        export.problem = f"has the answer {odd[0]!r:.60}. Write accept, reject or ignore"
    if contents == ["image"] and any(map(_EMBEDDED.match, table.columns["image"])):
        export.pictures = str(_unpack_pictures(table))
    # The hash alone has 32 bits, and so collides in large projects.
    export.items = list(
        zip(table.columns.get("_input_hash", blank), *(map(tidy, table.columns[name]) for name in data), strict=True)
    )
    workers = table.columns.get(first_of(table, ["_annotator_id", "_session_id", *WORKER_NAMES]) or "", blank)
    # Unless sessions are named, each start of the server has the time for its name.
    workers = ["" if re.search(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d$", name) else name for name in workers]
    own = [name for name in ("accept", "label") if any(table.columns.get(name, ()))]
    export.question = table.named(request.label, "--label") if request.label else (own or ["answer"])[0]
    cells = table.columns.get(export.question, blank)
    if export.question == "accept":
        options = table.columns.get("options", blank)
        rows = [row for row, decision in enumerate(decisions) if decision == "accept"]
        export.answers = [Answer(row, workers[row], _chosen(cells[row], options[row])) for row in rows]
        skipped = len(cells) - len(rows)
    elif export.question == "label":
        export.answers, skipped = _of_yes_or_no(table, export.items, workers, decisions), decisions.count("ignore")
    else:
        rows = [row for row, cell in enumerate(cells) if cell and (export.question != "answer" or cell != "ignore")]
        export.answers = [Answer(row, workers[row], labels_in(parsed(cells[row])) or []) for row in rows]
        skipped = len(cells) - len(rows)
        if not request.label and set(table.columns.get("spans", ())) - {"", "[]"}:
            export.problem = regions(["boxes or polygons" if contents == ["image"] else "spans"])
    table.notes += [f"Took {skipped:,} ignored or rejected tasks for no label."] * bool(skipped)
    export.data = [name for name in export.data if name != export.question]
    return export


def _chosen(cell: str, options: str) -> list[str]:
    """Options that are numbered go by their text."""
    offered: Any = parsed(options)
    names = {
        str(own["id"]): str(own["text"])
        for own in offered
        if isinstance(own, dict) and isinstance(own.get("id"), int) and own.get("text")
    }
    return [names.get(label, label) for label in labels_in(parsed(cell)) or ()]


def _of_yes_or_no(table: Table, items: Sequence[Hashable], workers: list[str], decisions: list[str]) -> list[Answer]:
    """Each record asks whether one label applies."""
    asked: dict[tuple[Hashable, str], tuple[int, dict[str, bool]]] = {}
    for row, (label, decision) in enumerate(zip(table.columns["label"], decisions, strict=True)):
        if label and decision in ("accept", "reject"):
            asked.setdefault((items[row], workers[row]), (row, {}))[1][label] = decision == "accept"
    names = {label for _, own in asked.values() for label in own}
    answers, unknown = [], 0
    for (_, worker), (row, own) in asked.items():
        accepted = [label for label in own if own[label]]
        if len(names) == 1:
            accepted = accepted or [f"not {label}" for label in own]
        if accepted or len(own) == len(names):
            answers.append(Answer(row, worker, accepted))
        unknown += not accepted
    if any(answer.labels[1:] for answer in answers):
        table.notes.append(
            "A label that was not asked about counts as absent; items with only some rejected have none."
        )
    elif unknown:
        table.notes.append(f"{unknown:,} answers only reject labels, which does not give the class: took no label.")
    return answers


def _unpack_pictures(table: Table) -> Path:
    """Write the pictures in the cells to the cache, under names that follow from their content."""
    folder, cells = FeatureCache("pictures").path.with_suffix(""), list(table.columns["image"])
    titles = table.columns.get("meta.file") or table.columns.get("path") or [""] * len(cells)
    names: dict[str, str] = {}
    for row, cell in enumerate(cells):
        if cell and cell not in names:
            try:
                if not (match := _EMBEDDED.match(cell)):
                    raise ValueError
                content = base64.b64decode(cell[match.end() :], validate=True)
            except ValueError:
                raise ValueError(
                    f"{table.where(row)}: the image {cell:.60} is not in base64, as others are. Remove the line."
                ) from None
            title = re.sub(r"[^\w-]", "_", Path(titles[row].replace("\\", "/")).stem, flags=re.ASCII)[:60] or "picture"
            names[cell] = f"{title}-{hashlib.sha256(content).hexdigest()[:20]}.{match[1]}"
            if not (folder / names[cell]).exists():
                with atomic_path(folder / names[cell]) as scratch:
                    scratch.write_bytes(content)
    table.columns["image"] = [names.get(cell, "") for cell in cells]
    return folder
