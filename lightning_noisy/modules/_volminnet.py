"""VolMinNet (Li, Liu, Han, Niu and Sugiyama, ICML 2021).

Many matrices explain the noisy posteriors equally well. The true one spans the smallest simplex that
holds them, so T is learned with the network under a penalty on its volume, and needs no anchor points.

Departures from the paper and its code:

- T is the paper's transpose, and shares the network's optimiser as a group with its own rate and no decay.
- T starts with half its weight on the diagonal for any class count; the authors give two starting values.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy import Step
from lightning_noisy._checks import check_range
from lightning_noisy.losses import forward_corrected_loss, full_precision
from lightning_noisy.modules._learned_transition import LearnedTransitionModule


class VolMinNetModule(LearnedTransitionModule):
    """Learn the network and T together: forward correction plus ``strength * log|det T|``.

    ``fit`` ends on the epoch at which ``p @ T`` best predicts the noisy validation labels; without any, on the last.

    Args:
        model: From inputs to logits.
        num_classes: The width of the logits.
        strength: The paper's λ, on the volume.
        transition_lr: T's learning rate, before any scheduler.
        initial_weight: The paper's w: before its rows are normalised, T has 1 on the diagonal and ``sigmoid(w)``
            elsewhere. Default: ``-log(C - 2)``, and at most ``-log(2)``.
        **kwargs: See :class:`NoisyClassifier`.
    """

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        strength: float = 1e-4,
        transition_lr: float = 0.01,
        initial_weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, num_classes, **kwargs)
        self.strength = check_range(strength, "strength")
        self.transition_lr = check_range(transition_lr, "transition_lr")
        start = -math.log(max(num_classes - 2, 2)) if initial_weight is None else initial_weight
        self.transition_weights = nn.Parameter(
            torch.full((num_classes, num_classes), check_range(start, "initial_weight", -30, 5))
        )

    @property
    def transition_matrix(self) -> Tensor:
        """The current ``T[i, j] = P(noisy = j | clean = i)``."""
        return self._transition().detach()

    def compute_loss(self, step: Step) -> Tensor:
        transition = self._transition()
        losses = forward_corrected_loss(step.logits, step.labels, transition)
        return step.objective(losses) + self.strength * torch.linalg.slogdet(transition).logabsdet

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.groups_beside(self.transition_weights, self.transition_lr)

    def _transition(self) -> Tensor:
        diagonal = torch.eye(self.num_classes, dtype=torch.bool, device=self.transition_weights.device)
        matrix = full_precision(self.transition_weights).sigmoid().masked_fill(diagonal, 1)
        return matrix / matrix.sum(1, keepdim=True)
