"""The noise in labels per token or pixel, from sums over positions.

A *confusion* is ``[C, C]``: entry ``[i, j]`` sums a power of the predicted probability of class ``i`` over the
positions labelled ``j``. At the first power each column sums to its label's count, and each row, normalised, is the
EM estimate of that row of T. A higher power counts only the surest predictions, which are seldom wrong.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# These were chosen on Wikigold, BC5CDR and CamVid (benchmarks/positions.py).
# Training never takes a class to keep less of its own label than this, nor more of a label to be wrong than this.
_LEAST_KEPT, _MOST_WRONG = 0.25, 0.6
# The mean probability of a label at its own positions, over which it goes from face value to open to doubt.
_LEARNED = (0.1, 0.3)
# The separation over which a class goes from overlapping the others to standing apart.
_SEPARATED = (0.4, 0.7)
# A count of each class is worth this many positions of the rate over all classes.
_POOLED_POSITIONS = 20


class PositionNoise(NamedTuple):
    """``rate`` is the share of labelled positions that are wrong, and ``shares`` are those of the true classes."""

    transition: Tensor
    shares: Tensor
    rate: float

    def missing_rate(self, background: int) -> float:
        """The share of the other classes' positions that are labelled as background."""
        shares = self.shares.clone()
        shares[background] = 0
        return float(shares @ self.transition[:, background] / shares.sum().clamp_min(1e-12))

    def wrong_shares(self) -> Tensor:
        """For each label, the share of its positions that belong to another class."""
        joint = self.shares[:, None] * self.transition
        return torch.where(joint.sum(0) > 0, 1 - joint.diagonal() / joint.sum(0), 0)

    def safe_transition(self, doubted: Tensor) -> Tensor:
        """T, scaled back where it would explain most of a label by other classes, or one that is not ``doubted``."""
        moved = (
            _off_diagonal(self.transition) * doubted * (_MOST_WRONG / self.wrong_shares().clamp_min(1e-12)).clamp_max(1)
        )
        return _with_diagonal(moved)


def recall(confusion: Tensor) -> Tensor:
    """Each label's mean probability at its own positions, from a confusion at the first power."""
    return confusion.diagonal() / confusion.sum(0).clamp_min(1e-12)


def separation(confusion: Tensor) -> Tensor:
    """Youden's J: :func:`recall`, less the class's mean probability elsewhere. Predicting more does not raise it."""
    elsewhere = (confusion.sum(1) - confusion.diagonal()) / (confusion.sum() - confusion.sum(0)).clamp_min(1e-12)
    return recall(confusion) - elsewhere


def sureness(separations: Tensor) -> Tensor:
    """From 0, where classes overlap so much that sharpening would run away with one, to 1."""
    return _ramp(separations, *_SEPARATED)


def learned(confusion: Tensor) -> Tensor:
    """For each class, from 0 to 1."""
    return _ramp(recall(confusion), *_LEARNED)


def working_transition(confusion: Tensor, shares: Tensor) -> Tensor:
    """The EM estimate of T, limited so that training by it cannot lose a class. ``shares`` are those of the labels."""
    moved = _off_diagonal(confusion / confusion.sum(1, keepdim=True).clamp_min(1e-12))
    wrong = moved.sum(1, keepdim=True)
    # Correction moves a class's threshold to half of what it keeps, and the best for its F1 or IoU is half that F1
    # (Lipton et al., 2014). So with this floor, the network's own mistakes cannot push the threshold too far.
    f1 = 2 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1)).clamp_min(1e-12)
    kept = (1 - wrong).maximum(f1[:, None]).clamp_min(_LEAST_KEPT)
    moved = moved * (1 - kept) / wrong.clamp_min(1e-12)
    # One pixel in a hundred of a large class may be all the pixels of a small one.
    taken = (shares[:, None] / kept * moved).sum(0)
    moved = moved * (_MOST_WRONG * shares / taken.clamp_min(1e-12)).clamp_max(1) * learned(confusion)
    return _with_diagonal(moved)


