"""One resumable fit of a run."""

import copy
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_noisy._lightning import lightning_cli
from lightning_noisy.app.datasets import BlendCallback, FileDataModule, add_blend
from lightning_noisy.app.recipes import Recipe, blended, choose_recipe
from lightning_noisy.app.run._callbacks import EpochBar, KeepBestEpoch, SeedEachEpoch
from lightning_noisy.app.run._config import build_config
from lightning_noisy.app.run._folder import AtomicCheckpoints, resume_point
from lightning_noisy.app.run._model_file import model_entries, predict_logits
from lightning_noisy.app.run._settings import Settings


def make_trainer(settings: Settings, callbacks: list[Callback], files: AtomicCheckpoints | None = None) -> Trainer:
    try:
        return Trainer(
            max_epochs=settings.epochs,
            accelerator=settings.accelerator,
            devices=int(settings.devices) if str(settings.devices).isdecimal() else settings.devices,
            precision=settings.precision,  # type: ignore[arg-type]
            callbacks=callbacks,
            plugins=files,
            enable_checkpointing=files is not None,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        given = f"--accelerator {settings.accelerator} --devices {settings.devices} --precision {settings.precision}"
        raise ValueError(f"Cannot run with {given}: {error}") from None


class Fit:
    """A method's module, built from the same configuration that ``fit --config`` takes."""

    def __init__(
        self, settings: Settings, method: str, data: FileDataModule, checkpoint: Path, may_blend: bool = True
    ) -> None:
        self.settings, self.data, self.checkpoint, self._may_blend = settings, data, checkpoint, may_blend
        self.recipe, self.config = self._plan(method)
        self.resume_from = resume_point(checkpoint)
        self.best_epoch, self._files = KeepBestEpoch(self.recipe.monitor), AtomicCheckpoints()
        config = copy.deepcopy(self.config)
        del config["data"]
        config["trainer"] |= {"logger": False, "devices": 1, "accelerator": settings.accelerator}
        built: Any = lightning_cli(config, run=False)
        self.module = built.model
        ours = [own for own in built.trainer.callbacks if type(own).__module__.startswith("lightning_noisy.")]
        # A run that resumes after its last epoch calls no hook, so blending is a step of its own.
        self._callbacks = [own for own in ours if not isinstance(own, BlendCallback)]

    def train(self, title: str, *extra: Callback) -> None:
        """Fit to the last epoch, whose weights stay in the module."""
        last = ModelCheckpoint(
            self.checkpoint.parent, self.checkpoint.stem, save_on_train_epoch_end=True, enable_version_counter=False
        )
        callbacks = [*self._callbacks, self.best_epoch, *extra, last, SeedEachEpoch(self.settings.seed)]
        self.trainer = make_trainer(self.settings, [*callbacks, EpochBar(title, self._shown())], self._files)
        self.trainer.fit(self.module, datamodule=self.data, ckpt_path=self.resume_from, weights_only=True)

    def restore_best_epoch(self) -> None:
        self.best_epoch.best.restore(self.module)

    def blend(self) -> str:
        """Add the classical models, and say with what shares."""
        return add_blend(self.module, self.data, self._callbacks)

    def save_model(self, path: Path) -> None:
        """Every rank calls this, and the first writes."""
        self._files.extra = self._entries()
        self.trainer.save_checkpoint(path, weights_only=True)

    def predictions(self) -> dict[str, Any]:
        """The logits of the present weights, for the ``validation`` rows and any ``test`` rows."""
        source, device = self.data.source, self.trainer.strategy.root_device
        parts = {"validation": self.data._validation_rows, "test": source.test}
        networks = copy.deepcopy(self.module.networks())
        return {
            name: predict_logits(networks, rows.inputs, self.data.preprocessing, device)
            for name, rows in parts.items()
            if rows is not None
        }

    def _plan(self, method: str) -> tuple[Recipe, dict[str, Any]]:
        recipe = choose_recipe(method, self.data)
        if method == "auto" and self.settings.model is None and self._may_blend:
            recipe = blended(recipe, self.data)
        return recipe, build_config(self.settings, recipe, self.data)

    def _entries(self) -> dict[str, Any]:
        return model_entries(self.data, self.config)

    def _shown(self) -> str:
        """The metric on the progress bar."""
        return "val_accuracy"
