"""One pass of a trained model over a loader, and what is kept of each batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL, as_tensor
from lightning_noisy._lightning.capture import OutputReader
from lightning_noisy._memory import check_memory
from lightning_noisy.core import (
    NEEDS_IDS,
    PASS_UNPACK,
    Draw,
    ExampleIds,
    LayerReader,
    Options,
    TakesInputsWhole,
    count_examples,
    find_submodule,
    subset_rows,
    try_split,
)
from lightning_noisy.parts import find_picture

_CPU = torch.device("cpu")


class Scored(NamedTuple):
    """What is kept of a batch.

    Attributes:
        scores: This and ``labels`` are those of a :class:`Reading`.
        layers: The rows' activations at several depths.
        rows: Which of the batch's ``size`` rows were scored.
        drawn: Their positions in the dataset, if the sampler tells.
        carried: Their numbers, if the batch has any.
        pictures: Those of masks, for the report.
    """

    scores: Tensor
    labels: Tensor
    layers: list[Tensor]
    size: int
    rows: Tensor
    drawn: Tensor | None
    carried: Tensor | None
    pictures: Tensor | None = None


@dataclass
class Layout:
    """What is known of a pass's rows as a whole.

    Attributes:
        count: The dataset's length, or 0.
        source_rows: For a ``Subset``, the rows of the dataset beneath it.
        stated: Whether the user said where the batches hold ids.
        guessed: Whether nothing but their shape shows that the scores are logits.
        is_gathered: Whether the rows come from several ranks.
    """

    count: int
    source_rows: Sequence[int] | None = field(repr=False)
    stated: bool
    guessed: bool = False
    is_gathered: bool = False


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
        self._layers: LayerReader | None = LayerReader(module, self.layout.count)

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
        batch, draw, inputs = self._batch, self._draw, self.inputs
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
        if scores.ndim == 2:
            _check_labels(labels, scores.shape[1])
            if scores[labels >= 0].isnan().any():
                raise ValueError("The model's outputs hold NaN. Check its weights and inputs, or use full precision.")
            layers = [layer[rows] for layer in self._taken if len(layer) == size]
            return Scored(scores, labels, layers, size, rows, drawn, carried)
        # Tokens and pixels are audited by their scores alone.
        self._layers = None
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        if mask is not None and mask.shape == labels.shape:
            labels = labels.long().where(mask.cpu() != 0, NO_LABEL)
        pictures = find_picture(inputs, tuple(labels.shape)) if labels.ndim > 2 else None
        return Scored(scores, labels, [], size, rows, drawn, carried, None if pictures is None else pictures.cpu())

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


def _is_whole(labels: Tensor) -> bool:
    return not labels.is_floating_point() or not labels.frac().nan_to_num().any()


def _check_labels(labels: Tensor, width: int) -> None:
    if not _is_whole(labels) and ((labels < 0) | (labels > 1))[labels != NO_LABEL].any():
        raise ValueError("The labels are not class numbers but measurements, and an audit needs classes or tags.")
    if (labels >= (limit := max(width, 2) if labels.ndim == 1 else 2)).any():
        raise ValueError(
            f"What was taken for the labels holds {int(labels[labels >= limit][0])}, and the outputs are for "
            f"labels from 0 to {limit - 1}. Number the classes from 0, with {NO_LABEL} for none. {PASS_UNPACK[:-1]}, "
            "if the labels are elsewhere."
        )
