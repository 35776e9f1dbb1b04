"""The fifth row of the contract: a step never waits for the device, logs, or touches the whole dataset."""

import os
import traceback
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_noisy._lightning import find_adapter
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject, require

# A prime, so that no other size in the step is a multiple of it.
_EXAMPLES = 2003
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Operations(TorchDispatchMode):
    def __init__(self, faults: set[str]) -> None:
        super().__init__()
        self.faults = faults
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += 1
        integer_index = func is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        if _READS_VALUES & set(func.tags) and not integer_index:
            self.faults.add(f"{func} waits for the device{_caller()}")
        is_new = isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable
        if is_new and {_EXAMPLES, _EXAMPLES + 1} & set(result.shape):
            self.faults.add(f"{func} works on the whole dataset{_caller()}")
        return result


def _caller() -> str:
    libraries = (os.path.dirname(torch.__file__), __file__)
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(libraries))
    return f" ({os.path.basename(frame.filename)}, line {frame.lineno})"


class _Probe(Callback):
    """Watches from the start of an epoch's first step to the end of its last, in all but the first epoch."""

    def __init__(self) -> None:
        self.faults: set[str] = set()
        self.stack = ExitStack()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if trainer.current_epoch and batch_idx == 0:
            self.stack.enter_context(_Operations(self.faults))
            for owner, name in (
                (torch.Tensor, "tolist"),
                (torch.Tensor, "numpy"),
                (torch.Tensor, "cpu"),
                (module, "log"),
            ):
                self.stack.enter_context(mock.patch.object(owner, name, self._noting(name, getattr(owner, name))))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx + 1 == trainer.num_training_batches:
            self.stack.close()

    def _noting(self, name: str, original: Any) -> Any:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self.faults.add(f"{name}() is called")
            return original(*args, **kwargs)

        return noted


class OperationCount(Callback):
    """Lists, for each epoch, the tensor operations from the start of each step to the start of the next."""

    def __init__(self) -> None:
        self.epochs: list[list[int]] = []
        self._stack = ExitStack()
        self._operations = _Operations(set())

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx:
            self.epochs[-1].append(self._operations.count)
        else:
            self.epochs.append([])
            self._stack.enter_context(self._operations)
        self._operations.count = 0

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx + 1 == trainer.num_training_batches:
            self._stack.close()


class Compilations(Callback):
    """Finds the epochs that compile a graph without being the first of a phase."""

    def __init__(self) -> None:
        self.late: list[int] = []
        self._graphs = 0

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        adapter = find_adapter(trainer)
        graphs = counters["stats"]["unique_graphs"]
        if adapter is not None and graphs > self._graphs and adapter.run.phase_began != trainer.current_epoch:
            self.late.append(trainer.current_epoch)
        self._graphs = graphs


def costs_little(subject: Subject) -> None:
    """No host synchronisation, no logging and no work in proportion to the dataset within a step."""
    probe = _Probe()
    with probe.stack:
        subject.build(Problem(size=_EXAMPLES, batch_size=256)).run([probe], limit_train_batches=4)
    require(not probe.faults, f"Within a step: {'; '.join(sorted(probe.faults))}.")
