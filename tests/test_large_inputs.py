"""Inputs that are read a batch at a time, what cannot fit, and DataFrames."""

import resource
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
import yaml
from PIL import Image

from lightning_noisy import _memory
from lightning_noisy.app.formats import _arrays, _lazy
from lightning_noisy.app.formats._lazy import LazyInputs, read
from lightning_noisy.app.models import _features
from lightning_noisy.data import FileDataModule
from lightning_noisy.workflow import Settings, label, run

FEW = {"epochs": 2, "batch_size": 16, "baseline": False}


@pytest.fixture
def nothing_fits(monkeypatch):
    def start():
        monkeypatch.setattr(_lazy, "_MOST_HELD", 0)
        monkeypatch.setattr(_arrays, "_BLOCK_BYTES", 256)
        monkeypatch.setattr(_features, "_MOST_ONE_HOT", 0)

    return start


def pictures(count=40):
    for row in range(count):
        Path("pictures", "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(row).integers(0, 120, (16, 16, 3), dtype=np.uint8) + np.uint8(100 * (row % 2))
        Image.fromarray(pixels).save(f"pictures/{'ab'[row % 2]}/{row}.png")
    return "pictures"


def arrays():
    x = np.random.default_rng(0).normal(size=(60, 16, 16, 3)) + np.arange(60)[:, None, None, None] % 2
    np.savez("data.npz", x_train=x[:40], y_train=np.arange(40) % 2, x_test=x[40:], y_test=np.arange(20) % 2)
    return "data.npz"


def categories():
    rows = np.arange(90)
    table = {"size": np.sin(rows), "town": [f"town{row % 9}" for row in rows], "label": (rows % 9 > 3).astype(int)}
    pd.DataFrame(table).assign(text=[f"a few words of kind {row % 4}" for row in rows]).to_csv("data.csv", index=False)
    return "data.csv"


@pytest.mark.parametrize("make", [pictures, arrays, categories])
@pytest.mark.slow
def test_reading_by_batch_gives_the_run_that_holding_everything_does(make, nothing_fits):
    options = {"inputs": ["size", "town", "text"]} if make is categories else {}
    run(Settings(path := make(), "held", **options, **FEW))
    label("held", path)
    nothing_fits()
    data = FileDataModule(path, **options)
    assert isinstance(data.source.train.inputs, LazyInputs)
    assert (
        (data.train_dataloader().num_workers > 0) == ("read from disk" in data.description) == (make is not categories)
    )
    run(Settings(path, "streamed", **options, **FEW))
    label("streamed", path)
    for name in ("issues.csv", "metrics.json", "run.json", "predictions.csv"):
        assert Path("held", name).read_bytes() == Path("streamed", name).read_bytes()


def test_an_unreadable_picture_is_named_before_streaming_starts(nothing_fits):
    pictures(12)
    nothing_fits()
    Path("pictures/a/4.png").write_bytes(Path("pictures/a/4.png").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"1 of 12 pictures cannot be read(.|\n)*4.png"):
        FileDataModule("pictures").train_dataloader()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("form", [np.float64, ">f4", np.uint8, bool, "fortran"])
def test_every_kind_of_array_reads_the_same_in_parts(save, form, nothing_fits):
    x = np.random.default_rng(0).integers(0, 9, (300, 7))
    x, y = np.asfortranarray(x) if form == "fortran" else x.astype(form), np.arange(300) // 150
    save("data.npz", y_train=y, x_train=x)
    held = FileDataModule("data.npz").fingerprint()
    nothing_fits()
    assert FileDataModule("data.npz").fingerprint() == held
    inputs = FileDataModule("data.npz", limit=30).source.train.inputs
    assert isinstance(inputs, LazyInputs) == (save is np.savez)
    assert read(inputs).tolist() == x[::10].tolist()


def test_a_limit_reads_no_further_than_it_must(monkeypatch):
    monkeypatch.setattr(_arrays, "_BLOCK_BYTES", 1024)
    x = np.random.default_rng(0).normal(size=(4000, 8))
    x[3000] = np.nan
    np.savez_compressed("data.npz", x_train=x, y_train=np.arange(4000) % 2)
    with pytest.raises(ValueError, match="first in row 3000"):
        FileDataModule("data.npz").train_dataloader()
    content = bytearray(Path("data.npz").read_bytes())
    content[150_000:150_100] = bytes(100)
    Path("data.npz").write_bytes(content)
    with pytest.raises(ValueError, match="data.npz is truncated"):
        FileDataModule("data.npz").train_dataloader()
    assert torch.equal(FileDataModule("data.npz", limit=20).source.train.inputs, torch.tensor(x[:20]).float())

    for row in range(24):
        (path := Path("texts", "ab"[row % 2], f"{row:02}.txt")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\0\0\0\x81" if row == 2 else f"some words about {row % 2}".encode())
    with pytest.raises(ValueError, match="02.txt"):
        FileDataModule("texts").train_dataloader()
    assert len(FileDataModule("texts", limit=12).source.index) == 12


def test_an_array_that_is_shorter_than_its_header_says_is_refused():
    np.save("x.npy", np.zeros((30, 4)))
    np.save("y.npy", np.arange(30) % 2)
    with zipfile.ZipFile("data.npz", "w") as archive:
        archive.writestr("x_train.npy", Path("x.npy").read_bytes()[:-64])
        archive.write("y.npy", "y_train.npy")
    with pytest.raises(ValueError, match="data.npz is truncated"):
        FileDataModule("data.npz").train_dataloader()


@pytest.mark.parametrize(
    ("options", "free", "message"),
    [
        ({"image_size": 512}, 2**26, "A step on 16 inputs of size 3x512x512.*--batch-size or --image-size"),
        ({"image_size": 128}, 2**26, "A step on 16 inputs of size 3x128x128"),
        ({"image_size": 128, "model": "mlp"}, 2**28, "Training this network"),
    ],
)
def test_a_step_that_cannot_fit_is_refused_before_the_folder_is_made(options, free, message, monkeypatch):
    for module in (_memory, _lazy):
        monkeypatch.setattr(module, "free_memory", lambda: free)
    with pytest.raises(ValueError, match=message):
        run(Settings(pictures(20), "out", **options, **FEW))
    assert not Path("out").exists()


def test_a_compressed_array_that_cannot_fit_is_refused_with_a_remedy(monkeypatch):
    np.savez_compressed("data.npz", x_train=np.zeros((100, 1000), np.uint8), y_train=np.arange(100) % 2)
    monkeypatch.setattr(_memory, "free_memory", lambda: 50_000)
    with pytest.raises(ValueError, match="numpy.savez, without compression.*--limit"):
        FileDataModule("data.npz").train_dataloader()
    assert FileDataModule("data.npz", limit=20).class_names == ["0", "1"]


@pytest.mark.skipif(not psutil.LINUX, reason="Other systems do not enforce these limits.")
def test_the_limits_of_a_process_and_of_its_control_group_count(monkeypatch, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**28, before[1]))
    try:
        assert _memory.free_memory() == pytest.approx(2**28, rel=0.1)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    monkeypatch.setattr(_memory, "_GROUP_LIMITS", dict.fromkeys(("", "memory"), (str(tmp_path), "limit")))
    Path("limit").write_text("max\n")
    assert _memory.free_memory() > 2**28
    Path("limit").write_text("1000\n")
    assert _memory.free_memory() == 0


@pytest.mark.parametrize(
    "index", [[f"row{i}" for i in range(60)], list(range(59, -1, -1)), [i // 2 for i in range(60)]]
)
@pytest.mark.slow
def test_a_run_on_a_data_frame_keeps_its_index(index):
    true = np.arange(60) % 2
    frame = pd.DataFrame({"size": 9 * true + np.sin(np.arange(60)), "label": true}, index=index)
    frame.iloc[31, 1], frame["split"] = 0, ["test"] * 10 + ["train"] * 50
    issues = run(Settings(frame, "out", **FEW | {"epochs": 6})).audit.to_frame()
    assert (issues.index[0], issues["index"].iloc[0]) == (index[31], 31)
    assert sorted(issues.index) == sorted(index[10:])
    if frame.index.is_unique:
        assert pd.read_csv("out/issues.csv")["id"][0] == index[31]
    predictions = pd.read_csv(label("out", frame[["size"]]))
    assert (predictions["id"].tolist(), predictions["predicted_label"].tolist()) == (index, true.tolist())


def test_with_a_row_for_each_answer_an_item_has_the_index_of_its_first():
    rows = [(item, worker, 5.0 * (item % 2) + item / 50, item % 2) for item in range(30) for worker in "abc"]
    frame = pd.DataFrame(rows, columns=["task", "worker", "size", "label"], index=np.arange(90) + 1000)
    assert sorted(run(Settings(frame, "out", **FEW)).audit.to_frame().index) == list(range(1000, 1090, 3))


def test_a_run_of_an_earlier_release_goes_on_reading_minus_one_as_a_class(monkeypatch):
    pd.DataFrame({"size": np.sin(np.arange(80)), "label": np.arange(80) % 4 - 1}).to_csv("data.csv", index=False)
    with monkeypatch.context() as patch:
        patch.setattr("lightning_noisy.app.run._folder.new_run_record", lambda: {"format_version": 2, "settings": {}})
        first = run(Settings("data.csv", "out", **FEW))
    again = run(Settings("data.csv", "out", **FEW))
    assert (again.audit.class_names, again.metrics) == (["-1", "0", "1", "2"], first.metrics)
    assert torch.load("out/model.ckpt", weights_only=True)["network"]["class"] == "MLP"
    arguments = yaml.safe_load(Path("out/config.yaml").read_text())["data"]["init_args"]
    assert FileDataModule(**arguments).class_names == again.audit.class_names


def test_a_resumed_run_shifts_its_pictures_as_an_unbroken_one(monkeypatch):
    run(Settings(pictures(), "unbroken", **FEW))

    def stop(self, trainer, *_):
        if trainer.current_epoch:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("lightning_noisy.app.run._callbacks.EpochBar.on_train_batch_end", stop)
        with pytest.raises(KeyboardInterrupt):
            run(Settings("pictures", "resumed", **FEW))
    run(Settings("pictures", "resumed", **FEW))
    saved = (torch.load(f"{name}/last.ckpt", weights_only=True)["state_dict"] for name in ("unbroken", "resumed"))
    torch.testing.assert_close(*saved, atol=0, rtol=0)


def test_an_empty_category_that_training_never_met_is_named():
    run(Settings(categories(), "out", inputs=["town"], method="ce", **FEW))
    label("out", pd.DataFrame({"town": ["town1", None], "size": [1, 2]}), say=(said := []).append)
    assert "does not know: an empty cell" in said[0]
