"""Robust targets for labels per token or pixel: the posterior of each position's class, from this visit alone."""

import torch
from torch import Tensor

from lightning_noisy.core import Part, Step
from lightning_noisy.losses import as_distribution
from lightning_noisy.parts._position_tracker import PositionTracker
from lightning_noisy.posterior import position_targets, sureness

# What a checked position counts for.
_CHECKED_WEIGHT = 8.0


class PositionTargets(Part):
    """Gives each position the posterior of its class as its target, and a checked one its true label."""

    def __init__(self) -> None:
        self.only_for("positions")
        self.tracker = PositionTracker(resisted=True).saved_as("tracker")

    def record(self, step: Step) -> tuple[Tensor, Tensor | None]:
        """The step's targets, and its weights if any example is checked."""
        assert step.positions is not None
        tracker = self.tracker
        logits = step.unweighted.logits.detach()
        truth = tracker.record(step)
        sharpening = sureness(tracker.progress)
        target = position_targets(
            logits, step.labels, tracker.transition, tracker.small, sharpening, step.positions.is_sequence
        )
        if truth is None:
            return target, None
        known = truth >= 0
        target = torch.where(known[:, None], as_distribution(truth * known, target), target)
        return target, 1 + (_CHECKED_WEIGHT - 1) * known
