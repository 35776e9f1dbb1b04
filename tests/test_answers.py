"""The forms that ``answers`` may take, and what is refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from crowds import crowd
from helpers import close

import lightning_noisy as ln

DATA = crowd([0.9, 0.8, 0.5, 0.2], size=60)
LONG, NAMES = DATA.answers, np.array(["ant", "bee", "cat"])
WIDE = LONG.pivot(index="task", columns="worker", values="label")
TASKS = [f"item {row:02}" for row in range(60)]
NAMED = LONG.assign(task=[TASKS[row] for row in LONG.task], label=NAMES[LONG.label])
FORMS = {
    "shuffled": LONG.sample(frac=1, random_state=0),
    "other headings": LONG.set_axis(["Item", "Annotator ID", "Answer"], axis=1).assign(seconds=3),
    "dict": LONG.to_dict("list"),
    "categories": NAMED.astype("category"),
    "numbers as text": LONG.assign(label=LONG.label.astype(float).astype(str)),
    "long ids": LONG.assign(task=LONG.task * 17 + 10**9),
    "empty answers": pd.concat([LONG, pd.DataFrame({"task": [3, 4], "worker": [9, 9], "label": [np.nan, -100]})]),
    "wide": WIDE,
    "nullable": WIDE.astype("Int64"),
    "names": WIDE.map(lambda label: NAMES[int(label)], na_action="ignore").fillna(""),
    "array": WIDE.fillna(-100).to_numpy(int),
    "masked": np.ma.masked_invalid(WIDE.to_numpy()),
    "tensor": torch.tensor(WIDE.to_numpy()).bfloat16(),
    "lists": WIDE.astype(object).where(WIDE.notna(), None).to_numpy().tolist(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(form):
    result, expected = ln.aggregate_labels(FORMS[form]), ln.aggregate_labels(LONG)
    close(result.probs, expected.probs)
    assert result.workers.accuracy.tolist() == expected.workers.accuracy.tolist()


def test_items_put_named_tasks_in_the_order_of_the_rows():
    result = ln.aggregate_labels(NAMED, features=DATA.x.flip(0), items=TASKS[::-1], class_names=NAMES[::-1])
    assert (list(result.ids), list(result.class_names)) == (TASKS[::-1], ["cat", "bee", "ant"])
    assert (2 - result.consensus.flip(0) == DATA.true).float().mean() > 0.9


def test_checked_labels_go_by_the_tasks_names_and_the_labels_names():
    result = ln.aggregate_labels(NAMED, reviewed={"item 07": "cat", "item 08": "ant"})
    assert result.consensus[7:9].tolist() == [2, 0]
    shifted = ln.aggregate_labels(LONG.assign(label=LONG.label + 1), class_names=[1, 2, 3], reviewed={7: 3, 8: 1})
    assert shifted.consensus[7:9].tolist() == [2, 0]


def test_the_columns_of_probs_name_the_classes():
    probs = pd.DataFrame(DATA.x[:, :3].softmax(1).numpy(), columns=NAMES)[["cat", "ant", "bee"]]
    result = ln.aggregate_labels(LONG.assign(label=NAMES[LONG.label]), probs)
    assert (np.array(result.class_names)[result.consensus] == NAMES[DATA.true]).mean() > 0.9


def test_the_last_of_repeated_answers_counts():
    with pytest.warns(UserWarning, match="20 answers repeat.*10 of them with another"):
        result = ln.aggregate_labels(pd.concat([LONG[:10].assign(label=(LONG.label[:10] + 1) % 3), LONG, LONG[-10:]]))
    close(result.probs, ln.aggregate_labels(LONG).probs)


def test_spellings_of_a_label_or_a_name_are_merged():
    odd = NAMED.assign(worker="w" + NAMED.worker.astype(str))
    odd.loc[::7, "label"], odd.loc[::9, "worker"] = " " + odd.label.str.upper(), odd.worker.str.upper() + " "
    with pytest.warns(UserWarning, match="Took the spellings"):
        result = ln.aggregate_labels(odd)
    assert (result.class_names, result.workers.index.tolist()) == (list(NAMES), ["w0", "w1", "w2", "w3"])
    close(result.probs, ln.aggregate_labels(LONG).probs)


def test_one_annotator_and_rows_past_the_last_answer():
    result = ln.aggregate_labels(LONG.query("task < 58").drop_duplicates("task").assign(worker="me"), features=DATA.x)
    assert result.consensus[58:].tolist() == [-100, -100]
    assert result.workers.answers.to_dict() == {"me": 58}


@pytest.mark.parametrize("marker", ["-", "nan", "N/A", "ABSTAIN"])
def test_what_people_write_for_no_answer_is_none_unless_it_is_listed_as_a_class(marker):
    table = FORMS["names"].replace("", marker)
    with pytest.warns(UserWarning, match="for no answer"):
        close(ln.aggregate_labels(table).probs, ln.aggregate_labels(LONG).probs)
    assert ln.aggregate_labels(table, class_names=[*NAMES, marker]).workers.answers.sum() == 240


def test_items_match_a_pivoted_table_whose_tasks_are_numbers():
    long = pd.DataFrame({"task": [10, 20, 30] * 2, "worker": [*"aaabbb"], "label": [0, 1, 2] * 2})
    wide = long.pivot(index="task", columns="worker", values="label")
    assert ln.aggregate_labels(wide, items=[30, 10, 20]).labels.tolist() == [2, 0, 1]


def test_items_match_a_pivoted_table_by_its_index():
    table = NAMED.pivot(index="task", columns="worker", values="label")
    close(ln.aggregate_labels(table, items=TASKS[::-1]).probs.flip(0), ln.aggregate_labels(LONG).probs)
    with pytest.raises(ValueError, match="items="):
        ln.aggregate_labels(table, features=DATA.x)


def test_minus_one_is_a_rules_silence_or_a_class():
    close(*(ln.aggregate_labels(WIDE.fillna(own), rules=True).probs for own in (-1, -100)))
    assert ln.aggregate_labels(WIDE - 1, class_names=[-1, 0, 1]).consensus.equal(ln.aggregate_labels(WIDE).consensus)


@pytest.mark.parametrize(
    ("answers", "options", "message"),
    [
        ("answers.csv", {}, "read_csv"),
        ([0, 1, 1], {}, r"shape \(3,\)"),
        (LONG[:0], {}, "no answer"),
        (WIDE * np.nan, {}, "no answer"),
        (LONG.drop(columns="worker"), {}, "but no worker"),
        (WIDE.reset_index(), {}, "leave out all other columns"),
        (LONG.set_axis(["doc", "who", "tag"], axis=1), {}, "'doc'.*does not look like an annotator's"),
        (LONG.to_numpy(), {}, "does not look like an annotator's"),
        (LONG.assign(label=LONG.label - 1), {}, "-1. If it means no answer"),
        (WIDE.fillna(-1), {}, "-1. If it means no answer"),
        (LONG.assign(worker=LONG.worker.where(LONG.index != 5)), {}, "no task or no worker, such as that at 5"),
        (LONG.assign(label=[[own] for own in LONG.label]), {}, "one string or whole number"),
        (LONG.assign(label=LONG.label / 2), {}, "0.5"),
        (LONG.assign(label=1), {}, "Every answer is 1"),
        (LONG, {"features": DATA.x[:50]}, "task 59, and the rows of features are 0 to 49"),
        (WIDE[:50], {"features": DATA.x}, "for 50 rows, and there are 60"),
        (NAMED, {"features": DATA.x}, "'item 00'.*items="),
        (NAMED, {"items": TASKS[1:]}, "not among items, such as 'item 00'"),
        (NAMED, {"items": TASKS * 2}, "twice"),
        (NAMED, {"class_names": ["ant", "bee"]}, "'cat' is not among class_names"),
        (NAMED, {"reviewed": {"item 99": "cat"}}, "'item 99'"),
        (LONG, {"probs": torch.full((60, 2), 0.5)}, "3 different labels.*2 classes"),
        (LONG, {"method": "majority", "features": DATA.x}, "answers alone"),
        (LONG, {"method": "dawid-skene", "rules": True}, "silence"),
        (LONG, {"rules": "yes"}, "True or False"),
    ],
)
def test_bad_answers_name_the_cause(answers, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ln.aggregate_labels(answers, **options)
