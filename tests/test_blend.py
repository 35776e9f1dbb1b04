"""The classical models that ``run`` adds to a network on a table."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from lightning_noisy import NoisyClassifier
from lightning_noisy.app.cli import main
from lightning_noisy.app.models import _blending
from lightning_noisy.app.models._blend import Blend
from lightning_noisy.app.models._blending import Examples, fit_blend
from lightning_noisy.app.run import Job
from lightning_noisy.data import read_inputs
from lightning_noisy.estimation import _linear
from lightning_noisy.networks import BlendedMLP
from lightning_noisy.workflow import Settings, label, run

STORED = Path(__file__).parent / "stored" / "model-3"
FEW = {"epochs": 3, "baseline": False}


@pytest.fixture(autouse=True)
def few_trees(monkeypatch):
    monkeypatch.setattr(_blending, "_TREES", 30)


def thresholds(size=900, noise=0.15):
    """Two heavy-tailed columns decide, as a forest finds at once and a small network does not."""
    random = np.random.default_rng(0)
    x = random.normal(size=(size, 3))
    true = ((x[:, 0] > 0) ^ (x[:, 1] > 0.3)).astype(int)
    table = pd.DataFrame(np.exp(4 * x), columns=["u", "v", "w"])
    table["label"], table["truth"] = np.where(random.random(size) < noise, 1 - true, true), true
    return table.assign(split=np.where(np.arange(size) < 200, "test", "train"))


def test_the_logistic_regression_is_scikit_learns(monkeypatch):
    monkeypatch.setattr(_linear, "_PENALTIES", (3.0,))
    x = torch.randn(200, 4)
    y = (x[:, :3] + torch.randn(200, 3)).argmax(1)
    weights, left_out = _linear.fit_logistic(x, F.one_hot(y).float()[:, None], folds := _linear.folds_of(200))
    theirs = LogisticRegression(C=1 / 3, tol=1e-8)
    assert np.allclose((x @ weights[:-1] + weights[-1]).softmax(1), theirs.fit(x, y).predict_proba(x), atol=5e-3)
    assert np.allclose(
        left_out[folds[0], 0], theirs.fit(x[~folds[0]], y[~folds[0]]).predict_proba(x[folds[0]]), atol=1e-2
    )


def test_the_forest_in_tensors_predicts_as_the_one_that_was_fitted(monkeypatch):
    fitted, fit = [], RandomForestRegressor.fit
    monkeypatch.setattr(RandomForestRegressor, "fit", lambda *arguments: fitted.append(fit(*arguments)) or fitted[0])
    x, new = torch.randn(150, 4), torch.randn(50, 4)
    tensors, _ = _blending._fit_forest(x, F.one_hot(x[:, :3].argmax(1)).float()[:, None], 0)
    ours = Blend(tensors | {"transition": torch.eye(3)[None]})._forest(new)[:, 0]
    assert np.allclose(ours, fitted[0].predict(new.numpy()), atol=1e-3)


def test_many_rare_categories_do_not_blind_the_forest():
    x = torch.cat([torch.randn(450, 2), F.one_hot(torch.randint(200, (450,)), 200)], 1)
    true = ((x[:, 0] > 0) ^ (x[:, 1] > 0.5)).long()
    out_of_bag = _blending._fit_forest(x, F.one_hot(true).float()[:, None], 0)[1]
    assert (out_of_bag[:, 0].argmax(1) == true).float().mean() > 0.95


def test_a_network_that_has_undone_lopsided_noise_is_not_outvoted():
    x = torch.randn(2400, 4)
    true, transition = (x[:, 0] > 0).long(), torch.tensor([[0.55, 0.45], [0.02, 0.98]])
    y, logits = torch.multinomial(transition[true], 1)[:, 0], 9 * F.pad(x[:, :1], (1, 0))
    found = fit_blend(Examples(x[400:], y[400:]), Examples(x[:200], y[:200]), logits[:200], transition[None], 0)
    assert (found.blend(x[200:400], logits[200:400]).argmax(1) == true[200:400]).float().mean() > 0.96
    assert not found.needs_forest


def test_a_slight_lead_on_many_noisy_labels_does_not_take_all():
    labels = F.one_hot(torch.arange(20_000) % 2).float()[:, None]
    slight, plain = (
        _blending._shares(torch.stack([0.25 + own * labels, 0.25 + 0.5 * labels]), labels) for own in (0.502, 0.6)
    )
    assert 0.5 < slight[0] < 0.6 < 0.95 < plain[0]


def test_with_several_labels_it_predicts_as_many_as_it_expects():
    x = torch.randn(700, 3)
    logits = x - 1.5
    y = torch.bernoulli(logits.sigmoid()).long()
    y[::7, 0] = -100
    found = fit_blend(
        Examples(x[200:], y[200:]), Examples(x[:200], y[:200]), logits[:200], torch.eye(2).repeat(3, 1, 1), 0
    )
    predicted, plain, given = (own.float().mean() for own in (found.blend(x, logits) > 0, logits > 0, y == 1))
    assert plain < 0.1 < 0.18 < predicted < given + 0.04


@pytest.mark.slow
def test_a_run_finds_the_forest_and_every_way_of_loading_it_predicts_the_same():
    (table := thresholds()).to_csv("data.csv", index=False)
    result = run(settings := Settings("data.csv", "out", true_label="truth", **FEW))
    assert result.metrics["test_accuracy"] > 0.9
    assert "random forest" in result.summary
    predicted = pd.read_csv(label("out", "data.csv"))["predicted_label"]
    assert (predicted == table["truth"])[:200].mean() == pytest.approx(result.metrics["test_accuracy"])
    saved = torch.load("out/model.ckpt", weights_only=True)
    module, inputs = (
        NoisyClassifier.load_from_checkpoint("out/model.ckpt").eval(),
        read_inputs(table, saved["preprocessing"]),
    )
    exported = torch.export.export(module.model, (inputs[:2],), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()
    for model in (module, exported, torch.jit.script(module.model)):
        assert model(inputs).argmax(1).tolist() == predicted.tolist()
    assert run(settings).metrics == result.metrics
    main(["fit", "--config", "out/config.yaml", "--trainer.logger", "false"])
    again = torch.load("checkpoints/blended.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(again, saved["state_dict"])
    assert run(Settings("data.csv", "alone", true_label="truth", model="mlp", **FEW)).metrics["test_accuracy"] < 0.75


@pytest.mark.parametrize("by_rule", [False, True])
def test_after_a_review_the_forest_stays_only_if_it_does_not_copy_the_mistakes(by_rule):
    table = thresholds()
    if by_rule:
        table["label"] = table["truth"].where(table["w"] < 20, 1)
    table["verified"] = table["truth"].where(table.index % 5 == 0).astype("Int64")
    result = run(Settings(table, "out", true_label="truth", verified="verified", **FEW))
    assert ("the network alone" in result.summary) == by_rule
    assert by_rule or result.metrics["test_accuracy"] > 0.9


def test_a_rare_class_gets_scores_of_its_own():
    random = np.random.default_rng(0)
    rare = np.arange(400) % 8 == 0
    table = pd.DataFrame({"size": random.normal(size=400) + 2 * rare, "label": np.where(rare, "fraud", "fine")})
    result = run(Settings(table.assign(split=["test"] * 160 + ["train"] * 240), "out", epochs=3))
    rows = pd.read_csv(label("out", table[:160]))
    found, metrics = rows["predicted_label"] == "fraud", result.metrics
    assert metrics["test_balanced_accuracy"] == pytest.approx(balanced_accuracy_score(rare[:160], found))
    assert metrics["test_rarest_recall"] == pytest.approx(found[rare[:160]].mean())
    assert metrics["test_rarest_precision"] == pytest.approx(rare[:160][found].mean())
    chances = rows["confidence"].where(found, 1 - rows["confidence"])
    assert metrics["test_rarest_auc"] == pytest.approx(roc_auc_score(rare[:160], chances), abs=0.01)
    assert {"test_macro_f1", "early_stopping_test_balanced_accuracy", "validation_balanced_accuracy"} <= set(metrics)
    assert "Test recall of fraud" in result.summary
    assert "Test recall of fraud" in Path("out/report.html").read_text(encoding="utf-8")


def test_weights_with_no_blend_take_it_away():
    network, x, y = BlendedMLP(2, 2, 4).eval(), torch.randn(40, 2), torch.arange(40) % 2
    plain, before = network.state_dict(), network(x)
    network.blend = fit_blend(Examples(x, y), Examples(x, y), before.detach(), torch.eye(2)[None], 0).blend
    assert not torch.allclose(network(x), before)
    assert torch.equal(network.train()(x), before)
    network.load_state_dict(plain)
    assert torch.equal(network.eval()(x), before)


def test_a_stored_blend_labels_the_same_and_knows_its_run(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    again, stored = pd.read_csv(label("run", "table.csv", "again.csv")), pd.read_csv("labels.csv")
    pd.testing.assert_frame_equal(again, stored, atol=1.5e-4)
    assert Job(Settings("table.csv", "run", **FEW), print).fit.recipe.blends
