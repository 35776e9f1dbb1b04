"""Tables of answers, as ``run`` reads them."""

import json

import numpy as np
import pandas as pd
import pytest
from crowds import crowd

from lightning_noisy.app.cli import main
from lightning_noisy.data import FileDataModule

DATA, NAMES = crowd([0.9, 0.8, 0.6, 0.0], size=120), np.array(["ant", "bee", "cat"])
ITEMS = pd.DataFrame(DATA.x[:, :3].double().numpy().round(3), columns=list("abc")).assign(item=range(500, 620))
ANSWERS = pd.DataFrame(
    {
        "item": DATA.answers.task + 500,
        "annotator": "w" + DATA.answers.worker.astype(str),
        "label": NAMES[DATA.answers.label],
    }
)
LONG, VOTES = ITEMS.merge(ANSWERS), ANSWERS.pivot(index="item", columns="annotator", values="label")
WIDE = ITEMS.join(VOTES, on="item").drop(columns="item")
MTURK = pd.DataFrame(
    {"HITId": "3X" + LONG.item.astype(str), "WorkerId": LONG.annotator, "WorkTimeInSeconds": LONG.index}
)
MTURK = MTURK.join(LONG[list("abc")].add_prefix("Input.")).assign(AssignmentStatus="Approved", Reward="$0.02")
REJECTED = MTURK[:9].assign(WorkerId="w9", AssignmentStatus="Rejected", **{"Answer.kind": "cat"})
EACH, COLUMNS = "a row for each answer", "a column for each"
FORMS = {
    "long": (LONG.assign(seconds=LONG.index % 17), {}, EACH),
    "long, with ids of its own": (LONG.assign(id=LONG.index), {}, EACH),
    "long, with no item": (LONG.drop(columns="item"), {}, EACH),
    "long, with repeats": (pd.concat([LONG[:5].assign(label="cat"), LONG]), {}, "5 answers repeat"),
    "long, spelt in several ways": (
        LONG.assign(label=LONG.label.mask(LONG.index % 9 == 0, LONG.label.str.upper())),
        {},
        "Merged",
    ),
    "long, by name": (LONG.rename(columns={"annotator": "who"}), {"answers": ["who"]}, EACH),
    "wide": (WIDE.rename(columns=lambda name: name.replace("w", "rater_")), {}, COLUMNS),
    "wide, by its words": (WIDE, {}, COLUMNS),
    "wide, by name": (WIDE.fillna("N/A").assign(label="ant"), {"answers": ["w0,w1,w2,w3"]}, "Took N/A for no answer"),
    "MTurk": (pd.concat([MTURK.assign(**{"Answer.kind": LONG.label, "Answer.note": ""}), REJECTED]), {}, "9 rejected"),
    "MTurk's buttons": (MTURK.assign(**{f"Answer.{name}.on": LONG.label == name for name in NAMES}), {}, "MTurk"),
    "MTurk's JSON": (
        MTURK.assign(**{"Answer.taskAnswers": [json.dumps([{"kind": {"label": own}}]) for own in LONG.label]}),
        {},
        "MTurk",
    ),
    "MTurk, posted twice": (
        MTURK.assign(HITId=MTURK.HITId + (LONG.index % 2).astype(str), **{"Answer.kind": LONG.label}),
        {},
        "Merged 120 HITs",
    ),
    "wide, with a majority": (WIDE.assign(majority=NAMES[DATA.true]), {}, COLUMNS),
    "pairs": (
        ITEMS.assign(
            **{f"{name}_{n}": ANSWERS[name].to_numpy()[n::3] for n in range(3) for name in ("annotator", "label")}
        ),
        {},
        "pairs of columns",
    ),
    "a long file with ids of its own": (
        ITEMS.rename(columns={"item": "id"}),
        {"answers": ANSWERS.assign(id=ANSWERS.index + 500)},
        "(item; annotator",
    ),
    "a long file": (ITEMS, {"answers": ANSWERS}, "answers.csv, a row"),
    "a wide file": (
        ITEMS.rename(columns={"item": "id"}),
        {"answers": VOTES.reset_index()[::-1]},
        "answers.csv, a column",
    ),
}


def read(table, answers=("auto",), **options):
    table.to_csv("data.csv", index=False)
    if isinstance(answers, pd.DataFrame):
        answers.to_csv("answers.csv", index=False)
        answers = ["answers.csv"]
    (data := FileDataModule("data.csv", answers=list(answers), **options)).description  # noqa: B018
    return data


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows_and_answers_and_says_what_it_found(form):
    table, options, said = FORMS[form]
    data = read(table, **options)
    assert said in data.description
    assert "360 answers from 4 annotators" in data.description
    np.testing.assert_allclose(data.source.train.inputs, ITEMS[list("abc")], atol=1e-6)
    own, fitted = pd.DataFrame(data.answers), data.split[0].numpy()
    found = set(zip(fitted[own.task], own.worker.str[-1].astype(int), own.label, strict=True))
    assert found == {(row, who, NAMES[label]) for row, who, label in DATA.answers.to_numpy() if row in fitted}


