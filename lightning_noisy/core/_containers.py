"""Finding objects of one class in nested containers, each with a path that is the same in every process."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import is_dataclass
from enum import Enum
from itertools import chain, count, repeat
from numbers import Number
from types import SimpleNamespace
from typing import Any, NamedTuple

_COLLECTIONS = (dict, list, tuple, deque, set, frozenset, SimpleNamespace)


class Found(NamedTuple):
    item: Any
    #: The index or key in each container, outermost first. ``None`` where there is no lasting one, as in a set.
    path: tuple[str | None, ...]
    containers: tuple[Any, ...]


def find_nested(value: Any, kind: type, path: tuple[str | None, ...] = (), outer: tuple[Any, ...] = ()) -> list[Found]:
    """Each instance of ``kind`` that ``value`` is, or holds in collections and dataclasses at any depth."""
    if isinstance(value, kind):
        return [Found(value, path, outer)]
    if not _is_container(type(value)) or any(value is container for container in outer):
        return []
    names, items = _contents(value)
    # A long list of plain values is dismissed without a Python loop over it.
    if not any(issubclass(cls, kind) or _is_container(cls) for cls in set(map(type, items))):
        return []
    return [
        found
        for name, item in zip(names, items, strict=False)
        for found in find_nested(item, kind, (*path, name), (*outer, value))
    ]


def _is_container(cls: type) -> bool:
    return issubclass(cls, _COLLECTIONS) or is_dataclass(cls)


def _contents(container: Any) -> tuple[Iterable[str | None], Collection[Any]]:
    """The items, after their names. A dict's keys are items with no name."""
    if isinstance(container, dict):
        return chain(map(_key_text, container), repeat(None)), [*container.values(), *container]
    if isinstance(container, list | tuple | deque):
        return map(str, count()), container
    if isinstance(container, set | frozenset):
        return repeat(None), container
    names = getattr(container, "__dataclass_fields__", None) or getattr(container, "__dict__", ())
    return names, [getattr(container, name, None) for name in names]


def _key_text(key: Any) -> str | None:
    if isinstance(key, Enum):
        return key.name
    if isinstance(key, tuple):
        texts = [_key_text(item) for item in key]
        return None if None in texts else ",".join(map(str, texts))
    return str(key) if isinstance(key, str | Number | None) else None
