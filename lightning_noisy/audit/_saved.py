"""A finished audit as tensors and builtins, for checkpoints.

Each field is saved under its name, unless its metadata says otherwise. Values that need converting become a dict whose
key ``"as"`` names the conversion.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_noisy.audit._audit import Audit
from lightning_noisy.posterior import Checked

# The columns from which a row's commonest value is guessed.
_SAMPLED_COLUMNS = 101


def save_audit(audit: Audit) -> dict[str, Any]:
    """About 17 bytes for each example with one class."""
    values = {}
    for field in fields(audit):
        value = getattr(audit, field.name)
        is_too_large = isinstance(value, Tensor) and value.numel() > field.metadata.get("most_saved", value.numel())
        if field.metadata.get("saved", True) and not is_too_large:
            values[field.name] = _pack_matrix(value) if field.name == "transition_matrix" else _pack(value)
    return {"view": type(audit).__name__, "fields": values}


def load_audit(state: Mapping[str, Any], **supplied: Any) -> Any:
    """The audit that was saved. ``supplied`` has fields that it left out, or that are to replace its own."""
    views = {view.__name__: view for view in _subclasses(Audit)}
    if state["view"] not in views:
        raise ValueError(f"The checkpoint holds a {state['view']}, which is not defined. Import it first.")
    return views[state["view"]](**{name: _unpack(value) for name, value in state["fields"].items()} | supplied)


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _pack(value: Any) -> Any:
    if isinstance(value, Checked):
        return {"as": "checked", "columns": list(value)}
    if hasattr(value, "iloc"):
        return {"as": "table", "index": value.index.name, "columns": _pack(value.reset_index().to_dict("list"))}
    if not isinstance(value, Tensor):
        return tree_map(_as_builtin, value)
    if value.dtype not in (torch.int32, torch.int64) or not value.numel():
        return value
    # Class numbers nearly always fit in one or two bytes.
    largest = int(value.abs().max())
    dtype = next((dtype for dtype in (torch.int8, torch.int16) if largest <= torch.iinfo(dtype).max), value.dtype)
    return {"as": "integers", "values": value.to(dtype), "bits": torch.iinfo(value.dtype).bits}


def _pack_matrix(matrix: Tensor) -> dict[str, Any]:
    """Each row's commonest value, and the entries that differ from it.

    With many classes a row is one value nearly everywhere, so this is exact and does not grow with their square.
    """
    background = matrix[:, :: max(len(matrix) // _SAMPLED_COLUMNS, 1)].median(1).values
    differs = matrix != background[:, None]
    return {"as": "matrix", "background": background, "places": _pack(differs.nonzero()), "values": matrix[differs]}


def _as_builtin(value: Any) -> Any:
    """Anything else, such as an annotator named by a UUID, would stop a checkpoint loading with ``weights_only``."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in (bool, int, float, str, type(None), Tensor) else str(value)


def _unpack(value: Any) -> Any:
    match value:
        case Tensor():
            return value.cpu()
        case {"as": "integers", "values": values, "bits": bits}:
            return values.to("cpu", torch.int32 if bits == 32 else torch.int64)
        case {"as": "checked", "columns": columns}:
            return Checked(*columns).cpu()
        case {"as": "table", "index": index, "columns": columns}:
            import pandas as pd

            return pd.DataFrame(columns).set_index(index)
        case {"as": "matrix", "background": background, "places": places, "values": values}:
            matrix = background.cpu()[:, None].repeat(1, len(background))
            return matrix.index_put_(tuple(_unpack(places).T), values.cpu())
    return value
