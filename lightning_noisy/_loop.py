"""The adapter between a plain torch or Fabric loop and the engine."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, Self

import torch.distributed as dist
from lightning.fabric import is_wrapped
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy._lightning import ObjectiveCallback, unwrap_fabric_loader
from lightning_noisy.core import Engine, Method, Run, Task, find_logits, set_sampler_epoch, split_batch
from lightning_noisy.losses import LossFunction
from lightning_noisy.tasks import MulticlassTask, task_for

_END = object()


class TrainingLoop:
    """Runs this package's callbacks in a loop of your own, with no Trainer. Use it in a ``with`` block.

    Args:
        model: The network, as you call it: bare, wrapped by DDP, or set up by Fabric.
        optimizer: Its optimiser, which you step.
        loader: The training loader. On several processes it needs a ``DistributedSampler``, as Fabric gives it.
        callbacks: Subclasses of :class:`ObjectiveCallback`. Their Lightning hooks are not called.
        epochs: The length of the fit.
        loss: ``nn.CrossEntropyLoss`` with class weights or smoothing, or a function from ``(logits, target)`` to one
            loss per example. Default: the task's.
        task: What a label is; see ``lightning_noisy.tasks``. Default: one class per example, token or pixel.

    Attributes:
        logs: What the callbacks logged at the end of the last epoch.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        loader: Iterable[Any],
        callbacks: Sequence[ObjectiveCallback],
        *,
        epochs: int,
        loss: nn.Module | LossFunction | None = None,
        task: Task | None = None,
    ) -> None:
        self._wrapper = next((layer for layer in model.modules() if isinstance(layer, DistributedDataParallel)), None)
        module: Any = model.module if is_wrapped(model) or model is self._wrapper else model
        if isinstance(module, Method):
            raise TypeError(f"{type(module).__name__} needs a Trainer. Pass its network, or call Trainer.fit.")
        for callback in callbacks:
            if not isinstance(callback, ObjectiveCallback):
                raise TypeError(f"callbacks must be instances of this package's callbacks, got {callback!r:.80}.")
        if len({callback.state_key for callback in callbacks}) < len(callbacks):
            raise ValueError("Two callbacks have the same state_key. Remove one, or give each a key of its own.")
        if getattr(loss, "reduction", None) == "sum":
            raise ValueError("loop.loss is a mean over the global batch. Drop reduction='sum', and scale its result.")
        device = next(module.parameters()).device
        distributed = dist.is_available() and dist.is_initialized()
        self._run = run = Run(
            module,
            task or MulticlassTask(),
            device,
            rank=dist.get_rank() if distributed else 0,
            world_size=dist.get_world_size() if distributed else 1,
            sharded=any(type(part).__name__.startswith(("FSDP", "FullySharded")) for part in model.modules()),
            loader=unwrap_fabric_loader(loader),
            optimizers=[optimizer.optimizer if is_wrapped(optimizer) else optimizer],
            num_batches=math.inf,
            max_epochs=check_count(epochs, "epochs"),
            to_device=lambda batch: move_data_to_device(batch, device),
        )
        if isinstance(run.loader, Sized):
            with suppress(TypeError):
                run.num_batches = len(run.loader)
        if run.world_size > 1 and self._wrapper is None and not run.sharded:
            raise ValueError(
                f"This is one of {run.world_size} processes, but the model is not wrapped to average its gradients "
                "over them. Pass what DistributedDataParallel or fabric.setup returned."
            )
        self._callbacks = list(callbacks)
        self._engine = Engine(callbacks, run)
        self._engine.examples.use([self._engine.examples.recording(run.loader, 0)])
        self._base = run.task.base_loss(loss.to(device) if isinstance(loss, nn.Module) else loss)
        self._ignore_index = getattr(loss, "ignore_index", NO_LABEL)
        self._epochs = epochs
        self._next_epoch = 0
        self._epoch = -1
        self._batch: Any = _END
        self._used = True
        self._hooks: list[Any] = []
        self.logs: dict[str, float] = {}

    def __enter__(self) -> Self:
        (optimizer,) = self._run.optimizers
        self._hooks = [
            optimizer.register_step_pre_hook(lambda *_: self._engine.before_optimizer_step()),
            optimizer.register_step_post_hook(self._count_step),
        ]
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        try:
            if kind is None and self._epoch >= 0:
                self._end_epoch()
                self._engine.end_training()
        finally:
            self._engine.close()
            while self._hooks:
                self._hooks.pop().remove()

    def epochs(self) -> Iterator[int]:
        """The epochs that remain, counted from 0. Take :meth:`batches` once in each."""
        if not self._hooks:
            raise RuntimeError("Use TrainingLoop in a with block, which ends the fit and removes its hooks.")
        self._engine.start(self._wrapper)
        for epoch in range(self._next_epoch, self._epochs):
            self._epoch = epoch
            yield epoch
            self._end_epoch()

    def batches(self) -> Iterator[Any]:
        """The loader's batches, on the model's device. After the last, the model is ready to validate or save."""
        if self._epoch != self._next_epoch:
            raise RuntimeError("Call loop.batches() once in each turn of `for epoch in loop.epochs()`.")
        run = self._run
        self._next_epoch = self._epoch + 1
        self._used = False
        self._engine.begin_epoch(self._epoch)
        set_sampler_epoch(run.loader, self._epoch)
        batches = iter(run.loader)
        # A stream shows its last batch only when asked for the next.
        batch = next(batches, _END)
        run.batch_index = 0
        while batch is not _END:
            ahead = next(batches, _END) if math.isinf(run.num_batches) else None
            run.is_last_batch = ahead is _END or run.batch_index + 1 == run.num_batches
            self._batch = run.to_device(batch)
            self._engine.begin_step(self._epoch)
            inputs, labels = split_batch(self._batch, run.options.unpack)
            run.task = task_for(run.task, labels, ignore_index=self._ignore_index)
            self._engine.read_batch(self._batch, inputs, labels)
            yield self._batch
            self._end_step()
            batch = next(batches, _END) if ahead is None else ahead
            run.batch_index = run.batch_index + 1
        self._end_epoch()

    def loss(self, logits: Any) -> Tensor:
        """The objective, given the model's output for the current batch. Add any terms of your own to it."""
        if self._batch is _END:
            raise RuntimeError("loop.loss is for the batches of loop.batches(). Score others with your own loss.")
        if (found := find_logits(logits)) is None:
            raise TypeError(f"loop.loss needs the logits, or an output with .logits; got a {type(logits).__name__}.")
        with self._engine.without_autocast():
            step = self._engine.make_step([self._run.task.read_logits(found)], self._base, self._ignore_index)
            loss = self._engine.finish_loss(step, step.objective())
        self._engine.before_backward(loss)
        self._used = True
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The callbacks' state after an epoch, to save beside the model's and the optimiser's."""
        if self._batch is not _END:
            raise RuntimeError("A TrainingLoop resumes from an epoch's end. Save it after the loop over its batches.")
        states = {callback.state_key: callback.state_dict() for callback in self._callbacks}
        return {"epoch": self._next_epoch, "global_step": self._run.global_step, "callbacks": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Before :meth:`epochs`: go on from a saved state."""
        if (stored := sorted(state["callbacks"])) != (present := sorted(c.state_key for c in self._callbacks)):
            raise ValueError(
                f"The state was saved with the callbacks {stored}, and this loop has {present}. Pass the same."
            )
        for callback in self._callbacks:
            callback.load_state_dict(state["callbacks"][callback.state_key])
        self._next_epoch = state["epoch"]
        self._run.global_step = state["global_step"]

    def _count_step(self, *_: Any) -> None:
        self._run.global_step += 1

    def _end_step(self) -> None:
        if self._batch is not _END:
            self._batch = _END
            self._engine.end_step()

    def _end_epoch(self) -> None:
        """Also for an epoch that was left with ``break``."""
        self._end_step()
        if not self._used:
            raise RuntimeError("An epoch passed with no call of loop.loss(logits), through which the callbacks work.")
        self.logs = self._engine.end_epoch() or self.logs
