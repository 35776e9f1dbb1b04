"""Making ``EarlyStopping`` and ``ModelCheckpoint`` agree with methods that train in phases."""

from typing import Any

import torch

from lightning_noisy._lightning._internals import has_class_named
from lightning_noisy.core import Engine, phase_at


class Monitors:
    """Early phases are meant to get worse: they overfit, or redraw a layer. So stopping waits for the last one.

    A checkpoint of any phase is a whole model with a score of the same kind, so the best is left to be the best of
    all. If the method's last phase has no part in it, that is reported. Make this once the engine has its plans.
    """

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._run = engine.run
        self._start = 0
        self._phase = ""
        for method, phases in engine.plans:
            phase, start = phase_at(phases, sum(phase.epochs for phase in phases))
            if start > self._start:
                self._start = start
                self._phase = f"the last phase of {type(method).__name__} ({phase.name!r})"
        self._stoppers = [(stopper, stopper.divergence_threshold) for stopper in _callbacks(trainer, "EarlyStopping")]
        self._savers = [saver for saver in _callbacks(trainer, "ModelCheckpoint") if saver.monitor is not None]
        self._earlier_best: list[tuple[Any, Any]] = []
        if self._stoppers and trainer.current_epoch < self._start and not trainer.fast_dev_run:
            self._run.warn(
                f"EarlyStopping starts counting at epoch {self._start}, with {self._phase}. To stop sooner, shorten "
                "the phases; by default they scale with max_epochs."
            )

    def begin_epoch(self, epoch: int) -> None:
        if epoch == self._start > 0:
            self.hold(epoch - 1)
            self.release()
            self._earlier_best = [(saver, saver.best_model_score) for saver in self._savers if saver.best_model_path]

    def hold(self, epoch: int) -> None:
        """Before each check. A score that is not finite, or reaches ``stopping_threshold``, still ends the fit."""
        for stopper, _ in self._stoppers if epoch < self._start else ():
            stopper.best_score = torch.tensor(torch.inf if stopper.mode == "min" else -torch.inf)
            stopper.wait_count = 0
            stopper.divergence_threshold = None

    def release(self) -> None:
        for stopper, threshold in self._stoppers:
            stopper.divergence_threshold = threshold

    def end_training(self) -> None:
        for saver, score in self._earlier_best:
            if saver.best_model_score == score:
                self._run.warn(
                    f"The best checkpoint by {saver.monitor} is from before {self._phase}, which began at epoch "
                    f"{self._start}. On noisy validation labels a loss favours such a model; accuracy does not."
                )


def _callbacks(trainer: Any, name: str) -> list[Any]:
    return [callback for callback in trainer.callbacks if has_class_named(callback, name)]
