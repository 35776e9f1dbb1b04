"""The folder of one run: claiming it, and writing checkpoints into it safely."""

import hashlib
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import move_data_to_device

from lightning_noisy._files import atomic_path, clear_scratch, is_out_of_memory, write_text
from lightning_noisy.app.columns import Source
from lightning_noisy.app.formats import Inputs, chunks

#: Of the folder's layout and ``run.json``. Every later release must open every earlier version.
#: A run of version 1 took reviewed rows out of the hold-out, and named rows with no id by their positions.
#: Up to version 2, ``auto`` trained a network alone.
FOLDER_VERSION = 3
_OUTPUTS: tuple[str, ...] = (
    "model.ckpt",
    "issues.csv",
    "report.html",
    "metrics.json",
    "config.yaml",
    "last.ckpt",
    "baseline.ckpt",
)
_OUTPUTS += ("fine-tuning.ckpt",)
WORKERS_FILE = "reliability.csv"


def check_version(saved: Mapping[str, Any], newest: int, what: Path) -> None:
    """Refuse what a later release wrote."""
    if (version := saved.get("format_version")) not in range(1, newest + 1):
        raise ValueError(
            f"{what} has format version {version}, and this release reads up to {newest}. Upgrade lightning-noisy."
        )


def fingerprint(source: Source) -> str:
    """A hash of everything that training sees."""
    digest = hashlib.sha256(json.dumps(source.class_names).encode())
    tensors: list[Inputs] = [] if source.trusted is None else [source.trusted]
    if (review := source.review) is not None and review.verified.any():
        tensors.append(review.verified)
    if (own := source.annotations) is not None:
        tensors += [*map(torch.from_numpy, (own.answers.item, own.answers.worker, own.answers.label))]
        tensors.append(torch.tensor([own.rules]))
    for rows in filter(None, (source.train, source.validation)):
        tensors += [rows.labels] if source.digest else [rows.inputs, rows.labels]
    if source.digest:
        digest.update(f"{source.digest} {list(source.train.inputs.shape)}".encode())
    for values in tensors:
        for part in chunks(values):
            digest.update(part.contiguous().numpy().data)
    return digest.hexdigest()


def check_folder(folder: Path, settings: dict[str, Any]) -> int:
    """Refuse a folder that holds results of anything but a run with these settings. Returns its version."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--out {folder} is a file. Give a folder.")
    record = folder / "run.json"
    if not record.exists():
        if taken := [name for name in (*_OUTPUTS, WORKERS_FILE) if (folder / name).exists()]:
            raise ValueError(f"{folder} already has {taken[0]}, which this run would overwrite. Choose another --out.")
        return FOLDER_VERSION
    try:
        saved = json.loads(record.read_text(encoding="utf-8"))
        earlier = dict(saved["settings"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            f"{record} is truncated, damaged or not the record of a run. Restore it, or choose another --out."
        ) from None
    check_version(saved, FOLDER_VERSION, record)
    earlier = {"labels": None, "fine_tune": None} | earlier
    changes = [
        "the data differs, or its corrections"
        if name in ("data", "labels")
        else f"the encoder's revision was {earlier[name]}, which NAME@REVISION asks for"
        if name == "revision"
        else f"--{name.replace('_', '-')} was {earlier[name]}, now {value}"
        for name, value in settings.items()
        if _unpinned(name, earlier.get(name, value)) != _unpinned(name, value)
    ]
    if changes:
        raise ValueError(f"{folder} holds a different run ({'; '.join(changes)}). Choose another --out.")
    return saved["format_version"]


def _unpinned(name: str, value: Any) -> Any:
    """An encoder's revision is compared on its own."""
    return value.partition("@")[0] if value and name in ("encoder", "fine_tune") else value


def holds_classes(folder: Path) -> bool:
    """Whether it is the folder of a run with a label for each example."""
    try:
        return "labels" not in json.loads((folder / "run.json").read_text(encoding="utf-8"))["settings"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


def claim_folder(folder: Path, settings: dict[str, Any], version: int) -> None:
    """Record which run the folder belongs to, and clear what a killed run had half written."""
    for name in (*_OUTPUTS, WORKERS_FILE, "run.json", "*.ckpt"):
        clear_scratch(folder, name)
    record = {"format_version": version, "settings": settings}
    write_text(folder / "run.json", json.dumps(record, indent=2) + "\n")


def resume_point(path: Path) -> Path | None:
    """The checkpoint, if there is one to resume from."""
    if not path.exists():
        return None
    read_checkpoint(path, "is truncated or damaged. Delete it to train again from the start.")
    return path


def read_checkpoint(path: Path, complaint: str) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # torch raises a different error for each kind of damage.
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        raise ValueError(f"{path} {complaint}") from None


class AtomicCheckpoints(TorchCheckpointIO):
    """Lightning stages checkpoints in the system's temporary folder, which may be on another disk."""

    def __init__(self) -> None:
        super().__init__()
        self.extra: dict[str, Any] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Through memory: torch's own writer turns a full disk into a RuntimeError that does not name it.
        torch.save(move_data_to_device(checkpoint, "cpu") | self.extra, content := io.BytesIO())
        with atomic_path(path) as scratch:
            scratch.write_bytes(content.getbuffer())
