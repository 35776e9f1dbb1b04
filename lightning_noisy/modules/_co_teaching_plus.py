"""Co-teaching+ (Yu, Han, Yao, Niu, Tsang and Sugiyama, ICML 2019).

Co-teaching's networks drift into agreement, and then teach each other nothing. Running it only among
the examples on which they disagree keeps them apart.

We follow the paper where its code differs. With no disagreement the loss is zero. The loss is true
cross-entropy, where the code applies softmax twice and so bounds it: pass ``loss=`` for that effect,
and expect results that differ from the published ones.
"""

from typing import Any, Literal

from torch import Tensor, nn

from lightning_noisy import Phase, Run, Step
from lightning_noisy._checks import check_choice, check_count
from lightning_noisy.modules._small_loss import SmallLossModule


class CoTeachingPlusModule(SmallLossModule):
    """Co-teaching among the examples that the two networks predict differently.

    Args:
        model: The first network.
        peer: The second, with other initial weights.
        num_classes: The width of the logits.
        warmup_epochs: Plain Co-teaching comes first. Default: a tenth of the run.
        schedule: After its ramp the forget rate stays ``"constant"``, or is ``"increasing"`` to twice the
            noise rate (at most 0.95) by the end of the run.
        **kwargs: ``noise_rate``, ``ramp_epochs`` and the rest, as for :class:`CoTeachingModule`.
    """

    def __init__(
        self,
        model: nn.Module,
        peer: nn.Module | None,
        num_classes: int,
        *,
        warmup_epochs: int | None = None,
        schedule: Literal["constant", "increasing"] = "constant",
        **kwargs: Any,
    ) -> None:
        super().__init__(model, peer, num_classes, **kwargs)
        self.warmup_epochs = None if warmup_epochs is None else check_count(warmup_epochs, "warmup_epochs", 0)
        self.schedule = check_choice(schedule, "schedule", ("constant", "increasing"))

    def plan(self, run: Run) -> list[Phase]:
        warm_up = run.scaled(0.1) if self.warmup_epochs is None else self.warmup_epochs
        return [Phase("warm-up", warm_up), Phase("disagreement")]

    def forget_rate(self, run: Run) -> float:
        rate = super().forget_rate(run)
        ramp = self.ramp_length(run)
        if self.schedule == "constant" or run.epoch <= ramp:
            return rate
        return max(rate, min(rate * (1 + min((run.epoch - ramp) / max(run.planned_epochs - ramp, 1), 1)), 0.95))

    def compute_loss(self, step: Step) -> Tensor:
        a, b = step.networks
        among = None if self.phase.name == "warm-up" else self.disagreement(step)
        picked_by_a, picked_by_b = self.choose(step, a.losses, b.losses, among=among)
        return a.objective(weight=picked_by_b) + b.objective(weight=picked_by_a)
