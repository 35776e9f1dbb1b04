"""Bringing the methods' state back from the workers of ``ddp_spawn`` and ``ddp_notebook``.

Lightning runs no hook in the parent. So the worker adds an object to what it returns, and unpickling that in the
parent loads the state into the methods that the worker's were copied from.
"""

import os
import tempfile
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import torch

from lightning_noisy.core import Method, load_method, save_method

_BY_ADDRESS: WeakValueDictionary[int, Method] = WeakValueDictionary()


class Returnable(Method):
    """A method that a worker's copy can find again. A forked copy keeps its address, and a spawned one is told it."""

    def __init__(self) -> None:
        super().__init__()
        _BY_ADDRESS[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__() or {}
        _BY_ADDRESS[id(self)] = self
        return state if get_spawning_popen() is None else state | {"_parent_address": id(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(state)
        _BY_ADDRESS[id(self)] = self


class Parcel:
    """Carries the methods' saved state; or, if one is named, an attribute of theirs that checkpoints do not hold."""

    def __init__(self, methods: Sequence[Method], attribute: str | None = None) -> None:
        self._methods = methods
        self._attribute = attribute

    def __reduce__(self) -> tuple[Any, ...]:
        # Through a file: the parent reads its queue only after the workers have ended, so the queue must not fill.
        handle, path = tempfile.mkstemp(".ckpt")
        read: Any = save_method if self._attribute is None else attrgetter(self._attribute)
        with os.fdopen(handle, "wb") as file:
            torch.save({vars(m).get("_parent_address", id(m)): read(m) for m in self._methods}, file)
        return _deliver, (path, self._attribute)


def _deliver(path: str, attribute: str | None) -> None:
    try:
        states = torch.load(path, map_location="cpu", weights_only=attribute is None)
    finally:
        os.unlink(path)
    # A method that was built in the worker, as by configure_callbacks, has no original.
    for address in states.keys() & _BY_ADDRESS.keys():
        if attribute is None:
            load_method(_BY_ADDRESS[address], states[address], strict=False)
        else:
            setattr(_BY_ADDRESS[address], attribute, states[address])
