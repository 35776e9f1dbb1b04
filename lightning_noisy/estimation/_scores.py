"""How suspect each label is, and how many to flag. The constants were chosen on the development sets."""

import torch
from torch import Tensor

from lightning_noisy.estimation._noise import NoiseEstimate, ramp
from lightning_noisy.estimation._top_predictions import TopPredictions

_CHUNK = 1 << 15
# The label and the two likeliest other classes: more classes change the ranking very little.
_CLASSES = 3
_TINY = 1e-30


def score_labels(top: TopPredictions, estimate: NoiseEstimate, margins: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return how suspect each label is, from 0 to 1, and the likeliest other class, on the CPU.

    A score blends three log-odds against the label: its posterior under T, its plain probability, and its
    area under the margin (by default, the margin of ``top``). The better T is known, the more it counts.
    """
    size, num_classes = len(top.probs), len(estimate.transition)
    transition = estimate.smoothed_transition.to(top.probs.device, torch.float32).flatten()
    weight = ramp(_anchor_ratio(estimate), 0.2, 0.7)
    scores, others = torch.empty(size), torch.empty(size, dtype=torch.long)
    for start in range(0, size, _CHUNK):
        rows = slice(start, start + _CHUNK)
        classes = top.classes[rows, :_CLASSES].T.contiguous().int()
        noisy = top.probs[rows, :_CLASSES].T.contiguous().float()
        pairs = classes[:, None] * num_classes + classes
        right, first, second = _posterior(noisy, transition.index_select(0, pairs.flatten()).view(pairs.shape))
        margin = _log_ratio(noisy[0], noisy[1]) if margins is None else margins[rows]
        plain = 0.7 * _log_ratio(torch.maximum(1 - noisy[0], noisy[1]), noisy[0]) - 0.3 * margin
        odds = weight * _log_ratio(first + second, right) / 2 + (1 - 0.75 * weight) * plain
        # Unlike a sigmoid, this keeps the surest cases from all rounding to 0 or 1.
        scores[rows] = 0.5 + 0.5 * odds / (odds.abs() + 1)
        others[rows] = torch.where(second > first, classes[2], classes[1])
    return scores, others


def share_of_disputes_to_flag(estimate: NoiseEstimate) -> float:
    """How many labels to flag for each that the model disputes; the other disputes are its own mistakes."""
    anchors, disputed = estimate.anchor_rate, estimate.disagreement
    if disputed <= anchors:
        return 1.0
    # Wrong labels that grow commoner as predictions grow less sure are commoner still beyond the anchors.
    beyond = max(0.5 * anchors / disputed, ramp(anchors - estimate.floor, 0.08, 0.16))
    return max(estimate.rate / disputed, (anchors + beyond * (disputed - anchors)) / disputed, ambiguity(estimate))


def ambiguity(estimate: NoiseEstimate) -> float:
    """From 0 to 1, how far the disputes are confined to examples that the model is unsure of.

    There its own mistakes and those of the labels look alike, so the rate says little and all deserve a look.
    """
    return 1 - ramp(_anchor_ratio(estimate), 0.15, 0.35)


def _anchor_ratio(estimate: NoiseEstimate) -> float:
    """Near 1 if the surest predictions are disputed as often as the rest, as under purely random noise."""
    return estimate.anchor_rate / estimate.disagreement if estimate.disagreement else 1.0


def _posterior(noisy: Tensor, transition: Tensor) -> Tensor:
    """Unnormalised ``P(clean | label)`` from ``[K, B]`` probabilities, the label's first, and their ``[K, K, B]`` T."""
    # The network predicts noisy labels, p @ T. A few EM steps recover the clean p.
    clean = noisy
    for _ in range(3):
        explained = (clean[:, None] * transition).sum(0).clamp_min_(1e-12)
        clean = clean * (transition * (noisy / explained)).sum(1)
    # The second factor sharpens p, undoing the blur of averaging over epochs.
    return clean * noisy * transition[:, 0]


def _log_ratio(above: Tensor, below: Tensor) -> Tensor:
    return (above.clamp_min(_TINY) / below.clamp_min(_TINY)).log_()
