"""A table that is stored in parts: shards, the splits of a saved dataset, or sheets."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from lightning_noisy._spelling import name_key
from lightning_noisy.app.formats._file_types import split_of
from lightning_noisy.app.formats._table import listed

_ORDER = ("train", "validation", "test")
_NUMBERING = re.compile(r"[0-9a-f]{8,}(-[0-9a-f]{4,})*|\d+")


class Part(NamedTuple):
    """``name`` is within the whole, and ``split`` is empty if the parts are not splits."""

    name: str
    split: str
    columns: dict[str, list[Any]]
    size: int


def choose_parts(path: Path, names: Sequence[str], notes: list[str]) -> dict[str, str]:
    """The split of each part to read, with the training rows first."""
    splits = {name: split_of(name) for name in names}
    if any(splits.values()) and (others := [name for name in names if not splits[name]]):
        notes.append(f"Left out {listed(others, 5)}: not named train, validation or test.")
        splits = {name: split for name, split in splits.items() if split}
    # Shards differ in their numbers alone. Other parts of one split may be other datasets, or the same rows again.
    for split in dict.fromkeys(splits.values()):
        members = [name for name in splits if splits[name] == split]
        kinds = {_NUMBERING.sub("", re.sub(r"[^/]*=[^/]*/", "", name)): name for name in reversed(members)}
        if len(kinds) > 1 and split in ("", "train"):
            raise ValueError(
                f"{path} holds several sets of training rows, such as {listed(sorted(kinds.values()), 4)}. Give one of "
                "them; or, if they are one table, name them train-1, train-2 and so on, in one place."
            )
        if len(kinds) > 1:
            notes.append(f"Joined {listed(sorted(kinds.values()), 4)} as the {split} rows.")
        counts = Counter(int(match[1]) for name in members if (match := re.search(r"\d-of-(\d+)", name)))
        if len(counts) > 1:
            raise ValueError(f"{path} holds shards of two saves, such as {listed(members, 4)}. Delete the older ones.")
        notes += [
            f"Found only {n} of the {total} shards like {members[0]}." for total, n in counts.items() if n < total
        ]
    if len(set(splits.values())) == 1:
        return dict.fromkeys(splits, "")
    return dict(sorted(splits.items(), key=lambda item: _ORDER.index(item[1])))


def joined(path: Path, parts: Sequence[Part], notes: list[str], blank: Any = None) -> dict[str, list[Any]]:
    """The columns of the parts, one under the other. A split may lack a column, as test rows do their labels."""
    firsts: dict[str, Part] = {}
    parts = [Part(part.name, part.split, _partition(part) | part.columns, part.size) for part in parts if part.size]
    for part in parts:
        first = firsts.setdefault(part.split, part)
        if not set(part.columns) & set(parts[0].columns) or first.columns.keys() != part.columns.keys():
            other = parts[0] if first is part else first
            raise ValueError(
                f"{path}: {other.name} and {part.name} differ in the columns "
                f"{listed(sorted(other.columns.keys() ^ part.columns.keys()))}. Give them the same, or move one away."
            )
        if first is part and (lacking := [name for name in parts[0].columns if name not in part.columns]):
            notes.append(f"{part.name} has no column {listed(lacking, 5)}.")
    names = dict.fromkeys(name for part in parts for name in part.columns)
    columns = {name: [v for part in parts for v in part.columns.get(name) or [blank] * part.size] for name in names}
    if any(firsts):
        if overruled := [name for name in columns if name_key(name) == "split"]:
            notes.append(f"The splits follow the names of the parts, and not the column {overruled[0]}.")
        columns = {name: values for name, values in columns.items() if name not in overruled}
        columns["split"] = [part.split for part in parts for _ in range(part.size)]
    return columns


def partition_of(name: str) -> dict[str, str | None]:
    """The values that a partitioned table keeps in its folders' names, such as ``label=cat``."""
    pairs = re.findall(r"([^/=]+)=([^/]*)/", name)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def _partition(part: Part) -> dict[str, list[Any]]:
    return {key: [value] * part.size for key, value in partition_of(part.name).items()}
