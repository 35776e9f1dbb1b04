"""Rendering an audit as one HTML page with nothing to fetch, whose size does not grow with the dataset."""

import base64
import hashlib
import os
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._files import write_text
from lightning_noisy.audit._charts import charts
from lightning_noisy.audit._comparison import compare
from lightning_noisy.audit._crowd_audit import CrowdAudit
from lightning_noisy.audit._pairs import MultiLabelAudit
from lightning_noisy.audit._positions import PositionAudit
from lightning_noisy.audit._result import LabelAudit
from lightning_noisy.audit._review import Show, review_of_classes
from lightning_noisy.audit._summary import how_bad, how_sure, percent, what_next

_MATRIX_CLASSES = 20
_LISTED_CLASSES = 100
_PAIRS = 10
_LISTED_WORKERS, _TO_ASK = 200, 50


def write_page(
    path: str | os.PathLike[str],
    template: str,
    audit: LabelAudit | MultiLabelAudit | PositionAudit,
    facts: Mapping[str, str] | None,
    notes: Sequence[str],
    task: str = "classes",
    **values: Any,
) -> None:
    """Render a template of this folder, escaping every value. ``page.html`` is the frame that a report extends.

    ``task`` names the script that ``review.js`` follows.
    """
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(percent="{:.1%}".format, roughly=percent, count="{:,}".format)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = "".join(files(__package__).joinpath(f"{name}.js").read_text(encoding="utf-8") for name in (task, "review"))
    page = environment.get_template(template).render(
        audit=audit,
        facts=facts or {},
        notes=[notes] if isinstance(notes, str) else notes,
        total=int((audit.seen if isinstance(audit, PositionAudit) else audit.labels != NO_LABEL).sum()),
        flagged=int(audit.flagged.sum()),
        has_long_texts=any(len(example.get("text", "")) > 40 for example in values["examples"]),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )
    # A file name that is not valid Unicode must not stop the report.
    write_text(path, page.encode(errors="replace").decode())


def class_sections(
    audit: LabelAudit,
    top: int,
    show: Show,
    curves: Mapping[str, Sequence[float]],
    comparison: Mapping[str, Tensor] | None,
) -> dict[str, Any]:
    """The values that only ``report.html`` needs."""
    pairs = _pairs(audit)
    review = review_of_classes(audit, pairs, top, show)
    suspects = review["review"]["rows"][: len(review["review"]["queues"]["suspects"])]
    return review | {
        "summary": (how_bad(audit), how_sure(audit), *what_next(audit)),
        "charts": charts(curves),
        "comparison": None if comparison is None else compare(comparison),
        "name": audit._name,
        **matrix_section(audit, pairs),
        "pairs": pairs,
        "health": _class_statistics(audit),
        # Only these get a link.
        "listed": {key for row in suspects for key in (row["given"], (row["given"], row["suggested"]))},
        "is_taught": audit._checked is not None,
        "crowd": _crowd(audit, show) if isinstance(audit, CrowdAudit) else None,
    }


def matrix_section(audit: LabelAudit | PositionAudit, pairs: Sequence[tuple[int, int, int]] = ()) -> dict[str, Any]:
    """The values that ``matrix.html`` needs."""
    matrix = audit.transition_matrix
    shown = _most_confused(matrix, pairs)
    return {
        "num_classes": len(matrix),
        "names": [audit._name(c) for c in shown],
        "matrix": matrix[shown][:, shown].clamp(0, 1).tolist(),
    }


def _crowd(audit: CrowdAudit, show: Show) -> dict[str, Any]:
    workers, unanswered = audit.workers, int((audit.consensus == NO_LABEL).sum())
    worst = ((1 - workers.accuracy.fillna(0)) * workers.answers).to_numpy().argsort()[::-1][:_LISTED_WORKERS]
    rows = [row for row in audit.next_to_ask(unanswered + _TO_ASK)[unanswered:] if audit.confidence[row] < 0.9]
    columns = audit._columns(torch.tensor(rows, dtype=torch.long))
    columns["text"] = [own[:200] if isinstance(own := show and show(row), str) else "" for row in rows]
    return {
        "answers": int(workers.answers.sum()),
        "count": len(workers),
        "changed": int(((audit.consensus != audit.labels) & (audit.labels != NO_LABEL)).sum()),
        "left": 1 - float(audit.confidence[audit.consensus != NO_LABEL].mean()),
        "unanswered": unanswered,
        "workers": list(workers.iloc[worst].itertuples()),
        "ask": list(zip(*(columns[key] for key in ("id", "text", "answers", "consensus", "confidence")), strict=True)),
    }


def _pairs(audit: LabelAudit) -> list[tuple[int, int, int]]:
    """The commonest ``(given, suggested, count)`` among the flagged."""
    size = len(audit.transition_matrix)
    known = audit.flagged & (audit.suggested != NO_LABEL)
    pairs, counts = (audit.labels[known] * size + audit.suggested[known]).unique(return_counts=True)
    return [(*divmod(int(pairs[i]), size), int(counts[i])) for i in (-counts).argsort(stable=True)[:_PAIRS]]


def _most_confused(matrix: Tensor, pairs: Sequence[tuple[int, int, int]]) -> list[int]:
    """Both classes of the commonest pairs, so that their cells are in view, and then the noisiest."""
    classes = [*(c for pair in pairs for c in pair[:2]), *matrix.diagonal().argsort(stable=True).tolist()]
    return sorted(list(dict.fromkeys(classes))[:_MATRIX_CLASSES])


def _class_statistics(audit: LabelAudit) -> list[tuple[Any, ...]]:
    """Each class, its labels, and how many and what share of them are flagged."""
    sizes = audit.labels[audit.labels != NO_LABEL].bincount(minlength=len(audit.transition_matrix))
    flagged = audit.labels[audit.flagged].bincount(minlength=len(sizes))
    shares = flagged / sizes.clamp_min(1)
    worst = shares.argsort(descending=True, stable=True)[:_LISTED_CLASSES]
    return list(zip(worst.tolist(), *(v[worst].tolist() for v in (sizes, flagged, shares)), strict=True))
