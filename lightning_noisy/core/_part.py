"""The base of everything that keeps state during a fit: its hooks, and how its state is declared."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_noisy._checks import check_choice
from lightning_noisy.core._bookkeeping import bookkeeping
from lightning_noisy.core._ranks import Ranks
from lightning_noisy.core._run import Run
from lightning_noisy.core._step import Step


@dataclass
class _Declaration:
    key: str
    default: Any

    def __set_name__(self, owner: Any, name: str) -> None:
        owner.__saved_attributes__ = vars(owner).get("__saved_attributes__", {}) | {self.key: name}
        setattr(owner, name, self.default)


def saved(key: str, default: Any = None) -> Any:
    """Declare, in the body of a class, an attribute that checkpoints hold under ``key``.

    It holds tensors and builtins, equal on every rank. It moves to the training device, and goes back to ``default``,
    or to what the constructor gave it, when a new fit starts. Write ``threshold: float = saved("threshold", 0.5)``.
    """
    if isinstance(default, list | dict | set | Tensor):
        raise TypeError(f"The default of {key!r} would be shared by every instance. Use None or a tuple.")
    return _Declaration(key, default)


class Part:
    """State with hooks. Assigned to an attribute of a method, a part is sized, merged, saved and called for it.

    The attribute may also hold parts in dicts, lists, tuples and dataclasses, nested to any depth.

    Each hook runs once per occasion, also across a resume, on every rank, and on parts before their owner.
    """

    #: Whether this part starts afresh when a fit is continued on other labels.
    depends_on_labels = False

    @property
    def memory(self) -> dict[str, Any]:
        """Tensors and builtins that go into checkpoints with no declaration. A new fit empties it.

        Keep them equal on every rank.
        """
        return vars(self).setdefault("_memory", {})

    def saved_as(self, key: str) -> Self:
        """Set this part's key in checkpoints, so that the attribute that holds it can be renamed."""
        bookkeeping(self).key = key
        return self

    def only_for(self, labels: Literal["examples", "positions"]) -> Self:
        """Use this part only where labels belong to whole examples, or only where they belong to tokens or pixels.

        Otherwise it is not sized, called or saved. Only the first batch shows which it is, so the hooks of a part
        for positions begin with :meth:`begin_steps`.
        """
        bookkeeping(self).for_positions = check_choice(labels, "labels", ("examples", "positions")) == "positions"
        return self

    @property
    def per_position(self) -> bool:
        """Whether the labels belong to tokens or pixels. It is known from the first step on."""
        return bookkeeping(self).per_position

    def restore_parts(self, keys: Collection[str]) -> None:
        """Before a checkpoint is loaded: create any optional part whose key it holds."""

    def setup_run(self, run: Run) -> None:
        """Before any data is read or checkpoint loaded: the place to refuse a module."""

    def begin_training(self, run: Run) -> None:
        """Whenever training starts or resumes."""

    def prepare(self, run: Run) -> None:
        """Before the first step of a new fit, once ``run.num_classes`` is known and tables exist."""

    def begin_steps(self, run: Run) -> None:
        """Before the first step whenever training starts or resumes, and before :meth:`prepare`."""

    def begin_epoch(self, run: Run) -> None:
        """Before an epoch's first step."""

    def begin_step(self, run: Run) -> None:
        """Before a batch's forward pass."""

    def observe(self, step: Step) -> None:
        """Once per batch, before any decision. Update per-example state here."""

    def end_step(self, run: Run) -> None:
        """After a batch's backward pass, and the optimiser's step if one was due."""

    def begin_validation(self, run: Run) -> None:
        """Before each validation within a Trainer's fit."""

    def end_validation(self, run: Run, accuracy: float) -> None:
        """After each validation within the fit of one of this package's modules, with its first loader's accuracy."""

    def end_epoch(self, run: Run) -> None:
        """After an epoch and its validation, with tables and tallies merged across ranks."""

    def end_training(self, run: Run) -> None:
        """When the fit is about to return, for whatever reason training stopped."""


class ManagedPart(Part):
    """A part with hooks for sizing, merging and resetting its state. No method is one, so users keep these names."""

    #: Whether the engine gives all the methods of a fit the same one of this class. It must need no arguments.
    one_per_fit = False

    def reset(self) -> None:
        """Forget an earlier fit. The parts that this one holds are reset separately."""
        _restore_first_values(self)

    def seniority(self) -> tuple[int, ...]:
        """Of several that are :attr:`one_per_fit`, the greatest is kept."""
        return ()

    def bytes_needed(self, num_examples: int, num_classes: int) -> int:
        """What :meth:`allocate` is about to take."""
        return 0

    def allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        """Size the state, before the first step of a new or resumed fit."""

    def leave_step(self) -> None:
        """Undo what :meth:`begin_step` did to the module, also after a fault."""

    def flush(self) -> None:
        """Process buffered steps, before any state is merged."""

    def merge(self, ranks: Ranks) -> None:
        """Combine this rank's state with the others'."""


def saved_attributes(part: Part) -> dict[str, str]:
    """The name of each attribute that was declared with :func:`saved`, by its key."""
    names: dict[str, str] = {}
    for base in reversed(type(part).__mro__):
        names |= vars(base).get("__saved_attributes__", {})
    return names


def first_values(part: Part) -> dict[str, Any]:
    """What the saved attributes had been given when this was first called, before any fit or load."""
    record = bookkeeping(part)
    if record.first_values is None:
        given = {name: vars(part)[name] for name in saved_attributes(part).values() if name in vars(part)}
        record.first_values = copy.deepcopy(given)
    return record.first_values


def reset_part(part: Part) -> None:
    """Forget an earlier fit."""
    if isinstance(part, ManagedPart):
        part.reset()
    else:
        _restore_first_values(part)


def move_part(part: Part, device: torch.device) -> None:
    def moved(value: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)

    part.memory.update(moved(part.memory))
    for name in saved_attributes(part).values():
        setattr(part, name, moved(getattr(part, name)))


def _restore_first_values(part: Part) -> None:
    part.memory.clear()
    first = first_values(part)
    for name in saved_attributes(part).values():
        vars(part).pop(name, None)
    vars(part).update(copy.deepcopy(first))
