"""Copies never vouch for each other or straddle a hold-out, and strays are told from wrong labels."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import T, UserModule, loader, trainer
from scipy import sparse
from scripts import clusters, planted, play
from sklearn.datasets import load_digits, load_iris
from torch import nn
from torch.nn.functional import one_hot, pad
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy import workflow
from lightning_noisy.app.run import Job
from lightning_noisy.data import FileDataModule, PositionDataModule
from lightning_noisy.estimation import Sketch, find_copies
from lightning_noisy.networks import MLP
from lightning_noisy.parts import prints_of
from lightning_noisy.posterior import Checked, copies_and_strays, probe_of_rows, stand_ins, taught_without_copies


def copies(features, classes=2):
    return find_copies(Sketch.of(features), classes)


def digits(size=400):
    data = load_digits()
    true = torch.tensor(data.target[:size])
    given = true.where(torch.rand(size) > 0.2, (true + torch.randint(1, 10, (size,))) % 10)
    return torch.tensor(data.data[:size] / 16).float(), given, true


def f1(flagged, wrong):
    return float(2 * (flagged & wrong).sum() / (flagged.sum() + wrong.sum()))


# Finding copies


@pytest.mark.parametrize(("width", "jitter"), [(2, 0), (2, 1e-5), (8, 0.01), (100, 0.1), (1000, 0.1)])
@pytest.mark.parametrize("times", [2, 10])
def test_every_row_may_have_copies(width, jitter, times):
    rows = torch.randn(150, width).repeat(times, 1) + jitter * torch.randn(150 * times, width)
    assert torch.equal(copies(rows), torch.arange(150).repeat(times))


def test_a_few_copies_are_found_among_more_rows_than_are_compared_with_each_other():
    rows = torch.randn(6000, 32)
    rows[-50:] = rows[:50] + 0.02 * torch.randn(50, 32)
    assert copies(rows).tolist() == [*range(50), *[-1] * 5900, *range(50)]


def test_sparse_rows_are_compared_without_being_made_dense():
    rows = sparse.csr_matrix((np.ones(6000), np.random.default_rng(0).integers(10**6, size=6000), range(0, 6001, 30)))
    edited = rows[10:20].copy()
    edited.data[::30] = 0
    empty = sparse.csr_matrix((3, rows.shape[1]))
    found = copies(sparse.vstack([rows, rows[:10], edited, empty]).tocsr())
    assert found.tolist() == [*range(20), *[-1] * 180, *range(20), -1, -1, -1]


NO_COPIES = {
    "a line": lambda: torch.rand(2000, 1),
    "a plane": lambda: torch.rand(2000, 2),
    "a plane in many columns": lambda: torch.rand(2000, 2) @ torch.randn(2, 50),
    "five columns": lambda: torch.randn(2000, 5),
    "whole numbers": lambda: torch.randint(80, (500, 1)),
    "few discrete columns": lambda: torch.randint(3, (2000, 4)),
    "many discrete columns": lambda: torch.randint(3, (2000, 9)),
    "categories": lambda: one_hot(torch.randint(4, (2000, 5))).flatten(1),
    "one category": lambda: one_hot(torch.randint(100, (1000,))),
    "categories and a number": lambda: torch.cat([torch.randint(2, (2000, 10)), torch.rand(2000, 1)], 1),
    "one column on a large scale": lambda: torch.cat([1e4 * torch.randint(900, (500, 1)), torch.randn(500, 30)], 1),
    "a collapsed network": lambda: torch.ones(500, 64),
    "a network with few states": lambda: torch.randn(12, 64)[torch.randint(12, (500,))],
    "a dead network": lambda: torch.randn(500, 64) * (torch.rand(500, 1) > 0.3),
}


@pytest.mark.parametrize("kind", NO_COPIES)
def test_rows_that_are_close_or_equal_by_chance_are_no_copies(kind):
    assert (copies(NO_COPIES[kind]()) == -1).all()


def test_small_tight_classes_are_no_copies():
    assert (copies(torch.randn(100, 64).repeat(5, 1) + 0.05 * torch.randn(500, 64), classes=100) == -1).all()


@pytest.mark.parametrize("rows", [lambda: torch.randint(2, (300, 24)), lambda: torch.tensor(load_iris().data)])
def test_a_discrete_table_that_was_copied_has_copies(rows):
    groups = copies(rows().repeat(5, 1)).view(5, -1)
    assert (groups >= 0).all()
    assert (groups == groups[0]).all()


def test_a_group_is_represented_by_its_commonest_label():
    groups, labels = torch.tensor([0, 0, 0, -1, 1, 1, 1, -1]), torch.tensor([2, 1, 1, 0, -100, -100, 0, -100])
    assert stand_ins(groups, labels).tolist() == [1, 1, 1, 3, 6, 6, 6, 7]


def test_tokens_have_the_same_print_however_they_are_padded():
    tokens = torch.randint(1000, 30_000, (4, 12))
    padded = {"input_ids": pad(tokens, (0, 5), value=1), "attention_mask": pad(torch.ones_like(tokens), (0, 5))}
    assert torch.equal(prints_of(tokens, 4, tokens.device), prints_of(padded, 4, tokens.device))


# No vouching


@pytest.mark.parametrize("jitter", [0, 0.01])
def test_copies_change_no_finding_from_features(jitter):
    inputs, given, true = digits()
    once = ln.find_label_issues(given, features=inputs)
    five = ln.find_label_issues(given.repeat(5), features=inputs.repeat(5, 1) + jitter * torch.randn(2000, 64))
    assert f1(five.flagged, (given != true).repeat(5)) > f1(once.flagged, given != true) - 0.03
    assert five.noise_rate == pytest.approx(once.noise_rate, abs=0.02)
    assert five.noise_interval == pytest.approx(once.noise_interval, abs=0.03)
    assert (five.duplicates.view(5, -1) == five.duplicates[:400]).all()
    assert (five.duplicates >= 0).all()


def test_of_two_copies_whose_labels_conflict_the_wrong_one_is_flagged():
    inputs, _, true = digits()
    wrong = (true[:20] + 1) % 10
    audit = ln.find_label_issues(torch.cat([wrong, true]), features=torch.cat([inputs[:20], inputs]))
    assert audit.flagged[:20].sum() >= 18
    # Digit 5 looks like a 9.
    assert audit.flagged[20:40].sum() <= 1


def test_the_taught_probe_does_not_learn_a_checked_label_from_its_copy():
    features, labels = torch.randn(200, 150).repeat(2, 1), torch.randint(2, (200,)).repeat(2)
    every, groups = torch.ones(400, dtype=torch.bool), torch.arange(200).repeat(2)
    probe = probe_of_rows(features, labels, every, 2, duplicates=groups)
    assert (probe.predicted == labels).float().mean() < 0.62
    checked = Checked(torch.arange(400), labels, every)
    scores = taught_without_copies(features, torch.arange(400), probe, checked, 2, groups)
    assert (scores.argmax(2) == labels).float().mean(1).max() < 0.62


def test_copies_do_not_confirm_a_crowds_answers():
    inputs, given, true = digits()
    audit = ln.aggregate_labels(given.repeat(5)[:, None].numpy(), features=inputs.repeat(5, 1))
    assert (audit.consensus == true.repeat(5)).float().mean() > 0.93
    assert (audit.duplicates >= 0).all()


def test_a_fit_finds_copies_and_withholds_them_together():
    inputs, given, true = digits()
    audit, robust = ln.LabelAuditCallback(), ln.RobustTrainingCallback()
    play([audit, robust], [torch.full((2000, 10), 0.1)] * 2, given.repeat(5), inputs.repeat(5, 1))
    assert f1(audit.result.flagged, (given != true).repeat(5)) > 0.9
    assert (audit.result.duplicates.view(5, -1) == audit.result.duplicates[:400]).all()
    withheld = robust.posterior._withheld(torch.arange(2000))
    assert set((withheld % 400).bincount().tolist()) == {0, 5}
    read = ln.LabelAuditCallback()
    read.load_state_dict(audit.state_dict())
    assert torch.equal(read.result.duplicates, audit.result.duplicates)
    assert torch.equal(read.result.outliers, audit.result.outliers)


@pytest.mark.parametrize("way", ["fit", "probs"])
def test_a_model_that_has_learned_the_copied_rows_does_not_hide_their_wrong_labels(way):
    inputs, given, true = digits(600)
    rows = torch.cat([torch.arange(600), torch.arange(60).repeat(4)])
    learned = given.where(torch.arange(600) < 60, true)
    probs = (8 * one_hot(learned) + torch.randn(600, 10)).softmax(1)[rows]
    if way == "fit":
        play(callback := ln.LabelAuditCallback(), [probs] * 2, given[rows], inputs[rows])
    audit = callback.result if way == "fit" else ln.find_label_issues(given[rows], probs, inputs[rows])
    assert f1(audit.flagged[:60], (given != true)[:60]) > 0.9


class Drifting(UserModule):
    """Reads tokens, and its features in the first step are unlike all later ones."""

    def __init__(self, drift):
        super().__init__(lambda module, x, y: nn.functional.cross_entropy(module.head(module.read(x)), y))
        self.body, self.drift = nn.EmbeddingBag(2000, 8), drift

    def read(self, tokens):
        return self.body(tokens) + self.drift * (self.global_step == 0)


@pytest.mark.parametrize("drift", [0, 10])
def test_a_network_that_changes_makes_no_copies_and_no_strays(drift):
    tokens, audit = torch.randint(300, 2000, (600, 30)), ln.LabelAuditCallback()
    tokens[-10:] = tokens[:10]
    tokens[-5:, 7] = 299
    data = loader(TensorDataset(tokens, torch.arange(600) % 3), 16, shuffle=True)
    trainer(audit, max_epochs=1).fit(Drifting(drift), data)
    assert audit.result.duplicates.tolist() == [*range(10), *[-1] * 580, *range(10)]
    assert audit.result.outliers is None if drift else audit.result.outliers.max() < 0.5


# Strays


def test_strays_are_told_from_wrong_labels_even_if_they_have_copies():
    clean, noisy = planted(T)
    strays = (5 * torch.randn(5, 6) - 8).repeat(4, 1)
    audit = ln.find_label_issues(torch.cat([noisy, noisy[:20]]), features=torch.cat([clusters(clean), strays]))
    assert (audit.outliers > 0.5).tolist() == [False] * 900 + [True] * 20


def test_pictures_of_another_kind_are_strays_and_hardly_any_digit_is():
    inputs, given, _ = digits(1000)
    assert (copies_and_strays(inputs, given, 10).outliers > 0.5).float().mean() < 0.01
    inputs[:20] = inputs[:20, torch.randperm(64)]
    assert f1(copies_and_strays(inputs, given, 10).outliers > 0.5, torch.arange(1000) < 20) > 0.85


def test_a_rare_class_is_no_stray_though_most_of_its_labels_are_wrong():
    true = torch.tensor([0] * 400 + [1] * 400 + [2] * 10)
    labels = true.index_fill(0, torch.arange(0, 800, 50), 2)
    assert copies_and_strays(torch.randn(810, 8) + 10 * torch.eye(8)[true], labels, 3).outliers.max() < 0.5


@pytest.mark.parametrize("rows", [torch.ones(50, 40), torch.zeros(3, 1), torch.eye(30), torch.full((30, 2), torch.nan)])
def test_features_that_say_nothing_give_no_copy_and_no_stray(rows):
    duplicates, outliers = copies_and_strays(rows, torch.arange(len(rows)) % 2, 2)
    assert (duplicates == -1).all()
    assert ((outliers >= 0) & (outliers <= 0.5)).all()


# The hold-out


def table(times=5):
    inputs, given, _ = digits(200)
    return pd.concat([pd.DataFrame(inputs.numpy()).add_prefix("p").assign(label=given)] * times, ignore_index=True)


def test_copies_are_held_out_together():
    fitted, held_out = FileDataModule(table()).split
    assert (len(fitted), len(held_out)) == (900, 100)
    assert not torch.isin(held_out % 200, fitted % 200).any()


def test_a_fit_goes_by_the_copies_that_its_data_module_found_before_standardising():
    # Standardised, the jitter in the idle columns would be most of each row.
    inputs = pad(torch.randn(150, 40), (0, 30)).repeat(2, 1) + 0.02 * torch.randn(300, 70)
    np.savez("rows.npz", x_train=inputs, y_train=(inputs[:150, 0] > 0).long().repeat(2))
    audit = ln.LabelAuditCallback()
    trainer(audit, max_epochs=1).fit(ln.NoisyClassifier(MLP(70, 2), 2), FileDataModule("rows.npz"))
    assert audit.result.duplicates.bincount().tolist() == [2] * 135


def test_without_copies_the_hold_out_is_drawn_row_by_row():
    frame = table(1)
    assert torch.equal(FileDataModule(frame).split.held_out, FileDataModule(frame, group_copies=False).split.held_out)


def test_the_copies_of_a_reviewed_row_are_trained_on():
    frame = table()
    frame["checked"] = frame.label.where(frame.index < 100).astype("Int64")
    assert (FileDataModule(frame, label="label", reviewed="checked").split.held_out % 200 >= 100).all()


def test_copies_of_a_sentence_are_held_out_together():
    Path("words.conll").write_text("".join(f"name{row % 40} B-PER\nsleeps O\n\n" for row in range(120)))
    fitted, held_out = PositionDataModule("words.conll").split
    assert len(held_out) == 12
    assert not torch.isin(held_out % 40, fitted % 40).any()


def test_a_run_of_an_earlier_release_keeps_its_hold_out():
    frame = table()
    Path("run").mkdir()
    Path("run/run.json").write_text(json.dumps({"format_version": 3, "settings": {}}))
    for _ in range(2):
        held_out = Job(workflow.Settings(frame, "run"), print).kind.data.split.held_out
        assert torch.equal(held_out, torch.randperm(1000, generator=torch.Generator().manual_seed(0))[:100].sort()[0])


@pytest.mark.slow
def test_a_run_reports_copies_strays_and_rows_shared_with_the_test_part():
    inputs, given, true = digits(500)
    inputs[0] = inputs[0, torch.randperm(64)]
    arrays = {"x_train": inputs[:400].repeat(3, 1), "y_train": given[:400].repeat(3)}
    np.savez("rows.npz", **arrays, x_test=inputs[390:], y_test=true[390:])
    result = workflow.run(workflow.Settings("rows.npz", "run", baseline=False, epochs=5))
    audit = result.audit
    assert result.metrics["validation_accuracy"] < 0.92
    assert f1(audit.flagged, (given != true)[:400].repeat(3)) > 0.9
    assert (audit.duplicates.view(3, -1) == audit.duplicates[:400]).all()
    assert audit.shared_with_test.view(3, -1)[:, 390:].all()
    assert audit.shared_with_test.sum() <= 36
    assert (audit.outliers[::400] > 0.5).all()


@pytest.mark.parametrize("count, are_strays", [(8, True), (150, False)])
def test_a_few_blank_rows_are_strays(count, are_strays):
    labels = torch.arange(600) % 3
    features = torch.randn(3, 64)[labels] + torch.randn(600, 64)
    features[:count] = 0
    strays = ln.find_label_issues(labels, features=features).outliers > 0.5
    assert strays[:count].tolist() == [are_strays] * count


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_missing_feature_is_named_unless_its_row_has_no_label(value):
    labels = torch.arange(300) % 3
    features = torch.randn(3, 40)[labels] + torch.randn(300, 40)
    features[7, 2], labels[3] = value, -100
    with pytest.raises(ValueError, match="Row 7 of features"):
        ln.find_label_issues(labels, features=features)
    labels[7] = -100
    assert ln.find_label_issues(labels, features=features).scores.isfinite().all()
