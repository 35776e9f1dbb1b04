"""The base of the two-network modules that drop a growing share of large losses."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_noisy import Run, Step, saved
from lightning_noisy._checks import check_count
from lightning_noisy.modules._two_networks import TwoNetworkModule
from lightning_noisy.parts import NoiseRate, small_loss_by_label
from lightning_noisy.selection import forget_rate, small_loss


class SmallLossModule(TwoNetworkModule):
    """Holds the forget rate, and selects over the global batch.

    Args:
        model: The first network.
        peer: The second, with other initial weights.
        num_classes: The width of the logits.
        noise_rate: The share of wrong labels, or ``"auto"`` to estimate it while training.
        ramp_epochs: The epochs over which the forget rate rises from 0 to the noise rate. Default: a
            quarter of the run, at most the papers' 10.
        class_aware: Drop the same share from every label, so that no class is dropped whole for being
            hard or rare. Tokens and pixels are always selected within their label, each at its own estimated rate.
        **kwargs: See :class:`TwoNetworkModule`.
    """

    _forget_rate: float = saved("forget_rate", 0.0)

    def __init__(
        self,
        model: nn.Module,
        peer: nn.Module | None,
        num_classes: int,
        *,
        noise_rate: float | Literal["auto"] = "auto",
        ramp_epochs: int | None = None,
        class_aware: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, peer, num_classes, **kwargs)
        self._rate = NoiseRate(noise_rate).saved_as("rate")
        self.ramp_epochs = None if ramp_epochs is None else check_count(ramp_epochs, "ramp_epochs", 0)
        self.class_aware = class_aware

    @property
    def noise_rate(self) -> float:
        """The rate in use: the given one, or the current estimate."""
        return self._rate.value

    def forget_rate(self, run: Run) -> float:
        """The share of each batch to drop in this epoch."""
        return forget_rate(run.epoch, self.noise_rate, self.ramp_length(run))

    def select(self, losses: Tensor, labels: Tensor, rate: float) -> Tensor:
        """Return a mask of the examples to keep. Override this for a selection rule of your own.

        Args:
            losses: Over the global batch, without gradient; infinite for rows that cannot be chosen.
            labels: The given labels of the same rows.
            rate: The current forget rate.
        """
        return small_loss(losses, rate, labels if self.class_aware else None)

    def choose(self, step: Step, *losses: Tensor, among: Tensor | None = None) -> list[Tensor]:
        """Apply :meth:`select` to each vector of losses over the global batch; return this rank's masks."""
        if self.per_position and type(self).select is SmallLossModule.select:
            masks = small_loss_by_label(step, torch.stack(losses), self._rate.by_label(self._forget_rate), among)
        else:
            masks = self._choose_rows(step, losses, among)
        self.selections.note(step, *masks, among=among)
        return masks

    def _choose_rows(self, step: Step, losses: tuple[Tensor, ...], among: Tensor | None) -> list[Tensor]:
        candidates = step.valid if among is None else step.valid & among
        scores = torch.where(candidates, torch.stack(losses).detach(), torch.inf)
        scores, labels = scores.nan_to_num(torch.inf, torch.inf, torch.inf), step.labels
        if step.distributed:
            # As one more column, the labels need no collective of their own.
            gathered = step.gather(torch.cat([scores, labels[None]]).T).T
            scores, labels = gathered[:-1], gathered[-1].nan_to_num(posinf=0).long()
        chosen = torch.stack([self.select(row, labels, self._forget_rate) for row in scores]) & (scores < torch.inf)
        return [step.local(mask) for mask in chosen]

    def begin_epoch(self, run: Run) -> None:
        self._forget_rate = self.forget_rate(run)

    def observe(self, step: Step) -> None:
        self._rate.record(step)

    def end_epoch(self, run: Run) -> None:
        self._rate.update()
        run.log("noise_rate", self.noise_rate)
        run.log("forget_rate", self._forget_rate)

    def begin_training(self, run: Run) -> None:
        run.warn_if_too_short(self, self.ramp_length(run) + 1, "for its forget rate to reach the noise rate")

    def ramp_length(self, run: Run) -> int:
        """The epochs over which the forget rate rises."""
        return min(10, run.scaled(1 / 4)) if self.ramp_epochs is None else self.ramp_epochs
