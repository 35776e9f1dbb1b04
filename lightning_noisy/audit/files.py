"""An audit as files, for a callback that is given a folder."""

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_noisy._files import atomic_path
from lightning_noisy.audit._in_file import in_file, reads_a_file

__all__ = ["AuditFolder"]

_OWN_LOADER = (
    "The training loader is not the data module's own, so the audit's index counts that loader's rows, not the file's."
)


class AuditFolder:
    """Where a callback writes ``issues.csv``, ``report.html`` and ``metrics.json``."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in os.fspath(path):
            raise ValueError(f"out must be the path of a local folder, got {path!r:.60}.")
        self.path = Path(path).expanduser()

    def check(self, callbacks: Iterable[Any]) -> None:
        """Before the fit: refuse a folder that cannot be written, or whose files are another's."""
        others = (own for callback in callbacks if isinstance(own := getattr(callback, "out", None), AuditFolder))
        if any(own is not self and own.path.resolve() == self.path.resolve() for own in others):
            raise ValueError(f"Two callbacks have out={self.path}. Give each a folder of its own.")
        if (self.path / "run.json").exists():
            raise ValueError(f"{self.path} holds a run, whose audit would be overwritten. Choose another out.")
        try:
            with atomic_path(trial := self.path / ".trial") as scratch:
                scratch.write_bytes(b"\n")
            trial.unlink()
        except OSError as error:
            raise OSError(error.errno, f"Cannot write in {self.path}: {error.strerror}. Choose another out.") from None

    def write(self, audit: Any, data: Any = None) -> None:
        """Write the files. If ``data`` is one of this package's data modules, they speak of its file's rows."""
        show: Callable[[int], Any] | None = None
        page: dict[str, Any] = {}
        if reads_a_file(data):
            audit = replace(audit, class_names=audit.class_names or data.class_names)
            page = {"title": f"Label audit: {Path(str(data.path)).name}", "notes": data.description.splitlines()}
            if (found := in_file(audit, data)) is None:
                warnings.warn(_OWN_LOADER, stacklevel=2)
                page["notes"].append(_OWN_LOADER)
            else:
                audit, show = found
        audit.write(self.path, show=show, **page)
