"""Losses of a real score for a yes-or-no label, and their corrections for flipped labels.

Every correction is a pair of weights on the two losses that a score could have, as a positive and as a negative.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, as_tensor, check_choice
from lightning_noisy.losses._base import full_precision

Margin = str | Callable[[Tensor], Tensor]
Pair = tuple[Tensor, Tensor]

_MARGINS: dict[str, Callable[[Tensor], Tensor]] = {
    "logistic": lambda margin: F.softplus(-margin),
    "hinge": lambda margin: (1 - margin).relu(),
    "least-squares": lambda margin: (1 - margin).square(),
    "modified-least-squares": lambda margin: (1 - margin).relu().square(),
    # Its tangent from -30 on, so that it cannot overflow.
    "exponential": lambda margin: (-margin.clamp_min(-30)).exp() * (1 + (-30 - margin).relu()),
}
SURROGATES = tuple(_MARGINS)


def margin_loss(scores: Tensor, target: Tensor, *, loss: Margin = "logistic") -> Tensor:
    """The loss of each score, as a function of the margin ``v = y * score`` with ``y = ±1``.

    Args:
        scores: Of any shape, such as ``[B]`` or ``[B, labels]``. A score of 0 or more predicts a positive.
        target: Of the same shape: 1 for a positive, 0 or -1 for a negative, ``-100`` for no label (no loss).
        loss: ``"logistic"``, ``"hinge"``, ``"least-squares"``, ``"modified-least-squares"``, ``"exponential"``,
            ``"zero-one"`` (which has no gradient), or a function of the margin.

    >>> margin_loss(torch.tensor([0.5, 0.5]), torch.tensor([1, 0]), loss="hinge").tolist()
    [0.5, 1.5]
    """
    scores, given = _read(scores, target)
    return _combine(scores, target, (given, 1 - given), loss)


def unbiased_loss(
    scores: Tensor, target: Tensor, positive_rate: Any, negative_rate: Any, *, loss: Margin = "logistic"
) -> Tensor:
    """A loss whose expectation over the flips is the clean loss (Natarajan et al., 2013).

    It can be negative and unbounded below, so a flexible model needs weight decay or early stopping.
    Over ``"zero-one"`` its mean estimates the clean error rate from noisy labels.

    Args:
        scores: See :func:`margin_loss`.
        target: The noisy labels.
        positive_rate: The share of true positives labelled negative: a number, or anything that broadcasts
            against ``scores``, such as one per label. Rates held on a GPU are not checked.
        negative_rate: The share of true negatives labelled positive. The two must sum to less than 1.
        loss: See :func:`margin_loss`.

    >>> unbiased_loss(torch.tensor([0.5, 0.5]), torch.tensor([1, 0]), 0.3, 0.1)
    tensor([0.2241, 1.0574])
    """
    scores, given = _read(scores, target)
    return _combine(scores, target, unbiased_weights(given, *_rates(positive_rate, negative_rate, scores)), loss)


def cost_weighted_loss(
    scores: Tensor,
    target: Tensor,
    positive_rate: Any = 0.0,
    negative_rate: Any = 0.0,
    *,
    alpha: Any = None,
    loss: Margin = "logistic",
) -> Tensor:
    """Label-dependent costs: ``1 - alpha`` on labelled positives and ``alpha`` on the rest (Natarajan et al., 2013).

    A convex loss stays convex, and its minimiser has the clean Bayes sign. The scores are not clean log-odds.

    Args:
        scores: See :func:`margin_loss`.
        target: The noisy labels.
        positive_rate: See :func:`unbiased_loss`.
        negative_rate: See :func:`unbiased_loss`.
        alpha: In place of the rates, which give ``(1 - positive_rate + negative_rate) / 2``.
        loss: See :func:`margin_loss`.
    """
    scores, given = _read(scores, target)
    if alpha is not None:
        if not all(isinstance(rate, int | float) and rate == 0 for rate in (positive_rate, negative_rate)):
            raise ValueError("alpha stands in for positive_rate and negative_rate; give either it or them.")
        rate_difference = 2 * as_tensor(alpha, "alpha") - 1
        if rate_difference.is_cpu and not (rate_difference.abs() < 1).all():
            raise ValueError(f"alpha must be above 0 and below 1, got {alpha!r:.80}.")
        positive_rate, negative_rate = (-rate_difference).clamp_min(0), rate_difference.clamp_min(0)
    positive, negative = _rates(positive_rate, negative_rate, scores)
    return _combine(scores, target, cost_weights(given, (1 - positive + negative) / 2), loss)


def binary_reweighted_loss(
    scores: Tensor,
    target: Tensor,
    positive_rate: Any,
    negative_rate: Any,
    *,
    noisy_probs: Tensor | None = None,
    loss: Margin = "logistic",
) -> Tensor:
    """The loss times the label's clean probability over its noisy one (Liu and Tao, 2016).

    Args:
        scores: See :func:`margin_loss`.
        target: The noisy labels.
        positive_rate: See :func:`unbiased_loss`.
        negative_rate: See :func:`unbiased_loss`.
        noisy_probs: Another model's probability that each label reads positive. By default the clean
            probability is read off the scores themselves. The weight carries no gradient.
        loss: See :func:`margin_loss`.
    """
    scores, given = _read(scores, target)
    positive, negative = _rates(positive_rate, negative_rate, scores)
    if noisy_probs is None:
        clean = log_odds(scores, loss).sigmoid()
    else:
        clean = (noisy_probs - negative) / (1 - positive - negative)
    return _combine(scores, target, importance_weights(given, positive, negative, clean.detach().clamp(0, 1)), loss)


def non_negative_risk(
    scores: Tensor, target: Tensor, positive_rate: Any, negative_rate: Any, *, loss: Margin = "logistic"
) -> Tensor:
    """The mean of :func:`unbiased_loss`, with each class's part held at 0 or more (after Kiryo et al., 2017).

    This gives up unbiasedness, and in return is bounded below. It takes the same arguments, with scores of shape
    ``[B]`` or ``[B, labels]``, and returns one number: the sum over the labels.
    """
    scores, given = _read(scores, target)
    weights = unbiased_weights(given, *_rates(positive_rate, negative_rate, scores))
    known = target.long() != NO_LABEL
    parts = torch.where(known, torch.stack(weights) * torch.stack(both_losses(scores, loss)), 0)
    return parts.sum(1).relu().sum() / known.reshape(len(known), -1).any(1).sum().clamp_min(1)


def log_odds(scores: Tensor, loss: Margin) -> Tensor:
    """The log-odds at which a score is the best one. The hinge has no such link, and borrows that of least squares."""
    if loss in ("least-squares", "modified-least-squares", "hinge"):
        return ((scores + 1) / 2).logit(1e-3)
    return 2 * scores if loss == "exponential" else scores


def both_losses(scores: Tensor, loss: Margin) -> Pair:
    """What each score costs if the label is positive, and if it is negative."""
    if loss == "zero-one":
        return (scores < 0).to(scores.dtype), (scores >= 0).to(scores.dtype)
    function = loss if callable(loss) else _MARGINS[check_choice(loss, "loss", (*SURROGATES, "zero-one"))]
    return function(scores), function(-scores)


def unbiased_weights(given: Tensor, positive: Tensor, negative: Tensor) -> Pair:
    """On a score's loss as a positive, and as a negative. The first has the clean label for its expectation."""
    clean = (given - negative) / (1 - positive - negative)
    return clean, 1 - clean


