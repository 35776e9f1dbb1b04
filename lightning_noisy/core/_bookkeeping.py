"""What the engine records about each part. It is one attribute, so that it takes no names from a user's subclass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from lightning_noisy.core._batches import Unpack
from lightning_noisy.core._ids import IdSource
from lightning_noisy.losses import LossFunction

ATTRIBUTE = "_noisy_bookkeeping"


@dataclass
class Options:
    """Arguments that say how to read the module, its batches and its labels. Given to one method, they serve all."""

    unpack: Unpack | None = None
    logits: str | None = None
    classification_term: LossFunction | None = None
    ids: IdSource | None = None
    num_examples: int | None = None
    verified: Any = None
    reviewed: Any = None
    class_names: Sequence[str] | None = None
    background: int | str | None = None
    missing_rate: tuple[float, ...] | None = None


@dataclass
class Bookkeeping:
    """The engine's record of one part.

    Attributes:
        key: Its key in checkpoints, if it was given one.
        for_positions: Whether it is only for labels per token or pixel, or only for those per example; or ``None``.
        per_position: Whether the fit has labels per token or pixel.
        is_shared: Whether several methods of the last fit held it.
        method_name: That of the method that holds it, for messages.
        first_values: What its saved attributes had been given before any fit or load.
        options: Of a method: those that it was given.
        progress: Of a method: which hooks have run, and on what data. Checkpoints hold it.
        only_head: Of a callback: whether the last fit had no other head with callbacks.
    """

    key: str | None = None
    for_positions: bool | None = None
    per_position: bool = False
    is_shared: bool = False
    method_name: str | None = None
    first_values: dict[str, Any] | None = None
    options: Options = field(default_factory=Options)
    progress: dict[str, Any] = field(default_factory=dict)
    only_head: bool = False


def bookkeeping(part: object) -> Bookkeeping:
    # Made on demand, since a subclass need not call any constructor of ours.
    if ATTRIBUTE not in vars(part):
        vars(part)[ATTRIBUTE] = Bookkeeping()
    return vars(part)[ATTRIBUTE]


def progress_of(method: object) -> dict[str, Any]:
    return bookkeeping(method).progress


def reported_name(part: object) -> str:
    """A part is reported under the name of its method."""
    return getattr(part, ATTRIBUTE, Bookkeeping()).method_name or type(part).__name__


def agreed_options(methods: Sequence[object]) -> Options:
    given = [bookkeeping(method).options for method in methods]
    names = [option.name for option in fields(Options)]
    return Options(**{name: agreed([getattr(options, name) for options in given], name) for name in names})


def agreed(values: list[Any], name: str) -> Any:
    """The one value that the methods were given, or ``None``."""
    given = [value for value in values if value is not None]
    if any(value is not given[0] and value != given[0] for value in given):
        raise ValueError(f"Two methods were given different values of {name}=. Give it to one; all use it.")
    return given[0] if given else None
