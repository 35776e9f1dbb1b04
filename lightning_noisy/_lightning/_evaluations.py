"""The hidden callback that reads a Trainer's validation, test and prediction steps, for the callbacks that audit."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from lightning.pytorch import Callback

from lightning_noisy._lightning._internals import EvaluationPatches, loaders_in_turn
from lightning_noisy._lightning._pass import Layout, Pass, Scored, check_room
from lightning_noisy._lightning._pass_audit import agreement, audit_pass
from lightning_noisy._lightning._spawn import Parcel
from lightning_noisy.audit import Audit
from lightning_noisy.core import Method, Options, Ranks, bookkeeping, recording, take

#: The name of the audit of a fit's validation labels. The others are named after the Trainer's method.
FIT_VALIDATION = "fit_validation"


@dataclass
class Evaluated:
    """A finished pass over one loader, with every rank's rows. Its audit is worked out when it is first asked for."""

    batches: list[Scored] = field(repr=False)
    layout: Layout
    options: Options
    names: Sequence[Any] | None = field(default=None, repr=False)
    _audit: Audit | None = None

    def agreement(self) -> float:
        """The share of the labels that were predicted."""
        return agreement(self.batches)

    def audit(self) -> Audit:
        if self._audit is None:
            with torch.inference_mode(False):
                self._audit = audit_pass(self.batches, self.layout, self.options, self.names)
            self.batches = []
        return self._audit


def follow_evaluations(trainer: Any, callback: Any) -> None:
    """From ``setup``: until the Trainer's call ends, give each pass to the callback's ``note_evaluation``."""
    follower = next((other for other in trainer.callbacks if isinstance(other, _Follower)), None)
    (follower or _Follower(trainer)).callbacks.append(callback)


@contextmanager
def warning_instead(name: str) -> Iterator[None]:
    """An audit that cannot be made must not end the user's evaluation."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"LabelAuditCallback makes no audit of {name!r}. {error}", stacklevel=3)


class _Follower(Callback):
    def __init__(self, trainer: Any) -> None:
        self.callbacks: list[Any] = []
        self._trainer = trainer
        self._call = FIT_VALIDATION if trainer.state.fn == "fit" else trainer.state.fn.value
        self._loaders: list[Any] = []
        self._readings: list[list[_Reading]] = []
        self._current = 0
        parcel = partial(Parcel, self.callbacks, "_evaluations")
        self._patches = EvaluationPatches(trainer, self, parcel, partial(recording, reader=self), self._step)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._begin(trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(trainer.predict_dataloaders)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._current = dataloader_idx

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        readings, self._readings = self._readings, []
        if not readings:
            return
        ranks = Ranks(trainer.global_rank, trainer.world_size)
        for callback, each in zip(self.callbacks, zip(*readings, strict=True), strict=True):
            passes = {}
            for reading in each:
                # One collective, whatever became of this rank's steps.
                parts = ranks.gather_objects(None if reading.failed else reading.batches)
                if None not in parts and (batches := _joined(parts)):
                    options = Options(class_names=reading.options.class_names, background=reading.options.background)
                    passes[reading.name] = Evaluated(
                        batches, replace(reading.steps.layout, is_gathered=ranks.world > 1), options
                    )
            callback.note_evaluation(trainer, self._call, passes)

    on_test_end = on_predict_end = on_validation_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._patches.close()

    def _begin(self, loaders: Any) -> None:
        self._loaders = flat = loaders_in_turn(self._trainer)
        keys = list(loaders) if isinstance(loaders, dict) and len(loaders) == len(flat) else range(len(flat))
        names = [f"{self._call}_{key}" for key in keys] if len(flat) > 1 else [self._call]
        if not flat:
            with warning_instead(self._call):
                raise ValueError("The batches join those of several loaders. Give the loaders as a list.")
        self._readings = [
            [_Reading(self._trainer, loader, name, callback) for callback in self.callbacks]
            for loader, name in zip(flat, names, strict=False)
        ]

    def _step(self, step: Callable[[], Any], batch: Any) -> Any:
        if not self._readings:
            return step()
        draw = take(self._loaders[self._current], self)
        for reading in self._readings[self._current]:
            step = partial(reading.step, step, batch, draw)
        return step()


class _Reading:
    """One callback's reading of one loader. After a fault it warns, and leaves the steps alone."""

    def __init__(self, trainer: Any, loader: Any, name: str, callback: Any) -> None:
        self.name = name
        self.batches: list[Scored] = []
        self._world = trainer.world_size
        with self._attempt():
            self.options = _options(trainer, callback)
            self.steps = Pass(trainer.lightning_module, loader, self.options)

    def step(self, step: Callable[[], Any], batch: Any, draw: Any) -> Any:
        if not self.failed:
            with self._attempt():
                self.steps.begin(batch, draw)
        if self.failed:
            return step()
        result = self.steps.run(step)
        with self._attempt():
            if (scored := self.steps.end()) is not None:
                if not self.batches:
                    # Each rank gets every row, and the user's program needs most of the memory.
                    check_room(scored, self.steps.layout, 4 * self._world, "Use audit_model, which keeps less.")
                self.batches.append(scored)
        return result

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        self.failed = True
        with warning_instead(self.name):
            yield
            self.failed = False


def _options(trainer: Any, callback: Any) -> Options:
    """An argument that was given to one method serves all those of its head."""
    options = bookkeeping(callback).options
    methods = (method for method in (*trainer.callbacks, trainer.lightning_module) if isinstance(method, Method))
    for other in (bookkeeping(method).options for method in methods):
        if options.logits is None or other.logits in (None, options.logits):
            names = (name for name in ("unpack", "logits", "ids", "class_names") if getattr(options, name) is None)
            options = replace(options, **{name: getattr(other, name) for name in names})
    return options


def _joined(parts: list[list[Scored]]) -> list[Scored]:
    """The ranks' batches in turn. Data that no sampler deals out, such as a list, may come whole to each."""

    def is_same(one: Scored | None, other: Scored | None) -> bool:
        if one is None or other is None or one.drawn is not None or not torch.equal(one.labels, other.labels):
            return False
        return torch.allclose(one.scores, other.scores, rtol=1e-2, atol=1e-3)

    turns = list(zip_longest(*parts))
    if all(is_same(first, other) for first, *others in turns for other in others):
        return parts[0]
    return [batch for turn in turns for batch in turn if batch is not None]
