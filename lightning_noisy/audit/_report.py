"""Rendering an audit as one HTML page with nothing to fetch, whose size does not grow with the dataset."""

import base64
import hashlib
import io
import json
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._charts import charts
from lightning_noisy.audit._comparison import compare
from lightning_noisy.audit._result import COLUMNS, LabelAudit, _as_text

_MATRIX_CLASSES = 20
_LISTED_CLASSES = 100
_PAIRS = 10
_THUMBNAIL = (160, 160)
_TEXT = 1000


def fill(template: str, **values: Any) -> str:
    """Render a template of this folder, escaping every value. ``page.html`` is the frame that a report extends."""
    loader = jinja2.FunctionLoader(_read)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(percent="{:.1%}".format, count="{:,}".format)
    # A file name that is not valid Unicode must not stop the report.
    return environment.get_template(template).render(**values).encode(errors="replace").decode()


def render(
    audit: LabelAudit,
    *,
    show: Callable[[int], Any] | None,
    title: str,
    facts: Mapping[str, str],
    top: int,
    curves: Mapping[str, Sequence[float]],
    comparison: Mapping[str, Tensor] | None,
    notes: Sequence[str],
) -> str:
    training = {"charts": charts(curves), "comparison": None if comparison is None else compare(comparison)}
    flagged = audit.flagged.nonzero()[:, 0]
    rows = flagged[audit.scores[flagged].argsort(descending=True, stable=True)[:top]]
    suspects = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*audit._columns(rows), strict=True)]
    if show is not None:
        for suspect, row in zip(suspects, rows.tolist(), strict=True):
            suspect.update(_display(show(row)))
    matrix, pairs = audit.transition_matrix, _pairs(audit)
    script = _read("review.html").removeprefix("<script>").removesuffix("</script>\n")
    shown = _most_confused(matrix, pairs)
    return fill(
        "report.html",
        title=title,
        facts=facts,
        notes=notes,
        audit=audit,
        name=audit._name,
        total=int((audit.labels != NO_LABEL).sum()),
        flagged=len(flagged),
        num_classes=len(matrix),
        names=[audit._name(c) for c in shown],
        matrix=matrix[shown][:, shown].clamp(0, 1).tolist(),
        pairs=pairs,
        health=_class_statistics(audit),
        suspects=suspects,
        wordy=any(len(suspect.get("text", "")) > 40 for suspect in suspects),
        review=_review(audit, rows, suspects),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **training,
    )


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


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
    listed = zip(suspects, audit.labels[rows].tolist(), audit.suggested[rows].tolist(), strict=True)
    review = {
        "names": names,
        "cells": [_as_text(name) for name in names],
        "rows": [
            {"index": suspect["index"], "id": _as_text(str(suspect["id"])), "given": given, "suggested": suggested}
            for suspect, given, suggested in listed
        ],
    }
    # The browser keeps decisions under this key, so that another report never loads them.
    digest = hashlib.sha256(json.dumps([names, suspects], default=str).encode()).hexdigest()
    return {**review, "key": f"lightning-noisy-{digest[:32]}"}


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
