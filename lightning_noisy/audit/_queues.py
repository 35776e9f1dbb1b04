"""The two orders in which to check labels: at random, and by what the model stands to learn."""

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.posterior import Checked

# Held-out rows, which alone can vouch for a model, are drawn at about this multiple of their share.
_HELD_OUT_PACE = 2.25


def spot_check(labels: Tensor, checked: Checked | None, held_out: Tensor | None, seed: int) -> Tensor:
    """Reviewed rows stay in: without them the rest would not be a random sample."""
    turns, open_rows = _uniform(len(labels), seed, 1), labels != NO_LABEL
    if checked is not None:
        open_rows[checked.rows[checked.verified]] = False
    if held_out is not None:
        turns[held_out] /= _HELD_OUT_PACE
    return _in_turn(turns, open_rows)


def worth_reviewing(
    labels: Tensor, doubts: Tensor, checked: Checked | None, held_out: Tensor | None, seed: int
) -> Tensor:
    """Drawn in proportion to the square of the doubt about the class. The most doubtful alone would all be alike."""
    open_rows = labels != NO_LABEL
    for rows in (None if checked is None else checked.rows, held_out):
        if rows is not None:
            open_rows[rows] = False
    return _in_turn(-_uniform(len(labels), seed, 2).log() / (doubts.double().square() + 1e-12), open_rows)


def _uniform(size: int, seed: int, stream: int) -> Tensor:
    # Far from the small seeds with which the data may have been shuffled or corrupted.
    generator = torch.Generator().manual_seed((seed * 7919 + stream * 104_729_003) % (1 << 32))
    return torch.rand(size, generator=generator, dtype=torch.float64)


def _in_turn(turns: Tensor, chosen: Tensor) -> Tensor:
    return chosen.nonzero()[:, 0][turns[chosen].argsort()]
