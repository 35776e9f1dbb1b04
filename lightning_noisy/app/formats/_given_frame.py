"""A DataFrame in place of a path. pandas is not loaded for a path."""

from typing import Any

from lightning_noisy.app.formats._table import Table


def is_frame(data: Any) -> bool:
    return any(base.__name__ == "DataFrame" and base.__module__.startswith("pandas") for base in type(data).__mro__)


def table_if_frame(data: Any) -> Table | None:
    if not is_frame(data):
        return None
    from lightning_noisy.app.formats._frames import table_of_frame

    return table_of_frame(data)


def index_ids(data: Any) -> list[str] | None:
    """A frame's index as ids, unless it only counts the rows."""
    if not is_frame(data) or data.index.tolist() == list(range(len(data))):
        return None
    return list(map(str, data.index))
