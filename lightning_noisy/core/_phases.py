"""Phases of a staged method: what is frozen, and how fast the rest learns, under one optimiser."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_noisy.core._graph import graph_nodes
from lightning_noisy.core._network import parameters_of


@dataclass(frozen=True)
class Phase:
    """A stretch of training.

    Attributes:
        name: For the method's own use and for messages.
        epochs: Its length; 0 skips it. The last phase goes on until the fit ends.
        frozen: Modules and parameters that keep their values, batch-norm statistics included.
        lr_scale: Multiplies the learning rate, on top of any scheduler.
    """

    name: str
    epochs: int = 1
    frozen: Sequence[nn.Module | nn.Parameter] = ()
    lr_scale: float = 1.0


def phase_at(phases: Sequence[Phase], epoch: int) -> tuple[Phase, int]:
    """The phase that an epoch falls in, and the epoch at which it began."""
    phases = [phase for phase in phases if phase.epochs] or phases
    start = 0
    for phase in phases[:-1]:
        if epoch < start + phase.epochs:
            return phase, start
        start += phase.epochs
    return phases[-1], start


class PhaseEffects:
    """Applies the current phases to the module and its optimisers.

    A parameter is frozen by dropping its gradient before the optimiser steps, which also stops momentum
    and weight decay. Turning ``requires_grad`` off during a step only saves time. It stays off through the backward
    pass, in which activation checkpointing must repeat the forward pass exactly. Reentrant checkpointing would train
    nothing in a segment whose input needs no gradient, so we turn it off only after a step has shown that the network
    does not use that kind.
    """

    def __init__(self, optimizers: Sequence[Any], wrapper: nn.Module | None) -> None:
        self._frozen: list[nn.Parameter] = []
        self._bare: list[nn.Parameter] = []
        self._reentrant: bool | None = None
        self._norms: list[nn.Module] = []
        self._lr_scale = 1.0
        self._unscaled: list[tuple[dict[str, Any], Any]] = []
        ddp = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        self._needs_anchor = ddp is not None and not ddp.find_unused_parameters
        self._skips_backward = ddp is None or not ddp.static_graph
        self._handles = [
            handle
            for optimizer in optimizers
            for handle in (
                optimizer.register_step_pre_hook(self._scale_rates),
                optimizer.register_step_post_hook(self._restore_rates),
            )
        ]

    def apply(self, phases: Sequence[Phase]) -> None:
        self._thaw()
        parts = [part for phase in phases for part in phase.frozen]
        self._frozen = [parameter for parameter in parameters_of(parts) if parameter.requires_grad]
        self._bare = [part for part in parts if isinstance(part, nn.Parameter) and part.requires_grad]
        self._norms = [
            layer
            for part in parts
            if isinstance(part, nn.Module)
            for layer in part.modules()
            if layer.training and getattr(layer, "track_running_stats", False)
        ]
        for phase in phases:
            self._lr_scale *= phase.lr_scale

    def before_forward(self) -> None:
        # At every step, since many modules call train() from their own hooks.
        for layer in self._norms:
            layer.training = False
        self._track_gradients(not self._skips_backward or self._reentrant is not False)

    def before_backward(self, loss: Tensor) -> None:
        if self._reentrant is None:
            self._reentrant = any("Checkpoint" in node.name() for node in graph_nodes(loss.grad_fn))
        # A reentrant segment marks its layers' gradients as ready itself, and DDP raises an error if that is repeated.
        anchored = self._bare if self._reentrant else self._frozen
        if self._needs_anchor and anchored:
            tracked = anchored[0].requires_grad
            self._track_gradients(True)
            # DDP waits for a gradient from every parameter; an empty slice gives it zeros.
            loss.add_(torch.cat([parameter.flatten()[:0] for parameter in anchored]).sum())
            self._track_gradients(tracked)

    def before_optimizer_step(self) -> None:
        for parameter in self._frozen:
            parameter.grad = None

    def after_step(self) -> None:
        self._track_gradients(True)

    def remove(self) -> None:
        self._thaw()
        self._restore_rates()
        for handle in self._handles:
            handle.remove()

    def _thaw(self) -> None:
        self._track_gradients(True)
        for layer in self._norms:
            layer.training = True
        self._frozen = []
        self._bare = []
        self._norms = []
        self._lr_scale = 1.0

    def _track_gradients(self, enabled: bool) -> None:
        for parameter in self._frozen:
            parameter.requires_grad = enabled

    def _scale_rates(self, optimizer: Any, *_: Any) -> None:
        # Only for the length of the step, so schedulers and checkpoints never see the scaled rate.
        if self._lr_scale != 1 and not self._unscaled:
            self._unscaled = [(group, group["lr"]) for group in optimizer.param_groups]
            for group, rate in self._unscaled:
                group["lr"] = rate * self._lr_scale

    def _restore_rates(self, *_: Any) -> None:
        for group, rate in self._unscaled:
            group["lr"] = rate
        self._unscaled = []
