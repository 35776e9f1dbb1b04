"""Refusing, before it starts, a fit whose steps would not fit in memory."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._memory import check_memory
from lightning_noisy.app.datasets import FileDataModule, preprocess
from lightning_noisy.app.formats import read
from lightning_noisy.core import evaluating

# Beside each weight: its gradient, Adam's two moments, an average, the best epoch's, and a checkpoint on its way out.
_COPIES = 8


def check_step_fits(module: Any, data: FileDataModule) -> None:
    """On an accelerator only the batches are counted: its own memory runs out at the first step, with a message."""
    inputs, size = data.source.train.inputs, min(data.batch_size, len(data.split[0]))
    what = f"A step on {size:,} inputs of size {'x'.join(map(str, inputs.shape[1:]))}"
    remedy = "Lower --batch-size" + " or --image-size" * (len(inputs.shape) > 2) + "."
    # The batch in use, and those that are being read.
    needed = 3 * 4 * size * math.prod(inputs.shape[1:])
    check_memory(needed, what, remedy)
    if data._planned.strategy.root_device.type != "cpu":
        return
    weights = sum(own.nbytes for own in module.parameters()) * data._planned.num_devices
    check_memory(_COPIES * weights, "Training this network", "Choose a smaller one, or fewer devices.")
    check_memory(needed + _COPIES * weights + size * _kept_for_backward(module, data), what, remedy)


def _kept_for_backward(module: Any, data: FileDataModule) -> int:
    """The bytes of one example, and once more the largest tensor's, for its gradient."""
    sizes: dict[int, int] = {}

    def note(values: Tensor) -> None:
        sizes[values.untyped_storage().data_ptr()] = values.untyped_storage().nbytes()

    with evaluating(module), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        module(preprocess(read(data.source.train.inputs, slice(1)), data.preprocessing))
    for own in (*module.parameters(), *module.buffers()):
        sizes.pop(own.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) + max(sizes.values(), default=0)
