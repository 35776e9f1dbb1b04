"""Losses for any training loop: ``loss(logits, target)`` gives one value per example.

A target is a vector of class numbers, where ``-100`` means "no label" and costs nothing, or a
matrix of class probabilities. Arithmetic is in at least float32.

For yes-or-no labels, :func:`margin_loss` and its corrections give one value per score.
"""

from lightning_noisy.losses._base import (
    CrossEntropyLoss,
    ExampleLoss,
    LossFunction,
    as_distribution,
    full_precision,
    pick,
)
from lightning_noisy.losses._correction import (
    ILL_CONDITIONED,
    LEARNED_FLOOR,
    backward_corrected_loss,
    backward_weights,
    forward_corrected_loss,
    forward_loss,
    importance_reweighted_loss,
    invert_transition,
    mix_with_identity,
    reweighted_loss,
)
from lightning_noisy.losses._margin import (
    SURROGATES,
    binary_reweighted_loss,
    both_losses,
    cost_weighted_loss,
    cost_weights,
    importance_weights,
    log_odds,
    margin_loss,
    non_negative_risk,
    unbiased_loss,
    unbiased_weights,
)
from lightning_noisy.losses._penalties import elr_penalty, elr_update, prior_penalty
from lightning_noisy.losses._robust import (
    GCELoss,
    HardBootstrapLoss,
    LabelSmoothingLoss,
    MAELoss,
    NCERCELoss,
    SCELoss,
    SoftBootstrapLoss,
    entropy,
)

__all__ = [
    "CrossEntropyLoss",
    "ExampleLoss",
    "GCELoss",
    "HardBootstrapLoss",
    "LabelSmoothingLoss",
    "LossFunction",
    "MAELoss",
    "NCERCELoss",
    "SCELoss",
    "SoftBootstrapLoss",
    "as_distribution",
    "backward_corrected_loss",
    "binary_reweighted_loss",
    "cost_weighted_loss",
    "elr_penalty",
    "elr_update",
    "entropy",
    "forward_corrected_loss",
    "full_precision",
    "importance_reweighted_loss",
    "margin_loss",
    "non_negative_risk",
    "pick",
    "prior_penalty",
    "unbiased_loss",
]
