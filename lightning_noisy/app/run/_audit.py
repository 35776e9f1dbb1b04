"""The audit of a run, which covers every training row of the file."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_noisy import LabelAudit, LabelAuditCallback, MultiLabelAudit, Run, saved
from lightning_noisy.app.datasets import FileDataModule
from lightning_noisy.app.formats import read
from lightning_noisy.app.run._crowd import of_answers
from lightning_noisy.app.run._reviewed import of_version_1, settle, with_review
from lightning_noisy.audit import CrowdAudit, audit_pairs, vetted
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.posterior import Evidence, probe_of_rows
from lightning_noisy.selection import label_margin


class WholeAudit(LabelAuditCallback):
    """Audits the held-out rows too, from their predictions over the same epochs. A subclass serves each auditor."""

    state_key = "WholeAudit"
    _probs: Tensor | None = saved("probs")

    def __init__(self, data: FileDataModule) -> None:
        super().__init__()
        self._data = data

    def end_epoch(self, run: Run) -> None:
        super().end_epoch(run)
        if not self.tracker.settled and len(self._data.split[1]):
            self._record_held_out(*run.predict(dataset=self._data.val_dataloader().dataset), run.epoch)

    def of_all_rows(self) -> LabelAudit | MultiLabelAudit:
        """The audit of every training row, in the file's order. Corrected rows are never suspects."""
        source, ids = self._data.source, self._data.source.ids
        if ids is None and self._data.keep_given_labels and not self._data._is_demo:
            ids = list(map(source.content_id, range(len(source.index))))
        lines = [] if source.review is None else list(source.review.lines.values())
        places = {"ids": ids, "_positions": source.index, "_index": self._data._index}
        return replace(self._audit(), class_names=source.class_names, _decisions=lines, **places)

    def _record_held_out(self, logits: Tensor, labels: Tensor, epoch: int) -> None:
        raise NotImplementedError

    def _audit(self) -> Any:
        raise NotImplementedError

    def _in_file_order(self, own: Tensor, held: Tensor | None) -> Tensor:
        """Values of the fitted rows and of the held-out ones, in the file's order."""
        fitted, held_out = self._data.split
        rows = own.new_zeros(len(self._data.source.index), *own.shape[1:], device="cpu")
        rows[fitted] = own.cpu()
        if held is not None:
            rows[held_out] = held.to(rows)
        return rows


class _WholePairAudit(WholeAudit):
    def _record_held_out(self, logits: Tensor, labels: Tensor, epoch: int) -> None:
        self._probs = _moving_average(self._probs, logits.sigmoid().float().nan_to_num(), 1 / (epoch + 1))

    def _audit(self) -> MultiLabelAudit:
        probs = self._in_file_order(self.auditor.probs.values, self._probs)
        audit, review = (
            audit_pairs(self._data.source.train.labels, probs, *self.auditor.rates),
            self._data.source.review,
        )
        return audit if review is None else settle(audit, review.corrected, audit.labels)


class _WholeClassAudit(WholeAudit):
    _running_margins: Tensor | None = saved("running")
    # As they stood at the trusted epoch.
    _margins: Tensor | None = saved("margins")
    _predictions: list[Tensor] | None = saved("predictions")

    def _record_held_out(self, logits: Tensor, labels: Tensor, epoch: int) -> None:
        self._probs = _moving_average(self._probs, logits.softmax(1).float().nan_to_num(), 2 / (epoch + 2))
        margins = label_margin(logits.float().nan_to_num(), labels)
        self._running_margins = _moving_average(self._running_margins, margins, 1 / (epoch + 1))
        if self.tracker.trusted_epoch == epoch:
            self._margins = self._running_margins
            self._predictions = list(TopPredictions.from_dense(self._probs, labels))

    def _audit(self) -> LabelAudit:
        source, noise = self._data.source, self.tracker._noise
        if noise is None:
            raise FloatingPointError("Training gave no finite predictions. Lower --lr.")
        top, seen = self.tracker.trusted_predictions()
        whole = TopPredictions(*map(self._in_file_order, top, self._predictions or (None, None)))
        seen = self._in_file_order(seen, self._data._as_given.labelled[self._data.split[1]])
        assert self.tracker.margins is not None
        margins = self._in_file_order(self.tracker.margins, self._margins)
        evidence = Evidence(whole, self._probe(whole, seen), len(noise.bias))
        audit, noise = self.tracker._audit_of(evidence, seen, margins), self.tracker._noise_for(evidence, seen)
        reads_inputs = self.tracker._probe is not None and self.tracker._probe.reads_inputs
        inputs, scores = read(source.train.inputs).flatten(1) if reads_inputs else None, None
        if source.annotations is not None:
            audit, scores = of_answers(source, evidence, noise, inputs)
        audit = replace(audit, _curves=self.result._curves, _held_out=self._data.split[1])
        if source.review is None:
            return audit
        if not self._data.keep_given_labels:
            return of_version_1(audit, source)
        audit = with_review(audit, evidence, noise, source, inputs, scores)
        return vetted(audit) if isinstance(audit, CrowdAudit) else audit

    def _probe(self, whole: TopPredictions, seen: Tensor) -> TopPredictions | None:
        """The fit's probe never met the held-out rows. If it read the inputs, one more does."""
        part, held_out = self.tracker._probe, self._data.split[1]
        if part is None or (own := part.predictions) is None:
            return None
        held: Any = (None, None)
        if part.reads_inputs and len(held_out):
            held = probe_of_rows(
                read(self._data.source.train.inputs).flatten(1), whole.labels, seen, self.tracker._num_classes
            )
            held = (None, None) if held is None else held.rows(held_out)
        return TopPredictions(*map(self._in_file_order, own, held))


def whole_audit(data: FileDataModule) -> WholeAudit:
    return (_WholeClassAudit if data.task.single_label else _WholePairAudit)(data)


def _moving_average(mean: Tensor | None, new: Tensor, rate: float) -> Tensor:
    return new if mean is None else mean.lerp(new, rate)
