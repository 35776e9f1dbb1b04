"""SELFIE (Song, Kim and Lee, ICML 2019).

Small-loss selection throws away examples that could be mended. One whose predicted class has been
steady is given that class as its label and trained on too.

Departures: a history must be full before it counts, since an empty one has no entropy; and a restart
returns to the initial weights under the same optimiser and schedule, which keeps a pretrained start.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_noisy import ExampleTable, ObjectiveCallback, Phase, Run, Step, Tally, saved
from lightning_noisy._checks import check_count, check_range
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.losses import LossFunction, pick
from lightning_noisy.parts import NoiseRate, SelectionLog
from lightning_noisy.selection import small_loss

_NONE = -1


def steadiest_class(history: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """The commonest class in each row, and the row's entropy as a share of the largest possible."""
    votes = (history[:, :, None] == history[:, None, :]).sum(2)
    uncertainty = -(votes / history.shape[1]).log().mean(1) / math.log(num_classes)
    return pick(history, votes.argmax(1)), uncertainty


class SELFIECallback(ObjectiveCallback):
    """Train on small-loss examples, and on those whose label can be refurbished.

    Args:
        noise_rate: The share of wrong labels, or ``"auto"`` to estimate it.
        warmup_epochs: Cross-entropy at the start of each round. Default: a quarter of the round.
        history: How many predictions must agree. Default: the warm-up's length, from 3 to the paper's 15.
        uncertainty: The most entropy a history may have. The default demands unanimity.
        restarts: How often to start over, keeping the refurbished labels. The rounds share the run
            equally. Default: the paper's 2, or fewer to give each round 30 epochs.
        true_labels: In dataset order, only to log the precision and recall of the selection.
        unpack: This and the arguments after it are those of :class:`ObjectiveCallback`.
    """

    _initial: dict[str, Tensor] | None = saved("initial")
    _restarted: bool = saved("restarted", False)

    def __init__(
        self,
        noise_rate: float | Literal["auto"] = "auto",
        *,
        warmup_epochs: int | None = None,
        history: int | None = None,
        uncertainty: float = 0.05,
        restarts: int | None = None,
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
        self._rate = NoiseRate(noise_rate).saved_as("rate")
        self.warmup_epochs = None if warmup_epochs is None else check_count(warmup_epochs, "warmup_epochs")
        self.history = None if history is None else check_count(history, "history")
        self.uncertainty = check_range(uncertainty, "uncertainty", 0, 1)
        self.restarts = None if restarts is None else check_count(restarts, "restarts", 0)
        self.predictions = ExampleTable(1, fill=_NONE, dtype=torch.int32).saved_as("predictions")
        self.refurbished = ExampleTable(fill=_NONE, dtype=torch.int32).saved_as("refurbished")
        self._counts = Tally().saved_as("counts")
        self._selections = SelectionLog(true_labels, prefix="selfie/").saved_as("selections")

    @property
    def shardable(self) -> bool:
        return self.restarts == 0

    @property
    def noise_rate(self) -> float:
        """The rate in use: the given one, or the current estimate."""
        return self._rate.value

    def plan(self, run: Run) -> list[Phase]:
        rounds = min(3, max(1, run.planned_epochs // 30)) if self.restarts is None else self.restarts + 1
        length = run.planned_epochs // rounds
        warm_up = self.warmup_epochs or max(1, length // 4)
        self.predictions.width = self.history or min(15, max(3, warm_up))
        return [Phase("warm-up", warm_up), Phase("refurbishing", max(1, length - warm_up))] * rounds

    def prepare(self, run: Run) -> None:
        if len(self.plan(run)) > 2:
            self._initial = run.copy_weights()

    def begin_phase(self, run: Run) -> None:
        if self.phase.name == "warm-up" and self._initial is not None:
            run.rewind(self._initial)
            self.predictions.values.fill_(_NONE)
            self._restarted = True

    def observe(self, step: Step) -> None:
        if not self._restarted:
            self._rate.record(step)
        history = self.predictions.read(step)
        if self.phase.name == "refurbishing":
            mode, uncertainty = steadiest_class(history, step.logits.shape[1])
            steady = (uncertainty <= self.uncertainty) & (history[:, -1] != _NONE)
            self.refurbished.write(step, torch.where(steady, mode, self.refurbished.read(step)))
        confidence, predicted = step.probs.max(1, keepdim=True)
        # A NaN is no prediction.
        self.predictions.write(step, torch.where(confidence > 0, torch.cat([predicted, history[:, :-1]], 1), history))

    def target(self, step: Step) -> Tensor | None:
        if self.phase.name == "warm-up":
            return None
        refurbished = self.refurbished.read(step)
        return torch.where(refurbished != _NONE, refurbished, step.labels)

    def weight(self, step: Step) -> Tensor | None:
        if self.phase.name == "warm-up":
            return None
        columns = torch.stack([step.label_losses, self.refurbished.read(step) != _NONE], 1)
        losses, mended = step.gather(columns).unbind(1)
        kept = step.local(small_loss(losses, self.noise_rate) | (mended == 1))
        self._selections.note(step, kept)
        # Starvation is judged by the label trained on, not the given one.
        self._counts.add("seen", step.count_by_class(step.labels))
        self._counts.add("kept", step.count_by_class(step.target, kept))
        return kept

    def end_epoch(self, run: Run) -> None:
        if not self._restarted:
            self._rate.update()
        if counts := self._counts.take():
            run.warn_if_starving(self, counts["kept"], counts["seen"], "Lengthen warmup_epochs.")
        run.log("selfie/noise_rate", self.noise_rate)
        run.log("selfie/refurbished_share", (self.refurbished.values != _NONE).float().mean())
