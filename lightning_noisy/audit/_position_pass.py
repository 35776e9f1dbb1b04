"""The audit of labels per token or pixel from one prediction for each, read a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, listed_classes
from lightning_noisy.audit._checked_input import number_position_checks, read_checks
from lightning_noisy.audit._indexes import as_names
from lightning_noisy.audit._position_audit import PositionAudit, audit_positions
from lightning_noisy.audit._snapshots import Snapshots
from lightning_noisy.audit._visits import class_type, most_positions, score_visit
from lightning_noisy.audit._warn import warn
from lightning_noisy.estimation import read_rows
from lightning_noisy.posterior import (
    MEMORISED,
    SUMMED_PIXELS,
    PositionEstimator,
    background_of,
    clustered_interval,
    from_counts,
    misnumbered,
    position_sums,
    read_sums,
    stride_for,
    tells_apart,
)

# Batches with so many probabilities are read ahead, for the labels' shares by which the first are scored.
_READ_AHEAD = 1 << 24
_REPEATED = (
    "The predictions repeat the labels almost exactly, as those of a model that trained on these examples do, so they "
    "cannot show that the labels are right. Use predictions from cross-validation, or audit during the fit with "
    "LabelAuditCallback. "
)


class PositionBatch(NamedTuple):
    """Some sentences, pictures or volumes.

    Attributes:
        rows: ``[B]`` positions in the dataset.
        labels: ``[B, *grid]`` class numbers, and ``-100``.
        probs: ``[B, *grid, C]``, or one column for class 1 of two. Of a memory-mapped array only what is used is read.
        pictures: ``[B, channels, ...]`` at any size, for the report.
    """

    rows: Tensor
    labels: Tensor
    probs: Any
    pictures: Tensor | None = None


def audit_position_batches(
    batches: Iterable[PositionBatch],
    size: int,
    *,
    class_names: Sequence[Any] | None = None,
    verified: Any = None,
    reviewed: Any = None,
    background: int | str | None = None,
    counts: Tensor | None = None,
    order_is_assumed: bool = False,
) -> PositionAudit:
    """The audit that a fit would give if these were its predictions.

    Args:
        batches: They are read once.
        size: The number of examples.
        class_names: In the order of the probabilities.
        verified: True tags or masks of examples drawn at random.
        reviewed: Those of examples chosen in any other way.
        background: The class of what is not marked. By default the label of most positions.
        counts: ``[C]`` positions with each label, if they are known beforehand.
        order_is_assumed: Whether to refuse, and not only warn, if the classes seem to be in another order.
    """
    names = None if class_names is None else as_names(class_names)
    record = None
    for batch, shares in _with_shares(iter(batches), counts):
        record = record or _Record(size, len(shares), names, verified, reviewed, background)
        record.add(batch, shares)
    if record is None or not record.sums.any():
        raise ValueError(f"No token or pixel has a label: all are {NO_LABEL}. An audit needs some.")
    _check_order(read_sums(record.sums, shares)[0][1], names, order_is_assumed)
    return record.audit(shares)


def _with_shares(batches: Iterator[PositionBatch], counts: Tensor | None) -> Iterator[tuple[PositionBatch, Tensor]]:
    """Each batch with the labels' shares, as far as they are known by then."""
    if counts is not None:
        yield from ((batch, counts / counts.sum().clamp_min(1)) for batch in batches)
        return
    waiting: list[PositionBatch] = []
    values, counted = 0, torch.tensor(0)
    for batch in chain(batches, [None]):
        if batch is not None:
            labels, width = batch.labels[batch.labels != NO_LABEL].cpu().long(), max(batch.probs.shape[-1], 2)
            if len(unknown := labels[(labels < 0) | (labels >= width)]):
                raise ValueError(
                    f"The labels hold {int(unknown[0])}, and the model's classes are 0 to {width - 1}. Mark a position "
                    f"that has no label with {NO_LABEL}."
                )
            counted, values = counted + labels.bincount(minlength=width), values + batch.labels.numel() * width
            waiting.append(batch)
        while waiting and (batch is None or values >= _READ_AHEAD):
            yield waiting.pop(0), counted / counted.sum().clamp_min(1)


