"""compare_models: reading its inputs, the rows that it asks for, and what it makes of the answers."""

import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_noisy import compare_models

NAMES = np.array(["ash", "beech", "cedar"])


@cache
def problem(seed=0, size=1500):
    """A fifth of the labels follow a rule. One model has learned it, and so agrees best with the labels."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=size)
    by_rule, hard = rng.random(size) < 0.2, rng.random(size) < 0.1
    labels, good = (truth + by_rule) % 3, (truth + 2 * hard) % 3
    mimic = np.where(by_rule & (rng.random(size) < 0.7), labels, good)
    return labels, truth, {"mimic": mimic, "good": good, "weak": (good + (rng.random(size) < 0.3)) % 3}


def pair(models):
    return {name: models[name] for name in ("mimic", "good")}


def answers(truth, rows):
    return {row: truth[row] for row in rows}


def accuracies(models, truth):
    return np.array([(classes == truth).mean() for classes in models.values()])


def test_checks_find_the_better_model_where_the_labels_prefer_the_worse():
    labels, truth, models = problem()
    first = compare_models(labels, pair(models))
    assert list(first) == ["agreement"]
    assert first.agreement.tolist() == [(models[name] == labels).mean() for name in first.index]
    assert first.agreement.idxmax() == "mimic"
    rows = first.attrs["to_check"]
    assert (models["mimic"] != models["good"])[rows].sum() == 85
    table = compare_models(labels, pair(models), answers(truth, rows[:30]))
    assert table.settled.to_dict() == {"mimic": True, "good": False}
    assert table.difference.tolist() == pytest.approx((table.accuracy - table.accuracy["good"]).tolist())
    assert not {*rows[:30]} & {*table.attrs["to_check"]}
    other = compare_models(labels, pair(models), answers(truth, rows[:30]), reference="mimic")
    assert other.difference_low["good"] == pytest.approx(-table.difference_high["mimic"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*random sample")
@pytest.mark.parametrize(
    "way", ["asked", "random", "random then asked", "model dropped", "model added", "some skipped", "labels mended"]
)
def test_estimates_are_unbiased_and_intervals_hold(way):
    errors, held = [], []
    for seed in range(150):
        labels, truth, three = problem.__wrapped__(seed)
        asked_of = three if way == "model dropped" else pair(three)
        models = three if way == "model added" else pair(three)
        rows = np.random.default_rng([1, seed]).permutation(1500)[: 60 * way.startswith("random")].tolist()
        if way != "random":
            rows += compare_models(labels, asked_of, answers(truth, rows), num_to_check=140).attrs["to_check"]
        if way == "some skipped":
            del rows[9::15]
        if way == "labels mended":
            labels[rows] = truth[rows]
        table, true = compare_models(labels, models, answers(truth, rows), reference="good"), accuracies(models, truth)
        gap = table.loc["mimic"]
        errors.append([*(table.accuracy - true), gap.difference - true[0] + true[1]])
        held.append([*table.low.le(true) & table.high.ge(true), gap.difference_low <= true[0] - true[1]])
        held[-1][-1] &= true[0] - true[1] <= gap.difference_high
    # A new model leaves few rows in the sample, and a rough difference is then often cut to what is possible.
    errors = np.array(errors)[:, : -1 if way == "model added" else None]
    assert np.isnan(errors).mean() < 0.02
    assert (abs(np.nanmean(errors, 0)) < 3.5 * np.nanstd(errors, 0) / 150**0.5).all()
    assert np.mean(held, 0).min() >= 0.93


@pytest.mark.slow
def test_equal_models_are_seldom_settled_however_often_one_looks():
    settled = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        truth, place = rng.integers(3, size=1000), rng.permutation(1000)
        labels = (truth + (rng.random(1000) < 0.3)) % 3
        models = {"a": (truth + (place < 200)) % 3, "b": (truth + (place >= 800)) % 3}
        rows = compare_models(labels, models).attrs["to_check"]
        looks = (compare_models(labels, models, answers(truth, rows[:count])) for count in range(5, 101, 5))
        settled += any(table.settled.any() for table in looks)
    assert settled <= 3


def test_checking_every_row_gives_the_exact_figures():
    labels, truth, models = problem()
    table = compare_models(labels, models, truth)
    for column in ("accuracy", "low", "high"):
        assert table[column].tolist() == pytest.approx(accuracies(models, truth))
    assert table.difference_low.tolist() == pytest.approx(table.difference_high.tolist())
    assert table.attrs["to_check"] == []


def test_rows_where_the_models_differ_give_a_difference_and_no_accuracy():
    labels, truth, models = problem()
    rows = compare_models(labels, pair(models), differing=1).attrs["to_check"]
    with pytest.warns(UserWarning, match="no random sample of the rows where the models agree"):
        table = compare_models(labels, pair(models), answers(truth, rows))
    true = accuracies(pair(models), truth)
    assert table.accuracy.isna().all() and (table.low < true).all() and (true < table.high).all()
    assert table.difference["mimic"] == pytest.approx(true[0] - true[1], abs=0.02)


@pytest.mark.parametrize("picked", ["disputed", "only the mistakes"])
def test_hand_picked_rows_are_not_taken_for_a_sample(picked):
    labels, truth, models = problem()
    rows = np.flatnonzero(labels != (models["good"] if picked == "disputed" else truth))[:150]
    with pytest.warns(UserWarning, match="random sample") as warned:
        table = compare_models(labels, pair(models), answers(truth, rows))
    assert "not a random sample" in str(warned[0].message) and warned[0].filename == __file__
    true = accuracies(pair(models), truth)
    assert table.accuracy.isna().all() and (table.low < true).all() and (true < table.high).all()


def test_one_model_and_two_that_are_the_same():
    labels, truth, models = problem()
    one, twins = {"a": models["good"]}, {"a": models["good"], "b": models["good"]}
    verified = answers(truth, compare_models(labels, one).attrs["to_check"])
    with warnings.catch_warnings(action="error"):
        alone, both = (compare_models(labels, some, verified) for some in (one, twins))
    assert alone.low["a"] < accuracies(one, truth)[0] < alone.high["a"] < alone.low["a"] + 0.2
    assert both.loc["b"].tolist() == alone.loc["a"].tolist()


def test_every_form_of_input_means_the_same():
    labels, truth, models = problem()
    mimic, good = pair(models).values()
    rows = compare_models(labels, pair(models)).attrs["to_check"]
    expected, named = compare_models(labels, pair(models), answers(truth, rows)), answers(NAMES[truth], rows)
    probs, index = np.eye(3)[good] * 0.7 + 0.1, [f"row {row}" for row in range(1500)]
    frame = pd.DataFrame(probs, index, NAMES)
    by_index = pd.Series(NAMES[truth], index).iloc[rows]
    forms = [
        (torch.tensor(labels), torch.tensor(mimic), torch.tensor(probs).log().bfloat16(), answers(truth, rows)),
        (labels.tolist(), mimic[:, None].astype(float), probs.tolist(), pd.Series(truth)[rows]),
        (labels + 1, mimic + 1, probs, answers(truth + 1, rows)),
        (labels * 5000, mimic * 5000, good * 5000, answers(truth * 5000, rows)),
        (NAMES[labels], NAMES[mimic].tolist(), pd.Categorical(NAMES[good]), named),
        (NAMES[labels], np.eye(3)[mimic], probs, named),
        (pd.Series(NAMES[labels], index), pd.Series(NAMES[mimic], index)[::-1], frame.iloc[::-1, ::-1], by_index),
        (NAMES[labels], pd.DataFrame(np.eye(3)[mimic], index, NAMES).iloc[:, ::-1], frame, by_index),
    ]
    for given, first, second, verified in forms:
        pd.testing.assert_frame_equal(compare_models(given, {"mimic": first, "good": second}, verified), expected)
    pd.testing.assert_frame_equal(compare_models(labels, pd.DataFrame(pair(models)), answers(truth, rows)), expected)
    pd.testing.assert_frame_equal(compare_models(NAMES[labels], pair(models), named, class_names=NAMES), expected)


def test_a_missing_label_leaves_its_row_out_and_a_missing_prediction_is_a_mistake():
    models = {"a": ["x", "y", "x", None, "z"], "same": ["x"] * 5}
    table = compare_models(["x", "y", None, "x", "y"], models)
    assert table.agreement.tolist() == [0.5, 0.5]
    assert sorted(table.attrs["to_check"]) == [0, 1, 3, 4]
    assert compare_models([0, 1, -1, 2, 1], {"a": [0, 1, 0, -1, 2]}).agreement["a"] == 0.5
    assert compare_models([-1, 1, -1, 1], {"a": [-1, 1, 1, 1]}).agreement["a"] == 0.75
    assert compare_models(["x", "y", None, "x", "y"], models, list("xyxxz")).accuracy.tolist() == [0.75, 0.5]


@pytest.mark.parametrize(
    ("predictions", "options", "message"),
    [
        (["x", "y", "x"], {}, "predictions must be"),
        ({}, {}, "predictions must be"),
        ({"a": ["x", "y"]}, {}, r"3 labels, and predictions\['a'\]"),
        ({"a": [0, 1, 0]}, {}, "none of the labels' classes"),
        ({"a": [0.2, 0.9, 0.4]}, {}, "column_stack"),
        ({"a": np.eye(3)}, {}, r"predictions\['a'\].*3 columns"),
        ({"a": [[1, 0], [np.nan, 0], [1, 0]]}, {}, "Row 1 holds NaN"),
        ({"a": list("xyx")}, {"reference": "b"}, "reference must be"),
        ({"a": list("xyx")}, {"verified": {3: "x"}}, "row 3"),
        ({"a": list("xyx")}, {"verified": {0: "w"}}, "'w'.*class_names"),
        ({"a": list("xyx")}, {"differing": 85}, "differing must be"),
    ],
)
def test_bad_input_is_named(predictions, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare_models(["x", "y", "x"], predictions, **options)


@pytest.mark.slow
def test_the_guide_prints_what_it_shows(capsys):
    page = (Path(__file__).parents[1] / "docs" / "guides" / "test-set.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), names := {})
    assert capsys.readouterr().out.split() == "".join(re.findall(r"```text\n(.*?)```", page, re.S)).split()
    assert names["first"].agreement.idxmax() == "old" and names["table"].settled["old"]
