"""A loss that calls none of torch's: its labels come from the batch, and its gradient shows whether they are right."""

from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, as_labels, as_tensor
from lightning_noisy._lightning._calls import LossCall
from lightning_noisy._lightning._discovery import is_distribution
from lightning_noisy.core import Run
from lightning_noisy.core._batches import PASS_UNPACK
from lightning_noisy.losses import pick

# Mixup sends about half of the gradients to another label. A loss of the label alone sends none.
_MOST_ASTRAY = 0.2


class ByHand:
    """Stands in for the missing call, and checks that the loss raises each row's label."""

    def __init__(self) -> None:
        self._yes_no: bool | None = None
        self._counts: Any = 0

    def call(self, logits: Tensor, given: Any) -> LossCall:
        """As if ``logits`` had been scored against the batch's labels by torch's own loss."""
        labels = as_tensor(given, "The batch's labels").to(logits.device)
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

    def watch(self, call: LossCall, labels: Tensor) -> None:
        """Count the rows whose label is unlikely, and among them those where the loss raises another class most."""
        labelled = labels != NO_LABEL
        unlikely = labelled & (pick(call.logits(call.input.detach()).softmax(1), labels * labelled) < 0.5)

        def count(gradient: Tensor) -> None:
            if call.yes_no:
                gradient = torch.stack([-gradient.flatten(), gradient.flatten()], 1)
            lowest, raised = gradient.min(1)
            moved = unlikely & (lowest < 0)
            self._counts = self._counts + torch.stack([moved, moved & (raised != labels)]).sum(1)

        call.source.register_hook(count)

    def check_epoch(self, run: Run) -> None:
        counts, self._counts = torch.zeros(2, dtype=torch.long, device=run.device) + self._counts, 0
        moved, astray = run._ranks.sum(counts).tolist()
        if astray > _MOST_ASTRAY * moved + 10:
            raise ValueError(
                f"training_step calls none of torch's losses, and its own does not train the output that was taken for "
                f"the logits towards the batch's labels ({astray:,} of {moved:,} rows went elsewhere). Pass logits=, "
                "the name of the submodule that gives them, or unpack=, a function from a batch to (inputs, labels). "
                "If it mixes examples, that can be traced only through log_softmax or one of torch's losses."
            )
