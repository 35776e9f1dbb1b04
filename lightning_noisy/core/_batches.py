"""Reading a batch: its inputs, its labels, and which example each row is."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_noisy._checks import as_tensor
from lightning_noisy.core._ranks import Ranks, rows_before_padding

Unpack = Callable[[Any], tuple[Any, Any]]
IdSource = str | int | Callable[[Any], Any]

_LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_INPUT_KEYS = ("x", "inputs", "input", "images", "image", "img", "features")
_ID_KEYS = ("index", "indices", "idx", "id", "ids")
_PASS_UNPACK = "Pass unpack=, a function from a batch to (inputs, labels)."
PASS_IDS = (
    "Put each example's number, from 0, in the batch: under the key 'index', or anywhere else with ids= set to its "
    "key or position. A stream with no length also needs num_examples=."
)
NEEDS_IDS = "{} must know which example each row is, but {}. " + PASS_IDS


def split_batch(batch: Any, unpack: Unpack | None) -> tuple[Any, Any]:
    """The inputs, and the labels as the loader gave them."""
    if unpack is not None:
        return unpack(batch)
    if isinstance(batch, Mapping):
        key = next((key for key in _LABEL_KEYS if key in batch), None)
        if key is None:
            raise ValueError(f"None of the batch's keys {list(batch)} is one of {_LABEL_KEYS}. {_PASS_UNPACK}")
        return batch_inputs(batch), batch[key]
    if isinstance(batch, tuple | list) and len(batch) >= 2:
        return batch[0], batch[1]
    raise TypeError(f"A batch must be (x, y, ...) or a dict, got {type(batch).__name__}. {_PASS_UNPACK}")


def batch_inputs(batch: Any) -> Any:
    """The inputs of a batch that may have no labels."""
    if isinstance(batch, Mapping):
        if key := next((key for key in _INPUT_KEYS if key in batch), None):
            return batch[key]
        skipped = _LABEL_KEYS + _ID_KEYS
        rest = {key: value for key, value in batch.items() if key not in skipped and torch.is_tensor(value)}
        return next(iter(rest.values())) if len(rest) == 1 else rest
    return batch[0] if isinstance(batch, tuple | list) else batch


class Rows(NamedTuple):
    """What is known of a batch's rows; ``None`` where nothing is.

    Attributes:
        ids: Their positions in the dataset.
        real: Which are not the repeats that even out the ranks; ``None`` if all are.
        capacity: A batch length that no rank exceeds in this step.
    """

    ids: Tensor | None = None
    real: Tensor | None = None
    capacity: int | None = None


class _RecordingSampler:
    """Queues each batch of indices, with the position of its first row in the epoch."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.queue: deque[tuple[int, Any]] = deque()

    def __iter__(self) -> Iterator[Any]:
        # Not a generator itself: the old queue must go when the iterator is made, not when first read.
        self.queue = deque()
        return self._record(iter(self.inner), self.queue)

    @staticmethod
    def _record(batches: Iterator[Any], queue: deque[tuple[int, Any]]) -> Iterator[Any]:
        position = 0
        for indices in batches:
            queue.append((position, copy.copy(indices)))
            position += len(indices)
            yield indices

    def __len__(self) -> int:
        return len(self.inner)

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)


