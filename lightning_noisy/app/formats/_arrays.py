"""Large arrays in ``.npy`` and ``.npz`` files, of which only the rows that are needed are read."""

import math
import struct
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Self

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from lightning_noisy._memory import check_memory
from lightning_noisy.app.formats._lazy import Inputs, LazyInputs, can_hold, chunks

_BLOCK_BYTES = 1 << 24


@dataclass(frozen=True)
class StoredArray:
    """An array of inputs in a file.

    Attributes:
        name: Of the array in an archive, or else of the file.
        start: Where its values begin: in the file, or if it is ``packed``, in the archive's member.
        packed: Whether it is read through the archive, and not mapped.
    """

    path: Path
    name: str
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    start: int
    packed: bool = False

    @classmethod
    def open(cls, path: Path, name: str | None = None) -> Self:
        """Read the header of an ``.npy`` file, or of the array ``name`` in an archive."""
        if name is None:
            with path.open("rb") as file:
                array = cls(path, path.name, *_header(file), file.tell())
            size = path.stat().st_size
        else:
            with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
                array = cls(path, name, *_header(member), member.tell(), True)
                entry = archive.getinfo(f"{name}.npy")
            size = entry.file_size
        if not array.dtype.hasobject and size < array.start + math.prod(array.shape) * array.dtype.itemsize:
            raise EOFError
        # A small array is read through the archive even if it could be mapped, because that tests its checksum.
        if name is None or entry.compress_type != zipfile.ZIP_STORED or size <= 4 * _BLOCK_BYTES:
            return array
        with path.open("rb") as file:
            # A member's own header is 30 bytes, and ends with the lengths of the two fields that follow it.
            file.seek(entry.header_offset + 26)
            before = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        return replace(array, start=before + array.start, packed=False)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self._as_tensor(self._empty(0)).shape[1:])

    def inputs(self, rows: Tensor | None = None, processes: int = 1) -> Inputs:
        """These sorted ``rows``, as ``[n, features]`` or ``[n, channels, height, width]``, checked to be finite."""
        rows = torch.arange(self.shape[0]) if rows is None else rows
        size = len(rows) * math.prod(self.row_shape) * (1 if self.dtype == np.uint8 else 4)
        inputs: Inputs = LazyInputs(self._mapped, rows, self.row_shape)
        if self.packed:
            remedy = "Save it with numpy.savez, without compression, to have it read from disk; or pass --limit."
            check_memory(size * processes, f"{self.name} of {self.path}", remedy)
            inputs = self._as_tensor(self._unpacked(rows.numpy()))
        elif can_hold(size, processes):
            inputs = self._mapped(rows)
        if self.dtype.kind == "f":
            bad = torch.cat([~part.flatten(1).isfinite().all(1) for part in chunks(inputs)])
            if bad.any():
                raise ValueError(
                    f"{self.name} has NaN or infinity in {int(bad.sum()):,} rows, first in row {int(rows[bad][0])}. "
                    "Fill or drop those values."
                )
        return inputs

    def _mapped(self, rows: Tensor) -> Tensor:
        values = self._empty(len(rows))
        for start in range(0, len(rows), self._block):
            # Mapped anew each time, since the pages of a lasting map would count against the process.
            whole = np.memmap(self.path, self.dtype, "r", self.start, self.shape, "F" if self.fortran_order else "C")
            values[start : start + self._block] = whole[rows[start : start + self._block].numpy()]
        return self._as_tensor(values)

    def _unpacked(self, rows: np.ndarray) -> np.ndarray:
        values = self._empty(len(rows))
        block = self.shape[0] if self.fortran_order else self._block
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{self.name}.npy") as member:
            member.read(self.start)
            for start in range(0, int(rows[-1]) + 1, block):
                part = np.frombuffer(member.read(block * self._row_bytes), self.dtype)
                part = part.reshape(-1, *self.shape[1:], order="F" if self.fortran_order else "C")
                wanted = slice(*np.searchsorted(rows, [start, start + block]))
                values[wanted] = part[rows[wanted] - start]
        return values

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def _block(self) -> int:
        return max(1, _BLOCK_BYTES // self._row_bytes)

    def _empty(self, count: int) -> np.ndarray:
        return np.empty((count, *self.shape[1:]), np.uint8 if self.dtype == np.uint8 else np.float32)

    def _as_tensor(self, values: np.ndarray) -> Tensor:
        inputs = torch.from_numpy(values if values.dtype == np.uint8 else values.astype(np.float32, copy=False))
        if inputs.ndim in (1, 3):
            return inputs[:, None]
        return inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1] else inputs


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
