"""Counting the collectives that methods add to DDP's and Lightning's own."""

import inspect
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback


class Traffic(Callback):
    """Records the bytes that this rank puts into each collective: ``steps`` and ``epochs`` hold a list for each."""

    def __init__(self) -> None:
        self.steps: list[list[int]] = []
        self.epochs: list[list[int]] = []
        self._sent: list[int] = []
        self._stack = ExitStack()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for name, position in (("all_reduce", 0), ("all_gather", 1), ("broadcast", 0)):
            original = getattr(torch.distributed, name)
            self._stack.enter_context(mock.patch.object(torch.distributed, name, self._noting(original, position)))

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._sent = []

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.steps.append(self._sent)
        self._sent = []

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self.epochs.append(list(self._sent))

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._stack.close()

    def _noting(self, original: Any, position: int) -> Any:
        def noted(*args: Any, **kwargs: Any) -> Any:
            frame: Any = inspect.currentframe()
            if not frame.f_back.f_globals["__name__"].startswith(("torch.", "lightning.")):
                self._sent.append(args[position].nbytes)
            return original(*args, **kwargs)

        return noted
