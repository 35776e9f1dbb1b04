"""The eighth row of the contract: how a user's loss is written and wrapped must not matter."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy import ObjectiveCallback, Step
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import PlainModule, Subject, require_same_weights

#: Ways to write the mean cross-entropy of logits ``z`` and labels ``y``.
SPELLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "function": F.cross_entropy,
    "criterion": lambda z, y: torch.nn.CrossEntropyLoss()(z.view(-1, z.shape[-1]), y.view(-1)),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(1), y),
    "sum": lambda z, y: F.cross_entropy(z, y, reduction="sum") / len(y),
    "unreduced": lambda z, y: F.cross_entropy(z, y, reduction="none").mean(),
    "masked": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "one-hot": lambda z, y: F.cross_entropy(z, F.one_hot(y, z.shape[1]).to(z.dtype)),
    "gathered": lambda z, y: -F.log_softmax(z, dim=-1).gather(1, y[:, None]).mean(),
    "two halves": lambda z, y: 0.3 * F.cross_entropy(z, y) + 0.7 * F.cross_entropy(z, y),
}
#: What may then be done to it, given the module and the batch's length.
WRAPS: dict[str, Callable[[Tensor, Any, int], Tensor]] = {
    "scaled": lambda loss, module, size: 0.7 * loss,
    "divided in place": lambda loss, module, size: loss.div_(size / 12),
    "decay": lambda loss, module, size: loss + 0.01 * module.model.head.weight.square().sum(),
    "decay in place": lambda loss, module, size: loss.add_(0.01 * module.model.head.weight.abs().sum()),
    "ramped": lambda loss, module, size: loss * min(1, (1 + module.global_step) / 9),
    "saturated": lambda loss, module, size: 3 * loss.log1p().clone(),
    "stacked": lambda loss, module, size: torch.stack([loss, loss.detach()]).sum(),
}


@dataclass(frozen=True)
class WrittenLoss:
    """One of ``SPELLINGS``, then some of ``WRAPS``, differentiated by Lightning or by the module itself."""

    spelling: str
    wraps: tuple[str, ...]
    manual: bool
    accumulation: int

    @classmethod
    def draw(cls, seed: int) -> Self:
        rng = random.Random(seed)
        wraps = tuple(rng.choices(list(WRAPS), k=rng.randrange(4)))
        manual = rng.random() < 0.25
        return cls(rng.choice(list(SPELLINGS)), wraps, manual, 1 if manual else rng.choice([1, 1, 2]))

    def fit(self, subject: Subject | None, epochs: int = 6, labels: str = "examples", **flags: Any) -> Tensor:
        """The weights that a module with this loss reaches under a callback, or under none."""
        fit = (subject or Subject(Restates, labels=labels)).build(Problem(dtype=torch.float64))
        fit.module = _Module(fit.module.model, fit.module.optimizer, self)
        if subject is None:
            fit.method = None
        return fit.run(max_epochs=epochs, accumulate_grad_batches=self.accumulation, validate=False, **flags).weights


class _Module(PlainModule):
    def __init__(self, model: torch.nn.Module, optimizer: Callable[..., Any], written: WrittenLoss) -> None:
        super().__init__(model, optimizer)
        self.written = written
        self.automatic_optimization = not written.manual

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        logits = self.model(batch[0])
        labels = batch[1]
        if labels.ndim > 1:
            # Not every spelling can leave a position out.
            logits = logits.movedim(1 if labels.ndim > 2 else -1, -1).flatten(0, -2)
            labels = labels.flatten().clamp_min(0)
        loss = SPELLINGS[self.written.spelling](logits, labels)
        for name in self.written.wraps:
            loss = WRAPS[name](loss, self, len(batch[1]))
        if self.written.manual:
            optimizer: Any = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        return loss


class Restates(ObjectiveCallback):
    """Keeps every example, which has the whole objective put in place of the user's term."""

    def weight(self, step: Step) -> Tensor:
        return torch.ones_like(step.valid)


def changes_only_what_it_means_to(subject: Subject) -> None:
    """A callback trains alike however the loss is written, and restating a loss changes nothing."""
    if not subject.is_module:
        for written in map(WrittenLoss.draw, range(1, 5)):
            plain = replace(written, spelling="function", manual=False)
            require_same_weights(written.fit(subject), plain.fit(subject), 1e-5, f"With {written}")
            _require_restating_changes_nothing(written, subject.labels)
        return
    fit = subject.build(Problem(dtype=torch.float64))
    if fit.module.label_task.single_label and not fit.module.mixes_inputs:
        restated = fit.run([Restates()]).weights
        require_same_weights(restated, subject.build(fit.problem).run().weights, 1e-6, "With a weight of 1")


@cache
def _require_restating_changes_nothing(written: WrittenLoss, labels: str) -> None:
    """This does not depend on the method under test, so once it has passed it is not repeated."""
    restated = written.fit(Subject(Restates, labels=labels), 1)
    require_same_weights(restated, written.fit(None, 1, labels), 1e-9, f"Restating {written}")
