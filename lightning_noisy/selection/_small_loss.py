"""Small-loss selection and its schedule."""

import torch
from torch import Tensor


def forget_rate(epoch: int, noise_rate: float, ramp_epochs: int) -> float:
    """The share of a batch to drop: 0 at first, ``noise_rate`` from ``ramp_epochs`` on.

    >>> forget_rate(5, 0.4, 10)
    0.2
    """
    return noise_rate * (min(epoch / ramp_epochs, 1.0) if ramp_epochs else 1.0)


def small_loss(losses: Tensor, rate: float | Tensor, groups: Tensor | None = None) -> Tensor:
    """Mark the ``ceil((1 - rate) * m)`` smallest of the ``m`` finite losses; ties go to the earlier.

    Args:
        losses: One per example. An infinite or NaN loss is not a candidate.
        rate: The share to drop. With ``groups``, it may be one share per example, equal within a group.
        groups: Select within each group separately, for instance by label.

    >>> small_loss(torch.tensor([0.1, 0.5, 1.6, 0.9]), 0.5).tolist()
    [True, True, False, False]
    """
    losses = losses.detach().nan_to_num(torch.inf, torch.inf, torch.inf)
    candidate = losses < torch.inf
    order = losses.argsort(stable=True)
    if groups is None:
        rank, size = order.argsort(), candidate.sum()
    else:
        groups = torch.where(candidate, groups, -1)
        ordered, within = groups[order].sort(stable=True)
        first = torch.searchsorted(ordered, groups)
        rank, size = order[within].argsort() - first, torch.searchsorted(ordered, groups, right=True) - first
    # The slack stops a product that is whole on paper, such as (1 - 0.7) * 10, from rounding up.
    return candidate & (rank < (1 - rate) * (1 - 1e-6) * size)


def balancing_weights(counts: Tensor) -> Tensor:
    """Class weights that give each class with examples the same total weight, and 0 to the others.

    >>> balancing_weights(torch.tensor([6, 2, 0]))
    tensor([0.6667, 2.0000, 0.0000])
    """
    present = counts > 0
    return present * counts.sum() / present.sum().clamp_min(1) / counts.clamp_min(1)


def label_margin(scores: Tensor, labels: Tensor) -> Tensor:
    """The label's score less the best other class's: positive where the label is the prediction."""
    label = labels[:, None]
    return scores.gather(1, label)[:, 0] - scores.scatter(1, label, -torch.inf).amax(1)
