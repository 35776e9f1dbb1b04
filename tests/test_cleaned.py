"""The cleaned dataset of a run: the user's own rows and format, which a second run reads without a leak."""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, DatasetDict
from pandas.testing import assert_frame_equal
from PIL import Image

from lightning_noisy.data import FileDataModule
from lightning_noisy.workflow import Settings, run

pytestmark = pytest.mark.slow
NAMES = np.array(["=cat", "dog", "é, u"])
TRUTH = np.arange(150) % 3
WRONG = np.arange(150) % 10 == 4
GIVEN = np.where(WRONG, (TRUTH + 1 + np.arange(150) // 10 % 2) % 3, TRUTH)
X = (np.random.default_rng(0).normal(size=(150, 3)) + 12 * np.eye(3)[TRUTH]).round(2)
# The last 20 rows are for testing, and stay as they are. A review mends the wrong labels, and drops row 1.
EXPECTED = np.r_[0, -100, TRUTH[2:130], GIVEN[130:]]
REASONS = ["", "dropped in review", *np.where(WRONG[2:130], "checked", ""), *[""] * 20]


def table(labels=GIVEN, names=NAMES):
    columns = {"id": [f"{row:04}" for row in range(150)], "topic": [None if n < 0 else names[n] for n in labels]}
    return pd.DataFrame(columns | dict(zip("uvw", X.T, strict=True)) | {"split": ["train"] * 130 + ["test"] * 20})


def review(names=NAMES, size=130):
    rows = [[row, names[GIVEN[row]], "change", names[TRUTH[row]]] for row in WRONG[:size].nonzero()[0]]
    rows.append([1, names[1], "drop", ""])
    pd.DataFrame(rows, columns=["index", "given_label", "decision", "label"]).to_csv("review.csv", index=False)
    return "review.csv"


def clean(data, out="out", **options):
    return run(Settings(data, out, epochs=4, batch_size=32, lr=0.01, baseline=False, **options), lambda text: None)


def expected(names=NAMES):
    return table(EXPECTED, names).assign(original_label=names[GIVEN], label_change=REASONS)


def assert_feeds_back(path, **options):
    source = FileDataModule(path, **options).source
    assert source.train.labels.tolist() == EXPECTED[:130].tolist()
    assert source.train.inputs.shape == (130, 3)


@pytest.mark.parametrize(
    ("name", "style"),
    [
        ("a.csv", {}),
        ("a.tsv", {"sep": "\t", "encoding": "utf-16"}),
        ("a.txt", {"sep": " "}),
        ("a.csv", {"sep": ";", "decimal": ",", "encoding": "cp1252", "lineterminator": "\r\n"}),
        ("a.csv.gz", {"encoding": "utf-8-sig"}),
    ],
)
def test_delimited_text_is_kept_byte_for_byte(name, style):
    table().to_csv(name, index=False, float_format="%.3e", **style)
    result = clean(name, corrections=review())
    expected().to_csv(wanted := name.replace("a", "wanted", 1), index=False, float_format="%.3e", **style)
    out = Path("out", name.replace("a", "cleaned", 1))
    ours, theirs = (gzip.decompress(b) if ".gz" in name else b for b in (out.read_bytes(), Path(wanted).read_bytes()))
    assert (ours.replace(b'""', b"") if style.get("sep") == " " else ours) == theirs
    assert f"{out} (labels changed: 13 checked, 1 dropped in review" in result.summary
    assert_feeds_back(out)


def test_suggestions_are_taken_for_training_rows_alone():
    table().to_csv("a.csv", index=False)
    clean("a.csv")
    cleaned = pd.read_csv("out/cleaned.csv", keep_default_na=False)
    changed = cleaned.topic != cleaned.original_label
    assert cleaned.label_change.tolist() == np.where(changed, "suggested", "").tolist()
    assert (cleaned.topic == NAMES[TRUTH])[changed].all()
    assert changed[:130].sum() >= 5
    assert not changed[130:].any()


def test_issues_csv_and_apply_show_the_label_that_was_given():
    result = clean(table(), corrections=review())
    assert pd.read_csv("out/issues.csv", index_col="index").given_label.loc[[4, 1]].tolist() == ["é, u", "dog"]
    assert_frame_equal(result.audit.apply(table()), expected())
    assert_frame_equal(pd.read_parquet("out/cleaned.parquet"), expected())


@pytest.mark.parametrize("header", [True, False])
def test_titles_remarks_and_quotes_stay(header):
    rows = table(names=np.array(["a", "b", "c"])).assign(note='=1+1 "x"\nmore')
    lines = rows.to_csv(index=False, header=header, quoting=1).replace('\n"0050', '\n\n# checked to here\n"0050')
    Path("a.csv").write_text(f"Survey\n\n{lines}", encoding="utf-8")
    clean("a.csv", corrections=review("abc"))
    text = Path("out/cleaned.csv").read_text(encoding="utf-8")
    assert text.startswith("Survey\n\n")
    assert "\n\n# checked to here\n" in text
    assert f'\n"0004",b,"{X[4, 0]}","{X[4, 1]}","{X[4, 2]}","train","=1+1 ""x""\nmore",c,checked\n' in text
    assert_feeds_back("out/cleaned.csv")


@pytest.mark.parametrize(
    ("name", "form", "out"),
    [
        ("a.jsonl", {"orient": "records", "lines": True}, "cleaned.jsonl"),
        ("a.json", {"orient": "records", "indent": 2}, "cleaned.json"),
        ("a.json", {"orient": "split", "index": False}, "cleaned.jsonl"),
    ],
)
def test_json(name, form, out):
    table().to_json(name, **form)
    clean(name, corrections=review())
    assert_frame_equal(pd.read_json(f"out/{out}", lines=out.endswith("l"), dtype=False), expected())
    assert_feeds_back(f"out/{out}")


def test_a_nested_label_that_is_a_number():
    records = table(names=np.array([5, 6, 7])).to_dict("records")
    Path("a.jsonl").write_text("\n".join(json.dumps({"meta": {"label": r.pop("topic")}} | r) for r in records))
    clean("a.jsonl", corrections=review([5, 6, 7]))
    record = json.loads(Path("out/cleaned.jsonl").read_text().splitlines()[4])
    assert (record["meta"], record["original_label"]) == ({"label": 6}, 7)
    assert_feeds_back("out/cleaned.jsonl")


def test_parquet_keeps_its_types_and_index():
    def typed(rows):
        kinds = {
            name: pd.CategoricalDtype(NAMES[::-1], ordered=True) for name in ("topic", "original_label") if name in rows
        }
        return rows.astype(kinds | {"u": "float32"}).set_index("id")

    typed(table()).to_parquet("a.parquet", row_group_size=40)
    clean("a.parquet", corrections=review())
    assert_frame_equal(pd.read_parquet("out/cleaned.parquet"), typed(expected()))
    assert_feeds_back("out/cleaned.parquet")


@pytest.mark.parametrize("form", ["saved", "parquet", "jsonl", "partitioned"])
def test_a_folder_of_splits_becomes_one_file(form):
    feature = ClassLabel(names=NAMES[::-1].tolist())
    parts = {
        name: Dataset.from_pandas(rows.drop(columns="split"), preserve_index=False)
        for name, rows in table().groupby("split")
    }
    os.mkdir("a")
    if form == "saved":
        DatasetDict(parts).cast_column("topic", feature).save_to_disk("a")
    for name, part in parts.items():
        if form == "jsonl":
            part.to_json(f"a/{name}.jsonl")
        elif form != "saved":
            part.cast_column("topic", feature).to_parquet(
                f"a/{name}.parquet" if form == "parquet" else f"a/{name}/year=1/0.parquet"
            )
    # In the folder itself, where it must not pass for another shard.
    for _ in range(2):
        clean("a", "a", corrections=review())
    (out,) = Path("a").glob("*cleaned*")
    assert_feeds_back(out)
    if form != "jsonl":
        loaded = Dataset.from_parquet(str(out), cache_dir="cache")
        assert loaded.features["topic"] == loaded.features["original_label"] == feature
        assert loaded["topic"] == np.where(EXPECTED < 0, -1, 2 - EXPECTED).tolist()


def test_a_workbook_keeps_its_sheets_and_its_text():
    book = openpyxl.Workbook()
    book.active.append(["Legend"])
    for name, rows in table().groupby("split"):
        sheet = book.create_sheet(name)
        for row in [["Survey"], [], rows.columns[:-1], *rows.to_numpy()[:, :-1]]:
            sheet.append(list(row))
        for cell in sheet["B"][3:]:
            cell.data_type = "s"
        sheet["G5"] = "a note"
    book.save("a.xlsx")
    clean("a.xlsx", corrections=review())
    book = openpyxl.load_workbook("out/cleaned.xlsx")
    assert book.sheetnames == ["Sheet", "test", "train"]
    assert [cell.value for cell in book["train"][8]][:7] == ["0004", "dog", *X[4], "é, u", "checked"]
    assert (book["train"]["F4"].data_type, book["train"]["I5"].value) == ("s", "a note")
    assert_feeds_back("out/cleaned.xlsx")


@pytest.mark.parametrize("form", ["bytes", "names", "one-hot"])
def test_npz(form):
    labels = {"bytes": GIVEN.astype("uint8"), "names": NAMES[GIVEN], "one-hot": np.eye(3)[GIVEN]}[form]
    np.savez("a.npz", x_train=X[:130], y_train=labels[:130], x_test=X[130:], y_test=labels[130:], more=[1, 2])
    clean("a.npz", corrections=review(NAMES if form == "names" else "012"))
    with np.load("out/cleaned.npz") as arrays:
        assert np.array_equal(arrays["original_label"], labels[:130])
        assert np.array_equal(arrays["y_test"], labels[130:])
        assert (arrays["label_change"].tolist(), arrays["more"].tolist()) == (REASONS[:130], [1, 2])
    assert_feeds_back("out/cleaned.npz")


@pytest.mark.parametrize("listed", [True, False])
def test_pictures_are_found_from_the_cleaned_table(listed):
    paths = [f"{'abc'[GIVEN[row]]}/{row:03}.png" for row in range(60)]
    for row, path in enumerate(paths):
        Path("pets", path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.tile((X[row] * 12 + 50).astype("uint8"), (4, 4, 1))).save(f"pets/{path}")
    if listed:
        pd.DataFrame({"path": paths, "label": [path[0] for path in paths]}).to_csv("pets/labels.csv", index=False)
    clean("pets/labels.csv" if listed else "pets", corrections=review("abc", 60) if listed else None)
    rows = pd.read_csv("out/cleaned.csv")
    assert rows.path.tolist() == (paths if listed else [str(Path("pets", path).absolute()) for path in sorted(paths)])
    assert rows.original_label.tolist() == [Path(path).parent.name for path in rows.path]
    assert len(clean("out/cleaned.csv", "again").audit.labels) == 60


@pytest.mark.parametrize("form", ["columns", "rows"])
def test_a_crowd_gives_its_consensus(form):
    answers = {
        "annotator_1": GIVEN,
        "annotator_2": TRUTH,
        "annotator_3": np.where(
            WRONG, GIVEN, np.roll(TRUTH, 1) * (np.arange(150) % 2) + TRUTH * (1 - np.arange(150) % 2)
        ),
    }
    rows = table().drop(columns="topic").assign(**{name: np.array([*"abc"])[said] for name, said in answers.items()})
    if form == "rows":
        rows = rows.melt(["id", *"uvw", "split"], var_name="annotator", value_name="label")
    rows.to_csv("a.csv", index=False)
    audit = clean("a.csv").audit
    cleaned = pd.read_csv("out/cleaned.csv", dtype={"id": str})
    assert cleaned.id.tolist() == table().id.tolist()
    assert cleaned.original_label.tolist() == ["abc"[number] for number in GIVEN]
    assert cleaned.label.tolist() == ["abc"[number] for number in [*audit.consensus, *GIVEN[130:]]]
    source = FileDataModule("out/cleaned.csv", answers=["auto"]).source
    assert (source.train.labels.tolist(), source.train.inputs.shape) == (audit.consensus.tolist(), (130, 3))


@pytest.mark.parametrize("form", ["joined", "lists", "columns"])
def test_a_review_of_tags(form):
    tags = [["a", "b"], ["b"], ["c", "a"]] * 50
    rows, options = table().assign(topic=tags if form == "lists" else list(map("|".join, tags))), {"label": "topic"}
    if form == "columns":
        rows, options = rows.drop(columns="topic").join(rows.topic.str.get_dummies()), {"label": "a,b,c"}
    rows.to_json("a.jsonl", orient="records", lines=True)
    Path("review.csv").write_text("index,given_label,decision,label,tag\n1,0,change,1,c\n")
    clean("a.jsonl", corrections="review.csv", **options)
    second = json.loads(Path("out/cleaned.jsonl").read_text().splitlines()[1])
    wanted = {"joined": {"topic": "b|c"}, "lists": {"topic": ["b", "c"]}, "columns": {"a": 0, "b": 1, "c": 1}}[form]
    assert second.items() >= (wanted | {"label_change": "checked"}).items()
    source = FileDataModule("out/cleaned.jsonl", **options).source
    assert (source.train.labels[:3].tolist(), source.train.inputs.shape[1]) == ([[1, 1, 0], [0, 1, 1], [1, 0, 1]], 3)


@pytest.mark.parametrize("how", ["same name", "link to it", "link from it", "hard link", "another file"])
def test_no_file_of_the_users_is_overwritten(how):
    os.mkdir("out")
    table().to_csv("a.csv" if how in ("link from it", "hard link") else "out/cleaned.csv", index=False)
    if how == "link to it":
        os.symlink("out/cleaned.csv", "a.csv")
    elif how == "another file":
        table().to_csv("a.csv", index=False)
    elif how != "same name":
        (os.link if how == "hard link" else os.symlink)(Path("a.csv").absolute(), "out/cleaned.csv")
    before = Path("out/cleaned.csv").read_bytes()
    for _ in range(2):
        clean("out/cleaned.csv" if how == "same name" else "a.csv")
    assert Path("out/cleaned.csv").read_bytes() == before
    assert sorted(path.name for path in Path("out").glob("cleaned*")) == ["cleaned-2.csv", "cleaned.csv"]


def test_a_run_on_its_own_cleaned_file_leaves_that_alone():
    table(TRUTH).to_csv("a.csv", index=False)
    clean("a.csv")
    before = Path("out/cleaned.csv").read_bytes()
    clean("out/cleaned.csv")
    assert Path("out/cleaned.csv").read_bytes() == before
    assert pd.read_csv("out/cleaned-2.csv").columns[-2:].tolist() == ["original_label_2", "label_change_2"]


def test_a_source_that_changes_during_the_run_is_not_copied():
    def say(text):
        if text.startswith("Resuming"):
            table()[::-1].to_csv("a.csv")

    table().to_csv("a.csv", index=False)
    before = clean("a.csv") and Path("out/cleaned.csv").read_bytes()
    result = run(Settings("a.csv", "out", epochs=4, batch_size=32, lr=0.01, baseline=False), say)
    assert "not written, since a.csv changed during the run" in result.summary
    assert Path("out/cleaned.csv").read_bytes() == before


def texts():
    return [f"@you the {'abc'[label]}{'abc'[label]} thing number {row} is here" for row, label in enumerate(TRUTH)]


@pytest.mark.parametrize("form", ["export", "folders", "nested"])
def test_labels_that_cannot_be_written_back_get_a_table_of_their_own(form):
    labels = ["abc"[number] for number in GIVEN]
    if form == "export":
        choice = {"from_name": "topic", "to_name": "text", "type": "choices"}
        answers = ([{"completed_by": 1, "result": [choice | {"value": {"choices": [name]}}]}] for name in labels)
        tasks = [{"id": row, "data": {"text": texts()[row]}, "annotations": said} for row, said in enumerate(answers)]
        (data := Path("a.json")).write_text(json.dumps(tasks))
    elif form == "nested":
        pd.DataFrame({"text": texts(), "meta": [{"label": name} for name in labels]}).to_parquet(data := "a.parquet")
    else:
        for row, (text, name) in enumerate(zip(texts(), labels, strict=True)):
            (data := Path("a")).joinpath(name).mkdir(parents=True, exist_ok=True)
            Path("a", name, f"{row:03}.txt").write_text(text)
    clean(data)
    # Not CSV, in which a spreadsheet would run the texts.
    rows = pd.read_json("out/cleaned.jsonl", lines=True)
    assert dict(zip(rows.text, rows.original_label, strict=True)) == dict(zip(texts(), labels, strict=True))
    source = FileDataModule("out/cleaned.jsonl").source
    changed = np.array(source.class_names)[source.train.labels] != rows.original_label
    assert changed.tolist() == (rows.label_change != "").tolist()


def test_positive_and_unlabelled_rows():
    table(np.where(WRONG | (TRUTH > 0), -1, 0), ["spam"]).drop(columns="split").to_csv("a.csv", index=False)
    Path("review.csv").write_text("index,given_label,decision,label\n24,not spam,change,spam\n0,spam,change,not spam\n")
    clean("a.csv", label="topic", positive="spam", corrections="review.csv")
    rows = pd.read_csv("out/cleaned.csv", keep_default_na=False).loc[[0, 1, 24], ["topic", "original_label"]]
    assert rows.to_numpy().tolist() == [["", "spam"], ["", ""], ["spam", ""]]


def test_one_answer_for_each_row_is_cleaned_in_place():
    table().rename(columns={"topic": "answer"}).assign(annotator=["ann", "bob"] * 75).to_csv("a.csv", index=False)
    clean("a.csv", corrections=review())
    assert pd.read_csv("out/cleaned.csv").columns[-3:].tolist() == ["annotator", "original_label", "label_change"]
    assert_feeds_back("out/cleaned.csv", answers=["auto"])
