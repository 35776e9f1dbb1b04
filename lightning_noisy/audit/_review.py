"""What a report offers a reviewer: the queues, their examples, and the decisions of earlier rounds."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._files import escape_formula
from lightning_noisy.audit._crowd_audit import CrowdAudit
from lightning_noisy.audit._examples import display
from lightning_noisy.audit._pairs import MultiLabelAudit
from lightning_noisy.audit._result import LabelAudit, most_suspect

#: Of ``corrections.csv``. With several labels per example, ``tag`` follows.
COLUMNS = ("index", "id", "given_label", "decision", "label", "queue")
#: The queue whose rows are drawn at random.
SPOT_CHECK = "spot check"
QUEUE_SIZE = 100

Show = Callable[[int], Any] | None


def review_of_classes(audit: LabelAudit, pairs: Sequence[tuple[int, int, int]], top: int, show: Show) -> dict[str, Any]:
    """``examples`` for the template, the suspects first, and ``review`` for its script."""
    size = min(top, QUEUE_SIZE)
    queues = {SPOT_CHECK: audit.sample(size), "worth reviewing": audit.next_to_review(size)}
    queues["suspects"] = _suspects(audit, pairs, top)
    rows = torch.tensor(list(dict.fromkeys(row for own in reversed(queues.values()) for row in own)), dtype=torch.long)
    places = {row: place for place, row in enumerate(rows.tolist())}
    # Rows worth reviewing are in doubt, flagged or not, so each comes with the likeliest other class.
    suggested = audit.suggested if audit._others is None else audit.suggested.where(audit.flagged, audit._others)
    examples = _examples(replace(audit, suggested=suggested)._columns(rows), rows, show)
    if isinstance(audit, CrowdAudit):
        examples = [own | {"said": audit._who_said(row)} for own, row in zip(examples, places, strict=True)]
    listed = [{"given": int(audit.labels[row]), "suggested": int(suggested[row])} for row in places]
    names = [str(audit._name(c)) for c in range(len(audit.transition_matrix))]
    earlier = _checked_as_decisions(audit) if audit._decisions is None else audit._decisions
    return assemble_review(
        examples, listed, {name: [places[row] for row in own] for name, own in queues.items()}, names, earlier, COLUMNS
    )


def review_of_tags(audit: MultiLabelAudit, ids: list[str] | None, top: int, show: Show) -> dict[str, Any]:
    pairs, given = most_suspect(audit.scores, audit.flagged)[:top], audit.labels == 1
    examples = _examples(audit._columns(pairs, ids), pairs[:, 0], show)
    for example, (row, tag) in zip(examples, pairs.tolist(), strict=True):
        example["others"] = [audit._name(other) for other in given[row].nonzero()[:, 0].tolist() if other != tag]
    listed = [
        {"given": int(own["given_label"]), "suggested": int(own["suggested_label"]), "tag": _cell(own["label"])}
        for own in examples
    ]
    queues = {"suspects": list(range(len(examples)))}
    return assemble_review(examples, listed, queues, ["0", "1"], audit._decisions, (*COLUMNS, "tag"))


def _suspects(audit: LabelAudit, pairs: Sequence[tuple[int, int, int]], top: int) -> list[int]:
    """The top of the ranking, with up to a fifth of the room kept for the best of each common pair."""
    unchecked = audit.flagged.clone()
    if audit._checked is not None:
        unchecked[audit._checked.rows] = False
    rows = most_suspect(audit.scores, unchecked)[:, 0]
    given, suggested, kept = audit.labels[rows], audit.suggested[rows], torch.zeros(len(rows), dtype=torch.bool)
    for first, second, _ in pairs:
        kept[((given == first) & (suggested == second)).nonzero()[: top // (5 * len(pairs)), 0]] = True
    kept[(~kept).nonzero()[: top - int(kept.sum()), 0]] = True
    return rows[kept].tolist()


def _checked_as_decisions(audit: LabelAudit) -> list[list[Any]]:
    if audit._checked is None:
        return []
    rows, labels, verified = audit._checked.where(audit._checked.labels != NO_LABEL)
    own, lines = audit._columns(rows), []
    for place, (label, at_random) in enumerate(zip(map(audit._name, labels.tolist()), verified.tolist(), strict=True)):
        index, name, given = (own[column][place] for column in COLUMNS[:3])
        lines.append([index, name, given, "keep" if label == given else "change", label, SPOT_CHECK * at_random])
    return lines


def check_show(show: Show) -> None:
    if show is not None and not callable(show):
        raise TypeError(f"show must be a function of a position, got {show!r:.60}. Pass lambda i: examples[i].")


def _examples(table: Mapping[str, list[Any]], rows: Tensor, show: Show) -> list[dict[str, Any]]:
    """A record for each row of an audit's table, with the picture or text of its example."""
    check_show(show)
    return [
        {name: values[place] for name, values in table.items()} | ({} if show is None else display(show(row)))
        for place, row in enumerate(rows.tolist())
    ]


def assemble_review(
    examples: list[dict[str, Any]],
    listed: list[dict[str, Any]],
    queues: dict[str, list[int]],
    names: list[str],
    earlier: Sequence[Sequence[Any]],
    header: Sequence[str],
    **more: Any,
) -> dict[str, Any]:
    """``examples`` for the template, and ``review`` for its script, which also gets ``listed`` and ``more``."""
    review = {
        "names": names,
        "cells": list(map(_cell, names)),
        "rows": [
            row | {"index": own["index"], "id": _cell(own["id"])} for row, own in zip(listed, examples, strict=True)
        ],
        "queues": queues,
        "header": header,
        "earlier": [list(map(_cell, line)) for line in earlier],
        **more,
    }
    # The browser keeps decisions under this key, so that another report never loads them.
    key = "lightning-noisy-" + hashlib.sha256(json.dumps([review, examples], default=str).encode()).hexdigest()[:32]
    return {"examples": examples, "review": review | {"key": key}}


def _cell(value: Any) -> str:
    return escape_formula(str(value))
