"""A pandas DataFrame as a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_noisy.data._table import Table
from lightning_noisy.data._values import check_cells, columns_of_records, flattened, table_of_values

_PATH = Path("DataFrame")


def table_of_frame(frame: pd.DataFrame) -> Table:
    """Its columns, without its index. Messages count the rows from 0, as ``iloc`` does."""
    check_cells(_PATH, frame.size)
    return table_of_values(_PATH, _columns(frame), list(range(len(frame))), [])


def _columns(frame: pd.DataFrame) -> Iterator[tuple[str, Sequence[Any]]]:
    for label, column in frame.items():
        name = ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
        # Through NumPy, a float32 keeps its short spelling.
        own = column.to_numpy() if column.dtype == "float32" else column.tolist()
        values = [None if missing else value for value, missing in zip(own, column.isna().tolist(), strict=True)]
        if any(isinstance(value, dict) for value in values):
            yield from columns_of_records(_PATH, [flattened({name: value}) for value in values]).items()
        else:
            yield name, values
