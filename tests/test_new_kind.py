"""A kind of label that the package lacks, added as docs/architecture.md describes: one number for each example."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import loader, trainer
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.audit import load_audit, save_audit
from lightning_noisy.audit.report import Cards
from lightning_noisy.core import BaseLoss, Task
from lightning_noisy.tasks import Auditor


def huber(outputs, values):
    return F.huber_loss(outputs[:, 0], values, reduction="none")


class ValueTask(Task):
    single_label = False

    def read_labels(self, labels, name):
        return labels.float()

    def check_labels(self, labels, num_classes, name):
        if labels.ndim != 1:
            raise ValueError(f"{name} must be one number for each example.")

    def make_step(self, logits, labels, ignore_index=-100):
        return ln.Step(logits, labels.nan_to_num(), labels.isfinite())

    def base_loss(self, loss=None):
        return BaseLoss(loss or huber)

    def scores(self, logits, labels, log_probs=None):
        return {"loss": (huber(logits, labels.nan_to_num()) * labels.isfinite(), labels.isfinite())}

    def auditor(self):
        return ValueAuditor()


class Regressor(ln.NoisyClassifier):
    min_outputs = 1

    def __init__(self):
        super().__init__(torch.nn.Linear(4, 1), 1, optimizer=partial(torch.optim.SGD, lr=0.1))
        self.label_task = ValueTask()


@dataclass(kw_only=True, eq=False)
class ValueAudit(ln.Audit):
    values: torch.Tensor

    @property
    def seen(self):
        return self.values.isfinite()

    def _columns(self, entries):
        return {"value": self.values[entries].tolist(), "score": self.scores[entries].tolist()}

    def _cards(self, entries, show, top):
        # This borrows the classes' page. A review that corrects the numbers needs a template and a script of its own.
        return Cards(
            template="classes.html",
            script="classes.js",
            class_names=["right", "wrong"],
            for_template=[{"given": value, "suggested": value} for value in self.values[entries].tolist()],
            for_script=[{"given": 0, "suggested": 1} for _ in entries],
        )


class ValueAuditor(Auditor):
    def __init__(self):
        self.table = ln.ExampleTable(2, fill=math.nan).saved_as("table")

    def record(self, step):
        self.table.write(step, torch.stack([step.labels, step.logits[:, 0]], 1))

    def result(self, class_names=None):
        values, predicted = self.table.values.T.clone()
        scores = (values - predicted).abs().nan_to_num().tanh()
        flagged = scores > 0.9
        rate = float(flagged.float().mean())
        return ValueAudit(values=values, scores=scores, flagged=flagged, noise_rate=rate, noise_interval=(0, 1))


def test_a_view_is_three_members():
    scores = torch.tensor([0.25, 0, 0.75])
    values = torch.tensor([1, math.nan, 9999])
    audit = ValueAudit(values=values, scores=scores, flagged=scores > 0.5, noise_rate=0.5, noise_interval=(0, 1))
    assert audit.next_to_review(3) == [2, 0] and sorted(audit.sample(3)) == [0, 2]
    load_audit(save_audit(audit)).write("out")
    assert Path("out/issues.csv").read_text().splitlines()[:2] == ["index,id,value,score", "2,2,9999.0,0.75"]
    assert "The error rate of the 2 labels is not known; 1 is disputed" in Path("out/report.html").read_text(
        encoding="utf-8"
    )


def test_a_fit_audits_the_new_kind_and_a_fresh_callback_reads_it_back():
    inputs, wrong = torch.randn(300, 4), torch.arange(300) % 10 == 0
    fit = trainer(audit := ln.LabelAuditCallback(out="out"), max_epochs=6)
    fit.fit(Regressor(), loader(TensorDataset(inputs, inputs.sum(1) + 8 * wrong), 30))
    assert torch.equal(audit.result.flagged, wrong)
    assert {path.name for path in Path("out").iterdir()} == {"issues.csv", "report.html", "metrics.json"}
    fit.save_checkpoint("fit.ckpt")
    (fresh := ln.LabelAuditCallback()).load_state_dict(torch.load("fit.ckpt")["callbacks"][audit.state_key])
    assert fresh.result.to_frame().equals(audit.result.to_frame())


def test_fractions_that_change_at_every_visit_are_noticed():
    class Redrawn(TensorDataset):
        def __getitem__(self, row):
            return self.tensors[0][row], torch.rand(())

    with pytest.raises(ValueError, match="label"):
        trainer(ln.LabelAuditCallback(), max_epochs=3).fit(Regressor(), loader(Redrawn(torch.randn(60, 4)), 30))
