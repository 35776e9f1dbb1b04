"""Losses corrected by a transition matrix."""

import warnings
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_range
from lightning_noisy.losses._base import ExampleLoss, full_precision, pick
from lightning_noisy.noise import check_transition

#: Past this condition number, sampling error in the labels swamps whatever the inverse corrects.
ILL_CONDITIONED = 100.0
_SINGULAR = 1e7
#: Added to a T that is being learned, it bounds the gradient from a label that T calls impossible.
LEARNED_FLOOR = 1e-4


def forward_corrected_loss(logits: Tensor, target: Tensor, transition: Tensor) -> Tensor:
    """Cross-entropy of the predicted noisy label, ``-log (p @ T)_y`` (Patrini et al., 2017).

    Args:
        logits: ``[B, C]`` clean-class logits.
        target: Noisy class numbers, or ``[B, C]`` probabilities.
        transition: ``T[i, j] = P(noisy = j | clean = i)``. It may be singular, and may carry a gradient.

    >>> transition = torch.tensor([[0.8, 0.2], [0.4, 0.6]])
    >>> forward_corrected_loss(torch.zeros(1, 2), torch.tensor([1]), transition).neg().exp()
    tensor([0.4000])
    """
    log_probs, transition = _prepare(logits, transition)
    if target.ndim == 2:
        return -(target * _product(log_probs.exp(), transition).clamp_min(1e-30).log()).sum(1)
    known = target != NO_LABEL
    return torch.where(known, forward_loss(log_probs, transition.T[target * known]), 0)


def backward_corrected_loss(
    logits: Tensor, target: Tensor, transition: Tensor, *, loss: ExampleLoss | None = None, mixing: float = 0.0
) -> Tensor:
    """``(T⁻¹ ℓ)_y``, whose mean over noisy labels is the loss on the clean one (Patrini et al., 2017).

    It can be negative, and a flexible network can drive it down without limit. Every call checks and inverts
    ``transition``; ``LossCorrectionCallback`` does so only once.

    Args:
        logits: ``[B, C]`` clean-class logits.
        target: Noisy class numbers, or ``[B, C]`` probabilities.
        transition: ``T[i, j] = P(noisy = j | clean = i)``. It must be invertible.
        loss: ℓ, any :class:`ExampleLoss`. Default: cross-entropy.
        mixing: Invert ``(1 - mixing) * T + mixing * I`` instead, which trades bias for variance.
    """
    log_probs, _ = _prepare(logits, transition)
    table = -log_probs if loss is None else loss.per_label(log_probs)
    return (backward_weights(target, invert_transition(transition, mixing).to(table)) * table).sum(1)


def importance_reweighted_loss(
    logits: Tensor, target: Tensor, transition: Tensor, *, detach_weight: bool = True
) -> Tensor:
    """Cross-entropy times ``p_y / (p @ T)_y``, the ratio of clean to noisy posterior (Liu and Tao, 2016).

    Args:
        logits: ``[B, C]`` clean-class logits.
        target: Noisy class numbers, or ``[B, C]`` probabilities.
        transition: ``T[i, j] = P(noisy = j | clean = i)``.
        detach_weight: Pass ``False`` to learn ``transition``, whose only gradient comes through the ratio.
    """
    log_probs, transition = _prepare(logits, transition)
    if target.ndim == 2:
        weights = log_probs.exp() / _product(log_probs.exp(), transition).clamp_min(1e-8)
        return -(target * (weights.detach() if detach_weight else weights) * log_probs).sum(1)
    known = target != NO_LABEL
    labels = target * known
    return torch.where(known, reweighted_loss(log_probs, labels, transition.T[labels], detach_weight), 0)


def forward_loss(log_probs: Tensor, columns: Tensor) -> Tensor:
    """Forward correction from ``[B, C]`` columns: each example's own ``T[:, y]``."""
    # The floor keeps a learned zero from giving NaN gradients.
    return -(log_probs + (columns + 1e-30).log()).logsumexp(1)


def reweighted_loss(log_probs: Tensor, labels: Tensor, columns: Tensor, detach_weight: bool = True) -> Tensor:
    """Importance reweighting from ``[B, C]`` columns: each example's own ``T[:, y]``."""
    log_clean = pick(log_probs, labels)
    weight = log_clean.exp() / (log_probs.exp() * columns).sum(1).clamp_min(1e-8)
    return -(weight.detach() if detach_weight else weight) * log_clean


def backward_weights(target: Tensor, inverse: Tensor) -> Tensor:
    """``[B, C]``: how much of each class's loss backward correction adds to each example's."""
    if target.ndim == 2:
        return _product(target.to(inverse.dtype), inverse)
    known = target != NO_LABEL
    return inverse[target * known] * known[:, None]


def invert_transition(transition: Any, mixing: float = 0.0) -> Tensor:
    """The inverse of ``(1 - mixing) * T + mixing * I``, in float64 on the CPU."""
    matrix = mix_with_identity(check_transition(transition).cpu(), check_range(mixing, "mixing", 0, 1))
    condition = float(torch.linalg.cond(matrix))
    remedy = "Pass mixing=0.2, say, to move it towards the identity"
    if not condition < _SINGULAR:
        raise ValueError(
            f"transition is singular (condition number {condition:.3g}): its labels cannot tell some classes "
            f"apart, so it has no inverse. {remedy}."
        )
    if condition > ILL_CONDITIONED:
        warnings.warn(
            f"transition is ill-conditioned (condition number {condition:.3g}), so its inverse magnifies "
            f"sampling error. {remedy}.",
            stacklevel=3,
        )
    return torch.linalg.inv(matrix)


def mix_with_identity(transition: Tensor, share: float) -> Tensor:
    """``(1 - share) * T + share * I``."""
    return transition.lerp(torch.eye(len(transition), dtype=transition.dtype, device=transition.device), share)


def _prepare(logits: Tensor, transition: Any) -> tuple[Tensor, Tensor]:
    # Only a tensor's shape is checked: reading its values would make every step wait for the device.
    matrix = transition if isinstance(transition, Tensor) else check_transition(transition)
    if logits.ndim != 2 or matrix.shape != (logits.shape[1],) * 2:
        raise ValueError(
            f"transition has shape {tuple(matrix.shape)} and the logits {tuple(logits.shape)}; "
            "they must be [classes, classes] and [examples, classes]."
        )
    log_probs = full_precision(logits).log_softmax(1)
    return log_probs, matrix.to(log_probs)


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        return rows @ matrix
