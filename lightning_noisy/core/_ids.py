"""Which example each row of a batch is."""

import zlib
from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler

from lightning_noisy._checks import as_tensor
from lightning_noisy.core._batches import ID_KEYS, to_device
from lightning_noisy.core._loaders import Draw, count_examples, subset_rows
from lightning_noisy.core._ranks import Ranks, rows_before_padding

IdSource = str | int | Callable[[Any], Any]

PASS_IDS = (
    "Put each example's number, from 0, in the batch: under the key 'index', or anywhere else with ids= set to its "
    "key or position. A stream with no length also needs num_examples=."
)
PER_RANK = (
    "Give every rank the whole dataset, or a Subset of it; or put each example's number over all ranks in the batch, "
    "and pass ids=, its key or position, and num_examples=."
)
NEEDS_IDS = "{} must know which example each row is, but {}. " + PASS_IDS


class Rows(NamedTuple):
    """What is known of a batch's rows; ``None`` where nothing is.

    Attributes:
        ids: Their positions in the dataset.
        real: Which count, unlike the repeats that even out the ranks; ``None`` if all do.
        capacity: A batch length that no rank exceeds in this step.
    """

    ids: Tensor | None = None
    real: Tensor | None = None
    capacity: int | None = None

    def pick(self, rows: Tensor) -> "Rows":
        """The rows that a ``training_step`` chose, or repeated."""
        ids, real = (None if values is None else values[rows] for values in self[:2])
        return Rows(ids, real, self.capacity if self.ids is not None and len(rows) <= len(self.ids) else None)

    def split(self, parts: int) -> "Rows":
        """Each row as several, such as one for each of its tags."""
        ids = self.ids
        if ids is not None:
            ids = (ids[:, None] * parts + torch.arange(parts, device=ids.device)).flatten()
        real = None if self.real is None else self.real[:, None].expand(-1, parts).flatten()
        return Rows(ids, real, self.capacity and self.capacity * parts)