class _Record:
    """What the batches leave: sums over all positions, and a score and a snapshot of each example."""

    def __init__(
        self, size: int, width: int, names: list[str] | None, verified: Any, reviewed: Any, background: Any
    ) -> None:
        if names is not None and len(names) != width:
            raise ValueError(f"class_names has {len(names)} names, and there are {width} classes. Give one for each.")
        self.names = names
        self.background = names.index(background) if names and background in names else background
        if self.background not in (None, *range(width)):
            raise ValueError(f"background is {background!r}, which is not one of the {width} classes. Give its number.")
        given = read_checks(verified, "verified"), read_checks(reviewed, "reviewed")
        rows, truths, are_verified = number_position_checks(*given, size, width, names)
        self.truths = dict(zip(rows, truths, strict=True))
        # Of each verified example, its wrong and its compared positions.
        self.errors = {row: (0, 0) for row, is_verified in zip(rows, are_verified, strict=True) if is_verified}
        self.sums, self.joint = torch.zeros(2 * width + 1, width, dtype=torch.float64), torch.zeros(width, width)
        self.scores, self.verdicts = torch.zeros(size), torch.zeros(size, dtype=torch.int8)
        types = (class_type(width), class_type(width), torch.uint8, torch.uint8, torch.int32, torch.int32)
        self.tables = [torch.zeros(size, 1, dtype=dtype) for dtype in types]

    def add(self, batch: PositionBatch, shares: Tensor) -> None:
        rows, given = batch.rows.cpu(), batch.labels.cpu().long()
        most = most_positions(len(self.scores), len(shares), given.ndim == 2)
        stride = stride_for(given.shape[1:], most)
        kept = _every(stride, given.ndim)
        probs = read_rows(batch.probs[kept], slice(None))
        labels, valid, shares = (part.to(probs.device) for part in (given[kept].clamp_min(0), given[kept] >= 0, shares))
        probs = _checked(probs, valid, rows)
        summed = _every(stride_for(labels.shape[1:], SUMMED_PIXELS), given.ndim)
        self.sums += position_sums(probs[summed], labels[summed], valid[summed], shares).cpu()
        truth = self._compare(rows.tolist(), given)
        scores, visit = score_visit(probs, labels, valid, shares, truth if truth is None else truth[kept].to(labels))
        snapshots = visit.snapshots(most, stride, None if batch.pictures is None else batch.pictures.to(probs.device))
        seen = valid.flatten(1).any(1).cpu()
        self.scores[rows] = scores.cpu()
        for number, values in enumerate(snapshots._replace(doubts=snapshots.doubts.round())):
            table = self.tables[number]
            if (missing := values.shape[1] - table.shape[1]) > 0:
                table = self.tables[number] = F.pad(table, (0, missing))
            table[rows[seen], : values.shape[1]] = values.to(table)[seen]

    def _compare(self, rows: list[int], given: Tensor) -> Tensor | None:
        """Count the mistakes in the checked examples, and return their true labels, with ``-100`` elsewhere."""
        if self.truths.keys().isdisjoint(rows):
            return None
        truth = torch.full_like(given, NO_LABEL)
        for row, labels, true in zip(rows, given, truth, strict=True):
            if row in self.truths:
                true.copy_(_laid_over(self.truths[row], labels, row))
                known = (labels >= 0) & (true >= 0)
                wrong, compared = int((known & (true != labels)).sum()), int(known.sum())
                self.verdicts[row] = (compared > 0) + (wrong > 0)
                if self.errors.get(row) == (0, 0):
                    self.errors[row] = wrong, compared
                    self.joint.index_put_((true[known], labels[known]), torch.tensor(1.0), accumulate=True)
        return truth

    def audit(self, shares: Tensor) -> PositionAudit:
        confusions, confidence = read_sums(self.sums.float(), shares)
        estimator = PositionEstimator(shares)
        errors = [pair for pair in self.errors.values() if pair[1]]
        noise = from_counts(self.joint) if errors else estimator.noise(confusions)
        estimate = estimator.estimate(noise, confusions, confusions, confidence, self.names)
        if errors:
            interval = clustered_interval(*torch.tensor(errors, dtype=torch.float64).T)
            estimate = replace(estimate, interval=interval, caveat=misnumbered(self.joint, self.names))
            if estimate.caveat:
                warn(estimate.caveat)
        elif confidence >= MEMORISED:
            estimate = replace(estimate, interval=(0.0, 1.0), caveat=f"{_REPEATED}{estimate.caveat}")
        snapshots, is_sure = Snapshots(*self.tables), tells_apart(confusions)
        background = background_of(shares) if self.background is None else self.background
        return replace(
            audit_positions(self.scores, self.verdicts, snapshots, estimate, is_sure, list(self.errors)),
            background=background,
            missing_rate=None if background is None else noise.missing_rate(background),
            class_names=self.names,
            num_verified=len(errors),
        )


