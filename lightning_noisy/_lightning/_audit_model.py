"""Auditing the labels of a loader with a model that is already trained, and no Trainer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial
from inspect import signature
from itertools import chain
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, IterableDataset, default_convert
from tqdm.auto import tqdm

from lightning_noisy._lightning._internals import has_class_named, set_trainer_aside, unwrap_fabric_loader, unwrap_model
from lightning_noisy._lightning._pass import Pass, Scored, check_room
from lightning_noisy._lightning._pass_audit import audit_pass, read_ids, row_ids
from lightning_noisy._memory import is_out_of_memory
from lightning_noisy.audit import as_names
from lightning_noisy.core import (
    IdSource,
    Options,
    TakesInputsWhole,
    Unpack,
    bookkeeping,
    copy_weights,
    count_examples,
    find_submodule,
    in_dataset_order,
    load_weights,
    recording,
    take,
    untouched,
)

# The ways to run a model on a batch, in the order in which they are tried. A forward may give features or decisions,
# a test_step may write files, and a training_step may alter its inputs.
_CALLS = ("forward(**inputs)", "forward(inputs)", "forward(*inputs)", "forward(batch)")
_WAYS = ("validation_step", *_CALLS, "test_step", "predict_step", "training_step")


def audit_model(
    model: nn.Module,
    loader: Iterable[Any],
    verified: Any = None,
    reviewed: Any = None,
    *,
    class_names: Sequence[Any] | None = None,
    ids: IdSource | Sequence[Any] | Any = None,
    unpack: Unpack | None = None,
    logits: str | None = None,
    background: int | str | None = None,
) -> Any:
    """Rank the labels to re-check, from one pass of a trained model. It may have trained on these rows or not.

    The model runs in eval mode, on its own device and in its own precision, and is left as it was. The result is a
    :class:`LabelAudit`; for tags a :class:`MultiLabelAudit`, and for tokens or pixels a :class:`PositionAudit`.

    Args:
        model: Any ``nn.Module``. A LightningModule is read through its ``validation_step``, or else its ``forward``
            or another of its steps.
        loader: A DataLoader, whose rows are scored once each and in the dataset's order, however it samples them; or
            any other iterable of batches, whose rows are in the order in which they come.
        verified: True labels of rows drawn at random, as for :func:`find_label_issues`.
        reviewed: True labels of rows chosen in any other way.
        class_names: The classes, in the order of the model's outputs. Labels that are strings need them.
        ids: Your own name for each row; or where a batch holds each row's position, as a key, a position or a function.
        unpack: From an unusual batch to ``(inputs, labels)``.
        logits: The name of the submodule whose output is the logits, if there are several heads.
        background: With labels per token or pixel, the class of what is not marked. Default: that of most positions.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, got a {type(model).__name__}. For any other model, give its "
            "probabilities or features to find_label_issues."
        )
    _check_loader(loader)
    model = unwrap_model(model)
    if logits is not None:
        find_submodule(model, logits, "logits")
    source, names = read_ids(ids)
    names_of_classes = None if class_names is None else as_names(class_names)
    options = Options(
        unpack,
        logits,
        ids=source,
        verified=verified,
        reviewed=reviewed,
        class_names=names_of_classes,
        background=background,
    )
    if isinstance(model, TakesInputsWhole):
        options = replace(options, unpack=unpack or bookkeeping(model).options.unpack)
    with ExitStack() as stack:
        stack.enter_context(isolate_rng(include_cuda=torch.cuda.is_initialized()))
        stack.enter_context(untouched(model))
        set_trainer_aside(model)
        scoring = _Scoring(model, recording(in_dataset_order(unwrap_fabric_loader(loader)), model), options, stack)
        if scoring.layout.count:
            row_ids(names, scoring.layout.source_rows, scoring.layout.count)
        return audit_pass(scoring, scoring.layout, options, names)


def _check_loader(loader: Any) -> None:
    if hasattr(loader, "train_dataloader"):
        raise TypeError("loader must give batches. Pass the data module's train_dataloader(), after its setup('fit').")
    is_dataset = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    if is_dataset or isinstance(loader, Tensor | Mapping | str) or not isinstance(loader, Iterable):
        raise TypeError(
            f"loader must give batches, and a {type(loader).__name__} does not. Wrap the dataset in a DataLoader."
        )


