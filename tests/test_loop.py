"""Corrections, and labelling new data."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_noisy.app.cli import main
from lightning_noisy.data import FileDataModule

HEADER = "index,id,given_label,decision,label\r\n"
CLASSES = ["=1+1", "01", "TRUE"]
DECISIONS = HEADER + "0,000,'=1+1,accept,01\r\n1,001,01,keep,01\r\n2,002,TRUE,drop,\r\n3,003,'=1+1,change,TRUE\r\n"


def corrected(*contents, **options):
    rows = "".join(f"{i:03},{i * 7 % 30}.5,{CLASSES[i % 3]}\n" for i in range(30))
    Path("data.csv").write_text("id,size,label\n" + rows)
    for number, content in enumerate(contents):
        Path(f"{number}.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    data = FileDataModule("data.csv", corrections=[f"{number}.csv" for number in range(len(contents))], **options)
    return data, [data.class_names[label] if label >= 0 else None for label in data.source.trusted[:5]]


@pytest.mark.parametrize(
    "content",
    [
        DECISIONS,
        DECISIONS.replace(",", ";").encode("utf-8-sig"),
        DECISIONS.replace(",", "\t").encode("utf-16"),
        DECISIONS.replace("'", "").replace(",00", ",").replace(",01", ",1").replace("TRUE", "True"),
        DECISIONS.replace("accept", "Accept ") + "4,004,01,,\r\n,,,,\r\n",
    ],
    ids=range(5),
)
def test_corrections_as_spreadsheets_save_them(content):
    data, trusted = corrected(content)
    assert trusted == ["01", "01", None, "TRUE", None]
    fitted, held_out = (set(rows.tolist()) for rows in data.split)
    assert fitted >= {0, 1, 3}
    assert fitted | held_out == set(range(30)) - {2}


def test_a_later_round_adds_to_the_first_and_a_limit_skips_rows():
    second = HEADER + "0,000,01,change,TRUE\r\n4,004,01,keep,01\r\n29,029,TRUE,drop,\r\n"
    data, trusted = corrected(DECISIONS, second, limit=20)
    assert trusted == ["TRUE", "01", None, "TRUE", "01"]
    assert "1 skipped for --limit" in data.description


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DECISIONS.replace("003", "cat.png"), "line 5: row 3 is '003' in the data.*other data"),
        (DECISIONS.replace("TRUE,drop", "01,drop"), "line 4: row 2 is 'TRUE' in the data.*other data"),
        (DECISIONS + "30,030,01,drop,\r\n", "no training row 30.*other data"),
        (DECISIONS.replace("change,TRUE", "change,cow"), "'cow' is not one of"),
        (DECISIONS.replace("keep,01", "keep,TRUE"), "Write change"),
        (DECISIONS.replace("keep", "maybe"), "'maybe'. Use accept"),
        (DECISIONS + "1,001,01,drop,\r\n", "decided differently"),
        ("index,id,given_label,suggested_label,score,flagged\n0,000,01,01,0.5,True\n", "no column decision"),
    ],
    ids=range(8),
)
def test_bad_corrections_name_the_cause(content, message):
    with pytest.raises(ValueError, match=message):
        corrected(content)


def labels_of(path, column="predicted_label"):
    return pd.read_csv(path, index_col="index").sort_index()[column]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "co-teaching"])
def test_reviewed_labels_are_learned_and_not_flagged_again(method):
    # Most of a small cluster is labelled "a" by mistake, so a robust method takes its right labels for noise.
    random = np.random.default_rng(0)
    cluster = np.r_[np.arange(600) % 2, [2] * 60]
    inputs = 4 * np.eye(3)[cluster] + random.normal(size=(660, 3)) / 2
    given = np.where(cluster == 2, np.arange(660) % 5 < 2, cluster ^ (random.random(660) < 0.3))
    table = pd.DataFrame(inputs, columns=["u", "v", "w"]).assign(label=np.array(["a", "b"])[given])
    table.to_csv("data.csv", index=False)
    original, right = Path("data.csv").read_bytes(), np.flatnonzero((cluster == 2) & (given == 1))
    Path("corrections.csv").write_text(HEADER + "".join(f"{i},{i},b,keep,b\n" for i in right))
    for out, extra in (("first", []), ("second", ["--corrections", "corrections.csv"])):
        main(["run", "data.csv", "--out", out, "--method", method, "--epochs", "20", "--no-baseline", *extra])
        main(["label", out, "data.csv"])
    assert labels_of("first/issues.csv", "flagged")[right].mean() > 0.5
    assert (labels_of("first/predictions.csv")[right] == "b").mean() < 0.5
    assert not labels_of("second/issues.csv", "flagged")[right].any()
    assert (labels_of("second/predictions.csv")[right] == "b").mean() > 0.9
    assert Path("data.csv").read_bytes() == original


@pytest.fixture
def version_one():
    """A model.ckpt as the first release wrote it. Never edit this: every later release must read it."""
    features = {
        "numbers": [{"column": "size", "fill": 9.0, "marks_missing": True}],
        "categories": [{"column": "town", "values": ["köln", "oslo"]}],
        "text": {
            "columns": ["text"],
            "encoder": None,
            "tfidf": {
                "terms": ["good news", "wond-", "猫"],
                "idf": torch.ones(3),
                "projection": torch.ones(3, 1).half(),
            },
        },
    }
    weights = {"body.1.weight": torch.eye(5), "body.1.bias": torch.zeros(5)}
    weights |= {"head.weight": torch.eye(5), "head.bias": torch.zeros(5)}
    saved = {
        "format_version": 1,
        "class_names": ["big", "unknown", "=köln", "oslo", "wordy"],
        "multi_label": False,
        "preprocessing": {"shape": [5], "mean": 10 * torch.eye(5)[0], "std": torch.ones(5), "features": features},
        "network": {"class": "MLP", "arguments": {"in_features": 5, "num_classes": 5, "hidden": 5}, "names": ["model"]},
        "state_dict": {f"model.{name}": value for name, value in weights.items()},
    }
    torch.save(saved, "model.ckpt")
    rows = "1;;Rom;12,5\n2;;;\n3;;KÖLN;1\n4;Good, news!;;1\n5;Wonderful;;1\n06;黒猫だ;;1\n"
    Path("new.csv").write_text("ID;Text;Town;Size\n" + rows, encoding="utf-8")
    return saved


def test_a_model_of_format_one_labels_new_data(version_one, capsys):
    main(["label", ".", "new.csv"])
    header, *rows = csv.reader(Path("predictions.csv").read_text(encoding="utf-8").splitlines())
    assert header == ["index", "id", "predicted_label", "confidence"]
    assert [row[2] for row in rows] == ["big", "unknown", "'=köln", "wordy", "wordy", "wordy"]
    assert rows[5] == ["5", "06", "wordy", f"{np.e / (np.e + 4):.4f}"]
    assert "does not know: an empty cell, rom" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"format_version": 99}, [".", "new.csv"], "Upgrade"),
        ({"network": {"class": "Other", "arguments": {}, "names": ["model"]}}, [".", "new.csv"], "is not the model"),
        ({"extra": Path("an object")}, [".", "new.csv"], "not from `lightning-noisy run`"),
        ({}, ["elsewhere", "new.csv"], "does not exist"),
        ({}, [".", "few.csv"], "no column town, text"),
        ({}, [".", "new.csv", "--out", "new.csv"], "not a file of predictions"),
    ],
)
def test_labelling_refuses_what_it_cannot_do(changes, arguments, message, version_one, capsys):
    torch.save(version_one | changes, "model.ckpt")
    Path("few.csv").write_text("size,colour\n1,red\n")
    with pytest.raises(SystemExit):
        main(["label", *arguments])
    assert message in capsys.readouterr().err


def test_a_folder_of_a_later_release_is_left_alone(capsys):
    Path("run.json").write_text(json.dumps({"format_version": 99, "settings": {}}))
    with pytest.raises(SystemExit):
        main(["run", "digits", "--out", "."])
    assert "Upgrade" in capsys.readouterr().err
