"""Every kind of audit answers the same calls, and a checkpoint holds it."""

import csv
import io
import json
import math
import uuid
from dataclasses import fields, replace
from functools import cache
from pathlib import Path

import crowds
import pandas as pd
import positions
import pytest
import torch
import torch.nn.functional as F
from bs4 import BeautifulSoup
from helpers import UserModule, dataset, loader, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.audit import Audit, load_audit, save_audit
from lightning_noisy.noise import corrupt_labels, corrupt_multilabel, symmetric_transition

SIZE = 120
CLEAN = torch.arange(SIZE) % 3
NOISY = corrupt_labels(CLEAN, symmetric_transition(3, 0.3), seed=0)
INPUTS = dataset(SIZE).tensors[0] + 3 * F.one_hot(CLEAN, 6)
CLASSES = TensorDataset(INPUTS, NOISY)
TAGS = TensorDataset(INPUTS, corrupt_multilabel(F.one_hot(CLEAN), 0.2, 0.1, seed=0).float())
VERIFIED = {row: int(CLEAN[row]) for row in range(40)}
CROWD = crowds.crowd([0.8, 0.7, 0.6, 0.1], size=SIZE)


def fit_classes(*callbacks, **flags):
    trainer(*callbacks, **flags).fit(UserModule(), loader(CLASSES, 30))


def fit_crowd(callback):
    crowds.fit(CROWD, callback, epochs=2)


def fit_pairs(callback):
    trainer(callback).fit(UserModule(lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), y)), loader(TAGS, 10))


def fit_tags(callback):
    torch.manual_seed(0)
    module = ln.MultiLabelNoisyClassifier(nn.Linear(6, 3), 3, positive_rate=0.2, negative_rate=0.1)
    trainer(callback).fit(module, loader(TAGS, 30))


def fit_sentences(callback):
    x, true = positions.draw((SIZE, 6))
    positions.fit(positions.Module(), x, positions.unmarked(true, 0.3), callback, size=20)


def fit_masks(callback):
    x, true = positions.draw((SIZE, 2, 2))
    x, true = (grid.repeat_interleave(4, 1).repeat_interleave(4, 2) for grid in (x, true))
    true[::10] = 0
    module = positions.Module(lambda m, x, y: F.cross_entropy(m(x).movedim(-1, 1), y))
    positions.fit(module, x, true, callback, size=10)


