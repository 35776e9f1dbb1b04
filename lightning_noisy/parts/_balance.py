"""Keeping the balance between classes that a user's class weights or sampler were meant to give."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_noisy.core import Part, Run, Step, Summary, saved

# A class emptied further than this is not restored in full, since a few rows would then make the gradient.
_MOST_FACTOR = 3.0


class ClassBalance(Part):
    """Such weights are worked out from the labels. Correcting the labels empties a rare class, and so undoes them.

    Each class gets its labels' mass back, to the power at which the user's own emphasis goes against class size.
    """

    depends_on_labels = True
    _factors: Tensor | None = saved("factors")
    _has_tags: bool = saved("has_tags", False)

    def __init__(self) -> None:
        self._sums = Summary(_masses).saved_as("sums")

    def prepare(self, run: Run) -> None:
        self._has_tags = run.num_tags > 1

    def apply(self, step: Step, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """From a ``[B, C]`` target, the target and the weights that multiply each class's loss by its factor."""
        if not self._has_tags:
            weights = step._objective.base._row_weights(step.labels)
            self._sums.add(target, step.labels, step.valid, step.valid if weights is None else step.valid * weights)
        if self._factors is None:
            return target, None
        target = target * self._factors
        weights = target.sum(1)
        return target / weights[:, None], weights

    def update(self, label_counts: Tensor) -> None:
        """At an epoch's end, given how many examples have each label."""
        if (sums := self._sums.take()) is None:
            return
        corrected, given, emphasised = sums.float()
        used = (label_counts > 0) & (emphasised > 0)
        sizes, emphasis = label_counts[used].log(), (emphasised / label_counts)[used].log()
        sizes = sizes - sizes.mean()
        # Classes whose sizes differ only by chance show no slope.
        power = min(-float(sizes @ emphasis / (sizes @ sizes + 4 * (1 / label_counts[used]).sum())), 1.0)
        self._factors = None
        if power > 0.1:
            factors = ((given + 1) / (corrected + 1)).clamp_max(_MOST_FACTOR) ** power
            self._factors = factors / (factors @ normalize(corrected, p=1, dim=0))


def _masses(target: Tensor, labels: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
    corrected = torch.where(valid[:, None], target, 0).nansum(0)
    counted = torch.stack([valid.to(target.dtype), weights.to(target.dtype)])
    return torch.cat([corrected[None], target.new_zeros(2, target.shape[1]).index_add_(1, labels, counted)])
