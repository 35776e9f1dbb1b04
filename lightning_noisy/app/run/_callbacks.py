"""Callbacks that only a run needs."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback

from lightning_noisy import BestWeights, ObjectiveCallback, saved
from lightning_noisy.app.process import progress


class KeepBestEpoch(ObjectiveCallback):
    """Keeps the weights with the best validation score, and each epoch's accuracy for the report."""

    accuracies: Sequence[float] = saved("val_accuracy", ())

    def __init__(self, monitor: str) -> None:
        super().__init__()
        self.best = BestWeights().saved_as("best")
        self._monitor = monitor
        #: Whether an epoch has ended since this object was made, as opposed to before a resume.
        self.has_validated = False

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.has_validated = True
            self.accuracies = [*self.accuracies, float(trainer.callback_metrics["val_accuracy"])]
            score = float(trainer.callback_metrics[self._monitor])
            self.best.offer(pl_module, -score if self._monitor == "val_loss" else score)


class EpochBar(Callback):
    """One progress bar for the whole fit."""

    def __init__(self, name: str, metric: str) -> None:
        self._name, self._metric = name, metric
        self._bar: Any = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        total = trainer.max_epochs * trainer.num_training_batches
        self._bar = progress(self._name, total, initial=trainer.global_step, unit="step")

    def on_train_batch_end(self, *_: Any) -> None:
        self._bar.update()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        score = float(trainer.callback_metrics.get(self._metric, torch.nan))
        self._bar.set_postfix_str(f"epoch {trainer.current_epoch + 1}, noisy validation {score:.1%}", refresh=False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        # A bar that is left open is drawn once more at exit, after the error message.
        if self._bar is not None:
            self._bar.close()


class SeedEachEpoch(Callback):
    """Seeds each epoch, so that a resumed run augments as an unbroken one. Lightning saves no random state."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        torch.manual_seed(self._seed * 100_003 + trainer.current_epoch)
