"""Multi-label classification where each label flips on its own: the binary correction, summed over the labels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lightning_noisy import Step
from lightning_noisy._checks import check_choice, check_count, check_range
from lightning_noisy.modules._flips import FlipClassifier
from lightning_noisy.modules._low_rank import LowRankHead
from lightning_noisy.parts import FlipRates
from lightning_noisy.tasks import MultiLabelTask


class MultiLabelNoisyClassifier(FlipClassifier):
    """Learn clean tags from tags that are missing or spurious, at given or estimated rates.

    Targets are ``[B, num_classes]`` of 0 and 1 (integer, bool or float), with ``-100`` where unobserved. Calling
    the module returns a logit per label, positive for "yes". It logs what :class:`BinaryNoisyClassifier` does,
    as means over the observed entries; ``test_f1`` is the micro-F1. To choose an epoch, monitor ``val_loss``.

    Args:
        model: From inputs to a logit per label.
        num_classes: The number of labels.
        noise: ``"class-conditional"``; ``"random"``, where a label's two rates are one; ``"partial"``, with only
            spurious labels; or ``"weak"``, with only missing ones.
        positive_rate: The share of true labels that are missing: a number, one per label, or ``"auto"``.
        negative_rate: The share of absent labels that are given, likewise.
        per_label: Whether estimated rates may differ between labels.
        correction: See :class:`BinaryNoisyClassifier`.
        margin_loss: See :class:`BinaryNoisyClassifier`.
        non_negative: See :class:`BinaryNoisyClassifier`. It gives up unbiasedness.
        estimation_epochs: See :class:`BinaryNoisyClassifier`.
        trace_penalty: Times the trace norm of each :class:`LowRankHead` in ``model``, added to the loss.
        **kwargs: See :class:`NoisyClassifier`.
    """

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        noise: str = "class-conditional",
        positive_rate: float | Sequence[float] | str = "auto",
        negative_rate: float | Sequence[float] | str = "auto",
        per_label: bool = True,
        correction: str | None = None,
        margin_loss: str = "logistic",
        non_negative: bool = True,
        estimation_epochs: int | None = None,
        trace_penalty: float = 0.0,
        **kwargs: Any,
    ) -> None:
        check_choice(noise, "noise", ("class-conditional", "random", "partial", "weak"))
        task = MultiLabelTask(check_count(num_classes, "num_classes", 2), margin_loss)
        given = (positive_rate, negative_rate)
        rates = FlipRates(task, num_classes, noise, *given, per_label=per_label, estimation_epochs=estimation_epochs)
        super().__init__(model, num_classes, rates, correction, non_negative, **kwargs)
        self.noise = noise
        self.trace_penalty = check_range(trace_penalty, "trace_penalty")
        self._heads = [layer for layer in model.modules() if isinstance(layer, LowRankHead)]
        if trace_penalty and not self._heads:
            raise ValueError(f"trace_penalty is {trace_penalty:g}, but model holds no LowRankHead. End it with one.")

    @property
    def positive_rate(self) -> Tensor:
        """For each label, the share of its true examples that lack it: as given, or as estimated so far."""
        return self.flip_rates.values[0].cpu().clone()

    @property
    def negative_rate(self) -> Tensor:
        """For each label, the share of the other examples that carry it: as given, or as estimated so far."""
        return self.flip_rates.values[1].cpu().clone()

    def compute_loss(self, step: Step) -> Tensor:
        loss = super().compute_loss(step)
        if self.trace_penalty:
            loss = loss + self.trace_penalty * sum(head.penalty() for head in self._heads)
        return loss
