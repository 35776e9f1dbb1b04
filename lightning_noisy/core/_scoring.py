"""A pass over the examples in eval mode, shared between the ranks."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core._loaders import why_no_ids
from lightning_noisy.core._ranks import Ranks


def batches_to_score(source: Any, num_batches: float, dataset: Any, ranks: Ranks) -> Iterator[tuple[Any, Any]]:
    """This rank's batches, each with the dataset positions asked for, where there are any."""
    if dataset is None and why_no_ids(source):
        yield from ((batch, None) for batch in _one_epoch(source, num_batches))
        return
    dataset = source.dataset if dataset is None else dataset
    size = len(dataset)
    length = getattr(getattr(source, "batch_sampler", None), "batch_size", None) or 128
    # Wrapping around gives every rank the same number of batches, which a sharded network needs.
    rows = [row % size for row in range(ranks.rank, math.ceil(size / ranks.world) * ranks.world, ranks.world)]
    batches = [rows[start : start + length] for start in range(0, len(rows), length)]
    options = {
        name: getattr(source, name) for name in ("collate_fn", "num_workers", "worker_init_fn") if hasattr(source, name)
    }
    yield from zip(DataLoader(dataset, batch_sampler=batches, **options), batches, strict=True)


def _one_epoch(source: Any, length: float) -> Iterable[Any]:
    if isinstance(source, DataLoader):
        # Persistent workers belong to the training loop's iterator.
        source = copy.copy(source)
        vars(source).update(_iterator=None, persistent_workers=False)
    elif isinstance(source, Iterator):
        raise ValueError("The training data is an iterator, which a scoring pass would use up. Use a DataLoader.")
    return itertools.islice(source, None if math.isinf(length) else int(length))


def assemble(ranks: Ranks, logits: Tensor, labels: Tensor, ids: Tensor | None, size: int) -> tuple[Tensor, Tensor]:
    """Every rank's rows on every rank: at their ids if there are any, unlabelled where none arrived."""
    logits, labels = ranks.concatenate(logits), ranks.concatenate(labels)
    if ids is None:
        return logits, labels
    ids = ranks.concatenate(ids)
    # Of an example scored twice, every rank must keep the same visit.
    arrivals = torch.arange(len(ids), device=ids.device)
    last = ids.new_full((size,), -1).scatter_reduce_(0, ids, arrivals, "amax")
    logits, labels = logits[last], labels[last]
    logits[last < 0], labels[last < 0] = 0, NO_LABEL
    return logits, labels
