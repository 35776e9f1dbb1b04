"""A pandas DataFrame as a table."""

from collections.abc import Iterator, Sequence, Set
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from PIL.Image import Image
from torch import Tensor

from lightning_noisy.app.formats._stored_pictures import PictureColumn, are_pictures, bytes_and_path, name_pictures
from lightning_noisy.app.formats._table import Table, check_shape
from lightning_noisy.app.formats._values import check_cells, columns_of_records, flattened, table_of_values

_PATH = Path("DataFrame")


def is_frame(data: Any) -> bool:
    return isinstance(data, pd.DataFrame)


def index_ids(data: Any) -> list[str] | None:
    """A frame's index as ids, unless it only counts the rows."""
    if not is_frame(data) or data.index.tolist() == list(range(len(data))):
        return None
    return list(map(str, data.index))


def table_of_frame(frame: pd.DataFrame) -> Table:
    """Its columns, without its index. Messages count the rows from 0, as ``iloc`` does."""
    check_shape(_PATH, *frame.shape)
    check_cells(_PATH, frame.size)
    table = table_of_values(_PATH, _columns(frame), list(range(len(frame))), [])
    name_pictures(table)
    return table


def _columns(frame: pd.DataFrame) -> Iterator[tuple[str, Sequence[Any]]]:
    for label, column in frame.items():
        name = ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
        # Through NumPy, a float32 keeps its short spelling.
        stored = column.to_numpy() if column.dtype == "float32" else column.tolist()
        values = [None if missing else value for value, missing in zip(stored, column.isna().tolist(), strict=True)]
        some = list(islice((value for value in values if value is not None), 32))
        if are_pictures(
            value for value in some if isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)
        ):
            yield name, _pictures(values)
        elif any(isinstance(value, Image) for value in some):
            raise ValueError(f"The column {name} holds opened pictures. Give their paths, or the bytes of their files.")
        elif any(isinstance(value, dict) for value in values):
            yield from columns_of_records(_PATH, [flattened({name: value}) for value in values]).items()
        else:
            yield (
                name,
                [value.decode(errors="replace") if isinstance(value, bytes) else _listed(value) for value in values],
            )


def _listed(value: Any) -> Any:
    """A tensor as a list, and a set of labels in one order."""
    return value.tolist() if isinstance(value, Tensor) else sorted(value, key=str) if isinstance(value, Set) else value


def _pictures(values: Sequence[Any]) -> list[str]:
    column = PictureColumn(_PATH, lambda rows: ((row, values[row]) for row in rows))
    return [column.cell(bytes_and_path(value)[1], row) for row, value in enumerate(values)]
