"""The majority vote, and what it takes to overrule it."""

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.estimation._answers import Answers, Model, log_odds, support_of

# The log odds by which a class must lead the majority's label to replace it. Smaller leads come as easily from a
# model's wrong assumptions.
_CLEAR_LEAD = 0.6
_STEPS = 15


def count_votes(answers: Answers, truth: np.ndarray) -> Model:
    """The posterior is each class's share of the item's votes."""
    votes, shares, floor = np.bincount(answers.cell), answers.label_shares(), 1e-4 / answers.num_classes
    others = answers.counts[answers.item] - 1
    agreeing = (votes[answers.cell] - 1 + shares[answers.label]) / (others + 1)
    support = support_of(answers, log_odds(agreeing), shares, truth)
    return Model(answers.by_cell(np.log1p(votes / floor)), -np.log(shares), shares, support)


def held_to_majority(logits: Tensor, labels: Tensor, second: Tensor, doubt: float) -> Tensor:
    """``[B, C]`` logits in which a class that is not clearly ahead of the row's label stays just behind it.

    A class's lead is the lesser of those in ``logits`` and in ``second``, which lowers it by ``doubt`` at most.
    """
    own = labels.clamp_min(0)[:, None]
    level = logits.gather(1, own)
    lead = (second - second.gather(1, own)).clamp(logits - level - doubt, logits - level)
    held = logits.minimum(level - 1e-3).scatter(1, own, level)
    return logits.where((lead > _CLEAR_LEAD) | (labels == NO_LABEL)[:, None], held)


def bias_toward(prior: Tensor, sizes: Tensor) -> Tensor:
    """What to add to ``[n, C]`` logits so that the classes' probabilities sum to their ``sizes``."""
    bias = torch.zeros_like(prior[0])
    for _ in range(_STEPS):
        bias += (sizes / ((prior + bias).softmax(1).sum(0) + 0.01)).log()
    return bias
