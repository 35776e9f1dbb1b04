"""Each guide's Python runs as written, on small data and models, and gives what its text says."""

import re
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from test_encoders import tiny_models  # noqa: F401

pytestmark = pytest.mark.slow
GUIDES = Path(__file__).parents[1] / "docs" / "guides"


def follow(guide, *replacements):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (GUIDES / f"{guide}.md").read_text(encoding="utf-8"), re.S))
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    exec(code, names := {"__name__": "example"})
    return names


def test_every_guide_is_followed():
    # The cluster's files are run in test_cluster, and the test set's guide in test_compare.
    tested = {name.removeprefix("test_") for name in globals()} | {"cluster", "test-set"}
    assert {path.stem for path in GUIDES.glob("*.md")} <= tested


def test_text():
    names = follow("text", ("sentence-transformers/all-MiniLM-L6-v2", "bert"), ("reviews.csv", "texts.csv"))
    saved = names["AutoModelForSequenceClassification"].from_pretrained("tuned")
    assert sorted(saved.config.id2label.values()) == ["blue", "red"]
    assert saved.classifier.weight.equal(names["module"].model.classifier.weight)


def test_pictures():
    names = follow("pictures", ('"resnet18", pretrained=True', '"test_resnet"'), ('"pets"', '"pictures"'))
    assert names["audit"].result.to_frame()["id"].str.endswith(".png").all()
    assert "data:image" in Path("report.html").read_text(encoding="utf-8")


def test_photographs():
    Path("cifar10n").mkdir()
    labels = ["blue", "red"] * 100
    for row, label in enumerate(labels):
        Image.new("RGB", (32, 32), label).save(f"cifar10n/{row}.png")
    labels[:20] = labels[1:21]
    pd.DataFrame({"path": [f"{row}.png" for row in range(200)], "label": labels}).to_csv("cifar10n/labels.csv")
    names = follow("photographs", ("EPOCHS = 40", "EPOCHS = 5"))
    assert set(names["audit"].result.to_frame()["id"][:20]) == {f"{row}.png" for row in range(20)}
    assert "data:image" in Path("report.html").read_text(encoding="utf-8")


def test_tags():
    names = follow("tags")
    assert (names["binary"].positive_rate, names["binary"].negative_rate) == pytest.approx((0.4, 0), abs=0.08)
    assert (names["predicted"] == names["true"]).float().mean() > 0.93


def test_positions():
    assert 0.1 < follow("positions")["audit"].result.missing_rate < 0.5


def test_annotators():
    names = follow("annotators")
    assert (names["crowd"].result.consensus.numpy() == names["digits"].target).mean() > 0.9


def test_check():
    names = follow("check")
    low, high = names["audit"].noise_interval
    assert names["first"].noise_rate < (wrong := (names["labels"] != names["truth"]).mean()) / 2
    assert low < wrong < high


def test_trained():
    names = follow("trained")
    wrong, flagged = names["labels"] != names["truth"], names["audit"].flagged
    assert (names["model"](names["x"]).argmax(1) != names["labels"]).sum() < 10
    assert (flagged & wrong).sum() > 0.9 * max(flagged.sum(), wrong.sum())
    assert names["callback"].results["test"].flagged[wrong[2::3]].float().mean() > 0.8
    assert Path("audit/fit_validation/issues.csv").exists()


def test_cleaned():
    names = follow("cleaned")
    cleaned, truth = names["cleaned"], names["digits"].target
    assert cleaned.original_label.equals(names["table"].target)
    assert cleaned.label_change[10] == "checked"
    assert (cleaned.target != truth).sum() < (cleaned.original_label != truth).sum() / 5
