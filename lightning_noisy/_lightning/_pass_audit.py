"""The audit of a pass: its batches put in the dataset's order, and their labels and outputs interpreted."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._lightning._pass import Layout, Scored
from lightning_noisy.audit import (
    Audit,
    PositionBatch,
    as_names,
    audit_position_batches,
    audit_trained,
    find_label_issues,
)
from lightning_noisy.core import PASS_IDS, PER_RANK, IdSource, Options
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.posterior import looks_memorised, prior_of_layers


def audit_pass(batches: Iterable[Scored], layout: Layout, options: Options, names: Sequence[Any] | None) -> Audit:
    """The audit, in the dataset's order. A row that did not come has no label."""
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        raise ValueError("The loader gave no batch with labels.")
    batches = chain([first], batches)
    per_position = first.scores.ndim > 2
    # If the sampler tells the places, the pixels' scores need not fit in memory together.
    placed: Iterable[Any] = ((batch.drawn, batch) for batch in batches)
    count, numbers = layout.count, None
    if not per_position or first.drawn is None or layout.stated:
        places, count, numbers = _places(kept := list(batches), layout)
        placed = zip(places, kept, strict=True)
    ids = numbers if names is None and numbers else row_ids(names, layout.source_rows, count)
    audit = (
        _of_positions(placed, count, options) if per_position else _of_examples(list(placed), count, layout, options)
    )
    return replace(audit, ids=ids)


def agreement(batches: Iterable[Scored]) -> float:
    """The share of the labels that were predicted."""
    hits = []
    for scores, labels, *_ in batches:
        if labels.shape == scores.shape:
            is_right = (_probabilities(scores[..., None])[..., 1] > 0.5) == (labels > 0.5)
        else:
            is_right = _probabilities(scores).argmax(-1) == labels
        hits.append(is_right[labels >= 0])
    return float(torch.cat(hits).float().mean())


def read_ids(ids: Any) -> tuple[IdSource | None, Sequence[Any] | None]:
    """The argument ``ids`` is either where a batch holds its rows' numbers, or the user's names for the rows."""
    return (None, as_names(ids)) if hasattr(ids, "__len__") and not isinstance(ids, str) else (ids, None)


def row_ids(names: Sequence[Any] | None, rows: Sequence[int] | None, count: int) -> Sequence[Any] | None:
    """The user's names for a dataset's rows; or, for a ``Subset``, its ``rows`` in the dataset beneath it."""
    rows = rows if rows is not None and len(rows) == count else None
    if names is None or (len(names) == count and (rows is None or max(rows) >= count)):
        return names or rows
    if rows is None or max(rows) >= len(names):
        raise ValueError(
            f"ids has {len(names):,} names, but the dataset has {count:,} rows. Give one for each of them, or for "
            "each row of the dataset that it is a Subset of."
        )
    return [names[row] for row in rows]


def _of_examples(placed: list[tuple[Tensor, Scored]], count: int, layout: Layout, options: Options) -> Audit:
    places, batches = zip(*placed, strict=True)

    def assembled(parts: Sequence[Tensor], fill: float) -> Tensor:
        whole = parts[0].new_full((count, *parts[0].shape[1:]), fill)
        for rows, part in zip(places, parts, strict=True):
            whole[rows] = part
        return whole

    given = [batch.labels.float().nan_to_num(NO_LABEL) for batch in batches]
    labels = assembled(given, NO_LABEL)
    if not torch.equal(labels[torch.cat(places)], torch.cat(given)) and layout.is_gathered:
        raise ValueError(f"Rows with the same number came with different labels. {PER_RANK}")
    labels = _as_labels(labels)
    outputs = assembled([batch.scores for batch in batches], 1 / max(batches[0].scores.shape[1], 2))
    arguments = {"verified": options.verified, "reviewed": options.reviewed, "class_names": options.class_names}
    layers = []
    if len({tuple(layer.shape[1] for layer in batch.layers) for batch in batches}) == 1:
        layers = [assembled(parts, 0) for parts in zip(*(batch.layers for batch in batches), strict=True)]
    if labels.ndim == 2:
        return find_label_issues(labels, _tag_probabilities(labels, outputs, layers), **arguments)
    seen = labels != NO_LABEL
    if layout.guessed and outputs.shape[1] > 1 and not _predicts_labels(outputs[seen], labels[seen]):
        return find_label_issues(labels, features=outputs, **arguments)
    return audit_trained(labels, _probabilities(outputs), layers, **arguments)