def test_rules_are_known_by_their_names_and_a_row_that_none_covers_is_unlabelled():
    votes = pd.DataFrame({"lf_a": np.where(ITEMS.a > 2, 0, -1), "lf_b": np.where(ITEMS.b > 2, "1", "ABSTAIN")})
    data = read(ITEMS.join(votes))
    assert data.source.annotations.rules
    assert data.source.train.labelled.tolist() == ((ITEMS.a > 2) | (ITEMS.b > 2)).tolist()
    assert data.class_names == ["0", "1"]


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (LONG, {"answers": ["none"]}),
        (WIDE.rename(columns=lambda name: name.replace("w", "rater_")).assign(label=NAMES[DATA.true]), {}),
        (WIDE, {"label": "w0"}),
        (LONG.rename(columns={"annotator": "worker"}).assign(item=LONG.index % 5), {}),
    ],
    ids=["none", "a label of its own", "one annotator by name", "workers as a feature"],
)
def test_other_tables_are_read_line_by_line(table, options):
    data = read(table, **options)
    assert data.answers is None
    assert len(data.source.index) == len(table)


def test_rows_that_share_one_text_and_differ_in_another_are_different_items():
    premise, claim = (
        [f"this is sentence {word} number {row}" for row in rows]
        for word, rows in (("a", LONG.item), ("b", LONG.index))
    )
    table = LONG[["annotator", "label"]].assign(doc_id=LONG.item, premise=premise, claim=claim)
    assert "one answer for each item" in read(table).description


def test_ids_that_start_again_are_told_apart_by_their_texts():
    table = ANSWERS.assign(item=ANSWERS.item % 60, text=[f"this is sentence number {own}" for own in ANSWERS.item])
    assert len(read(table).source.index) == 120
    slip = table.assign(item=ANSWERS.item, text=table.text.mask(table.index == 1, "this was typed another way"))
    assert "differs within an item, as on line 3" in read(slip).description
    assert "pass --answers" in read(table.rename(columns={"annotator": "username"})).description


def test_corrections_still_hold_when_the_majority_has_changed():
    given = NAMES[(read(LONG).source.train.labels[0] + 1) % 3]
    pd.DataFrame([[0, 500, given, "keep", given]], columns=["index", "id", "given_label", "decision", "label"]).to_csv(
        "c.csv", index=False
    )
    assert NAMES[read(LONG, corrections=["c.csv"]).source.trusted[0]] == given


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (ANSWERS, {}, "no inputs to train on.*--answers data.csv"),
        (ITEMS[1:], {"answers": ANSWERS}, "line 2: item '500' is not in the column item"),
        (ITEMS, {"answers": ANSWERS.drop(columns="label")}, "lacks a column"),
        (ITEMS.drop(columns="item"), {"answers": ANSWERS}, "Cannot tell which row"),
        (LONG.assign(item=LONG.item.astype(str).mask(LONG.index == 4, "")), {}, "line 6: the answer has no item"),
        (LONG.assign(split=np.where(LONG.index == 1, "test", "train")), {}, "line 3: this item is also in another"),
        (
            MTURK.assign(**{"Answer.x": LONG.label, "Answer.y": LONG.label}),
            {},
            "--label with one of: Answer.x, Answer.y",
        ),
        (LONG.assign(label=LONG.label + ";" + NAMES[LONG.index % 3]), {}, "several labels each"),
        (ITEMS.assign(label=NAMES[DATA.true]), {"rules": True}, "List them in --answers"),
        (WIDE, {"answers": ["w0,w7"]}, "no column 'w7'"),
    ],
)
def test_bad_tables_name_the_cause(table, options, message):
    with pytest.raises(ValueError, match=message):
        read(table, **options)


@pytest.mark.slow
def test_a_run_trains_on_the_answers_reports_the_annotators_and_takes_a_review(tmp_path, capsys):
    truth = pd.Series(NAMES[DATA.true], ITEMS.item)
    table = LONG.assign(annotator=LONG.annotator.replace("w3", "=w3"), gold=LONG.item.map(truth[:40]))
    table.to_csv("data.csv", index=False)
    main(["run", "data.csv", "--out", "run", "--epochs", "6", "--verified", "gold", "--no-baseline"])
    assert "1 no better than guessing" in capsys.readouterr().out
    assert pd.read_csv("run/reliability.csv").set_index("worker").verdict.dropna().to_dict() == {"'=w3": "random"}
    issues = pd.read_csv("run/issues.csv").set_index("id")
    assert (issues.consensus == truth[issues.index]).mean() > 0.95 > (issues.given_label == truth[issues.index]).mean()
    assert "CrowdCallback" in (tmp_path / "run/config.yaml").read_text()
    assert 'id="workers"' in (tmp_path / "run/report.html").read_text()
    main(["fit", "--config", "run/config.yaml", "--trainer.max_epochs", "1", "--trainer.logger", "false"])
    table.assign(annotator=table.annotator[::-1].to_numpy()).to_csv("data.csv", index=False)
    with pytest.raises(SystemExit):
        main(["run", "data.csv", "--out", "run", "--epochs", "6", "--verified", "gold"])
    assert "the data differs" in capsys.readouterr().err
