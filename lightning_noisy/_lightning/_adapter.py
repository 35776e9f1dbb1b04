"""The hidden callback that turns Lightning's hooks into calls of the engine, for one fit."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._lightning._internals import (
    Patches,
    has_class_named,
    is_inside_compiled,
    is_sharded,
    tensor_parallel_size,
)
from lightning_noisy._lightning._monitors import Monitors
from lightning_noisy._lightning._spawn import Parcel
from lightning_noisy._lightning._validation import NoisyValidation
from lightning_noisy._lightning.capture import LossCapture
from lightning_noisy.core import Engine, Method, Run, Task, bookkeeping, split_batch
from lightning_noisy.tasks import MulticlassTask, task_for


def find_adapter(trainer: Any) -> "Adapter | None":
    """The adapter of the fit in progress."""
    return next((callback for callback in trainer.callbacks if isinstance(callback, Adapter)), None)


def attach(trainer: Any, stage: str) -> None:
    """From a method's ``setup``: put an adapter for each head first among the callbacks, until the fit ends."""
    if stage != "fit" or find_adapter(trainer) is not None:
        return
    callbacks = [callback for callback in trainer.callbacks if isinstance(callback, Method)]
    head_of = {callback: bookkeeping(callback).options.logits for callback in callbacks}
    heads = list(dict.fromkeys(filter(None, head_of.values())))
    several = len(heads) > 1 and not isinstance(trainer.lightning_module, Method)
    for callback in callbacks:
        bookkeeping(callback).only_head = not several
    if not several:
        Adapter(trainer, callbacks)
        return
    if unnamed := next((callback for callback in callbacks if not head_of[callback]), None):
        raise ValueError(f"The callbacks follow the heads {heads}. Pass logits= to {type(unnamed).__name__} too.")
    for head in reversed(heads):
        Adapter(trainer, [callback for callback in callbacks if head_of[callback] == head], head, head == heads[0])


def update_task(module: Any, labels: Any) -> Task:
    """Give one of this package's modules the task for tokens or pixels, if a batch's labels call for it."""
    ignore_index = getattr(module.loss, "ignore_index", NO_LABEL)
    module.label_task = task_for(module.label_task, labels, module.num_classes, ignore_index)
    return module.label_task


