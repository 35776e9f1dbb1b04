"""The second stage of a run with ``--fine-tune``, after the fit on the encoder's frozen features."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_noisy import FineTuningModule, Run, Step
from lightning_noisy.app.models import pinned_name
from lightning_noisy.app.recipes import FINE_TUNING_BATCH, FINE_TUNING_EPOCHS, Recipe, spec
from lightning_noisy.app.run._class_kinds import OneClass
from lightning_noisy.app.run._fit import Fit
from lightning_noisy.app.run._kinds import read_data
from lightning_noisy.app.run._results import Findings
from lightning_noisy.app.run._settings import Settings, is_unset, with_defaults

_NAMES = {
    "auto": "the kept model",
    "frozen": "frozen features",
    "fine-tuned": "robust fine-tuning",
    "ce": "ordinary fine-tuning",
    "early-stopping": "ordinary fine-tuning stopped early",
}
# A new last layer has further to go than the pretrained weights.
_HEAD_RATE = 1e-3


class PlainFineTuning(FineTuningModule):
    """What a run is compared with: the same network, rate and schedule, on the labels as they are."""

    learns_from_checked = False
    changes_training = False

    def parameter_groups(self) -> list[dict[str, Any]]:
        model: Any = self.model
        return [{"params": model.body.parameters()}, {"params": model.head.parameters(), "lr": _HEAD_RATE}]

    def begin_training(self, run: Run) -> None:
        self.train()

    def observe(self, step: Step) -> None:
        pass

    def compute_loss(self, step: Step) -> Tensor:
        return step.losses


def with_fine_tuning_defaults(settings: Settings) -> Settings:
    if not settings.fine_tune:
        return settings
    return with_defaults(settings, {"epochs": FINE_TUNING_EPOCHS, "batch_size": FINE_TUNING_BATCH})


class FineTuning:
    """Fine-tunes the encoder, and keeps the better of the two stages.

    The run's audit is that of the first stage, whose features saw no label.

    Attributes:
        frozen_settings: Those of the first stage: the run that ``--encoder`` would make with its defaults.
        fit: Robust fine-tuning.
        baseline: Plain fine-tuning, if a baseline is wanted.
    """

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings = replace(settings, encoder=settings.fine_tune, fine_tune=None)
        usual = Settings(settings.data, settings.out)
        self.frozen_settings = replace(self._settings, epochs=usual.epochs, batch_size=usual.batch_size, lr=usual.lr)
        self._kind = read_data(OneClass, self._settings, fine_tune=True)
        if not isinstance(self._kind, OneClass) or settings.positive:
            given = "--positive" if settings.positive else "several labels in a cell"
            raise ValueError(f"--fine-tune needs one class for each example, and not {given}. Use --encoder instead.")
        self.fit = self._plan("FineTuningModule", folder / "fine-tuning.ckpt")
        self._kind.check_step_fits(self.fit.module)
        self.baseline = None
        if settings.baseline:
            self.baseline = self._plan("app.run._fine_tune.PlainFineTuning", folder / "baseline.ckpt")

    def train(self, frozen: Fit, findings: Findings) -> Fit:
        """Add this stage to the ``findings`` of the ``frozen`` one, and return the fit that validates better."""
        features = frozen.kind.data.source.train.inputs
        # Both stages hold out the same rows, and the encoder's features show copies best.
        self._kind.data.split = frozen.kind.data.split
        vars(self._kind.data).pop("validation", None)

        def cached_features(run: Run, network: Any) -> tuple[Tensor, Tensor, Any]:
            dataset = run.loader.dataset
            return features[dataset.rows], dataset.labels[dataset.rows].long(), network.head

        self.fit.module.posterior.read_features = cached_features
        self.fit.train("fine-tuning")
        predictions = findings.predictions
        predictions |= {"frozen": predictions["auto"], "fine-tuned": self.fit.predictions()}
        before, after = (
            frozen.kind.scores(predictions[stage]["validation"], frozen.kind.data.validation)["accuracy"].value
            for stage in ("frozen", "fine-tuned")
        )
        # Every process must save the same one, whatever its rounding.
        kept = self.fit.trainer.strategy.broadcast("fine-tuned" if after > before else "frozen")
        predictions["auto"] = predictions[kept]
        findings.figures["kept_fine_tuned"] = int(kept == "fine-tuned")
        if kept == "fine-tuned":
            findings.lines.clear()
        findings.lines["Kept"] = f"the {kept} encoder (noisy validation: {before:.1%} frozen, {after:.1%} fine-tuned)"
        findings.names |= _NAMES
        findings.curves.clear()
        findings.add_curve("fine-tuned", self.fit.best_epoch.accuracies)
        return self.fit if kept == "fine-tuned" else frozen

    def _plan(self, module: str, checkpoint: Path) -> Fit:
        data = self._kind.data
        encoder = data.encoder
        reads = {"inputs": "text"} if "tokens" in encoder else {"inputs": "pictures", "image_size": encoder["size"]}
        network = spec(
            "networks.PretrainedNetwork", name=pinned_name(encoder), num_classes=len(data.class_names), **reads
        )
        # The module's own frozen stage is a linear layer, and the run has a better model to fall back on.
        arguments = {"lr": None if is_unset(self._settings.lr) else self._settings.lr, "keep_frozen": False}
        recipe = Recipe(module, network=network, arguments=arguments, keeps_best_epoch=False)
        return Fit(self._kind, self._settings, recipe, checkpoint)
