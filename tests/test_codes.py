"""Codes are text, in inputs and in labels; and -1 is a class where the inputs say so."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from lightning_noisy import aggregate_labels, find_label_issues
from lightning_noisy.app.models import columns_of
from lightning_noisy.data import FileDataModule, read_inputs
from lightning_noisy.workflow import Settings, label, run

FORMATS = {
    "t.csv": lambda frame, name: frame.to_csv(name, index=False),
    "t.jsonl": lambda frame, name: frame.to_json(name, orient="records", lines=True),
    "t.parquet": lambda frame, name: frame.to_parquet(name),
    "t.xlsx": lambda frame, name: frame.to_excel(name, index=False),
}
ICD = ["250", "250.0", "250.00", "250.01", "V58.67"]


def table(size=120, **columns):
    columns = {"size": np.random.default_rng(0).normal(size=size), "label": list("abcdefg")} | columns
    return pd.DataFrame({name: np.resize(values, size) for name, values in columns.items()})


def kinds(data):
    return columns_of(data.source.features)


@pytest.mark.parametrize("name", [*FORMATS, None])
def test_codes_stay_apart_in_every_format(name):
    frame = table(postcode=["00417", "10417", "02134"], diagnosis=ICD[:4], label=ICD)
    if name:
        FORMATS[name](frame, name)
    data = FileDataModule(name or frame)
    assert [data.class_names[label] for label in data.source.train.labels] == frame.label.tolist()
    assert [entry["values"] for entry in data.source.features["categories"]] == [ICD[:4], ["00417", "02134", "10417"]]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ("1 1.0 2 2.0", "1 2"),
        ("0 0.0 1.00 1.0", "0 1"),
        ("1 1.0 1.5 2.0", "1 1.5 2"),
        ("1 1.0 other", "1 other"),
        ("1 1.0 1.1 1.10", "1 1.0 1.1 1.10"),
        ("250 250.0 250.00", "250 250.0 250.00"),
        ("401.0 401.9", "401.0 401.9"),
        ("01 1 02", "01 1 02"),
        ("250 401 " * 10 + "V58", "250 401 V58"),
    ],
)
def test_only_codes_keep_their_zeros(cells, classes):
    assert FileDataModule(table(label=cells.split())).class_names == classes.split()


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["0", "0.5", "10", "1.0", "1"], "numbers"),
        (["05", *map(str, np.arange(119) % 30)], "numbers"),
        ([f"{value / 7:08.2f}" for value in range(120)], "numbers"),
        (["038.9", "250.01", "401.9"], "categories"),
        (["V58", *map(str, range(250, 280))], "categories"),
        ([f"{value * 37 % 100:05}" for value in range(120)], None),
    ],
)
def test_amounts_are_told_from_codes(cells, kind):
    assert kinds(FileDataModule(table(value=cells))).get("value") == kind


def test_a_workbook_that_shows_zeros_holds_codes():
    table(postcode=[417, 10417]).to_excel("t.xlsx", index=False)
    book = openpyxl.load_workbook("t.xlsx")
    for cell in book.active["C"]:
        cell.number_format = "00000"
    book.save("t.xlsx")
    assert FileDataModule("t.xlsx").source.features["categories"][0]["values"] == ["00417", "10417"]


def test_numbers_whose_order_means_nothing_are_codes():
    random = np.random.default_rng(0)
    codes, which = np.sort(random.choice(90_000, 200, replace=False)) + 10_000, random.integers(200, size=2000)
    for labels, kind in ((random.integers(3, size=200), "categories"), (np.arange(200) // 20 % 3, "numbers")):
        assert kinds(FileDataModule(table(2000, code=codes[which], label=labels[which])))["code"] == kind


def test_many_codes_are_told_apart_if_they_recur():
    data = FileDataModule(table(4100, postcode=[f"{code:05}" for code in [*range(800)] * 5 + [*range(800, 900)]]))
    assert len(data.source.features["categories"][0]["values"]) == 800
    assert "The 100 rarest values of postcode count as unknown." in data.description


def test_new_rows_are_read_as_the_training_rows_were():
    frame = table(postcode=["00417", "10417", "02134"], diagnosis=ICD[:4])
    for options in ({}, {"inspect_values": False}):
        preprocessing = FileDataModule(frame, **options).preprocessing
        expected = read_inputs(frame, preprocessing)
        assert expected.shape[1] == (3 if options else 8)
        # These rows alone do not show that they hold codes, and the postcodes have lost their zeros.
        assert torch.equal(read_inputs(frame.astype({"postcode": int})[1::4], preprocessing), expected[1::4])


def test_categories_that_an_earlier_model_merged_stay_merged():
    frame = table(grade=["1", "1.0", "1.1", "top", "low"])
    preprocessing = FileDataModule(frame, inspect_values=False).preprocessing
    assert read_inputs(frame[:3], preprocessing)[:, 1:].argmax(1).tolist() == [0, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("version", "classes", "width"), [(3, ["250", *ICD[3:]], 2), (4, ICD, 3)])
def test_a_run_goes_on_reading_as_it_began(version, classes, width, monkeypatch):
    table(postcode=["00417", "10417"], label=ICD).to_csv("t.csv", index=False)
    settings = Settings("t.csv", "out", epochs=1, baseline=False)
    with monkeypatch.context() as patch:
        record = {"format_version": version, "settings": {}}
        patch.setattr("lightning_noisy.app.run._folder.new_run_record", lambda: record)
        run(settings)
    assert run(settings).audit.class_names == classes
    assert torch.load("out/model.ckpt", weights_only=True)["preprocessing"]["shape"] == [width]
    assert set(pd.read_csv(label("out", "t.csv"), dtype=str).predicted_label) <= set(classes)


def test_true_labels_that_lost_their_zeros_keep_their_classes():
    source = FileDataModule(table(label=["01", "02"], truth=[2, 1]), true_label="truth").source
    assert source.true_labels[:2].tolist() == [1, 0]


@pytest.mark.parametrize("codes", [ICD, ["01", "02", "03"]])
def test_a_crowds_codes_stay_apart(codes):
    frame = table(label=codes)
    data = FileDataModule(frame.assign(a=frame.label, b=frame.label).drop(columns="label"), answers=["a", "b"])
    assert [data.class_names[label] for label in data.source.train.labels] == frame.label.tolist()
    audit = aggregate_labels(pd.DataFrame(data.answers), class_names=data.class_names)
    assert torch.equal(audit.labels.long(), data.source.train.labels[data.split.fitted])


@pytest.mark.parametrize(
    ("shares", "is_class"),
    [([1, 0, 0, 0], True), ([0, 1 / 3, 1 / 3, 1 / 3], False), ([0, 0.8, 0.1, 0.1], False)],
    ids=["a class", "unlabelled at random", "mostly of one class"],
)
@pytest.mark.parametrize("spread", [0.2, 0.8])
def test_minus_one_is_a_class_if_its_rows_stand_apart(shares, is_class, spread):
    random = np.random.default_rng(0)
    labels = random.integers(-1, 3, 600)
    places = np.where(labels < 0, random.choice([-1, 0, 1, 2], 600, p=shares), labels) + random.normal(0, spread, 600)
    assert FileDataModule(table(600, x=places, label=labels)).class_names == ["-1"] * is_class + ["0", "1", "2"]
    features = np.c_[places, random.normal(size=600)]
    assert find_label_issues(labels, features=features).seen.all() == is_class


@pytest.mark.parametrize("name", ["Ticket No.", "Case Number", "Order #", "phone"])
def test_serial_numbers_are_no_inputs(name):
    serials = [f"{'+' * (name == 'phone')}{row * 7919 % 9973}" for row in range(120)]
    table(**{name: serials, "casino": serials[::-1]}).to_csv("data.csv", index=False)
    assert f"{name} (ids)" in (description := FileDataModule("data.csv").description)
    assert "casino" in description.partition("Not used")[0]


def test_a_split_with_an_unknown_name_is_not_trained_on():
    table(set=["train", "train", "val", "holdout"] * 30).to_csv("data.csv", index=False)
    with pytest.raises(ValueError, match="the split is 'holdout'"):
        FileDataModule("data.csv").train_dataloader()
    table(vehicle=["train", "train", "car", "bus"] * 30).to_csv("data.csv", index=False)
    assert "categories from vehicle" in FileDataModule("data.csv").description


@pytest.mark.parametrize("error", ["#N/A", "#REF!"])
def test_a_spreadsheets_error_is_no_class(error):
    table(label=["cat", "dog", "NA", error]).to_csv("data.csv", index=False)
    with pytest.raises(ValueError, match=f"Some labels are {error}"):
        FileDataModule("data.csv").train_dataloader()
    table(label=["cat", "dog", "NA", ""]).to_csv("data.csv", index=False)
    assert FileDataModule("data.csv").class_names == ["cat", "dog", "NA"]
