"""Self-paced learning (Kumar, Packer and Koller, NeurIPS 2010).

Train on the examples whose loss is below an "age" that grows, so that easy ones come first. Wrong
labels are the hardest of all. The paper has no standard schedule; these two stop short of admitting
everything, which on noisy labels would undo the gain.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from lightning_noisy import ObjectiveCallback, Phase, Run, Step, saved
from lightning_noisy._checks import check_choice, check_count, check_range
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.losses import LossFunction
from lightning_noisy.parts import NoiseRate, SelectionLog, small_loss_by_label
from lightning_noisy.selection import running_quantile

_DECAY = 0.9


class SelfPacedCallback(ObjectiveCallback):
    """Keep the examples whose cross-entropy to their given label is at most the age, λ.

    With labels per token or pixel, each label has a λ of its own: that quantile of its losses in the global batch.

    Args:
        pacing: ``"quantile"``: λ follows a running quantile of the losses, which rises from ``start`` times the
            clean share to all of it over the first half of the paced epochs. ``"geometric"``: λ begins where that
            quantile stands after the warm-up, or at ``age``, and is multiplied by ``growth`` each epoch.
        noise_rate: The share of wrong labels, or ``"auto"`` to estimate it.
        warmup_epochs: Train on everything first: an untrained network finds nothing easy. Default: a tenth of the run.
        start: See ``pacing``.
        age: The first λ of geometric pacing.
        growth: Default: λ doubles over the run.
        true_labels: In dataset order, only to log the precision and recall of the selection.
        unpack: This and the arguments after it are those of :class:`ObjectiveCallback`.
    """

    _quantile: float = saved("quantile", 1.0)
    _age: Tensor = saved("age")

    def __init__(
        self,
        pacing: Literal["quantile", "geometric"] = "quantile",
        *,
        noise_rate: float | Literal["auto"] = "auto",
        warmup_epochs: int | None = None,
        start: float = 0.9,
        age: float | None = None,
        growth: float | None = None,
        true_labels: Any = None,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__(
            unpack=unpack, logits=logits, classification_term=classification_term, ids=ids, num_examples=num_examples
        )
        self.pacing = check_choice(pacing, "pacing", ("quantile", "geometric"))
        if pacing == "quantile" and (age is not None or growth is not None):
            raise ValueError("age and growth belong to geometric pacing; pass pacing='geometric'.")
        self.warmup_epochs = None if warmup_epochs is None else check_count(warmup_epochs, "warmup_epochs")
        self.start = check_range(start, "start", 0, 1)
        self.age = None if age is None else check_range(age, "age")
        self.growth = None if growth is None else check_range(growth, "growth", 1)
        self._rate = NoiseRate(noise_rate if age is None else 0.0).saved_as("rate")
        remedy = "Lengthen warmup_epochs, or raise start."
        self._selections = SelectionLog(true_labels, remedy=remedy, prefix="self_paced/").saved_as("selections")

    @property
    def noise_rate(self) -> float:
        """The rate in use: the given one, or the current estimate."""
        return self._rate.value

    def plan(self, run: Run) -> list[Phase]:
        return [Phase("warm-up", self.warmup_epochs or run.scaled(0.1)), Phase("pacing")]

    def prepare(self, run: Run) -> None:
        if self.per_position and self.pacing == "geometric":
            raise ValueError(
                "With labels per token or pixel, one age for all classes would admit only the background. Pass "
                "pacing='quantile', which paces each label by itself."
            )

    def begin_epoch(self, run: Run) -> None:
        warm_up = self.plan(run)[0].epochs
        done = run.epoch - warm_up
        length = max(run.planned_epochs - warm_up, 1)
        risen = min(max(2 * done / length, 0), 1)
        self._quantile = (1 - self.noise_rate) * (self.start + (1 - self.start) * risen)
        if self.pacing == "geometric" and done > 0:
            self._age = self._age * (self.growth or 2 ** (1 / length))
        elif done == 0 and self.age is not None:
            self._age = torch.tensor(self.age, device=run.device)

    def observe(self, step: Step) -> None:
        self._rate.record(step)
        if not self.per_position and (self.pacing == "quantile" or self.phase.name == "warm-up"):
            losses = step.gather(step.label_losses)
            self._age = running_quantile(self._age, losses, self._quantile, _DECAY)

    def weight(self, step: Step) -> Tensor | None:
        if self.phase.name == "warm-up":
            return None
        if self.per_position:
            # The share that is not yet admitted, for being hard, comes from every label alike.
            kept = (1 - self._rate.by_label(self.noise_rate)) * self._quantile / (1 - self.noise_rate)
            (easy,) = small_loss_by_label(step, step.label_losses[None], 1 - kept)
        else:
            # Through the global batch, which observe has gathered already: it then takes no second collective.
            easy = step.local(step.gather(step.label_losses) <= self._age)
        self._selections.note(step, easy)
        return easy

    def end_epoch(self, run: Run) -> None:
        self._rate.update()
        run.log("self_paced/noise_rate", self.noise_rate)
        if not self.per_position:
            run.log("self_paced/age", self._age)
