"""A copy of the user's DataLoader that tells, for each batch, which rows of the dataset it was made from."""

import copy
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, SubsetRandomSampler, default_collate

from lightning_noisy.core._batches import ID_KEYS, split_batch, try_split


class Collated(NamedTuple):
    """A batch, and what was seen of its rows before a collate function could sort, drop or mix them.

    Attributes:
        batch: As the loader's user gets it.
        labels: The rows' own labels, in the batch's order.
        order: For each row of the batch, which of those drawn it is; ``None`` if nothing shows a change.
        shuffled: Whether the rows were put in another order, which nothing in them reveals.
    """

    batch: Any
    labels: np.ndarray | None = None
    order: list[int] | None = None
    shuffled: bool = False


class Draw(NamedTuple):
    """The indices that the sampler drew for a batch, and how many it had drawn in the epoch before them."""

    indices: Any
    position: int
    collated: Collated


def recording(loader: Any, reader: object) -> Any:
    """The loader to iterate instead of this one, from which ``reader`` can :func:`take` a draw for each batch."""
    if why_no_ids(loader) is not None:
        return loader
    if not isinstance(loader, _Recording):
        replaced = {
            "batch_sampler": _Sampler(loader.batch_sampler),
            "_iterator": None,
            "_original": loader,
            "recorded_draws": {},
        }
        loader = _instance(_recording_class(cast(Hashable, type(loader))), vars(loader) | replaced)
    # A loop reads at most a batch ahead. Lightning's tuner takes no draws, and they must not pile up.
    loader.recorded_draws[reader] = deque(maxlen=4)
    return loader


def take(loader: Any, reader: object) -> Draw | None:
    queue = loader.recorded_draws.get(reader) if isinstance(loader, _Recording) else None
    return queue.popleft() if queue else None


def in_dataset_order(loader: Any) -> Any:
    """A copy of a DataLoader that gives each row in turn, however it samples. A sampler's choice of rows is kept."""
    if not isinstance(loader, DataLoader):
        return loader
    loader = loader._original if isinstance(loader, _Recording) else loader
    replaced: dict[str, Any] = {"_iterator": None, "persistent_workers": False, "generator": None, "in_order": True}
    if count_examples(loader) and not isinstance(loader.dataset, IterableDataset):
        # With batch_size=None, the sampler itself may give the batches.
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        replaced[name] = _in_order(getattr(loader, name), count_examples(loader), name == "batch_sampler")
    return _instance(type(loader), vars(loader) | replaced)


def _in_order(sampler: Any, count: int, may_repeat: bool) -> Any:
    inner = getattr(sampler, "sampler", sampler)
    rows = inner.indices if isinstance(inner, SubsetRandomSampler) else inner
    is_choice = isinstance(rows, list | tuple | range | np.ndarray | torch.Tensor)
    first: Any = next(iter(sampler), None) if is_choice or not isinstance(sampler, BatchSampler) else [0]
    if not np.size(first) or np.asarray(first).dtype.kind not in "iu" or np.ndim(first) > 1:
        # The dataset has keys of its own.
        return sampler
    rows = np.unique(np.hstack(list(rows))).tolist() if is_choice else range(count)
    if not np.ndim(first):
        return rows
    length = getattr(sampler, "batch_size", None) or len(first)
    batches = [list(rows[start : start + length]) for start in range(0, len(rows), length)]
    # A model may be unable to take a lone row, or the short batch that its loader drops.
    if may_repeat and (len(batches[-1]) == 1 or getattr(sampler, "drop_last", False)):
        batches[-1] = list(rows[-length:])
    return batches


