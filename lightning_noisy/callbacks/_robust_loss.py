"""A per-example loss in place of a module's cross-entropy."""

from torch import Tensor, nn

from lightning_noisy import ObjectiveCallback, Run, Step
from lightning_noisy._checks import check_count
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.losses import LossFunction
from lightning_noisy.parts import SmallClassWatch


class RobustLossCallback(ObjectiveCallback):
    """Train with another loss. The module's class weights, label smoothing and other terms are kept.

    Args:
        loss: From ``(logits, target)`` to one loss per example, such as those in ``lightning_noisy.losses``.
            The target is class numbers, or probabilities if the module smooths or a callback softens them.
        warmup_epochs: Keep cross-entropy this long first. Negative smoothing and truncated GCE need it.
        unpack: This and the arguments after it are those of :class:`ObjectiveCallback`.
    """

    takes_tags = True

    def __init__(
        self,
        loss: nn.Module | LossFunction,
        *,
        warmup_epochs: int = 0,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__(
            unpack=unpack, logits=logits, classification_term=classification_term, ids=ids, num_examples=num_examples
        )
        if isinstance(loss, type) or not callable(loss):
            raise TypeError(f"loss must be a function or an instance, such as GCELoss(); got {loss!r}.")
        self.function = loss
        self.warmup_epochs = check_count(warmup_epochs, "warmup_epochs", 0)
        remedy = "A robust loss is slow to learn a small class: raise warmup_epochs, or weight the class in your loss."
        self._small_classes = SmallClassWatch(remedy).saved_as("small_classes")

    @property
    def state_key(self) -> str:
        return type(self).__qualname__ + repr({"loss": type(self.function).__name__}) + self.head_key

    def loss(self, step: Step, target: Tensor) -> Tensor | None:
        return self.function(step.logits, target) if step.epoch >= self.warmup_epochs else None

    def begin_training(self, run: Run) -> None:
        run.warn_if_too_short(self, self.warmup_epochs + 1, "to get past its warm-up")
        if isinstance(self.function, nn.Module):
            self.function.to(run.device)
