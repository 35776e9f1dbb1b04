"""The result of several annotators' answers, or of rules' votes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy._files import write_csv
from lightning_noisy.audit._build import highest
from lightning_noisy.audit._result import LabelAudit
from lightning_noisy.audit._with_checks import transition_of, with_accuracy, with_checks
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.posterior import (
    Answers,
    Checked,
    Crowd,
    Lesson,
    caveat,
    plausible_range,
    sampling_error,
    share_to_flag,
    suspicion,
)

if TYPE_CHECKING:
    import pandas as pd

    from lightning_noisy.audit._answers_input import Roster

_MOST_DENSE = 1 << 26
# The range reaches down by this part of the rate, and up by this part of the answers that look wrong.
_TOO_HIGH, _TOO_LOW = 0.3, 0.5
_ALONE = (
    "Hardly any item has a second answer, so the answers alone say nothing about which are wrong. Give probs= or "
    "features=, train with CrowdCallback, or have some items answered again."
)
#: Also a warning.
UNRELATED = (
    "The inputs predict the answers no better than chance. Either they say little about the classes, or the answers "
    "are about other rows: check that each task or id names its own row, counted from 0 and after any split or sorting."
)
TAKEN_FOR_RULES = "Each worker gives only one class, so they were taken for labelling rules. Pass rules=True."
_TWO = "Two annotators cannot be told apart by their answers alone: where they differ, either may be the one at fault."
_RULES = (
    "Rules can judge each other only where they overlap, so their accuracies and the noise rate are rough. A hundred "
    "labels checked at random make both surer."
)


@dataclass(kw_only=True, eq=False)
class CrowdAudit(LabelAudit):
    """A consensus and the annotators' record, and an audit of the majority vote, which is its ``labels``.

    Attributes:
        consensus: The likeliest class of each row, as a place in ``class_names`` if there are any;
            ``-100`` for a row with no answer. A checked label stands as it is.
        confidence: Its probability. Mistakes that annotators share make this too high.
        num_answers: For each row.
        workers: A row for each annotator or rule: its ``answers``; its ``accuracy``, from ``low`` to ``high``; a
            ``verdict`` of ``"random"``, ``"constant"`` or ``"contrary"`` (worse than guessing), or none; and its
            commonest ``confusions``.
        rules: Whether the workers are rules.
        consensus_accuracy: If there are verified rows, how often the consensus of the others is right.
        consensus_accuracy_interval: Its 95% confidence interval.
    """

    consensus: Tensor
    confidence: Tensor = field(repr=False)
    num_answers: Tensor = field(repr=False)
    workers: pd.DataFrame = field(repr=False)
    rules: bool = False
    consensus_accuracy: float | None = None
    consensus_accuracy_interval: tuple[float, float] | None = None
    _answers: Answers = field(repr=False)
    _dense: Tensor | None = field(default=None, repr=False)
    _top: TopPredictions = field(repr=False)

    @cached_property
    def probs(self) -> Tensor:
        """``[n, C]``. Past 67 million values it is a sparse tensor of each row's five likeliest classes."""
        if self._dense is not None:
            return self._dense
        (classes, probs), shape = self._top, (len(self.labels), len(self.transition_matrix))
        places = (probs > 0).nonzero().T
        places[1] = classes[probs > 0]
        return torch.sparse_coo_tensor(places, probs[probs > 0], shape, check_invariants=False)

    def next_to_ask(self, n: int) -> list[int]:
        """Rows that most need another answer: those with none, then those in most doubt for the answers they have."""
        need = (1 - self.confidence) / (1 + self.num_answers).sqrt() + (self.consensus == NO_LABEL)
        order = need.argsort(descending=True, stable=True)
        if self._checked is not None:
            order = order[~torch.isin(order, self._checked.rows)]
        return order[: check_count(n, "n", 0)].tolist()

    def _who_said(self, row: int) -> str:
        """Each label given to a row, and by whom."""
        answers, item = self._answers, np.searchsorted(self._answers.rows, row)
        own = slice(*np.searchsorted(answers.item, np.array([item, item + 1], np.int32)))
        said: dict[int, list[str]] = {}
        for worker, label in zip(answers.worker[own], answers.label[own], strict=True) if self.num_answers[row] else ():
            said.setdefault(int(label), []).append(str(self.workers.index[worker]))
        return "; ".join(
            f"{self._name(label)}: {', '.join(names[:3])}" + f" and {len(names) - 3} more" * (len(names) > 3)
            for label, names in sorted(said.items(), key=lambda pair: -len(pair[1]))
        )

    def _columns(self, rows: Tensor) -> dict[str, list[Any]]:
        return super()._columns(rows) | {
            "consensus": [self._name(label) for label in self.consensus[rows].tolist()],
            "confidence": [round(value, 6) for value in self.confidence[rows].tolist()],
            "answers": self.num_answers[rows].tolist(),
        }


