"""Fine-tuning a pretrained network on noisy labels, by this project's own recipe (docs/methods/fine-tuning.md).

1. Read every example's features once, with the network frozen.
2. Estimate the posterior of each true label from them, and fit the last layer to it.
3. Fine-tune the whole network on that posterior, which its own predictions revise.
4. End on whichever validates better: the frozen stage, or the last epoch. Among the epochs, noisy labels would choose
   the one that copies their mistakes.

Fitting the last layer first keeps early gradients from distorting the features (Kumar et al., ICLR 2022).
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lightning_noisy import BestWeights, NoisyClassifier, Run, Step, saved
from lightning_noisy._checks import check_range
from lightning_noisy.parts import FeaturePosterior

# Adam moves each weight by about its rate, so a rate that suits one model is a fixed part of its weights' size.
_RELATIVE_RATE = 1e-3
_WARM_UP = 0.1


class FineTuningModule(NoisyClassifier):
    """Fine-tune a pretrained network on the posterior that its frozen features give. Three epochs are usual.

    Batch norm keeps its pretrained statistics. With no validation loader, the fit ends on its last epoch.

    Args:
        model: Any pretrained network that ends in a linear layer, such as a :class:`PretrainedNetwork`, a timm model or
            a Hugging Face classifier.
        num_classes: The width of the logits.
        lr: AdamW's highest rate, reached after a tenth of the steps and then lowered to 0. Default: a thousandth of the
            weights' usual size, such as 6e-5 for MiniLM.
        optimizer: From parameters to an optimiser, in place of that one and its schedule.
        keep_frozen: End on the frozen stage if it validates better. Without this, on the last epoch.
        verified: True labels of rows drawn at random, as for :class:`RobustTrainingCallback`.
        reviewed: True labels of rows chosen in any other way.
        **kwargs: See :class:`NoisyClassifier`.
    """

    shardable = False
    takes_positions = False
    #: Whether a data module's checked labels should come as ``verified`` and ``reviewed``.
    learns_from_checked = True
    #: The validation accuracy of the frozen stage, and of the latest epoch of fine-tuning; ``None`` until it is known.
    frozen_accuracy: float | None = saved("frozen_accuracy")
    fine_tuned_accuracy: float | None = saved("fine_tuned_accuracy")

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        lr: float | None = None,
        optimizer: Callable[[Iterable], torch.optim.Optimizer] | None = None,
        keep_frozen: bool = True,
        verified: Any = None,
        reviewed: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, num_classes, optimizer=optimizer or torch.optim.AdamW, **kwargs)
        if optimizer is not None and lr is not None:
            raise ValueError(f"lr={lr:g} is for the default optimiser. Give your own optimizer its rate, or omit it.")
        self.lr = _usual_rate(model) if lr is None else check_range(lr, "lr", 1e-12)
        self._given_optimizer = optimizer
        self._first_lr = self.lr
        self.keep_frozen = keep_frozen
        self.share_checked(verified, reviewed)
        self.posterior = FeaturePosterior().saved_as("posterior")
        self.best = BestWeights().saved_as("best")

    @property
    def kept(self) -> str:
        """The stage whose weights the fit ends on: ``"frozen"`` or ``"fine-tuned"``."""
        frozen, tuned = self.frozen_accuracy, self.fine_tuned_accuracy
        is_better = frozen is not None and tuned is not None and frozen >= tuned
        return "frozen" if is_better and self.keep_frozen else "fine-tuned"

    @property
    def takes_found_rate(self) -> bool:  # type: ignore[override]
        return self.lr != self._first_lr

    def claims(self) -> set[str]:
        return super().claims() | {"target"}

    def train(self, mode: bool = True) -> Self:
        # The last layer was fitted under the pretrained statistics, which small batches would only disturb.
        for layer in super().train(mode).modules():
            if getattr(layer, "track_running_stats", False):
                layer.eval()
        return self

    def configure_optimizers(self) -> Any:
        self.optimizer = self._given_optimizer or partial(torch.optim.AdamW, lr=self.lr)
        optimizer = super().configure_optimizers()
        is_given = self._given_optimizer is not None or self.lr_scheduler is not None
        if is_given or not 0 < (steps := self.trainer.estimated_stepping_batches) < math.inf:
            return optimizer
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate_at(step, steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def begin_training(self, run: Run) -> None:
        # Hugging Face's models come in eval mode.
        self.train()
        if self.posterior.noise_rate is None:
            self.posterior.estimate(run, self.model)
            if self.keep_frozen:
                # A score of -1 marks weights that the first validation is to score too.
                self.best.offer(self, -1)

    def observe(self, step: Step) -> None:
        self._beliefs = self.posterior.record(step)

    def compute_loss(self, step: Step) -> Tensor:
        target, weights = self._beliefs
        return step.objective(step.base_loss(step.logits, target), weight=weights)

    def validation_scores(self, logits: Tensor, labels: Tensor, inputs: Any) -> dict[str, tuple[Tensor, Tensor]]:
        scores = super().validation_scores(logits, labels, inputs)
        if self.best.score == -1 and self.best.weights is not None:
            weights = {name.removeprefix("model."): weight for name, weight in self.best.weights.items()}

            def frozen(*args: Any, **named: Any) -> Any:
                return torch.func.functional_call(self.model, weights, args, named, tie_weights=False)

            before = self.run_network(frozen, inputs)  # type: ignore[arg-type]
            scores["frozen_accuracy"] = super().validation_scores(before, labels, inputs)["accuracy"]
        return scores

    def end_validation(self, run: Run, accuracy: float) -> None:
        if self.best.score == -1:
            logged = run.trainer.callback_metrics
            frozen = logged.get("val_frozen_accuracy", logged.get("val_frozen_accuracy/dataloader_idx_0"))
            if frozen is not None:
                # Lightning logs in single precision, and a tie must stay one.
                self.best.score = self.frozen_accuracy = round(float(frozen), 6)
        self.fine_tuned_accuracy = round(accuracy, 6)

    def end_training(self, run: Run) -> None:
        if not self.keep_frozen:
            return
        if self.kept == "frozen":
            self.best.show(self)
        if self.frozen_accuracy is None:
            outcome = "kept the fine-tuned weights, with no validation of the frozen stage to compare them with"
        else:
            scores = f"{self.frozen_accuracy:.1%} frozen and {self.fine_tuned_accuracy:.1%} fine-tuned"
            outcome = f"kept the {self.kept} weights. Validation accuracy was {scores}"
        rank_zero_info(f"{type(self).__name__}: {outcome}.")


def _usual_rate(model: nn.Module) -> float:
    sizes = [matrix.detach().float().square().mean().sqrt() for matrix in model.parameters() if matrix.ndim > 1]
    return float(f"{_RELATIVE_RATE * float(torch.stack(sizes).median()):.1e}") if sizes else _RELATIVE_RATE


def _rate_at(step: int, steps: float) -> float:
    return max(min((step + 1) / (_WARM_UP * steps + 1), (steps - step) / ((1 - _WARM_UP) * steps)), 0.0)
