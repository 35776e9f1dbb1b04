"""One resumable fit of a run."""

import copy
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_noisy._files import write_text
from lightning_noisy._lightning import lightning_cli
from lightning_noisy.app.datasets import BlendCallback, add_blend
from lightning_noisy.app.recipes import Recipe
from lightning_noisy.app.run._callbacks import EpochBar, KeepBestEpoch, SeedEachEpoch
from lightning_noisy.app.run._config import build_config
from lightning_noisy.app.run._folder import AtomicCheckpoints, resume_point
from lightning_noisy.app.run._kind import Kind
from lightning_noisy.app.run._model_file import mean_of, model_entries
from lightning_noisy.app.run._settings import Settings


def make_trainer(settings: Settings, callbacks: list[Callback], files: AtomicCheckpoints | None = None) -> Trainer:
    try:
        return Trainer(
            max_epochs=int(settings.epochs or 0),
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
    """A recipe's module, built from the same configuration that ``fit --config`` takes."""

    def __init__(self, kind: Kind, settings: Settings, recipe: Recipe, checkpoint: Path) -> None:
        self.kind, self.settings, self.recipe, self.checkpoint = kind, settings, recipe, checkpoint
        self.config = build_config(settings, recipe, kind)
        self.resume_from = resume_point(checkpoint)
        self.best_epoch = KeepBestEpoch(recipe.monitor)
        self._files = AtomicCheckpoints()
        config = copy.deepcopy(self.config)
        del config["data"]
        config["trainer"] |= {"logger": False, "devices": 1, "accelerator": settings.accelerator}
        built: Any = lightning_cli(config, run=False)
        self.module = built.model
        # A run that resumes after its last epoch calls no hook, so it blends by a call and not by the callback.
        self._callbacks = [
            callback
            for callback in built.trainer.callbacks
            if type(callback).__module__.startswith("lightning_noisy.") and not isinstance(callback, BlendCallback)
        ]

    def train(self, title: str, *extra: Callback) -> None:
        """Fit to the last epoch, whose weights stay in the module."""
        last = ModelCheckpoint(
            self.checkpoint.parent, self.checkpoint.stem, save_on_train_epoch_end=True, enable_version_counter=False
        )
        bar = EpochBar(title, f"val_{self.kind.metric}")
        callbacks = [*self._callbacks, self.best_epoch, *extra, last, SeedEachEpoch(self.settings.seed), bar]
        self.trainer = make_trainer(self.settings, callbacks, self._files)
        self.trainer.fit(self.module, datamodule=self.kind.data, ckpt_path=self.resume_from, weights_only=True)

    def restore_best_epoch(self) -> None:
        self.best_epoch.best.restore(self.module)

    def blend(self) -> str:
        """Add the classical models, and say with what shares."""
        return add_blend(self.module, self.kind.data, self._callbacks)

    def predictions(self) -> dict[str, Any]:
        """Those of the present weights, for the ``validation`` rows and any ``test`` rows."""
        forward = mean_of(copy.deepcopy(self.module.networks()), self.trainer.strategy.root_device)
        return {part: self.kind.predict(forward, rows) for part, rows in self.kind.data.scored_parts.items()}

    def save_config(self) -> None:
        write_text(self.checkpoint.with_name("config.yaml"), yaml.safe_dump(self.config, sort_keys=False))

    def save_model(self) -> None:
        """Every rank calls this, and the first writes."""
        self._files.extra = model_entries(self.kind.data, self.config)
        self.trainer.save_checkpoint(self.checkpoint.with_name("model.ckpt"), weights_only=True)
