"""The files of Parquet tables and of saved Hugging Face datasets, opened so that only what is asked for is read."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

#: A column's name, and then those of the fields within it.
Field = tuple[str, ...]

_BATCH = 32
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Arrow's errors do not say which file they are about."""
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except (pa.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is truncated or damaged ({cause:.150}). Save or download it again.") from None


class Shard:
    """A Parquet file. ``features`` are Hugging Face's, as JSON, and ``index`` names the columns of a pandas index."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with naming(path), self._open() as file:
            self.schema = file.schema_arrow
            self.size = file.metadata.num_rows
            stored = {
                name: json.loads((self.schema.metadata or {}).get(name, "{}")) for name in (b"huggingface", b"pandas")
            }
        self.features: Any = stored[b"huggingface"].get("info", {}).get("features", {})
        self.index = [name for name in stored[b"pandas"].get("index_columns", ()) if isinstance(name, str)]

    def measure(self, fields: Sequence[Field]) -> tuple[int, int]:
        """How many values these have, and their bytes."""
        names = {".".join(field) for field in fields}
        values = size = 0
        with naming(self.path), self._open() as file:
            stored = file.metadata
            paths = [stored.schema.column(i).path for i in range(stored.num_columns)]
            for i, path in enumerate(paths):
                if any(path.rsplit(".", depth)[0] in names for depth in range(path.count(".") + 1)):
                    for chunk in (stored.row_group(group).column(i) for group in range(stored.num_row_groups)):
                        values += chunk.num_values
                        size += chunk.total_uncompressed_size
        return values, size

    def read(self, fields: Sequence[Field], most: int | None = None) -> list[Any]:
        """An array for each field. With ``most``, only so many rows."""
        names = [".".join(field) for field in fields]
        with naming(self.path), self._open() as file:
            table = (
                file.read(names, use_threads=False)
                if not most or not self.size
                else next(file.iter_batches(most, columns=names))
            )
            return [_within(table, field) for field in fields]

    def take(self, field: Field, rows: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """These rows, which are in order, and their values. Only a few are in memory at once."""
        wanted = set(rows)
        start = 0
        with naming(self.path), self._open() as file:
            for group in range(file.num_row_groups):
                row, start = start, start + file.metadata.row_group(group).num_rows
                if (last := max(wanted.intersection(range(row, start)), default=None)) is None:
                    continue
                for batch in file.iter_batches(_BATCH, [group], [".".join(field)], use_threads=False):
                    values = _within(batch, field)
                    yield from ((row + i, values[i].as_py()) for i in range(len(values)) if row + i in wanted)
                    if (row := row + len(values)) > last:
                        break

    def batches(self, names: list[str] | None) -> Iterator[Any]:
        """Some or all of the columns, a group of rows at a time."""
        with naming(self.path), self._open() as file:
            yield from (file.read_row_group(group, names, use_threads=False) for group in range(file.num_row_groups))

    def _open(self) -> pq.ParquetFile:
        return pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


class SavedShard(Shard):
    """An Arrow file of a saved dataset. It is mapped anew for each use, so that its pages are given up after it."""

    def __init__(self, path: Path, features: Any) -> None:
        self.path = path
        self.features = features
        self.index = []
        with naming(path), path.open("rb") as file:
            # Cut between two batches, it would read as a shorter table.
            file.seek(-len(_END_OF_STREAM), 2)
            if file.read() != _END_OF_STREAM:
                raise OSError("it has no end mark")
            table = self._table()
        self.schema = table.schema
        self.size = len(table)

    def measure(self, fields: Sequence[Field]) -> tuple[int, int]:
        arrays = self.read(fields)
        counts = (len(pc.list_flatten(array)) if is_list(array.type) else len(array) for array in arrays)
        return sum(counts), sum(array.nbytes for array in arrays)

    def read(self, fields: Sequence[Field], most: int | None = None) -> list[Any]:
        table = self._table().slice(0, most)
        return [_within(table, field) for field in fields]

    def take(self, field: Field, rows: Sequence[int]) -> Iterator[tuple[int, Any]]:
        (values,) = self.read([field])
        return ((row, values[row].as_py()) for row in rows)

    def batches(self, names: list[str] | None) -> Iterator[Any]:
        yield from self._table().select(names or self.schema.names).to_batches()

    def _table(self) -> pa.Table:
        with naming(self.path), pa.memory_map(str(self.path)) as file:
            return pa.ipc.open_stream(file).read_all()


def saved_shards(path: Path) -> dict[str, list[Shard]]:
    """The shards of each split. A single dataset has one split, with no name."""
    try:
        import datasets
    except ImportError:
        raise ValueError(f"{path} is a Hugging Face dataset. To read it: pip install datasets") from None
    try:
        saved = datasets.load_from_disk(str(path.resolve()), keep_in_memory=False)
    except Exception as error:  # The library raises a different error for each kind of damage.
        raise ValueError(
            f"{path} is truncated or damaged ({' '.join(str(error).split()):.200}). Write it again with save_to_disk."
        ) from None
    return {
        name: [SavedShard(Path(file["filename"]), dataset.features.to_dict()) for file in dataset.cache_files]
        for name, dataset in (saved if isinstance(saved, dict) else {"": saved}).items()
    }


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _within(table: Any, field: Field) -> Any:
    return pc.struct_field(table[field[0]], list(field[1:])) if field[1:] else table[field[0]]
