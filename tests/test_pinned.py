"""What a stored checkpoint leads to: the weights that a paper defines, a model as good as before, or the same audit."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from stored_fits import CASES, CHECKPOINTS, FINISHED, RUNS, STORED, answers_of, name_of, results_of
from test_contract import METHODS

from lightning_noisy.app.cli import main

# The quick tier resumes each case from its oldest checkpoint, which passes through the most conversions.
OLDEST = {path.stem: path for path in reversed(CHECKPOINTS)}
# Formats 1 to 3 had another recipe for these.
EARLIER_RECIPE = [path for path in CHECKPOINTS if path.stem in ("robust", "crowd") and int(path.parts[-3]) < 4]


def checkpoints(automatic):
    return [
        pytest.param(path, id=name_of(path), marks=() if path == OLDEST[path.stem] else pytest.mark.slow)
        for path in CHECKPOINTS
        if CASES[path.stem].automatic == automatic
    ]


def stored_results(path):
    return torch.load(path.with_suffix(".pt"), weights_only=True)


def test_every_method_has_a_case_and_every_case_a_checkpoint():
    assert {case.method for case in CASES.values()} == set(METHODS)
    assert OLDEST.keys() == CASES.keys()


@pytest.mark.parametrize("path", checkpoints(automatic=False))
def test_a_papers_method_resumes_to_the_stored_weights_and_logs(path):
    fit = CASES[path.stem].run(resume=path)
    # The audit's estimates are our own.
    reached, expected = (
        {name: value for name, value in results.items() if "audit/" not in name}
        for results in (results_of(fit), stored_results(path))
    )
    # The fits are in float64, but tables are float32, whose rounding differs between processors.
    torch.testing.assert_close(reached, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("path", checkpoints(automatic=True))
def test_an_automatic_method_resumes_and_learns_as_well_as_the_release_that_stored_it(path):
    case = CASES[path.stem]
    fit = case.run(resume=path)
    expected = stored_results(path)
    stopped, finished = case.build(), case.build()
    stopped.module.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    finished.module.load_state_dict({name: expected[name] for name in finished.module.state_dict()})
    assert not torch.equal(fit.weights, stopped.weights)
    assert fit.accuracy > finished.accuracy - 0.05
    reached = results_of(fit)
    assert all(values.isfinite().all() for values in reached.values())
    # Format 1 had another estimator of the rate.
    if case.audited and path.parts[-3] != "1":
        assert float(reached["audit/noise_rate"]) == pytest.approx(float(expected["audit/noise_rate"]), abs=0.1)
    if path in EARLIER_RECIPE:
        assert fit.method.correction == 1
        assert fit.accuracy > finished.accuracy - 0.02
    else:
        assert expected.keys() <= reached.keys()


@pytest.mark.parametrize("path", EARLIER_RECIPE, ids=name_of)
def test_a_fit_under_an_earlier_recipe_keeps_its_estimate_and_predictions(path):
    method = CASES[path.stem].build().method
    stored = torch.load(path, weights_only=True)["callbacks"][method.state_key]
    method.load_state_dict(stored)
    if path.parts[-3] == "1":
        tracker = stored["parts"]["_tracker"]["memory"]
        estimate, predictions = tracker["estimate"], tracker["belief"]
    else:
        tracker = stored["parts"]["posterior"]["parts"]["tracker"]["values"]
        estimate, predictions = tracker.get("before") or tracker["noise"], tracker["predictions"]
    assert method.estimate.rate == estimate["rate"]
    assert all(map(torch.equal, method.posterior.tracker.trusted_predictions()[0], predictions))


@pytest.mark.parametrize("path", sorted(STORED.glob("*/finished/*.ckpt")), ids=name_of)
def test_a_finished_audit_reads_back_exactly(path):
    callback = FINISHED[path.stem]()
    stored = torch.load(path, weights_only=True)["callbacks"][callback.state_key]
    assert stored["values"]["result"] is not None
    callback.load_state_dict(stored)
    answers, expected = answers_of(callback.result), stored_results(path)
    # A later release may add columns.
    table = pd.DataFrame(expected.pop("table"))
    pd.testing.assert_frame_equal(pd.DataFrame(answers.pop("table"))[table.columns], table, check_exact=True)
    assert answers.pop("caveat") == expected.pop("caveat")
    torch.testing.assert_close(answers, expected, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("folder", sorted(STORED.glob("*/interrupted")), ids=lambda folder: folder.parent.name)
def test_an_interrupted_run_finishes_on_the_same_rows_and_finds_much_the_same(folder, name, tmp_path, capsys):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    main(RUNS[name])
    assert "Resuming" in capsys.readouterr().out
    runs = Path(name), Path("finished", name)
    metrics, stored_metrics = (json.loads((run / "metrics.json").read_text()) for run in runs)
    keys = ["index", "label"] if name == "tags" else ["index"]
    issues, stored_issues = (pd.read_csv(run / "issues.csv").set_index(keys).sort_index() for run in runs)
    assert metrics.keys() == stored_metrics.keys()
    assert metrics.get("corrected") == stored_metrics.get("corrected")
    assert list(issues) == list(stored_issues)
    assert issues.id.equals(stored_issues.id)
    # Before format 6, a corrected label was listed as the given one.
    was_corrected = issues.given_label != stored_issues.given_label
    is_affected = name == "reviewed" and int(folder.parent.name) < 6
    # Formats 1 and 2 did not count their one correction.
    assert was_corrected.sum() == (metrics.get("corrected", 1) if is_affected else 0)
    assert issues.suggested_label[was_corrected].tolist() == stored_issues.given_label[was_corrected].tolist()
    assert issues.score.corr(stored_issues.score, method="spearman") > 0.9
    # Format 1 had another estimator of the rate.
    if folder.parent.name != "1":
        assert metrics["estimated_noise_rate"] == pytest.approx(stored_metrics["estimated_noise_rate"], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(STORED.rglob("config.yaml")), ids=lambda path: "-".join(path.parts[-4:-1]))
def test_a_stored_config_repeats_its_run(config, tmp_path):
    shutil.copytree(config.parents[1], tmp_path, dirs_exist_ok=True)
    # Its paths are absolute, and name the folder in which it was made.
    text = config.read_text()
    made_in = Path(next(line for line in text.splitlines() if line.strip().startswith("path:")).split()[-1]).parent
    Path("config.yaml").write_text(text.replace(str(made_in), str(tmp_path)))
    main(["fit", "--config", "config.yaml", "--trainer.logger=false", "--trainer.enable_progress_bar=false"])
    (best,) = Path("checkpoints").glob("epoch*.ckpt")
    assert torch.load(best, weights_only=True)["global_step"] > 0
