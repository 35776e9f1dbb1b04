"""Small-loss selection among tokens or pixels, within each label, so that the background crowds no class out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_noisy._checks import listed_classes, worded
from lightning_noisy.core import Part, Run, Step, Tally, saved
from lightning_noisy.estimation import lost_classes

# Losses are compared on a log scale between these, in this many bins.
_SMALLEST, _LARGEST, _BINS = 1e-5, 30.0, 256


def small_loss_by_label(step: Step, losses: Tensor, rates: Tensor, among: Tensor | None = None) -> list[Tensor]:
    """For each row of ``losses``, drop the largest share ``rates[label]`` of each label's, over the global batch.

    It counts the losses in bins and keeps whole bins, so it needs no sorting and only one small collective.
    """
    size = step.logits.shape[1]
    candidates = step.valid if among is None else step.valid & among
    losses = losses.detach()
    candidates = candidates & losses.isfinite()
    scaled = (losses.nan_to_num().clamp(_SMALLEST, _LARGEST) / _SMALLEST).log() / math.log(_LARGEST / _SMALLEST)
    networks = torch.arange(len(losses), device=losses.device)[:, None]
    bins = (networks * size + step.labels) * _BINS + (scaled * (_BINS - 1)).long()
    counts = losses.new_zeros(len(losses) * size * _BINS).index_add_(0, bins.flatten(), candidates.flatten().to(losses))
    counts = step.sum(counts).view(len(losses), size, _BINS)
    kept = counts.cumsum(2) - counts < ((1 - rates) * (1 - 1e-6))[:, None] * counts.sum(2, keepdim=True)
    masks = list(kept.flatten()[bins] & candidates)
    if (exchange := step.reducer.exchange) is not None:
        base = step.reducer.base
        totals = (counts * kept).sum(2)
        weights = base.class_weights if base.divide_by_class_weights else None
        for mask, total in zip(masks, totals, strict=True):
            exchange.declare(mask, (total if weights is None else total * weights).sum())
    return masks


class SmallClassWatch(Part):
    """Warns at the end of a fit on tokens or pixels if the network predicts some class nowhere that it is labelled.

    Args:
        remedy: Ends the warning.
    """

    _lost: Sequence[int] = saved("lost", ())

    def __init__(self, remedy: str) -> None:
        self.only_for("positions")
        self._remedy = remedy
        self._counts = Tally().saved_as("counts")

    def observe(self, step: Step) -> None:
        right = step.logits.detach().argmax(1) == step.labels
        self._counts.add(
            "counts", torch.stack([step.count_by_class(step.labels), step.count_by_class(step.labels, right)])
        )

    def end_epoch(self, run: Run) -> None:
        for labelled, right in self._counts.take().values():
            self._lost = lost_classes(right, labelled, factor=100, least=20)

    def end_training(self, run: Run) -> None:
        if (lost := self._lost) and not run.fast_dev_run:
            listed, remedy = listed_classes(lost, run.class_names), worded(self._remedy, "Try --method auto.")
            run.warn(f"The model hardly ever predicts class {listed}, so training is starving it. {remedy}")
