"""A loss that calls none of torch's: its labels come from the batch, and its gradient shows whether they are right."""

from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, as_labels, as_tensor
from lightning_noisy._lightning.capture._calls import LossCall
from lightning_noisy._lightning.capture._discovery import fits_grid, is_distribution
from lightning_noisy.core import PASS_UNPACK, Run, Step, class_axis, without_channel
from lightning_noisy.losses import as_distribution, pick

# The share of rows whose gradient may raise another class than the label. It is about a half under mixup, and 0 for a
# loss of the label alone.
_MOST_ASTRAY = 0.2
# Over tokens or pixels, a cross-entropy weights the positions of one label alike, up to this much rounding.
_EVEN = 0.02


class ByHand:
    """Stands in for the missing call, and checks that the loss raises each row's label."""

    def __init__(self) -> None:
        self._yes_no: bool | None = None
        self._counts: Any = 0
        #: The weight that the loss gave each row of the last step.
        self.weights: Tensor | None = None

    def call(self, logits: Tensor, given: Any) -> LossCall:
        """As if ``logits`` had been scored against the batch's labels by torch's own loss."""
        labels = as_tensor(given, "The batch's labels").to(logits.device)
        if fits_grid(logits, labels):
            return _over_positions(logits, without_channel(labels))
        matrix = labels.shape == logits.shape and logits.numel() > len(logits)
        if self._yes_no is None:
            self._yes_no = logits.numel() == len(logits) or (matrix and not is_distribution(labels))
            if self._yes_no and (labels.numel() != logits.numel() or ((labels < 0) | (labels > 1)).any()):
                raise ValueError(
                    f"The network gives scores of shape {tuple(logits.shape)}, so each needs a label of 0 or 1; the "
                    f"batch's are of shape {tuple(labels.shape)}, from {labels.min():g} to {labels.max():g}. "
                    + PASS_UNPACK
                )
        if self._yes_no:
            return LossCall("scores", logits, logits, labels.reshape(logits.shape).float())
        if matrix:
            return LossCall("logits", logits, logits, labels.float())
        whole = labels.long() if labels.is_floating_point() and labels.numel() == len(logits) else labels
        return LossCall("logits", logits, logits, as_labels(whole, "The batch's labels"))

    def watch(self, call: LossCall, step: Step, change: Tensor | None) -> None:
        """Hook the backward pass, to count the rows whose label is unlikely and yet not the class that is raised most.

        Args:
            call: From :meth:`call`.
            step: Made from it.
            change: The gradient of the objective's sum, if that is to take the place of the loss.
        """

        def hook(arriving: Tensor) -> Tensor | None:
            gradient = torch.stack([-arriving.flatten(), arriving.flatten()], 1) if call.yes_no else call.rows(arriving)
            gradient = gradient.to(step.probs.dtype)
            plain = step.probs - as_distribution(step.labels, step.probs)
            lowest, raised = gradient.min(1)
            missing = -pick(plain, step.labels)
            # Any loss of the label's probability has the gradient of cross-entropy, times a weight for each row.
            push = (-pick(gradient, step.labels) * step.valid).clamp_min(0)
            # Where the label is all but certain, other terms and rounding would make that weight enormous.
            self.weights = (push / missing.clamp_min(1e-12)).minimum(4 * push.max())
            alike = (gradient - plain * self.weights[:, None]).norm(dim=1) <= 0.2 * gradient.norm(dim=1)
            moved = step.valid & (missing > 0.5) & (lowest < 0)
            if step.positions is not None:
                # The direction cannot tell Dice from cross-entropy, so also require equal weights within a class.
                usual = step.count_by_class(step.labels, self.weights * moved) / step.count_by_class(step.labels, moved)
                alike &= ~moved | ((self.weights - usual[step.labels]).abs() <= _EVEN * self.weights)
            unlike = moved & ~alike & (change is not None)
            self._counts = self._counts + torch.stack([moved, moved & (raised != step.labels), unlike]).sum(1)
            if change is None:
                return None
            return arriving + call.source_gradient((change - plain) * (self.weights * alike)[:, None])

        call.source.register_hook(hook)

    def check_epoch(self, run: Run) -> None:
        counts = torch.zeros(3, dtype=torch.long, device=run.device) + self._counts
        self._counts = 0
        moved, astray, unlike = run.ranks.sum(counts).tolist()
        if astray > _MOST_ASTRAY * moved + 10:
            raise ValueError(
                f"training_step calls none of torch's losses, and its own does not train the output that was taken for "
                f"the logits towards the batch's labels ({astray:,} of {moved:,} rows went elsewhere). Pass logits=, "
                "the name of the submodule that gives them, or unpack=, a function from a batch to (inputs, labels). "
                "If those are right, as with a Brier loss, pass classification_term=, your loss as a function of "
                "(logits, labels). Mixing can be traced only through log_softmax or torch's cross-entropies."
            )
        if unlike > _MOST_ASTRAY * moved + 10 and run.per_position:
            raise ValueError(
                "training_step calls none of torch's cross-entropies, so the callbacks cannot tell what to replace. If "
                "the loss is Dice or the like alone, add F.cross_entropy to it: the rest is kept. Otherwise pass "
                "classification_term=, the part to replace as a function of (logits, labels). LabelAuditCallback "
                "alone needs neither."
            )
        if unlike > _MOST_ASTRAY * moved + 10:
            raise ValueError(
                "training_step's loss is no cross-entropy, nor a function of the label's probability under the plain "
                "softmax of the output, so the callbacks cannot tell what to replace. Pass classification_term=, that "
                "part of your loss as a function of (logits, labels). LabelAuditCallback alone needs no argument."
            )


def _over_positions(logits: Tensor, labels: Tensor) -> LossCall:
    axis = class_axis(logits.shape, tuple(labels.shape))
    if axis is None or logits.shape[axis] == 1:
        return LossCall("scores", logits, logits, labels.reshape(logits.shape).float())
    # A number that is no class can only be the loss's own mark for a position with no label.
    classes = labels.flatten().long()
    classes = classes.where((classes >= 0) & (classes < logits.shape[axis]), NO_LABEL)
    return LossCall("logits", logits, logits, classes, axis=axis)
