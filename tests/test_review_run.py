"""Checked labels and corrections in a run."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from lightning_noisy.data import FileDataModule
from lightning_noisy.workflow import Settings, load, run

CLUSTER = np.arange(600) % 6
TRUTH, GIVEN = np.array(["ash", "beech", "cedar"])[np.stack([CLUSTER % 3, np.where(CLUSTER == 3, 1, CLUSTER % 3)])]
SAMPLE = np.random.default_rng(1).random(600) < 0.25


@pytest.fixture
def table(quiet_seeded_and_elsewhere):
    inputs = np.random.default_rng(0).normal(size=(600, 6)) + 6 * np.eye(6)[CLUSTER]
    table = pd.DataFrame(inputs.round(3), columns=list("uvwxyz")).assign(label=GIVEN, gold=np.where(SAMPLE, TRUTH, ""))
    table.to_csv("data.csv", index=False)
    return table


def run_on(out="out", data="data.csv", **options):
    options = {"label": "label", "epochs": 10, "lr": 0.01, "baseline": False} | options
    return run(Settings(data, out, **options), say=lambda _: None)


def corrections(rows, queue="", path="corrections.csv"):
    source = FileDataModule("data.csv", "label").source
    columns = {"index": rows, "id": [source.content_id(row) for row in rows], "given_label": GIVEN[rows]}
    lines = pd.DataFrame(columns).assign(decision="change", label=TRUTH[rows], queue=queue)
    lines.to_csv(path, index=False)
    return lines


@pytest.mark.parametrize("method", ["auto", "gce"])
def test_a_verified_column_sets_the_rate_and_puts_its_mistakes_first(table, method):
    result = run_on(verified="gold", method=method)
    low, high = result.audit.noise_interval
    assert 0.08 < low < 1 / 6 < high < 0.28
    assert (result.metrics["verified"], "95% confidence" in " ".join(result.summary.split())) == (SAMPLE.sum(), True)
    issues, known = pd.read_csv("out/issues.csv"), np.flatnonzero(SAMPLE & (TRUTH != GIVEN))
    assert issues["index"][: len(known)].tolist() == known.tolist()
    assert set(issues["suggested_label"][: len(known)]) == {"ash"}
    assert method != "auto" or result.metrics["true_accuracy"] > 0.9


def test_only_held_out_rows_vouch_for_the_model(table):
    held_out = FileDataModule("data.csv", "label").split.held_out.numpy()
    table.loc[held_out, "gold"] = ""
    table.to_csv("data.csv", index=False)
    assert run_on(verified="gold", epochs=2).audit.accuracy is None


def test_a_reviewed_column_gives_no_confidence_interval(table):
    result = run_on(reviewed="gold")
    assert "verified" not in result.metrics
    assert "consistency alone" in result.summary
    assert (TRUTH != GIVEN)[result.audit.ranking[:100]].mean() > 0.95


def test_arrays_take_checked_labels_too(table):
    gold = np.where(SAMPLE, CLUSTER % 3, -100)
    np.savez("data.npz", x_train=table.iloc[:, :6].to_numpy(), label=np.where(CLUSTER == 3, 1, CLUSTER % 3), gold=gold)
    assert run_on(data="data.npz", verified="gold", epochs=2).audit.noise_rate == pytest.approx(1 / 6, abs=0.06)


def test_a_verified_class_that_no_label_has_counts_as_a_mistake(table):
    table.assign(gold=table.gold.mask(SAMPLE & (CLUSTER == 3), "oak")).to_csv("data.csv", index=False)
    assert run_on(verified="gold", epochs=2).audit.noise_rate == pytest.approx(1 / 6, abs=0.06)
    assert "not among the classes" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verified": "label"}, "holds the given"),
        ({"reviewed": "golden"}, "golden"),
        ({"verified": "gold", "inputs": ["gold"]}, "cannot be an input"),
    ],
)
def test_bad_columns_are_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        run_on(**options)


def test_true_labels_that_contradict_the_estimate_are_not_passed_over_and_change_no_result(table):
    blind, some = run_on("blind", ignore=["gold"]), run_on("some", true_label="gold")
    assert some.metrics["estimated_noise_rate"] == pytest.approx(some.metrics["true_noise_rate"])
    assert some.metrics["consistency_noise_rate"] == blind.metrics["estimated_noise_rate"] < 0.03
    assert "--verified" in some.summary
    assert Path("some/issues.csv").read_bytes() == Path("blind/issues.csv").read_bytes()
    table.assign(gold=TRUTH).to_csv("data.csv", index=False)
    every = run_on("every", true_label="gold")
    assert every.metrics["estimated_noise_rate"] == blind.metrics["estimated_noise_rate"]
    assert "contradicted by the true labels" in Path("every/report.html").read_text(encoding="utf-8")


def test_a_review_leaves_the_validation_rows_and_their_labels_as_they_were(table):
    lines = corrections(np.arange(300))
    lines.assign(decision=np.where(lines.index % 5, "change", "drop")).to_csv("corrections.csv", index=False)
    before, after = (
        FileDataModule("data.csv", "label", corrections=own, keep_given_labels=True)
        for own in (None, ["corrections.csv"])
    )
    torch.testing.assert_close(*(next(iter(data.val_dataloader())) for data in (before, after)))


@pytest.mark.parametrize("change", ["sorted", "shortened"])
def test_corrections_of_moved_rows_are_refused_with_a_remedy_that_works(table, change):
    lines = corrections(np.arange(9, 600, 6))
    moved = table.sort_values(["label", "u"]) if change == "sorted" else table.drop(range(6))
    moved.to_csv("data.csv", index=False, sep=";", decimal=",")
    with pytest.raises(ValueError, match="empty the cells of the column index"):
        _ = FileDataModule("data.csv", "label", corrections=["corrections.csv"]).description
    lines.assign(index="").to_csv("corrections.csv", index=False)
    trusted = FileDataModule("data.csv", "label", corrections=["corrections.csv"]).source.trusted
    assert sorted(moved.index[trusted.numpy() >= 0]) == lines["index"].tolist()


def test_a_spot_check_that_was_also_mended_in_the_data_still_counts_its_mistakes(table):
    corrections(np.flatnonzero(SAMPLE), "spot check")
    run_on("apart", corrections="corrections.csv", ignore=["gold"], epochs=2)
    table.assign(label=np.where(SAMPLE, TRUTH, GIVEN)).to_csv("data.csv", index=False)
    run_on("mended", corrections="corrections.csv", ignore=["gold"], epochs=2)
    apart, mended = (json.loads(Path(out, "metrics.json").read_text()) for out in ("apart", "mended"))
    assert apart == mended
    assert apart["estimated_noise_rate"] == pytest.approx((~SAMPLE & (TRUTH != GIVEN)).mean(), abs=0.05)


def test_corrections_that_outnumber_the_estimate_do_not_clear_the_other_rows(table):
    rows = np.arange(600)
    table.assign(label=np.where(rows % 30 == 0, "cedar", GIVEN)).to_csv("data.csv", index=False)
    first = run_on("first", ignore=["gold"]).audit
    lines = corrections(np.flatnonzero((TRUTH != GIVEN) & (rows < 300)))
    lines = pd.concat([lines, corrections(rows[1:300:6]), corrections(rows[2:300:6])])
    lines.assign(decision="accept").to_csv("corrections.csv", index=False)
    second = run_on(corrections=["corrections.csv"], ignore=["gold"]).audit
    assert second.noise_rate == pytest.approx(first.noise_rate, abs=0.01) and first.noise_rate > 0.025
    assert second.flagged.sum() >= 15 and (second.suggested != second.labels)[second.flagged].all()
    assert "Every suggestion was accepted" in Path("out/report.html").read_text(encoding="utf-8")


def test_a_picture_that_was_moved_to_its_corrected_folder_is_found_by_its_id():
    for number in range(12):
        (path := Path("pictures", "dog" if number % 2 or not number else "cat", f"{number}.png")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (8, 8), 20 * number).save(path)
    Path("corrections.csv").write_text("index,id,given_label,decision,label\n,cat/0.png,cat,change,dog\n")
    source = FileDataModule("pictures", corrections=["corrections.csv"]).source
    row = source.ids.index("dog/0.png")
    assert (source.review.given[row], source.review.truth[row]) == (0, 1)


@pytest.mark.slow
def test_mending_the_surest_wrong_tags_does_not_hide_the_others():
    rng = np.random.default_rng(0)
    true = rng.random((1200, 4)) < 0.3
    given = true & (rng.random(true.shape) > 0.4)
    np.savez("tags.npz", x_train=rng.normal(size=true.shape) + 2.5 * true, y_train=given.astype(int))
    first = run_on("first", "tags.npz", label=None, epochs=20)
    lines = pd.read_csv("first/issues.csv").head(300).rename(columns={"label": "tag"})
    truth = true[lines["index"], lines.tag].astype(int)
    lines.assign(decision="change", label=truth).to_csv("corrections.csv", index=False)
    second = run_on("second", "tags.npz", label=None, epochs=20, corrections=["corrections.csv"])
    left = ((true != given).sum() - (truth != lines.given_label).sum()) / true.size
    assert second.audit.noise_rate == pytest.approx(left, abs=0.02)
    for result in (first, second):
        assert load(result.folder / "model.ckpt").network.blend is not None
