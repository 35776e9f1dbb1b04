"""Reading the true tags or masks in ``verified=`` and ``reviewed=``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL

# What marks a pixel with no label in an 8-bit mask.
_VOID = 255


class Marks(NamedTuple):
    """One example's labels per position as plain values: names, or the bytes of 32-bit numbers."""

    shape: tuple[int, ...]
    values: tuple[str, ...] | bytes

    @classmethod
    def read(cls, value: Any, name: str) -> "Marks | None":
        """``None`` if no position has a label."""
        labels = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        labels = labels[0] if labels.ndim > 2 and len(labels) == 1 else labels
        if labels.ndim == 1 and all(isinstance(own, str) for own in value):
            return cls(labels.shape, tuple(map(str, labels))) if len(labels) else None
        if labels.dtype.kind not in "biuf" or (labels != labels // 1).any():
            raise TypeError(f"{name} must hold a class for each row, or for each of its positions; got {value!r:.60}.")
        return cls(labels.shape, labels.astype(np.int32).tobytes()) if (labels != NO_LABEL).any() else None

    def has_void(self) -> bool:
        return isinstance(self.values, bytes) and _VOID in np.frombuffer(self.values, np.int32)

    def numbers(self, num_classes: int, names: Sequence[str] | None, where: str) -> Tensor:
        """Class numbers, and ``-100``. Of a sequence, only the labelled positions."""
        if isinstance(self.values, tuple):
            by_name = {str(own): number for number, own in enumerate(names or ())}
            if unknown := [own for own in self.values if own not in by_name]:
                raise ValueError(
                    f"{where} the tag {unknown[0]!r}, which is not in class_names={list(by_name)!r:.80}. Give "
                    "LabelAuditCallback the names of all tags, or give class numbers."
                )
            return torch.tensor([by_name[own] for own in self.values])
        labels = torch.frombuffer(bytearray(self.values), dtype=torch.int32).view(self.shape).long()
        labels = labels.where((labels >= 0) & ((labels != _VOID) | (num_classes > _VOID)), NO_LABEL)
        if (largest := int(labels.max())) >= num_classes:
            raise ValueError(
                f"{where} the label {largest}, and the classes are 0 to {num_classes - 1}. Mark a position that has "
                f"none with {NO_LABEL}."
            )
        return labels[labels != NO_LABEL] if labels.ndim == 1 else labels
