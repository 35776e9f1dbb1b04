"""How suspect each label is: the odds against it under the posterior."""

import torch
from torch import Tensor

from lightning_noisy.posterior._evidence import Evidence
from lightning_noisy.posterior._posterior import NoiseModel


def score_labels(evidence: Evidence, noise: NoiseModel) -> tuple[Tensor, Tensor, Tensor]:
    """On the CPU: how suspect each label is, the likeliest other class, and the chance that the best guess is wrong.

    The disputes that T does not explain may be wrong labels of a kind that it cannot describe. They are added to it as
    symmetric noise, so the less certain T is, the more the order is that of the label's plain probability.
    """
    size, count = len(evidence.network.probs), evidence.num_classes
    # The last row is for the classes that are not candidates.
    transition = torch.cat([noise.transition.cpu(), torch.full((1, count), noise.rate / (count - 1))])
    transition = transition.add_(doubt_of(noise)).log_()
    scores, others = torch.empty(size), torch.empty(size, dtype=torch.long)
    doubts = torch.empty(size, dtype=torch.float16)
    for rows, part in evidence.chunks():
        joint = part.logits(noise.weights, noise.bias).add_(transition.take(part.classes * count + part.classes[0]))
        scores[rows] = suspicion(joint[1:].logsumexp(0) - joint[0])
        others[rows] = part.classes[1:].gather(0, joint[1:-1].max(0).indices[None])[0]
        doubts[rows] = 1 - joint.softmax(0)[:-1].amax(0)
    return scores, others, doubts


def doubt_of(noise: NoiseModel) -> float:
    """What is added to every entry of T, for the disputes that it does not explain."""
    return (noise.model_mistakes + 1 / noise.size) / (len(noise.bias) - 1)


def suspicion(log_odds: Tensor) -> Tensor:
    """From 0 to 1. Unlike a sigmoid, this keeps the surest cases from all rounding to either."""
    return 0.5 + 0.5 * log_odds / (log_odds.abs() + 2)


def chance_wrong(scores: Tensor) -> Tensor:
    """The probability that a :func:`suspicion` stands for."""
    signed = 2 * scores - 1
    return (2 * signed / (1 - signed.abs())).sigmoid()