def position_targets(
    logits: Tensor, labels: Tensor, transition: Tensor, small: Tensor, sharpening: Tensor, in_sequences: bool
) -> Tensor:
    """The posterior ``q ∝ p · T[:, label]`` of each row, sharpened by an amount from 0 to 1.

    Training on the posterior is forward correction, under which a network still memorises in the end. Sharpening
    pushes a disputed position to the other class, where it stays.

    - Under the label of a large class, the odds of any class that already leads it are squared.
    - Under that of a ``small`` class, the posterior is squared. In sequences only ``p`` is, or a wrong type or a span
      drawn too long would never be overruled; in pictures that would wear small objects away from their outlines.
    """
    power = (1 + sharpening * small).to(logits.dtype)
    evidence = transition.clamp_min(1e-30).log().to(logits.dtype) * (1 if in_sequences else power)
    # With the classes first, the softmax of a few classes is several times as fast on a CPU.
    odds = evidence.index_select(1, labels).addcmul_(logits.T, power[labels])
    odds -= odds.gather(0, labels[None])
    return odds.addcmul_(odds.relu(), (sharpening * ~small).to(logits.dtype)[labels]).softmax(0).T


def with_missing_rates(transition: Tensor, rates: Tensor, background: Tensor) -> Tensor:
    """T with these chances of each class being left unmarked. ``background`` is a one-hot mask over the classes."""
    marked = transition * ~background
    marked = marked * ((1 - rates) / marked.sum(1).clamp_min(1e-12))[:, None]
    return torch.where(background[:, None], transition, marked + rates[:, None] * background)


def within_shares(transition: Tensor, confusion: Tensor, rates: Tensor, background: Tensor) -> Tensor:
    """Lower the chance of being left unmarked for a class that is already predicted more than its rate allows.

    Where nine in ten are unmarked, the labels say little against predicting the class everywhere. Rows may then sum
    to less than 1.
    """
    allowed = confusion.sum(0) / (1 - rates) / confusion.sum(1).clamp_min(1e-12)
    return transition.where(background[:, None] | ~background, transition * allowed.clamp_max(1)[:, None])


def pooled_missing_rates(joint: Tensor, background: int) -> Tensor:
    """Each class's share left unmarked, from counts ``[true, given]``, drawn towards the share over all classes."""
    sizes, missed = joint.sum(1), joint[:, background]
    pooled = (missed.sum() - missed[background]) / (sizes.sum() - sizes[background]).clamp_min(1)
    return ((missed + _POOLED_POSITIONS * pooled) / (sizes + _POOLED_POSITIONS)).clamp_max(0.99)


def from_confusion(confusion: Tensor, belief: Tensor, shares: Tensor) -> PositionNoise:
    """The noise that a confusion shows, of which each class's ``belief``, from 0 to 1, is taken to be real."""
    moved = _off_diagonal(confusion / confusion.sum(1, keepdim=True).clamp_min(1e-30))
    moved = moved * (belief * ((1 - _LEAST_KEPT) / moved.sum(1).clamp_min(1e-12)).clamp_max(1))[:, None]
    return from_transition(_with_diagonal(moved), shares)


def from_transition(transition: Tensor, shares: Tensor) -> PositionNoise:
    """Find the true classes' shares that give these shares of the labels, by EM."""
    true = shares
    for _ in range(200):
        true = true * (transition @ (shares / (true @ transition).clamp_min(1e-20)))
    return PositionNoise(transition, true, float(true @ (1 - transition.diagonal())))


def from_counts(joint: Tensor) -> PositionNoise:
    """From counts ``[true, given]``."""
    sizes = joint.sum(1, keepdim=True)
    transition = torch.where(sizes > 0, joint / sizes, torch.eye(len(joint), device=joint.device))
    return PositionNoise(transition, sizes[:, 0] / joint.sum(), float(1 - joint.trace() / joint.sum()))


def _off_diagonal(matrix: Tensor) -> Tensor:
    return matrix - torch.diag(matrix.diagonal())


def _with_diagonal(moved: Tensor) -> Tensor:
    """T from its entries off the diagonal."""
    return moved + torch.diag(1 - moved.sum(1))


def _ramp(values: Tensor, low: float, high: float) -> Tensor:
    """``ramp`` for tensors, which does not wait for the device."""
    return ((values - low) / (high - low)).clamp(0, 1)