KINDS = {
    "classes": (ln.LabelAuditCallback, fit_classes),
    "verified": (lambda: ln.LabelAuditCallback(verified=VERIFIED, class_names="abc"), fit_classes),
    "crowd": (lambda: ln.CrowdCallback(CROWD.answers), fit_crowd),
    "pairs": (ln.LabelAuditCallback, fit_pairs),
    "tags": (ln.LabelAuditCallback, fit_tags),
    "sentences": (ln.LabelAuditCallback, fit_sentences),
    "masks": (ln.LabelAuditCallback, fit_masks),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


@cache
def fitted(kind):
    make, fit = KINDS[kind]
    fit(callback := make())
    return callback


def through_a_file(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def assert_same(first, second):
    assert type(first) is type(second)
    for name in (field.name for field in fields(first)):
        ours, theirs = getattr(first, name), getattr(second, name)
        if isinstance(ours, pd.DataFrame):
            pd.testing.assert_frame_equal(ours, theirs)
        elif torch.is_tensor(ours) or hasattr(ours, "_fields"):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        else:
            assert ours == theirs, name


@pytest.fixture
def change_the_estimator(monkeypatch):
    def change():
        for name, value in {
            "_label_audit.share_to_flag": lambda noise: 0.9,
            "_with_checks.verified_rate": lambda *_: None,
            "_crowd_audit.suspicion": torch.sigmoid,
            "_multi_label_audit._scaled_to_sum": lambda odds, chosen, totals: chosen * odds.sigmoid(),
            "_position_audit.Snapshots.count_flags": lambda snapshots: torch.zeros(SIZE),
        }.items():
            monkeypatch.setattr(f"lightning_noisy.audit.{name}", value)

    return change


@each_kind
def test_every_kind_ranks_samples_and_sums_up(kind):
    audit = fitted(kind).result
    assert isinstance(audit, Audit) and audit.seen.shape == (SIZE,) and audit.flagged.any()
    assert 0 <= audit.noise_interval[0] <= audit.noise_rate <= audit.noise_interval[1] <= 1
    unchecked = set(range(SIZE)) - set(VERIFIED if audit.num_verified else ())
    for rows in (audit.sample, audit.next_to_review):
        assert sorted(rows(SIZE + 1)) == sorted(unchecked)
        assert rows(5) == rows(9)[:5] and rows(0) == []
        with pytest.raises(ValueError, match="n must"):
            rows(-1)
    assert audit.sample(9) != audit.sample(9, seed=1)
    frame = audit.to_frame(ids=[f"row {row}" for row in range(SIZE)])
    assert frame.score.is_monotonic_decreasing and frame.flagged.sum() == audit.metrics()["flagged"]
    assert frame["index"].tolist() == audit.ranking.view(len(frame), -1)[:, 0].tolist()
    assert frame.id.tolist() == [f"row {row}" for row in frame["index"]]
    assert ("95% confidence" if audit.num_verified else "needs a spot check") in audit.summary().how_sure


@each_kind
def test_every_kind_writes_the_same_files(kind):
    audit = replace(fitted(kind).result, file_rows=torch.arange(SIZE) + 1000)
    right = {"ours": torch.ones(9, dtype=torch.bool), "theirs": torch.zeros(9, dtype=torch.bool)}
    page = {"title": "Mine", "facts": {"Epochs": "2"}, "notes": ["Read."], "curves": {"loss": [2, 1]}, "top": 3}
    metrics = audit.write("out", metrics={"more": math.nan}, comparison=right, **page)
    names = {path.name for path in Path("out").iterdir()}
    assert names == {"issues.csv", "report.html", "metrics.json", *["reliability.csv"] * (kind == "crowd")}
    assert json.loads(Path("out/metrics.json").read_text()) == audit.metrics() | {"more": None}
    assert metrics.keys() == {*audit.metrics(), "more"}
    header, first, *_ = csv.reader(Path("out/issues.csv").read_text().splitlines())
    assert header == list(audit.to_frame()) and int(first[0]) == 1000 + audit.ranking.flatten()[0]
    soup = BeautifulSoup(Path("out/report.html").read_text(encoding="utf-8"), "html.parser")
    assert [item.text for item in soup.select(".summary li")] == list(audit.summary()[:3])
    assert soup.h1.text == "Mine" and len(soup.select("figure.suspect")) == 3
    assert soup.select("#training svg") and "ours did better" in soup.select_one("#comparison").text
    assert "--corrections" in soup.select_one("#review").text


@each_kind
def test_a_checkpoint_reads_back_the_same_whatever_the_estimator_becomes(kind, change_the_estimator):
    state = through_a_file(fitted(kind).state_dict())
    change_the_estimator()
    (again := KINDS[kind][0]()).load_state_dict(state)
    assert_same(again.result, fitted(kind).result)
    again.result.to_html("report.html")
    # Saved once more, it is still the first one.
    again.load_state_dict(through_a_file(again.state_dict()))
    assert_same(again.result, fitted(kind).result)

    state["values"]["result"] = None
    again.load_state_dict(state)
    with pytest.raises(AssertionError):
        assert_same(again.result, fitted(kind).result)


def test_the_saved_audit_stands_until_training_goes_on(change_the_estimator):
    (first := trainer(saved := ln.LabelAuditCallback())).fit(UserModule(), loader(CLASSES, 30))
    first.save_checkpoint("two.ckpt")
    change_the_estimator()
    trainer(finished := ln.LabelAuditCallback()).fit(UserModule(), loader(CLASSES, 30), ckpt_path="two.ckpt")
    assert_same(finished.result, saved.result)
    trainer(on := ln.LabelAuditCallback(), max_epochs=3).fit(UserModule(), loader(CLASSES, 30), ckpt_path="two.ckpt")
    assert on.result.flagged.sum() == 0.9 * SIZE


@pytest.mark.parametrize("kind", ["verified", "crowd", "sentences"])
def test_saving_checkpoints_does_not_change_the_result(kind):
    def result(*saving):
        callback = KINDS[kind][0]()
        flags = {"max_steps": 14, "max_epochs": 4, "enable_checkpointing": bool(saving)}
        if kind == "sentences":
            x, true = positions.draw((SIZE, 6))
            flags["epochs"] = flags.pop("max_epochs")
            positions.fit(positions.Module(), x, true, callback, *saving, size=30, **flags)
        else:
            data = TensorDataset(CROWD.x[:, :6], CROWD.true) if kind == "crowd" else CLASSES
            trainer(callback, *saving, **flags).fit(UserModule(), loader(data, 30))
        return callback.result

    assert_same(result(ModelCheckpoint("saved", every_n_train_steps=1)), result())


def test_a_failed_audit_does_not_cost_the_checkpoint(monkeypatch):
    monkeypatch.setattr("lightning_noisy.audit._label_audit.share_to_flag", lambda noise: math.nan)
    fit_classes(callback := ln.LabelAuditCallback())
    with pytest.warns(UserWarning, match="no finished audit"):
        assert callback.state_dict()["values"]["result"] is None


def test_a_saved_audit_is_exact_and_small_with_many_classes():
    size, count = 5000, 1000
    labels = torch.arange(size) % count
    probs = (8 * F.one_hot(labels.where(torch.rand(size) > 0.2, labels.flip(0))) + torch.randn(size, count)).softmax(1)
    audit = ln.find_label_issues(labels, probs)
    torch.save(save_audit(audit), "audit.pt")
    assert_same(load_audit(torch.load("audit.pt", weights_only=True)), audit)
    assert Path("audit.pt").stat().st_size < 17 * size + 0.05 * audit.transition_matrix.nbytes


def test_a_crowds_result_needs_no_answers_and_any_names_can_be_saved():
    (again := ln.CrowdCallback()).load_state_dict(through_a_file(fitted("crowd").state_dict()))
    assert_same(again.result, fitted("crowd").result)
    names = [uuid.UUID(int=number) for number in range(4)]
    audit = ln.aggregate_labels(CROWD.answers.assign(worker=[names[worker] for worker in CROWD.answers.worker]))
    assert load_audit(through_a_file(save_audit(audit))).workers.index.tolist() == list(map(str, names))
    # As when they are too many to save.
    torch.testing.assert_close(replace(audit, dense_probs=None).probs, audit.probs)


@pytest.mark.parametrize("kind", ["pairs", "tags"])
def test_the_rates_of_the_tags_add_up_to_the_headline(kind):
    audit = fitted(kind).result
    lost, gained = audit.positive_rate, audit.negative_rate
    true_share = ((audit.labels == 1).float().mean(0) - gained) / (1 - lost - gained)
    assert float((true_share * lost + (1 - true_share) * gained).mean()) == pytest.approx(audit.noise_rate, abs=0.01)
