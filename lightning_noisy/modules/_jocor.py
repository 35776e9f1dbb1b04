"""JoCoR (Wei, Feng, Chen and An, CVPR 2020).

Two networks agree sooner on right labels than on wrong ones. One joint loss adds their divergence to
their cross-entropies; its smallest values are selected, and both networks learn from them together.
"""

from typing import Any

from torch import Tensor, nn

from lightning_noisy import Step
from lightning_noisy._checks import check_rate
from lightning_noisy.modules._small_loss import SmallLossModule


class JoCoRModule(SmallLossModule):
    """Small-loss selection on a joint loss with co-regularisation.

    Args:
        model: The first network.
        peer: The second, with other initial weights.
        num_classes: The width of the logits.
        agreement_weight: The paper's λ, on the symmetric KL divergence. Its results use 0.85 to 0.95,
            though its code defaults to 0.1.
        **kwargs: ``noise_rate``, ``ramp_epochs`` and the rest, as for :class:`CoTeachingModule`.
    """

    def __init__(
        self,
        model: nn.Module,
        peer: nn.Module | None,
        num_classes: int,
        *,
        agreement_weight: float = 0.9,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, peer, num_classes, **kwargs)
        self.agreement_weight = check_rate(agreement_weight, "agreement_weight")

    def compute_loss(self, step: Step) -> Tensor:
        a, b = step.networks
        log_a, log_b = a.logits.log_softmax(1), b.logits.log_softmax(1)
        divergence = ((log_a.exp() - log_b.exp()) * (log_a - log_b)).sum(1)
        joint = (1 - self.agreement_weight) * (a.losses + b.losses) + self.agreement_weight * divergence
        (picked,) = self.choose(step, joint)
        return step.objective(joint, weight=picked)
