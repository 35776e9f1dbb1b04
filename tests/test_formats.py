import io
import json
import pickle
import re
import warnings
import zipfile
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from lightning_noisy import _memory, aggregate_labels, find_label_issues
from lightning_noisy.app.datasets._position_kind import find_kind
from lightning_noisy.app.formats import Request, is_table_folder, read_label_file, read_table, table_of_frame
from lightning_noisy.data import FileDataModule, PositionDataModule, read_inputs

NAMES = ["NA", "café", "dog"]
FRAME = pd.DataFrame(
    {
        "id": [f"r{i}" for i in range(30)],
        "size": [1.234 + i % 7 if i != 4 else np.nan for i in range(30)],
        "colour": ["red", "blue"] * 15,
        "label": [NAMES[i % 3] if i != 5 else None for i in range(30)],
    }
).assign(size=lambda own: own["size"].round(3))
TAGGED = {"tokens": [["Ada", "left", "Rome"], ["Hi", "Bo"]] * 6, "ner_tags": [[1, 0, 2], [0, 1]] * 6}
TAGS = ["O", "B-PER", "B-LOC"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_NOISY_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def read(path, **options):
    return FileDataModule(path, **options).source


def columns(path):
    return read_table(Path(path)).columns


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pd.DataFrame):
        content.to_parquet(name, index=False)
    elif isinstance(content, list):
        Path(name).write_text("".join(json.dumps(own) + "\n" for own in content))
    else:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def workbook(change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save("t.xlsx")
    return Path("t.xlsx")


def rows_of(frame):
    return [list(frame), *frame.astype(object).where(frame.notna(), None).values.tolist()]


def edit_sheet(old, new):
    with zipfile.ZipFile("t.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("t.xlsx", "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, re.sub(old, new, data) if "sheet1" in name else data)


def png(shade):
    Image.new("RGB", (8, 8), (shade,) * 3).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def cached():
    return [own for own in Path("cache").rglob("*") if own.is_file()]


SAVES = {
    "t.parquet": FRAME.to_parquet,
    "parquet.csv": FRAME.to_parquet,
    "categories.parquet": FRAME.astype({"label": "category", "colour": "category", "size": "float32"}).to_parquet,
    "indexed.parquet": FRAME.set_index("id").to_parquet,
    "shuffled.parquet": FRAME.set_axis(np.arange(30) * 7919 % 1009).to_parquet,
    "named.parquet": FRAME.set_axis(pd.Index(np.arange(30) * 7919 % 1009, name="customer")).to_parquet,
    "t.jsonl.gz": lambda name: FRAME.to_json(name, orient="records", lines=True),
    "array.json": lambda name: FRAME.to_json(name, orient="records", indent=2),
    **{
        f"{own}.json": lambda name: FRAME.to_json(name, orient=name[:-5])
        for own in ("split", "index", "columns", "table")
    },
    "fenced.json": lambda name: write(name, f"```json\n{FRAME.to_json(orient='records')}\n```\n"),
    "lists.json": lambda name: write(name, json.dumps(FRAME.to_dict("list"))),
    "wrapped.json": lambda name: write(name, json.dumps({"version": 1, "rows": FRAME.to_dict("records")})),
    "t.xlsx": FRAME.to_excel,
    "offset.xlsx": lambda name: FRAME.to_excel(name, index=False, startrow=3, startcol=2),
    "workbook.xls": lambda name: workbook(data=rows_of(FRAME)).rename(name),
    "text.xlsx": lambda name: FRAME.to_csv(name, index=False),
    "lines": lambda name: [
        write(f"{name}/part-{i}.jsonl", FRAME[i : i + 5].to_dict("records")) for i in range(0, 30, 5)
    ],
    "shards": lambda name: [write(f"{name}/part-{i}.parquet", FRAME[2 * i : 2 * i + 2]) for i in range(15)],
}


@pytest.mark.parametrize("name", SAVES)
def test_each_format_reads_as_the_csv_does(name):
    FRAME.to_csv("clean.csv", index=False)
    SAVES[name](name)
    clean, own = FileDataModule("clean.csv"), read(name)
    assert own.class_names == ["café", "dog", "NA"]
    assert own.ids == FRAME.id.tolist()
    assert torch.equal(own.train.inputs, clean.source.train.inputs)
    assert torch.equal(own.train.labels, clean.source.train.labels)
    assert torch.equal(read_inputs(name, clean.preprocessing), read_inputs("clean.csv", clean.preprocessing))


def test_records_become_cells():
    records = [
        {"data": {"text": " a\0 "}, "meta": None, "ok": True, "tags": ["x", "é"], "n": 2**70},
        {"data": {"text": "b"}, "meta": {"source": "web"}, "ok": False, "tags": [], "x": float("nan")},
    ]
    assert columns(write("t.jsonl", records)) == {
        "data.text": ["a", "b"],
        "ok": ["true", "false"],
        "tags": ['["x", "é"]', "[]"],
        "n": [str(2**70), ""],
        "meta.source": ["", "web"],
        "x": ["", ""],
    }
    assert columns(write("t.jsonl", [{"x": [0.5, 2]}])) == {"x.0": ["0.5"], "x.1": ["2"]}


def test_arrow_types_become_cells():
    stored = {
        "whole": pa.array([2**62 + 1, None]),
        "float": pa.array([3.0, float("nan")]),
        "short": pa.array([0.1, None], pa.float32()),
        "decimal": pa.array([Decimal("2.50"), Decimal("3.00")]),
        "yes": pa.array([True, None]),
        "when": pa.array([0, None], pa.timestamp("s", "UTC")).cast(pa.timestamp("ms", "UTC")),
        "day": pa.array([1, None], pa.date32()),
        "meta": pa.array([{"a": {"b": 1}}, None]),
        "old": pa.array(["é".encode(), None]),
        "sound": pa.array([{"bytes": b"RIFF\0\0", "path": "a.wav"}, None]),
    }
    pq.write_table(pa.table(stored), "t.parquet")
    table = read_table(Path("t.parquet"))
    assert table.columns == {
        "whole": [str(2**62 + 1), ""],
        "float": ["3", ""],
        "short": ["0.1", ""],
        "decimal": ["2.50", "3"],
        "yes": ["true", ""],
        "when": ["1970-01-01 00:00:00.000", ""],
        "day": ["1970-01-02", ""],
        "meta.a.b": ["1", ""],
        "old": ["é", ""],
    }
    assert "Not read: sound" in table.notes[0]


@pytest.mark.parametrize("save", ["to_parquet", "to_excel", "to_json"])
def test_stored_numbers_and_written_ones_keep_their_own_decimal_marks(save):
    frame = FRAME.assign(
        a=[f"{i % 9},5" for i in range(30)], b=[f"{i % 9 + 1},250" for i in range(30)], c=0.25 + FRAME["size"] // 1
    )
    getattr(frame, save)("t.xlsx", **{"orient": "records"} if save == "to_json" else {})
    assert read("t.xlsx", inputs=["a", "b", "size"]).train.inputs[0, :3].tolist() == pytest.approx([0.5, 1.25, 1.234])


def test_frames():
    frame = pd.DataFrame({("a", "x"): pd.array([1, None], "Int64"), ("b", ""): [pd.NaT, pd.Timestamp("2020-01-02")]})
    table = table_of_frame(frame.set_axis(["p", "q"]))
    assert table.columns == {"a.x": ["1", ""], "b": ["", "2020-01-02 00:00:00"]}
    assert table.where(1) == "DataFrame, row 1"
    assert table_of_frame(pd.DataFrame([[{"b", "a"}, torch.ones(2)]])).columns == {
        "0": ['["a", "b"]'],
        "1.0": ["1"],
        "1.1": ["1"],
    }
    assert table_of_frame(pd.DataFrame({"a": pd.to_timedelta([90], "s")})).columns == {"a": ["90"]}
    with pytest.raises(ValueError, match="two columns named '1'"):
        table_of_frame(pd.DataFrame([[1, 2]], columns=[1, "1"]))


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_embeddings_are_numbers_and_lists_of_labels_are_labels(name):
    vectors = np.random.default_rng(0).normal(size=(30, 12)).astype("float32")

    def saved(labels):
        frame = pd.DataFrame({"embedding": list(vectors), "labels": labels * 10})
        return read(write(name, frame if "parquet" in name else json.loads(frame.to_json(orient="records"))))

    for labels in ([[0, 1], [1, 2], [0, 2]], [[1, 1, 0], [0, 1, 1], [1, 0, 1]], [["a", "b"], ["b", "c"], ["a", "c"]]):
        source = saved(labels)
        assert source.train.labels[:3].tolist() == [[1, 1, 0], [0, 1, 1], [1, 0, 1]]
        assert np.allclose(source.train.inputs, vectors, rtol=0, atol=1e-9)
    with pytest.raises(ValueError, match="lists of fractions"):
        saved([[0.2, 0.8], [0.6, 0.4], [0.2, 0.8]])
    assert saved([[0, 0, 1], [1, 0, 0], [0, 1, 0]]).train.labels[:3].tolist() == [2, 0, 1]
    assert np.allclose(read(name, inputs=["embedding"]).train.inputs, vectors)


@pytest.mark.parametrize(
    ("shapes", "message"), [([9] * 11 + [8], "line 12: x has 8 numbers"), ([(3, 3)] * 12, "lists within lists")]
)
def test_uneven_lists_of_numbers_are_not_texts(shapes, message):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=message):
        read(write("t.jsonl", [{"x": rng.random(own).tolist(), "label": i % 2} for i, own in enumerate(shapes)]))


