"""The base of the modules that learn a transition matrix along with the network."""

from typing import Any

from torch import Tensor, nn

from lightning_noisy import BestWeights, NoisyClassifier, Run


class LearnedTransitionModule(NoisyClassifier):
    """Validates ``p @ T`` against the noisy labels, and ends the fit on the epoch that did best."""

    # Accuracy chooses its weights, and the background would decide that.
    takes_positions = False

    def __init__(self, model: nn.Module, num_classes: int, **kwargs: Any) -> None:
        super().__init__(model, num_classes, **kwargs)
        if self.loss is not None:
            raise ValueError(f"{type(self).__name__} has a loss of its own; leave loss= unset.")
        self.best = BestWeights().saved_as("best")

    @property
    def transition_matrix(self) -> Tensor:
        """The current ``T[i, j] = P(noisy = j | clean = i)``."""
        raise NotImplementedError

    def noisy_log_probs(self, logits: Tensor) -> Tensor:
        return (logits.softmax(1) @ self.transition_matrix.to(logits.dtype)).clamp_min(1e-12).log()

    def end_validation(self, run: Run, accuracy: float) -> None:
        self.best.offer(self, accuracy)

    def end_training(self, run: Run) -> None:
        self.best.show(self)

    def claims(self) -> set[str]:
        # T describes the given labels, so they cannot be replaced either.
        return {"target", "loss"}

    def groups_beside(self, transition: nn.Parameter, rate: float) -> list[dict[str, Any]]:
        """Parameter groups in which T's parameter has its own learning rate, and no weight decay."""
        network = [parameter for parameter in self.parameters() if parameter is not transition]
        return [{"params": network}, {"params": [transition], "lr": rate, "weight_decay": 0.0}]
