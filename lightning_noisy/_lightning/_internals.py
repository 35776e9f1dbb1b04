"""Every private Lightning name that the package reads, and every patch that it applies. Tests pin each one."""

import signal
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from subprocess import Popen
from types import SimpleNamespace
from typing import Any

import torch
from lightning.fabric import is_wrapped
from lightning.pytorch.core.mixins import hparams_mixin
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_noisy._lightning._workers import with_patient_workers
from lightning_noisy.core import Engine


def has_class_named(instance: object, *names: str) -> bool:
    """``isinstance`` by name, since pytorch_lightning has classes of its own."""
    return any(base.__name__ in names for base in type(instance).__mro__)


def is_sharded(strategy: Any) -> bool:
    """Whether each rank holds only a part of the weights."""
    return has_class_named(strategy, "ModelParallelStrategy", "FSDPStrategy", "DeepSpeedStrategy")


def tensor_parallel_size(strategy: Any) -> Any:
    return getattr(strategy, "_tensor_parallel_size", 1)


def is_inside_compiled(module: Any, layer: Any) -> bool:
    """Whether a layer of the LightningModule runs in compiled code, as far as that can be told from outside."""
    compiled = (outer._orig_mod for outer in module.modules() if hasattr(outer, "_orig_mod"))
    return bool(module._compiler_ctx) or any(layer in set(inner.modules()) for inner in compiled)


def is_built_by_cli() -> bool:
    """Within a constructor: whether LightningCLI has the arguments' YAML ready for ``save_hyperparameters``."""
    return hparams_mixin._given_hyperparameters.get() is not None


def is_fitting(module: Any) -> bool:
    trainer = module._trainer
    return trainer is not None and trainer.state.fn == "fit"


def unwrap_fabric_loader(loader: Any) -> Any:
    """The DataLoader, with its distributed sampler, inside what ``Fabric.setup_dataloaders`` returned."""
    inner = loader._dataloader if is_wrapped(loader) else None
    return inner if isinstance(inner, DataLoader) else loader


def take_child_processes(observer: Any) -> list[Popen[bytes]]:
    """The other ranks, from Lightning's thread "child-process-observer", which then no longer kills them."""
    processes, observer._child_processes = observer._child_processes, []
    return processes


def _requeue_signal(trainer: Any) -> int | None:
    # A strategy for one device does not hold the environment.
    return getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)


def unwrap_model(model: Any) -> Any:
    """The module inside the wrappers of ``torch.compile``, Fabric and data parallelism."""
    if isinstance(model, DataParallel | DistributedDataParallel) or is_wrapped(model):
        return unwrap_model(model.module)
    return unwrap_model(model._orig_mod) if has_class_named(model, "OptimizedModule") else model


def set_trainer_aside(model: Any) -> None:
    """Let a LightningModule's steps run with no Trainer, and reach no logger or optimiser. The caller undoes it."""

    def ignore(*_: Any, **__: Any) -> None:
        pass

    for module in model.modules():
        if has_class_named(module, "LightningModule"):
            trainer = SimpleNamespace(
                **dict.fromkeys(("training", "testing", "predicting", "sanity_checking"), False),
                **{
                    name: getattr(module, name)
                    for name in ("current_epoch", "global_step", "global_rank", "local_rank")
                },
                validating=True,
                logger=None,
                loggers=[],
                datamodule=getattr(module._trainer, "datamodule", None),
            )
            vars(module).update(
                dict.fromkeys(("log", "log_dict", "print", "toggle_optimizer"), ignore), _trainer=trainer
            )
            vars(module).update(optimizers=lambda *_, **__: SimpleNamespace(zero_grad=ignore))


def loaders_in_turn(trainer: Any) -> list[Any]:
    """Those of the evaluation that is starting; none if each batch joins several."""
    combined = trainer._active_loop._combined_loader
    return combined.flattened if combined._mode == "sequential" or len(combined.flattened) == 1 else []