@pytest.mark.parametrize("form", ["disk", "hub"])
def test_hugging_face_splits_and_class_names(datasets, form):
    features = datasets.Features(x=datasets.Value("float64"), label=datasets.ClassLabel(names=["pos", "neg"]))
    labels = {"test": [-1] * 3, "unsupervised": [-1] * 2, "train": [0, 1] * 6 + [-1], "validation": [1, 0]}
    parts = {
        split: datasets.Dataset.from_dict({"x": np.arange(len(own)) / 2, "label": own}, features)
        for split, own in labels.items()
    }
    if form == "disk":
        datasets.DatasetDict(parts).save_to_disk("d", num_shards={"train": 2})
    else:
        for split, own in parts.items():
            own.to_parquet(f"d/data/{split}-00000-of-00001.parquet")
    source = read("d")
    assert source.class_names == ["neg", "pos"]
    assert source.train.labels.tolist() == [1, 0] * 6 + [-100]
    assert source.index.tolist() == list(range(13))
    assert (source.validation.labels.tolist(), source.test) == ([0, 1], None)
    assert any("Left out" in note and "unsupervised" in note for note in source.notes)
    if form == "disk":
        assert read("d/train").train.labels.tolist() == source.train.labels.tolist()
        shard = next(Path("d/train").glob("*.arrow"))
        shard.write_bytes(shard.read_bytes()[:-8])
        with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
            read("d")


