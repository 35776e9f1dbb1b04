"""The steps of a run, whatever its labels: read and check, claim the folder, train, compare, and write the results."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_noisy.app.datasets import ROWS
from lightning_noisy.app.formats import read
from lightning_noisy.app.models import STRETCHED
from lightning_noisy.app.process import is_first_process, say_escaped, stage
from lightning_noisy.app.recipes import PLAIN, Recipe
from lightning_noisy.app.run._cleaned import CleanedDataset, with_pictures_of_run
from lightning_noisy.app.run._fine_tune import FineTuning, with_fine_tuning_defaults
from lightning_noisy.app.run._fit import Fit
from lightning_noisy.app.run._folder import RunFolder
from lightning_noisy.app.run._kind import Say
from lightning_noisy.app.run._kinds import KINDS, find_layout, read_data
from lightning_noisy.app.run._results import Findings, Result
from lightning_noisy.app.run._settings import Settings, is_unset, with_defaults

# What makes two runs different, besides their data.
_RECORDED = ["method", "model", "pretrained", "encoder", "fine_tune", "image_size", "positive", "background"]
_RECORDED += ["missing_rate", "epochs", "batch_size", "lr", "seed", "precision"]


class Job:
    """One run. Construction reads and checks everything, so that bad input is refused before training starts.

    Attributes:
        kind: The data, and all that depends on its kind of label.
        fit: The method's fit, which is audited. With ``--fine-tune``, that on the frozen features.
        fine_tuning: The stage that then follows it.
        baseline: The fit with plain cross-entropy, if there is one. It may be ``fit`` itself.
    """

    def __init__(self, settings: Settings, say: Say) -> None:
        self._say: Say = partial(say_escaped, say) if is_first_process() else lambda text: None
        self.folder = RunFolder(Path(settings.out).expanduser())
        settings = with_pictures_of_run(settings)
        layout = find_layout(settings, self.folder, self._say)
        expected = KINDS[layout or "classes"]
        expected.check_settings(settings)
        settings = with_defaults(with_fine_tuning_defaults(settings), expected.defaults)
        # Reading may take long, so the settings are checked first. The default epochs may depend on the data.
        record = _record(settings) | {"labels": layout}
        self.folder.check({name: value for name, value in record.items() if name != "epochs" or not is_unset(value)})

        # A run that began without its pretrained model's own preparation of pictures goes on without it.
        self._uses_processor = self.folder.recorded.get("processor", not self.folder.recorded)
        with stage("Reading the data"):
            as_begun = settings if self._uses_processor else _with_stretched_pictures(settings)
            # This stage comes first, so that nothing is encoded for a fit that must be refused.
            self.fine_tuning = FineTuning(as_begun, self.folder.path) if settings.fine_tune else None
            reading = self.fine_tuning.frozen_settings if self.fine_tuning else as_begun
            self.kind = read_data(expected, reading, **self.folder.options.data_arguments)
            description, fingerprint = self.kind.data.description, self.kind.data.fingerprint()
        self._say(description)
        settings = self.kind.complete_settings(settings)
        record |= _record(settings) | {"data": fingerprint}
        if encoder := self.kind.data.encoder:
            record |= {"revision": encoder["revision"], "processor": "processor" in encoder}
        elif settings.pretrained:
            record["processor"] = self._uses_processor
        self.folder.check(record)

        with stage("Building the model"):
            self._plan_fits(reading if self.fine_tuning else settings)
            source = self.kind.data.source
            is_possible = CleanedDataset.is_possible(settings, source)
            self._cleaned = CleanedDataset(settings, source, self.folder) if is_possible else None
        if is_first_process():
            self.folder.claim(record | (self._cleaned.record if self._cleaned else {}))
            (self.fine_tuning.fit if self.fine_tuning else self.fit).save_config()

    def run(self) -> Result | None:
        if self.fit.resume_from:
            self._say(f"Resuming from {self.fit.resume_from}.")
        # Adam's state for dead units decays into denormal numbers, which a CPU handles slowly.
        flushed_before = not torch.tensor(1e-40) * 1
        torch.set_flush_denormal(True)
        try:
            with stage("Training and scoring"):
                findings = self._train()
        finally:
            torch.set_flush_denormal(flushed_before)
        if not self.fit.trainer.is_global_zero:
            return None
        keep = self.folder.options.keep_results and self._was_finished
        with stage("Writing the results"):
            if self._cleaned and not keep:
                findings.cleaned = self._cleaned.write(findings.audit)
            result = findings.write(self.folder.path, keep=keep)
        self._say("\n" + result.summary)
        return result

    def _plan_fits(self, settings: Settings) -> None:
        def plan(method: str, checkpoint: str) -> Fit:
            recipe = self.kind.recipe(method, settings, self.folder.options.blend)
            if settings.pretrained and self._uses_processor:
                recipe = _with_imagenet_scaling(recipe, self.kind.data)
            return Fit(self.kind, settings, recipe, self.folder.path / checkpoint)

        self._audit = self.kind.audit_callback()
        self.fit = plan(settings.method, "last.ckpt")
        self.baseline: Fit | None = None
        if self.fine_tuning:
            self.baseline = self.fine_tuning.baseline
        elif settings.method in PLAIN:
            self.baseline = self.fit
        elif settings.baseline:
            self.baseline = plan("early-stopping", "baseline.ckpt")
        self.kind.check_step_fits(self.fit.module)

    @property
    def _was_finished(self) -> bool:
        """Whether the method's fit had no epoch left to train."""
        return self.fit.resume_from is not None and not self.fit.best_epoch.has_validated

    def _train(self) -> Findings:
        findings = self._train_method()
        kept = self.fine_tuning.train(self.fit, findings) if self.fine_tuning else self.fit
        kept.save_model()
        if self.fine_tuning and is_first_process():
            kept.save_config()
        if self.baseline is not None and findings.method != "early-stopping":
            self._compare(self.baseline, findings)
        return findings

    def _train_method(self) -> Findings:
        fit = self.fit
        method = fit.settings.method
        fit.train(method, self._audit)
        with stage("Auditing the labels"):
            audit, page = self.kind.data.locate_audit(self._audit.of_all_rows())
        if not self.folder.options.hash_ids:
            audit = replace(audit, ids=self.kind.data.source.ids)
        if (review := self.kind.data.source.review) and self.kind.data.source.kind == ROWS:
            audit = replace(audit, given_labels=review.given.where(review.corrected, audit.labels))
        findings = Findings(self.kind, method, audit, page)
        if method == "early-stopping":
            findings.predictions["ce"] = fit.predictions()
        if fit.recipe.keeps_best_epoch:
            fit.restore_best_epoch()
        if fit.recipe.blends:
            with stage("Fitting the classical models"):
                findings.lines["Model's members"] = fit.blend()
        findings.predictions[method] = fit.predictions()
        findings.add_curve(method, fit.best_epoch.accuracies)
        return findings

    def _compare(self, baseline: Fit, findings: Findings) -> None:
        if baseline is not self.fit:
            baseline.train("cross-entropy, to compare")
            findings.predictions["ce"] = baseline.predictions()
            findings.add_curve("ce", baseline.best_epoch.accuracies)
        baseline.restore_best_epoch()
        findings.predictions["early-stopping"] = baseline.predictions()


def _with_imagenet_scaling(recipe: Recipe, data: Any) -> Recipe:
    """Only bytes are known to run from black at 0 to white at 255."""
    if read(data.source.train.inputs, slice(1)).dtype != torch.uint8:
        return recipe
    network: Any = copy.deepcopy(recipe.network)
    network["init_args"]["scaling"] = [data.preprocessing[key].flatten().tolist() for key in ("mean", "std")]
    return replace(recipe, network=network)


def _with_stretched_pictures(settings: Settings) -> Settings:
    names: dict[str, Any] = {"encoder": settings.encoder, "fine_tune": settings.fine_tune}
    marked: dict[str, Any] = {key: name.removesuffix(STRETCHED) + STRETCHED for key, name in names.items() if name}
    return replace(settings, **marked)


def _record(settings: Settings) -> dict[str, Any]:
    record = {name: getattr(settings, name) for name in _RECORDED}
    # Fine-tuning's default rate depends on the model, which has not been loaded yet.
    return record | {"lr": "the default"} if settings.fine_tune and is_unset(settings.lr) else record
