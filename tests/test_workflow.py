import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.metrics import f1_score

from lightning_noisy import LabelAudit, MultiLabelAudit
from lightning_noisy.app.cli import main
from lightning_noisy.workflow import Settings, label, run

FLAGS = ["--epochs", "3", "--batch-size", "32", "--lr", "0.01"]
OPTIONS = {"epochs": 3, "batch_size": 32, "lr": 0.01}


@pytest.fixture(autouse=True)
def table(quiet_seeded_and_elsewhere):
    random = np.random.default_rng(0)
    truth = np.arange(120) % 3
    given = np.where(random.random(120) < 0.2, random.integers(3, size=120), truth)
    table = pd.DataFrame(random.normal(size=(120, 3)) + 4 * np.eye(3)[truth], columns=["u", "v", "w"])
    table = table.assign(id=[f"row{i}" for i in range(120)], label=given, truth=truth)
    table.assign(split=["test"] * 20 + ["train"] * 100).to_csv("data.csv", index=False)
    return table


def weights(folder):
    return torch.load(Path(folder, "model.ckpt"), weights_only=True)["state_dict"]


def test_the_functions_write_and_say_what_the_commands_do(capsys):
    main(["run", "data.csv", "--out", "out", "--true-label", "truth", *FLAGS])
    main(["label", "out", "data.csv"])
    printed = capsys.readouterr().out
    Path("out").rename("command")

    said = []
    result = run(Settings(Path("data.csv"), Path("out"), true_label="truth", **OPTIONS), said.append)
    assert label(result.folder, Path("data.csv"), say=said.append) == Path("out/predictions.csv")
    assert ("\n".join(said) + "\n", capsys.readouterr().out) == (printed, "")
    assert {path.name for path in Path("out").iterdir()} == {path.name for path in Path("command").iterdir()}
    for name in ("issues.csv", "metrics.json", "report.html", "config.yaml", "run.json", "predictions.csv"):
        assert Path("out", name).read_bytes() == Path("command", name).read_bytes()
    torch.testing.assert_close(weights("out"), weights("command"), atol=0, rtol=0)


def test_the_result_holds_what_the_files_do(table, capsys, recwarn):
    result = run(Settings("data.csv", "out", **OPTIONS))
    assert not [warning for warning in recwarn if issubclass(warning.category, UserWarning)]
    assert result.folder == Path("out")
    assert result.metrics == json.loads(Path("out/metrics.json").read_text())
    assert capsys.readouterr().out.endswith(result.summary + "\n")
    audit = result.audit
    assert isinstance(audit, LabelAudit)
    assert (audit.labels.tolist(), audit.ids) == (table["label"][20:].tolist(), table["id"][20:].tolist())
    assert (audit.noise_rate, audit.flagged.sum()) == tuple(
        map(result.metrics.get, ("estimated_noise_rate", "flagged"))
    )
    written = pd.read_csv("out/issues.csv", dtype={"given_label": str, "suggested_label": str})
    pd.testing.assert_frame_equal(audit.to_frame(), written)


def test_the_flags_are_scored_in_double_precision(table):
    result = run(Settings("data.csv", "out", true_label="truth", baseline=False, **OPTIONS))
    wrong = (table["label"] != table["truth"])[20:]
    assert result.metrics["detection_f1"] == pytest.approx(f1_score(wrong, result.audit.flagged), rel=1e-14, abs=0)


def test_several_labels_in_a_cell_give_an_audit_of_pairs(table):
    table[["u", "v", "w"]].assign(tags=["a;b", "b;c", "a"] * 40).to_csv("tags.csv", index=False)
    result = run(Settings("tags.csv", "out", baseline=False, **OPTIONS))
    assert isinstance(result.audit, MultiLabelAudit)
    assert (result.audit.labels.shape, result.audit.class_names) == ((120, 3), ["a", "b", "c"])
    assert "validation_f1" in result.metrics


