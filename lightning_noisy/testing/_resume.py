"""The second row of the contract: a stopped fit goes on as if it had not stopped."""

import copy
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_noisy.core import save_method
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject, require, require_learned, require_same_weights


class _SaveEverywhere(Callback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == 1 and trainer.current_epoch % 2:
            trainer.save_checkpoint(self.folder / f"middle-{trainer.current_epoch}.ckpt")

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.current_epoch % 3 == 0:
            trainer.save_checkpoint(self.folder / f"validation-{trainer.current_epoch}.ckpt")


class _StateAtFirstStep(Callback):
    """Reads the method's state as the first resumed step begins."""

    def __init__(self, method: Any) -> None:
        self.method = method
        self.state: dict[str, Any] | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # Ahead of the method's begin_step, which is a part of that step.
        trainer.callbacks = [self, *(callback for callback in trainer.callbacks if callback is not self)]

    def on_train_batch_start(self, *_: Any) -> None:
        self.state = self.state or copy.deepcopy(save_method(self.method))


class _SeedEachEpoch(Callback):
    """Lightning does not save the random state, and a method may not rely on it being saved."""

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        torch.manual_seed(trainer.current_epoch)


def resumes(subject: Subject) -> None:
    """From any epoch's end it reaches the same weights; from mid-epoch it keeps its state and goes on learning."""
    problem = subject.adapt(Problem())
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(Be aware that when using|resuming from a checkpoint).*")
        folder = Path(name)
        each_epoch = ModelCheckpoint(folder, "end-{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        unbroken = subject.build(problem)
        unbroken.run([_SeedEachEpoch(), _SaveEverywhere(folder), each_epoch], enable_checkpointing=True)
        require_learned(unbroken, "Without a stop")
        for path in sorted(folder.iterdir()):
            checkpoint = torch.load(path, weights_only=True)
            fit = subject.build(problem, seed=1)
            saved = (
                checkpoint["lightning_noisy"] if subject.is_module else checkpoint["callbacks"][fit.method.state_key]
            )
            require("format_version" in saved, "The saved state has no format version.")
            if path.name.endswith("epoch=7.ckpt"):
                continue
            reader = _StateAtFirstStep(fit.method)
            fit.run([_SeedEachEpoch(), reader], resume=path)
            if path.name.startswith("middle"):
                require(_equal(saved, reader.state), f"Resuming from {path.name} changed the saved state.")
                require_learned(fit, f"Resumed from {path.name}", unbroken.kappa / 2)
            else:
                require_same_weights(fit.weights, unbroken.weights, 1e-6, f"Resumed from {path.name}")
        if subject.is_module:
            unbroken.trainer.save_checkpoint(folder / "final.ckpt")
            method: Any = subject.method
            loaded = method.load_from_checkpoint(
                folder / "final.ckpt", model=subject.network(problem), weights_only=True
            )
            inputs = problem.draw(8, 3)[0]
            require(
                torch.equal(loaded.eval()(inputs), unbroken.module.eval()(inputs)),
                "A loaded module predicts otherwise.",
            )


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and torch.equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return bool(first == second)
