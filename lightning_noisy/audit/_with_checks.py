"""An audit, revised by checked labels."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._build import highest
from lightning_noisy.audit._result import LabelAudit
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.noise import normalise_rows
from lightning_noisy.posterior import Checked, Lesson, chance_wrong, estimate_share, suspicion, verified_rate, vet

Audit = TypeVar("Audit", bound=LabelAudit)
# A sample with many wrong labels makes the flags look precise, and also adds flags, which makes them less so.
_ALSO_SETS_THE_COUNT = 1.6


def with_checks(audit: Audit, seen: Tensor, checked: Checked, lesson: Lesson | None) -> Audit:
    """Verified rows set the rate and the number of flags, and all checked rows revise the ranking.

    ``seen`` marks the rows that the audit has scored.
    """
    assert audit._others is not None
    labels, seen, chances = audit.labels, seen.cpu(), chance_wrong(audit.scores)
    checked, _, warning = vet(checked, labels, chances, audit._others, seen)
    rows, truth, verified = checked
    wrong, labelled = truth != labels[rows], int((labels != NO_LABEL).sum())
    # The estimate and the flags so far leave out any checked rows that have no score.
    unscored, share = int((wrong & ~seen[rows]).sum()), int(seen.sum()) / labelled
    audit, count = replace(audit, _checked=checked, _warning=warning), int(audit.flagged.sum()) + unscored
    if (rate := verified_rate(checked, labels, chances, seen)) is not None:
        audit.noise_rate, audit.noise_interval = rate
        audit.caveat, count = None, round(rate.value * labelled)
    else:
        estimates = (audit.noise_rate, *audit.noise_interval)
        own, low, high = (max(share * value + unscored / labelled, int(wrong.sum()) / labelled) for value in estimates)
        audit.noise_rate, audit.noise_interval = own, (low, high)
    audit.caveat = " ".join(filter(None, [warning, audit.caveat])) or None
    assert audit._others is not None
    scores, others = audit.scores.clone(), audit._others.clone()
    if lesson is not None:
        scores, others = (
            suspicion(lesson.odds).masked_fill_(~seen, 0),
            lesson.posterior.classes[:, 1].to(others, copy=True),
        )
        audit._doubts = 1 - lesson.posterior.confidence
        if rate is not None:
            audit.transition_matrix = transition_of(lesson.posterior, seen, len(audit.transition_matrix), rate.value)
    # The flags as they would be had the checked rows not been checked, which those can therefore judge.
    judged = highest(scores, min(count, int(seen.sum())))[rows] & verified
    if judged.any() and seen[rows[verified]].all():
        audit.precision, audit.precision_interval = estimate_share(wrong[judged], cost=_ALSO_SETS_THE_COUNT)
    scores[rows], others[rows] = 0, torch.where(truth >= 0, truth, NO_LABEL).to(others)
    flagged = highest(scores, max(count - int(wrong.sum()), 0)) & (scores > 0)
    scores[rows], flagged[rows] = wrong.to(scores), wrong
    return replace(
        audit, scores=scores, flagged=flagged, suggested=others.long().where(flagged, labels), _others=others
    )


def with_accuracy(audit: LabelAudit, rows: Tensor, predicted: Tensor) -> LabelAudit:
    """Given a model's predictions for labelled rows that it never trained on, in rising order."""
    if (checked := audit._checked) is None:
        return audit
    own, truth, _ = checked.where(checked.verified & torch.isin(checked.rows, rows))
    if not len(own):
        return audit
    places, agrees = torch.searchsorted(rows, own), (predicted == audit.labels[rows]).double()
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
