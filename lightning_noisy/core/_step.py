"""One training step, and the one objective that every attached method contributes to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy.core._exchange import Exchange
from lightning_noisy.core._positions import Positions
from lightning_noisy.losses import LossFunction, as_distribution, full_precision, pick


@dataclass(frozen=True)
class BaseLoss:
    """The module's own classification loss, which stands wherever no callback replaces it.

    Attributes:
        function: From ``(logits, target)`` to one loss per example. Default: cross-entropy.
        class_weights: Of cross-entropy: ``[C]``, or ``[B, C]`` if each row has its own.
        smoothing: Its label smoothing.
        divide_by_class_weights: Whether the mean divides by the summed weights, as torch's reduction does.
    """

    function: LossFunction | None = None
    class_weights: Tensor | None = None
    smoothing: float = 0.0
    divide_by_class_weights: bool = True

    def row_weights(self, target: Tensor) -> Tensor | None:
        """Each row's class weight, if there are class weights."""
        if self.class_weights is None:
            return None
        if target.ndim == 2:
            return (target * self.class_weights).sum(1)
        return self.class_weights[target] if self.class_weights.ndim == 1 else pick(self.class_weights, target)

    def denominators(self, labels: Tensor, valid: Tensor, dtype: torch.dtype) -> Tensor:
        """``[B, 2]``: what each row adds to the denominator of the loss, and to that of the penalties."""
        rows = self.row_weights(labels) if self.divide_by_class_weights else None
        return torch.stack([valid if rows is None else valid * rows, valid], 1).to(dtype)

    def smoothed(self, target: Tensor, logits: Tensor) -> Tensor:
        """The target with the label smoothing applied."""
        if not self.smoothing:
            return target
        return (1 - self.smoothing) * as_distribution(target, logits) + self.smoothing / logits.shape[1]

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        """Each example's loss, before its class weight."""
        if self.function is not None:
            return self.function(logits, target)
        weights = None if self.class_weights is None else self.class_weights.to(logits.dtype)
        if weights is not None and weights.ndim == 2:
            losses = -(as_distribution(target, logits) * weights * logits.log_softmax(1)).sum(1)
        else:
            losses = F.cross_entropy(logits, target, weights, reduction="none", label_smoothing=self.smoothing)
        rows = self.row_weights(target)
        return losses if rows is None else losses / torch.where(rows > 0, rows, 1)


