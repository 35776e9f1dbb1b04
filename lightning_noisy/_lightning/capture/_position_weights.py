"""What the weights that a user's step gives its tokens or pixels by hand stand for."""

import torch
from torch import Tensor

from lightning_noisy._lightning.capture._calls import LossCall
from lightning_noisy.losses import pick


def class_weights_in(weights: Tensor) -> Tensor:
    """``[C]``: the weights of the classes, if each row has just that of its label or none; otherwise ones.

    ``weights`` is ``[rows, C]``, the factor on each ``-log p``.
    """
    row_weights, labels = weights.max(1)
    least, most = (
        row_weights.new_zeros(weights.shape[1]).scatter_reduce_(0, labels, values, how, include_self=False)
        for values, how in ((row_weights.where(row_weights > 0, torch.inf), "amin"), (row_weights, "amax"))
    )
    is_even = (most <= least * 1.001).all()
    return (most / most.where(most > 0, torch.inf).amin()).where(is_even & (most > 0), 1)


def with_easy_pixels(call: LossCall, logits: Tensor, labels: Tensor) -> Tensor:
    """Give back their labels to pixels that have no weight only for being easier than all that have.

    Mining the hardest pixels picks out the wrong labels, so estimates from those alone would be far too high.
    """
    assert call.target is not None
    given = call.target.flatten()
    given, labelled = (given.round().long(), given >= 0) if call.yes_no else (given, given != call.ignore_index)
    losses = -pick(logits.detach().log_softmax(1), given * labelled).view(
        len(call.input) if call.input.ndim > 2 else 1, -1
    )
    kept = (labels >= 0).view_as(losses)
    easiest = losses.where(kept, torch.inf).amin(1)
    left_out = losses.where(labelled.view_as(kept) & ~kept, 0).amax(1)
    return given.where((left_out <= easiest * 1.01 + 1e-6).all() & kept.any() & labelled, labels)
