"""Whether a picture is the one that the network saw, and how that one was flipped or turned."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The correlation of the edges at which two pictures are the same. It allows for resampling and for changes of colour.
_SAME = 0.8
_LEAST_SIDE = 8


class Turn(NamedTuple):
    """One of the eight flips and quarter turns of the last two dimensions."""

    transposed: bool = False
    flipped: tuple[int, ...] = ()

    def apply(self, grid: Tensor) -> Tensor:
        return (grid.mT if self.transposed else grid).flip(self.flipped)


def find_turn(seen: Tensor, original: Tensor) -> Turn | None:
    """The turn that lays ``seen`` over ``original``, each ``[channels, H, W]`` at its own size.

    ``None`` if no turn does, as after a crop; or if several do, as for a symmetrical picture.
    """
    if min(*seen.shape[1:], *original.shape[1:]) < _LEAST_SIDE:
        return None
    seen, original = (picture.float().mean(0) for picture in (seen, original))
    # The network's copy was sampled from the original itself, or from a smoothly resized one.
    resized = {
        size: [F.interpolate(original[None, None], size, mode=mode)[0, 0] for mode in ("nearest", "area")]
        for size in {tuple(seen.shape), tuple(seen.mT.shape)}
    }
    found = []
    for turn in itertools.starmap(Turn, itertools.product((False, True), ((), (-1,), (-2,), (-2, -1)))):
        turned = turn.apply(seen)
        # Sampling takes each cell's first pixel, which in a flipped picture is its last.
        flipped = F.interpolate(original.flip(turn.flipped)[None, None], turned.shape)[0, 0].flip(turn.flipped)
        copies = [*resized[tuple(turned.shape)], flipped]
        likeness, copy = max(((_likeness(turned, copy), copy) for copy in copies), key=lambda pair: pair[0])
        found.append((likeness, copy, turn))
    (best, copy, turn), (second, *_) = sorted(found, key=lambda match: -match[0])[:2]
    if best < _SAME or 1 - second <= 2 * (1 - best) + 1e-3:
        return None
    # A smooth picture is much like itself shifted, so the match must be at its best with no shift.
    turned = turn.apply(seen)
    pairs = [(a[1:], b[:-1]) for a, b in ((turned, copy), (copy, turned), (turned.T, copy.T), (copy.T, turned.T))]
    return turn if all(_likeness(*pair) < best for pair in pairs) else None


def _likeness(first: Tensor, second: Tensor) -> float:
    """The correlation of the differences between neighbouring pixels."""
    edges = [torch.cat([picture.diff(dim=dim).flatten() for dim in (0, 1)]) for picture in (first, second)]
    return float(F.cosine_similarity(edges[0] - edges[0].mean(), edges[1] - edges[1].mean(), dim=0))