class Objective:
    """Asks the methods for a step's target, loss, weights and penalties, and reduces them over the global batch.

    Args:
        deciders: For each decision, the methods that make it.
        base: The loss where none does.
        exchange: The step's collectives, on several ranks.
    """

    def __init__(self, deciders: Mapping[str, Sequence[Any]], base: BaseLoss, exchange: Exchange | None = None) -> None:
        self.deciders = deciders
        self.base = base
        self.exchange = exchange
        #: Which of ``"target"``, ``"loss"`` and ``"reduction"`` a module has asked for.
        self.used: set[str] = set()

    def target(self, step: Step) -> Tensor:
        self.used.add("target")
        for method in self.deciders.get("target", ()):
            if (target := method.target(step)) is not None:
                return target.detach() if target.requires_grad or target is step.labels else target
        return step.labels

    def losses(self, step: Step) -> Tensor | None:
        self.used.add("loss")
        for method in self.deciders.get("loss", ()):
            if (losses := method.loss(step, self.base.smoothed(step.target, step.logits))) is not None:
                return _per_example(step, losses, f"The loss of {type(method).__name__}")
        return None

    def weights(self, step: Step) -> list[tuple[Tensor, bool]]:
        """Each with whether it also counts in the denominator."""
        return [
            (_per_example(step, weight, f"The weight of {type(method).__name__}"), method.normalise_weights)
            for method in self.deciders.get("weight", ())
            if (weight := method.weight(step)) is not None
        ]

    def penalty(self, step: Step) -> Tensor | None:
        penalties = []
        for method in self.deciders.get("penalty", ()):
            if (penalty := method.penalty(step)) is not None:
                if torch.is_tensor(penalty) and penalty.numel() != 1:
                    _per_example(step, penalty, f"The penalty of {type(method).__name__}")
                penalties.append(penalty)
        return reduce(torch.add, penalties) if penalties else None

    def reduce(self, step: Step, losses: Tensor, factors: list[tuple[Tensor, bool]]) -> Tensor:
        """The weighted mean of the losses, plus the mean of the penalties."""
        self.used.add("reduction")
        # The penalty comes first: if it runs a collective, that also carries the totals.
        valid = step.valid
        penalty = step.callback_penalty
        rows = None if self.base.class_weights is None else self.base.row_weights(step.target)
        if rows is None and not factors:
            total = torch.where(valid, losses if penalty is None else losses + penalty, 0).sum()
            return total / self.count(step)
        weights = counted = valid
        for factor, in_denominator in (
            factors if rows is None else [*factors, (rows, self.base.divide_by_class_weights)]
        ):
            shared = counted is weights
            weights = weights * factor.detach()
            if in_denominator:
                counted = weights if shared else counted * factor.detach()
        # Use torch.where, not a product: a dropped example's infinite loss must not reach the sum.
        is_mask = weights.dtype == torch.bool
        kept = torch.where(weights, losses, 0) if is_mask else torch.where(weights != 0, losses * weights, 0)
        if self.exchange is None:
            objective = kept.sum() / counted.sum(dtype=losses.dtype).clamp_min(1e-12)
            return objective if penalty is None else objective + self.mean_penalty(step)
        dividing = [factor for factor, in_denominator in factors if in_denominator]
        # The exchange knows the class weights of the given labels only.
        totals = self._totals(step, counted, dividing if rows is None or step.target is step.labels else None)
        objective = kept.sum() / totals[0]
        return objective if penalty is None else objective + torch.where(valid, penalty, 0).sum() / totals[1]

    def gradient(self, step: Step) -> Tensor | None:
        """The objective's gradient with respect to the logits, in a third of the operations that autograd takes.

        It is known for a plain cross-entropy with a soft target or weights, if no weight enters the denominator and
        the penalties state their own.
        """
        base = self.base
        target = step.target
        penalisers = self.deciders.get("penalty", ())
        if base.function is not None or base.class_weights is not None or base.smoothing:
            return None
        if step.callback_losses is not None or any(in_denominator for _, in_denominator in step.callback_weights):
            return None
        if step.callback_weights and step.logits.ndim == 2:
            target = as_distribution(target, step.logits)
        if target.shape != step.logits.shape:
            return None
        if not all(map(_states_gradient, penalisers)):
            return None
        gradient = (step.probs * target.sum(1, keepdim=True)).sub_(target)
        for weights, _ in step.callback_weights:
            gradient = torch.where(weights[:, None] != 0, gradient * weights.detach()[:, None], 0)
        for method in penalisers:
            method.add_penalty_gradient(step, gradient)
        return gradient.mul_((step.valid / self.count(step))[:, None])

    def count(self, step: Step) -> Tensor:
        """The valid rows of the global batch, per rank."""
        return step.num_valid if self.exchange is None else self._totals(step, step.valid, [])[1]

    def mean_penalty(self, step: Step) -> Tensor:
        """The mean of the penalties over the valid rows, when there is one process."""
        assert step.callback_penalty is not None
        return torch.where(step.valid, step.callback_penalty, 0).sum() / step.num_valid

    def _totals(self, step: Step, counted: Tensor, dividing: list[Tensor] | None) -> Tensor:
        """What to divide the loss and the penalties by, given that DDP then averages over the ranks."""
        assert self.exchange is not None
        totals = None if dividing is None else self.exchange.totals(dividing)
        if totals is None:
            totals = self.exchange.sum(torch.stack([counted.to(step.logits.dtype), step.valid]).sum(1))
        return totals.clamp_min(1e-12) / self.exchange.ranks.world