class ExampleIds:
    """Identifies rows by what the loader's sampler drew, or else from ids that the batch carries.

    Args:
        source: Where the batch holds them, if the user said so. We never guess a position in a tuple, whose third
            item might be a second label.
        declared: The user's ``num_examples``, or 0.
    """

    def __init__(self, source: IdSource | None = None, declared: int = 0) -> None:
        self.stated = source is not None
        self._source = source
        self._declared = declared
        #: If examples are numbered within a ``Subset``: the row of the underlying dataset that each is.
        self.source_rows: np.ndarray | None = None
        #: A key of the batch that looks like an example's number, should the sampler's prove wrong.
        self.spare: str | None = None
        self._loader: Any = None
        self._numbers: np.ndarray | None = None
        self._real_rows: int | None = None
        self._outside: Tensor | None = None

    def follow(self, loader: Any, ranks: Ranks | None) -> int:
        """Number the rows of a new or reloaded loader, and return how many examples there are; 0 if that is unknown.

        Args:
            loader: The training loader.
            ranks: If given, the numbers must hold across them and from epoch to epoch, or be refused.
        """
        if loader is not self._loader:
            first = self._loader is None
            self._loader = loader
            self._numbers = None
            self._real_rows = rows_before_padding(loader)
            if ranks is not None and not self.stated:
                self._number(*subset_rows(getattr(loader, "dataset", None)), ranks, first)
        return self._declared or (count_examples(loader) if self.source_rows is None else len(self.source_rows))

    def _number(self, whole: Any, rows: np.ndarray | None, ranks: Ranks, first: bool) -> None:
        size = count_examples(self._loader)
        total = size if rows is None else len(whole)
        if first and ranks.world > 1 and size:
            fingerprint = torch.tensor([total, 0 if rows is None else zlib.crc32(rows.tobytes())], device=ranks.device)
            lengths_differ, subsets_differ = (
                ranks.max(torch.cat([fingerprint, -fingerprint])).view(2, 2).sum(0) > 0
            ).tolist()
            if lengths_differ and not self._declared:
                raise ValueError(f"Each rank has a dataset of its own, so their rows have the same numbers. {PER_RANK}")
            if subsets_differ:
                self._declared = self._declared or total
        if rows is None:
            return
        if self._declared == total:
            self._numbers = rows
        elif first:
            self.source_rows = rows
        elif self.source_rows is not None and not np.array_equal(rows, self.source_rows):
            positions = np.full(total, -1)
            positions[self.source_rows[self.source_rows < total]] = np.nonzero(self.source_rows < total)[0]
            if ((numbers := positions[rows]) < 0).any():
                raise ValueError(
                    "The reloaded training data is a Subset with rows that the first one lacked. Pass "
                    f"num_examples={total}, to number the examples as the underlying dataset does."
                )
            self._numbers = numbers

    def note_spare(self, batch: Any, size: int, count: int) -> None:
        """Look in the first batch for a key that could replace the sampler's ids. It waits for the device."""
        for key, values in batch.items() if isinstance(batch, Mapping) and not self.stated else ():
            named = isinstance(key, str) and key.rpartition("_")[2] in ID_KEYS
            numbers = named and torch.is_tensor(values) and values.shape == (size,) and not values.is_floating_point()
            if numbers and len(values.unique()) == size > 1 and 0 <= values.min() <= values.max() < count:
                self.spare = self.spare or key

    def adopt_spare(self) -> None:
        self.stated = True
        self._source = self.spare
        self.spare = None
        self.source_rows = None

    def numbers(self, indices: Any, device: torch.device) -> Tensor | None:
        """The ids of positions in the current loader's dataset."""
        try:
            positions = np.asarray(indices, dtype=np.int64)
        except (TypeError, ValueError):
            return None
        return to_device(torch.from_numpy(positions if self._numbers is None else self._numbers[positions]), device)

    def identify(self, draw: Draw | None, batch: Any, size: int, device: torch.device, count: int | None) -> Rows:
        """The ``size`` rows of a batch. Its own ids are read only if ``count``, the number of examples, is given."""
        drawn = None
        padding = None
        capacity = getattr(self._loader, "batch_size", None)
        if draw is not None:
            even = isinstance(getattr(getattr(self._loader, "batch_sampler", None), "inner", None), BatchSampler)
            drawn = self.numbers(draw.indices, device)
            capacity = len(draw.indices) if even else None
            if self._real_rows is not None and draw.position + len(draw.indices) > self._real_rows:
                padding = max(self._real_rows - draw.position, 0)
            if drawn is not None and not self.stated and not draw.collated.shuffled:
                real = None if padding is None else torch.arange(len(drawn), device=device) < padding
                rows = Rows(drawn, real, capacity)
                order = draw.collated.order
                if order is not None and len(order) == size:
                    return rows.pick(to_device(torch.tensor(order), device))
                if len(drawn) == size:
                    return rows
        if not count or (ids := self.find(batch, size)) is None:
            return Rows(capacity=capacity)
        ids, real = self.confine(to_device(ids, device), count)
        if drawn is not None and padding is not None:
            repeats = (ids[:, None] == drawn[padding:]).any(1)
            real = real & (torch.arange(size, device=device) < padding if len(drawn) == size else ~repeats)
        return Rows(ids, real, capacity)

    def of_scored(
        self, batch: Any, size: int, drawn: list[int] | None, count: int, device: torch.device
    ) -> Tensor | None:
        """In a scoring pass: the ids of a batch whose ``size`` rows are, if known, the dataset's rows ``drawn``."""
        if (self.stated or drawn is None) and (found := self.find(batch, size)) is not None:
            return self.confine(found.to(device), count)[0]
        return None if drawn is None else self.numbers(drawn, device)

    def length(self, draw: Draw | None, batch: Any) -> int | None:
        """How many examples a batch has, by what was drawn or else by its own ids."""
        if draw is not None and not self.stated:
            return len(draw.collated.order or draw.indices)
        ids = self._carried(batch)
        return len(ids) if ids is not None and ids.ndim == 1 else None

    def find(self, batch: Any, size: int) -> Tensor | None:
        if (ids := self._carried(batch)) is not None and (ids.is_floating_point() or ids.shape != (size,)):
            raise ValueError(
                f"The batch's ids ({self._source!r}) must be {size} whole numbers, got {ids.dtype} of shape "
                f"{tuple(ids.shape)}. {PASS_IDS}"
            )
        return None if ids is None else ids.long()

    def _carried(self, batch: Any) -> Tensor | None:
        source = self._source
        if source is None and isinstance(batch, Mapping):
            source = next((key for key in ID_KEYS if key in batch), None)
        if source is None:
            return None
        if isinstance(source, str) and not isinstance(batch, Mapping) and hasattr(batch, source):
            return as_tensor(getattr(batch, source), f"The batch's ids ({source!r})")
        try:
            found = source(batch) if callable(source) else batch[source]
        except (KeyError, IndexError, TypeError) as error:
            items = f"{len(batch)} items" if isinstance(batch, Sized) else "none"
            held = list(batch) if isinstance(batch, Mapping) else items
            raise ValueError(f"ids={source!r} is not in the batch, which has {held}. {PASS_IDS}") from error
        # Ids that we found by their key may be strings, which we ignore. Those that the user named must be numbers.
        return as_tensor(found, f"The batch's ids ({source!r})") if self.stated or torch.is_tensor(found) else None

    def confine(self, ids: Tensor, num_examples: int) -> tuple[Tensor, Tensor]:
        """Ids that are safe as an index, and which were in range. Only the first batch waits for the device."""
        safe = ids.clamp(0, num_examples - 1)
        inside = safe == ids
        first = self._outside is None
        # The largest id that is out of range, plus 1, so that 0 can mean that there is none.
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