def audit_crowd(
    crowd: Crowd, roster: Roster, lesson: Lesson | None = None, checked: Checked | None = None
) -> CrowdAudit:
    """``checked`` labels stand in the consensus, and :func:`with_checks` is left to the caller."""
    from lightning_noisy.audit._workers import describe_workers

    answers, labels = crowd.answers, crowd.answers.majority
    seen, count, posterior = labels != NO_LABEL, answers.num_classes, _posterior(crowd, lesson)
    top, consensus = crowd.top, crowd.consensus
    if lesson is not None:
        parts = (TopPredictions.from_dense(posterior(rows), labels[rows].clamp_min(0)) for rows in crowd.chunks())
        top = TopPredictions(*map(torch.cat, zip(*parts, strict=True)))
        consensus = top.predicted.where(seen, NO_LABEL)
    # One less the label's probability would round to 0 for the surest.
    against = torch.maximum(1 - top.probs[:, 0] - 1e-6, top.probs[:, 1:].sum(1))
    scores = suspicion((against + 1e-30).log() - (top.probs[:, 0] + 1e-30).log()) * seen
    rate, interval, to_flag, remark = _noise(crowd, float(against[seen].mean()), consensus)
    overruled = consensus != labels
    flagged = highest(scores, max(round(to_flag * len(answers.rows)), int(overruled.sum()))) | overruled
    others, confidence = top.classes[:, 1].int(), top.confidence * seen
    dense = torch.cat([posterior(rows) for rows in crowd.chunks()]) if answers.size * count <= _MOST_DENSE else None
    num_answers = torch.zeros_like(labels).index_copy_(
        0, torch.from_numpy(answers.rows), torch.from_numpy(answers.counts)
    )
    audit = CrowdAudit(
        labels=labels,
        scores=scores,
        flagged=flagged,
        suggested=others.long().where(flagged, labels),
        noise_rate=rate,
        transition_matrix=transition_of(top, seen, count, rate),
        noise_interval=interval,
        class_names=roster.classes,
        ids=None if roster.rows is None else [str(name) for name in roster.rows],
        caveat=" ".join(filter(None, [UNRELATED * crowd.unrelated, remark])) or None,
        consensus=consensus,
        confidence=confidence,
        num_answers=num_answers,
        workers=None,
        rules=crowd.rules,
        _others=others,
        _doubts=1 - confidence,
        _answers=answers,
        _dense=dense,
        _top=top,
    )
    if checked is not None:
        audit = _settled(audit, checked)
    right = _chances_of(answers, top) if crowd.rules else None
    audit.workers = describe_workers(crowd, audit.consensus.numpy(), right, roster.workers, audit._name)
    return audit


def checked_crowd_audit(crowd: Crowd, roster: Roster, lesson: Lesson | None, checked: Checked | None) -> CrowdAudit:
    audit = audit_crowd(crowd, roster, lesson, checked)
    if checked is None:
        return audit
    return vetted(with_checks(audit, audit.labels != NO_LABEL, checked, None))


def write_workers(path: Path, audit: CrowdAudit) -> dict[str, int]:
    """Write the table of annotators, and return its figures for metrics.json."""
    workers = audit.workers.reset_index()
    write_csv(path, [workers.astype(object).fillna("").to_dict("list")])
    return {"annotators": len(workers), "doubted_annotators": int((workers.verdict != "").sum())}


def vetted(audit: CrowdAudit) -> CrowdAudit:
    """Without the consensus's accuracy, if the verified rows did not pass as a random sample."""
    return audit if audit.num_verified else replace(audit, consensus_accuracy=None, consensus_accuracy_interval=None)


def _posterior(crowd: Crowd, lesson: Lesson | None) -> Callable[[Tensor], Tensor]:
    def of_rows(rows: Tensor) -> Tensor:
        own = crowd.posterior(rows).softmax(1)
        if lesson is None:
            return own
        taught = torch.nn.functional.normalize(lesson.posterior.rows(rows).to_dense(own.shape[1]), p=1)
        return own.lerp(taught, lesson.trust * (crowd.answers.majority[rows] != NO_LABEL)[:, None])

    return of_rows


def _chances_of(answers: Answers, top: TopPredictions) -> np.ndarray:
    rows, labels = torch.from_numpy(answers.rows[answers.item]), torch.from_numpy(answers.label)
    return (top.probs[rows] * (top.classes[rows] == labels[:, None])).sum(1).numpy()


def _noise(crowd: Crowd, rate: float, consensus: Tensor) -> tuple[float, tuple[float, float], float, str | None]:
    """Of the majority's labels: the share that is wrong, its range, the share to flag, and a caveat."""
    answers = crowd.answers
    if (noise := crowd.noise) is not None:
        return noise.rate, plausible_range(noise), share_to_flag(noise), caveat(noise)
    if not crowd.judges_itself:
        return rate, (0.0, 1.0), 0.0, _ALONE
    disputed = float((consensus.numpy()[answers.rows].astype("int32")[answers.item] != answers.label).mean())
    error = sampling_error(rate, len(answers.rows))
    interval = max((1 - _TOO_HIGH) * rate - error, 0.0), min(rate + _TOO_LOW * max(disputed, rate) + error, 1.0)
    return rate, interval, rate, _RULES if crowd.rules else _TWO if crowd.is_a_pair else None


def _settled(audit: CrowdAudit, checked: Checked) -> CrowdAudit:
    """With the true accuracy of the consensus, as it was before the checked labels took their places in it."""
    answered = (audit.labels != NO_LABEL).nonzero()[:, 0]
    judged = with_accuracy(replace(audit, _checked=checked), answered, audit.consensus[answered])
    audit.consensus_accuracy, audit.consensus_accuracy_interval = judged.accuracy, judged.accuracy_interval
    rows, truth, _ = checked.where(checked.labels >= 0)
    audit.consensus, audit.confidence[rows] = audit.consensus.index_put([rows], truth), 1
    classes, probs = audit._top = TopPredictions(*(own.clone() for own in audit._top))
    classes[rows, 0], probs[rows] = truth.to(classes), torch.eye(probs.shape[1])[0]
    if audit._dense is not None:
        audit._dense[rows] = 0
        audit._dense[rows, truth] = 1
    return audit
