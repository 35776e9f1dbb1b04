"""The parts that a part holds, and their keys in checkpoints."""

from torch import nn

from lightning_noisy.core._bookkeeping import ATTRIBUTE, bookkeeping
from lightning_noisy.core._containers import Found, find_nested
from lightning_noisy.core._part import Part, saved_attributes

# Begins the key of a part that was given none, followed by the name of its attribute.
_UNDECLARED = "self."


def places_of(owner: Part) -> dict[str, Found]:
    """Every part that ``owner`` holds directly, in use or not, by its key."""
    places: dict[str, Found] = {}
    unnamed = []
    skipped = {ATTRIBUTE, "_memory", *saved_attributes(owner).values()}
    for name, value in vars(owner).items():
        for found in () if name in skipped else find_nested(value, Part):
            # A LightningModule that a callback refers to is not the callback's state.
            if found.item is owner or isinstance(found.item, nn.Module):
                continue
            if None in found.path:
                unnamed.append((name, found.item))
                continue
            key = ".".join([bookkeeping(found.item).key or _UNDECLARED + name, *map(str, found.path)])
            if places.setdefault(key, found) is not found:
                raise ValueError(f"Two parts of {type(owner).__name__} share a key: {key!r}.")
    for name, part in unnamed:
        if not any(found.item is part for found in places.values()):
            raise TypeError(
                f"{type(owner).__name__}.{name} holds a {type(part).__name__} that a checkpoint could not name. "
                "Keep parts in lists, tuples or dicts whose keys are strings or numbers, not in sets."
            )
    return places


def parts_of(owner: Part, unused: bool = False) -> dict[str, Part]:
    """Those that it holds directly. Parts for the other kind of label are left out, unless ``unused``."""
    held = {key: found.item for key, found in places_of(owner).items()}
    in_use = (None, owner.per_position)
    return {key: part for key, part in held.items() if unused or bookkeeping(part).for_positions in in_use}


def walk(root: Part, unused: bool = False, owners: tuple[Part, ...] = ()) -> list[Part]:
    """A part and all that it holds at any depth, each once, owners first."""
    if any(root is owner for owner in owners):
        raise ValueError(
            f"{type(root).__name__} and {type(owners[-1]).__name__} hold each other, so neither can be saved. "
            "Refer to an owner through weakref.ref, or pass what is needed as an argument."
        )
    found = [root]
    for part in parts_of(root, unused).values():
        found += walk(part, unused, (*owners, root))
    return list(dict.fromkeys(found))


def set_per_position(root: Part, per_position: bool) -> None:
    """Say whether the labels belong to tokens or pixels, which decides the parts that are in use."""
    for part in walk(root, unused=True):
        bookkeeping(part).per_position = per_position
