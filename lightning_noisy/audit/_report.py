"""Rendering an audit as one HTML page with nothing to fetch, whose size does not grow with the dataset."""

import base64
import hashlib
import io
import json
import os
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._files import escape_formula, write_text
from lightning_noisy.audit._charts import charts
from lightning_noisy.audit._comparison import compare
from lightning_noisy.audit._pairs import MultiLabelAudit
from lightning_noisy.audit._result import LabelAudit

_MATRIX_CLASSES = 20
_LISTED_CLASSES = 100
_PAIRS = 10
_THUMBNAIL = (160, 160)
_TEXT = 1000


def write_page(
    path: str | os.PathLike[str],
    template: str,
    audit: LabelAudit | MultiLabelAudit,
    suspects: list[dict[str, Any]],
    facts: Mapping[str, str] | None,
    notes: Sequence[str],
    **values: Any,
) -> None:
    """Render a template of this folder, escaping every value. ``page.html`` is the frame that a report extends."""
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(percent="{:.1%}".format, count="{:,}".format)
    page = environment.get_template(template).render(
        audit=audit,
        facts=facts or {},
        notes=[notes] if isinstance(notes, str) else notes,
        total=int((audit.labels != NO_LABEL).sum()),
        flagged=int(audit.flagged.sum()),
        suspects=suspects,
        has_long_texts=any(len(suspect.get("text", "")) > 40 for suspect in suspects),
        **values,
    )
    # A file name that is not valid Unicode must not stop the report.
    write_text(path, page.encode(errors="replace").decode())


def list_suspects(table: dict[str, list[Any]], rows: Tensor, show: Callable[[int], Any] | None) -> list[dict[str, Any]]:
    """A record for each row of an audit's table, with the picture or text of its example."""
    if show is not None and not callable(show):
        raise TypeError(f"show must be a function of a position, got {show!r:.60}. Pass lambda i: examples[i].")
    return [
        {name: values[place] for name, values in table.items()} | ({} if show is None else _display(show(row)))
        for place, row in enumerate(rows.tolist())
    ]


def class_sections(
    audit: LabelAudit,
    rows: Tensor,
    suspects: list[dict[str, Any]],
    curves: Mapping[str, Sequence[float]],
    comparison: Mapping[str, Tensor] | None,
) -> dict[str, Any]:
    """The values that only ``report.html`` needs."""
    matrix, pairs = audit.transition_matrix, _pairs(audit)
    script = files(__package__).joinpath("review.html").read_text(encoding="utf-8")
    script = script.removeprefix("<script>").removesuffix("</script>\n")
    shown = _most_confused(matrix, pairs)
    return {
        "charts": charts(curves),
        "comparison": None if comparison is None else compare(comparison),
        "name": audit._name,
        "num_classes": len(matrix),
        "names": [audit._name(c) for c in shown],
        "matrix": matrix[shown][:, shown].clamp(0, 1).tolist(),
        "pairs": pairs,
        "health": _class_statistics(audit),
        "review": _review(audit, rows, suspects),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }


def _pairs(audit: LabelAudit) -> list[tuple[int, int, int]]:
    """The commonest ``(given, suggested, count)`` among the flagged."""
    size = len(audit.transition_matrix)
    pairs, counts = (audit.labels[audit.flagged] * size + audit.suggested[audit.flagged]).unique(return_counts=True)
    return [(*divmod(int(pairs[i]), size), int(counts[i])) for i in (-counts).argsort(stable=True)[:_PAIRS]]


def _most_confused(matrix: Tensor, pairs: Sequence[tuple[int, int, int]]) -> list[int]:
    """Both classes of the commonest pairs, so that their cells are in view, and then the noisiest."""
    classes = [*(c for pair in pairs for c in pair[:2]), *matrix.diagonal().argsort(stable=True).tolist()]
    return sorted(list(dict.fromkeys(classes))[:_MATRIX_CLASSES])


def _class_statistics(audit: LabelAudit) -> list[tuple[Any, ...]]:
    """Each class, its labels, how many and what share of them are flagged, and the share of it labelled otherwise."""
    flip_rates = 1 - audit.transition_matrix.diagonal()
    sizes = audit.labels[audit.labels != NO_LABEL].bincount(minlength=len(flip_rates))
    flagged = audit.labels[audit.flagged].bincount(minlength=len(flip_rates))
    shares = flagged / sizes.clamp_min(1)
    worst = shares.argsort(descending=True, stable=True)[:_LISTED_CLASSES]
    return list(zip(worst.tolist(), *(v[worst].tolist() for v in (sizes, flagged, shares, flip_rates)), strict=True))


def _review(audit: LabelAudit, rows: Tensor, suspects: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What the page's script needs. ``cells`` and ids are escaped as in the CSV file."""
    names = [str(audit._name(c)) for c in range(len(audit.transition_matrix))]
    labels = zip(audit.labels[rows].tolist(), audit.suggested[rows].tolist(), strict=True)
    listed = [
        {"index": suspect["index"], "id": escape_formula(str(suspect["id"])), "given": given, "suggested": suggested}
        for suspect, (given, suggested) in zip(suspects, labels, strict=True)
    ]
    # The browser keeps decisions under this key, so that another report never loads them.
    key = "lightning-noisy-" + hashlib.sha256(json.dumps([names, suspects], default=str).encode()).hexdigest()[:32]
    return {"names": names, "cells": list(map(escape_formula, names)), "rows": listed, "key": key}


def _display(example: Any) -> dict[str, str]:
    if isinstance(example, np.ndarray) and example.dtype.kind in "fiub":
        example = torch.from_numpy(example.copy())
    if isinstance(example, Tensor):
        pixels = example.detach().cpu()
        if pixels.ndim not in (2, 3) or not pixels.numel():
            return {"text": ", ".join(f"{value:.3g}" for value in pixels.flatten()[:12].tolist())}
        example = _as_picture(pixels)
    if not isinstance(example, Image.Image):
        text = str(example)
        return {} if example is None else {"text": text if len(text) <= _TEXT else f"{text[:_TEXT]}…"}
    if example.mode.startswith(("I", "F")):
        example = _as_picture(torch.from_numpy(np.array(example, np.float32)))
    picture, buffer = example.convert("RGB"), io.BytesIO()
    picture.thumbnail(_THUMBNAIL)
    kind = "png" if max(picture.size) <= 64 else "jpeg"
    picture.save(buffer, kind)
    return {"picture": f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"}


def _as_picture(pixels: Tensor) -> Image.Image:
    if pixels.ndim == 3:
        pixels = pixels.permute(1, 2, 0) if len(pixels) in (1, 3, 4) else pixels
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != torch.uint8:
        pixels = pixels.float().nan_to_num()
        pixels = (255 * (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-12)).byte()
    return Image.fromarray(pixels.contiguous().numpy())
