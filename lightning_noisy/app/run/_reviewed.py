"""A run's audit after a review, and beside true labels."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.datasets import Review, Source, labelled_rows
from lightning_noisy.audit import (
    LabelAudit,
    MultiLabelAudit,
    PositionAudit,
    at_rate,
    highest,
    joint_of,
    percent,
    with_checks,
)
from lightning_noisy.posterior import (
    Checked,
    Evidence,
    NoiseModel,
    chance_wrong,
    clustered_interval,
    estimate_share,
    from_counts,
    misnumbered,
    taught_posterior,
    taught_without_copies,
)

Audit = TypeVar("Audit", LabelAudit, MultiLabelAudit)
# How far outside the interval of the true labels an estimate may lie without remark.
_SLACK = 0.05


def checked_labels(review: Review) -> Checked:
    rows = (review.truth != NO_LABEL).nonzero()[:, 0]
    return Checked(rows, review.truth[rows], review.verified[rows])


def with_review(
    audit: LabelAudit,
    evidence: Evidence,
    noise: NoiseModel,
    source: Source,
    inputs: Tensor | None,
    crowd: Callable[[Tensor], Tensor] | None = None,
) -> LabelAudit:
    """The audit with the review counted.

    With columns of checked labels it stays an audit of the given labels. A file of corrections changes its labels,
    which then count as right.
    """
    review = source.review
    assert review is not None
    dropped = review.corrected & (review.truth == NO_LABEL)
    labels = review.given.masked_fill(dropped, NO_LABEL)
    seen = (audit.labels != NO_LABEL) & (labels != NO_LABEL)
    checked = checked_labels(review)
    taught = None
    if inputs is not None and evidence.probe is not None:
        probed = (seen & (evidence.probe.confidence > 0)).nonzero()[:, 0]
        taught = taught_without_copies(
            inputs[probed], probed, evidence.probe, checked, evidence.num_classes, audit.duplicates
        )
    noise = noise.cpu()
    audit = replace(audit, labels=labels, scores=audit.scores * seen, flagged=audit.flagged & seen)
    rate_before, high_before = audit.noise_rate, audit.noise_interval[1]
    chances = chance_wrong(audit.scores) * seen
    audit = with_checks(audit, seen, checked, taught_posterior(evidence, seen, noise, checked, taught, crowd))
    changed = review.corrected & (labels != NO_LABEL) & (review.truth != labels)
    corrected = int(changed.sum())
    mended = corrected / int((labels != NO_LABEL).sum())
    rate, low, high = (max(value - mended, 0.0) for value in (audit.noise_rate, *audit.noise_interval))
    audit = settle(audit, review.corrected, review.truth)
    if not audit.num_verified:
        # A review may find more mistakes than were estimated in all. The other rows are no cleaner for that.
        left = float(chances[~review.corrected].sum() / chances.sum().clamp_min(1e-9))
        rate, high = max(rate, left * rate_before), max(high, left * high_before, rate)
        more = highest(audit.scores, round(rate * int(seen.sum()))) & (audit.scores > 0)
        audit.flagged = audit.flagged | more
        assert audit.alternatives is not None
        audit.suggested = audit.alternatives.long().where(more, audit.suggested)
    if corrected:
        joint, truth, ones = joint_of(audit), review.truth[changed], torch.ones(corrected)
        joint.index_put_((truth, labels[changed]), -ones, accumulate=True).clamp_min_(0)
        audit.transition_matrix = at_rate(joint.index_put_((truth, truth), ones, accumulate=True), rate)
    return replace(audit, noise_rate=rate, noise_interval=(low, high), num_corrected=corrected)


def with_position_review(audit: PositionAudit, review: Review) -> PositionAudit:
    """Count the mistakes of the random sentences or masks, whatever the method saw. The rate is of those left."""
    size = len(audit.transition_matrix)
    joint, counts = torch.zeros(size**2).double(), torch.zeros(len(review.given), 2).double()
    rows = labelled_rows(review.truth).nonzero()[:, 0]
    for row in rows.tolist():
        given, truth = review.given[row].long(), review.truth[row].long()
        known = (given != NO_LABEL) & (truth != NO_LABEL)
        counts[row] = torch.stack([(given != truth)[known].sum(), known.sum()])
        if review.verified[row]:
            joint += (truth * size + given)[known].bincount(minlength=size**2)
    mended = counts[review.corrected, 0]
    checked = Checked(rows, torch.full_like(rows, NO_LABEL), review.verified[rows])
    audit = replace(audit, checked=checked if len(rows) else None, num_corrected=int(mended.count_nonzero()))
    if not len(sample := counts[review.verified & (counts[:, 1] > 0)]):
        return audit
    noise = from_counts(joint := joint.view(size, size))
    total = sum(int((review.given[row] != NO_LABEL).sum()) for row in audit.seen.nonzero()[:, 0].tolist())
    shares = noise.rate, *clustered_interval(*sample.T)
    rate, low, high = (max(share - float(mended.sum()) / total, 0.0) for share in shares)
    return replace(
        audit,
        noise_rate=rate,
        noise_interval=(low, high),
        num_verified=len(sample),
        transition_matrix=noise.transition.float(),
        missing_rate=None if audit.background is None else noise.missing_rate(audit.background),
        caveat=misnumbered(joint, audit.class_names),
    )


def settle(audit: Audit, corrected: Tensor, truth: Tensor) -> Audit:
    """Give the corrected labels their true value, and take them off the list of suspects."""
    return replace(
        audit,
        labels=truth.where(corrected, audit.labels),
        suggested=truth.where(corrected, audit.suggested),
        scores=audit.scores * ~corrected,
        flagged=audit.flagged & ~corrected,
    )


def with_unseen_review(audit: LabelAudit, source: Source) -> LabelAudit:
    """For data that does not keep its given labels: the fit saw the reviewed rows as unlabelled.

    Its estimate is therefore of the other rows, and the reviewed ones are right.
    """
    assert source.trusted is not None
    trusted = source.trusted != NO_LABEL
    share = 1 - int(trusted.sum()) / int(source.train.labelled.sum())
    return replace(
        settle(audit, trusted, source.trusted),
        noise_rate=share * audit.noise_rate,
        noise_interval=(share * audit.noise_interval[0], share * audit.noise_interval[1]),
        transition_matrix=torch.eye(len(source.class_names)).lerp(audit.transition_matrix.float(), share),
    )


def beside_true_labels(audit: Audit, truth: Tensor | None) -> Audit:
    """Add a caveat if the true labels contradict the estimate, which a sample of them then replaces.

    They never change the ranking.
    """
    labelled = audit.labels != NO_LABEL
    if truth is None or not (known := labelled & (truth != NO_LABEL)).any():
        return audit
    size, total = int(known.sum()), int(labelled.sum())
    counted = estimate_share((truth != audit.labels)[known], population=total)
    if counted.interval[0] - _SLACK <= audit.noise_rate <= counted.interval[1] + _SLACK:
        return audit
    remark = f"{audit.caveat} " if audit.caveat else ""
    remark += (
        f"The audit's own estimate, {percent(audit.noise_rate)}, is contradicted by the true labels: "
        f"{percent(counted.value)} of the {size:,} labels that have one are wrong."
    )
    if not isinstance(audit, LabelAudit) or size == total or audit.num_verified:
        return replace(audit, caveat=remark)
    remark += (
        " That count is shown instead, but the flags and the model did not use those labels. If their rows were drawn "
        "at random, pass the column as --verified; if not, as --reviewed, and do not rely on the count."
    )
    return replace(audit, noise_rate=counted.value, noise_interval=counted.interval, caveat=remark, num_counted=size)
