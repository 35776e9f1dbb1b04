"""Refusing, before it starts, a fit whose steps would not fit in memory."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._memory import check_memory
from lightning_noisy.app.datasets import FileDataModule, preprocess
from lightning_noisy.app.formats import read
from lightning_noisy.core import evaluating

# Of each weight: itself, its gradient, Adam's two moments, an average, the best epoch's, and a checkpoint being saved.
_COPIES = 8


def check_step_fits(module: Any, data: FileDataModule) -> None:
    """On an accelerator only the batches are counted: its own memory runs out at the first step, with a message."""
    inputs = data.source.train.inputs
    size = min(data.batch_size, len(data.split.fitted))
    trainer: Any = data.trainer
    what = f"A step on {size:,} inputs of size {'x'.join(map(str, inputs.shape[1:]))}"
    remedy = "Lower --batch-size or --image-size." if len(inputs.shape) > 2 else "Lower --batch-size."
    # Three batches of float32: the one in use, and two that are being read.
    needed = 3 * 4 * size * math.prod(inputs.shape[1:])
    check_memory(needed, what, remedy)
    if trainer.strategy.root_device.type != "cpu":
        return
    weights = sum(weight.nbytes for weight in module.parameters()) * trainer.num_devices
    check_memory(_COPIES * weights, "Training this network", "Choose a smaller one, or fewer devices.")
    check_memory(needed + _COPIES * weights + size * _kept_for_backward(module, data), what, remedy)


def _kept_for_backward(module: Any, data: FileDataModule) -> int:
    """The bytes of one example's activations. The largest counts twice, since it also gets a gradient."""
    sizes: dict[int, int] = {}

    def note(values: Tensor) -> None:
        sizes[values.untyped_storage().data_ptr()] = values.untyped_storage().nbytes()

    with evaluating(module), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        module(preprocess(read(data.source.train.inputs, slice(1)), data.preprocessing))
    for weight in (*module.parameters(), *module.buffers()):
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) + max(sizes.values(), default=0)
