"""The view of several annotators' answers, or of rules' votes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_count, worded
from lightning_noisy._files import write_csv
from lightning_noisy.audit._audit import Show, highest
from lightning_noisy.audit._label_audit import LabelAudit
from lightning_noisy.audit._with_checks import transition_of, with_accuracy, with_checks
from lightning_noisy.audit._workers import describe_workers
from lightning_noisy.audit.report import Cards, Cell, Figure, Section, Table, percent
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.posterior import (
    Answers,
    Checked,
    Crowd,
    TaughtPosterior,
    caveat,
    sampling_error,
    share_to_flag,
    sound_range,
    suspicion,
)

if TYPE_CHECKING:
    import pandas as pd

_MOST_DENSE = 1 << 26
_LISTED_WORKERS = 200
_LISTED_ITEMS = 50
_LISTED_NAMES = 3
_VERDICTS = {"random": "no better than guessing", "constant": "always the same", "contrary": "worse than guessing"}
# The range reaches down by this part of the rate, and up by this part of the answers that look wrong.
_TOO_HIGH, _TOO_LOW = 0.3, 0.5
_ALONE = "Hardly any item has a second answer, so the answers alone say nothing about which are wrong. {}"
_REMEDIES = "Give probs= or features=, train with CrowdCallback, or have some items answered again."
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


class Roster(NamedTuple):
    """What the numbers in a set of answers stand for. Classes and rows that have no names are ``None``."""

    workers: list[Any]
    classes: list[str] | None
    rows: Sequence[Any] | None = None


@dataclass(kw_only=True, eq=False)
class CrowdAudit(LabelAudit):
    """A consensus and the annotators' record, and an audit of the majority vote, which is its ``labels``.

    Its table adds the columns ``consensus,confidence,answers``.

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
    # The ids come from the answers, so unlike those of other audits they are saved.
    ids: Sequence[str] | None = field(default=None, repr=False)
    # Who gave each answer, as a place in `workers`, and its label. Both are sorted by row and then by label.
    answer_workers: Tensor = field(repr=False)
    answer_labels: Tensor = field(repr=False)
    # Each row's few likeliest classes and their probabilities.
    top_classes: Tensor = field(repr=False)
    top_probs: Tensor = field(repr=False)
    # Those of all classes, unless they are too many. `most_saved` is the most values that a checkpoint holds.
    dense_probs: Tensor | None = field(default=None, repr=False, metadata={"most_saved": 1 << 22})

    @cached_property
    def probs(self) -> Tensor:
        """``[n, C]``. Past 67 million values it is a sparse tensor of each row's five likeliest classes.

        A checkpoint keeps only those five past 4 million values.
        """
        if self.dense_probs is not None:
            return self.dense_probs
        listed = self.top_probs > 0
        places = torch.stack([listed.nonzero()[:, 0], self.top_classes[listed].long()])
        shape = len(self.labels), len(self.transition_matrix)
        probs = torch.sparse_coo_tensor(places, self.top_probs[listed], shape, check_invariants=False)
        return probs if probs.numel() > _MOST_DENSE else probs.to_dense()

    def next_to_ask(self, n: int) -> list[int]:
        """Rows that most need another answer: those with none, then those in most doubt for the answers they have."""
        need = (1 - self.confidence) / (1 + self.num_answers).sqrt() + (self.consensus == NO_LABEL)
        order = need.argsort(descending=True, stable=True)
        return order[self._unchecked()[order]][: check_count(n, "n", 0)].tolist()

    def metrics(self) -> dict[str, float]:
        """With the number of annotators, and of those that have a verdict."""
        doubted = int((self.workers.verdict != "").sum())
        return super().metrics() | {"annotators": len(self.workers), "doubted_annotators": doubted}

    def write(
        self, folder: str | os.PathLike[str], *, metrics: Mapping[str, float] | None = None, **page: Any
    ) -> dict[str, float]:
        """As :meth:`Audit.write`, and the table of ``workers`` as ``reliability.csv``."""
        workers = self.workers.reset_index().astype(object).fillna("")
        write_csv(Path(folder, "reliability.csv"), [workers.to_dict("list")])
        return super().write(folder, metrics=metrics, **page)

    def _columns(self, entries: Tensor) -> dict[str, list[Any]]:
        return super()._columns(entries) | {
            "consensus": list(map(self._name, self.consensus[entries].tolist())),
            "confidence": [round(value, 6) for value in self.confidence[entries].tolist()],
            "answers": self.num_answers[entries].tolist(),
        }

    def _cards(self, entries: Tensor, show: Show, top: int) -> Cards:
        cards = super()._cards(entries, show, top)
        ends = self.num_answers.cumsum(0)
        for card, row in zip(cards.for_template, entries, strict=True):
            card["said"] = self._who_said(slice(ends[row] - self.num_answers[row], ends[row]))
        return cards

    def _sections(self, suspects: list[int], show: Show) -> list[Section]:
        return [self._workers_table(), self._items_table(show), *super()._sections(suspects, show)]

    def _figures(self) -> list[Figure]:
        accuracy, interval = self.consensus_accuracy, self.consensus_accuracy_interval
        if accuracy is None or interval is None:
            return super()._figures()
        return [*super()._figures(), Figure("Consensus that is right", accuracy, interval)]

    def _learned_from(self) -> str | None:
        return super()._learned_from() or "every answer"

    def _who_said(self, answers: slice) -> str:
        """Each label among one row's answers, the commonest first, and who gave it."""
        said: dict[int, list[str]] = {}
        for worker, label in zip(self.answer_workers[answers], self.answer_labels[answers], strict=True):
            said.setdefault(int(label), []).append(str(self.workers.index[int(worker)]))
        phrases = []
        for label, names in sorted(said.items(), key=lambda pair: -len(pair[1])):
            more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
            phrases.append(f"{self._name(label)}: {', '.join(names[:_LISTED_NAMES])}{more}")
        return "; ".join(phrases)

    def _workers_table(self) -> Table:
        workers = self.workers
        who, answers = ("rule", "votes") if self.rules else ("annotator", "answers")
        mistakes = (1 - workers.accuracy.fillna(0)) * workers.answers
        rows = []
        for worker in workers.iloc[mistakes.to_numpy().argsort()[::-1][:_LISTED_WORKERS]].itertuples():
            span = f"{100 * worker.low:.0f} to {100 * worker.high:.0f}"
            accuracy = ("unknown", "") if np.isnan(worker.accuracy) else (f"{worker.accuracy:.0%}", span)
            rows.append(
                [
                    Cell(worker.Index, "heading"),
                    Cell.of_count(worker.answers),
                    *(Cell(text, "number") for text in accuracy),
                    Cell(_VERDICTS.get(worker.verdict, ""), "given wide"),
                    Cell(worker.confusions, "wide"),
                ]
            )
        changed = int(((self.consensus != self.labels) & self.seen).sum())
        judges = f"the other {who}s" if self.checked is None else f"the other {who}s and the checked labels"
        order = "Those with the most mistakes come first."
        if len(rows) < len(workers):
            order = f"These are the {len(rows)} with the most mistakes."
        introduction = (
            f"{workers.answers.sum():,} {answers} from {len(workers):,} {who}s. The labels on this page are their "
            f"majority; the consensus, which weighs each {who}, changes {changed:,} of those. Accuracy is judged by "
            f"{judges}, so a mistake that they all make does not show. {order}"
        )
        columns = [who.capitalize(), answers.capitalize(), "Accuracy", "Range", "Note", "Commonest mistakes"]
        return Table("workers", f"{who.capitalize()}s", introduction, columns, rows)

    def _items_table(self, show: Show) -> Table:
        unanswered = int((self.consensus == NO_LABEL).sum())
        items = [row for row in self.next_to_ask(unanswered + _LISTED_ITEMS)[unanswered:] if self.confidence[row] < 0.9]
        rows = []
        for row, name in zip(items, self._identify(torch.tensor(items, dtype=torch.long))["id"], strict=True):
            example = show and show(row)
            rows.append(
                [
                    Cell(name, "heading", note=example[:200] if isinstance(example, str) else ""),
                    Cell.of_count(int(self.num_answers[row])),
                    Cell(self._name(int(self.consensus[row]))),
                    Cell(percent(float(self.confidence[row])), "number"),
                ]
            )
        introduction = "The items in most doubt for the answers they have." if rows else "No item is in much doubt."
        introduction += " The audit's CSV file has each one's consensus and confidence."
        if unanswered:
            introduction += f" {unanswered:,} more have none."
        return Table("ask", "Worth another answer", introduction, ["Item", "Answers", "Likeliest", "Chance"], rows)


