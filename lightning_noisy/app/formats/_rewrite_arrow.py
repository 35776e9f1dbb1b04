"""Copying Parquet, a saved dataset or a DataFrame with a revision, as one Parquet file."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lightning_noisy._spelling import tidy
from lightning_noisy.app.formats._arrow import shards_of
from lightning_noisy.app.formats._revision import NotRewritable, Revision
from lightning_noisy.app.formats._splits import partition_of
from lightning_noisy.audit import mapped


class _Part(NamedTuple):
    """``batches`` gives some or all columns, a few rows at a time. The part's name gives its ``constants``."""

    schema: pa.Schema
    batches: Callable[[list[str] | None], Iterable[Any]]
    constants: Mapping[str, Any]


def rewrite_arrow(path: Path, out: Path, revision: Revision) -> None:
    shards = shards_of(path, [])
    parts = [
        _Part(shard.schema, shard.batches, partition_of(name) | ({"split": split} if split else {}))
        for name, split, shard in shards
    ]
    _write(parts, shards[0][2].features, out, revision)


def rewrite_frame(frame: Any, out: Path, revision: Revision) -> None:
    try:
        table = pa.Table.from_pandas(frame)
    except (pa.ArrowException, ValueError, TypeError, OverflowError):
        raise NotRewritable from None
    _write([_Part(table.schema, lambda names: [table.select(names) if names else table], {})], {}, out, revision)


def _write(parts: Sequence[_Part], features: Mapping[str, Any], out: Path, revision: Revision) -> None:
    constants = pa.schema((name, pa.string()) for name in dict.fromkeys(n for part in parts for n in part.constants))
    try:
        schemas = [pa.schema(field for field in part.schema if field.name not in constants.names) for part in parts]
        schema = pa.unify_schemas([*schemas, constants], promote_options="permissive")
    except pa.ArrowException:
        raise NotRewritable from None
    schema = pa.schema([field.with_nullable(True) for field in schema])
    stored_names = {tidy(name): name for name in schema.names}
    if not set(revision.columns) <= stored_names.keys():
        raise NotRewritable

    def tables(names: list[str]) -> Iterable[dict[str, Any]]:
        for part in parts:
            for batch in part.batches([name for name in names if name in part.schema.names] or None):
                yield {name: _column(batch, schema.field(name), part.constants) for name in names}

    old: dict[str, list[Any]] = {stored_names[name]: [] for name in revision.columns}
    categories: dict[str, dict[Any, None]] = {name: {} for name in old}
    for table in tables(list(old)) if old else ():
        for name, values in old.items():
            values += table[name].to_pylist()
            for chunk in getattr(table[name], "chunks", [table[name]]):
                categories[name] |= dict.fromkeys(chunk.dictionary.to_pylist() if hasattr(chunk, "dictionary") else ())
    classes = {name: _classes(features.get(name)) for name in old}
    edits, _ = revision.of({tidy(name): mapped(old[name], dict(enumerate(classes[name]))) for name in old})
    sources = {name: stored_names[source] for name, source in revision.copies.items()}
    new = {name: _array(old[source], schema.field(source).type, categories[source]) for name, source in sources.items()}
    new |= {name: pa.array(values, pa.string()) for name, values in revision.added.items()}
    for name, values in old.items():
        numbers = {label: number for number, label in enumerate(classes[name])}
        for row, value in edits[tidy(name)].items():
            is_blank = value is None and "names" in features.get(name, ())
            values[row] = -1 if is_blank else mapped(value, numbers)
        new[name] = _array(values, schema.field(name).type, categories[name])

    metadata = dict(parts[0].schema.metadata or {})
    if features:
        kept = {name: feature for name, feature in features.items() if name not in constants.names}
        kept |= {name: features[source] for name, source in sources.items() if source in features}
        metadata[b"huggingface"] = json.dumps({"info": {"features": kept}}).encode()
    fields = [*schema, *(pa.field(name, values.type) for name, values in new.items() if name not in old)]
    with pq.ParquetWriter(out, whole := pa.schema(fields, metadata)) as writer:
        start = 0
        for table in tables(schema.names):
            size = len(table[schema.names[0]])
            table |= {name: values.slice(start, size) for name, values in new.items()}
            writer.write_table(pa.table(table, whole))
            start += size


def _array(values: list[Any], kind: pa.DataType, categories: Iterable[Any]) -> Any:
    """A categorical column keeps its categories, in their order."""
    if not pa.types.is_dictionary(kind):
        return pa.array(values, kind)
    known = pa.array(dict.fromkeys(value for value in (*categories, *values) if value is not None), kind.value_type)
    codes = pc.index_in(pa.array(values, kind.value_type), known).cast(kind.index_type)
    return pa.DictionaryArray.from_arrays(codes, known, ordered=kind.ordered)


def _column(batch: Any, field: pa.Field, constants: Mapping[str, Any]) -> Any:
    if field.name in constants or field.name not in batch.schema.names:
        return pa.array([constants.get(field.name)] * batch.num_rows, field.type)
    return batch[field.name].cast(field.type)


def _classes(feature: Any) -> list[str]:
    """The names of a ``ClassLabel``, or of a list of them."""
    feature = feature[0] if isinstance(feature, list) else (feature or {}).get("feature", feature or {})
    return list(feature.get("names", ()))
