"""A mask in a cell of ``corrections.csv``, which so remembers what it was before it was redrawn."""

import base64
import zlib
from collections.abc import Callable
from functools import cache
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.datasets._source import Source

_START = "mask:"
# The most characters that Excel keeps of a cell.
_LONGEST = 32_767
# Only bounds what a damaged cell may unpack to.
_MOST_BYTES = 1 << 28

#: From the length of the pictures' longer side to the data as it is read at that size.
AtSize = Callable[[int], Source]


def pack_mask(source: Source, labels: Tensor) -> str:
    """Its height, its width, a stride, and its colours at that stride: every pixel's, if that fits a cell."""
    colours = _colours(source, labels)
    arrays = (np.append([*colours.shape, stride], colours[::stride, ::stride].numpy()) for stride in count(1))
    cells = (base64.urlsafe_b64encode(zlib.compress(array.astype("<i4").tobytes())).decode() for array in arrays)
    return next(_START + cell for cell in cells if len(_START + cell) <= _LONGEST)


class MaskCells:
    """Reads the cells about a source, whose masks may have another size by now."""

    def __init__(self, source: Source, at_size: AtSize | None) -> None:
        self._source = source
        self._masks = source.train.labels
        self._at_size = at_size and cache(at_size)

    def read(self, cell: str, row: int, where: str) -> Tensor:
        """The row's mask, with the cell's classes wherever those differ."""
        try:
            packed = base64.urlsafe_b64decode(cell.removeprefix(_START))
            values = np.frombuffer(zlib.decompressobj().decompress(packed, _MOST_BYTES), "<i4").astype(np.int64)
            height, width, stride = values[:3].tolist()
            before = torch.from_numpy(values[3:].reshape(len(range(0, height, stride)), len(range(0, width, stride))))
        except (ValueError, zlib.error):
            raise ValueError(
                f"{where}: {cell[:40]!r} is not a mask as the report wrote it. These corrections belong to other data, "
                "or the cell was changed: download the file again."
            ) from None
        source, mask = self._source, self._masks[row]
        now = _colours(source, mask)
        if now.shape != (height, width) and self._at_size:
            resized = self._at_size(max(height, width))
            now = _colours(resized, resized.train.labels[row])
        if now.shape != (height, width):
            raise ValueError(
                f"{where}: the mask was {width}x{height} in the report. Run with --image-size {max(height, width)}."
            )
        # A colour that no mask has any longer is no class.
        labels = torch.full_like(before, NO_LABEL)
        for number, colour in enumerate(_palette(source)):
            labels[before == colour] = number
        layers = torch.stack([labels, before != now[::stride, ::stride]])
        labels, differs = F.interpolate(layers[None].float(), mask.shape, mode="nearest-exact")[0]
        return labels.to(mask.dtype).where(differs.bool(), mask)


def _palette(source: Source) -> list[int]:
    """Each class's colour or value. Its number changes if a redrawn mask adds a class, or is saved without indices."""
    assert source.features is not None
    colours, codes = source.features["palette"], source.features["codes"]
    return colours if colours and len(set(colours)) == len(colours) else codes


def _colours(source: Source, labels: Tensor) -> Tensor:
    return torch.tensor(_palette(source))[labels.long().clamp_min(0)].masked_fill(labels == NO_LABEL, NO_LABEL)
