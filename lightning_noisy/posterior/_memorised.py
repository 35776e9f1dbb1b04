"""Telling predictions that have memorised the labels, and finding the layers of a network that have not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_noisy.estimation import TopPredictions
from lightning_noisy.posterior._candidates import log_probabilities

# A memorised model still disputes a few labels, such as those of copies that conflict: this many, and this share.
_STUBBORN_ROWS, _STUBBORN_SHARE = 3, 0.001
# Added to a network's probabilities, so that its certainty about a label cannot outweigh all its layers.
_LEAST_PROBABILITY = 0.02


def looks_memorised(top: TopPredictions) -> bool:
    """Whether the predictions dispute under half as many labels as their own doubts foretell.

    On rows that it has not trained on, a model is wrong at least as often as it expects, and wrong labels add to that.
    Clean labels that a model predicts without fail look just the same as memorised ones.
    """
    first, second = top.probs.topk(2).values.T
    doubts = second / (first + second)
    # Label smoothing adds a doubt to every row, which foretells no mistake.
    expected = float((doubts - doubts.median()).clamp_min(0).sum())
    return int(top.disagrees.sum()) <= expected / 2 + _STUBBORN_ROWS + _STUBBORN_SHARE * len(doubts)


def dispute_margin(top: TopPredictions) -> float:
    """The mean lead of the predicted class over the label, times the share of the labels that are not disputed.

    It rises as a network learns the classes, and falls as it memorises: from epoch to epoch, and from layer to layer.
    """
    return float((top.confidence - top.probs[:, 0]).mean()) * (1 - float(top.disagrees.float().mean()))


def layer_weights(probes: Sequence[TopPredictions], num_classes: int, memorised: bool) -> Tensor:
    """How much each layer's probe counts, by its odds of agreeing with a label beyond chance.

    In a network that has ``memorised``, the layers count only until their margin has fallen to half its peak.
    """
    odds = torch.tensor([max(probe.agreement(num_classes).kappa, 1e-3) for probe in probes])
    odds /= torch.stack([probe.disagrees.float().mean() for probe in probes]) + 1 / len(probes[0].probs)
    if not memorised:
        return odds.square() / odds.square().sum()
    margins = torch.tensor([dispute_margin(probe) for probe in probes])
    odds[int((margins >= margins.max() / 2).nonzero()[-1]) + 1 :] = 0
    return odds / odds.sum()


def joined(probes: Sequence[TopPredictions], weights: Tensor, probs: Tensor | None, num_classes: int) -> Tensor:
    """``[n, C]``: the weighted geometric mean of the probes, with which a network's own ``probs`` share equally."""
    scores = torch.zeros(len(probes[0].probs), num_classes)
    for probe, weight in zip(probes, weights.tolist(), strict=True):
        scores.add_(log_probabilities(probe, num_classes), alpha=weight)
    return (scores if probs is None else scores.lerp_((probs + _LEAST_PROBABILITY).log(), 0.5)).softmax(1)
