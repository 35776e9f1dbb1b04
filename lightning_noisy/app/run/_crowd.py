"""A run's audit where the data has several annotators' answers."""

from collections.abc import Callable

from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.columns import Source
from lightning_noisy.audit import CrowdAudit, Roster, audit_crowd
from lightning_noisy.posterior import Checked, Crowd, Evidence, NoiseModel, probe_of_rows


def of_answers(
    source: Source, evidence: Evidence, noise: NoiseModel, inputs: Tensor | None
) -> tuple[CrowdAudit, Callable[[Tensor], Tensor] | None]:
    """The audit of all the training rows before any review is counted, and the scores that a review is to teach."""
    assert source.annotations is not None
    (answers, workers, rules), review, checked = source.annotations, source.review, None
    if review is not None:
        rows = (review.truth != NO_LABEL).nonzero()[:, 0]
        checked = Checked(rows, review.truth[rows], review.verified[rows])
    crowd, labels = Crowd.of(answers, rules).taught(checked), answers.majority
    if inputs is not None and crowd.judges_itself:
        probe = probe_of_rows(inputs, labels, labels != NO_LABEL, answers.num_classes, crowd.probe)
        evidence = evidence._replace(probe=probe)
    crowd = crowd.given(evidence, noise.cpu(), most=1.0)
    audit = audit_crowd(crowd, Roster(workers, source.class_names), None, checked)
    return audit, crowd.scores if crowd.judges_itself else None