@dataclass
class Step:
    """A batch as the methods see it.

    Attributes:
        logits: ``[B, C]``, in at least float32. For a two-network module, the mean of both.
        labels: ``[B]`` given labels. Rows with no label hold 0, so the labels are always safe as an index.
            For a multi-label module, ``[B, C]`` of 0, 1 and ``-100``.
        valid: ``[B]``: false for rows with no label, and for the repeats that pad a distributed epoch.
        ids: ``[B]`` positions in the training dataset, or ``None`` if the loader cannot tell.
        inputs: What the network was given.
        epoch: Counted from 0.
        networks: For a two-network module, one step per network.
        features: ``[B, D]``, with their gradient, if an attached method sets ``needs_features``. For a two-network
            module, those of both side by side.
        reducer: Asks the callbacks for their decisions, and reduces them. The engine sets it.
        positions: With labels per token or pixel, each of them is a row, and this says where the rows lie. It has the
            examples' ids, and ``ids`` is ``None``.
    """

    logits: Tensor
    labels: Tensor
    valid: Tensor
    ids: Tensor | None = None
    inputs: Any = None
    epoch: int = 0
    networks: tuple[Step, ...] = ()
    features: Tensor | None = None
    reducer: Objective = field(default=Objective({}, BaseLoss()), repr=False)
    positions: Positions | None = None

    @cached_property
    def probs(self) -> Tensor:
        """The softmax of the logits, without gradient."""
        with torch.no_grad():
            return self.logits.softmax(1)

    @cached_property
    def kept_logits(self) -> Tensor:
        """A copy of the logits to keep beyond the step, since CUDA graphs reuse the memory of the logits."""
        with torch.no_grad():
            return self.logits.clone()

    @cached_property
    def label_losses(self) -> Tensor:
        """Plain cross-entropy to the given labels, without gradient; infinite for rows that are not valid."""
        return torch.where(self.valid, F.cross_entropy(self.logits.detach(), self.labels, reduction="none"), torch.inf)

    @cached_property
    def target(self) -> Tensor:
        """The labels, or the class numbers or probabilities that a callback put in their place."""
        return self.reducer.target(self)

    @cached_property
    def losses(self) -> Tensor:
        """``[B]`` losses under the chosen target and loss, before any weight."""
        if self.callback_losses is not None:
            return self.callback_losses
        return _per_example(self, self.reducer.base(self.logits, self.target), "The loss")

    @property
    def unweighted(self) -> Step:
        """This step with the shift undone that class weights cause in the logits. Estimate the noise from it."""
        return self if self.reducer.base.class_weights is None else self._unweighted

    @cached_property
    def _unweighted(self) -> Step:
        weights = self.reducer.base.class_weights
        assert weights is not None
        # A class with no weight is never trained on, so there is no shift to undo.
        return self.with_logits(self.logits - torch.where(weights > 0, weights, 1).to(self.logits.dtype).log())

    @property
    def distributed(self) -> bool:
        """Whether other processes hold part of the global batch."""
        return self.reducer.exchange is not None

    def gather(self, values: Tensor) -> Tensor:
        """Per-example values of the global batch, in the order one process would see, without gradient.

        If a rank's batch is short of rows, infinity stands in for them, or 0 in a tensor of integers.
        """
        return values.detach() if self.reducer.exchange is None else self.reducer.exchange.gather(values)

    def local(self, values: Tensor) -> Tensor:
        """This process's rows of values over the global batch.

        Given as a weight just as it is returned, it saves the objective a collective.
        """
        return values if self.reducer.exchange is None else self.reducer.exchange.local(values)

    def sum(self, values: Tensor) -> Tensor:
        """A vector's sum over the processes, without gradient."""
        return values.detach() if self.reducer.exchange is None else self.reducer.exchange.sum(values)

    def mean(self, values: Tensor) -> Tensor:
        """The mean of ``[B, K]`` values over the valid rows of the global batch.

        It carries this rank's share of the gradient, so use it in a penalty that all rows share.
        """
        local_sum = torch.where(self.valid[:, None], values, 0).nansum(0)
        if not self.distributed:
            return local_sum / self.num_valid
        totals = self.sum(torch.cat([local_sum, self.valid.sum(0, keepdim=True)]))
        # The penalty is averaged over the global batch, of which this rank's rows are only a part.
        return totals[:-1] / totals[-1].clamp_min(1) + (local_sum - local_sum.detach()) / self.num_valid

    def count_by_class(self, classes: Tensor, weight: Tensor | None = None) -> Tensor:
        """``[C]``: how many of this rank's valid rows, or how much of ``weight``, falls in each class."""
        counts = self.valid if weight is None else self.valid * weight.detach()
        return counts.new_zeros(self.logits.shape[1], dtype=torch.float32).index_add_(0, classes, counts.float())

    def base_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """The module's own per-example loss, on other logits and another target."""
        return self.reducer.base(logits, target)

    def with_logits(self, logits: Tensor) -> Step:
        """The same examples, with other logits."""
        return replace(self, logits=full_precision(logits), networks=())

    def objective(
        self, losses: Tensor | None = None, *, weight: Tensor | None = None, normalise: bool = True
    ) -> Tensor:
        """Reduce over the global batch: target, then loss, then weights, then penalties.

        Args:
            losses: Per-example losses to use instead of :attr:`losses`.
            weight: A mask or weights, multiplied with the callbacks' weights.
            normalise: Divide by the summed ``weight``, not by the number of examples.
        """
        losses = self.losses if losses is None else _per_example(self, losses, "compute_loss")
        factors = self.callback_weights if weight is None else [*self.callback_weights, (weight, normalise)]
        return self.reducer.reduce(self, losses, factors)

    @cached_property
    def num_valid(self) -> Tensor:
        """The number of this rank's valid rows, but at least 1."""
        return self.valid.sum(dtype=self.logits.dtype).clamp_min(1)

    @cached_property
    def callback_losses(self) -> Tensor | None:
        """``[B]`` losses, if a callback sets the loss."""
        return self.reducer.losses(self)

    @cached_property
    def callback_weights(self) -> list[tuple[Tensor, bool]]:
        """Each callback's ``[B]`` weights, with whether they also count in the denominator."""
        return self.reducer.weights(self)

    @cached_property
    def callback_penalty(self) -> Tensor | None:
        """The sum of the callbacks' penalties."""
        return self.reducer.penalty(self)


def _states_gradient(method: Any) -> bool:
    """Whether the class that last overrode ``penalty`` also wrote ``add_penalty_gradient``."""
    namespaces = map(vars, (method, *type(method).__mro__))
    return "add_penalty_gradient" in next(names for names in namespaces if "penalty" in names)


def _per_example(step: Step, values: Tensor, source: str) -> Tensor:
    if values.shape != step.valid.shape:
        raise ValueError(
            f"{source} must give one value per example, shape {tuple(step.valid.shape)}; "
            f"got {tuple(values.shape)}. For a torch loss, pass reduction='none'."
        )
    return values