def audit_crowd(
    crowd: Crowd, roster: Roster, lesson: TaughtPosterior | None = None, checked: Checked | None = None
) -> CrowdAudit:
    """``checked`` labels stand in the consensus, and :func:`with_checks` is left to the caller."""
    answers, labels = crowd.answers, crowd.answers.majority
    seen = labels != NO_LABEL
    posterior = _posterior(crowd, lesson)
    top, consensus = crowd.top, crowd.consensus
    if lesson is not None:
        parts = (TopPredictions.from_dense(posterior(rows), labels[rows].clamp_min(0)) for rows in crowd.chunks())
        top = TopPredictions(*map(torch.cat, zip(*parts, strict=True)))
        consensus = top.predicted.where(seen, NO_LABEL)
    # One less the label's probability would round to 0 for the surest.
    against = torch.maximum(1 - top.probs[:, 0] - 1e-6, top.probs[:, 1:].sum(1))
    scores = suspicion((against + 1e-30).log() - (top.probs[:, 0] + 1e-30).log()) * seen
    rate, interval, to_flag, remark = _noise(crowd, float(against[seen].mean()), consensus, roster.classes)
    overruled = consensus != labels
    flagged = highest(scores, max(round(to_flag * len(answers.rows)), int(overruled.sum()))) | overruled
    alternatives = top.classes[:, 1].int()
    confidence = top.confidence * seen
    is_dense = answers.size * answers.num_classes <= _MOST_DENSE
    num_answers = torch.zeros_like(labels).index_copy_(
        0, torch.from_numpy(answers.rows), torch.from_numpy(answers.counts)
    )
    audit = CrowdAudit(
        labels=labels,
        scores=scores,
        flagged=flagged,
        suggested=alternatives.long().where(flagged, labels),
        noise_rate=rate,
        transition_matrix=transition_of(top, seen, answers.num_classes, rate),
        noise_interval=interval,
        class_names=roster.classes,
        ids=None if roster.rows is None else [str(name) for name in roster.rows],
        caveat=" ".join(filter(None, [UNRELATED * crowd.unrelated, remark])) or None,
        consensus=consensus,
        confidence=confidence,
        num_answers=num_answers,
        workers=None,
        rules=crowd.rules,
        alternatives=alternatives,
        doubts=1 - confidence,
        answer_workers=torch.from_numpy(answers.worker),
        answer_labels=torch.from_numpy(answers.label),
        top_classes=top.classes,
        top_probs=top.probs,
        dense_probs=torch.cat([posterior(rows) for rows in crowd.chunks()]) if is_dense else None,
    )
    if checked is not None:
        audit = _settled(audit, checked)
    right = _chances_of(answers, top) if crowd.rules else None
    audit.workers = describe_workers(crowd, audit.consensus.numpy(), right, roster.workers, roster.classes)
    return audit


