"""The majority vote, and what it takes to overrule it."""

import numpy as np
import torch
from torch import Tensor

from lightning_noisy.posterior._answers import Answers, Model, log_odds, support_of

# The log odds by which a class must lead the majority's label to replace it. Smaller leads come as easily from a
# model's wrong assumptions.
_CLEAR_LEAD = 0.6
# Annotators agree beyond chance past this many standard errors.
_BEYOND_CHANCE = 3
# In a larger crowd the test is not made, since chance alone would pass it.
_SMALL_CROWD = 16


def count_votes(answers: Answers, truth: np.ndarray) -> Model:
    """The posterior is each class's share of the item's votes."""
    votes = np.bincount(answers.cell)
    shares = answers.label_shares()
    floor = 1e-4 / answers.num_classes
    others = answers.counts[answers.item] - 1
    agreeing = (votes[answers.cell] - 1 + shares[answers.label]) / (others + 1)
    support = support_of(answers, log_odds(agreeing), shares, truth)
    return Model(answers.by_cell(np.log1p(votes / floor)), -np.log(shares), shares, support)


def rests_on_a_pair(answers: Answers) -> bool:
    """Whether at most two annotators agree with anyone beyond chance. They may be right, or only guess alike."""
    worker, label, workers, count = answers.worker, answers.label, answers.num_workers, answers.num_classes
    if workers > _SMALL_CROWD:
        return False
    given = np.bincount(worker * count + label, minlength=workers * count).reshape(workers, count)
    by_others = given.sum(0) - given + 1e-9
    chance = (by_others / by_others.sum(1, keepdims=True))[worker, label]
    met = answers.counts[answers.item] - 1
    excess = np.abs(np.bincount(worker, np.bincount(answers.cell)[answers.cell] - 1 - met * chance))
    variance = np.bincount(worker, met * chance * (1 - chance))
    rest = excess.argsort()[:-2]
    return bool(excess[rest].sum() <= _BEYOND_CHANCE * np.sqrt(variance[rest].sum()))


def held_to_majority(logits: Tensor, voted: Tensor, labels: Tensor, second: Tensor, doubt: float) -> Tensor:
    """``[B, C]`` logits in which the most ``voted`` classes come first, level, unless the likeliest clearly leads them.

    Its lead is the lesser of those in ``logits`` and in ``second``, which lowers it by ``doubt`` at most.
    """
    most, best = logits.max(1, keepdim=True)
    behind = most - logits
    kept = voted & ((second.gather(1, best) - second).clamp(behind - doubt, behind) <= _CLEAR_LEAD)
    count = kept.sum(1, keepdim=True)
    level = (-behind).where(kept, -torch.inf).logsumexp(1, keepdim=True) - count.log()
    # A tiny offset breaks the tie between the level classes: the majority's label first, and then the likelier.
    order = 2 * (labels[:, None] == torch.arange(logits.shape[1])) + (-behind).exp()
    return torch.where(kept, level + 1e-5 * order, (-behind).minimum(level - 1e-3)).where(count > 0, -behind)