def test_python_values_give_the_same_run_as_the_flags(capsys):
    words = ["--positive", "1", "--input", "u", "--limit", "60", "--precision", "32", "--no-baseline"]
    main(["run", "data.csv", "--out", "out", *FLAGS, *words])
    config = yaml.safe_load(Path("out/config.yaml").read_text())
    options = {"positive": 1, "inputs": "u", "limit": np.int64(60), "precision": 32, "baseline": np.False_}
    run(Settings("data.csv", "out", **options, **OPTIONS))
    assert "Resuming" in capsys.readouterr().out
    assert yaml.safe_load(Path("out/config.yaml").read_text()) == config


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": {"label": [0, 1]}}, TypeError, "data must be a path or a pandas DataFrame"),
        ({"fine_tune": "bert", "method": "gce"}, ValueError, "Omit --method gce"),
        ({"fine_tune": "bert", "encoder": "bert"}, ValueError, "Omit --encoder bert"),
        ({"workers": -1}, ValueError, "workers must be at least 0"),
        ({"out": None}, TypeError, "out must be a path"),
        ({"data": "absent.csv"}, FileNotFoundError, "absent.csv does not exist"),
        ({"out": "data.csv"}, ValueError, "is a file"),
        ({"epochs": 0}, ValueError, "epochs must be at least 1"),
        ({"epochs": 2.5}, TypeError, "epochs must be a whole number"),
        ({"lr": "0.01"}, TypeError, "lr must be a number"),
        ({"method": "coteaching"}, ValueError, "method must be one of .*'co-teaching'"),
        ({"method": "binary"}, ValueError, "needs two classes"),
        ({"model": torch.nn.Linear(3, 3)}, TypeError, "model must be a string"),
        ({"model": "resnet18", "pretrained": "no"}, TypeError, "pretrained must be True or False"),
        ({"label": 0}, TypeError, "label must be a string"),
        ({"label": "lable"}, ValueError, "no column 'lable'"),
        ({"encoder": Path("absent")}, ValueError, "reads texts or pictures"),
        ({"precision": "8"}, ValueError, "precision 8"),
        ({"accelerator": "abacus"}, ValueError, "accelerator abacus"),
    ],
)
def test_bad_settings_raise_before_anything_is_written(options, error, message):
    with pytest.raises(error, match=message):
        run(Settings(**{"data": "data.csv", "out": "out"} | options))
    assert not Path("out").exists()


def test_run_asks_for_settings():
    with pytest.raises(TypeError, match=r"Settings\(data, out\)"):
        run("data.csv", "out")


def test_a_folder_is_resumed_only_by_the_same_run():
    settings = Settings("data.csv", "out", method="ce", **OPTIONS)
    assert run(settings).metrics == run(settings).metrics
    with pytest.raises(ValueError, match="--seed was 0, now 1"):
        run(replace(settings, seed=1))


def test_label_takes_a_checkpoint_other_columns_and_another_file(table):
    run(Settings("data.csv", "out", method="ce", **OPTIONS))
    table[["u", "v", "w"]].add_prefix("new_").to_csv("new.csv", index=False)
    path = label("out/model.ckpt", "new.csv", "elsewhere/new.csv", inputs=["new_u", "new_v", "new_w"])
    assert path == Path("elsewhere/new.csv")
    assert (pd.read_csv(path)["predicted_label"] == table["truth"]).mean() > 0.9

    for arguments, error, message in [
        ({"run": "absent"}, FileNotFoundError, "absent does not exist"),
        ({"data": "new.csv"}, ValueError, "has no column u, v, w"),
        ({"data": table.to_numpy()}, TypeError, "data must be a path"),
        ({"out": "data.csv"}, ValueError, "not a file of predictions"),
        ({"accelerator": "CPU"}, ValueError, "accelerator must be one of 'auto', 'cpu'"),
    ]:
        with pytest.raises(error, match=message):
            label(**{"run": "out", "data": "data.csv"} | arguments)
    assert not Path("out/predictions.csv").exists()
