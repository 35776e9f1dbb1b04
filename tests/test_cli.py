import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close
from PIL import Image

import lightning_noisy as ln
from lightning_noisy.app.cli import main
from lightning_noisy.app.recipes._recipes import METHODS
from lightning_noisy.app.run._callbacks import EpochBar
from lightning_noisy.data import preprocess
from lightning_noisy.networks import TorchvisionNetwork
from lightning_noisy.testing._problems import Problem

X, NOISY, CLEAN = Problem().draw(801, 1)
X_TEST, _, Y_TEST = Problem().draw(301, 2)


@pytest.fixture(autouse=True)
def archive(quiet_seeded_and_elsewhere):
    np.savez("data.npz", x_train=7 * X + 3, y_train=CLEAN, y_noisy=NOISY, x_test=7 * X_TEST + 3, y_test=Y_TEST)


def words(*extra, out="out"):
    return ["run", "data.npz", "--label", "y_noisy", "--out", out, "--epochs", "8", "--lr", "0.003", *extra]


def reviewed(count):
    rows = (f"{i},{i},{NOISY[i]},change,{CLEAN[i]}\n" for i in range(count))
    Path("corrections.csv").write_text("index,id,given_label,decision,label\n" + "".join(rows))
    return "--corrections", "corrections.csv"


def metrics_of(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def saved(path):
    return torch.cat([value.flatten() for value in torch.load(path, weights_only=True)["state_dict"].values()])


@pytest.mark.slow
def test_the_main_job(capsys):
    main(words("--true-label", "y_train"))
    metrics, issues = json.loads(Path("out/metrics.json").read_text()), pd.read_csv("out/issues.csv")
    assert metrics["estimated_noise_rate"] == pytest.approx(0.4, abs=0.1)
    assert min(metrics["test_accuracy"], metrics["detection_f1"]) > 0.85
    assert metrics["true_noise_rate"] == pytest.approx((NOISY != CLEAN).float().mean())
    assert sorted(issues["index"]) == list(range(801))
    assert issues["given_label"].tolist() == NOISY[issues["index"].tolist()].tolist()
    assert issues["score"].is_monotonic_decreasing
    assert issues["score"].min() > 0
    assert issues["flagged"].sum() == metrics["flagged"]
    assert "out/report.html" in capsys.readouterr().out

    checkpoint = torch.load("out/model.ckpt", weights_only=True)
    assert (checkpoint["format_version"], checkpoint["class_names"]) == (3, ["0", "1", "2", "3"])
    model = ln.NoisyClassifier.load_from_checkpoint("out/model.ckpt").eval()
    predicted = model(preprocess(7 * X_TEST + 3, checkpoint["preprocessing"])).argmax(1)
    assert (predicted == Y_TEST).float().mean() == pytest.approx(metrics["test_accuracy"])

    main(words("--no-baseline", out="blind"))
    assert torch.equal(saved("blind/model.ckpt"), saved("out/model.ckpt"))


@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("binary", "multi-label")])
def test_every_method_runs_with_corrections_and_labels_new_data(method):
    main(words("--method", method, "--no-baseline", *reviewed(20)))
    assert metrics_of("out")["test_accuracy"] > 0.7
    main(["label", "out", "data.npz"])
    predicted = pd.read_csv("out/predictions.csv")["predicted_label"]
    assert (predicted == Y_TEST.numpy()).mean() == pytest.approx(metrics_of("out")["test_accuracy"])


@pytest.mark.slow
def test_the_baseline_is_the_run_with_cross_entropy():
    for method in ("auto", "ce", "early-stopping"):
        main(words("--method", method, "--lr", "0.03", out=method))
    auto, last, best = map(metrics_of, ("auto", "ce", "early-stopping"))
    assert auto["baseline_test_accuracy"] == last["test_accuracy"] == best["baseline_test_accuracy"]
    assert auto["early_stopping_test_accuracy"] == best["test_accuracy"] > last["test_accuracy"]
    assert "ordinary training stopped early" in Path("auto/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("demo", "rival", "lead"), [("digits", "baseline", 0.05), ("confused-digits", "early_stopping", 0.15)]
)
def test_the_demo_beats_plain_cross_entropy(demo, rival, lead):
    main(["run", demo, "--out", "out"])
    assert metrics_of("out")["test_accuracy"] > metrics_of("out")[f"{rival}_test_accuracy"] + lead
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "robust training did better" in page and "labels of 450 rows" in page


