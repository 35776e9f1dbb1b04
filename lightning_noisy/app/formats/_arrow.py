"""Parquet files, folders of shards and saved Hugging Face datasets, as columns of values."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from lightning_noisy._spelling import name_key
from lightning_noisy.app.formats._cells import LABEL_NAMES, kind_of
from lightning_noisy.app.formats._decode import read_text
from lightning_noisy.app.formats._file_types import check_readable, format_of, is_saved_dataset, shard_files
from lightning_noisy.app.formats._json import objects
from lightning_noisy.app.formats._shards import Field, Shard, is_list, naming, saved_shards
from lightning_noisy.app.formats._splits import Part, choose_parts, joined
from lightning_noisy.app.formats._stored_pictures import PictureColumn, are_pictures, name_pictures
from lightning_noisy.app.formats._table import Table, check_shape, listed
from lightning_noisy.app.formats._values import cell_of, check_cells, columns_of_records, table_of_values

# How many values of a binary column are looked at, to tell what it holds.
_SOME = 32


def read_arrow(path: Path, asked: Collection[str], encoding: str | None) -> Table:
    """Parquet or a saved dataset as a table. Messages count the rows from 0, through all the shards."""
    notes: list[str] = []
    columns, index = read_columns(path, notes, encoding)
    size = len(next(iter(columns.values()), ()))
    table = table_of_values(path, columns.items(), list(range(size)), notes)
    name_pictures(table)
    # An index names the rows, so it is no input unless it is asked for.
    kept = {*map(name_key, asked), *LABEL_NAMES}
    for name in index & table.columns.keys():
        cells = table.columns[name]
        if name_key(name) not in kept and kind_of(name, cells) == "numbers" and len(set(cells)) == size:
            table.columns[f"{name} id"] = table.columns.pop(name)
    return table


def read_columns(
    path: Path, notes: list[str], encoding: str | None, most: int | None = None
) -> tuple[dict[str, list[Any]], set[str]]:
    """The columns, and which of them were a pandas index. With ``most``, only so many rows of the first shard."""
    if splits := json_shards(path, notes):
        return _read_lines(path, splits, notes, encoding), set()
    shards = shards_of(path, notes)[: 1 if most else None]
    plans = [_plan(shard) for _, _, shard in shards]
    if most is None:
        width = max((len(plain) for plain, _, _ in plans), default=0)
        check_shape(path, sum(shard.size for _, _, shard in shards), width)
        sizes = [shard.measure(plain) for (_, _, shard), (plain, _, _) in zip(shards, plans, strict=True)]
        check_cells(path, sum(values for values, _ in sizes), sum(size for _, size in sizes))
    parts = []
    for (name, split, shard), (plain, pictures, _) in zip(shards, plans, strict=True):
        size = min(shard.size, most or shard.size)
        arrays = zip(plain, shard.read(plain, most), strict=True)
        columns = {_name(field, shard): _values(shard, field, array) for field, array in arrays}
        for field in pictures:
            column = PictureColumn(shard.path, partial(shard.take, field))
            names = columns.pop(".".join((*field, "path")), None) or [""] * size
            columns[".".join(field)] = [column.cell(cell_of(name), row) for row, name in enumerate(names)]
        parts.append(Part(name, split, columns, size))
    if unread := dict.fromkeys(".".join(field) for _, _, others in plans for field in others):
        notes.append(f"Not read: {listed(unread)} (bytes that are not one picture or text for each row).")
    return joined(path, parts, notes), {name for _, _, shard in shards for name in shard.index}


def json_shards(path: Path, notes: list[str]) -> dict[str, str]:
    """The split of each shard, if this is a folder of JSON Lines."""
    files = shard_files(path) if path.is_dir() and not is_saved_dataset(path) else []
    is_json = files and ".parq" not in files[0].name.lower() and files[0].suffix.lower() != ".pq"
    return _chosen_files(path, files, notes) if is_json else {}


def shards_of(path: Path, notes: list[str]) -> list[tuple[str, str, Shard]]:
    """The name and the split of each shard that has rows, in the order in which they are read."""
    if not path.is_dir():
        shards = [(path.name, "", Shard(path))]
    elif is_saved_dataset(path):
        saved = saved_shards(path)
        splits = choose_parts(path, [*saved], notes)
        shards = [(name, split, shard) for name, split in splits.items() for shard in saved[name]]
    else:
        splits = _chosen_files(path, shard_files(path), notes)
        shards = [(name, split, Shard(path / name)) for name, split in splits.items()]
    return [(name, split, shard) for name, split, shard in shards if shard.size]


def _chosen_files(path: Path, files: list[Path], notes: list[str]) -> dict[str, str]:
    if not (splits := choose_parts(path, [file.relative_to(path).as_posix() for file in files], notes)):
        raise ValueError(f"{path} is a folder, and holds no Parquet files and no saved dataset. Give a file.")
    for name in splits:
        check_readable(path / name)
        format_of(path / name)
    return splits


def _read_lines(path: Path, splits: dict[str, str], notes: list[str], encoding: str | None) -> dict[str, list[Any]]:
    rows = []
    for name, split in splits.items():
        text, guessed = read_text(path / name, encoding)
        notes += [f"{name}: {note}" for note in guessed]
        rows += [fields | ({"split": split} if split else {}) for _, _, fields in objects(path / name, text)]
    return columns_of_records(path, rows)


def _plan(shard: Shard) -> tuple[list[Field], list[Field], list[Field]]:
    """The fields to read, those of pictures, and those of other bytes."""
    if twice := [name for name, times in Counter(shard.schema.names).items() if times > 1]:
        raise ValueError(f"{shard.path} has two columns named {twice[0]!r}. Rename one.")
    plain, pictures, others = list[Field](), list[Field](), list[Field]()
    for field, kind in _fields(shard.schema):
        if not _has_bytes(kind):
            plain.append(field)
        elif kind.num_fields and not pa.types.is_struct(kind):
            others.append(field)
        else:
            some = [data for _, data in shard.take(field, range(min(shard.size, _SOME))) if data]
            if _feature(shard, field).get("_type") == "Image" or are_pictures(some):
                pictures.append(field)
                plain += [(*field, "path")] * (kind.num_fields == 2)
            elif not kind.num_fields and some and all(map(_is_text, some)):
                # Older programs store text as bytes.
                plain.append(field)
            else:
                others.append(field)
    return plain, pictures, others


def _fields(fields: Any, within: Field = ()) -> Iterator[tuple[Field, pa.DataType]]:
    for field in fields:
        if pa.types.is_struct(field.type) and not (
            {inner.name for inner in field.type} in ({"bytes"}, {"bytes", "path"}) and _has_bytes(field.type)
        ):
            yield from _fields(field.type, (*within, field.name))
        else:
            yield (*within, field.name), field.type


def _has_bytes(kind: pa.DataType) -> bool:
    if kind.num_fields:
        return any(_has_bytes(kind.field(i).type) for i in range(kind.num_fields))
    return "binary" in str(kind)


def _is_text(data: bytes) -> bool:
    return not {"\0", "\ufffd"} & set(data.decode(errors="replace"))


def _name(field: Field, shard: Shard) -> str:
    """pandas stores an index that has no name under one of its own."""
    if not field[0].startswith("__index_level_"):
        return ".".join(field)
    level = field[0].strip("_").rpartition("_")[2]
    return "index" if level == "0" and "index" not in shard.schema.names else f"unnamed {level}"


def _feature(shard: Shard, field: Field) -> dict[str, Any]:
    """What Hugging Face says of a field, or of its entries if it is a list."""
    feature = shard.features
    for name in field:
        feature = feature.get(name) or {}
        while isinstance(feature, list) or ("_type" in feature and "feature" in feature):
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return dict(feature)


def _values(shard: Shard, field: Field, array: Any) -> list[Any]:
    kind = array.type
    feature = _feature(shard, field)
    with naming(shard.path):
        if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
            # Arrow writes them as text, since Python's dates end at the year 9999 and its time zones need a database.
            array = array.cast(pa.timestamp(kind.unit)) if pa.types.is_timestamp(kind) else array
            return list(array.cast(pa.string()).to_pylist())
        if pa.types.is_floating(kind.value_type if is_list(kind) else kind) and "names" not in feature:
            # Through NumPy, a float32 keeps its short spelling.
            return list(array.to_numpy(zero_copy_only=False))
        values: list[Any] = array.to_pylist()
    if _has_bytes(kind):
        return [None if data is None else data.decode(errors="replace") for data in values]
    if feature.get("_type") != "ClassLabel":
        return values
    names = dict(enumerate(feature["names"])) | dict.fromkeys((None, -1, -100))

    def named(row: int, value: Any) -> Any:
        if isinstance(value, list):
            return [named(row, entry) for entry in value]
        if value not in names and not isinstance(value, str):
            raise ValueError(
                f"{shard.path}, row {row}: {'.'.join(field)} is {value!r}, and its classes are 0 to "
                f"{len(feature['names']) - 1}. Correct it, or write -1 for no label."
            )
        return names.get(value, value)

    return list(map(named, count(), values))