def checked_crowd_audit(
    crowd: Crowd, roster: Roster, lesson: TaughtPosterior | None, checked: Checked | None
) -> CrowdAudit:
    audit = audit_crowd(crowd, roster, lesson, checked)
    if checked is None:
        return audit
    return vetted(with_checks(audit, audit.seen, checked, None))


def vetted(audit: CrowdAudit) -> CrowdAudit:
    """Without the consensus's accuracy, if the verified rows did not pass as a random sample."""
    return audit if audit.num_verified else replace(audit, consensus_accuracy=None, consensus_accuracy_interval=None)


def _posterior(crowd: Crowd, lesson: TaughtPosterior | None) -> Callable[[Tensor], Tensor]:
    def of_rows(rows: Tensor) -> Tensor:
        probs = crowd.posterior(rows).softmax(1)
        if lesson is None:
            return probs
        taught = torch.nn.functional.normalize(lesson.posterior.rows(rows).to_dense(probs.shape[1]), p=1)
        return probs.lerp(taught, lesson.trust * (crowd.answers.majority[rows] != NO_LABEL)[:, None])

    return of_rows


def _chances_of(answers: Answers, top: TopPredictions) -> np.ndarray:
    rows, labels = torch.from_numpy(answers.rows[answers.item]), torch.from_numpy(answers.label)
    return (top.probs[rows] * (top.classes[rows] == labels[:, None])).sum(1).numpy()


def _noise(
    crowd: Crowd, rate: float, consensus: Tensor, names: list[str] | None
) -> tuple[float, tuple[float, float], float, str | None]:
    """Of the majority's labels: the share that is wrong, its range, the share to flag, and a caveat."""
    answers = crowd.answers
    if (noise := crowd.noise) is not None:
        assert crowd.evidence is not None
        interval = sound_range(noise, crowd.evidence, answers.majority != NO_LABEL)
        return noise.rate, interval, share_to_flag(noise), caveat(noise, names)
    if not crowd.judges_itself:
        return rate, (0.0, 1.0), 0.0, _ALONE.format(worded(_REMEDIES, "Have some items answered again."))
    disputed = float((consensus.numpy()[answers.rows].astype("int32")[answers.item] != answers.label).mean())
    error = sampling_error(rate, len(answers.rows))
    interval = max((1 - _TOO_HIGH) * rate - error, 0.0), min(rate + _TOO_LOW * max(disputed, rate) + error, 1.0)
    return rate, interval, rate, _RULES if crowd.rules else _TWO if crowd.is_a_pair else None


def _settled(audit: CrowdAudit, checked: Checked) -> CrowdAudit:
    """With the true accuracy of the consensus, as it was before the checked labels took their places in it."""
    answered = audit.seen.nonzero()[:, 0]
    judged = with_accuracy(replace(audit, checked=checked), answered, audit.consensus[answered])
    audit.consensus_accuracy, audit.consensus_accuracy_interval = judged.accuracy, judged.accuracy_interval
    rows, truth, _ = checked.where(checked.labels >= 0)
    audit.confidence[rows] = 1
    # These three may be the crowd's own tensors, so they are copied.
    audit.consensus = audit.consensus.index_put([rows], truth)
    audit.top_classes, audit.top_probs = audit.top_classes.clone(), audit.top_probs.clone()
    audit.top_classes[rows, 0] = truth.to(audit.top_classes)
    audit.top_probs[rows] = torch.eye(audit.top_probs.shape[1])[0]
    if audit.dense_probs is not None:
        audit.dense_probs[rows] = 0
        audit.dense_probs[rows, truth] = 1
    return audit
