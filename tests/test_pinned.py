"""Resuming a stored checkpoint reaches what the release that stored it reached."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from stored_fits import CASES, CHECKPOINTS, RUNS, STORED, name_of
from test_contract import METHODS

import lightning_noisy as ln
from lightning_noisy.app.cli import main

# These fits of version 1 were still estimating the noise, and go on with the present estimator.
# It changes the results whose names match.
ESTIMATING = {"audit": "audit/", "binary": "audit/"} | dict.fromkeys(("co-teaching", "self-paced", "selfie"), "")

# Before version 4 these followed another recipe. They go on under the present one, and so reach other weights.
RECIPE_CHANGED = {f"{version}-{name}" for version in "123" for name in ("robust", "crowd")}


def test_every_method_has_a_case():
    assert {case.method for case in CASES.values()} == set(METHODS)


@pytest.mark.parametrize("path", [own for own in CHECKPOINTS if name_of(own) not in RECIPE_CHANGED], ids=name_of)
def test_a_resumed_fit_reaches_the_stored_weights_logs_and_audit(path):
    # The fits are in float64, but tables are float32, whose rounding differs between processors.
    expected = torch.load(path.with_suffix(".pt"), weights_only=True)
    reached = CASES[path.stem].run(resume=path)
    if path.parts[-3] == "1" and path.stem in ESTIMATING:
        assert expected.keys() <= reached.keys()
        assert all(values.isfinite().all() for values in reached.values())
        kept = [name for name in expected if not re.search(ESTIMATING[path.stem], name)]
        reached, expected = ({name: own[name] for name in kept} for own in (reached, expected))
    torch.testing.assert_close(reached, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("path", [own for own in CHECKPOINTS if name_of(own) in RECIPE_CHANGED], ids=name_of)
def test_a_fit_under_an_earlier_recipe_keeps_its_estimate_and_predictions_and_goes_on_correcting(path):
    case, callbacks = CASES[path.stem], torch.load(path, weights_only=True)["callbacks"]
    fit, before, loaded = case.build(), case.build(), case.build().method
    loaded.load_state_dict(stored := callbacks[loaded.state_key])
    if path.parts[-3] == "1":
        tracker = stored["parts"]["_tracker"]["memory"]
        rate, predictions = tracker["estimate"]["rate"], tracker["belief"]
    else:
        tracker = stored["parts"]["posterior"]["parts"]["tracker"]["values"]
        rate, predictions = (tracker.get("before") or tracker["noise"])["rate"], tracker["predictions"]
    assert loaded.estimate.rate == rate
    assert all(map(torch.equal, loaded.posterior.tracker.trusted_predictions()[0], predictions))
    fit.run([ln.LabelAuditCallback()], max_epochs=case.epochs, resume=path)
    before.module.load_state_dict(torch.load(path.with_suffix(".pt"), weights_only=True), strict=False)
    assert fit.method.correction == 1
    assert fit.accuracy > before.accuracy - 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("folder", sorted(STORED.glob("*/interrupted")), ids=lambda folder: folder.parent.name)
def test_an_interrupted_run_finishes_with_the_stored_results(folder, name, tmp_path, capsys):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    main(RUNS[name])
    assert "Resuming" in capsys.readouterr().out
    ours, stored = Path(name), Path("finished", name)
    metrics = [json.loads((run / "metrics.json").read_text()) for run in (ours, stored)]
    if (folder.parent.name, name) == ("1", "reviewed"):
        # It goes on with the present estimator, so only the rows and the figures' names are the same.
        assert metrics[0].keys() == metrics[1].keys()
        given = [
            pd.read_csv(run / "issues.csv").set_index("index")["given_label"].sort_index() for run in (ours, stored)
        ]
        pd.testing.assert_series_equal(*given)
        return
    issues = [pd.read_csv(run / "issues.csv") for run in (ours, stored)]
    issues = [table.sort_values(list(table.columns[:3]), ignore_index=True) for table in issues]
    if (folder.parent.name, name) == ("2", "reviewed"):
        # Its last epochs follow the present recipe, which moves the scores. Rows at the very edge of the flagged ones
        # may change places, and every other flag and suggestion stays.
        assert issues[0].flagged.sum() == issues[1].flagged.sum()
        at_the_edge = (issues[1].score - issues[1].score[issues[1].flagged].min()).abs() < 0.005
        assert at_the_edge.sum() <= 4
        assert metrics[0].pop("estimated_noise_rate") == pytest.approx(
            metrics[1].pop("estimated_noise_rate"), abs=0.005
        )
        pd.testing.assert_series_equal(*(table.pop("score") for table in issues), atol=0.05)
        issues = [table[~at_the_edge] for table in issues]
    assert metrics[0] == pytest.approx(metrics[1], abs=1e-4)
    pd.testing.assert_frame_equal(*issues, atol=1e-4)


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
