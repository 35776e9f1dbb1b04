"""Exports of labelling tools, in the layouts that the tools write."""

import base64
import csv
import json
from pathlib import Path

import pytest
from PIL import Image

from lightning_noisy.app.exports import export_at, without_bookkeeping
from lightning_noisy.app.formats import Request, read_table
from lightning_noisy.data import FileDataModule
from lightning_noisy.workflow import Settings, run

NAMES, SIZE = ["ash", "elm, old", "oak"], 36
ROWS = range(SIZE)
TEXTS = [f'Leaf number {row} is, "they" say, of the kind {"xyz"[row % 3]}' for row in ROWS]
# The sixth item has no label.
ONE = [[NAMES[row % 3]] * (row != 5) for row in ROWS]
SEVERAL = [sorted({*own, *["oak"] * (row % 4 == 0)}) for row, own in enumerate(ONE)]
WHEN = "2024-01-08T10:00:00.000000Z"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIGHTNING_NOISY_CACHE", str(tmp_path / ".cache"))


def save(name, rows):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(rows, str):
        path.write_text(rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            names = list(dict.fromkeys(name for row in rows for name in row))
            writer = csv.DictWriter(file, names, delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(
                {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in r.items()} for r in rows
            )
    return name


def picture(name, row):
    """Its grey is its row."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), row).save(name, "PNG")
    return name


def read(path, **options):
    (data := FileDataModule(path, **options)).description  # noqa: B018
    return data


def labels_of(data):
    """By the row that each input shows."""
    source, names = data.source, data.class_names
    shown = [source.show(row) for row in range(len(source.index))]
    rows = [TEXTS.index(own) if isinstance(own, str) else own.getpixel((0, 0))[0] for own in shown]
    labels = [
        [name for name, on in zip(names, own, strict=True) if on == 1] if source.multi_label else names[own:][:1]
        for own in source.train.labels.tolist()
    ]
    known = source.train.labelled.tolist()
    assert len(set(rows)) == len(rows)
    return {row: own for row, own, is_known in zip(rows, labels, known, strict=True) if is_known}


def expected(labels):
    return {row: own for row, own in enumerate(labels) if own}


def annotation(labels, worker=1, name="kind", **more):
    result = [{"from_name": name, "to_name": "text", "type": "choices", "value": {"choices": labels}}]
    return {"completed_by": worker, "result": result * bool(labels), "was_cancelled": False, "lead_time": 2.5} | more


def tasks(annotations, **data):
    guess = [annotation(["fir"])]
    return [
        {"id": row + 1, "annotations": own, "predictions": guess, "inner_id": row % 7, "total_annotations": len(own)}
        | {"data": {"body": TEXTS[row], "score": row * 0.37} | {name: cells[row] for name, cells in data.items()}}
        for row, own in enumerate(annotations)
    ]


def flat(labels, worker=1, start=0):
    return [
        {"id": row + 1, "body": TEXTS[row], "annotator": worker, "annotation_id": start + row + 1, "created_at": WHEN}
        | {"updated_at": WHEN, "lead_time": row * 7 % 11 + 0.25, "agreement": 50 + row % 2 * 50}
        | ({"kind": {"choices": own} if own[1:] else own[0]} if own else {})
        | ({} if own else {"annotator": "", "annotation_id": ""})
        for row, own in enumerate(labels)
    ]


def doccano(labels, joined=False):
    return [
        {"id": row + 1, "text": TEXTS[row], "label": "#".join(own) if joined else own, "Comments": "" if joined else []}
        for row, own in enumerate(labels)
    ]


def prodigy(row, **fields):
    hashes = {"_input_hash": row * 7919 % 101 - 50, "_task_hash": row * 31, "_timestamp": 1704700000 + row % 5}
    return {"text": TEXTS[row], "meta": {"score": row / 50}, "answer": "accept"} | hashes | fields


def mturk(answer, labels, worker="W1"):
    return [
        {"HITId": f"H{row}", "WorkerId": worker, "AssignmentStatus": "Approved" if own else "Rejected"}
        | {"WorkTimeInSeconds": row % 7, "Input.body": TEXTS[row], "Approve": "", "Reject": ""}
        | answer(own or ["ash"])
        for row, own in enumerate(labels)
    ]


def roboflow(labels):
    columns = [*NAMES, "Unlabeled"]
    rows = [
        {"filename": Path(picture(f"set/train/{row}_png.rf.{row:032x}.jpg", row)).name}
        | {name: int(name in (own or ["Unlabeled"])) for name in columns}
        for row, own in enumerate(labels)
    ]
    return save("set/train/_classes.csv", rows)


def cvat_xml(labels, inner='<tag label="{}" source="manual"/>'):
    images = (
        f'<image id="{row}" name="{Path(picture(f"set/images/{row}.png", row)).name}">'
        f"{''.join(map(inner.format, own))}</image>"
        for row, own in enumerate(labels)
    )
    head = '<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version>'
    return save("set/annotations.xml", f"{head}{''.join(images)}</annotations>")


def cvat_folders(labels):
    for row, own in enumerate(labels):
        for name in own or ["no_label"]:
            picture(f"set/{name}/{row}.png", row)
    return "set"


def cvat_lists(labels):
    save("set/synsets.txt", "\n".join(NAMES))
    lines = []
    for row, own in enumerate(labels):
        picture(f"set/images/leaf {row}.png", row)
        lines.append(f'"leaf {row}".png ' + " ".join(str(NAMES.index(name)) for name in own))
    return save("set/default.txt", "\n".join(lines)) and "set"


def datumaro(labels):
    items = [
        {"id": str(row), "image": {"path": Path(picture(f"set/images/default/{row}.png", row)).name}}
        | {"annotations": [{"type": "label", "label_id": NAMES.index(name)} for name in own]}
        for row, own in enumerate(labels)
    ]
    whole = {"categories": {"label": {"labels": [{"name": name} for name in NAMES]}}, "items": items}
    return save("set/annotations/default.json", whole) and "set"


def prodigy_choices(labels, content=lambda row: {}):
    options = [{"id": number, "text": name} for number, name in enumerate(NAMES)]
    rows = [
        prodigy(row, options=options, accept=[NAMES.index(name) for name in own or ["ash"]], **content(row))
        | {"answer": "accept" if own else "ignore"}
        for row, own in enumerate(labels)
    ]
    return save("p.jsonl", rows)


def embedded(row):
    content = base64.b64encode(Path(picture("scratch.png", row)).read_bytes()).decode()
    return {"image": f"data:image/png;base64,{content}", "path": f"/gone/{row}.png", "text": str(row)}


def prodigy_yes_or_no(labels):
    rows = [
        prodigy(row, label=name, answer="accept" if name in own else "reject" if own else "ignore")
        for name in NAMES
        for row, own in enumerate(labels)
    ]
    return save("p.jsonl", rows)


def skipping(labels):
    return [[annotation(own)] if own else [annotation(["fir"], was_cancelled=True)] for own in labels]


def in_json(own):
    return {"Answer.taskAnswers": json.dumps([{"kind": {"labels": own} if own[1:] else {"labels": own[:1]}}])}


def in_columns(labels, yes=1, no=0):
    return [
        {"id": f"c{row}", "comment": TEXTS[row]} | {name: (yes if name in own else no) if own else "" for name in NAMES}
        for row, own in enumerate(labels)
    ]


FORMS = {
    "Label Studio JSON": lambda labels: save("e.json", tasks(skipping(labels))),
    "Label Studio JSON-MIN": lambda labels: save("e.json", flat(labels)),
    "Label Studio CSV": lambda labels: save("e.csv", flat(labels)),
    "Label Studio TSV": lambda labels: save("e.tsv", flat(labels)),
    "doccano CSV": lambda labels: save("all.csv", doccano(labels, True)),
    "doccano JSON": lambda labels: save("all.json", doccano(labels)),
    "doccano folder": lambda labels: save("set/admin.jsonl", doccano(labels)) and "set",
    "Prodigy choices": prodigy_choices,
    "Prodigy pictures": lambda labels: prodigy_choices(labels, embedded),
    "Prodigy yes or no": prodigy_yes_or_no,
    "MTurk JSON": lambda labels: save("b.csv", mturk(in_json, labels)),
    "MTurk bars": lambda labels: save("b.csv", mturk(lambda own: {"Answer.kind": "|".join(own)}, labels)),
    "MTurk boxes": lambda labels: save(
        "b.csv", mturk(lambda own: {f"Answer.kind.{name}": name in own for name in NAMES}, labels)
    ),
    "Roboflow file": roboflow,
    "Roboflow folder": lambda labels: roboflow(labels) and "set",
    "CVAT XML": cvat_xml,
    "CVAT folder": lambda labels: cvat_xml(labels) and "set",
    "CVAT class folders": cvat_folders,
    "CVAT lists": cvat_lists,
    "CVAT Datumaro": datumaro,
    "column for each class": lambda labels: save("t.csv", in_columns(labels)),
    "column of true and false": lambda labels: save("t.jsonl", in_columns(labels, True, False)),
}


@pytest.mark.parametrize("labels", [ONE, SEVERAL], ids=["one", "several"])
@pytest.mark.parametrize("form", FORMS)
def test_every_export_gives_its_labels_and_only_its_inputs(form, labels):
    data = read(FORMS[form](labels), answers=["auto"])
    assert data.class_names == NAMES
    assert labels_of(data) == expected(labels)
    assert data.source.multi_label == (labels is SEVERAL)
    assert form.split()[0] in data.description


def test_fasttext_as_doccano_quotes_it():
    labels = [[name[:3] for name in own] for own in SEVERAL]
    lines = [
        [" ".join([*(f"__label__{n}" for n in own), TEXTS[row], "__comment__hm"])] for row, own in enumerate(labels)
    ]
    with Path("all.txt").open("w", newline="") as file:
        csv.writer(file).writerows(lines)
    assert labels_of(read("all.txt")) == expected(labels)
    assert labels_of(read(save("plain.txt", "\n".join(line for (line,) in lines)))) == expected(labels)


def crowd(form, labels):
    """Two annotators who are right, and one who always says ash."""
    each = {"ann": labels, "bo": labels, "cy": [["ash"] * bool(own) for own in labels]}
    if form == "JSON":
        own = [
            [annotation(said[row], {"id": 1, "email": who}) for who, said in each.items() if said[row]] for row in ROWS
        ]
        return save("e.json", tasks(own))
    if form == "doccano":
        return [save(f"set/{who}.jsonl", doccano(said)) for who, said in each.items()] and "set"
    rows = {
        "CSV": lambda who: flat(each[who], who),
        "MTurk": lambda who: mturk(in_json, each[who], who),
        "Prodigy": lambda who: [prodigy(r, accept=own, _annotator_id=who) for r, own in enumerate(each[who]) if own],
    }[form]
    return save("e.jsonl" if form == "Prodigy" else "e.csv", [row for who in each for row in rows(who)])


@pytest.mark.parametrize("form", ["JSON", "CSV", "doccano", "MTurk", "Prodigy"])
def test_several_annotations_are_answers_and_never_rows(form):
    data = read(crowd(form, ONE))
    assert labels_of(data) == expected(ONE)
    assert data.source.annotations.workers == ["ann", "bo", "cy"]
    assert "105 answers" in data.description
    lines = read(crowd(form, ONE), answers=["none"]).source
    assert lines.train.labels[lines.train.labelled].bincount().tolist() == [24 + 35, 24, 22]
    assert labels_of(read(crowd(form, SEVERAL))) == expected(SEVERAL)


def test_a_doccano_user_may_be_called_test_and_splits_stay_splits():
    for who in ("ann", "bo", "test"):
        save(f"set/{who}.jsonl", doccano(ONE))
    assert read("set").source.annotations.workers == ["ann", "bo", "test"]
    save("parts/train.jsonl", doccano(ONE)[:30])
    save("parts/test.jsonl", doccano(ONE)[30:])
    assert len(read("parts").source.test.labels) == 6


def submitted(form, *each):
    """Label Studio's export of these annotators' choices, also of the empty ones."""
    if form == "JSON":
        return save("e.json", tasks([[annotation(said[row], i) for i, said in enumerate(each, 1)] for row in ROWS]))
    rows = [
        row | {"annotator": i, "annotation_id": 99 * i + row["id"]}
        for i, said in enumerate(each, 1)
        for row in flat(said, i)
    ]
    return save("e.csv" if form == "CSV" else "e.json", rows)


@pytest.mark.parametrize("form", ["JSON", "JSON-MIN", "CSV"])
def test_an_annotation_with_nothing_chosen_is_an_answer(form):
    agreed = [labels * (row % 5 > 0) for row, labels in enumerate(SEVERAL)]
    assert labels_of(read(submitted(form, agreed, SEVERAL, agreed))) == dict(enumerate(agreed))
    ticked = [["spam"] * (row % 3 == 0) for row in ROWS]
    assert labels_of(read(submitted(form, ticked))) == expected([labels or ["not spam"] for labels in ticked])
    assert labels_of(read(submitted(form, ONE))) == expected(ONE)
    assert labels_of(read(submitted(form, ONE), label_separator=";")) == dict(enumerate(ONE))


@pytest.mark.parametrize("labels", [ONE, SEVERAL], ids=["one", "several"])
@pytest.mark.parametrize("form", ["JSON", "JSON-MIN", "CSV"])
def test_nested_choices_are_paths(form, labels):
    data = read(submitted(form, [[["a tall tree", name] for name in names or ["ash"]] for names in labels]))
    assert labels_of(data) == expected([[f"a tall tree > {name}" for name in names or ["ash"]] for names in labels])


@pytest.mark.slow
def test_the_cleaned_table_of_an_export_keeps_its_empty_answers():
    agreed = [labels * (row % 5 > 0) for row, labels in enumerate(SEVERAL)]
    run(Settings(submitted("JSON", agreed), "out", epochs=1, baseline=False))
    assert labels_of(read("out/cleaned.csv", label="kind")) == dict(enumerate(agreed))


def test_a_form_may_join_labels_by_commas():
    labels = [[name[:3] for name in own] for own in SEVERAL]
    assert labels_of(read(save("b.csv", mturk(lambda own: {"Answer.a": ",".join(own)}, labels)))) == expected(labels)


def test_an_annotators_newest_annotation_counts():
    rows = flat(ONE, start=100) + flat([["ash"]] * 4)
    assert labels_of(read(save("e.csv", rows))) == expected(ONE)


def test_joined_projects_are_matched_by_their_texts():
    again = [row | {"id": row["id"] + 100, "meta": {"batch": 2}} for row in flat(ONE, worker=2)]
    assert labels_of(read(save("e.csv", flat(ONE) + again))) == expected(ONE)
    restarted = [row | {"id": row["id"] % 18} for row in flat(ONE)]
    assert labels_of(read(save("e.csv", restarted))) == expected(ONE)


def test_columns_can_be_chosen_in_an_export():
    both = [[annotation(own, name="kind"), annotation(["ab"[row % 2]], name="side")] for row, own in enumerate(ONE)]
    path = save("e.json", tasks(both, gold=[NAMES[row % 3] for row in ROWS], site=["north", "south"] * 18))
    with pytest.raises(ValueError, match="--label with one of: kind, side"):
        read(path)
    data = read(path, label="kind", ignore=["data.site"], true_label="gold")
    assert labels_of(data) == expected(ONE)
    assert data.source.true_labels.tolist() == [0, 1, 2] * 12
    assert read(path, label="site").class_names == ["north", "south"]
    assert "side; text from body; numbers from score" in read(path, label="side", inputs=["body,score"]).description
    assert "numbers from lead_time" in read(save("e.csv", flat(ONE)), inputs=["lead_time"]).description


def test_new_tasks_have_the_columns_of_the_training_export():
    table, _ = without_bookkeeping(read_table(Path(save("new.json", tasks([[]] * SIZE)))), ["body"], Request())
    assert table.columns == {"id": [str(row + 1) for row in ROWS], "body": TEXTS}


def test_one_label_that_is_accepted_or_rejected_gives_two_classes():
    rows = [prodigy(row, label="ash", answer=["accept", "reject", "ignore"][row % 3]) for row in ROWS]
    assert labels_of(read(save("p.jsonl", rows))) == expected([["ash"], ["not ash"], []] * 12)


BOX = {"x": 1, "y": 2, "width": 3, "height": 4, "rectanglelabels": ["ash"]}
DRAWN = {"result": [{"from_name": "label", "type": "rectanglelabels", "value": BOX}]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: save("e.json", tasks([[DRAWN]] * SIZE)), "Label Studio.*boxes"),
        (lambda: save("e.csv", [row | {"label": [BOX]} for row in flat([[]] * SIZE)]), "Label Studio.*boxes"),
        (lambda: save("e.json", tasks([[]] * SIZE)), "Label Studio.*no labels"),
        (lambda: save("d.jsonl", doccano([[[0, 4, "ash"]]] * SIZE)), "doccano.*spans"),
        (lambda: save("p.jsonl", [prodigy(row, spans=[{"start": 0}]) for row in ROWS]), "Prodigy.*spans"),
        (lambda: cvat_xml(ONE, '<polygon label="{}"/>'), "CVAT.*polygons"),
        (lambda: save("a.xml", "<annotations><image"), "truncated"),
        (lambda: save("set/train/_annotations.coco.json", {}) and "set", "Roboflow.*boxes"),
        (lambda: save("b.csv", mturk(lambda own: {"Answer.a.boundingBoxes": [BOX]}, ONE)), "MTurk.*boxes"),
        (lambda: save("t.csv", [{"text": text, "label": [[0, 4, "ash"]]} for text in TEXTS]), "line 2.*spans"),
    ],
)
def test_what_is_not_a_classification_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        read(make())


def uploads(address):
    return save("e.csv", [{"image": address(row), "choice": NAMES[row % 3]} for row in ROWS])


@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/3/{0:08x}-my_leaf_{0}.png",
        "http://localhost:8080/data/upload/3/{0:08x}-my_leaf_{0}.png",
        "/data/local-files/?d=home/photos/my%20leaf%20%28{0}%29.png",
        "https://example.com/photos/my%20leaf%20({0}).png?signature=a/b",
        "s3://bucket/photos/my leaf ({0}).png",
    ],
)
def test_pictures_are_found_by_their_addresses(address):
    for row in ROWS:
        picture(f"photos/my leaf ({row}).png", row)
    for options in ({}, {"image_folder": "photos"}):
        assert labels_of(read(uploads(address.format), **options)) == {row: [NAMES[row % 3]] for row in ROWS}


def test_an_upload_is_never_matched_to_a_picture_that_may_be_another():
    for row in ROWS:
        picture(f"photos/a {row}.png", row)
        picture(f"media/upload/3/{row:08x}-a_{row % 35}.png", row)
    twice = uploads(lambda row: f"/data/upload/3/{row:08x}-a_{row % 35}.png")
    with pytest.raises(ValueError, match=r"would both be photos/a 0\.png"):
        read(twice, image_folder="photos")
    assert sorted(labels_of(read(twice, image_folder="media"))) == list(ROWS)
    picture("photos/more/a_7.png", 99)
    with pytest.raises(ValueError, match=r"could be photos/a 7\.png or photos/more/a_7\.png"):
        read(uploads(lambda row: f"/data/upload/3/{row:08x}-a_{row}.png"), image_folder="photos")


def test_augmented_copies_stay_on_one_side_of_the_hold_out():
    for row in ROWS:
        for copy in range(2):
            picture(f"set/train/{NAMES[row % 3]}/{row}_png.rf.{copy:032x}.jpg", row)
    source = read("set").source
    originals = {name.split("/")[-1].split(".")[0] for name in source.ids}
    assert (len(source.ids), len(originals), source.validation.labels.tolist()) == (66, 33, [0, 0, 1, 1, 2, 2])


def test_roboflows_splits_may_lack_a_class():
    roboflow(ONE)
    picture("set/valid/v.jpg", 0)
    save("set/valid/_classes.csv", "filename, oak\nv.jpg, 1\n")
    assert read("set").source.validation.labels.tolist() == [2]


def test_copies_in_plain_class_folders_are_merged_only_when_asked():
    cvat_folders([own or ["ash"] for own in SEVERAL])
    assert "6 pictures, such as ash/0.png, are in several class folders. If" in read("set").description
    assert labels_of(read("set", label_separator=","))[0] == ["ash", "oak"]


def plain(cells, **columns):
    rows = [{"text": TEXTS[row], "label": cells[row % len(cells)]} for row in ROWS]
    return save("t.csv", [row | {name: own[i] for name, own in columns.items()} for i, row in enumerate(rows)])


@pytest.mark.parametrize(
    ("cells", "options", "classes", "said"),
    [
        ([0, 1, 2, -1], {}, ["0", "1", "2"], "-1 in label for no label, in 9 rows"),
        (["no", "yes", "-1.0"], {}, ["no", "yes"], "for no label"),
        ([0, 1, 2, -1], {"label_separator": "none"}, ["-1", "0", "1", "2"], ""),
        ([-1, 1], {}, ["-1", "1"], "for a class"),
        ([-1, 0, 1], {}, ["-1", "0", "1"], "for a class"),
        ([-2, -1, 0, 1, 2], {}, ["-2", "-1", "0", "1", "2"], "for a class"),
        (["['a']", "['b, c']", "[]"], {}, ["a", "b, c"], "[] in label for no label"),
        (["a, b", {"choices": ["a, b", "c"]}], {}, ["a, b", "c"], "several labels"),
        (["['a' 'b']", "['a']", "['c']"], {}, ["a", "b", "c"], "several labels"),
        (["[a, b]", "[a]", "[]"], {}, ["a", "b"], "33 to train on, 3 held out"),
        (["[0,5]", "(5,10]"], {}, ["(5,10]", "[0,5]"], ""),
        (["a", "b", "a#b"], {}, ["a", "b"], "separated by '#'"),
        (["a#x", "a#y", "b#x", "b#y", "C#"], {}, ["a#x", "a#y", "b#x", "b#y", "C#"], ""),
    ],
)
def test_cells_that_are_no_classes_as_they_stand(cells, options, classes, said):
    data = read(plain(cells), **options)
    assert data.class_names == classes
    assert said in data.description


def test_tables_that_only_have_doccanos_names_are_read_as_any_other():
    names = {"id": list(ROWS), "Comments": [""] * SIZE}
    assert read(plain(["a", "b", "a, b"], **names)).class_names == ["a", "b"]
    assert read(plain([0, 1, 2, -1], **names)).class_names == ["0", "1", "2"]
    for part in range(2):
        save(f"set/part-{part}.jsonl", [{"id": r, "text": TEXTS[r], "label": NAMES[r % 3]} for r in ROWS[part::2]])
    assert export_at(Path("set"), Request()) is None


def test_a_test_split_of_minus_one_is_unlabelled():
    data = read(plain([0, 1] * 15 + [-1] * 6, split=["train"] * 30 + ["test"] * 6))
    assert (data.class_names, data.source.test) == (["0", "1"], None)


def test_columns_of_classes_can_be_named_and_annotators_are_not_taken_for_them():
    rows = [{"size": row * 0.7, "a": row % 2, "b": 1 - row % 2, "wet": row % 3 // 2} for row in ROWS]
    data = read(save("t.csv", rows), label="a,b")
    assert (data.source.train.labels.tolist(), data.preprocessing["shape"]) == ([1, 0] * 18, [2])
    with pytest.raises(ValueError, match="line 3: size is '0.7'"):
        read("t.csv", label="a,size")
    votes = [{"text": TEXTS[r]} | {who: (r + (r == n)) % 2 for n, who in enumerate(["ann", "bo", "cy"])} for r in ROWS]
    with pytest.raises(ValueError, match="list them in --answers"):
        read(save("t.csv", votes))
