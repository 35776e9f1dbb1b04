"""The main job with ``--fine-tune``: a run on the frozen features, then fine-tuning, and the better of the two."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import yaml
from torch import Tensor

from lightning_noisy import FineTuningModule, Run, Step
from lightning_noisy._files import write_text
from lightning_noisy.app.datasets import FileDataModule
from lightning_noisy.app.models import encoder_of, pinned_name
from lightning_noisy.app.process import is_first_process
from lightning_noisy.app.recipes import FINE_TUNING_BATCH, FINE_TUNING_EPOCHS, Recipe, spec
from lightning_noisy.app.run._config import data_arguments, data_entry
from lightning_noisy.app.run._fit import Fit
from lightning_noisy.app.run._footprint import check_step_fits
from lightning_noisy.app.run._job import Job
from lightning_noisy.app.run._results import Findings
from lightning_noisy.app.run._settings import Settings, is_unset

# A new last layer has further to go than the pretrained weights.
_HEAD_RATE = 1e-3


class PlainFineTuning(FineTuningModule):
    """What a run is compared with: the same network, rate and schedule, on the labels as they are."""

    learns_from_checked = False

    def parameter_groups(self) -> list[dict[str, Any]]:
        model: Any = self.model
        return [{"params": model.body.parameters()}, {"params": model.head.parameters(), "lr": _HEAD_RATE}]

    def begin_training(self, run: Run) -> None:
        self.train()

    def observe(self, step: Step) -> None:
        pass

    def compute_loss(self, step: Step) -> Tensor:
        return step.losses

    def _changes_training(self) -> bool:
        return False


class _FineTuningFit(Fit):
    def _plan(self, method: str) -> tuple[Recipe, dict[str, Any]]:
        settings, data, classes = self.settings, self.data, len(self.data.class_names)
        encoder = encoder_of(data.preprocessing["features"])
        assert encoder is not None
        reads = {"inputs": "text"} if "tokens" in encoder else {"inputs": "pictures", "image_size": encoder["size"]}
        network = spec("networks.PretrainedNetwork", name=pinned_name(encoder), num_classes=classes, **reads)
        recipe = Recipe("FineTuningModule" if method == "auto" else "workflow._fine_tune.PlainFineTuning")
        rate = None if is_unset(settings.lr) else settings.lr
        callbacks = [spec("data.TrustCorrections")] * data.is_reviewed
        return recipe, {
            "seed_everything": settings.seed,
            # The module's own frozen stage is a linear layer, and the run has a better model to fall back on.
            "model": spec(recipe.module, model=network, num_classes=classes, lr=rate, keep_frozen=False),
            "data": data_entry(settings, data, fine_tune=True),
            "trainer": {"max_epochs": settings.epochs, "precision": settings.precision, "callbacks": callbacks},
        }


class FineTuningJob(Job):
    """``self.fit`` is the run that ``--encoder`` would make. The audit is that one's, whose features saw no label."""

    def __init__(self, settings: Settings, say: Callable[[str], object]) -> None:
        usual = {"epochs": FINE_TUNING_EPOCHS, "batch_size": FINE_TUNING_BATCH}
        usual = {name: own for name, own in usual.items() if is_unset(getattr(settings, name))}
        self._tuning = replace(settings, encoder=settings.fine_tune, fine_tune=None, **usual)  # type: ignore[arg-type]
        defaults = Settings(settings.data, settings.out)
        frozen = {name: getattr(defaults, name) for name in ("epochs", "batch_size", "lr")}
        super().__init__(replace(self._tuning, baseline=False, **frozen), say)

    def _record(self) -> dict[str, Any]:
        own = self._tuning
        rate = "the default" if is_unset(own.lr) else own.lr
        changed = {"encoder": None, "fine_tune": own.encoder, "epochs": own.epochs, "batch_size": own.batch_size}
        return super()._record() | changed | {"lr": rate}

    def _read(self, version: int) -> FileDataModule:
        # First, so that nothing is encoded for a fit that must be refused.
        data = FileDataModule(**data_arguments(self._tuning), keep_given_labels=True, fine_tune=True)
        data._planned = self._planned
        if not data.task.single_label or self._tuning.positive:
            kind = "--positive" if self._tuning.positive else "several labels in a cell"
            raise ValueError(f"--fine-tune needs one class for each example, and not {kind}. Use --encoder instead.")
        self._tuned = _FineTuningFit(self._tuning, "auto", data, self.folder / "fine-tuning.ckpt")
        check_step_fits(self._tuned.module, data)
        self._plain = None
        if self._tuning.baseline:
            self._plain = _FineTuningFit(self._tuning, "early-stopping", data, self.folder / "baseline.ckpt")
        return super()._read(version)

    def _config(self) -> dict[str, Any]:
        return self._tuned.config

    def _cached_features(self, run: Run, network: Any) -> tuple[Tensor, Tensor, Any]:
        rows, labels = run.loader.dataset.rows, run.loader.dataset.labels
        return self.data.source.train.inputs[rows], labels[rows].long(), network.head

    def _train(self) -> Findings:
        findings, tuned = self._train_method(), self._tuned
        tuned.module.posterior._read_features = self._cached_features
        tuned.train("fine-tuning")
        findings.predictions |= {"frozen": findings.predictions["auto"], "fine-tuned": tuned.predictions()}
        labels = self.data._validation_rows.labels
        frozen, fine_tuned = (
            self.data.task.summarise(findings.predictions[stage]["validation"].argmax(1), labels)["accuracy"]
            for stage in ("frozen", "fine-tuned")
        )
        # Every process must save the same one, whatever its rounding.
        kept = tuned.trainer.strategy.broadcast("fine-tuned" if fine_tuned > frozen else "frozen")
        fit = tuned if kept == "fine-tuned" else self.fit
        fit.save_model(self.folder / "model.ckpt")
        if is_first_process():
            write_text(self.folder / "config.yaml", yaml.safe_dump(fit.config, sort_keys=False))
        findings.predictions["auto"], findings.figures["kept_fine_tuned"] = (
            findings.predictions[kept],
            int(fit is tuned),
        )
        findings.lines = findings.lines if fit is self.fit else {}
        scores = f"{frozen:.1%} frozen, {fine_tuned:.1%} fine-tuned"
        findings.lines["Kept"] = f"the {kept} encoder (noisy validation: {scores})"
        findings.names |= {"auto": "the kept model", "ce": "ordinary fine-tuning"}
        findings.names["early-stopping"] = "ordinary fine-tuning stopped early"
        findings.curves.clear()
        findings.add_curve("fine-tuned", tuned)
        if self._plain is not None:
            self._compare(self._plain, findings)
        return findings