def test_folders_of_shards():
    FRAME.dropna().to_parquet("parts", partition_cols=["label"])
    assert sorted(zip(*map(columns("parts").get, ["id", "label"]), strict=True)) == sorted(
        FRAME.dropna()[["id", "label"]].itertuples(False)
    )
    write("d/train.parquet", FRAME), write("d/test.parquet", FRAME[:2].drop(columns="label"))
    assert columns("d")["split"] == ["train"] * 30 + ["test"] * 2
    write("j/train.jsonl", FRAME.to_dict("records")), write("j/dev.jsonl", FRAME[:2].to_dict("records"))
    assert len(read("j").validation.labels) == 2
    write("some/train-00000-of-00003.parquet", FRAME)
    assert "only 1 of the 3 shards" in read_table(Path("some")).notes[0]
    write("some/train-00001-of-00003.parquet", FRAME.rename(columns={"size": "other"}))
    with pytest.raises(ValueError, match="differ in the columns other, size"):
        read("some")
    write("d/train_clean.parquet", FRAME)
    with pytest.raises(ValueError, match="several sets of training rows"):
        read("d")
    write("d/cat/1.png", png(0)), write("d/dog/1.png", png(1))
    assert not is_table_folder(Path("d"))
    write("annotators/ann.jsonl", [{"a": 1}]), write("annotators/bo.jsonl", [{"a": 1}])
    assert not is_table_folder(Path("annotators"))


def test_a_table_among_new_pictures_does_not_replace_them():
    data = FileDataModule(write("t.parquet", pd.DataFrame({"image": map(png, range(12)), "label": [0, 1] * 6})))
    write("new/details.parquet", FRAME), write("new/1.png", png(1)), write("new/2.png", png(2))
    assert torch.equal(read_inputs("new", data.preprocessing), read_inputs("t.parquet", data.preprocessing)[1:3])


