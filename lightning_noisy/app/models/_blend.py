"""A network's prediction, mixed with those of two linear models and a forest. ``_blending.py`` fits it.

Probabilities are ``[B, groups, K]``: one group of all the classes, or with several labels a group of two for each.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy._networks import MLP

#: Added to probabilities before their logarithm, since a forest gives exact zeros.
FLOOR = 1e-3
#: In the order of ``shares`` and ``sharpness``.
MEMBERS = ("network", "logistic regression", "linear discriminant", "random forest")


class Blend(nn.Module):
    """From inputs and a network's logits to the logits of the mixture.

    Attributes:
        shares: Of each member in the mixture, which predicts the noisy labels.
        sharpness: The power that calibrates each member.
        transition: ``[groups, K, K]``, from the network's classes to the noisy labels.
        correction: From the mixture back to classes.
        linear: ``[2, features + 1, groups * K]``: the two linear models, with their biases last.
        roots: The first node of each tree. The tensors below have a row for each node of the forest.
        feature: What a node tests.
        threshold: Values above it go to the second of its ``branches``. A leaf's lead to itself.
        leaves: A node's probabilities.
        levels: As many entries as the deepest tree has levels.
    """

    shares: Tensor
    sharpness: Tensor
    transition: Tensor
    correction: Tensor
    linear: Tensor
    roots: Tensor
    feature: Tensor
    threshold: Tensor
    branches: Tensor
    leaves: Tensor
    levels: Tensor

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, values in tensors.items():
            self.register_buffer(name, values)

    def forward(self, inputs: Tensor, logits: Tensor) -> Tensor:
        groups = self.transition.shape[0]
        inputs, linear = inputs.flatten(1).float(), self.linear.float()
        scores = (inputs @ linear[:, :-1] + linear[:, -1:]).unflatten(2, (groups, -1))
        network = grouped(logits.float(), groups).softmax(2)
        members = torch.cat([network[None], scores.softmax(3), self._forest(inputs)[None]])
        members = sharpened(members, self.sharpness[:, None, None, None]) * self.shares[:, None, None, None]
        mixture = through(members[0], self.transition) + members[1:].sum(0)
        # The correction can make a probability negative, though never that of the likeliest class.
        logs = through(mixture, self.correction).clamp_min(1e-6).log()
        return logs[:, 0] if groups == 1 else logs[..., 1] - logs[..., 0]

    def _forest(self, inputs: Tensor) -> Tensor:
        nodes = self.roots.long().expand(inputs.shape[0], -1)
        for _ in range(self.levels.shape[0]):
            above = inputs.gather(1, self.feature[nodes].long()) > self.threshold[nodes]
            nodes = self.branches[nodes, above.long()].long()
        probs = nn.functional.embedding_bag(nodes, self.leaves.float(), mode="mean")
        return probs.unflatten(1, (self.transition.shape[0], -1))


def grouped(logits: Tensor, groups: int) -> Tensor:
    """From ``[B, classes]`` logits to ``[B, groups, K]``."""
    return logits[:, None] if groups == 1 else torch.stack([torch.zeros_like(logits), logits], 2)


def sharpened(probs: Tensor, power: Tensor, floor: float = FLOOR) -> Tensor:
    """Probabilities raised to a power and normalised. The floor is an argument, since TorchScript reads no globals."""
    return ((probs + floor / probs.shape[-1]).log() * power).softmax(-1)


def through(probs: Tensor, matrices: Tensor) -> Tensor:
    """Each group's probabilities times its matrix."""
    return (probs.transpose(-2, -3) @ matrices.to(probs.dtype)).transpose(-2, -3)


class BlendedMLP(MLP):
    """An :class:`MLP` to which ``BlendCallback`` adds a logistic regression, a discriminant and a random forest.

    In eval mode its logits are then those of their mixture. They are part of its ``state_dict``.
    """

    def __init__(self, in_features: int, num_classes: int, hidden: int = 256) -> None:
        super().__init__(in_features, num_classes, hidden)
        self.blend = None

    def forward(self, inputs: Tensor) -> Tensor:
        logits = self.head(self.body(inputs))
        if self.blend is not None and not self.training:
            logits = self.blend(inputs, logits)
        return logits

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        # The forest's size is known only from what is being loaded.
        start = f"{prefix}blend."
        device = self.head.weight.device
        tensors = {key.removeprefix(start): value.to(device) for key, value in state.items() if key.startswith(start)}
        self.blend = Blend(tensors) if tensors else None  # type: ignore[assignment]
        super()._load_from_state_dict(state, prefix, *others)
