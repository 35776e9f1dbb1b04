"""Decoupling (Malach and Shalev-Shwartz, NeurIPS 2017).

The usual rule updates on mistakes, and late in training most "mistakes" are wrong labels. Here two
networks update only where they disagree with each other, which the labels have no say in. So it needs
no noise rate, but what it selects is as noisy as the rest.
"""

from typing import Any

from torch import Tensor, nn

from lightning_noisy import Phase, Run, Step
from lightning_noisy._checks import check_count
from lightning_noisy.modules._two_networks import TwoNetworkModule

# As in the authors' code, the summed loss is divided by at least this share of the batch.
_SMALLEST_SHARE = 0.1


class DecouplingModule(TwoNetworkModule):
    """Two networks that learn only from the examples they predict differently.

    Args:
        model: The first network.
        peer: The second, with other initial weights.
        num_classes: The width of the logits.
        warmup_epochs: Train on everything first.
        **kwargs: See :class:`TwoNetworkModule`.
    """

    # An easy class rightly draws no disagreement.
    starvation_remedy = None

    def __init__(
        self, model: nn.Module, peer: nn.Module | None, num_classes: int, *, warmup_epochs: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(model, peer, num_classes, **kwargs)
        self.warmup_epochs = check_count(warmup_epochs, "warmup_epochs", 0)

    def plan(self, run: Run) -> list[Phase]:
        return [Phase("warm-up", self.warmup_epochs), Phase("disagreement")]

    def compute_loss(self, step: Step) -> Tensor:
        a, b = step.networks
        if step.epoch < self.warmup_epochs:
            return a.objective() + b.objective()
        differ = self.disagreement(step)
        self.note_selection(step, differ)
        weight = differ / step.mean(differ[:, None].to(step.logits.dtype)).clamp_min(_SMALLEST_SHARE)
        return a.objective(weight=weight, normalise=False) + b.objective(weight=weight, normalise=False)