@pytest.mark.parametrize("form", ["binary", "feature", "disk", "frame"])
def test_only_the_stored_pictures_that_are_used_are_written(form, request):
    pictures, labels = [png(i) for i in range(90)], [0, 1] * 45
    data, ids = Path("t.parquet"), [f"row {i}" for i in range(90)]
    if form == "binary":
        pq.write_table(pa.table({"image": pictures, "label": labels}), data, row_group_size=40)
    else:
        ids = [f"{i}.png" for i in range(90)]
        stored = {
            "image": [{"bytes": own, "path": name} for own, name in zip(pictures, ids, strict=True)],
            "label": labels,
        }
        if form == "frame":
            data = pd.DataFrame(stored)
        else:
            datasets = request.getfixturevalue("datasets")
            own = datasets.Dataset.from_dict(stored).cast_column("image", datasets.Image())
            own.save_to_disk(data) if form == "disk" else own.to_parquet(data)
    assert read(data, limit=12).train.inputs[:, 0, 0, 0].tolist() == list(range(12))
    assert len(cached()) == 12
    table = table_of_frame(data) if form == "frame" else read_table(data)
    assert table.columns["image"] == ids
    assert read(data, limit=12).ids == ids[:12]
    cached()[0].write_bytes(b"cut")
    rows = [89, 33, 41, *range(12)]
    assert [Path(own).read_bytes() for own in table.cells("image", rows)] == [pictures[row] for row in rows]
    assert len(cached()) == 15


@pytest.mark.parametrize(
    ("bad", "message"), [(None, "row 12: no picture"), (b"oops", "row 12: the picture is damaged")]
)
def test_a_bad_stored_picture_is_named_by_its_row(bad, message):
    write("t.parquet", pd.DataFrame({"image": [*map(png, range(12)), bad], "label": [0, 1] * 6 + [0]}))
    with pytest.raises(ValueError, match=message):
        read("t.parquet")


def test_a_workbook_as_people_lay_it_out():
    def change(book):
        book["data"].merge_cells("A1:C1")
        book["data"].merge_cells("C4:C5")
        book["old"].sheet_state = "hidden"

    rows = [["Survey"], [], ["id", "x", "label"], ["a", 1.5, "cat"], ["b", "#DIV/0!", None, None, "ask Bo"]]
    rows += [[f"r{i}", i, "#N/A" if i == 0 else True] for i in range(20)] + [["Total", 190]]
    legend = [["label", "meaning"], ["cat", "a cat"]]
    table = read_table(workbook(change, legend=legend, data=rows, old=rows, empty=[]))
    assert table.columns["label"] == ["cat", "cat", ""] + ["true"] * 19
    assert table.columns["x"][:3] == ["1.5", "", "0"]
    assert list(table.columns) == ["id", "x", "label"]
    assert table.where(0) == "t.xlsx, row 4"
    assert "Read the sheet data" in table.notes[0]
    assert "B5, C6" in table.notes[1]


def test_sheets_are_splits_or_refused():
    rows = rows_of(FRAME)
    source = read(workbook(Test=rows[:4], Train=rows, notes=[["hello"]]))
    assert (len(source.train.labels), len(source.test.labels)) == (30, 3)
    with pytest.raises(ValueError, match="several sheets that may hold the data: May, June"):
        read(workbook(May=rows, June=rows[:3]))


def test_formulas_need_their_values():
    workbook(data=[["x", "label"], ["=1+1", "a"], ["=2+2", "b"]])
    with pytest.raises(ValueError, match="formula in A2 has no stored value"):
        columns("t.xlsx")
    edit_sheet(rb"<v ?/>|<v></v>", b"<v>0</v>")
    with pytest.raises(ValueError, match="formula in A2 has no stored value"):
        columns("t.xlsx")
    edit_sheet(rb"2\+2</f><v>0", b"2+2</f><v>4")
    edit_sheet(rb'<dimension ref="[^"]*"', b'<dimension ref="A1"')
    assert columns("t.xlsx")["x"] == ["0", "4"]


