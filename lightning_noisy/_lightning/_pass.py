"""One pass of a trained model over a loader: what is kept of each batch, and the audit of all that was kept."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL, as_tensor
from lightning_noisy._lightning.capture import OutputReader
from lightning_noisy._memory import check_memory
from lightning_noisy.audit import Audit, as_names, audit_trained, find_label_issues
from lightning_noisy.core import (
    NEEDS_IDS,
    PASS_IDS,
    PER_RANK,
    Draw,
    ExampleIds,
    IdSource,
    LayerReader,
    Options,
    TakesInputsWhole,
    count_examples,
    find_submodule,
    subset_rows,
    try_split,
)

_CPU = torch.device("cpu")


class Scored(NamedTuple):
    """What is kept of a batch.

    Attributes:
        scores: This and ``labels`` are those of a :class:`Reading`.
        layers: The rows' activations at several depths.
        rows: Which of the batch's ``size`` rows were scored.
        drawn: Their positions in the dataset, if the sampler tells.
        carried: Their numbers, if the batch has any.
    """

    scores: Tensor
    labels: Tensor
    layers: list[Tensor]
    size: int
    rows: Tensor
    drawn: Tensor | None
    carried: Tensor | None


@dataclass
class Layout:
    """What is known of a pass's rows as a whole.

    Attributes:
        count: The dataset's length, or 0.
        source_rows: For a ``Subset``, the rows of the dataset beneath it.
        stated: Whether the user said where the batches hold ids.
        guessed: Whether nothing but their shape shows that the scores are logits.
    """

    count: int
    source_rows: Sequence[int] | None = field(repr=False)
    stated: bool
    guessed: bool = False


class Pass:
    """Reads the steps of a pass, each with :meth:`begin`, :meth:`run` and :meth:`end`.

    Args:
        module: The model, or a module that holds it.
        loader: Of the batches.
        options: How to read the module and its batches.
        stops: Whether a step may be broken off at its loss.
    """

    def __init__(self, module: nn.Module, loader: Any, options: Options, stops: bool = False) -> None:
        ours: Any = module if isinstance(module, TakesInputsWhole) else None
        heads = [] if options.logits is None else [find_submodule(module, options.logits, "logits")]
        # The loss of one of this package's modules may score the noisy classes.
        self.outputs = OutputReader(module, ours.networks() if ours else heads, ours is None, stops)
        self._options = options
        self._drawn, self._carried = ExampleIds(), ExampleIds(options.ids)
        count = count_examples(loader)
        # The examples of a single graph are its nodes.
        self._is_graph = count == 1
        rows = subset_rows(getattr(loader, "dataset", None))[1]
        self.layout = Layout(count * (count > 1), None if rows is None else rows.tolist(), options.ids is not None)
        self._layers: LayerReader | None = LayerReader(module)

    def begin(self, batch: Any, draw: Draw | None) -> None:
        self._batch, self._draw = batch, None if self._is_graph else draw
        self.inputs, labels = try_split(batch, self._options.unpack)
        self.labels = self._as_tensor(labels)

    def run(self, step: Callable[[], Any], is_forward: bool = False) -> Any:
        with self._layers.attached() if self._layers else torch.compiler.set_stance("force_eager"):
            result = self.outputs.run(step, self.labels, is_forward)
            self._taken = self._take_layers()
        return result

    def end(self) -> Scored | None:
        batch, draw = self._batch, self._draw
        reading = self.outputs.read(batch, self.labels, self._size())
        self._batch = self._draw = self.inputs = self.labels = None
        if reading is None:
            return None
        scores, labels, size, rows = reading
        self.layout.guessed = self.outputs.guessed
        if draw is not None and getattr(draw.collated.labels, "size", 0) == size and not _is_whole(labels):
            raise ValueError(
                "The collate function mixes the examples, so no row stands for one of them. Audit with a loader that "
                "does not mix."
            )
        drawn = self._drawn.identify(draw, batch, size, _CPU, None).ids
        carried = None
        try:
            carried = self._carried.find(batch, size)
        except (TypeError, ValueError):
            # The argument may be meant for the training batches alone.
            if self.layout.stated and drawn is None:
                raise
        if (
            drawn is None
            and carried is None
            and draw is not None
            and self._drawn.numbers(draw.indices, _CPU) is not None
        ):
            changed = "order" if draw.collated.shuffled else "number"
            raise ValueError(NEEDS_IDS.format("The audit", f"the collate function changed the {changed} of the rows"))
        drawn, carried = (None if ids is None else ids.cpu()[rows] for ids in (drawn, carried))
        # Only classes go by the activations.
        layers = [layer[rows] for layer in self._taken if len(layer) == size and scores.ndim == 2]
        return Scored(scores, labels, layers, size, rows, drawn, carried)

    def _size(self) -> int | None:
        if self._draw is not None and self.labels is not None and self.labels.ndim == 1:
            # A collate function may have dropped rows.
            return min(len(self.labels), len(self._draw.indices))
        return self._drawn.length(self._draw, None) or (None if self.labels is None else len(self.labels))

    def _take_layers(self) -> list[Tensor]:
        with suppress(LookupError, RuntimeError, TypeError):
            if self._layers is not None and (size := self._size()):
                return self._layers.take(size, self.inputs)
        return []

    def _as_tensor(self, labels: Any) -> Tensor | None:
        names = self._options.class_names
        if isinstance(labels, list | tuple) and all(isinstance(label, str) for label in labels):
            numbers = {str(name): number for number, name in enumerate(names or ())} | {"": NO_LABEL}
            labels = [numbers[label] for label in labels] if numbers.keys() >= set(labels) else None
        with suppress(TypeError, RuntimeError):
            if (labels := as_tensor(labels, "labels")).ndim:
                return labels
        return None


def check_room(first: Scored, layout: Layout, copies: float, remedy: str) -> None:
    """After the first batch: refuse a pass whose rows would not fit in memory so many times."""
    row = sum(values.nbytes for values in (first.scores, first.labels, *first.layers)) / max(len(first.rows), 1)
    check_memory(copies * row * layout.count, f"The audit of {layout.count:,} examples", remedy)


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


def audit_pass(batches: Iterable[Scored], layout: Layout, options: Options, names: Sequence[Any] | None) -> Audit:
    """The audit, in the dataset's order. A row that did not come has no label."""
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        raise ValueError("The loader gave no batch with labels.")
    if first.scores.ndim > 2:
        return _audit_positions(first, batches, layout, options, names)
    batches = [first, *batches]
    places, count, numbers = _places(batches, layout)

    def assembled(parts: Iterable[Tensor], fill: float) -> Tensor:
        """Of a row that came twice, the first visit counts."""
        whole = None
        for rows, part in reversed(list(zip(places, parts, strict=True))):
            whole = part.new_full((count, *part.shape[1:]), fill) if whole is None else whole
            whole[rows] = part
        assert whole is not None
        return whole

    labels = assembled((batch.labels.float() for batch in batches), NO_LABEL)
    if any(
        (labels[rows].nan_to_num() != batch.labels.nan_to_num()).any()
        for rows, batch in zip(places, batches, strict=True)
    ):
        raise ValueError(f"Rows with the same number came with different labels. {PER_RANK}")
    labels = _as_labels(labels)
    outputs = assembled((batch.scores for batch in batches), 1 / first.scores.shape[1])
    has_layers = len({tuple(layer.shape[1] for layer in batch.layers) for batch in batches}) == 1
    layers = (
        [assembled(parts, 0) for parts in zip(*(batch.layers for batch in batches), strict=True)] if has_layers else []
    )
    del batches, first
    ids = numbers if names is None and numbers else row_ids(names, layout.source_rows, count)
    checks = {"verified": options.verified, "reviewed": options.reviewed, "ids": ids}
    if labels.ndim == 2:
        probs = outputs if _are_probabilities(outputs) else outputs.sigmoid()
        return find_label_issues(labels, probs, class_names=options.class_names, **checks)
    given = labels[labels != NO_LABEL]
    if layout.guessed and outputs.shape[1] > 1 and not _predicts_labels(outputs[labels != NO_LABEL], given):
        return find_label_issues(labels, features=outputs, class_names=options.class_names, **checks)
    return audit_trained(labels, _probabilities(outputs), layers, class_names=options.class_names, **checks)


def _audit_positions(
    first: Scored, rest: Iterator[Scored], layout: Layout, options: Options, names: Sequence[Any] | None
) -> Audit:
    raise ValueError("Labels per token or pixel are audited only in a fit.")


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


def _is_whole(labels: Tensor) -> bool:
    return not labels.is_floating_point() or not labels.frac().nan_to_num().any()


def _as_labels(labels: Tensor) -> Tensor:
    """Class numbers, or a 0 or 1 for each tag. A soft label counts as its likeliest class."""
    labels = labels.nan_to_num(NO_LABEL)
    if labels.ndim == 2:
        known = (labels > 0).any(1)
        # Soft labels in half precision sum to 1 only roughly.
        if ((labels[known].sum(1) - 1).abs() < 0.02).all() and (known | (labels < 0).all(1)).all():
            return labels.argmax(1).where(known, NO_LABEL)
    if not _is_whole(labels) and labels[labels != NO_LABEL].clamp(0, 1).ne(labels[labels != NO_LABEL]).any():
        raise ValueError("The labels are not class numbers but measurements, and an audit needs classes or tags.")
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
