"""The folder of one run: claiming it, and writing checkpoints into it safely."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import move_data_to_device

from lightning_noisy._files import atomic_path, check_archive, clear_scratch, write_text
from lightning_noisy._memory import check_memory, is_out_of_memory
from lightning_noisy._migrations import new_run_record, upgrade_run_record

_OUTPUTS = (
    "model.ckpt",
    "issues.csv",
    "report.html",
    "metrics.json",
    "config.yaml",
    "last.ckpt",
    "baseline.ckpt",
    "fine-tuning.ckpt",
    "reliability.csv",
)


@dataclass(frozen=True)
class RunOptions:
    """Choices that have no flag. A folder that an earlier release began brings its own.

    Attributes:
        data_arguments: For the data module, in place of those that the settings give.
        blend: Whether ``auto`` may add classical models to its network.
        hash_ids: Whether a row with no id is named by a hash of its inputs, and not by its position.
        keep_results: Whether the files of a finished run stay as they are when it is run again.
    """

    data_arguments: Mapping[str, Any] = field(default_factory=dict)
    blend: bool = True
    hash_ids: bool = True
    keep_results: bool = False


class RunFolder:
    """A folder that is free, or holds a run. Nothing is written until :meth:`claim`.

    Attributes:
        recorded: The settings of the run that it holds; empty if there is none.
        options: How that run goes on.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._record_file = path / "run.json"
        self._stored = self._read_record()
        record = upgrade_run_record(self._stored, self._record_file)
        self.recorded: dict[str, Any] = record["settings"]
        self.options = RunOptions(**record["options"])

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse if it holds a run with other settings."""
        changes = [
            _describe_change(name, self.recorded[name], value)
            for name, value in settings.items()
            if _unpinned(name, self.recorded.get(name, value)) != _unpinned(name, value)
        ]
        if changes:
            raise ValueError(f"{self.path} holds a different run ({'; '.join(changes)}). Choose another --out.")

    def claim(self, settings: Mapping[str, Any]) -> None:
        """Record which run the folder belongs to, and clear what a killed run had half written."""
        for name in (*_OUTPUTS, "run.json", "*.ckpt", "cleaned*"):
            clear_scratch(self.path, name)
        write_text(self._record_file, json.dumps(self._stored | {"settings": settings}, indent=2) + "\n")

    def _read_record(self) -> dict[str, Any]:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out {self.path} is a file. Give a folder.")
        if not self._record_file.exists():
            if taken := [name for name in _OUTPUTS if (self.path / name).exists()]:
                raise ValueError(
                    f"{self.path} already has {taken[0]}, which this run would overwrite. Choose another --out."
                )
            return new_run_record()
        try:
            stored = json.loads(self._record_file.read_text(encoding="utf-8"))
            return stored | {"settings": dict(stored["settings"])}
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{self._record_file} is truncated, damaged or not the record of a run. Restore it, or choose another "
                "--out."
            ) from None


def _describe_change(name: str, before: Any, now: Any) -> str:
    if name in ("data", "labels"):
        return "the data differs, or its corrections"
    if name == "revision":
        return f"the encoder's revision was {before}, which NAME@REVISION asks for"
    return f"--{name.replace('_', '-')} was {before}, now {now}"


def _unpinned(name: str, value: Any) -> Any:
    """An encoder's name without its revision, which is compared separately."""
    return value.partition("@")[0] if value and name in ("encoder", "fine_tune") else value


def resume_point(path: Path) -> Path | None:
    """The checkpoint, if there is one to resume from."""
    if not path.exists():
        return None
    read_checkpoint(path, "is truncated or damaged. Delete it to train again from the start.")
    return path


def read_checkpoint(path: Path, complaint: str) -> dict[str, Any]:
    check_memory(path.stat().st_size, f"The checkpoint {path}", "Free some memory, or use a larger machine.")
    try:
        check_archive(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # torch raises a different error for each kind of damage.
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        raise ValueError(f"{path} {complaint}") from None


class AtomicCheckpoints(TorchCheckpointIO):
    """Writes a checkpoint beside its target. Lightning uses the system's temporary folder, which may be another disk.

    Attributes:
        extra: Entries to add to each checkpoint.
    """

    def __init__(self) -> None:
        super().__init__()
        self.extra: dict[str, Any] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Serialise to memory first: torch's file writer turns a full disk into a RuntimeError that does not name it.
        torch.save(move_data_to_device(checkpoint, "cpu") | self.extra, content := io.BytesIO())
        with atomic_path(path) as scratch:
            scratch.write_bytes(content.getbuffer())
