"""T by counting the labels of each predicted class's more confident half, whose class is all but certain."""

import torch
from torch import Tensor

from lightning_noisy.estimation import TopPredictions, ramp, smoothed
from lightning_noisy.noise import count_pairs, normalise_rows
from lightning_noisy.selection import small_loss


def counted_transition(top: TopPredictions, num_classes: int) -> Tensor:
    """Pulled towards symmetric noise where counts are thin, so that no entry is zero."""
    predicted = top.predicted
    size = max(len(top.probs), 1)
    class_counts = predicted.bincount(minlength=num_classes)
    anchors = small_loss(-top.confidence, 0.5, predicted)
    transition = normalise_rows(count_pairs(predicted[anchors], top.labels[anchors], num_classes).float())
    anchor_rate = float((class_counts * (1 - transition.diagonal())).sum()) / size
    rate = anchor_rate + _missed_by_anchors(top, anchor_rate, int(top.disagrees.sum()) / size)
    if rate > anchor_rate:
        identity = torch.eye(num_classes, device=transition.device)
        transition = normalise_rows(identity.lerp(transition, rate / anchor_rate).clamp_min(0))
    return smoothed(transition, class_counts, rate)


def _missed_by_anchors(top: TopPredictions, anchor_rate: float, disagreement: float) -> float:
    """Training on a wrong label makes its example less confident, so the anchors hold too few of them.

    A second estimate is the disagreement less the network's own mistakes, which are about as many as its
    low-margin agreements: those under a quarter of the median margin.
    """
    margins = (top.probs[:, 0] / top.probs[:, 1].clamp_min(1e-30)).log()[~top.disagrees]
    if not len(margins) or not disagreement:
        return 0.0
    # A robust method's predictions are more confident than the noisy labels warrant, so the cutoff is higher.
    cutoff = 0.25 + 0.2 * ramp(float(top.confidence.mean()) - (1 - disagreement), 0.04, 0.12)
    second = disagreement - int((margins < cutoff * margins.median()).sum()) / len(top.probs)
    # It counts only where noise explains much of the disagreement.
    return ramp(anchor_rate / disagreement, 0.35, 0.5) * max(second - anchor_rate, 0.0)
