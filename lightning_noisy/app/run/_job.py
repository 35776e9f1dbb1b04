"""The steps of a run: read and check, claim the folder, train, compare, and write the results."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from lightning_noisy._files import write_text
from lightning_noisy.app.datasets import FileDataModule
from lightning_noisy.app.models import encoder_of
from lightning_noisy.app.process import is_first_process
from lightning_noisy.app.recipes import PLAIN
from lightning_noisy.app.run._audit import whole_audit
from lightning_noisy.app.run._config import data_arguments
from lightning_noisy.app.run._fit import Fit, make_trainer
from lightning_noisy.app.run._folder import check_folder, claim_folder, fingerprint
from lightning_noisy.app.run._footprint import check_step_fits
from lightning_noisy.app.run._results import Findings, Result
from lightning_noisy.app.run._settings import Settings, with_plain_values
from lightning_noisy.audit import MultiLabelAudit

# What makes two runs different, besides their data.
RECORDED = ["method", "model", "pretrained", "encoder", "fine_tune", "image_size", "positive"]
RECORDED += ["epochs", "batch_size", "lr", "seed", "precision"]

_NOT_ESTIMATED = (
    "With several labels in a cell, --method {} takes them all to be right, so the noise was not estimated and nothing "
    "is flagged. Use --method auto for that."
)


class Job:
    """Construction reads and checks everything, so that bad input is refused before training starts."""

    fit_class, findings_class = Fit, Findings
    data: Any
    _audit: Any

    def __init__(self, settings: Settings, say: Callable[[str], object]) -> None:
        settings = with_plain_values(settings)
        self._say = say if is_first_process() else lambda text: None
        self.settings, self.folder = settings, Path(settings.out).expanduser()
        record = self._record()
        version = check_folder(self.folder, record)
        if version == 1:
            # That release took each line of a table for an example.
            self.settings = settings = replace(settings, answers=["none"])
        self._planned = make_trainer(settings, [])
        self.data = self._read(version)
        self._say(self.data.description)
        record["data"] = fingerprint(self.data.source)
        if encoder := encoder_of(self.data.source.features):
            record["revision"] = encoder["revision"]
        check_folder(self.folder, record)
        self._audit = whole_audit(self.data)
        self._prepare(record, version)

    def _prepare(self, record: dict[str, Any], version: int) -> None:
        settings = self.settings
        self.fit = self.fit_class(settings, settings.method, self.data, self.folder / "last.ckpt", version > 2)
        self.baseline = self.fit if settings.method in PLAIN else None
        if settings.baseline and self.baseline is None:
            self.baseline = self.fit_class(settings, "early-stopping", self.data, self.folder / "baseline.ckpt")
        if isinstance(self.data, FileDataModule):
            check_step_fits(self.fit.module, self.data)
        if is_first_process():
            claim_folder(self.folder, record, version)
            write_text(self.folder / "config.yaml", yaml.safe_dump(self._config(), sort_keys=False))

    def run(self) -> Result | None:
        # Adam's state for dead units decays into denormal numbers, which a CPU handles slowly.
        flushed_before = not torch.tensor(1e-40) * 1
        torch.set_flush_denormal(True)
        try:
            findings = self._train()
        finally:
            torch.set_flush_denormal(flushed_before)
        if not self.fit.trainer.is_global_zero:
            return None
        # The ranking of a run that an earlier release finished may be under review, so it is not redone.
        result = findings.write(self.folder, keep=self._audit.tracker._inherited is not None)
        self._say("\n" + result.summary)
        return result

    def _record(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in RECORDED}

    def _read(self, version: int) -> FileDataModule:
        data = FileDataModule(**data_arguments(self.settings), keep_given_labels=version > 1)
        data._planned, data._request = self._planned, replace(data._request, literal=version < 3)
        return data

    def _config(self) -> dict[str, Any]:
        return self.fit.config

    def _train(self) -> Findings:
        findings = self._train_method()
        self.fit.save_model(self.folder / "model.ckpt")
        if self.baseline is not None and self.settings.method != "early-stopping":
            self._compare(self.baseline, findings)
        return findings

    def _train_method(self) -> Findings:
        fit, method = self.fit, self.settings.method
        if fit.resume_from:
            self._say(f"Resuming from {fit.resume_from}.")
        fit.train(method, self._audit)
        audit = self._audit.of_all_rows()
        if method in PLAIN and isinstance(audit, MultiLabelAudit):
            audit = replace(audit, caveat=_NOT_ESTIMATED.format(method))
        findings = self.findings_class(self.data, method, audit)
        if method == "early-stopping":
            findings.predictions["ce"] = fit.predictions()
        if fit.recipe.keeps_best_epoch:
            fit.restore_best_epoch()
        if fit.recipe.blends:
            findings.lines["Model's members"] = fit.blend()
        findings.predictions[method] = fit.predictions()
        findings.add_curve(method, fit)
        return findings

    def _compare(self, baseline: Fit, findings: Findings) -> None:
        if baseline is not self.fit:
            baseline.train("cross-entropy, to compare")
            findings.predictions["ce"] = baseline.predictions()
            findings.add_curve("ce", baseline)
        baseline.restore_best_epoch()
        findings.predictions["early-stopping"] = baseline.predictions()
