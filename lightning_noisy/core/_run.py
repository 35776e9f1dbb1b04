"""The fit in progress, as a method sees it between steps."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_noisy._checks import listed_classes, worded
from lightning_noisy.core._batches import PASS_UNPACK, split_batch
from lightning_noisy.core._bookkeeping import Options, reported_name
from lightning_noisy.core._ids import ExampleIds
from lightning_noisy.core._network import (
    call_network,
    copy_weights,
    evaluating,
    load_weights,
    parameters_of,
    reset_block,
)
from lightning_noisy.core._ranks import Ranks
from lightning_noisy.core._scoring import assemble, batches_to_score
from lightning_noisy.core._task import Task
from lightning_noisy.estimation import lost_classes
from lightning_noisy.losses import full_precision
from lightning_noisy.posterior import Checked, Confusion


@dataclass(eq=False, repr=False)
class Run:
    """What is known about a fit, and what can be done for a method. The training loop keeps it up to date.

    Attributes:
        module: What is being fitted: the LightningModule, or the network of a plain loop.
        task: What a label is.
        device: Where training runs.
        trainer: The Trainer; ``None`` in a plain loop.
        rank: This process's number.
        world_size: The number of processes.
        sharded: Whether each holds only a part of the weights.
        loader: The training loader.
        optimizers: The user's optimisers.
        num_batches: In an epoch, on each process; infinite for a stream with no length.
        accumulation: Batches per optimiser step.
        fast_dev_run: Whether this is a trial of a few batches.
        epoch: The current epoch, from 0.
        batch_index: The current batch within it.
        is_last_batch: Whether it is the epoch's last.
        global_step: Optimiser steps so far.
        planned_epochs: The length that schedules scale to. A resumed fit keeps its first plan.
        planned_steps: The optimiser steps in an epoch of that plan, or 0 if that is unknown.
        num_examples: The length of the training dataset, or 0 if that is unknown.
        num_classes: The width of the logits; on a module that is not ours, 0 before the first step.
        num_tags: If a module that is not ours has yes-or-no labels, how many per example; otherwise 0. Each
            (example, tag) pair is then a row with two classes, and counts in ``num_examples``. Its tag is
            ``id % num_tags``.
        per_position: Whether each token or pixel has a label, and is a row. It is known from the first step on.
        mixed_share: The share of the rows so far that were too mixed, as by mixup, to stand for their examples.
        logits_see_labels: Whether the logits are computed from the labels too, as under ArcFace's margin.
        checked: The ``rows``, ``labels`` and ``verified`` marks of the checked labels, if a method was given any.
        phase_began: The latest epoch at which any attached method began a phase.
        batch_has_labels: Whether the labels that the loss is given can be read from a batch with no ``training_step``.
        predictions_dependent: Set by a method once the predictions are no longer independent evidence about the
            labels: the network is regularised toward them, or has begun to memorise.
        scores_validation: Set by a method that wants ``agreements``.
        corrected_noise: Set by a method that trains the network to predict the true classes under this noise.
        agreements: Since training last started, each validation's agreement with its labels, its epoch and its size.
        owns_weights: Whether the methods may replace the weights. With several heads, only those of the first may.
        max_epochs: The loop's limit, if it has one.
        processes_on_node: How many of the processes share this machine's memory.
        forward_context: Enters the loop's precision, for a forward pass.
        to_device: Moves a batch as the loop does.
        options: The arguments that any one method takes for all, such as ``unpack`` and ``verified``.
        example_ids: Tells which example each row of a batch is.
    """

    module: Any
    task: Task
    device: torch.device
    trainer: Any = None
    rank: int = 0
    world_size: int = 1
    sharded: bool = False
    loader: Any = None
    optimizers: Sequence[Any] = ()
    num_batches: float = 0
    accumulation: int = 1
    fast_dev_run: bool = False
    epoch: int = 0
    batch_index: int = 0
    is_last_batch: bool = False
    global_step: int = 0
    planned_epochs: int = 0
    planned_steps: int = 0
    num_examples: int = 0
    num_classes: int = 0
    phase_began: int = 0
    num_tags: int = 0
    mixed_share: float = 0.0
    logits_see_labels: bool = False
    checked: Checked | None = None
    per_position: bool = False
    batch_has_labels: bool = True
    predictions_dependent: bool = False
    scores_validation: bool = False
    corrected_noise: Confusion | None = None
    agreements: list[tuple[float, int, int]] = field(default_factory=list)
    owns_weights: bool = True
    max_epochs: int | None = None
    processes_on_node: int = 1
    forward_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    to_device: Callable[[Any], Any] = lambda batch: batch
    options: Options = field(default_factory=Options)
    example_ids: ExampleIds = field(default_factory=ExampleIds)

    def __post_init__(self) -> None:
        #: Collectives over the processes.
        self.ranks = Ranks(self.rank, self.world_size, self.device)
        self._logs: dict[str, float] = {}

    @property
    def class_names(self) -> Sequence[str] | None:
        """Those given to any method, or else those of the data module."""
        return self.options.class_names or getattr(getattr(self.trainer, "datamodule", None), "class_names", None)

    @property
    def source_rows(self) -> Tensor | None:
        """If the training dataset is a ``Subset``: the row of the dataset beneath it that each example is."""
        rows = self.example_ids.source_rows
        return None if rows is None else torch.from_numpy(rows)

    def scaled(self, share: float, minimum: int = 1) -> int:
        """A share of the planned epochs."""
        return max(minimum, round(share * self.planned_epochs))

    def log(self, name: str, value: float | Tensor) -> None:
        """Log a value at the end of this epoch. Every rank must log the same names."""
        self._logs[name] = float(value)

    def take_logs(self) -> dict[str, float]:
        """For the training loop: what has been logged since the last call."""
        logs, self._logs = self._logs, {}
        return dict(sorted(logs.items()))

    def warn(self, message: str) -> None:
        """Warn once, not once per rank."""
        if self.rank == 0:
            warnings.warn(message, stacklevel=2)

    def warn_if_too_short(self, method: object, needed: int, purpose: str) -> None:
        """Report a schedule that needs more epochs than the run has."""
        if self.max_epochs is not None and needed > self.max_epochs and not self.fast_dev_run:
            self.warn(
                f"{reported_name(method)} cannot finish its schedule: it needs {needed} epochs {purpose}, and "
                f"this run has {self.max_epochs}. "
                + worded("Raise max_epochs or max_steps, or shorten the schedule.", "Raise --epochs.")
            )

    def warn_if_starving(self, method: object, kept: Tensor, seen: Tensor, remedy: str) -> None:
        """Warn about classes whose share of selected examples is under a fifth of the overall share."""
        if classes := lost_classes(kept, seen, 5 * seen.sum() / kept.sum()):
            self.warn(
                f"{reported_name(method)} is starving class {listed_classes(classes, self.class_names)}: it selects "
                "almost no example with that label, so the model may never predict it. "
                + worded(remedy, "Try --method auto.")
            )

    def predict(
        self, forward_fn: Callable[[Any], Any] | None = None, dataset: Any = None, seed: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Score a dataset in eval mode; return all its logits and labels, in order, on every rank.

        The ranks share the work, and the random state and the weights are left as they were. Rows that
        cannot be identified, as in a stream with no ids, come in the order they arrive.

        Args:
            forward_fn: From a batch's inputs to logits. Default: the module.
            dataset: Default: the training dataset.
            seed: Seeds the dataset's random augmentation.
        """
        if self.per_position:
            raise ValueError("A pass over the data gives a row per example, and these have labels per token or pixel.")
        if not self.batch_has_labels:
            raise ValueError(f"A pass over the data cannot find the labels that training_step makes. {PASS_UNPACK}")
        size = self.num_examples if dataset is None else len(dataset)
        logits, labels, ids = [], [], []
        with _seeded(seed * self.world_size + self.rank), torch.no_grad(), evaluating(self.module):
            for batch, rows in batches_to_score(self.loader, self.num_batches, dataset, self.ranks):
                batch = self.to_device(batch)
                inputs, given = split_batch(batch, self.options.unpack)
                given = self.task.read_labels(given, "The batch's labels")
                logits.append(self.forward(inputs, forward_fn))
                labels.append(given.to(self.device))
                drawn = rows if rows is not None and len(rows) == len(given) else None
                if dataset is None and size:
                    found = self.example_ids.of_scored(batch, len(given), drawn, size, self.device)
                else:
                    found = None if drawn is None else torch.tensor(drawn, device=self.device)
                if found is not None:
                    ids.append(found)
        unnamed = self.ranks.max(torch.tensor(len(logits) - len(ids), device=self.device))
        return assemble(self.ranks, torch.cat(logits), torch.cat(labels), None if unnamed else torch.cat(ids), size)

    def forward(self, inputs: Any, forward_fn: Callable[[Any], Any] | None = None) -> Tensor:
        """Within a step: the logits of other inputs, with their gradient, from a pass in the Trainer's precision.

        Args:
            inputs: Such as another view of ``step.inputs``.
            forward_fn: From those to logits. Default: the module.
        """
        with self.forward_context():
            return full_precision(call_network(forward_fn or self.module, inputs))

    def check_forward(self, forward_fn: Callable[[Any], Any] | None, purpose: str) -> None:
        """In ``setup_run``: refuse a module that :meth:`forward` and :meth:`predict` could not call."""
        if forward_fn is None and getattr(self.module.forward, "__qualname__", "") == "LightningModule.forward":
            raise ValueError(
                f"{purpose}, but {type(self.module).__name__} has no forward. "
                "Pass forward_fn=, a function from inputs to logits."
            )

    def reinitialise(
        self, blocks: Sequence[nn.Module], seed: int, initialiser: Callable[[nn.Module], Any] | None = None
    ) -> None:
        """Give blocks new weights in place, equal on every rank, and clear their optimiser state."""
        self.require_whole_weights()
        with _seeded(seed), torch.no_grad():
            for block in blocks:
                (initialiser or reset_block)(block)
            for parameter in parameters_of(blocks):
                self.ranks.broadcast_(parameter.data)
        self.clear_optimizer_state(parameters_of(blocks))

    def rewind(self, weights: Mapping[str, Tensor]) -> None:
        """Start over from weights saved by :meth:`copy_weights`, with a cleared optimiser."""
        load_weights(self.module, weights)
        self.clear_optimizer_state(self.module.parameters())

    def copy_weights(self) -> dict[str, Tensor]:
        """A copy of the module's parameters and buffers."""
        self.require_whole_weights()
        return copy_weights(self.module)

    def clear_optimizer_state(self, parameters: Iterable[nn.Parameter]) -> None:
        """Forget momentum and the like, as a new optimiser would."""
        for parameter in parameters:
            for optimizer in self.optimizers:
                optimizer.state.pop(parameter, None)

    def require_whole_weights(self) -> None:
        """Refuse a strategy that shards the weights."""
        if self.sharded:
            raise ValueError("Sharded weights cannot be frozen, copied or re-initialised. Use strategy='ddp'.")


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed torch for a block, and then put every global random state back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()), device_type="cuda"):
            torch.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
