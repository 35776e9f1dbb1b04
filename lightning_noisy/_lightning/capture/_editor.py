"""Putting the objective in place of the classification term of a user's loss.

The package never runs a backward pass through the user's loss, which would disturb DDP's static graph and FSDP. It
works within the real one. Whatever multiplies the term, the term's node receives it as its slope; a hook on that node
drops the term's gradient, and a hook on the logits adds the objective's, times the slope.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._lightning.capture._calls import LossCall
from lightning_noisy._lightning.capture._term import Term
from lightning_noisy.core import Engine, Step, graph_nodes
from lightning_noisy.losses import as_distribution, pick


class LossEditor:
    """Changes the gradient with :meth:`swap`, or the loss tensor with :meth:`add` where the factor is known."""

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._trainer = trainer
        self._engine = engine
        self._hooks: list[Any] = []
        # If a method trains the network through more than its logits: the last step's factor on the term.
        self._factor: Tensor | float | None = None

    def swap(self, calls: Sequence[LossCall], gradient: Callable[[], Tensor | None], replaces: bool) -> None:
        """Hook the coming backward pass.

        Args:
            calls: Those that score the same logits.
            gradient: What to add, with respect to ``calls[0].logits``. It is called once their slopes are known.
            replaces: Whether their own gradient is dropped. Subtracting it would leave its rounding error.
        """

        def note(call: LossCall) -> Callable[[Any], Any]:
            def hook(slopes: tuple[Tensor | None, ...]) -> Any:
                call.slope = slopes[0]
                return (torch.zeros_like(call.slope),) if replaces and call.slope is not None else None

            return hook

        def add(arriving: Tensor) -> Tensor | None:
            extra = None if any(call.slope is None for call in calls) else gradient()
            return None if extra is None else arriving + calls[0].source_gradient(extra)

        self._hooks += [call.node.register_prehook(note(call)) for call in calls]
        self._hooks.append(calls[0].source.register_hook(add))

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def swap_hard(self, loss: Tensor, step: Step, call: LossCall, always: bool) -> None:
        """Replace one cross-entropy. ``always`` notes its slope even if nothing changes."""
        replaces = self._replaces(step)
        if (change := self._known_gradient(step)) is None and (replaces or step.callback_penalty is not None):
            change = self._gradient(step, step.objective() if replaces else step.reducer.mean_penalty(step), loss)

        def gradient() -> Tensor | None:
            assert call.slope is not None and call.target is not None
            factor = call.slope
            if call.reduction != "mean":
                factor = (factor * (call.target != call.ignore_index).sum()).reshape(-1, 1)
            self.note_factor(factor, factor.numel())
            return None if change is None else change * factor

        if change is not None or always:
            self.swap([call], gradient, replaces)

    def summed_gradient(self, step: Step, loss: Tensor, reached: Tensor | None = None) -> Tensor | None:
        """That of the objective times the number of its rows; ``None`` if the methods change nothing.

        If the backward pass has begun, ``reached`` is the network's output, at which it has arrived.
        """
        if self._keeps_term(step) and step.callback_penalty is None:
            return None
        return self._gradient(step, step.objective(), loss, reached) * step.reducer.count(step)

    def note_factor(self, factors: Tensor, count: int = 1) -> None:
        if self._factor is not None:
            self._factor = factors.sum() / self._as_lightning_scales(factors.new_full((), count))

    def is_alone(self, loss: Tensor, call: LossCall) -> bool:
        """Whether the loss is the call's mean, with only Lightning's division and scaling on top."""
        run = self._engine.run
        # A sharding wrapper hooks the loss that passes through it.
        if call.reduction != "mean" or run.sharded or not run.module.automatic_optimization:
            return False
        node: Any = loss.grad_fn
        for _ in range(1 + (self._scaler is not None)):
            node = node.next_functions[0][0] if node is not None and node.next_functions else None
        return node is call.node

    def add(self, loss: Tensor, step: Step, term: Term | None, arguments: tuple[Any, ...] = ()) -> None:
        """Change the loss tensor. With no ``term`` only penalties are added. ``arguments`` are for a stated term."""
        replaces = self._replaces(step)
        finish = self._engine.finish_loss
        if not replaces and step.callback_penalty is None:
            return
        assert self._engine.batch is not None
        labels = self._engine.batch.labels
        if term is not None and term.alone and (gradient := self._known_gradient(step)) is not None:
            loss.detach_()
            change = _WithGradient.apply(step.logits, gradient, step)
        elif term is None:
            change = finish(step, step.objective(torch.zeros_like(step.logits[:, 0])))
        elif not replaces:
            change = finish(step, step.reducer.mean_penalty(step))
        elif term.alone:
            # Detaching avoids a backward pass through the term, and the rounding error of subtracting it.
            loss.detach_().zero_()
            change = finish(step, step.objective())
        elif term.whole is not None:
            change = finish(step, step.objective()) - term.whole(*arguments).mean()
        else:
            labels = torch.where(labels == term.ignore_index, NO_LABEL, labels)
            change = finish(step, step.objective()) - term.value(step, labels)
        if term is not None and (term.summed or term.scale != 1):
            change = (
                change
                * term.scale
                * (((labels != term.ignore_index) & (labels != NO_LABEL)).sum() if term.summed else 1)
            )
        loss.add_(self._as_lightning_scales(change).to(loss.dtype))

    def unit(self) -> float:
        """The slope of a term with a factor of 1. It waits for the device."""
        return float(self._as_lightning_scales(torch.ones((), device=self._engine.run.device)))

    def _known_gradient(self, step: Step) -> Tensor | None:
        return None if self._engine.needs_loss else step.reducer.gradient(step)

    def _gradient(self, step: Step, value: Tensor, loss: Tensor, reached: Tensor | None = None) -> Tensor:
        """With respect to the step's detached logits. Any other path to the weights is added to the loss."""
        value = self._engine.finish_loss(step, value)
        if not value.requires_grad:
            return torch.zeros_like(step.logits)
        borrows = any(map(_is_parameter, graph_nodes(value.grad_fn)))
        (gradient,) = torch.autograd.grad(value, step.logits, retain_graph=borrows, materialize_grads=True)
        if borrows:
            factor = self._factor = 1.0 if self._factor is None else self._factor
            change = self._as_lightning_scales((value - value.detach()) * factor)
            if reached is None:
                loss.add_(change.to(loss.dtype))
            else:
                self._join_backward(change, reached)
        return gradient

    def _join_backward(self, value: Tensor, reached: Tensor) -> None:
        """During the backward pass: add the value's gradient at a node of the network that it has yet to reach."""
        ahead = set(graph_nodes(reached.grad_fn))
        edges = (edge for node in graph_nodes(value.grad_fn, ahead) for edge in node.next_functions)
        meetings = {edge for edge in edges if edge[0] in ahead or _is_parameter(edge[0])}
        node, position = meetings.pop()
        # The gradient at a second place could only be had by going back through the network.
        if meetings or node not in ahead:
            raise ValueError(
                f"{self._engine.composition.first_decider} trains the network through more than its logits and "
                "features, which needs one call of cross_entropy in training_step. Remove it, or attach it to "
                "NoisyClassifier."
            )
        (extra,) = torch.autograd.grad(value, [GradientEdge(node, position)])

        def add(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
            arriving = gradients[position]
            return (*gradients[:position], extra if arriving is None else arriving + extra, *gradients[position + 1 :])

        self._hooks.append(node.register_prehook(add))

    def _keeps_term(self, step: Step) -> bool:
        """Whether every callback left this step's loss alone, but for penalties."""
        unchanged = step.target is step.labels and step.callback_losses is None and not step.callback_weights
        return unchanged and not self._engine.composition.finishers

    def _replaces(self, step: Step) -> bool:
        # On several ranks even an unchanged loss is replaced, to leave out the rows that the sampler repeats.
        return step.distributed or not self._keeps_term(step)

    @property
    def _scaler(self) -> Any:
        return getattr(self._trainer.precision_plugin, "scaler", None)

    def _as_lightning_scales(self, value: Tensor) -> Tensor:
        if self._trainer.accumulate_grad_batches > 1:
            value = value / self._trainer.accumulate_grad_batches
        return value if self._scaler is None else self._scaler.scale(value)


class _WithGradient(torch.autograd.Function):
    """Zero, with the gradient of a step's objective."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, gradient: Tensor, step: Step) -> Tensor:
        ctx.gradient = gradient
        ctx.step = step
        return logits.new_zeros(())

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        # A second-order optimiser differentiates the gradient in turn.
        if torch.is_grad_enabled():
            return torch.autograd.grad(ctx.step.objective(), ctx.step.logits, slope, create_graph=True)[0], None, None
        return ctx.gradient * slope, None, None


def soft_gradient(step: Step, labels: Tensor, weights: Tensor, change: Tensor | None) -> Tensor:
    """The gradient of a loss with these ``[rows, classes]`` weights, with each row's own label's part replaced.

    Args:
        step: Whose objective replaces it.
        labels: Each row's own label, or ``-100`` where the row is left as it is.
        weights: The factor on each ``-log p``, apart from class weights.
        change: The gradient of the objective times the number of its rows; ``None`` replaces nothing.
    """
    class_weights = step.reducer.base.class_weights
    rest = weights
    if change is not None:
        rest = weights * (1 - as_distribution(step.labels, weights) * (labels != NO_LABEL)[:, None])
    rest = rest if class_weights is None else rest * class_weights
    gradient = step.probs * rest.sum(1, keepdim=True) - rest
    return gradient if change is None else gradient.addcmul_(change, pick(weights, step.labels)[:, None])


def _is_parameter(node: Any) -> bool:
    return isinstance(getattr(node, "variable", None), nn.Parameter)
