"""Finding objects of one class in nested containers, each with a path that is the same in every process."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from enum import Enum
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
    # A long list of plain values is dismissed without a Python loop over it.
    if not any(issubclass(cls, kind) or _is_container(cls) for cls in set(map(type, _contents(value)))):
        return []
    outer = (*outer, value)
    return [found for name, item in _named(value) for found in find_nested(item, kind, (*path, name), outer)]


def _is_container(cls: type) -> bool:
    return issubclass(cls, _COLLECTIONS) or is_dataclass(cls)


def _contents(container: Any) -> Iterable[Any]:
    if isinstance(container, dict):
        return (*container, *container.values())
    return container if isinstance(container, list | tuple | deque | set | frozenset) else _fields(container).values()


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, SimpleNamespace):
        return vars(record)
    return {name: getattr(record, name, None) for name in record.__dataclass_fields__}


def _named(container: Any) -> Iterator[tuple[str | None, Any]]:
    if isinstance(container, dict):
        for key, item in container.items():
            yield None, key
            yield _key_text(key), item
    elif isinstance(container, list | tuple | deque):
        yield from ((str(index), item) for index, item in enumerate(container))
    elif isinstance(container, set | frozenset):
        yield from ((None, item) for item in container)
    else:
        yield from _fields(container).items()


def _key_text(key: Any) -> str | None:
    if isinstance(key, Enum):
        return key.name
    if isinstance(key, tuple):
        texts = [_key_text(item) for item in key]
        return None if None in texts else ",".join(map(str, texts))
    return str(key) if isinstance(key, str | Number | None) else None
