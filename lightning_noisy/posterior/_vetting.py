"""Whether checked labels are what they are said to be: answers about these rows, and if verified, a random sample."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_noisy.estimation import shuffled
from lightning_noisy.posterior._checked import Checked

_FEWEST = 10
# The head of a queue may have one gap for so many checked rows; and the chance of refusing a random sample.
_CHECKED_PER_GAP, _CROWDED = 4, 0.001
# The odds at which labels count as unrelated to their rows, and the bound on the chance of so lopsided a sample.
_ODDS, _CHANCE = 20.0, 0.005
#: A review that keeps under this share of its labels was not drawn at random, or is misnumbered.
FEW_KEPT = 0.25

_UNRELATED = (
    "The {count:,} {kind} labels match {kept:.0%} of the given ones, and fit neither those nor the model better than "
    "the labels of unrelated rows would. So they count only for their own rows, and set no noise rate. Check that "
    "each is beside its own row (in Python, a position in the training dataset after any split), that the classes are "
    "numbered as in the data, and that the labels which were right are listed too."
)
_NOT_RANDOM = (
    "The verified rows do not look like a random sample: the model doubts {sample:.0%} of their given labels, and "
    "{whole:.0%} of all. So they count as reviewed, and set no noise rate. {remedy}"
)
_TOO_MANY = "List every row that was drawn, also those whose label was right, and give hand-picked rows as reviewed."
_TOO_FEW = (
    "If their labels have been corrected in the data, put the given ones back, and list every row that was drawn."
)


class Vetted(NamedTuple):
    """Checked labels as they may be used.

    Attributes:
        checked: All that have a given label. Only those that pass as a random sample are still verified.
        teaching: Those that may also change what is believed of other rows.
        warning: What was found, if anything.
    """

    checked: Checked
    teaching: Checked
    warning: str | None


def vet(checked: Checked, labels: Tensor, chances: Tensor, others: Tensor, seen: Tensor) -> Vetted:
    """Given, where ``seen``, each label's chance of being wrong and the likeliest other class, with nothing checked."""
    checked = checked.where(labels[checked.rows] >= 0)
    warnings = []
    verified = checked.verified.clone()
    teaches = torch.ones_like(checked.verified)
    for kind, group in (("verified", checked.verified), ("reviewed", ~checked.verified)):
        rows, truth, _ = checked.where(group & seen[checked.rows] & (checked.labels >= 0))
        if len(rows) >= _FEWEST and _are_unrelated(truth, labels[rows].long(), chances[rows], others[rows], labels):
            kept = float((truth == labels[rows]).float().mean())
            warnings.append(_UNRELATED.format(count=int(group.sum()), kind=kind, kept=kept))
            verified[group] = teaches[group] = False
    if len(rows := checked.rows[verified]) >= _FEWEST and seen[rows].all():
        sample, whole = float(chances[rows].mean()), float(chances[seen].mean())
        # Hoeffding's bound holds for any values from 0 to 1.
        if len(rows) * _divergence(sample, whole) > -math.log(_CHANCE):
            remedy = _TOO_MANY if sample > whole else _TOO_FEW
            warnings.append(_NOT_RANDOM.format(sample=sample, whole=whole, remedy=remedy))
            verified[:] = False
    checked = checked._replace(verified=verified)
    return Vetted(checked, checked.where(teaches), " ".join(warnings) or None)


def random_part(is_checked: Tensor, chances: Tensor) -> Tensor:
    """Marks the checked rows that pass as a random sample of some rows, which come in the order of a random queue.

    Those at the head of the queue are one. The others are too, unless they crowd towards the head, as rows from the
    queue of a wider or narrower group do, or towards either end of the ``chances`` that the labels are wrong.
    """
    # The head may have gaps, where a reviewer could not decide.
    lead, last = torch.where(is_checked, 1, -_CHECKED_PER_GAP).cumsum(0).max(0)
    length = int(last) + 1 if lead > 0 else 0
    rest = is_checked[length:]
    if rest.any():
        # Equal chances are put in an order that has nothing to do with the queue's.
        order = shuffled(len(rest))
        by_chance = rest[order[chances[length:][order].argsort(stable=True)]]
        if min(map(_chance_of_crowding, (rest, by_chance, by_chance.flip(0)))) < _CROWDED / 3:
            return is_checked & (torch.arange(len(is_checked)) < length)
    return is_checked


def _chance_of_crowding(is_checked: Tensor) -> float:
    """That a random sample would lie so near the start: the one-sided test of Kolmogorov and Smirnov."""
    from scipy.special import smirnov

    places = (is_checked.nonzero()[:, 0] + 1) / len(is_checked)
    lead = torch.arange(1, len(places) + 1) / len(places) - places
    return float(smirnov(len(places), max(float(lead.max()), 0.0)))


def _are_unrelated(truth: Tensor, given: Tensor, chances: Tensor, others: Tensor, labels: Tensor) -> bool:
    """Whether the classes' shares explain the answers better than the model does, and than the given labels do."""
    counts = labels[labels >= 0].bincount(minlength=int(truth.max()) + 1) + 1
    shares = (counts / counts.sum())[truth].double()
    kept = truth == given
    # Half is left to chance and a quarter to the given label, so that a poor model raises no alarm.
    expected = (kept * (2 - chances) + (truth == others) * chances) / 4 + shares / 2
    if float((shares / expected).log().sum()) <= math.log(_ODDS):
        return False
    # Two classes may really have been swapped. Then each answer is told by the earlier ones with its given label.
    pairs = Counter[tuple[int, int]]()
    totals = Counter[int]()
    evidence = 0.0
    for label, answer, share in zip(given.tolist(), truth.tolist(), shares.tolist(), strict=True):
        evidence += math.log((pairs[label, answer] / share + 2) / (totals[label] + 2))
        pairs[label, answer] += 1
        totals[label] += 1
    return evidence < math.log(_ODDS) or float(kept.float().mean()) < FEW_KEPT


def _divergence(share: float, expected: float) -> float:
    sides = (share, expected), (1 - share, 1 - expected)
    return sum(observed * math.log(observed / max(other, 1e-9)) for observed, other in sides if observed > 0)
