"""Joint optimisation of network and labels (Tanaka, Ikami, Yamasaki and Aizawa, CVPR 2018).

Each label is replaced by the mean of the example's recent predictions, while two penalties keep the
predictions confident and spread over the classes. A new network then learns the final labels.

Departure: the "new" network is the old one returned to its initial weights, under the same optimiser
and schedule. That keeps a pretrained start; a schedule that has decayed by then leaves it undertrained.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_noisy import ObjectiveCallback, Phase, Run, Step, saved
from lightning_noisy._checks import check_count, check_lengths, check_prior, check_range
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.losses import LossFunction, as_distribution, entropy, prior_penalty
from lightning_noisy.parts import class_table, every_example


class JointOptimizationCallback(ObjectiveCallback):
    """Learn soft labels along with the network. It keeps ``4 * (history + 1)`` bytes per example and class.

    Args:
        prior_strength: α, on the divergence of the batch's mean prediction from ``prior``. It misleads
            when batches are small beside the class count, or the prior is wrong.
        entropy_strength: β, on the entropy of each prediction.
        epochs: The lengths of warm-up, relabelling and retraining; 0 skips the last. Default: the
            paper's 70:130:120, over the run.
        history: The epochs of predictions in a soft label.
        prior: The true classes' shares. Default: equal.
        top_classes: Keep only this many classes of each stored row, at 8 bytes each, not 4 for every class.
        unpack: This and the arguments after it are those of :class:`ObjectiveCallback`.
    """

    shardable = False
    _shares: Tensor = saved("prior")
    _initial: dict[str, Tensor] | None = saved("initial")

    def __init__(
        self,
        prior_strength: float = 0.8,
        entropy_strength: float = 0.4,
        *,
        epochs: Sequence[int] | None = None,
        history: int = 10,
        prior: Sequence[float] | None = None,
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
        self.prior_strength = check_range(prior_strength, "prior_strength")
        self.entropy_strength = check_range(entropy_strength, "entropy_strength")
        self.epochs = check_lengths(epochs, "warm-up", "relabelling", "retraining")
        self.prior = None if prior is None else check_prior(prior, len(prior))
        self.recent = [class_table(top_classes).saved_as("recent") for _ in range(check_count(history, "history"))]
        self.top_classes = top_classes
        self.soft_labels = class_table(top_classes).saved_as("soft_labels")

    def plan(self, run: Run) -> list[Phase]:
        first, second = run.scaled(70 / 320), run.scaled(130 / 320)
        lengths = self.epochs or (first, second, max(run.planned_epochs - first - second, 0))
        return list(map(Phase, ("warm-up", "relabelling", "retraining"), lengths))

    def prepare(self, run: Run) -> None:
        self._shares = check_prior(self.prior, run.num_classes).to(run.device)
        self._initial = run.copy_weights()

    def begin_epoch(self, run: Run) -> None:
        initial = self._initial if self.phase.name == "retraining" else None
        if run.epoch and (self.phase.name == "relabelling" or initial is not None):
            for rows in every_example(run):
                total = torch.stack([table.read(rows) for table in self.recent]).sum(0)
                self.soft_labels.write(rows, total / total.sum(1, keepdim=True).clamp_min(1e-12))
        if initial is not None:
            run.rewind(initial)
            self._initial = None

    def observe(self, step: Step) -> None:
        if self.phase.name != "retraining":
            self.recent[step.epoch % len(self.recent)].write(step, step.probs)

    def target(self, step: Step) -> Tensor | None:
        if self.phase.name == "warm-up":
            return None
        soft = self.soft_labels.read(step)
        total = soft.sum(1, keepdim=True)
        return torch.where(total > 0, soft / total, as_distribution(step.labels, step.probs))

    def penalty(self, step: Step) -> Tensor | None:
        if self.phase.name == "retraining":
            return None
        log_probs = step.logits.log_softmax(1)
        divergence = prior_penalty(step.mean(log_probs.exp()), self._shares)
        return self.prior_strength * divergence + self.entropy_strength * entropy(log_probs)