def cost_weights(given: Tensor, alpha: Tensor) -> Pair:
    """The two weights of :func:`cost_weighted_loss`."""
    return given * (1 - alpha), (1 - given) * alpha


def importance_weights(given: Tensor, positive: Tensor, negative: Tensor, clean: Tensor) -> Pair:
    """The two weights of :func:`binary_reweighted_loss`, given the clean probability of a positive."""
    noisy_positive = (1 - positive) * clean + negative * (1 - clean)
    noisy_negative = positive * clean + (1 - negative) * (1 - clean)
    # Where a label cannot be wrong the ratio is a constant, also in the limit of 0 over 0.
    return (
        given * torch.where(negative > 0, clean / noisy_positive, 1 / (1 - positive)),
        (1 - given) * torch.where(positive > 0, (1 - clean) / noisy_negative, 1 / (1 - negative)),
    )


def _read(scores: Tensor, target: Tensor) -> Pair:
    if scores.shape != target.shape:
        raise ValueError(
            f"scores {tuple(scores.shape)} and target {tuple(target.shape)} must have the same shape. "
            "Turn two logits into a score with logits[:, 1] - logits[:, 0], and one column with scores[:, 0]."
        )
    scores = full_precision(scores)
    return scores, (target > 0).to(scores.dtype)


def _rates(positive_rate: Any, negative_rate: Any, like: Tensor) -> Pair:
    positive, negative = as_tensor(positive_rate, "positive_rate"), as_tensor(negative_rate, "negative_rate")
    on_cpu = positive.is_cpu and negative.is_cpu
    if on_cpu and not ((positive >= 0) & (negative >= 0) & (positive + negative < 1)).all():
        raise ValueError(
            "positive_rate and negative_rate must be at least 0 and sum to less than 1, "
            f"got {positive_rate!r:.80} and {negative_rate!r:.80}."
        )
    return positive.to(like, non_blocking=like.is_cuda), negative.to(like, non_blocking=like.is_cuda)


def _combine(scores: Tensor, target: Tensor, weights: Pair, loss: Margin) -> Tensor:
    as_positive, as_negative = both_losses(scores, loss)
    return torch.where(target.long() != NO_LABEL, weights[0] * as_positive + weights[1] * as_negative, 0)
