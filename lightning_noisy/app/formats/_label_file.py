"""One array of labels from a NumPy or PyTorch file, without running anything that the file names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_noisy._files import check_archive
from lightning_noisy.app.formats._file_types import check_readable

_NUMPY_NAMES = (
    "numpy.ndarray",
    "numpy.dtype",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
)


class _NumpyStub:
    """Stands in for NumPy's constructors, and only records what they were given.

    CIFAR-10N's ``.pt`` holds NumPy arrays, which ``weights_only`` refuses. Allowing the real constructors would
    hand them whatever the file says.
    """

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> Any:
        _, shape, dtype, _, data = self.state
        return np.frombuffer(data, f"{dtype.state[1]}{dtype.arguments[0]}").reshape(shape)


def read_label_file(path: Path, label: str | None) -> Any:
    """The array called ``label`` in a ``.npz`` or ``.pt`` file, or a file's only array."""
    check_readable(path)
    if path.suffix.lower() not in (".npy", ".npz", ".pt", ".pth"):
        raise ValueError(f"label_file must be a .npy, .npz or .pt file, got {path}.")
    try:
        arrays = _load(path)
    except (MemoryError, PermissionError):
        raise
    except Exception:  # NumPy and torch raise a different error for each kind of damage.
        raise ValueError(
            f"{path} is truncated or damaged, or holds objects other than arrays of numbers, which are not loaded. "
            "Download it again, or save the labels with numpy.save."
        ) from None
    if not isinstance(arrays, Mapping):
        if label is not None:
            raise ValueError(f"{path} holds one array with no name; leave out label={label!r}.")
        return arrays
    if label is None and len(arrays) == 1:
        return next(iter(arrays.values()))
    if label not in arrays:
        raise ValueError(f"label must name an array of {path}: {', '.join(map(str, arrays))}. Got {label!r}.")
    return arrays[label]


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        if path.suffix.lower() in (".npy", ".npz"):
            loaded = np.load(file, allow_pickle=False)
        else:
            check_archive(path)
            with torch.serialization.safe_globals([(_NumpyStub, name) for name in _NUMPY_NAMES]):
                loaded = torch.load(file, map_location="cpu", weights_only=True)
        if isinstance(loaded, Mapping):
            return {name: _resolve_stub(value) for name, value in loaded.items()}
        return _resolve_stub(loaded)


def _resolve_stub(value: Any) -> Any:
    return value.array() if isinstance(value, _NumpyStub) else value
