"""Saving a module's arguments so that its checkpoints load with ``weights_only=True``."""

import inspect
import warnings
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor

from lightning_noisy._lightning._internals import is_built_by_cli

_OBJECT = object()


def save_plain_arguments(module: LightningModule) -> None:
    """From ``__init__``: keep the arguments that are builtins, and under LightningCLI the YAML of all.

    Networks, callables and true labels built in Python are left out, for ``load_from_checkpoint`` to be
    given again.
    """
    frame = inspect.currentframe()
    assert frame is not None and frame.f_back is not None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        objects = []
        if not is_built_by_cli():
            levels = collect_init_args(frame.f_back, [], classes=(LightningModule,))
            objects = [name for level in levels for name, value in level.items() if _plain(value) is _OBJECT]
        module.save_hyperparameters(
            ignore=[*objects, "true_labels", "trusted_labels"], frame=frame.f_back, logger=False
        )
    for name, value in list(module.hparams.items()):
        if (plain := _plain(value)) is _OBJECT:
            del module.hparams[name]
        else:
            module.hparams[name] = plain


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | Tensor):
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        return _OBJECT if any(item is _OBJECT for item in items) else items
    if isinstance(value, dict):
        items = _plain(list(value.items()))
        return items if items is _OBJECT else dict(items)
    return _OBJECT