@pytest.mark.slow
def test_positive_and_unlabelled_data():
    positive = CLEAN < 2
    labels = np.where(positive & (torch.rand(801) < 0.4), "spam", "unknown")
    np.savez("data.npz", x_train=X, y_noisy=labels, x_test=X_TEST, y_test=np.where(Y_TEST < 2, "spam", "unknown"))
    main(words("--positive", "spam", "--epochs", "20"))
    assert metrics_of("out")["test_accuracy"] > max(0.85, metrics_of("out")["early_stopping_test_accuracy"] + 0.1)


@pytest.mark.slow
def test_several_labels_in_a_cell(capsys):
    inputs = torch.randn(900, 3)
    truth = inputs > 0
    given = truth ^ (torch.rand(900, 3) < 0.15)
    tags = [[";".join(["all", *np.array(["a", "b", "c"])[row]]) for row in rows.numpy()] for rows in (given, truth)]
    table = pd.DataFrame(inputs.numpy(), columns=["u", "v", "w"]).assign(tags=tags[0], truth=tags[1])
    table.assign(split=["train"] * 700 + ["test"] * 200).to_csv("tags.csv", index=False)
    arguments = ["run", "tags.csv", "--true-label", "truth", "--epochs", "16", "--lr", "0.003"]
    main([*arguments, "--out", "out"])
    assert metrics_of("out")["test_f1"] > 0.9
    assert metrics_of("out")["detection_f1"] > 0.7
    assert len(pd.read_csv("out/issues.csv")) == 700 * 4
    main(["label", "out", "tags.csv"])
    predicted = pd.read_csv("out/predictions.csv")["predicted_label"]
    assert np.mean([set(a.split(";")) == set(b.split(";")) for a, b in zip(predicted, tags[1], strict=True)]) > 0.7
    assert "needs one label per row" in refusal([*arguments, "--out", "other", "--method", "elr"], capsys)
    main([*arguments, "--out", "plain", "--method", "ce", "--epochs", "1"])
    said = " ".join(capsys.readouterr().out.split())
    assert "the noise was not estimated" in said and "contradicted by the true labels" in said


@pytest.mark.slow
@pytest.mark.parametrize(("method", "stopped"), [("auto", "auto"), ("t-revision", "t-rev"), ("auto", "cross-entropy")])
def test_an_interrupted_run_resumes_and_a_finished_one_is_left_as_it_is(method, stopped, monkeypatch, capsys):
    def interrupt(bar, trainer, _):
        return 1 / (trainer.current_epoch != 5 or not bar._name.startswith(stopped))

    main(words("--method", method, out="unbroken"))
    with monkeypatch.context() as patch:
        patch.setattr(EpochBar, "on_train_epoch_start", interrupt)
        with pytest.raises(ZeroDivisionError):
            main(words("--method", method))
    for _ in range(2):
        main(words("--method", method))
        assert "Resuming" in capsys.readouterr().out
        assert torch.equal(saved("out/model.ckpt"), saved("unbroken/model.ckpt"))
        for name in ("issues.csv", "metrics.json", "report.html"):
            assert Path("out", name).read_bytes() == Path("unbroken", name).read_bytes()


