"""The audit of a run, which covers every training row of the file: the held-out ones too."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_noisy import LabelAudit, LabelAuditCallback, MultiLabelAudit, Run, saved
from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.datasets import FileDataModule, Source
from lightning_noisy.app.formats import read
from lightning_noisy.app.run._reviewed import checked_labels, settle, with_review, with_unseen_review
from lightning_noisy.audit import CrowdAudit, Roster, audit_crowd, audit_pairs, vetted
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.posterior import Crowd, Evidence, NoiseModel, find_strays, probe_of_rows
from lightning_noisy.selection import label_margin

_NOT_FINITE = "Training gave no finite predictions. Lower --lr."


class WholeAudit(LabelAuditCallback):
    def of_all_rows(self) -> Any:
        """The audit of every training row, in the file's order."""
        raise NotImplementedError


class WholePositionAudit(WholeAudit):
    """The held-out examples pass through training with no weight, so the ordinary audit covers them."""

    state_key = "WholePositionAudit"

    def of_all_rows(self) -> Any:
        audit = self.result
        if not audit.scores.isfinite().all() or math.isnan(audit.noise_rate):
            raise FloatingPointError(_NOT_FINITE)
        return audit


class _HeldOutAudit(WholeAudit):
    """Predicts the held-out rows after each epoch, and averages that as the auditor does for the fitted rows."""

    state_key = "WholeAudit"
    _probs: Tensor | None = saved("probs")

    def __init__(self, data: FileDataModule) -> None:
        super().__init__()
        self._data = data

    def end_epoch(self, run: Run) -> None:
        super().end_epoch(run)
        if (self._probs is None or not self.tracker.settled) and len(self._data.split.held_out):
            loader: Any = self._data.val_dataloader()
            self._record_held_out(*run.predict(dataset=loader.dataset), run.epoch)

    def _record_held_out(self, logits: Tensor, labels: Tensor, epoch: int) -> None:
        raise NotImplementedError

    def _outliers(self, labels: Tensor) -> Tensor:
        return find_strays(self._data.sketch, labels, self._data.duplicates)

    def _in_file_order(self, of_fitted: Tensor, of_held_out: Tensor | None) -> Tensor:
        """One tensor for all the training rows, with zeros for those that have no value."""
        fitted, held_out = self._data.split
        values = of_fitted.new_zeros(len(self._data.source.index), *of_fitted.shape[1:], device="cpu")
        values[fitted] = of_fitted.cpu()
        if of_held_out is not None:
            values[held_out] = of_held_out.to(values)
        return values


class WholeMultiLabelAudit(_HeldOutAudit):
    def of_all_rows(self) -> MultiLabelAudit:
        source = self._data.source
        probs = self._in_file_order(self.auditor.probs.values, self._probs)
        audit = audit_pairs(source.train.labels, probs, *self.auditor.rates)
        audit = replace(audit, outliers=self._outliers(source.train.labelled.long() - 1))
        return audit if source.review is None else settle(audit, source.review.corrected, audit.labels)

    def _record_held_out(self, logits: Tensor, labels: Tensor, epoch: int) -> None:
        self._probs = _moving_average(self._probs, logits.sigmoid().float().nan_to_num(), 1 / (epoch + 1))


class WholeClassAudit(_HeldOutAudit):
    _running_margins: Tensor | None = saved("running")
    # As they stood at the trusted epoch.
    _margins: Tensor | None = saved("margins")
    _predictions: list[Tensor] | None = saved("predictions")

    def of_all_rows(self) -> LabelAudit:
        data, tracker = self._data, self.tracker
        source, held_out = data.source, data.split.held_out
        if tracker.noise_model is None:
            raise FloatingPointError(_NOT_FINITE)
        top, seen = tracker.evidence.network, tracker.trusted_predictions()[1]
        top = TopPredictions(*map(self._in_file_order, top, self._predictions or (None, None)))
        seen = self._in_file_order(seen, data.given_labels[held_out] != NO_LABEL)
        # A network that seemed to know the labels from its first epoch is set aside, and has no margins.
        margins = None if tracker.margins is None else self._in_file_order(tracker.margins, self._margins)
        inputs = read(source.train.inputs).flatten(1) if tracker.probe and tracker.probe.reads_inputs else None
        evidence = Evidence(top, self._probe(inputs, top.labels, seen), tracker.num_classes)
        audit = tracker.audit_of(evidence, seen, margins)
        noise = tracker.noise_for(evidence, seen)
        crowd_scores = None
        if source.annotations is not None:
            audit, crowd_scores = _audit_answers(source, evidence, noise, inputs, data.duplicates)
        audit = replace(audit, class_names=source.class_names, curves=self.result.curves, held_out=held_out)
        audit = replace(audit, duplicates=data.duplicates, outliers=self._outliers(source.train.labels))
        if source.review is None:
            return audit
        if not data.keep_given_labels:
            return with_unseen_review(audit, source)
        audit = with_review(audit, evidence, noise, source, inputs, crowd_scores)
        return vetted(audit) if isinstance(audit, CrowdAudit) else audit

    def _record_held_out(self, logits: Tensor, labels: Tensor, epoch: int) -> None:
        self._probs = _moving_average(self._probs, logits.softmax(1).float().nan_to_num(), 2 / (epoch + 2))
        margins = label_margin(logits.float().nan_to_num(), labels)
        self._running_margins = _moving_average(self._running_margins, margins, 1 / (epoch + 1))
        if self.tracker.trusted_epoch == epoch:
            self._margins = self._running_margins
            self._predictions = list(TopPredictions.from_dense(self._probs, labels))

    def _probe(self, inputs: Tensor | None, labels: Tensor, seen: Tensor) -> TopPredictions | None:
        """The fit's probe never met the held-out rows. If it read the ``inputs``, a second probe predicts them."""
        probe, held_out = self.tracker.probe, self._data.split.held_out
        if probe is None or probe.predictions is None:
            return None
        second = None
        if inputs is not None and len(held_out):
            second = probe_of_rows(inputs, labels, seen, self.tracker.num_classes, duplicates=self._data.duplicates)
        of_held_out = (None, None) if second is None else second.rows(held_out)
        return TopPredictions(*map(self._in_file_order, probe.predictions, of_held_out))


def _audit_answers(
    source: Source, evidence: Evidence, noise: NoiseModel, inputs: Tensor | None, duplicates: Tensor
) -> tuple[CrowdAudit, Callable[[Tensor], Tensor] | None]:
    """The audit of several annotators' answers before any review is counted, and the scores for a review to teach."""
    assert source.annotations is not None
    answers, workers, rules = source.annotations
    checked = None if source.review is None else checked_labels(source.review)
    crowd = Crowd.of(answers, rules).taught(checked)
    if inputs is not None and crowd.judges_itself:
        labels = answers.majority
        probe = probe_of_rows(inputs, labels, labels != NO_LABEL, answers.num_classes, crowd.probe, duplicates)
        evidence = evidence._replace(probe=probe)
    crowd = crowd.given(evidence, noise.cpu(), most=1.0)
    audit = audit_crowd(crowd, Roster(workers, source.class_names), None, checked)
    return audit, crowd.scores if crowd.judges_itself else None


def _moving_average(mean: Tensor | None, new: Tensor, rate: float) -> Tensor:
    return new if mean is None else mean.lerp(new, rate)
