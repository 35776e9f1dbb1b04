"""A network cut into consecutive blocks, which are retrained one after another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from lightning_noisy._checks import check_count, check_range
from lightning_noisy.core import Phase, Run, check_resettable, find_submodule, parameters_of

_PREFIX = "block "
# A redrawn block that gets far fewer stays half trained, and the confident set is then chosen by it.
_ENOUGH_STEPS = 100


class ProgressiveBlocks:
    """The block phases of progressive early stopping. Parameters outside every block count as the first's.

    The arguments are those of :class:`PESCallback`.
    """

    def __init__(
        self,
        blocks: Sequence[str | Sequence[str]] | None,
        epochs: Sequence[int] | None,
        lr_scale: float,
        initialiser: Callable[[nn.Module], Any] | None,
    ) -> None:
        if blocks is not None and (isinstance(blocks, str) or len(blocks) < 2 or not all(blocks)):
            raise ValueError(f"blocks must list two or more submodules, such as ['body', 'head']; got {blocks!r}.")
        self._names = blocks and [[block] if isinstance(block, str) else list(block) for block in blocks]
        count = len(blocks) if blocks else 2
        if epochs is not None and (not isinstance(epochs, Sequence) or len(epochs) != count):
            raise ValueError(f"epochs must give a length for each of the {count} blocks, got {epochs!r}.")
        self._epochs = epochs and [check_count(length, "Each of epochs") for length in epochs]
        self._lr_scale = check_range(lr_scale, "lr_scale")
        self._initialiser = initialiser

    def check_early(self, root: nn.Module) -> None:
        """Check the names, unless the module has yet to build its network."""
        if next(root.parameters(), None) is not None:
            self._resolve(root)

    def later(self, root: nn.Module, first: int = 1) -> list[nn.Module]:
        """The submodules of block ``first`` and those after it."""
        return [layer for block in self._resolve(root)[first:] for layer in block]

    def phases(self, run: Run, root: nn.Module) -> list[Phase]:
        """One for each block."""
        count = len(self._resolve(root))
        first = run.scaled(1 / 8)
        enough = math.ceil(_ENOUGH_STEPS / run.planned_steps) if run.planned_steps else 0
        lengths = self._epochs or [first, *[max(run.scaled(1 / 30, 2), min(enough, first))] * (count - 1)]
        phases = [Phase(f"{_PREFIX}1", lengths[0])]
        for index in range(1, count):
            frozen = _outside(root, self.later(root, index))
            phases.append(Phase(f"{_PREFIX}{index + 1}", lengths[index], frozen, self._lr_scale))
        return phases

    def restart(self, run: Run, root: nn.Module, phase: Phase, seed: int) -> None:
        """Re-initialise the blocks that a new phase trains."""
        if phase.name.startswith(_PREFIX) and (index := int(phase.name.removeprefix(_PREFIX)) - 1):
            run.reinitialise(self.later(root, index), seed + index, self._initialiser)

    def _resolve(self, root: nn.Module) -> list[list[nn.Module]]:
        names = self._names or [[], _last_layers(root)]
        blocks = [[find_submodule(root, name, "blocks") for name in block] for block in names]
        owners: dict[nn.Parameter, str] = {}
        for index, block in enumerate(blocks):
            if block and not parameters_of(block):
                raise ValueError(f"Block {names[index]} has no parameters; join it to a neighbouring block.")
            for name, layer in zip(names[index], block, strict=True):
                if shared := next((owners[p] for p in layer.parameters() if p in owners), None):
                    raise ValueError(f"Blocks {shared!r} and {name!r} share parameters; name disjoint submodules.")
                owners.update(dict.fromkeys(layer.parameters(), name))
                if index and self._initialiser is None:
                    check_resettable(layer, name, "Pass initialiser=, or move it to the first block.")
        return blocks


def _last_layers(root: nn.Module) -> list[str]:
    """The last layer with weights in each of the module's networks."""
    names = []
    for network in root.networks() if callable(getattr(type(root), "networks", None)) else [root]:  # type: ignore[operator]
        layers = [layer for layer in network.modules() if list(layer.parameters(recurse=False))]
        if len(layers) < 2:
            raise ValueError("Progressive early stopping needs a network of two or more layers with weights.")
        names.append(next(name for name, layer in root.named_modules() if layer is layers[-1]))
    return names


def _outside(root: nn.Module, kept: list[nn.Module]) -> list[nn.Module | nn.Parameter]:
    """Everything in ``root`` but the given submodules."""
    if root in kept:
        return []
    if not any(layer in kept for layer in root.modules()):
        return [root]
    return [
        *root.parameters(recurse=False),
        *(part for child in root.children() for part in _outside(child, kept)),
    ]
