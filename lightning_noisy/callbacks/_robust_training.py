"""Robust training with nothing to choose, by this project's own recipe (docs/methods/robust-training.md)."""

from collections.abc import Sequence

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_noisy import ObjectiveCallback, Run, Step, saved
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.estimation import NoiseEstimate
from lightning_noisy.losses import LossFunction
from lightning_noisy.parts import ClassBalance, LabelPosterior, WeightAverage, check_range

K = dict(gain=2.0, cap=0.9, elr=4.0, elrc=1.0, mixc=0.0, bal=1, capc=0.5, elr0=0.0)


class RobustTrainingCallback(ObjectiveCallback):
    depends_on_labels = takes_tags = True
    normalise_weights = False
    #: From 0, when it believes every label, to 1.
    correction: float = saved("correction", 0.0)
    _caution: float = saved("caution", 0.0)

    def __init__(
        self,
        *,
        strength: float = 3.0,
        average_weights: bool = True,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__(
            unpack=unpack, logits=logits, classification_term=classification_term, ids=ids, num_examples=num_examples
        )
        self.strength = check_range(strength, "strength")
        self._posterior = LabelPosterior().saved_as("posterior")
        self._balance = ClassBalance().saved_as("balance")
        self._average = WeightAverage(self._recency, average_weights).saved_as("average")
        self._recent = self._target = self._weights = None

    @property
    def estimate(self) -> NoiseEstimate | None:
        return self._posterior.tracker.estimate

    def observe(self, step: Step) -> None:
        self._recent = self._posterior.record(step)
        self._target = self._weights = None
        withheld = self._posterior.withheld(step)
        if self.correction or self._caution:
            prior, posterior = self._posterior.beliefs(step, self._recent, self.correction)
            self._target = posterior.lerp_(prior, self._caution)
            self._balance.record(step, self._target)
            if K["bal"]:
                self._target, self._weights = self._balance.apply(self._target)
        if withheld is not None:
            given = torch.zeros_like(step.probs).scatter_(1, step.labels[:, None], 1.0) if self._target is None else self._target
            self._target = torch.where(withheld[:, None], step.unweighted.probs, given)
        self._held = withheld

    def target(self, step: Step) -> Tensor | None:
        return self._target

    def weight(self, step: Step) -> Tensor | None:
        return self._weights

    def penalty(self, step: Step) -> Tensor | None:
        if not (weight := self.strength * min(1, K["elr0"] + K["elr"] * self._caution) * self.correction ** K["elrc"]):
            return None
        apart = (step.unweighted.logits.softmax(1) * (1 - self._recent)).sum(1).clamp_min(1e-4).log()
        return weight * (apart if self._held is None else apart * ~self._held)

    def end_epoch(self, run: Run) -> None:
        self._posterior.update(run)
        if self._posterior.tracker._noise is None:
            return
        self.correction = self._posterior.certainty
        self._caution = min(K["gain"] * self._posterior.memorised, K["cap"] * (1 - K["capc"] * (1 - self.correction))) * self.correction ** K["mixc"]
        self._balance.update(self._posterior.label_counts)

    def end_step(self, run):
        self._steps = run.global_step + 1

    _steps = 1

    def _recency(self) -> float:
        return 2 + 8000 / self._steps
