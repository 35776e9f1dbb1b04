"""What a run loads is verified, what it prints cannot end it, and it is never silent for long."""

import io
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_noisy import workflow
from lightning_noisy._files import check_archive
from lightning_noisy.app.cli import main
from lightning_noisy.app.models import _blending
from lightning_noisy.app.process import _progress, progress, stage
from lightning_noisy.networks import TorchvisionNetwork

RUN = ["run", "data.csv", "--out", "out", "--epochs", "2", "--method", "ce"]


@pytest.fixture(autouse=True)
def table(quiet_seeded_and_elsewhere):
    classes = np.arange(60) % 2
    x = np.random.default_rng(0).normal(size=60) + 3 * classes
    pd.DataFrame({"x": x, "label": np.array(["кошка", "bête"])[classes]}).to_csv("data.csv", index=False)


@pytest.mark.slow
def test_no_changed_byte_of_a_torch_file_changes_its_tensor_unseen():
    torch.save(values := torch.randn(8), file := Path("a.pt"))
    content, refused = file.read_bytes(), 0
    for place in range(len(content)):
        file.write_bytes(content[:place] + bytes([content[place] ^ 0xFF]) + content[place + 1 :])
        try:
            check_archive(file)
            loaded = torch.load(file, weights_only=True)
        except Exception:
            refused += 1
        else:
            assert torch.equal(loaded, values), place
    assert refused > values.nbytes


def test_a_file_saved_without_checksums_is_accepted():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(8), "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert zipfile.ZipFile("a.pt").testzip()
    check_archive("a.pt")


@pytest.mark.slow
def test_a_checkpoint_with_a_zeroed_block_is_refused_by_every_command(capsys):
    main(RUN)
    for file in (Path("out/model.ckpt"), Path("out/last.ckpt")):
        weights = torch.load(file, weights_only=True)["state_dict"]["model.head.weight"].numpy().tobytes()
        file.write_bytes(file.read_bytes().replace(weights, bytes(len(weights))))
    config = ["--config", "out/config.yaml", "--ckpt_path"]
    for words in (
        RUN,
        ["label", "out", "data.csv"],
        ["fit", *config, "out/last.ckpt"],
        ["validate", *config, "out/model.ckpt"],
    ):
        with pytest.raises(SystemExit) as stop:
            main(words)
        assert (stop.value.code, "damaged" in capsys.readouterr().err) == (2, True), words


@pytest.mark.slow
@pytest.mark.parametrize("from_python", [False, True])
def test_a_name_that_the_terminal_cannot_print_is_escaped(from_python, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    if from_python:
        workflow.run(workflow.Settings("data.csv", "out", epochs=2, method="ce"))
        workflow.label("out", "data.csv")
    else:
        main(RUN)
        main(["label", "out", "data.csv"])
    assert r"bête, \u043a\u043e\u0448\u043a\u0430" in out.buffer.getvalue().decode("cp1252")
    assert "кошка" in Path("out/issues.csv").read_text(encoding="utf-8")


def test_a_stage_draws_itself_or_its_open_bar_while_the_work_says_nothing(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if threading.current_thread() is not threading.main_thread() and awaited in text:
                drawn.release()
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(_progress, "_DELAY", 0.01)
    monkeypatch.setattr(_progress, "_TICK", 0.01)
    awaited, drawn = "Thinking [", threading.Semaphore(0)
    with stage("Thinking"):
        assert drawn.acquire(timeout=60)
        with progress("Counting", 3):
            awaited, drawn = "Counting", threading.Semaphore(0)
            assert drawn.acquire(timeout=60)


def test_the_discriminant_of_a_wide_table_is_that_of_its_covariance():
    residuals, means = torch.randn(7, 20).double(), torch.randn(20, 3).double()
    within = residuals.T @ residuals
    diagonal = _blending._spreads(within.diagonal()).diag()
    wanted = torch.stack([torch.linalg.solve(within.lerp(diagonal, shrinkage), means) for shrinkage in (0.01, 0.9)])
    torch.testing.assert_close(_blending._solve_by_rows(residuals, means, [0.01, 0.9]), wanted)


@pytest.mark.slow
def test_imagenet_weights_get_imagenets_scaling(monkeypatch):
    from torchvision import models

    published = models.squeezenet1_1().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    pixels = torch.randint(100, (20, 3, 32, 32), dtype=torch.uint8)
    np.savez("data.npz", x_train=pixels.numpy(), y_train=np.arange(20) % 2)
    options = {"model": "squeezenet1_1", "pretrained": True, "epochs": 1, "method": "ce"}
    workflow.run(workflow.Settings("data.npz", "out", **options))
    model, seen = workflow.load("out"), []
    assert isinstance(model.network, TorchvisionNetwork)
    model.network.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.network((pixels - model.preprocessing["mean"]) / model.preprocessing["std"])
    wanted = models.SqueezeNet1_1_Weights.DEFAULT.transforms(crop_size=32, resize_size=32)(pixels)
    torch.testing.assert_close(seen[0], wanted)


@pytest.mark.slow
def test_a_step_on_long_sentences_is_refused_before_it_is_taken(monkeypatch):
    Path("long.conll").write_text("a B-P\nx O\n\n" * 30 + "a B-P\nx O\n" * 4000)
    monkeypatch.setattr("lightning_noisy._memory.free_memory", lambda: 2**27)
    with pytest.raises(ValueError, match=r"A step on 16 sentences of up to 8,000 words would need.*split long"):
        workflow.run(workflow.Settings("long.conll", "out", epochs=1, baseline=False))