def _every(stride: int, dimensions: int) -> tuple[slice, ...]:
    """The index of every so many pixels, down and across."""
    return (*[slice(None)] * (dimensions - 2), *[slice(None, None, stride)] * 2)


def _checked(probs: Tensor, valid: Tensor, rows: Tensor) -> Tensor:
    """A column for each class. What a position with no label holds does not matter."""
    probs = torch.cat([1 - probs, probs], -1) if probs.shape[-1] == 1 else probs
    probs = probs.masked_fill_(~valid[..., None], 1 / probs.shape[-1])
    if probs.amin() >= 0 and (probs.sum(-1) - 1).abs().amax() <= 0.05:
        return probs
    place = tuple((~((probs.amin(-1) >= 0) & ((probs.sum(-1) - 1).abs() <= 0.05))).nonzero()[0].tolist())
    raise ValueError(
        f"Each token's or pixel's probabilities must sum to 1, but one in example {int(rows[place[0]])} has the sum "
        f"{float(probs[place].sum()):.4g} and the minimum {float(probs[place].amin()):.4g}. Apply softmax to logits "
        "first, or sigmoid to a single channel."
    )


def _laid_over(true: Tensor, labels: Tensor, row: int) -> Tensor:
    """A sentence's true tags are one for each labelled position, or for each token."""
    labelled = labels >= 0
    if true.shape == labels.shape:
        return true
    if true.ndim == labels.ndim == 1 and len(true) == labelled.sum():
        return labels.masked_scatter(labelled, true)
    given = f"{int(labelled.sum())} labelled positions" if labels.ndim == 1 else f"the shape {tuple(labels.shape)}"
    raise ValueError(
        f"The checked labels of row {row} have the shape {tuple(true.shape)}, and its given labels have {given}. Give "
        "a true label in the place of each given one."
    )


def _check_order(confusion: Tensor, names: list[str] | None, refuse: bool) -> None:
    """Classes that agree far better with the labels once they have changed places were given in another order."""
    from scipy.optimize import linear_sum_assignment

    labels = torch.from_numpy(linear_sum_assignment(confusion.numpy(), maximize=True)[1])
    moved = confusion.gather(1, labels[:, None])[:, 0] * (labels != torch.arange(len(labels)))
    if moved.sum() < max(20, 4 * float(confusion.diagonal()[moved > 0].sum())):
        return
    column = int(moved.argmax())
    message = (
        f"Column {column} of the probabilities was taken for class {listed_classes([column], names)}, and mostly "
        f"predicts the label {listed_classes([int(labels[column])], names)}. "
    )
    if refuse:
        raise ValueError(f"{message}List the classes in the order of the columns, as class_names=.")
    warn(f"{message}Unless those labels are swapped, the classes are in another order and the audit means little.")
