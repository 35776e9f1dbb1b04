"""An audit, revised by checked labels."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._audit import highest
from lightning_noisy.audit._label_audit import LabelAudit
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.noise import normalise_rows
from lightning_noisy.posterior import (
    Checked,
    Share,
    TaughtPosterior,
    chance_wrong,
    estimate_share,
    suspicion,
    verified_rate,
    vet,
)

_View = TypeVar("_View", bound=LabelAudit)
# The verified rows set the number of flags as well as judge them, which widens the precision's interval.
_PRECISION_VARIANCE_FACTOR = 1.6
# The audit without checked labels counts for as much as this many of them.
_PRIOR_ROWS = 10


def with_checks(audit: _View, seen: Tensor, checked: Checked, lesson: TaughtPosterior | None) -> _View:
    """Verified rows set the rate and the number of flags, and all checked rows revise the ranking.

    ``seen`` marks the rows that the audit has scored.
    """
    assert audit.alternatives is not None
    labels, scores, alternatives = audit.labels, audit.scores.clone(), audit.alternatives.clone()
    seen = seen.cpu()
    chances = chance_wrong(scores)
    checked, _, warning = vet(checked, labels, chances, alternatives, seen)
    rows, truth, verified = checked
    audit = replace(audit, checked=checked, num_verified=int(verified.sum()), checks_warning=warning)
    wrong = truth != labels[rows]
    num_labelled, num_seen, num_wrong = int(audit.seen.sum()), int(seen.sum()), int(wrong.sum())
    num_flags, weight = int(audit.flagged.sum()), len(rows) / (len(rows) + _PRIOR_ROWS)
    rate = verified_rate(checked, labels, chances, seen, Share(audit.noise_rate, audit.noise_interval))
    if rate is not None:
        audit.noise_rate, audit.noise_interval = rate
        audit.caveat = None
        # Unchecked, an audit flags more than its rate, since that may be too low. The surplus shrinks with the error.
        surplus = max(num_flags / num_labelled - rate.value, 0) / (1 + audit.num_verified / _PRIOR_ROWS) ** 0.5
        num_flags = round(min(rate.value + surplus, rate.interval[1]) * num_labelled)
    else:
        # The estimate and the flags so far leave out any checked rows that have no score.
        unscored = int((wrong & ~seen[rows]).sum())
        estimate, low, high = (
            max(num_seen / num_labelled * share + unscored / num_labelled, num_wrong / num_labelled)
            for share in (audit.noise_rate, *audit.noise_interval)
        )
        audit.noise_rate, audit.noise_interval = estimate, (low, high)
        num_flags += unscored
    audit.caveat = " ".join(filter(None, [warning, audit.caveat])) or None
    if lesson is not None:
        scores = scores.lerp_(suspicion(lesson.odds), weight).masked_fill_(~seen, 0)
        alternatives = lesson.posterior.classes[:, 1].to(alternatives, copy=True)
        audit.doubts = 1 - lesson.posterior.confidence
    if rate is not None:
        joint = joint_of(audit)
        if lesson is not None:
            joint.lerp_(_expected_joint(lesson.posterior, seen, len(joint)), weight)
        audit.transition_matrix = at_rate(joint, rate.value)
        audit.calibration_scores = scores[rows[verified & ~wrong]]
    # The verified rows that would have been flagged had they not been checked are a random sample of the flags.
    judged = highest(scores, min(num_flags, num_seen))[rows] & verified
    if judged.any() and seen[rows[verified]].all():
        audit.precision, audit.precision_interval = estimate_share(wrong[judged], cost=_PRECISION_VARIANCE_FACTOR)
    # A checked row is flagged exactly if it is wrong, and the unchecked ones share the remaining flags.
    alternatives[rows] = torch.where(truth >= 0, truth, NO_LABEL).to(alternatives)
    scores[rows] = 0
    flagged = highest(scores, max(num_flags - num_wrong, 0)) & (scores > 0)
    scores[rows] = wrong.to(scores)
    flagged[rows] = wrong
    suggested = alternatives.long().where(flagged, labels)
    return replace(audit, scores=scores, flagged=flagged, suggested=suggested, alternatives=alternatives)


def with_accuracy(audit: _View, rows: Tensor, predicted: Tensor) -> _View:
    """Add a model's true accuracy, from its predictions for labelled rows that it never trained on, in rising order."""
    if (checked := audit.checked) is None:
        return audit
    verified_rows, truth, _ = checked.where(checked.verified & torch.isin(checked.rows, rows))
    if not len(verified_rows):
        return audit
    places = torch.searchsorted(rows, verified_rows)
    agrees = (predicted == audit.labels[rows]).double()
    share = estimate_share(predicted[places] == truth, agrees[places], float(agrees.mean()))
    return replace(audit, accuracy=share.value, accuracy_interval=share.interval)


def transition_of(posterior: TopPredictions, seen: Tensor, count: int, rate: float) -> Tensor:
    """From the expected joint counts, with their mistakes scaled to the rate."""
    return at_rate(_expected_joint(posterior, seen, count), rate)


def _expected_joint(posterior: TopPredictions, seen: Tensor, count: int) -> Tensor:
    classes, probs = posterior.rows(seen)
    pairs = classes.long() * count + classes[:, :1]
    return torch.zeros(count * count).index_add_(0, pairs.flatten(), probs.flatten()).view(count, count)


def joint_of(audit: LabelAudit) -> Tensor:
    """The counts of each true class and given label that its T implies."""
    sizes = audit.suggested[audit.seen & (audit.suggested >= 0)].bincount(minlength=len(audit.transition_matrix))
    return audit.transition_matrix.float() * sizes[:, None]


def at_rate(joint: Tensor, rate: float) -> Tensor:
    """T from joint counts, which this overwrites, with their mistakes scaled to the rate."""
    kept = joint.diagonal().clone()
    joint.fill_diagonal_(0)
    joint *= rate / joint.sum().clamp_min(1e-30)
    return normalise_rows(joint + torch.diag(kept * (1 - rate) / kept.sum().clamp_min(1e-30) + 1e-12))
