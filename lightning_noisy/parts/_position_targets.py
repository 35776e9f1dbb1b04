"""Robust targets for labels per token or pixel: the posterior of each position's class, from this visit alone."""

import torch
from torch import Tensor

from lightning_noisy.core import Part, Step
from lightning_noisy.losses import as_distribution
from lightning_noisy.parts._position_tracker import PositionTracker

# The tracker's progress over which the posterior goes from as it is to squared.
_SHARPENING = (0.3, 0.5)
# What a checked position counts for.
_CHECKED_WEIGHT = 4.0


class PositionTargets(Part):
    """Targets ``q ∝ p · T[:, label]``, which are squared once the network has learned the smaller classes.

    Training on the posterior is forward correction, under which a network still memorises in the end. Squaring pushes
    a disputed position to one side, where it stays. It moves no decision, except between two small classes, whose
    likelihood is left unsquared because a wrong type is otherwise hardly ever overruled.
    """

    def __init__(self) -> None:
        self.only_for("positions")
        self.tracker = PositionTracker(resisted=True).saved_as("tracker")

    def record(self, step: Step) -> tuple[Tensor, Tensor | None]:
        """The step's targets, and its weights if any example is checked."""
        tracker = self.tracker
        truth = tracker.record(step)
        sharpening = ((tracker.progress - _SHARPENING[0]) / (_SHARPENING[1] - _SHARPENING[0])).clamp(0, 1)
        small = tracker.shares < tracker.shares.max() / 2
        evidence = tracker.transition.clamp_min(1e-30).log() * (1 + sharpening * ~(small[:, None] & small))
        logits = step.unweighted.logits.detach()
        # With the classes first, the softmax of a few classes is several times as fast on a CPU.
        scores = evidence.to(logits.dtype).index_select(1, step.labels).addcmul_(logits.T, 1 + sharpening)
        target = scores.softmax(0).T
        if truth is None:
            return target, None
        known = truth >= 0
        return torch.where(known[:, None], as_distribution(truth * known, target), target), 1 + (
            _CHECKED_WEIGHT - 1
        ) * known
