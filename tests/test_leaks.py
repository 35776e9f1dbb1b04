"""Inputs that give the labels away, and honest tables that are merely easy."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from lightning_noisy.app.models import columns_of
from lightning_noisy.audit import ORIGINAL, REASON
from lightning_noisy.data import FileDataModule

SIZE = 600


def read(frame, **options):
    """The columns that are no inputs, and the warning."""
    data = FileDataModule(frame, label="label", **options)
    warning = next((note for note in data.source.notes if note.startswith("Warning")), "")
    return set(frame) - {"label", *columns_of(data.source.features)}, warning


def honest(beside, classes=3):
    """True classes, and inputs that tell something of them."""
    random = np.random.default_rng(0)
    true = random.integers(classes, size=SIZE)
    columns = {"age": random.integers(18, 90, SIZE), "town": random.choice(["Ayr", "Bath", "Cork"], SIZE)}
    if beside == "text":
        words = [
            [f"{'abcdefghij'[c] if random.random() < 0.3 else 'w'}{i}" for i in random.integers(20, size=8)]
            for c in true
        ]
        columns["post"] = list(map(" ".join, words))
    else:
        columns |= {"size": true + random.normal(0, 0.6, SIZE), "visits": random.poisson(1 + 2 * true)}
    return random, true, pd.DataFrame(columns)


def tally(random, true, totals):
    classes = true.max() + 1
    votes = np.stack(
        [random.multinomial(random.choice(totals), 0.4 / classes + 0.6 * np.eye(classes)[c]) for c in true]
    )
    return pd.DataFrame(votes).add_prefix("n"), (votes + random.random(votes.shape) / 2).argmax(1)


@pytest.mark.parametrize("beside", ["text", "numbers"])
@pytest.mark.parametrize(("classes", "totals"), [(2, [4]), (2, [3, 5, 9]), (3, [3, 3, 6]), (10, range(40, 60))])
@pytest.mark.parametrize("form", ["counts", "with a total", "shares", "both"])
def test_votes_are_left_out(beside, classes, totals, form):
    random, true, frame = honest(beside, classes)
    votes, labels = tally(random, true, totals)
    shares = votes.div(votes.sum(axis=1), axis=0).round(3).add_prefix("p")
    forms = {"counts": votes, "shares": shares, "both": votes.join(shares)}
    leaks = forms.get(form, votes.assign(all=votes.sum(axis=1)))
    assert read(frame.join(leaks).assign(label=labels)) == (set(leaks), "")


def test_votes_are_left_out_when_some_labels_have_been_changed():
    random, true, frame = honest("numbers")
    votes, labels = tally(random, true, [5])
    assert read(frame.join(votes).assign(label=np.where(random.random(SIZE) < 0.1, true, labels)))[0] == set(votes)


@pytest.mark.parametrize("beside", ["text", "numbers"])
@pytest.mark.parametrize("form", ["synonyms", "sentences", "stars", "dummies", "filled in", "two at once"])
def test_the_labels_in_other_words_are_left_out(beside, form):
    random, labels, frame = honest(beside, 2 if form == "filled in" else 3)
    fine = 3 * labels + random.integers(3, size=SIZE)
    leaks = {
        "synonyms": {"kind": [f"k{value}" for value in fine]},
        "sentences": {"outcome": [f"the case was closed under rule {value}" for value in fine]},
        "stars": {"stars": fine},
        "dummies": {f"is{c}": labels == c for c in range(3)},
        "filled in": {"refund": np.where(labels, random.random(SIZE), np.nan)},
        "two at once": {"stars": fine, "kind": [f"k{value}" for value in fine]},
    }[form]
    assert read(frame.assign(**leaks, label=labels)) == (set(leaks), "")


def test_whatever_decides_the_labels_of_texts_is_left_out():
    random, true, frame = honest("text", 2)
    score = true + random.normal(0, 0.5, SIZE)
    assert read(frame.assign(score=score, label=score > 0.5)) == ({"score"}, "")
    opinions = {name: np.where((random.random(SIZE) < 0.2) ^ true, "up", "down") for name in "abc"}
    majority = sum(opinion == "up" for opinion in opinions.values()) > 1
    assert read(frame.assign(**opinions, label=majority)) == (set("abc"), "")


def test_inputs_that_are_asked_for_stay():
    random, true, frame = honest("text")
    votes, labels = tally(random, true, [3])
    frame = frame.join(votes).assign(label=labels)
    assert read(frame, inputs=["post", *votes])[0] == {"age", "town"}
    assert read(frame, inspect_values=False) == (set(), "")


def test_a_cleaned_table_is_measured_by_its_original_labels():
    random, true, frame = honest("numbers")
    given = np.where(random.random(SIZE) < 0.2, random.integers(3, size=SIZE), true)
    frame = frame.assign(kind=[f"k{c}{row % 2}" for row, c in enumerate(given)], label=true)
    assert read(frame)[0] == set()
    assert "kind" in read(frame.assign(**{ORIGINAL: given, REASON: ""}))[0]


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_easy_real_tables_keep_their_inputs(name):
    inputs, labels = getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
    assert read(inputs.loc[:, inputs.std() > 0].assign(label=labels)) == (set(), "")


@pytest.mark.parametrize(
    ("rule", "columns"),
    [("a > b", "a, b"), ("a + b > 9", "a, b"), ("(a > 4) != (b > 4)", "a, b"), ("a > 3", "a")],
)
@pytest.mark.parametrize("related", [False, True])
def test_the_columns_of_a_rule_stay_with_a_warning(rule, columns, related):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(10, size=(2000, 2)), columns=["a", "b"])
    frame["c"] = related * frame.a + random.normal(0, 2, len(frame))
    left_out, warning = read(frame.assign(label=frame.eval(rule)))
    assert not left_out
    assert f"follows from {columns}. " in warning


def test_votes_with_nothing_beside_them_stay_with_a_warning():
    random, true, _ = honest("numbers")
    votes, labels = tally(random, true, [5])
    left_out, warning = read(votes.assign(label=labels))
    assert not left_out
    assert "n0, n1, n2" in warning


def test_copies_of_rows_do_not_make_a_column_decide():
    _, labels, frame = honest("text")
    frame = frame.assign(weight=np.random.default_rng(1).random(SIZE), label=labels)
    assert read(pd.concat([frame[:200]] * 4, ignore_index=True)) == (set(), "")


def test_a_text_that_names_its_label_is_warned_of():
    _, labels, frame = honest("text")
    left_out, warning = read(pd.DataFrame({"post": frame.post + [f" tag{c}" for c in labels], "label": labels}))
    assert not left_out
    assert "follows from post. " in warning
