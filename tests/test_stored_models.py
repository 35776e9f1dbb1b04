"""A run on a table of texts, categories and numbers, made by release 0.1.0. Never write its files again."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from lightning_noisy.app.cli import main
from lightning_noisy.data import FileDataModule
from lightning_noisy.workflow import load

STORED = Path(__file__).parent / "stored" / "1" / "texts"


@pytest.fixture(autouse=True)
def stored_files(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def predictions(name):
    rows = list(csv.DictReader(Path(name).read_text(encoding="utf-8").splitlines()))
    return [(row["id"], row["predicted_label"]) for row in rows], [float(row["confidence"]) for row in rows]


def test_a_stored_text_model_predicts_the_same():
    main(["label", "run", "reviews.csv", "--out", "again.csv"])
    (labels, confidences), (stored_labels, stored_confidences) = predictions("again.csv"), predictions("labels.csv")
    assert labels == stored_labels
    # The file rounds to four decimals.
    assert confidences == pytest.approx(stored_confidences, abs=1.5e-4)


def test_the_same_table_is_the_same_run_with_the_same_features():
    data = FileDataModule("reviews.csv")
    assert data.fingerprint() == json.loads(Path("run/run.json").read_text(encoding="utf-8"))["settings"]["data"]
    stored, fitted = torch.load("run/model.ckpt", weights_only=True)["preprocessing"], data.preprocessing
    stored_tfidf, tfidf = (preprocessing["features"]["text"]["tfidf"] for preprocessing in (stored, fitted))
    assert tfidf["terms"] == stored_tfidf["terms"]
    torch.testing.assert_close(tfidf["idf"], stored_tfidf["idf"])
    torch.testing.assert_close((fitted["mean"], fitted["std"]), (stored["mean"], stored["std"]))


def test_its_ranking_is_kept_until_it_is_trained_again():
    command = ["run", "reviews.csv", "--out", "run", "--epochs", "4", "--no-baseline"]
    for name in ("issues.csv", "report.html"):
        Path("run", name).write_text("under review")
    Path("run/metrics.json").write_text('{"flagged": 0}')
    Path("run/last.ckpt").unlink(missing_ok=True)
    main(command)
    assert Path("run/issues.csv").read_text().startswith("index,")
    Path("run/issues.csv").write_text("under review")
    main(command)
    assert Path("run/issues.csv").read_text() == "under review"
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["frozen-3", "tuned-3", "frozen-4"])
def test_a_stored_picture_encoder_gets_the_pixels_that_it_was_trained_on(name, monkeypatch):
    """Models of version 3 stretched their pictures. This encoder's processor crops them."""
    hub, folder = pytest.importorskip("huggingface_hub"), STORED.parents[1] / "model-4"
    pytest.importorskip("transformers")
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(shutil.copytree(folder / "hub", Path("hub").absolute())))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("LIGHTNING_NOISY_CACHE", "cache")
    main(["label", str(folder / name), str(folder / "pictures"), "--out", "again.csv"])
    (labels, confidences), stored = predictions("again.csv"), predictions(folder / name / "labels.csv")
    assert (labels, confidences) == (stored[0], pytest.approx(stored[1], abs=1.5e-4))
    network = load(folder / name).network
    pixels = network.prepare([Image.open(folder / "pictures" / file) for file, _ in labels])
    assert network(pixels).softmax(1).amax(1).tolist() == pytest.approx(stored[1], abs=1.5e-4)
