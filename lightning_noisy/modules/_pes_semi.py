"""Progressive early stopping, then MixMatch (Bai et al., NeurIPS 2021).

The block phases are those of :class:`PESCallback`, with the same departures. Afterwards the examples
that are not confident lose their labels but stay in training.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy import NoisyClassifier, Phase, Run, Step, saved
from lightning_noisy._checks import check_range
from lightning_noisy.losses import as_distribution
from lightning_noisy.parts import ConfidentExamples, MixMatch, ProgressiveBlocks, SelectionLog
from lightning_noisy.selection import sharpen

_LARGEST_CLASS_WEIGHT = 3


class PESSemiModule(NoisyClassifier):
    """Stop each block early, then train semi-supervised with the confident examples as the labelled ones.

    Args:
        model: From inputs to logits.
        num_classes: The width of the logits.
        blocks: Names of submodules of ``model``; see :class:`PESCallback`.
        epochs: The epochs for each block; see :class:`PESCallback`.
        augment: From a batch of inputs to a random view of it. Default: those of ``lightning_noisy.augment``,
            for pictures if the batch has four dimensions and for feature vectors otherwise.
        unlabelled_weight: The paper's λ_u.
        ramp_epochs: Over which that weight rises from 0. Default: two fifths of the run, at most 16.
        mixup_alpha: Of the Beta distribution, in the first and the second half of the run.
        lr_scale: Multiplies the learning rate while later blocks are retrained.
        initialiser: Draws new weights for a submodule in place.
        seed: Seeds the new weights, the views and the mixing.
        true_labels: In dataset order, only to log the precision and recall of the confident set.
        **kwargs: See :class:`NoisyClassifier`.
    """

    mixes_inputs = True
    _alpha: float = saved("alpha", 0.0)

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        blocks: Sequence[str | Sequence[str]] | None = None,
        epochs: Sequence[int] | None = None,
        augment: nn.Module | Callable[[Tensor], Tensor] | None = None,
        unlabelled_weight: float = 5.0,
        ramp_epochs: int | None = None,
        mixup_alpha: tuple[float, float] = (4.0, 0.75),
        lr_scale: float = 1.0,
        initialiser: Callable[[nn.Module], Any] | None = None,
        seed: int = 0,
        true_labels: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, num_classes, **kwargs)
        self._blocks = ProgressiveBlocks(blocks, epochs, lr_scale, initialiser)
        self._blocks.check_early(model)
        self._mixmatch = MixMatch(augment, unlabelled_weight, ramp_epochs, seed).saved_as("mixmatch")
        if not isinstance(mixup_alpha, Sequence) or len(mixup_alpha) != 2:
            raise ValueError(f"mixup_alpha must be two numbers, one for each half of the run; got {mixup_alpha!r}.")
        self.mixup_alpha = [check_range(alpha, "Each of mixup_alpha") for alpha in mixup_alpha]
        self.seed = seed
        self.confident = ConfidentExamples().saved_as("confident")
        remedy = "Give the blocks more epochs."
        self._selections = SelectionLog(true_labels, num_classes, remedy=remedy).saved_as("selections")

    def plan(self, run: Run) -> list[Phase]:
        return [*self._blocks.phases(run, self.model), Phase("mixmatch")]

    def begin_phase(self, run: Run) -> None:
        self._blocks.restart(run, self.model, self.phase, self.seed)

    def begin_epoch(self, run: Run) -> None:
        if self.phase.name == "mixmatch":
            self.confident.choose(run)
            self._mixmatch.ramp_up(run)
            self._alpha = self.mixup_alpha[2 * run.epoch >= run.planned_epochs]

    def training_logits(self, inputs: Any) -> list[Tensor]:
        mixing = self.phase.name == "mixmatch"
        return self._mixmatch.guess(self.networks(), inputs) if mixing else super().training_logits(inputs)

    def observe(self, step: Step) -> None:
        self.confident.record(step)

    def compute_loss(self, step: Step) -> Tensor:
        if self.phase.name != "mixmatch":
            return step.objective()
        labelled = self.confident.mask.read(step)
        self._selections.note(step, labelled)
        targets = torch.where(labelled[:, None], as_distribution(step.labels, step.probs), sharpen(step.probs))
        weights = self.confident.class_weights.clamp_max(_LARGEST_CLASS_WEIGHT)
        terms, _ = self._mixmatch.terms(partial(self.run_network, self.model), step, targets, self._alpha, weights)
        return step.objective(MixMatch.balance(terms, labelled, step.mean(labelled[:, None].to(terms.dtype))))