def _tag_probabilities(labels: Tensor, outputs: Tensor, layers: list[Tensor]) -> Tensor:
    """The model's own; but for a tag that it has memorised, those of probes of its layers."""
    probs = _probabilities(outputs[..., None])
    for tag, column in enumerate(labels.T if layers else ()):
        rows = (column != NO_LABEL).nonzero()[:, 0]
        given = column[rows]
        if 0 < given.sum() < len(given) and looks_memorised(TopPredictions.from_dense(probs[rows, tag], given)):
            probs[rows, tag] = prior_of_layers(layers, probs[:, tag], column, rows).probs
    return probs[..., 1]


def _of_positions(placed: Iterable[tuple[Tensor, Scored]], count: int, options: Options) -> Audit:
    def batches() -> Iterator[PositionBatch]:
        came = torch.zeros(count, dtype=torch.bool)
        for rows, batch in placed:
            new, came[rows] = ~came[rows], True
            probs, labels = _probabilities(batch.scores[new]), batch.labels[new].round().long()
            # These are the usual marks for a position with no label.
            labels = labels.where((labels >= 0) & ((labels != 255) | (probs.shape[-1] > 255)), NO_LABEL)
            if new.any():
                yield PositionBatch(rows[new], labels, probs, None if batch.pictures is None else batch.pictures[new])

    return audit_position_batches(
        batches(),
        count,
        class_names=options.class_names,
        verified=options.verified,
        reviewed=options.reviewed,
        background=options.background,
    )


def _places(batches: list[Scored], layout: Layout) -> tuple[Sequence[Tensor], int, list[Any] | None]:
    """Each batch's positions in the dataset; how many there are; and any numbers of the rows that are not those."""
    lengths = [len(batch.rows) for batch in batches]
    drawn, carried = (
        None if any(ids is None for ids in column) else torch.cat(column)
        for column in zip(*((batch.drawn, batch.carried) for batch in batches), strict=True)
    )
    starts = torch.tensor([0, *(batch.size for batch in batches)]).cumsum(0)
    if carried is not None and (layout.stated or drawn is None):
        distinct = len(carried.unique())
        # Numbers that nobody named may be anything, such as those of groups.
        count = layout.count or (int(starts[-1]) if layout.stated else distinct)
        if carried.min() >= 0 and carried.max() < count and (layout.stated or distinct == len(carried)):
            return carried.split(lengths), layout.count or int(carried.max()) + 1, None
    if drawn is not None:
        return drawn.split(lengths), layout.count, None
    if any(batch.drawn is not None for batch in batches):
        raise ValueError(f"The collate function changed the rows, and their ids are no positions. {PASS_IDS}")
    places = [start + batch.rows for start, batch in zip(starts, batches, strict=False)]
    return places, int(starts[-1]), carried.tolist() if carried is not None and len(carried) == starts[-1] else None


def _as_labels(labels: Tensor) -> Tensor:
    """Class numbers, or a 0 or 1 for each tag. A soft label counts as its likeliest class."""
    if (labels[labels != NO_LABEL].abs() == 1).all():
        labels = labels.where(labels != -1, 0)
    if labels.ndim == 2:
        known = (labels > 0).any(1)
        # Soft labels in half precision sum to 1 only roughly.
        if ((labels[known].sum(1) - 1).abs() < 0.02).all() and (known | (labels < 0).all(1)).all():
            return labels.argmax(1).where(known, NO_LABEL)
    return labels.round().long().where(labels >= 0, NO_LABEL)


def _are_probabilities(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


def _probabilities(scores: Tensor) -> Tensor:
    """From logits, log-probabilities or probabilities, with the classes last. A single column is that of "yes"."""
    if scores.shape[-1] == 1:
        yes = scores if _are_probabilities(scores) else scores.sigmoid()
        return torch.cat([1 - yes, yes], -1)
    if not _are_probabilities(scores):
        return scores.softmax(-1)
    scores = scores.clamp_min(torch.finfo(scores.dtype).tiny)
    return scores / scores.sum(-1, keepdim=True)


def _predicts_labels(outputs: Tensor, labels: Tensor) -> bool:
    """Whether the outputs can be class scores. The largest of an encoder's is mostly in a column that is no class."""
    return bool(torch.isin(outputs.argmax(1), labels).float().mean() > 0.5)
