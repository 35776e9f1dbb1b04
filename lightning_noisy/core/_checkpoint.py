"""A method's state as tensors and builtins: saving it, and loading it strictly."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lightning_noisy._migrations import STATE_FORMAT, convert_state
from lightning_noisy.core._bookkeeping import progress_of
from lightning_noisy.core._method import Method
from lightning_noisy.core._part import ManagedPart, Part, reset_part, saved_attributes
from lightning_noisy.core._tree import parts_of, places_of, set_per_position, walk


def save_method(method: Method) -> dict[str, Any]:
    walk(method)  # Refuses parts that hold each other.
    method.before_save()
    return {"format_version": STATE_FORMAT, "progress": dict(progress_of(method)), **_save(method)}


def load_method(method: Method, state: Mapping[str, Any], strict: bool = True) -> None:
    """Keys that the method lacks, or that the state lacks, are an error; or a warning if not ``strict``."""
    set_per_position(method, bool(state.get("progress", {}).get("per_position")))
    tree = convert_state(state, _Layout(method))
    if differences := list(_differences(method, tree, "")):
        message = (
            f"The saved state does not fit this {type(method).__name__}: {'; '.join(differences)}. Build it with the "
            "class and the arguments that it was saved with, or start a new fit from the weights alone."
        )
        if strict:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    for part in walk(method):
        reset_part(part)
    _load(method, tree)
    progress_of(method).clear()
    progress_of(method).update(state["progress"])


class _Layout:
    """Describes a part to the conversion of earlier formats."""

    def __init__(self, part: Part, containers: tuple[type, ...] = ()) -> None:
        self._part = part
        self.classes = [base.__name__ for base in type(part).__mro__]
        self.defaults = {key: getattr(type(part), name) for key, name in saved_attributes(part).items()}
        self.containers = containers
        self.one_per_fit = isinstance(part, ManagedPart) and part.one_per_fit

    def parts(self, stored_keys: Collection[str]) -> dict[str, "_Layout"]:
        self._part.restore_parts(stored_keys)
        places = places_of(self._part)
        return {
            key: _Layout(part, tuple(map(type, places[key].containers))) for key, part in parts_of(self._part).items()
        }


def _save(part: Part) -> dict[str, Any]:
    values = {key: getattr(part, name) for key, name in saved_attributes(part).items()}
    parts = {key: _save(inner) for key, inner in parts_of(part).items()}
    return {"values": values, "parts": parts, "memory": dict(part.memory)}


def _differences(part: Part, state: Mapping[str, Any], path: str) -> Iterator[str]:
    part.restore_parts(state["parts"].keys())
    for expected, stored in ((saved_attributes(part), state["values"]), (parts_of(part), state["parts"])):
        yield from (f"{path + key!r} is missing" for key in expected if key not in stored)
        yield from (f"{path + key!r} is unexpected" for key in stored if key not in expected)
    for key, inner in parts_of(part).items():
        if state["parts"].get(key) is not None:
            yield from _differences(inner, state["parts"][key], f"{path}{key}/")


def _load(part: Part, state: Mapping[str, Any]) -> None:
    part.memory.update(state["memory"])
    for key, name in saved_attributes(part).items():
        if key in state["values"]:
            setattr(part, name, state["values"][key])
    for key, inner in parts_of(part).items():
        if state["parts"].get(key) is not None:
            _load(inner, state["parts"][key])