class _Sampler:
    """Queues each batch of indices. Workers draw ahead, and give their batches in the same order."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.queue: deque[Any] = deque()
        _share_state(inner, self)

    def __iter__(self) -> Iterator[Any]:
        self.queue = deque()
        return _Indices(iter(self.inner), self.queue)

    def __len__(self) -> int:
        return len(self.inner)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Lightning gives a prediction writer its indices only from a sampler of the class that it has put there.
        return type(self.inner if hasattr(self.inner, "seen_batch_indices") else self)

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)


class _Indices(Iterator[Any]):
    def __init__(self, inner: Iterator[Any], queue: deque[Any]) -> None:
        self._inner = inner
        self._queue = queue
        _share_state(inner, self)

    def __next__(self) -> Any:
        indices = next(self._inner)
        self._queue.append(copy.copy(indices))
        return indices


def _share_state(inner: Any, wrapper: Any) -> None:
    """A StatefulDataLoader resumes its sampler through these methods, if it has them."""
    for name in ("state_dict", "load_state_dict", "update_state_dict"):
        if hasattr(inner, name):
            setattr(wrapper, name, getattr(inner, name))


class _Recording:
    batch_sampler: Any
    collate_fn: Any
    recorded_draws: dict[object, deque[Draw]]
    _original: Any

    def __iter__(self) -> Iterator[Any]:
        collate = self.collate_fn
        # Wrap batches in Collated only if the loader's class does not process them itself.
        kind = type(self._original)
        plain = (kind.__iter__, kind._get_iterator) == (DataLoader.__iter__, DataLoader._get_iterator)
        plain |= kind.__name__ == "StatefulDataLoader"
        self.collate_fn = _Collate(collate) if plain and collate is not default_collate else collate
        try:
            batches = super().__iter__()  # type: ignore[misc]
        finally:
            self.collate_fn = collate
        for draws in self.recorded_draws.values():
            draws.clear()
        # A resumed StatefulDataLoader may have drawn indices only to skip them.
        queue = self.batch_sampler.queue
        done = 0
        if hasattr(batches, "_sampler_iter_yielded"):
            done = batches._num_yielded
            while len(queue) > batches._sampler_iter_yielded - done:
                queue.popleft()
        return self._unwrapped(batches, done * (getattr(self.batch_sampler, "batch_size", None) or 0))

    def _unwrapped(self, batches: Iterator[Any], position: int) -> Iterator[Any]:
        # Not a for loop: iter() would reset some iterators.
        while (batch := next(batches, self)) is not self:
            collated = batch if isinstance(batch, Collated) else Collated(batch)
            indices = queue.popleft() if (queue := self.batch_sampler.queue) else ()
            for draws in self.recorded_draws.values():
                draws.append(Draw(indices, position, collated))
            position += len(indices)
            yield collated.batch

    def __copy__(self) -> Any:
        return _instance(type(self), vars(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self._original,)


def _instance(kind: type, attributes: dict[str, Any]) -> Any:
    # This skips the constructor, and DataLoader's check against assigning batch_sampler.
    loader: Any = object.__new__(kind)
    loader.__dict__.update(attributes)
    return loader


@cache
def _recording_class(kind: Any) -> type:
    return type(kind.__name__, (_Recording, kind), {})


class _Collate:
    """Runs in the loader's workers."""

    def __init__(self, inner: Callable[[Any], Any]) -> None:
        self._inner = inner

    def __call__(self, rows: Any) -> Collated:
        # First, since a collate function may sort its list in place.
        labels, keys = (_labels(rows), _keys(rows)) if isinstance(rows, list) and rows else (None, {})
        batch = self._inner(rows)
        for name, positions in keys.items():
            with suppress(LookupError, TypeError, AttributeError):
                order = [positions[key] for key in np.asarray(batch[name]).tolist()]
                return Collated(batch, None if labels is None else labels[order], order)
        given = None if labels is None else try_split(batch)[1]
        if labels is None or not isinstance(given, torch.Tensor) or given.numel() != labels.size:
            return Collated(batch, labels)
        before = torch.from_numpy(labels).double().flatten()
        after = given.detach().cpu().double().flatten()
        return Collated(batch, labels, None, before.sort()[0].equal(after.sort()[0]) and not before.equal(after))


def _labels(rows: list[Any]) -> np.ndarray | None:
    with suppress(TypeError, ValueError, RuntimeError):
        labels = [split_batch(row, None)[1] for row in rows]
        if np.ndim(labels[0]) < 2:
            return (torch.stack(labels) if torch.is_tensor(labels[0]) else torch.as_tensor(np.array(labels))).numpy()
    return None


def _keys(rows: list[Any]) -> dict[Any, dict[Any, int]]:
    """For each field that tells the rows apart, as an id does: the row that has each value."""
    first = rows[0]
    found = {}
    names = ID_KEYS if isinstance(first, Mapping) else range(2, len(first)) if isinstance(first, tuple | list) else ()
    for name in names:
        with suppress(LookupError, TypeError, ValueError, RuntimeError):
            positions = {np.asarray(row[name]).item(): position for position, row in enumerate(rows)}
            if len(positions) == len(rows):
                found[name] = positions
    return found


def set_sampler_epoch(loader: Any, epoch: int) -> None:
    for sampler in (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)):
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(epoch)


def count_examples(loader: Any) -> int:
    """The length of a loader's dataset, or 0 if it has none."""
    try:
        return len(loader.dataset)
    except (AttributeError, TypeError, NotImplementedError):
        return 0


def subset_rows(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """The dataset beneath any ``Subset``, and which of its rows are taken; ``None`` if this is no subset."""
    rows = None
    while isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, dtype=np.int64)
        dataset = dataset.dataset
        rows = indices if rows is None else indices[rows]
    return dataset, rows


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
