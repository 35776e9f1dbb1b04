"""The steps of a run: read and check, claim the folder, train, compare, and write the results."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from lightning_noisy._files import write_text
from lightning_noisy.data import FileDataModule
from lightning_noisy.data._progress import is_first_process
from lightning_noisy.workflow._audit import whole_audit
from lightning_noisy.workflow._config import data_arguments
from lightning_noisy.workflow._fit import Fit, make_trainer
from lightning_noisy.workflow._folder import check_folder, claim_folder, fingerprint
from lightning_noisy.workflow._recipes import PLAIN
from lightning_noisy.workflow._results import Findings, Result
from lightning_noisy.workflow._settings import Settings, with_plain_values

# What makes two runs different, besides their data.
RECORDED = ["method", "model", "pretrained", "encoder", "image_size", "positive"]
RECORDED += ["epochs", "batch_size", "lr", "seed", "precision"]


class Job:
    """Construction reads and checks everything, so that bad input is refused before training starts."""

    fit_class, findings_class = Fit, Findings
    data: Any
    _audit: Any

    def __init__(self, settings: Settings, say: Callable[[str], object]) -> None:
        settings = with_plain_values(settings)
        self._say = say if is_first_process() else lambda text: None
        self.settings, self.folder = settings, Path(settings.out).expanduser()
        record = {name: getattr(settings, name) for name in RECORDED}
        version = check_folder(self.folder, record)
        if version == 1:
            # That release took each line of a table for an example.
            self.settings = settings = replace(settings, answers=["none"])
        self.data = FileDataModule(**data_arguments(settings), keep_given_labels=version > 1)
        self.data._planned = make_trainer(settings, [])
        self._say(self.data.description)
        record["data"] = fingerprint(self.data._source)
        check_folder(self.folder, record)
        self._audit = whole_audit(self.data)
        self._prepare(record, version)

    def _prepare(self, record: dict[str, Any], version: int) -> None:
        settings = self.settings
        self.fit = self.fit_class(settings, settings.method, self.data, self.folder / "last.ckpt")
        self.baseline = self.fit if settings.method in PLAIN else None
        if settings.baseline and self.baseline is None:
            self.baseline = self.fit_class(settings, "early-stopping", self.data, self.folder / "baseline.ckpt")
        if is_first_process():
            claim_folder(self.folder, record, version)
            write_text(self.folder / "config.yaml", yaml.safe_dump(self.fit.config, sort_keys=False))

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

    def _train(self) -> Findings:
        fit, baseline, method = self.fit, self.baseline, self.settings.method
        if fit.resume_from:
            self._say(f"Resuming from {fit.resume_from}.")
        fit.train(method, self._audit)
        findings = self.findings_class(self.data, method, self._audit.of_all_rows())
        if method == "early-stopping":
            findings.predictions["ce"] = fit.predictions()
        if fit.recipe.keeps_best_epoch:
            fit.restore_best_epoch()
        fit.save_model(self.folder / "model.ckpt")
        findings.predictions[method] = fit.predictions()
        findings.add_curve(method, fit)
        if baseline is not None and baseline is not fit:
            baseline.train("cross-entropy, to compare")
            findings.predictions["ce"] = baseline.predictions()
            findings.add_curve("ce", baseline)
        if baseline is not None and method != "early-stopping":
            baseline.restore_best_epoch()
            findings.predictions["early-stopping"] = baseline.predictions()
        return findings
