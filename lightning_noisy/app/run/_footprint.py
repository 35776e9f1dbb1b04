"""Refusing, before it starts, a fit whose steps would not fit in memory."""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_noisy._memory import check_memory
from lightning_noisy.app.datasets import FileDataModule, PositionDataModule, preprocess
from lightning_noisy.app.formats import read
from lightning_noisy.core import evaluating

# Of each weight: itself, its gradient, Adam's two moments, an average, the best epoch's, and a checkpoint being saved.
_COPIES = 8
# The logits, their logarithms, the targets, and a gradient.
_LOGIT_COPIES = 4


def check_step_fits(module: Any, data: FileDataModule) -> None:
    inputs = data.source.train.inputs
    size = min(data.batch_size, len(data.split.fitted))
    what = f"A step on {size:,} inputs of size {'x'.join(map(str, inputs.shape[1:]))}"
    remedy = "Lower --batch-size or --image-size." if len(inputs.shape) > 2 else "Lower --batch-size."
    example = preprocess(read(inputs, slice(1)), data.preprocessing)
    _check(module, data.trainer, size, example, what, remedy)


def check_position_step_fits(module: Any, data: PositionDataModule) -> None:
    """A batch of sentences is padded to its longest, so the longest of all decides, held out or not."""
    loader: Any = data.train_dataloader()
    inputs, labels = loader.dataset.inputs + data.validation.inputs, [*loader.dataset.labels, *data.validation.labels]
    row, size = max(range(len(inputs)), key=lambda row: inputs[row].numel()), min(data.batch_size, len(inputs))
    if inputs[row].ndim == 3:
        what, remedy = f"pictures of {max(inputs[row].shape[1:]):,} pixels", "Lower --batch-size or --image-size."
    else:
        what, remedy = f"sentences of up to {len(inputs[row]):,} words", "Lower --batch-size, or split long sentences."
    # Not by indexing the dataset, which draws a random number.
    example = loader.collate_fn([(inputs[row], labels[row].long())])[0]
    _check(module, data.trainer, size, example, f"A step on {size:,} {what}", remedy)


def _check(module: Any, trainer: Any, size: int, example: Tensor, what: str, remedy: str) -> None:
    """On an accelerator only the batches are counted: its own memory runs out at the first step, with a message."""
    # Three batches of float32: the one in use, and two that are being read.
    needed = 3 * 4 * size * example.numel()
    check_memory(needed, what, remedy)
    if trainer.strategy.root_device.type != "cpu":
        return
    weights = sum(weight.nbytes for weight in module.parameters()) * trainer.num_devices
    check_memory(_COPIES * weights, "Training this network", "Choose a smaller one, or fewer devices.")
    check_memory(needed + _COPIES * weights + size * _kept_for_backward(module, example), what, remedy)


def _kept_for_backward(module: Any, example: Tensor) -> int:
    """The bytes of one example's activations. The largest counts twice, since it also gets a gradient."""
    # Not by address, since a freed tensor's is soon another's.
    sizes: dict[StorageWeakRef, int] = {}

    def note(values: Tensor) -> None:
        sizes[StorageWeakRef(values.untyped_storage())] = values.untyped_storage().nbytes()

    with evaluating(module), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        logits = module(example)
    for weight in (*module.parameters(), *module.buffers()):
        sizes.pop(StorageWeakRef(weight.untyped_storage()), None)
    return sum(sizes.values()) + max(sizes.values(), default=0) + _LOGIT_COPIES * logits.nbytes
