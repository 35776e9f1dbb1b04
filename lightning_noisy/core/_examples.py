"""What the examples of a fit are: which loader has them, how many there are, and which of them each row is."""

from typing import Any

import torch

from lightning_noisy.core._bookkeeping import progress_of
from lightning_noisy.core._composition import Composition
from lightning_noisy.core._ids import NEEDS_IDS, PER_RANK, ExampleIds, Rows
from lightning_noisy.core._label_check import LabelCheck
from lightning_noisy.core._loaders import Draw, recording, set_sampler_epoch, take, why_no_ids
from lightning_noisy.core._part import Part
from lightning_noisy.core._run import Run
from lightning_noisy.core._tables import ExampleTable


class Examples:
    """Keeps ``run.loader`` and ``run.num_examples`` up to date, and refuses ids that do not hold.

    Attributes:
        loaders: The training loaders.
        several: Whether they came as a collection, so that a batch has a part from each.
        chosen: Which has the labels; with several, ``None`` until the first step.
        check: From the first step on, if a method keeps state per example.
    """

    def __init__(self, run: Run, composition: Composition) -> None:
        self._run = run
        self._composition = composition
        self._methods = composition.methods
        run.example_ids = self._ids = ExampleIds(composition.options.ids, composition.num_examples)
        self.loaders: list[Any] = []
        self.several = False
        self.chosen: int | None = 0
        self.check: LabelCheck | None = None
        self._prepared = False
        self._draws: list[Draw | None] = []
        self._reads_ids = bool(composition.needs_ids or self._ids.stated)
        self._rows_per_item = 1

    def recording(self, loader: Any, epoch: int) -> Any:
        """The loader to iterate instead of a training loader, so that its rows can be identified."""
        if why_no_ids(loader) is None:
            set_sampler_epoch(loader, epoch)
        return recording(loader, self)

    def use(self, loaders: list[Any], several: bool = False) -> None:
        """Before training starts, and whenever the loaders may have been replaced."""
        if several and not self.several:
            self.chosen = None
        self.loaders = loaders
        self.several = several
        self._run.loader = loaders if self.chosen is None else loaders[self.chosen]

    def start(self) -> None:
        """Restore the saved layout, if any, since a resumed fit may end an epoch before it takes a step."""
        layout = next(
            (progress_of(method)["layout"] for method in self._methods if "layout" in progress_of(method)), None
        )
        if layout is not None and layout[0] < len(self.loaders):
            self.lay_out(*layout)
        else:
            self.count()

    def lay_out(self, chosen: int, nodes: int, tags: int) -> None:
        """For a user's module: its labelled loader, the examples in each item of that, and their tags, if any."""
        if tags > 1 and (other := next((method for method in self._methods if not method.takes_tags), None)):
            raise ValueError(
                f"{type(other).__name__} takes each example to have one class, and these have {tags} yes-or-no labels. "
                "Use RobustTrainingCallback, LabelAuditCallback, ELRCallback or RobustLossCallback; or train with "
                "MultiLabelNoisyClassifier."
            )
        for method in self._methods:
            if method.needs_ids and (earlier := progress_of(method).get("layout", (0, nodes, tags))[1:]) != (
                nodes,
                tags,
            ):
                raise ValueError(
                    f"{type(method).__name__} holds state for {earlier[0] * (earlier[1] or 1):,} labels in each item "
                    f"of the dataset, which now has {nodes * (tags or 1):,}. Start a new fit."
                )
            progress_of(method)["layout"] = (chosen, nodes, tags)
        self.chosen = chosen
        self._rows_per_item = nodes * (tags or 1)
        self._run.num_tags = tags
        self._run.loader = self.loaders[chosen]
        self.count()

    def count(self) -> None:
        run = self._run
        if self.chosen is None:
            run.num_examples = self._composition.num_examples
            return
        count = self._ids.follow(run.loader, run.ranks if self._composition.needs_ids else None)
        for method in self._methods:
            name = type(method).__name__
            earlier = progress_of(method).get("num_examples", count)
            if method.needs_ids and not count:
                raise ValueError(NEEDS_IDS.format(name, why_no_ids(run.loader) or "the training dataset is empty"))
            if method.needs_ids and earlier != count:
                raise ValueError(
                    f"{name} holds state for {earlier:,} examples, but the training dataset has {count:,}. "
                    "Go on with the same dataset, or start a new fit."
                )
            progress_of(method)["num_examples"] = count
        run.num_examples = count * self._rows_per_item

    def prepare(self) -> None:
        """At the first step."""
        self._prepared = True
        # Crops and flips change an example's labels per position, so those cannot show that an id is wrong.
        if owners := [method for method in self._methods if method.needs_ids and not self._run.per_position]:
            earlier = next(
                (progress_of(method)["labels"] for method in owners if "labels" in progress_of(method)), None
            )
            self.check = LabelCheck(self._run.num_examples, earlier, self._run.device)
            for method in owners:
                progress_of(method)["labels"] = self.check.codes

    def begin_step(self) -> None:
        self._draws = [take(loader, self) for loader in self.loaders]

    def end_step(self) -> None:
        self._draws = []

    @property
    def draw(self) -> Draw | None:
        """What the labelled loader's sampler drew for this step."""
        return None if self.chosen is None or not self._draws else self._draws[self.chosen]

    def identify(self, batch: Any, size: int, reason: str | None = None) -> Rows:
        """The ``size`` items of a batch. ``reason`` is for the error if a method needs ids and there are none."""
        count = self._run.num_examples // self._rows_per_item if self._reads_ids else None
        if count and not self._prepared:
            self._ids.note_spare(batch, size, count)
        rows = self._ids.identify(self.draw, batch, size, self._run.device, count)
        if rows.ids is None and self._composition.needs_ids:
            if self.draw is not None and self.draw.collated.shuffled:
                reason = "the collate function changed the order of the rows"
            reason = why_no_ids(self._run.loader) or reason or "the collate function changed the number of rows"
            raise ValueError(NEEDS_IDS.format(self._composition.needs_ids, reason))
        return rows

    def end_epoch(self, parts: list[Part], staged: bool) -> list[Part]:
        """Follow a change of the labels where possible, and return the parts that must then start afresh."""
        run = self._run
        name = self._composition.needs_ids
        if self._reads_ids:
            self._ids.check(run.ranks, run.num_examples // self._rows_per_item)
        if self.check is None:
            return []
        within, between, across = self.check.end(run.ranks)
        if within or across:
            # We can switch to the spare ids only if there are some, and no phase has already used the wrong ones.
            if run.ranks.max(torch.tensor(int(staged or not self._ids.spare), device=run.device)):
                raise ValueError(
                    f"{name} found other labels under the same ids on different ranks. {PER_RANK}"
                    if across
                    else f"{name} must know which example each row is, but {within:,} rows came with another label "
                    "than at their last visit. Either the rows are not those that the sampler drew, as when a dataset "
                    "ignores its index or is rebuilt in another order: then put each example's own number in the "
                    "batch, and pass ids=, its key or position. Or the dataset mixes or alters labels at random, which "
                    "cannot be traced: do that in the collate function or in training_step."
                )
            run.warn(
                f"The rows are not those that the sampler drew. {name} starts afresh, and numbers the examples by the "
                f"batch's {self._ids.spare!r}. Pass ids={self._ids.spare!r} to have that from the first epoch."
            )
            self._ids.adopt_spare()
            self.check.codes.zero_()
            return [part for part in parts if part.depends_on_labels or isinstance(part, ExampleTable)]
        if between:
            run.warn(
                "Some examples have other labels than in the fit that this one continues. The audit and the noise "
                "estimates start afresh with the next epoch; other state per example is kept. A network that has "
                "memorised labels hides their errors, so a new fit gives a better audit."
            )
        return [part for part in parts if between and part.depends_on_labels]