def refusal(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_another_run_is_never_overwritten(capsys):
    main(words("--method", "ce"))
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    assert "--method was ce, now pes" in refusal(words("--method", "pes"), capsys)
    assert "the data differs" in refusal(words("--method", "ce", "--label", "y_train"), capsys)
    assert before == {path: path.read_bytes() for path in Path("out").iterdir()}
    Path("out/run.json").unlink()
    assert "would overwrite" in refusal(words("--method", "ce"), capsys)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--epochs", "0"], "--epochs must be at least 1"),
        (["--label", "y"], "no array 'y'"),
        (["--model", "cnn"], "needs pictures"),
        (["--model", "resnet81"], "such as resnet18"),
        (["--pretrained"], "needs a torchvision architecture"),
        (["--method", "binary"], "needs two classes"),
        (["--method", "multi-label"], "needs several labels"),
        (["--encoder", "any"], "for tables and folders"),
        (["--precision", "8"], "--precision 8"),
        (["--devices", "0"], "--devices 0"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(extra, message, capsys):
    assert message in refusal(words(*extra), capsys)
    assert not Path("out").exists()


@pytest.mark.slow
def test_pictures_appear_in_the_report():
    rows = ["path,label"]
    for i in range(120):
        Image.new("RGB", (16, 16), ["red", "blue"][i % 2]).save(f"{i}.jpg")
        rows.append(f"{i}.jpg,{['red', 'blue'][(i + (i % 15 == 0)) % 2]}")
    Path("labels.csv").write_text("\n".join(rows))
    main(["run", "labels.csv", "--out", "out", "--epochs", "6", "--batch-size", "16"])
    assert set(pd.read_csv("out/issues.csv")["id"][:8]) == {f"{i}.jpg" for i in range(0, 120, 15)}
    assert "data:image/png" in Path("out/report.html").read_text(encoding="utf-8")
    for new, count in (("labels.csv", 120), (".", 120), ("1.jpg", 1)):
        main(["label", "out", new])
        predictions = pd.read_csv("out/predictions.csv", index_col="id")
        assert (len(predictions), predictions["predicted_label"]["1.jpg"]) == (count, "blue")


@pytest.mark.slow
def test_a_torchvision_architecture_and_a_last_batch_of_one():
    labels = np.arange(36) % 2
    pictures = np.random.default_rng(0).integers(99, size=(36, 8, 8)) + 150 * labels[:, None, None]
    np.savez("data.npz", x_train=pictures.astype(np.uint8), y_noisy=labels)
    main(words("--model", "shufflenet_v2_x0_5", "--epochs", "1", "--batch-size", "16", "--no-baseline"))
    main(["label", "out", "data.npz"])
    assert "model.network.stage4.0.branch1.0.weight" in torch.load("out/model.ckpt", weights_only=True)["state_dict"]
    assert len(pd.read_csv("out/predictions.csv")) == 36


@pytest.mark.slow
def test_pretrained_weights_fill_all_but_the_last_layer(monkeypatch):
    from torchvision import models

    published = models.squeezenet1_1()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: published.state_dict())
    network = TorchvisionNetwork("squeezenet1_1", 3, pretrained=True)
    assert torch.equal(network.network.features[0].weight, published.features[0].weight)
    assert network(torch.zeros(2, 1, 8, 8)).shape == (2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "co-teaching"])
def test_lightning_commands_take_the_written_config(method, capsys):
    main(words("--method", method, "--no-baseline", *(reviewed(100) if method == "auto" else ())))
    config = ["--config", "out/config.yaml", "--trainer.enable_progress_bar=false"]
    main(["fit", *config])
    (best,) = Path("lightning_logs").rglob("epoch*.ckpt")
    close(saved(best.with_name("blended.ckpt") if method == "auto" else best), saved("out/model.ckpt"))
    main(["fit", *config, "--ckpt_path", str(best)])
    for command in ("validate", "test", "predict"):
        main([command, *config, "--ckpt_path", "out/model.ckpt"])
    assert "test_accuracy" in capsys.readouterr().out


@pytest.mark.slow
def test_two_devices_give_the_answer_of_one():
    main(words(*reviewed(11), out="one"))
    command = [sys.executable, "-m", "lightning_noisy", *words(*reviewed(11), out="two")]
    command += ["--accelerator", "cpu", "--devices", "2"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    assert output.count("Report:") == 1
    one, two = (json.loads(Path(out, "metrics.json").read_text()) for out in ("one", "two"))
    assert one == pytest.approx(two, abs=0.005)
    close(saved("two/model.ckpt"), saved("one/model.ckpt"), 1e-3)