def test_corrections_and_answers_in_a_workbook():
    write("t.parquet", FRAME)
    workbook(s=[["index", "id", "given_label", "decision", "label"], [1, "r1", "café", "change", "dog"]])
    assert read("t.parquet", corrections=["t.xlsx"]).train.labels[1] == 1
    answers = [[name, worker, NAMES[1 + i % 2]] for i, name in enumerate(FRAME.id) for worker in "abc"]
    workbook(s=[["id", "worker", "label"], *answers])
    source = read(write("t.parquet", FRAME.drop(columns="label")), answers=["t.xlsx"])
    assert [source.class_names[own] for own in source.train.labels] == NAMES[1:] * 15


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "x")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "old .xls workbook"),
        ("t.ods", zipped("content.xml"), "OpenDocument"),
        ("t.zip", zipped("a.csv"), "Unzip"),
        ("t.xlsx", zipped("xl/workbook.xml"), "damaged"),
        ("t.pkl", pickle.dumps([1]), "pickle"),
        ("t.feather", b"ARROW1\0\0", "Feather"),
        ("t.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("t.parquet", "<!DOCTYPE html>\n<html>", "web page"),
        ("t.json", "[[1, 2], [3, 4]]", "orient="),
        ("t.json", "[]", "empty"),
        ("t.jsonl", '// Exported\n{"a": 1}', "line 1: '// Exported' does not start"),
        ("t.json", '[{"a": 1}, {"a": 2},', "truncated"),
        ("t.json", '{"images": [{"id": 1}], "annotations": [{"id": 1}]}', "several lists"),
        ("t.jsonl", '{"a.b": 1, "a": {"b": 2}}', "two fields"),
    ],
    ids=lambda own: own if isinstance(own, str) and len(own) < 20 else "",
)
def test_other_files_get_a_clear_answer(name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_table(write(name, content))


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.jsonl.gz", "array.json", "l.pt", "l.npz", "l.npy"])
def test_a_truncated_file_is_named(name):
    labels = np.arange(5000) % 10
    others = {"l.pt": lambda n: torch.save({"a": labels}, n), "l.npz": lambda n: np.savez(n, labels)}
    (SAVES | others).get(name, lambda n: np.save(n, labels))(name)
    whole = Path(name).read_bytes()
    for size in (*range(2, 12), *range(12, len(whole), len(whole) // 12), len(whole) - 1):
        path = write(name, whole[:size])
        with pytest.raises(ValueError, match=f"{name}.*truncated"):
            read_label_file(path, None) if name.startswith("l.") else read_table(path)


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.jsonl.gz", "shards", "text.xlsx"])
def test_what_cannot_fit_is_refused(name, monkeypatch):
    SAVES[name](name)
    monkeypatch.setattr(_memory, "free_memory", lambda: 5000)
    with pytest.raises(ValueError, match=f"{name}.* GiB of memory"):
        read_table(Path(name))


@pytest.mark.parametrize(
    ("record", "asked", "is_tagged"),
    [
        ({"tokens": ["a", "b"], "tags": ["X", "Y"]}, {}, True),
        ({"tokens": ["a", "b"], "tags": ["O", "B-PER"], "label": "greeting"}, {}, True),
        ({"text": "a b", "pos": ["X", "Y"]}, {"inputs": ["text"], "label": "pos"}, True),
        ({"w": ["a", "b"], "t": ["O", "B-PER"]}, {}, True),
        ({"tokens": ["a", "b"], "tags": ["O", "B-PER"], "topic": "x"}, {"label": "topic"}, False),
        ({"tokens": ["a", "b"], "label": "x"}, {}, False),
        ({"tokens": ["a", "b", "c"], "labels": ["x", "y"]}, {}, False),
        ({"text": "a b", "labels": ["x", "y"]}, {}, False),
        ({"text": "a b", "labels": ["b-movie", "s-class"]}, {}, False),
        ({"text": "a b", "label": [[0, 1, "PER"]]}, {}, False),
        ({"text": "a b", "workers": ["p", "q"], "labels": ["x", "y"]}, {}, False),
        ({"text": "a", "tokens": [{"text": "a"}], "accept": ["x"]}, {}, False),
        ({"review": "good", "label": "x"}, {"inputs": ["review"]}, False),
        ({"embedding": [0.5, 1.5], "labels": [0, 1]}, {"inputs": ["embedding"]}, False),
    ],
)
def test_only_a_tag_for_each_word_makes_a_tagged_sentence(record, asked, is_tagged):
    assert (find_kind(write("t.jsonl", [record] * 3), Request(**asked)).name is not None) == is_tagged


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_stored_tokens_and_tags_are_sentences(datasets, save):
    tags = datasets.Sequence(datasets.ClassLabel(names=TAGS))
    getattr(datasets.Dataset.from_dict(TAGGED).cast_column("ner_tags", tags), save)("d")
    source = PositionDataModule("d").source
    assert source.train.inputs[0] == ["Ada", "left", "Rome"]
    assert [source.class_names[own] for own in source.train.labels[0]] == ["B-PER", "O", "B-LOC"]


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_tagged_sentences_are_never_several_labels_for_a_row(name):
    frame = pd.DataFrame(TAGGED).rename(columns={"ner_tags": "tags"}).assign(x=np.arange(12) / 7, topic=[0, 0, 1] * 4)
    write(name, frame if "parquet" in name else frame.to_dict("records"))
    for data, label in ((name, None), (name, "tags"), (frame, None)):
        with pytest.raises(ValueError, match="a tag for each word"):
            read(data, label=label)
    assert read(name, label="topic", inputs=["x"]).class_names == ["0", "1"]


TRUE = np.random.default_rng(0).integers(3, size=200)
GIVEN = np.where(np.arange(200) % 10 == 0, (TRUE + 1) % 3, TRUE)
PROBS = np.eye(3)[TRUE] * 0.97 + 0.01
SHUFFLED = pd.Index(np.random.default_rng(1).permutation(200))
INDEXES = [SHUFFLED, SHUFFLED + 1000, pd.Index([f"r{i}" for i in SHUFFLED], name="id"), pd.RangeIndex(200)]
INDEXES += [pd.MultiIndex.from_arrays([SHUFFLED // 10, SHUFFLED % 10]), pd.to_datetime(SHUFFLED, unit="D")]


@pytest.mark.parametrize("index", INDEXES)
def test_an_audit_keeps_the_index(index):
    labels = pd.Series(GIVEN, index)
    audit = find_label_issues(labels, pd.DataFrame(PROBS, index))
    frame = audit.to_frame().sort_values("id")
    assert frame.given_label.reindex(index).tolist() == GIVEN.tolist()
    assert frame["index"].reindex(index).tolist() == list(range(200))
    audit.to_csv("issues.csv")
    assert pd.read_csv("issues.csv", dtype=str).id.tolist() == [str(index.tolist()[row]) for row in audit.ranking]
    assert replace(audit, ids=None).to_frame().equals(audit.to_frame())


def test_inputs_are_paired_by_index_or_it_is_said():
    right, index = find_label_issues(GIVEN, PROBS).scores, SHUFFLED + 1000
    labels, probs = pd.Series(GIVEN, index), pd.DataFrame(PROBS, index)
    with warnings.catch_warnings(action="error"):
        assert torch.equal(find_label_issues(labels, probs.sort_index()).scores, right)
        assert torch.equal(find_label_issues(labels, pd.DataFrame(PROBS)).scores, right)
    with pytest.warns(UserWarning, match="paired by position"):
        assert torch.equal(find_label_issues(pd.Series(GIVEN, SHUFFLED), pd.DataFrame(PROBS)).scores, right)
    with pytest.raises(ValueError, match="only probs has 1200"):
        find_label_issues(labels, probs.set_axis(index + 1))


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("role", ["verified", "reviewed"])
def test_checked_series_go_by_the_index_or_by_position(index, role):
    truth, rows = pd.Series(TRUE, index), list(range(0, 200, 3))
    for checks in (truth.iloc[rows], truth.iloc[rows].reindex(index), pd.Series(TRUE[rows], rows)):
        checked = find_label_issues(pd.Series(GIVEN, index), PROBS, **{role: checks}).checked
        assert (checked.rows.tolist(), checked.labels.tolist()) == (rows, TRUE[rows].tolist())


def test_too_few_checks_to_tell_are_positions_and_it_is_said():
    with pytest.warns(UserWarning, match="taken for positions"):
        audit = find_label_issues(pd.Series(GIVEN, SHUFFLED), PROBS, reviewed=pd.Series({10: TRUE[10]}))
    assert audit.checked.rows.tolist() == [10]


def test_a_consensus_keeps_the_index():
    index = SHUFFLED + 1000
    answers, probs = pd.DataFrame({"a": GIVEN, "b": TRUE, "c": TRUE[::-1]}, index), pd.DataFrame(PROBS, index)
    right = aggregate_labels(answers.to_numpy(), PROBS, reviewed={3: TRUE[3]})
    own = aggregate_labels(answers, probs.sort_index(), reviewed=pd.Series(TRUE, index).iloc[[3]])
    assert torch.equal(own.probs, right.probs)
    assert own.to_frame().consensus.reindex(index).astype(int).tolist() == right.consensus.tolist()
    long = answers.rename_axis("task").reset_index().melt("task", var_name="worker", value_name="label")
    assert torch.equal(aggregate_labels(long, probs.sort_index(), items=index).consensus, right.consensus)