class _Scoring:
    """Finds, on the first batch, a way to run the model. Iterating it scores the batches."""

    def __init__(self, model: Any, loader: Any, options: Options, stack: ExitStack) -> None:
        self._model = model
        self._loader = loader
        weights = [value for value in chain(model.parameters(), model.buffers()) if value.is_floating_point()]
        self._like = weights[0] if weights else torch.empty(0)
        self._batches = iter(stack.enter_context(tqdm(loader, "Auditing", delay=2, leave=False, unit="batch")))
        if (batch := next(self._batches, None)) is None:
            raise ValueError("The loader gave no batches. If it is an iterator, it may have been used up.")
        draw = take(loader, model)
        errors = {}
        for way in self._ways():
            self._way = way
            if self._way == "training_step":
                # It may update weights itself, as of a teacher.
                stack.callback(load_weights, model, copy_weights(model))
            self._pass = Pass(model, loader, options, stops=True)
            try:
                self._first = self._score(batch, draw, 0)
            except _NotApplicable:
                continue
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors[self._way] = error
                continue
            if not self._pass.outputs.mixes:
                self.layout = self._pass.layout
                return
            errors[self._way] = ValueError("It mixes the examples. Give the module a forward that returns the logits.")
        reasons = {f"{error}".strip().partition("\n")[0]: way for way, error in reversed(errors.items())}
        raise ValueError(
            f"{type(model).__name__} could not be audited on the loader's first batch."
            + "".join(f"\n- {way}: {reason}" for reason, way in reversed(reasons.items()))
            + ("" if errors else " It has no forward, and no step.")
        ) from next(iter(errors.values()), None)

    def __iter__(self) -> Iterator[Scored]:
        if self._first is not None:
            if self._first.scores.ndim == 2:
                check_room(self._first, self.layout, 3, "Audit a Subset at a time.")
            yield self._first
        for number, batch in enumerate(self._batches, 1):
            if (scored := self._score(batch, take(self._loader, self._model), number)) is not None:
                yield scored

    def _ways(self) -> list[str]:
        ways: Sequence[str] = _CALLS if isinstance(self._model, TakesInputsWhole) else _WAYS
        # Of a single graph, each step scores nodes of its own.
        ways = ("training_step", *ways) if count_examples(self._loader) == 1 else ways
        return [way for way in dict.fromkeys(ways) if _defines(self._model, way.partition("(")[0])]

    @torch.no_grad()
    def _score(self, batch: Any, draw: Any, number: int) -> Scored | None:
        batch = self._transfer(batch)
        self._pass.begin(batch, draw)
        self._pass.run(self._step(batch, self._pass.inputs, number), is_forward=self._way in _CALLS)
        return self._pass.end()

    def _step(self, batch: Any, inputs: Any, number: int) -> Callable[[], Any]:
        model = self._model
        match self._way:
            case "forward(**inputs)" if isinstance(inputs, Mapping) and not isinstance(model, TakesInputsWhole):
                return partial(model, **inputs)
            case "forward(inputs)":
                return partial(model, inputs)
            case "forward(*inputs)" if isinstance(inputs, tuple | list) and torch.is_tensor(inputs[0]):
                return partial(model, *inputs)
            case "forward(batch)" if isinstance(batch, Mapping):
                return partial(model, batch)
            case way if way not in _CALLS:
                step = getattr(model, way)
                needed = [
                    p for p in signature(step).parameters.values() if p.default is p.empty and p.kind != p.VAR_KEYWORD
                ]
                takes_any = any(p.kind == p.VAR_POSITIONAL for p in needed)
                return partial(step, *(batch, number, 0)[: 2 if takes_any else len(needed)])
        raise _NotApplicable

    def _transfer(self, batch: Any) -> Any:
        """As a Trainer would. The containers are new, so a step that changes them leaves the user's as they were."""
        like = self._like
        batch = tree_map_only(np.ndarray, default_convert, copy(batch))
        batch = tree_map_only(Tensor, lambda t: t.to(like.dtype) if t.is_floating_point() else t, batch)
        if not has_class_named(self._model, "LightningModule"):
            return move_data_to_device(batch, like.device)
        batch = self._model.on_before_batch_transfer(batch, 0)
        return self._model.on_after_batch_transfer(self._model.transfer_batch_to_device(batch, like.device, 0), 0)


class _NotApplicable(Exception):
    """The batch is not of the form that this way of running a model takes."""


def _defines(model: nn.Module, method: str) -> bool:
    function = getattr(model, method, None)
    name = getattr(function, "__qualname__", "")
    return function is not None and not name.startswith(("LightningModule.", "_forward_unimplemented"))