class _TrainerPatches(ExitStack):
    """What is changed on a Trainer for the length of one call. Closing it undoes all of that.

    Args:
        adapter: Goes first among the callbacks.
        parcel: Makes an object that a spawned worker returns to its parent.
    """

    def __init__(self, trainer: Any, adapter: Any, parcel: Callable[[], Any]) -> None:
        super().__init__()
        self._trainer = trainer
        self._adapter = adapter
        # A new list, since Lightning may be iterating over the old one.
        trainer.callbacks = [adapter, *trainer.callbacks]
        self.callback(lambda: setattr(trainer, "callbacks", [c for c in trainer.callbacks if c is not adapter]))
        # Lightning returns only weights and metrics from a worker. The worker ends with its call, so this stays.
        launcher = trainer.strategy.launcher
        if (collect := getattr(launcher, "get_extra_results", None)) is not None:
            launcher.get_extra_results = lambda trainer: collect(trainer) | {f"lightning_noisy {id(self)}": parcel()}

    def _patch(self, owner: Any, name: str, replacement: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, replacement)


class EvaluationPatches(_TrainerPatches):
    """Those for reading evaluation steps.

    Args:
        record: Gives the loader to iterate instead of one that is not for training.
        read: Runs a step, which it is given with its batch.
    """

    def __init__(
        self,
        trainer: Any,
        adapter: Any,
        parcel: Callable[[], Any],
        record: Callable[[Any], Any],
        read: Callable[..., Any],
    ) -> None:
        super().__init__(trainer, adapter, parcel)
        strategy = trainer.strategy
        process = strategy.process_dataloader
        self._patch(strategy, "process_dataloader", lambda data: process(data if trainer.training else record(data)))

        def reading(step: Callable[..., Any], batch: Any, *rest: Any) -> Any:
            return read(partial(step, batch, *rest), batch)

        for name in ("validation_step", "test_step", "predict_step"):
            self._patch(strategy, name, partial(reading, getattr(strategy, name)))


class Patches(_TrainerPatches):
    """Those for training."""

    def __init__(self, trainer: Any, engine: Engine, adapter: Any, parcel: Callable[[], Any]) -> None:
        super().__init__(trainer, adapter, parcel)
        self._engine = engine
        self._record_sampler()
        if trainer.world_size > 1:
            self._defer_signals()

    def _record_sampler(self) -> None:
        """``process_dataloader`` sees the loader after Lightning has set its sampler, and before workers prefetch."""
        trainer = self._trainer
        process = self._trainer.strategy.process_dataloader

        def recording(loader: Any) -> Any:
            # On a resume the workers start before Lightning sets the sampler's epoch, and current_epoch is one behind.
            epoch = trainer.fit_loop.epoch_progress.current.processed
            loader = with_patient_workers(loader, trainer.global_rank, _requeue_signal(trainer))
            return process(self._engine.examples.recording(loader, epoch) if trainer.training else loader)

        self._patch(trainer.strategy, "process_dataloader", recording)

    def _defer_signals(self) -> None:
        """Act on a scheduler's signals between two steps, at the same step on every rank.

        Lightning's handlers run collectives as a signal arrives, when the ranks are in different collectives of their
        own, and hang. So the handlers only take note, and the broadcast that begins each step becomes a vote.
        """
        connector = self._trainer._signal_connector
        loop = self._trainer.fit_loop.epoch_loop
        ranks = self._engine.run.ranks
        received = {"terminate": 0, "requeue": 0}

        def vote() -> None:
            terminate, requeue = ranks.max(torch.tensor(list(received.values()), device=ranks.device)).tolist()
            if requeue:
                received["requeue"] = 0
                type(connector)._slurm_sigusr_handler_fn(connector, requeue, None)
            if terminate:
                # Each head's adapter merges its tables when asked for its state.
                for adapter in (c for c in self._trainer.callbacks if type(c) is type(self._adapter)):
                    adapter.state_dict()
                connector.received_sigterm = True
                type(loop)._broadcast_sigterm_tensor(loop)

        patches: list[tuple[Any, str, Any]] = [
            (connector, "_sigterm_notifier_fn", lambda *_: received.update(terminate=int(signal.SIGTERM))),
            (connector, "_slurm_sigusr_handler_fn", lambda number, _: received.update(requeue=int(number))),
            (loop, "_broadcast_sigterm_tensor", vote),
        ]
        if gone := [name for owner, name, _ in patches if not hasattr(owner, name)]:
            warnings.warn(
                f"This release of Lightning has no {gone[0]}, so a signal may hang a distributed fit or leave rows out "
                "of its last checkpoint. Upgrade lightning_noisy.",
                stacklevel=2,
            )
            return
        for patch in patches:
            self._patch(*patch)
