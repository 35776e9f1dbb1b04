"""The base of the callbacks whose result is an audit: keeping it in checkpoints, and writing its files."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from lightning.pytorch.utilities import rank_zero_warn

from lightning_noisy._files import atomic_path
from lightning_noisy._lightning import ObjectiveCallback
from lightning_noisy.audit import Audit, load_audit, save_audit
from lightning_noisy.core import Run, saved


@runtime_checkable
class LocatesAudit(Protocol):
    """A data module that knows where its training rows came from."""

    def locate_audit(self, audit: Audit) -> tuple[Audit, dict[str, Any]]:
        """The audit with its file's class names, ids and row numbers, and keyword arguments for ``to_html``."""


class AuditingCallback(ObjectiveCallback):
    """A checkpoint holds the finished audit, so it reads back the same whatever the estimator has become since.

    The saved audit stands until training goes on.
    """

    #: Where the files go, if anywhere.
    out: Path | None = None
    _saved_audit: dict[str, Any] | None = saved("result")
    _audit_cache: Any = None

    def before_save(self) -> None:
        if self._saved_audit is not None:
            return
        try:
            audit = self._current_audit()
        except (ArithmeticError, MemoryError, RuntimeError, ValueError) as error:
            # The weights must be saved even if training has diverged.
            rank_zero_warn(f"The checkpoint has no finished audit, since it could not be worked out: {error}")
        else:
            self._saved_audit = save_audit(audit) if isinstance(audit, Audit) else None

    def restore_parts(self, keys: Collection[str]) -> None:
        self._audit_cache = None
        super().restore_parts(keys)

    def setup_run(self, run: Run) -> None:
        super().setup_run(run)
        if self.out is not None and run.rank == 0:
            self._check_folder(self.out, getattr(run.trainer, "callbacks", ()))

    def begin_steps(self, run: Run) -> None:
        self._forget_audit()
        super().begin_steps(run)

    def end_epoch(self, run: Run) -> None:
        super().end_epoch(run)
        self._forget_audit()

    def end_training(self, run: Run) -> None:
        super().end_training(run)
        if run.trainer is None and run.rank == 0:
            self._write_files(None)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        # Unlike end_training, this is also called when a resumed fit has no epoch left.
        if trainer.is_global_zero and not trainer.fast_dev_run:
            self._write_files(trainer.datamodule)

    @property
    def result(self) -> Any:
        """The audit so far, also after ``load_state_dict``."""
        if (audit := self._current_audit()) is None:
            raise RuntimeError(self._why_no_audit())
        return audit

    def _work_out(self) -> Any:
        """The audit from the state of the fit, or ``None`` if it is too early."""
        raise NotImplementedError

    def _why_no_audit(self) -> str:
        raise NotImplementedError

    def _read_back(self, state: Mapping[str, Any]) -> Audit:
        return load_audit(state)

    def _current_audit(self) -> Any:
        if self._audit_cache is None:
            self._audit_cache = self._work_out() if self._saved_audit is None else self._read_back(self._saved_audit)
        return self._audit_cache

    def _forget_audit(self) -> None:
        self._saved_audit = self._audit_cache = None

    def _set_folder(self, out: str | os.PathLike[str] | None) -> None:
        if out is None:
            return
        if not isinstance(out, str | os.PathLike) or not os.fspath(out) or "://" in os.fspath(out):
            raise ValueError(f"out must be the path of a local folder, got {out!r:.60}.")
        self.out = Path(out).expanduser()

    def _check_folder(self, folder: Path, callbacks: Collection[Any]) -> None:
        """Before the fit: refuse a folder that cannot be written, or whose files are another's."""
        others = (callback for callback in callbacks if isinstance(callback, AuditingCallback) and callback is not self)
        if any(other.out is not None and other.out.resolve() == folder.resolve() for other in others):
            raise ValueError(f"Two callbacks have out={folder}. Give each a folder of its own.")
        if (folder / "run.json").exists():
            raise ValueError(f"{folder} holds a run, whose audit would be overwritten. Choose another out.")
        try:
            with atomic_path(trial := folder / ".trial") as scratch:
                scratch.write_bytes(b"\n")
            trial.unlink()
        except OSError as error:
            raise OSError(error.errno, f"Cannot write in {folder}: {error.strerror}. Choose another out.") from None

    def _write_files(self, data: Any) -> None:
        if self.out is not None:
            audit, page = data.locate_audit(self.result) if isinstance(data, LocatesAudit) else (self.result, {})
            audit.write(self.out, **page)
