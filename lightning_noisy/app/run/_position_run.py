"""The main job on tagged sentences, or on pictures with masks."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lightning_noisy import LabelAuditCallback
from lightning_noisy.app.datasets import MASKS, PositionDataModule
from lightning_noisy.app.process import is_first_process
from lightning_noisy.app.run._fit import make_trainer
from lightning_noisy.app.run._folder import check_folder
from lightning_noisy.app.run._job import RECORDED, Job
from lightning_noisy.app.run._position_fit import OFFERED, PositionFit, position_arguments, with_usual_values
from lightning_noisy.app.run._position_results import PositionFindings
from lightning_noisy.app.run._settings import Settings
from lightning_noisy.audit import PositionAudit, level_with_fitted

_FOR_CLASSES: tuple[str, ...] = (
    "answers",
    "rules",
    "ignore",
    "image_folder",
    "label_separator",
    "positive",
    "pretrained",
    "model",
)
_FOR_CLASSES += ("fine_tune", "workers")


class WholePositionAudit(LabelAuditCallback):
    """The held-out examples pass through training with no weight, so its rows are all those of the file."""

    state_key = "WholePositionAudit"

    def __init__(self, data: PositionDataModule) -> None:
        super().__init__(class_names=data.class_names, background=data.background)
        self._data = data

    def of_all_rows(self) -> PositionAudit:
        """Examples that a file of corrections has decided are never suspects."""
        audit: Any = self.result
        if not audit.scores.isfinite().all() or audit.noise_rate != audit.noise_rate:
            raise FloatingPointError("Training gave no finite predictions. Lower --lr.")
        source, review = self._data.source, self._data._review
        audit = level_with_fitted(audit, *self._data.split)
        is_open = torch.ones_like(audit.flagged)
        is_open[list(review.decided)] = False
        found = {"scores": audit.scores * is_open, "flagged": audit.flagged & is_open}
        return replace(audit, **found, ids=source.ids, _positions=source.index, _decisions=list(review.lines.values()))


class PositionJob(Job):
    fit_class, findings_class = PositionFit, PositionFindings

    def __init__(self, settings: Settings, say: Callable[[str], object], kind: str) -> None:
        self._say = say if is_first_process() else lambda text: None
        self.folder, settings = Path(settings.out).expanduser(), with_usual_values(settings, kind)
        _check_flags(settings, kind)
        check_folder(self.folder, {"labels": kind, "method": settings.method})
        self.data = data = PositionDataModule(**position_arguments(settings, kind))
        data._device = make_trainer(settings, []).strategy.root_device
        self._say(data.description)
        if settings.missing_rate is not None and data.background is None:
            raise ValueError("--missing-rate needs the class of what is not marked. Name it with --background.")
        self.settings = settings = with_usual_values(settings, kind, len(data.source.index))
        record = {name: getattr(settings, name) for name in (*RECORDED, "background", "missing_rate")}
        record |= {"labels": kind, "data": _fingerprint(data)}
        if encoder := data.preprocessing.get("encoder"):
            record["revision"] = encoder["revision"]
        version = check_folder(self.folder, record)
        self._audit = WholePositionAudit(data)
        self._prepare(record, version)


def _check_flags(settings: Settings, kind: str) -> None:
    what = "pictures with masks" if kind == MASKS else "tagged sentences"
    for name in _FOR_CLASSES:
        if getattr(settings, name):
            raise ValueError(
                f"--{name.replace('_', '-')} does not apply to {what}, which {settings.data} holds. Leave it out."
            )
    if settings.method not in OFFERED:
        raise ValueError(f"--method {settings.method} cannot train on {what}. Use one of: {', '.join(OFFERED)}.")
    if settings.missing_rate is not None and settings.method != "auto":
        raise ValueError(f"--missing-rate is for --method auto, not {settings.method}. Leave one of them out.")


def _fingerprint(data: PositionDataModule) -> str:
    """A hash of everything that training sees. Pictures count by their files, since decoders differ in rounding."""
    source, review = data.source, data._review
    checked = [sorted(own) for own in (review.truth, review.verified, review.left_out)]
    digest = hashlib.sha256(json.dumps([source.class_names, len(source.index), checked]).encode())
    for row in range(source.parts["validation"].stop):
        item = source.items[row]
        digest.update(item.read_bytes() if source.kind == MASKS else json.dumps(item).encode())
        for labels in (source.labels[row], review.truth.get(row, source.labels[row][:0])):
            digest.update(labels.numpy().tobytes())
    return digest.hexdigest()
