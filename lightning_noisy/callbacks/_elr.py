"""Early-learning regularisation (Liu, Niles-Weed, Razavian and Fernandez-Granda, NeurIPS 2020).

What a network predicts early is more often right than a wrong label is. A running average of each
example's predictions becomes a second target, which cancels the gradient of a wrong label and keeps
that of a right one alive.
"""

import torch
from torch import Tensor

from lightning_noisy import ObjectiveCallback, Step
from lightning_noisy._checks import check_range, check_rate
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.losses import LossFunction, elr_penalty, elr_update
from lightning_noisy.parts import class_table


class ELRCallback(ObjectiveCallback):
    """Add ``strength * log(1 - <t, p>)`` to any loss. It keeps 4 bytes per example and class.

    Args:
        beta: The share of the running target kept at each visit.
        strength: The paper's λ.
        top_classes: Keep only this many classes of each target, at 8 bytes each, not 4 for every class.
        unpack: This and the arguments after it are those of :class:`ObjectiveCallback`.
    """

    takes_tags = True

    def __init__(
        self,
        beta: float = 0.7,
        strength: float = 3.0,
        *,
        top_classes: int | None = None,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__(
            unpack=unpack, logits=logits, classification_term=classification_term, ids=ids, num_examples=num_examples
        )
        self.beta, self.strength = check_rate(beta, "beta"), check_range(strength, "strength")
        self.top_classes = top_classes
        self.targets = class_table(top_classes).saved_as("targets")
        self._current = torch.empty(0)

    def observe(self, step: Step) -> None:
        self._current = elr_update(self.targets.read(step), step.probs, self.beta)
        self.targets.write(step, self._current)

    def penalty(self, step: Step) -> Tensor:
        return self.strength * elr_penalty(step.logits, self._current)
