"""The base of everything that keeps state during a fit: its hooks, and how its state is declared."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_noisy._checks import check_choice
from lightning_noisy.core._containers import Found, find_nested

if TYPE_CHECKING:
    from lightning_noisy.core._ranks import Ranks
    from lightning_noisy.core._run import Run
    from lightning_noisy.core._step import Step

#: Begins the key of a part that was given none, followed by the name of its attribute.
UNDECLARED = "self."


@dataclass
class _Declaration:
    key: str
    default: Any

    def __set_name__(self, owner: Any, name: str) -> None:
        owner._declared = vars(owner).get("_declared", {}) | {self.key: name}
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
    _saved_key: str | None = None
    # Whether the engine keeps a single one of this class for all the methods of a fit; and whether it has done so.
    _one_per_fit = _is_shared = False
    # Whether the fit has labels per token or pixel; and the value that it must have for this part to be in use, if any.
    _per_position = False
    _serves_positions: bool | None = None

    @property
    def memory(self) -> dict[str, Any]:
        """Tensors and builtins that go into checkpoints with no declaration. A new fit empties it.

        Keep them equal on every rank.
        """
        return vars(self).setdefault("_memory", {})

    def saved_as(self, key: str) -> Self:
        """Set this part's key in checkpoints, so that the attribute that holds it can be renamed."""
        self._saved_key = key
        return self

    def only_for(self, labels: Literal["examples", "positions"]) -> Self:
        """Use this part only where labels belong to whole examples, or only where they belong to tokens or pixels.

        Otherwise it is not sized, called or saved. Only the first batch shows which it is, so the hooks of a part
        for positions begin with :meth:`begin_steps`.
        """
        self._serves_positions = check_choice(labels, "labels", ("examples", "positions")) == "positions"
        return self

    @property
    def per_position(self) -> bool:
        """Whether the labels belong to tokens or pixels. It is known from the first step on."""
        return self._per_position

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

    def _saved_attributes(self) -> dict[str, str]:
        """The name of each declared attribute, by its key."""
        declared = (vars(base).get("_declared", {}) for base in reversed(type(self).__mro__))
        return {key: name for own in declared for key, name in own.items()}

    def _parts(self) -> dict[str, Part]:
        """Those in use."""
        return {key: own for key, own in self._held().items() if own._serves_positions in (None, self._per_position)}

    def _use_positions(self, per_position: bool) -> None:
        for part in self._walk(all_parts=True):
            part._per_position = per_position

    def _held(self) -> dict[str, Part]:
        return {key: found.item for key, found in self._part_places().items()}

    def _part_places(self) -> dict[str, Found]:
        places: dict[str, Found] = {}
        unnamed = []
        saved_whole = {"_memory", "_given_values", *self._saved_attributes().values()}
        for name, value in vars(self).items():
            for found in () if name in saved_whole else find_nested(value, Part):
                # A LightningModule that a callback refers to is not the callback's state.
                if found.item is self or isinstance(found.item, nn.Module):
                    continue
                if None in found.path:
                    unnamed.append((name, found.item))
                    continue
                key = ".".join([found.item._saved_key or UNDECLARED + name, *map(str, found.path)])
                if places.setdefault(key, found) is not found:
                    raise ValueError(f"Two parts of {type(self).__name__} share a key: {key!r}.")
        for name, part in unnamed:
            if not any(found.item is part for found in places.values()):
                raise TypeError(
                    f"{type(self).__name__}.{name} holds a {type(part).__name__} that a checkpoint could not name. "
                    "Keep parts in lists, tuples or dicts whose keys are strings or numbers, not in sets."
                )
        return places

    def _walk(self, owners: tuple[Part, ...] = (), all_parts: bool = False) -> list[Part]:
        """This part and all that it holds, each once, owners first."""
        if any(self is owner for owner in owners):
            raise ValueError(
                f"{type(self).__name__} and {type(owners[-1]).__name__} hold each other, so neither can be saved. "
                "Refer to an owner through weakref.ref, or pass what is needed as an argument."
            )
        parts = self._held() if all_parts else self._parts()
        inner = (inner for part in parts.values() for inner in part._walk((*owners, self), all_parts))
        return list(dict.fromkeys([self, *inner]))

    def _reset(self) -> None:
        """Forget an earlier fit."""
        self.memory.clear()
        first = self._first_values()
        for name in self._saved_attributes().values():
            vars(self).pop(name, None)
        vars(self).update(copy.deepcopy(first))

    def _first_values(self) -> dict[str, Any]:
        """What the declared attributes had been given when this was first called, before any fit or load."""
        if "_given_values" not in (own := vars(self)):
            own["_given_values"] = copy.deepcopy({n: own[n] for n in self._saved_attributes().values() if n in own})
        return own["_given_values"]

    def _move(self, device: torch.device) -> None:
        self.memory.update(_moved(self.memory, device))
        for name in self._saved_attributes().values():
            setattr(self, name, _moved(getattr(self, name), device))

    def _seniority(self) -> tuple[int, ...]:
        """Of several that are to become one, the greatest is kept."""
        return ()

    def _bytes_needed(self, num_examples: int, num_classes: int) -> int:
        """What :meth:`_allocate` is about to take."""
        return 0

    def _allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        """Size the state, before the first step of a new or resumed fit."""

    def _leave_step(self) -> None:
        """Undo what :meth:`begin_step` did to the module, also after a fault."""

    def _flush(self) -> None:
        """Process buffered steps, before any state is merged."""

    def _merge(self, ranks: Ranks) -> None:
        """Combine this rank's state with the others'."""


def _moved(value: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
