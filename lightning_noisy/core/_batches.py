"""Reading a batch: its inputs, its labels, and any ids that it carries."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

Unpack = Callable[[Any], tuple[Any, Any]]

_LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_INPUT_KEYS = ("x", "inputs", "input", "images", "image", "img", "features")
ID_KEYS = ("index", "indices", "idx", "id", "ids")
PASS_UNPACK = "Pass unpack=, a function from a batch to (inputs, labels)."


def split_batch(batch: Any, unpack: Unpack | None) -> tuple[Any, Any]:
    """The inputs, and the labels as the loader gave them. A batch that is an object is its own inputs."""
    if unpack is not None:
        return unpack(batch)
    if isinstance(batch, Mapping):
        key = next((key for key in _LABEL_KEYS if key in batch), None)
        if key is None:
            raise ValueError(f"None of the batch's keys {list(batch)} is one of {_LABEL_KEYS}. {PASS_UNPACK}")
        return batch_inputs(batch), batch[key]
    if isinstance(batch, tuple | list) and len(batch) >= 2:
        return batch[0], batch[1]
    for key in _LABEL_KEYS:
        if (labels := getattr(batch, key, None)) is not None:
            return batch, labels
    raise TypeError(
        f"A batch must be (x, y, ...), a dict, or an object with one of {_LABEL_KEYS}; got {type(batch).__name__}. "
        + PASS_UNPACK
    )


def try_split(batch: Any, unpack: Unpack | None = None) -> tuple[Any, Any]:
    """:func:`split_batch`, with ``None`` for the labels of a batch whose form is not known."""
    if unpack is not None:
        return unpack(batch)
    try:
        return split_batch(batch, None)
    except (TypeError, ValueError):
        return batch, None


def batch_inputs(batch: Any) -> Any:
    """The inputs of a batch that may have no labels."""
    if isinstance(batch, Mapping):
        if key := next((key for key in _INPUT_KEYS if key in batch), None):
            return batch[key]
        skipped = _LABEL_KEYS + ID_KEYS
        rest = {key: value for key, value in batch.items() if key not in skipped and torch.is_tensor(value)}
        return next(iter(rest.values())) if len(rest) == 1 else rest
    return batch[0] if isinstance(batch, tuple | list) else batch


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those of a batch or a network's output, however they are nested; of an object, its labels."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif isinstance(labels := try_split(value)[1], Tensor):
        yield labels


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Without waiting, on CUDA. Other devices may read the source after it has been freed."""
    return values.to(device, non_blocking=device.type == "cuda")
