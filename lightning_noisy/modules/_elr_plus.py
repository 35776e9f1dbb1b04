"""ELR+ (Liu, Niles-Weed, Razavian and Fernandez-Granda, NeurIPS 2020).

Early-learning regularisation with three additions: two networks, each taking its running targets from
the other; targets predicted by a moving average of the weights; and mixup.

Departure: both networks train on the same batch in one step, not an epoch each in turn.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy import Run, Step, saved
from lightning_noisy._checks import check_count, check_range, check_rate
from lightning_noisy.losses import as_distribution, elr_penalty, elr_update
from lightning_noisy.modules._two_networks import TwoNetworkModule
from lightning_noisy.parts import StepGenerator, call_network, class_table, mixup


class ELRPlusModule(TwoNetworkModule):
    """Two networks, their weight averages and mixup. It keeps 8 bytes per example and class.

    Args:
        model: The first network.
        peer: The second, with other initial weights.
        num_classes: The width of the logits.
        beta: The share of a running target kept at each visit.
        strength: The paper's λ.
        mixup_alpha: Of the Beta distribution; 0 turns mixup off.
        average_decay: The final decay of the weight averages.
        ramp_steps: The optimiser steps over which the decay rises. Default: half the run.
        ramp_strength: Raise ``strength`` along the same ramp, as the authors do on CIFAR-100.
        refine_labels: Multiply each mixed label by its target and renormalise, as they also do there.
        top_classes: Keep only this many classes of each target, at 8 bytes each, not 4 for every class.
        seed: Seeds mixup.
        **kwargs: See :class:`NoisyClassifier`.
    """

    mixes_inputs = True
    _ramp_length: float = saved("ramp_steps", 0.0)
    _averaged_at_step: int | None = saved("averaged_at")

    def __init__(
        self,
        model: nn.Module,
        peer: nn.Module | None,
        num_classes: int,
        *,
        beta: float = 0.7,
        strength: float = 3.0,
        mixup_alpha: float = 1.0,
        average_decay: float = 0.997,
        ramp_steps: int | None = None,
        ramp_strength: bool = False,
        refine_labels: bool = False,
        top_classes: int | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, peer, num_classes, **kwargs)
        self.beta, self.strength = check_rate(beta, "beta"), check_range(strength, "strength")
        self.mixup_alpha = check_range(mixup_alpha, "mixup_alpha")
        self.average_decay = check_rate(average_decay, "average_decay")
        self.ramp_steps = None if ramp_steps is None else check_count(ramp_steps, "ramp_steps")
        self.ramp_strength = ramp_strength
        self.refine_labels = refine_labels
        self.seed = seed
        self._generator = StepGenerator(seed).saved_as("generator")
        self._unrounded: list[Tensor] = []
        # They run in training mode, which gives them batch-norm statistics of their own.
        self.averages = nn.ModuleList(copy.deepcopy(network) for network in self.networks()).requires_grad_(False)
        self.top_classes = top_classes
        self.targets = [class_table(top_classes).saved_as("targets") for _ in range(2)]

    def training_logits(self, inputs: Any) -> list[Tensor]:
        with torch.no_grad():
            return [call_network(average, inputs) for average in self.averages]

    def observe(self, step: Step) -> None:
        for table, other in zip(self.targets, reversed(step.networks), strict=True):
            table.write(step, elr_update(table.read(step), other.probs, self.beta))

    def compute_loss(self, step: Step) -> Tensor:
        generator = self._generator.next()
        given = as_distribution(step.labels, step.probs)
        strength = self.strength * (self._ramp() if self.ramp_strength else 1)
        losses = []
        for network, table in zip(self.networks(), self.targets, strict=True):
            inputs, labels, targets = mixup(
                generator, self.mixup_alpha, step.valid, step.inputs, given, table.read(step)
            )
            if self.refine_labels:
                labels = nn.functional.normalize(labels * targets, p=1)
            logits = self.run_network(network, inputs)
            losses.append(step.base_loss(logits, labels) + strength * elr_penalty(logits, targets))
        return losses[0] + losses[1]

    def begin_step(self, run: Run) -> None:
        if self._averaged_at_step != run.global_step:
            self._averaged_at_step = run.global_step
            rate = 1 - self.average_decay * self._ramp() if run.global_step else 1.0
            self._average(rate)

    @torch.no_grad()
    def _average(self, rate: float) -> None:
        averages: list[Tensor] = list(self.averages.parameters())
        now: list[Tensor] = [parameter for network in self.networks() for parameter in network.parameters()]
        if averages[0].itemsize >= 4:
            torch._foreach_lerp_(averages, now, rate)
            return
        # Half precision would round such small steps away.
        self._unrounded = self._unrounded or [average.float() for average in averages]
        torch._foreach_lerp_(self._unrounded, [parameter.float() for parameter in now], rate)
        torch._foreach_copy_(averages, self._unrounded)

    def end_training(self, run: Run) -> None:
        self._unrounded = []

    def begin_training(self, run: Run) -> None:
        self._unrounded = []
        batches = run.num_batches
        if math.isinf(batches):
            batches = run.num_examples / (getattr(run.loader, "batch_size", None) or 128) / run.world_size
        steps = run.planned_epochs * batches / run.accumulation
        self._ramp_length = self._ramp_length or self.ramp_steps or max(1.0, steps / 2)

    def _ramp(self) -> float:
        return math.exp(-5 * (1 - min(self.global_step / self._ramp_length, 1)) ** 2)
