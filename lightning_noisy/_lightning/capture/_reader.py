"""Which examples the rows of a user's loss are: the batch or part of it, nodes of a graph, or pairs with a tag."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_structure

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._lightning.capture._calls import LossCall
from lightning_noisy._lightning.capture._discovery import Group, rank, scores_labels
from lightning_noisy._lightning.capture._grids import Grids
from lightning_noisy._lightning.capture._mixtures import Mixtures
from lightning_noisy.core import BaseLoss, Batch, Engine, Rows, Step, count_examples, try_split
from lightning_noisy.tasks import BinaryTask


class StepReader:
    """Gives the engine the logits, labels and ids of a loss call.

    Attributes:
        whole: The batch that ``training_step`` got.
        batch: With several loaders, the labelled one's part of it.
        labels: Those of the batch, if they could be found. The call's target may be others.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._examples = engine.examples
        self._run = engine.run
        self._mixtures = Mixtures()
        self._laid_out = self._repeated = False
        self._nodes = 0
        self._grids = Grids()
        self.whole: Any = None
        self.batch: Any = None
        self.labels: Tensor | None = None
        self._inputs: Any = None

    def begin_step(self, batch: Any) -> None:
        self.whole = self.batch = batch
        if self._examples.several and self._run.options.unpack is None:
            parts = self._parts()
            chosen = self._examples.chosen
            labelled = (part for part in parts if isinstance(try_split(part)[1], Tensor))
            self.batch = next(labelled, batch) if chosen is None else parts[chosen]
        self._inputs, labels = try_split(self.batch, self._run.options.unpack)
        self.labels = labels if isinstance(labels, Tensor) else None

    def end_step(self) -> None:
        self.whole = self.batch = self.labels = self._inputs = None

    def end_epoch(self) -> None:
        self._run.mixed_share = self._mixtures.left_out()

    def lay_out(self, group: Group) -> None:
        """In the first step: decide which loader has the labels, and what an example is."""
        if self._laid_out:
            return
        self._laid_out = True
        call = group[0]
        examples = self._examples
        run = self._run
        chosen = 0
        if examples.several:
            parts = self._parts()
            ranks = [(rank(group, part, try_split(part)[1]), part is self.batch) for part in parts]
            chosen = ranks.index(max(ranks))
        if self._lay_out_positions(call, chosen):
            return
        if count_examples(examples.loaders[chosen]) == 1 and not run.example_ids.stated:
            self._nodes = len(call.input) if call.chosen is None or call.chosen.shape is None else call.chosen.shape[0]
        tags = _count_tags(call)
        examples.lay_out(chosen, self._nodes or 1, tags if call.yes_no else 0)
        self.begin_step(self.whole)
        run.batch_has_labels = tags == 1 and scores_labels(call, self.labels)
        self._repeated = run.batch_has_labels and self.labels is not None and self.labels.numel() == len(self.labels)
        if call.yes_no and tags == 1:
            run.task = BinaryTask()

    def _lay_out_positions(self, call: LossCall, chosen: int) -> bool:
        """Whether the call scores tokens or pixels."""
        examples = self._examples
        earlier = self._examples.chosen
        examples.chosen = chosen
        self.begin_step(self.whole)
        # Several views of each example repeat its one label, and a graph's nodes are examples of their own.
        repeats = self.labels is not None and self.labels.numel() == len(self.labels)
        is_plain = (repeats and scores_labels(call, self.labels)) or count_examples(examples.loaders[chosen]) == 1
        positions = None if is_plain and not call.has_grid else self._grids.find(call, self.labels, self._length())
        examples.chosen = earlier
        if positions is None and not call.has_grid:
            return False
        if positions is None:
            raise ValueError(
                f"The loss scores tokens or pixels of shape {tuple(call.input.shape)}, and the sampler drew "
                f"{self._length()} examples. Cut patches in the dataset, so that each is an example; or put the "
                "number of each one's example in the batch, and pass ids=, its key or position."
            )
        if call.yes_no and call.input.shape[1:2] > (1,) and call.input.ndim > 3 and call.source.ndim == call.input.ndim:
            raise ValueError(
                f"The loss scores {call.input.shape[1]} yes-or-no masks for each picture, and the callbacks need one "
                "class for each pixel. If the masks never overlap, score them with cross-entropy and a class for the "
                "background; otherwise give each a head of its own, and callbacks with logits=."
            )
        examples.lay_out(chosen, 1, 0)
        self._engine.use_positions()
        return True

    def check_row_weights(self, weights: Tensor) -> None:
        """In the first step, when no row is yet harder than another: warn if their weights follow their classes."""
        assert self._engine.batch is not None
        labels = self._engine.batch.labels
        usable = (labels >= 0) & (weights.flatten() > 0)
        labels = labels[usable]
        logs = weights.flatten()[usable].float().log()
        counts = labels.bincount()
        means = (torch.zeros_like(counts, dtype=logs.dtype).index_add_(0, labels, logs) / counts)[labels]
        # The classes explain most of the spread, and differ by a factor of two or more.
        if (
            len(labels) > 2 * counts.count_nonzero()
            and means.var() > 0.75 * logs.var()
            and means.max() - means.min() > 0.69
        ):
            self._run.warn(
                "Your loss weights its rows by their class. That shifts the predictions, and the shift is taken for "
                "noise, which can spoil the model. Give the weights to the loss function as weight= or pos_weight=, "
                "whose shift is undone; or pass classification_term=, your loss as a function of (logits, labels), to "
                "have it replaced whole."
            )

    def unmixed_labels(self, group: Group, weights: Tensor, trace: bool = True) -> Tensor:
        """Each row's own label under a soft target. Without ``trace``, a mixture counts as its largest part."""
        call = group[0]
        draw = self._examples.draw
        if self._run.per_position and not call.hard:
            return self._mixtures.labels(weights, None, None, 1)
        unmixed: Any = self.labels
        if draw is not None and self._run.options.unpack is None:
            unmixed = try_split(draw.collated.batch)[1] if draw.collated.labels is None else draw.collated.labels
        usable = trace and call.chosen is None and hasattr(unmixed, "ndim") and not self._run.per_position
        first = call.target if call.hard else None
        tags = (usable and self._run.num_tags) or 1
        return self._mixtures.labels(weights, unmixed if usable else None, first, tags)

    def step(
        self, call: LossCall, logits: Tensor, labels: Tensor, base: BaseLoss, ignore_index: int = NO_LABEL
    ) -> Step:
        if self._run.per_position and (positions := self._grids.find(call, self.labels, self._length())) is not None:
            self._engine.read_positions(self._with_ids, self._inputs, labels.long(), positions)
        else:
            self._engine.batch = Batch(self._inputs, labels.long(), self._rows(call))
        return self._engine.make_step([logits], base, ignore_index, [call.source])

    @property
    def _with_ids(self) -> Any:
        return self.whole if self._run.example_ids.stated else self.batch

    def _length(self) -> int | None:
        return self._run.example_ids.length(self._examples.draw, self._with_ids)

    def _rows(self, call: LossCall) -> Rows:
        """Those of ``call.logits``."""
        device = self._run.device
        tags = self._run.num_tags or 1
        chosen = call.chosen
        batch = self._with_ids
        length = self._nodes or self._length()

        def examples(size: int, reason: str | None = None) -> Rows:
            rows = (
                Rows(torch.arange(size, device=device))
                if size == self._nodes
                else self._examples.identify(batch, size, reason)
            )
            return rows if tags == 1 else rows.split(tags)

        def positions(size: int) -> Tensor:
            return torch.arange(size * tags, device=device).view(size, tags)

        if length and chosen is not None and chosen.shape is not None and chosen.shape[0] == length:
            picked = positions(length)
            for index in chosen.indices:
                picked = picked[index]
            return examples(length).pick(picked.flatten())
        size = call.input.numel() // tags if call.yes_no else len(call.input)
        if not length or size == length:
            return examples(size)
        if self._repeated and size % length == 0:
            return examples(length).pick(positions(length).repeat(size // length, 1).flatten())
        reason = f"the loss scores {size} rows where the sampler drew {length} examples"
        if size > length:
            reason += ". Joined batches are not supported; labels per token or pixel are, if padded"
        else:
            reason += (
                ", as if the collate function changed the number of rows; scoring a batch in several pieces is not "
                "supported"
            )
        return examples(size, reason)

    def _parts(self) -> list[Any]:
        return tree_structure(self._run.trainer.train_dataloader).flatten_up_to(self.whole)


def _count_tags(call: LossCall) -> int:
    """How many yes-or-no labels each example has; 1 for any other loss."""
    if call.yes_no and call.chosen is not None and getattr(call.chosen.indices[0], "ndim", 1) == 2:
        return call.chosen.indices[0].shape[1]
    if call.yes_no and call.source.ndim == 2 and call.source.numel() == call.input.numel():
        return call.source.shape[1]
    return call.input.shape[1] if call.yes_no and call.input.ndim == 2 else 1
