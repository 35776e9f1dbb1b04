"""A module's prediction in the subset of Python that TorchScript compiles."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy.core import Task
from lightning_noisy.tasks import BinaryTask


class _Predictor(nn.Module):
    def __init__(self, networks: list[nn.Module], binary: bool) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self.binary = binary

    def forward(self, inputs: Tensor) -> Tensor:
        each = []
        for network in self.networks:
            output = network(inputs)
            logits = output if isinstance(output, Tensor) else output.logits
            if self.binary and (logits.dim() < 2 or logits.shape[1] == 1):
                logits = nn.functional.pad(logits.reshape(-1, 1), [1, 0])
            each.append(logits)
        return torch.stack(each).mean(0)


def predictor(module: Any) -> nn.Module:
    """A plain module that predicts as ``NoisyClassifier.forward`` does."""
    read = type(module.label_task).read_logits
    if read not in (Task.read_logits, BinaryTask.read_logits):
        raise TypeError(
            f"{type(module.label_task).__name__}.read_logits cannot be scripted. Use to_torchscript(method='trace')."
        )
    plain = _Predictor(module.networks(), read is BinaryTask.read_logits)
    plain.training = module.training
    return plain


def leave_out_properties(subclass: Any) -> None:
    """For a subclass with its own ``forward``: TorchScript would compile the properties that it inherits from us."""
    ours = [base for base in subclass.__mro__ if base.__module__.startswith("lightning_noisy.")]
    names = {name for base in ours for name, value in vars(base).items() if isinstance(value, property)}
    subclass.__jit_unused_properties__ = sorted({*subclass.__jit_unused_properties__, *names})
