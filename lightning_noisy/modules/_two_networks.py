"""The base of the modules that train two networks side by side."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_noisy import NoisyClassifier, Run, Step
from lightning_noisy.core import Summary
from lightning_noisy.metrics import total_variation
from lightning_noisy.parts import SelectionLog, fresh_copy


class TwoNetworkModule(NoisyClassifier):
    """Two networks under one optimiser, a parameter group each, which equals two optimisers.

    It predicts with the mean of their logits, and logs each one's accuracy as well, and their
    ``divergence``: the mean total variation between their predictions on the training batches.

    Args:
        model: The first network.
        peer: The second, with other initial weights. ``None`` makes a re-initialised copy of ``model``.
        num_classes: The width of the logits.
        true_labels: In dataset order, only to log the precision and recall of the selection.
        **kwargs: See :class:`NoisyClassifier`.
    """

    #: Ends the warning on classes that are hardly selected; ``None`` for no warning.
    starvation_remedy: str | None = "Pass class_aware=True."

    def __init__(
        self,
        model: nn.Module,
        peer: nn.Module | None,
        num_classes: int,
        *,
        true_labels: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, num_classes, **kwargs)
        if peer is None:
            peer = fresh_copy(model, "model", "Pass a second network as peer.")
        _check_different(model, peer)
        self.peer = peer
        # A checkpoint made in Python then loads given model= alone.
        self.hparams.setdefault("peer", None)
        self.selections = SelectionLog(true_labels, num_classes, remedy=self.starvation_remedy).saved_as("selections")
        self._divergence = _Divergence().saved_as("divergence")

    def networks(self) -> list[nn.Module]:
        return [self.model, self.peer]

    def parameter_groups(self) -> list[dict[str, Any]]:
        first = dict.fromkeys(self.model.parameters())
        return [
            {"params": list(first)},
            {"params": [p for p in self.parameters() if p not in first and p.requires_grad]},
        ]

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        if not gradient_clip_val or gradient_clip_algorithm == "value":
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
            return
        if getattr(precision := self.trainer.precision_plugin, "scaler", None) is not None:
            # This clips nothing, but has Lightning refuse a fused optimiser, whose gradients are still scaled.
            precision.clip_gradients(optimizer, torch.inf)
        # One norm over both would let either network's gradient shrink the other's.
        rest = dict.fromkeys(self.parameters())
        for network in self.networks():
            nn.utils.clip_grad_norm_(parameters := list(network.parameters()), gradient_clip_val)
            for parameter in parameters:
                rest.pop(parameter, None)
        if trained := [parameter for parameter in rest if parameter.grad is not None]:
            nn.utils.clip_grad_norm_(trained, gradient_clip_val)

    def note_selection(self, step: Step, *masks: Tensor) -> None:
        """Count what was selected from this rank's rows, for the logs and the warning on starved classes."""
        self.selections.note(step, *masks)

    def disagreement(self, step: Step) -> Tensor:
        """The rows on which the two networks predict different classes."""
        a, b = step.networks
        return a.logits.argmax(1) != b.logits.argmax(1)


class _Divergence(Summary):
    def __init__(self) -> None:
        super().__init__(_summed_total_variation)

    def observe(self, step: Step) -> None:
        self.add(step.networks[0].probs, step.networks[1].probs, step.valid)

    def end_epoch(self, run: Run) -> None:
        if (sums := self.take()) is not None:
            run.log("divergence", sums[0] / sums[1].clamp_min(1))


def _summed_total_variation(first: Tensor, second: Tensor, valid: Tensor) -> Tensor:
    return torch.stack([total_variation(first, second).nan_to_num() * valid, valid]).sum(1)


def _check_different(model: nn.Module, peer: nn.Module) -> None:
    if not isinstance(peer, nn.Module):
        raise TypeError(
            f"peer must be a second torch.nn.Module, got {peer!r:.80}. The order is (model, peer, num_classes)."
        )
    first, second = list(model.parameters()), list(peer.parameters())
    unbuilt = any(nn.parameter.is_lazy(value) or value.is_meta for value in first + second)
    if model is peer or (
        not unbuilt
        and len(first) == len(second)
        and all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second, strict=True))
    ):
        raise ValueError(
            "model and peer have identical weights, so they would never disagree. Build each separately, "
            "without resetting the seed in between; for pretrained networks, give each a new last layer."
        )
