"""Making ``EarlyStopping`` and ``ModelCheckpoint`` agree with methods that train in phases."""

from typing import Any

import torch

from lightning_noisy.core import Engine, phase_at


class Monitors:
    """Early phases are meant to get worse: they overfit, or redraw a layer. So stopping waits for the last one.

    A checkpoint of any phase is a whole model with a score of the same kind, so the best is left to be the best of
    all. If the method's last phase has no part in it, that is reported. Make this once the engine has its plans.
    """

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._run, self._start, self._phase = engine.run, 0, ""
        for method, phases in engine.plans:
            phase, start = phase_at(phases, sum(phase.epochs for phase in phases))
            if start > self._start:
                self._start, self._phase = start, f"the last phase of {type(method).__name__} ({phase.name!r})"
        self._stoppers = [(own, own.divergence_threshold) for own in _named(trainer, "EarlyStopping")]
        self._savers = [own for own in _named(trainer, "ModelCheckpoint") if own.monitor is not None]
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
            self._earlier_best = [(own, own.best_model_score) for own in self._savers if own.best_model_path]

    def hold(self, epoch: int) -> None:
        """Before each check. A score that is not finite, or reaches ``stopping_threshold``, still ends the fit."""
        for stopper, _ in self._stoppers if epoch < self._start else ():
            stopper.best_score = torch.tensor(torch.inf if stopper.mode == "min" else -torch.inf)
            stopper.wait_count, stopper.divergence_threshold = 0, None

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


def _named(trainer: Any, name: str) -> list[Any]:
    # By name, since pytorch_lightning has classes of its own.
    return [own for own in trainer.callbacks if any(base.__name__ == name for base in type(own).__mro__)]