class ExampleIds:
    """Identifies rows by recording the loader's batch sampler, or else from ids that the batch carries.

    A tuple's third item is never guessed to be ids: it might be a second label.
    """

    def __init__(self, source: IdSource | None) -> None:
        self.stated, self._source = source is not None, source
        self._sampler: _RecordingSampler | None = None
        self._batch_size: int | None = None
        self._real_rows: int | None = None
        self._outside: Tensor | None = None

    def recording(self, loader: Any, epoch: int) -> Any:
        """The loader to iterate instead of this one: a copy whose sampler is recorded, where that is possible."""
        self._sampler, self._batch_size = None, getattr(loader, "batch_size", None)
        if why_no_ids(loader) is not None:
            return loader
        set_sampler_epoch(loader, epoch)
        self._real_rows = rows_before_padding(loader)
        self._sampler = _RecordingSampler(loader.batch_sampler)
        loader = copy.copy(loader)
        # DataLoader forbids assigning batch_sampler.
        vars(loader).update(batch_sampler=self._sampler, _iterator=None)
        return loader

    def pop(self, batch: Any, size: int, device: torch.device, num_examples: int | None) -> Rows:
        """Identify the next batch. Its own ids are read only if ``num_examples`` is given."""
        drawn, padding, capacity = None, None, self._batch_size
        if self._sampler is not None and self._sampler.queue:
            position, indices = self._sampler.queue.popleft()
            capacity = len(indices) if type(self._sampler.inner) is BatchSampler else None
            drawn = _as_ids(indices, device)
            if self._real_rows is not None and position + len(indices) > self._real_rows:
                padding = max(self._real_rows - position, 0)
        if drawn is not None and len(drawn) == size and not self.stated:
            return Rows(drawn, None if padding is None else torch.arange(size, device=device) < padding, capacity)
        if not num_examples or (ids := self.find(batch, size)) is None:
            return Rows(capacity=capacity)
        ids, real = self.confine(ids.to(device, non_blocking=True), num_examples)
        if drawn is not None and padding is not None:
            repeats = (ids[:, None] == drawn[padding:]).any(1)
            real = real & (torch.arange(size, device=device) < padding if len(drawn) == size else ~repeats)
        return Rows(ids, real, capacity)

    def find(self, batch: Any, size: int) -> Tensor | None:
        source = self._source
        if source is None and isinstance(batch, Mapping):
            source = next((key for key in _ID_KEYS if key in batch), None)
        if source is None:
            return None
        try:
            found = source(batch) if callable(source) else batch[source]
        except (KeyError, IndexError, TypeError) as error:
            held = list(batch) if isinstance(batch, Mapping) else f"{len(batch)} items"
            raise ValueError(f"ids={source!r} is not in the batch, which has {held}. {PASS_IDS}") from error
        ids = as_tensor(found, f"The batch's ids ({source!r})")
        if ids.is_floating_point() or ids.shape != (size,):
            raise ValueError(
                f"The batch's ids ({source!r}) must be {size} whole numbers, got {ids.dtype} of shape "
                f"{tuple(ids.shape)}. {PASS_IDS}"
            )
        return ids.long()

    def confine(self, ids: Tensor, num_examples: int) -> tuple[Tensor, Tensor]:
        """Ids that are safe as an index, and which were in range. Only the first batch waits for the device."""
        safe = ids.clamp(0, num_examples - 1)
        inside, first = safe == ids, self._outside is None
        # One above the id, so that 0 can mean that there is none.
        outside = torch.where(inside, 0, ids.abs() + 1).max()
        self._outside = outside if self._outside is None else self._outside.maximum(outside)
        if first:
            self.check(Ranks(), num_examples)
        return safe, inside

    def check(self, ranks: Ranks, num_examples: int) -> None:
        outside = torch.zeros((), dtype=torch.long, device=ranks.device) if self._outside is None else self._outside
        if worst := int(ranks.max(outside)):
            raise ValueError(
                f"A batch had an id of size {worst - 1:,}, but ids must run from 0 to {num_examples - 1:,}. Number the "
                "examples from 0, and pass num_examples=, their count over all ranks."
            )


def set_sampler_epoch(loader: Any, epoch: int) -> None:
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(epoch)


def _as_ids(indices: Any, device: torch.device) -> Tensor | None:
    try:
        return torch.from_numpy(np.asarray(indices, dtype=np.int64)).to(device, non_blocking=True)
    except (TypeError, ValueError):
        return None


def count_examples(loader: Any) -> int:
    """The length of a loader's dataset, or 0 if it has none."""
    try:
        return len(loader.dataset)
    except (AttributeError, TypeError, NotImplementedError):
        return 0


def why_no_ids(loader: Any) -> str | None:
    """What keeps this loader's sampler from identifying the rows of its batches, if anything."""
    if not isinstance(loader, DataLoader):
        return f"the training data is a {type(loader).__name__}, not a single DataLoader"
    if isinstance(loader.dataset, IterableDataset) or not hasattr(loader.dataset, "__len__"):
        return "the training dataset is iterable or has no length"
    if loader.batch_sampler is None:
        return "the training DataLoader has batch_size=None"
    if loader.num_workers and not loader.in_order:
        return "the training DataLoader has in_order=False"
    return None