class Adapter(Callback):
    """Being a callback of its own, it keeps working whichever Lightning hooks a subclass overrides.

    Args:
        trainer: Of the fit.
        callbacks: This package's, for one head.
        head: That head's name if there are several, which then begins the logged names.
        first: Whether it is the first head, whose methods alone may replace the weights.
    """

    def __init__(self, trainer: Any, callbacks: list[Any], head: str | None = None, first: bool = True) -> None:
        module: Any = trainer.lightning_module
        self._prefix = "" if head is None else f"{head}/"
        self._ours = ours = isinstance(trainer.lightning_module, Method)
        self.run = Run(
            module,
            module.label_task if ours else MulticlassTask(),
            trainer.strategy.root_device,
            trainer,
            trainer.global_rank,
            trainer.world_size,
            is_sharded(trainer.strategy),
            global_step=trainer.global_step,
            fast_dev_run=bool(trainer.fast_dev_run),
            owns_weights=first,
            processes_on_node=trainer.num_devices,
            forward_context=trainer.precision_plugin.forward_context,
            to_device=_transfer(trainer),
        )
        self.engine = Engine(callbacks, self.run)
        composition = self.engine.composition
        if (ways := tensor_parallel_size(trainer.strategy)) != 1:
            raise ValueError(
                f"With tensor_parallel_size={ways}, several ranks train on the same examples, which "
                f"{type(composition.methods[0]).__name__} would count twice. Pass tensor_parallel_size=1, and the "
                "number of processes as data_parallel_size."
            )
        if composition.edits_loss and not ours and has_class_named(trainer.strategy, "DeepSpeedStrategy"):
            raise ValueError(
                f"{composition.first_decider or 'A callback'} changes your loss's gradient, which is not supported "
                "under DeepSpeed's own backward pass. Use strategy='fsdp' or 'ddp', or keep only LabelAuditCallback."
            )
        if composition.edits_loss and ours and not module.automatic_optimization:
            raise ValueError(
                f"{composition.first_decider or 'A callback'} edits the loss that training_step returns, so it needs "
                "automatic optimisation. Set automatic_optimization = True, or call the functions of "
                "lightning_noisy.losses in your own step."
            )
        # This package's modules call the engine from their own training_step.
        captures = composition.reads_steps and not ours
        self._capture = LossCapture(trainer, self.engine, partial(is_inside_compiled, module)) if captures else None
        self._patches = Patches(trainer, self.engine, self, lambda: Parcel(composition.methods))
        self._validation: NoisyValidation | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._refresh(trainer)
        self.engine.start(trainer.strategy.model)
        self._monitors = Monitors(trainer, self.engine)
        self._patches.callback(self._monitors.release)
        if self._ours and not self.run.sharded:
            _check_optimizers(self.run)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._refresh(trainer)
        self.engine.begin_epoch(trainer.current_epoch)
        self._monitors.begin_epoch(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        run = self.run
        run.batch_index = batch_idx
        run.is_last_batch = trainer.is_last_batch
        self.engine.begin_step(trainer.current_epoch)
        if self._ours:
            inputs, labels = split_batch(batch, run.options.unpack)
            run.task = update_task(module, labels)
            self.engine.read_batch(batch, inputs, labels)
        elif self._capture is not None:
            self._capture.begin_step(batch)

    def on_before_zero_grad(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._capture is not None:
            self._capture.before_zero_grad()

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        if self._capture is not None:
            self._capture.before_backward(loss)
        self.engine.before_backward(loss)

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        if self._capture is not None:
            self._capture.after_backward()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self.engine.before_optimizer_step()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.run.global_step = trainer.global_step
        if self._capture is not None:
            self._capture.end_step()
        elif self._ours and outputs and not self.engine.observed:
            self.run.warn(
                f"{type(module).__name__}.training_step does not call super().training_step, so neither the module's "
                "method nor this package's callbacks take part in it. Call it, or override compute_loss instead."
            )
        self.engine.end_step()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.engine.begin_validation()
            self._monitors.hold(trainer.current_epoch)
            # With several heads there is no telling whose a cross-entropy is.
            if self.run.scores_validation and not self._prefix:
                self._validation = NoisyValidation(trainer, self.run)

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._validation is not None:
            self._validation.start()

    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._validation is not None:
            self._validation.stop()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self._validation is not None:
            self._validation.finish()
            self._validation = None

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        # A step that on_train_batch_start broke off has no end of its own.
        self.engine.leave_step()
        if self._capture is not None:
            self._capture.end_epoch()
        for name, value in self.engine.end_epoch().items():
            module.log(self._prefix + name, value, sync_dist=True)
        self._monitors.hold(trainer.current_epoch)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.engine.end_training()
        self._monitors.end_training()

    def state_dict(self) -> dict[str, Any]:
        # Lightning calls this on every rank, before it asks the methods for their state.
        self.engine.merge()
        return {}

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        with self._patches:
            if self._validation is not None:
                self._validation.stop()
            if self._capture is not None:
                self._capture.remove()
            self.engine.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.teardown(trainer, module, "fit")

    def _refresh(self, trainer: Any) -> None:
        """Copy what Lightning may change between epochs."""
        run = self.run
        loaders = tree_leaves(trainer.train_dataloader)
        several = self._capture is not None and loaders[0] is not trainer.train_dataloader
        several = several and any(isinstance(loader, DataLoader) for loader in loaders)
        self.engine.examples.use(loaders if several else [trainer.train_dataloader], several)
        run.optimizers = trainer.optimizers
        run.global_step = trainer.global_step
        run.num_batches = trainer.num_training_batches
        run.accumulation = trainer.accumulate_grad_batches
        limits = [] if trainer.max_epochs in (None, -1) else [trainer.max_epochs]
        if trainer.max_steps > 0 and 0 < run.num_batches < math.inf:
            limits.append(math.ceil(trainer.max_steps / math.ceil(run.num_batches / run.accumulation)))
        run.max_epochs = min(limits, default=None)


def _check_optimizers(run: Run) -> None:
    """A subclass's configure_optimizers may leave out a second network or a learned T."""
    module = run.module
    groups = [group["params"] for optimizer in run.optimizers for group in optimizer.param_groups]
    known = set(module.model.parameters()).union(*groups)
    if missing := [name for name, value in module.named_parameters() if value.requires_grad and value not in known]:
        run.warn(f"No optimiser trains {missing[0]} of {type(module).__name__}. Give it self.parameter_groups().")


def _transfer(trainer: Any) -> Callable[[Any], Any]:
    def to_device(batch: Any) -> Any:
        batch = trainer.precision_plugin.convert_input(batch)
        for owner in (trainer.datamodule, trainer.lightning_module):
            if owner is not None:
                batch = owner.on_before_batch_transfer(batch, 0)
        return trainer.strategy.batch_to_device(batch)

    return to_device
