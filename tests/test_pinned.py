"""Resuming a stored checkpoint reaches what the release that stored it reached."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from stored_fits import CASES, RUNS, STORED
from test_contract import METHODS

from lightning_noisy.cli import main

CHECKPOINTS = sorted(STORED.glob("*/active/*.ckpt"))


def test_every_method_has_a_case():
    assert {case.method for case in CASES.values()} == set(METHODS)


@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_a_resumed_fit_reaches_the_stored_weights_logs_and_audit(path):
    # The fits are in float64, but tables are float32, whose rounding differs between processors.
    expected = torch.load(path.with_suffix(".pt"), weights_only=True)
    torch.testing.assert_close(CASES[path.stem].run(resume=path), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("folder", sorted(STORED.glob("*/interrupted")), ids=lambda folder: folder.parent.name)
def test_an_interrupted_run_finishes_with_the_stored_results(folder, name, tmp_path, capsys):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    main(RUNS[name])
    assert "Resuming" in capsys.readouterr().out
    ours, stored = Path(name), Path("finished", name)
    metrics = [json.loads((run / "metrics.json").read_text()) for run in (ours, stored)]
    assert metrics[0] == pytest.approx(metrics[1], abs=1e-4)
    issues = [pd.read_csv(run / "issues.csv") for run in (ours, stored)]
    issues = [table.sort_values(list(table.columns[:3]), ignore_index=True) for table in issues]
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
    (best,) = Path("checkpoints").glob("*.ckpt")
    assert torch.load(best, weights_only=True)["global_step"] > 0
