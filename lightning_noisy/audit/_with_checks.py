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
    if (rate := verified_rate(checked, labels, chances, seen)) is not None:
        audit.noise_rate, audit.noise_interval = rate
        audit.caveat = None
        num_flags = round(rate.value * num_labelled)
    else:
        # The estimate and the flags so far leave out any checked rows that have no score.
        unscored = int((wrong & ~seen[rows]).sum())
        estimate, low, high = (
            max(num_seen / num_labelled * share + unscored / num_labelled, num_wrong / num_labelled)
            for share in (audit.noise_rate, *audit.noise_interval)
        )
        audit.noise_rate, audit.noise_interval = estimate, (low, high)
        num_flags = int(audit.flagged.sum()) + unscored
    audit.caveat = " ".join(filter(None, [warning, audit.caveat])) or None
    if lesson is not None:
        scores = suspicion(lesson.odds).masked_fill_(~seen, 0)
        alternatives = lesson.posterior.classes[:, 1].to(alternatives, copy=True)
        audit.doubts = 1 - lesson.posterior.confidence
        if rate is not None:
            audit.transition_matrix = transition_of(lesson.posterior, seen, len(audit.transition_matrix), rate.value)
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
    classes, probs = posterior.rows(seen)
    pairs = classes.long() * count + classes[:, :1]
    joint = torch.zeros(count * count).index_add_(0, pairs.flatten(), probs.flatten()).view(count, count)
    kept = joint.diagonal().clone()
    joint.fill_diagonal_(0)
    joint *= rate / joint.sum().clamp_min(1e-30)
    return normalise_rows(joint + torch.diag(kept * (1 - rate) / kept.sum().clamp_min(1e-30) + 1e-12))
