"""``Audit.apply`` gives back the user's table with cleaned labels, and refuses any other table."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict, Features, Sequence, Value
from pandas.testing import assert_frame_equal, assert_series_equal
from sklearn.datasets import load_digits

from lightning_noisy import aggregate_labels, find_label_issues
from lightning_noisy.audit import audit_pairs

NAMES = np.array(["cat", "dog", "emu"])
TRUTH = np.arange(300) % 3
WRONG = np.arange(300) % 10 == 4
GIVEN = np.where(WRONG, (TRUTH + 1 + np.arange(300) // 10 % 2) % 3, TRUTH)
PROBS = np.eye(3)[TRUTH] * 0.91 + 0.03


def audit_of(labels, probs=PROBS, **options):
    """With the noise taken as certain, so that what changes does not depend on its estimate."""
    audit = find_label_issues(labels, probs, **options)
    flagged = audit.scores > 0.5
    suggested = audit.alternatives.long().where(flagged, audit.labels)
    return replace(audit, noise_interval=(0.1, 0.1), flagged=flagged, suggested=suggested)


def frame(labels=NAMES[GIVEN]):
    index = pd.Index(np.random.default_rng(0).permutation(300) + 1000, name="key")
    table = pd.DataFrame({"code": [f"{row:04}" for row in range(300)], "kind": labels, "size": np.float32(1.5)})
    return table.set_axis(index)


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        (NAMES, object),
        (NAMES, "string"),
        (NAMES, pd.CategoricalDtype(["emu", "yak", "dog", "cat"], ordered=True)),
        (np.arange(3), "uint8"),
        (np.arange(3), "Int64"),
        (np.arange(3), "float32"),
        (np.array([10, 20, 30]), "int64[pyarrow]"),
    ],
)
def test_a_frame_keeps_all_but_its_wrong_labels(classes, dtype):
    table = frame(pd.Series(classes[GIVEN]).astype(dtype))
    before = table.copy()
    cleaned = audit_of(table.kind).apply(table)
    assert_frame_equal(table, before)
    assert_frame_equal(cleaned[table.columns], frame(pd.Series(classes[TRUTH]).astype(dtype)))
    assert_series_equal(cleaned.original_label, table.kind, check_names=False)
    assert cleaned.label_change.tolist() == np.where(WRONG, "suggested", "").tolist()


def test_labels_that_were_audited_in_another_code():
    table = frame(NAMES[::-1][GIVEN])
    assert audit_of(GIVEN).apply(table).kind.tolist() == NAMES[::-1][TRUTH].tolist()


def test_rows_with_no_label_stay_so():
    table = frame()
    table.iloc[:5, 1] = None
    cleaned = audit_of(table.kind).apply(table)
    assert cleaned.kind[:5].isna().all()
    assert cleaned.kind[5:].tolist() == NAMES[TRUTH[5:]].tolist()


@pytest.mark.parametrize("policy", ["auto", "checked", "relabel", "drop"])
def test_checked_labels_win(policy):
    table = frame()
    # Against the probabilities, row 4 is right and row 0 is wrong.
    checked = audit_of(table.kind, PROBS, reviewed={4: NAMES[GIVEN[4]], 0: "emu"}).checked
    audit = replace(audit_of(table.kind), checked=checked)
    cleaned = audit.apply(table, policy=policy)
    assert cleaned.iloc[[0, 4]][["kind", "label_change"]].to_numpy().tolist() == [["emu", "checked"], ["emu", ""]]
    expected = {"auto": "suggested", "checked": "", "relabel": "suggested", "drop": "dropped as flagged"}[policy]
    assert cleaned.label_change.iloc[14] == expected


def test_dropped_rows_keep_their_record_and_lose_their_label():
    table = frame(GIVEN)
    audit = audit_of(GIVEN)
    cleaned = audit.apply(table, policy="drop")
    assert cleaned.kind.isna().tolist() == audit.flagged.tolist()
    assert (cleaned.kind.dtype, cleaned.original_label.tolist()) == ("Int64", GIVEN.tolist())


@pytest.mark.slow
def test_most_planted_mistakes_are_mended_and_clean_labels_are_left():
    x, truth = load_digits(return_X_y=True)
    labels = truth.copy()
    assert (find_label_issues(labels, features=x).apply(pd.DataFrame({"y": labels})).y != truth).sum() <= 2
    labels[::10] = labels[::-10]
    assert (find_label_issues(labels, features=x).apply(pd.DataFrame({"y": labels})).y != truth).sum() < 20


def test_noise_is_certain_where_a_good_model_is_equally_sure_of_every_row():
    assert (find_label_issues(GIVEN, PROBS).apply(frame(GIVEN)).kind != TRUTH).sum() <= 2


def test_flags_on_clean_labels_are_not_acted_on():
    random = np.random.default_rng(0)
    labels = np.arange(2000) % 2
    probs = torch.tensor(2 * (2 * labels - 1 + random.normal(size=2000))).sigmoid()
    audit = find_label_issues(labels, torch.stack([1 - probs, probs], 1))
    with pytest.warns(UserWarning, match=r"disputed and may be right.*sample\(100\)"):
        cleaned = audit.apply(pd.DataFrame({"label": labels}))
    assert audit.flagged.float().mean() > 0.05
    assert (cleaned.label != labels).mean() < 0.01


@pytest.mark.parametrize("checks", [0, 100])
def test_a_weak_model_that_is_sure_of_its_mistakes_changes_nothing(checks):
    x = np.random.default_rng(0).normal(size=(1000, 20))
    labels = np.floor(x[:, :2]).sum(1).astype(int) % 3
    first = find_label_issues(labels, features=x)
    audit = find_label_issues(labels, features=x, verified={row: labels[row] for row in first.sample(checks)} or None)
    assert first.flagged.float().mean() > 0.3
    assert (audit.apply(pd.DataFrame({"label": labels})).label != labels).mean() < 0.002


def test_flags_that_a_spot_check_finds_false_are_not_acted_on():
    audit = audit_of(GIVEN)
    assert replace(audit, precision=0.4).apply(frame(GIVEN)).kind.tolist() == GIVEN.tolist()
    assert replace(audit, precision=0.9).apply(frame(GIVEN)).kind.tolist() == TRUTH.tolist()


def test_a_rare_class_that_the_model_has_not_learned_keeps_its_rows():
    labels = GIVEN.copy()
    labels[[0, 1, 2, 3, 5, 6]] = 3
    probs = np.c_[PROBS * 0.9999, np.full(300, 0.0001)]
    audit = audit_of(labels, probs)
    assert audit.flagged[labels == 3].all()
    assert audit.apply(frame(labels)).kind.tolist() == np.where(labels == 3, 3, TRUTH).tolist()


def test_a_checked_class_that_no_row_has():
    table = frame(pd.Categorical(NAMES[GIVEN]))
    audit = audit_of(table.kind, np.c_[PROBS, np.zeros(300)], reviewed={0: "yak"}, class_names=[*NAMES, "yak"])
    assert audit.apply(table).kind.iloc[0] == "yak"


def test_a_second_cleaning_keeps_the_first_record():
    first = audit_of(frame().kind).apply(frame())
    second = audit_of(first.kind, PROBS, reviewed={0: "dog"}).apply(first)
    assert_frame_equal(second[first.columns].iloc[1:], first.iloc[1:])
    assert second.iloc[0][["kind", "original_label_2", "label_change_2"]].tolist() == ["dog", "cat", "checked"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda table: table[1:], "299 rows, and the audit 300"),
        (lambda table: table.sort_index(), "another order"),
        (lambda table: table.sort_index().reset_index(drop=True), "No column holds"),
        # The labels alone are as they were.
        (lambda table: table.iloc[[3, 1, 2, 0, *range(4, 300)]], "By its index"),
        (lambda table: table.iloc[[3, 1, 2, 0, *range(4, 300)]].reset_index(), "By its column 'key'"),
        (lambda table: table.assign(kind=table.kind.map({"cat": "dog", "dog": "cat", "emu": "emu"})), "No column"),
        (lambda table: table.assign(again=table.kind), "Give label= one of"),
    ],
)
def test_another_table_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        audit_of(frame().kind).apply(other(frame()))


def test_label_chooses_among_columns():
    audit, table = audit_of(GIVEN), frame().assign(label=GIVEN)
    with pytest.warns(UserWarning, match="'kind'.* still hold the given labels"):
        assert audit.apply(table).label.tolist() == TRUTH.tolist()
    assert audit.apply(table, label="kind").kind.tolist() == NAMES[TRUTH].tolist()
    with pytest.raises(ValueError, match="'code' does not hold"):
        audit.apply(table, label="code")
    with pytest.raises(ValueError, match="no column 'y'"):
        audit.apply(table, label="y")
    with pytest.raises(ValueError, match="policy must be one of"):
        audit.apply(table, policy="all")


@pytest.mark.parametrize("by", ["numbers", "names"])
def test_a_dataset_keeps_its_features_and_format(by):
    features = Features({"label": ClassLabel(names=["dog", "emu", "cat"]), "row": Value("int16")})
    order = np.random.default_rng(0).permutation(300)
    stored = Dataset.from_dict({"label": (GIVEN + 2) % 3, "row": range(300)}, features)
    table = stored.select(order).with_format("torch")
    if by == "names":
        audit = audit_of(NAMES[GIVEN[order]], PROBS[order])
    else:
        audit = audit_of(table[:]["label"], PROBS[order][:, [1, 2, 0]])
    cleaned = audit.apply(table)
    assert cleaned.column_names == ["label", "row", "original_label", "label_change"]
    assert cleaned.features["label"] == cleaned.features["original_label"] == features["label"]
    assert cleaned[:]["label"].tolist() == ((TRUTH[order] + 2) % 3).tolist()
    assert cleaned[:]["original_label"].equal(table[:]["label"])
    assert (cleaned[:]["row"].tolist(), table.column_names) == (order.tolist(), ["label", "row"])
    assert (audit.apply(table, policy="drop")[:]["label"] == -1).equal(audit.flagged)
    with pytest.raises(TypeError, match=r'table\["train"\]'):
        audit.apply(DatasetDict(train=table))


def answers():
    random = np.random.default_rng(0)
    guesses = {
        name: np.where(random.random(300) < skill, TRUTH, random.integers(3, size=300)) for name, skill in SKILLS
    }
    return pd.DataFrame({name: NAMES[labels] for name, labels in guesses.items()})


SKILLS = (("ann", 0.95), ("bob", 0.9), ("cy", 0.2), ("di", 0.2), ("ed", 0.3))


def test_a_crowd_gives_its_consensus():
    table = answers()
    audit = aggregate_labels(table)
    cleaned = audit.apply(table)
    assert_frame_equal(cleaned[table.columns], table)
    assert cleaned.label.tolist() == NAMES[audit.consensus].tolist()
    assert cleaned.original_label.tolist() == NAMES[audit.labels].tolist()
    assert set(cleaned.label_change[cleaned.label != cleaned.original_label]) == {"consensus"}
    assert audit.apply(Dataset.from_pandas(table))["label"] == cleaned.label.tolist()
    assert audit.apply(table.assign(label=cleaned.original_label)).label.tolist() == cleaned.label.tolist()
    with pytest.raises(ValueError, match="does not hold the answers"):
        audit.apply(table[::-1].reset_index(drop=True))
    with pytest.raises(ValueError, match="not the majority"):
        audit.apply(table.assign(label=table.cy))


TAGS = np.random.default_rng(0).random((300, 3)) < 0.5
GIVEN_TAGS = TAGS & ~(WRONG[:, None] & [False, True, False])


def tags_audit():
    rates = torch.tensor([0, 1 - GIVEN_TAGS[:, 1].sum() / TAGS[:, 1].sum(), 0]), torch.zeros(3)
    audit = audit_pairs(torch.tensor(GIVEN_TAGS), torch.tensor(TAGS * 0.998 + 0.001), *rates, class_names=list(NAMES))
    # As if there were examples enough to be sure of the rate.
    return replace(audit, noise_interval=(audit.noise_rate, audit.noise_rate))


@pytest.mark.parametrize(
    "written",
    [
        lambda tags: NAMES[tags].tolist(),
        lambda tags: tags.nonzero()[0].tolist(),
        lambda tags: tags.astype(float).tolist(),
        lambda tags: "|".join(NAMES[tags]),
    ],
)
def test_tags_are_written_as_the_column_writes_them(written):
    cleaned = tags_audit().apply(frame(list(map(written, GIVEN_TAGS))))
    assert cleaned.kind.tolist() == list(map(written, TAGS))
    assert (cleaned.label_change == "suggested").tolist() == (TAGS != GIVEN_TAGS).any(1).tolist()


def test_tags_in_a_column_each_and_in_a_dataset():
    cleaned = tags_audit().apply(pd.DataFrame(GIVEN_TAGS, columns=NAMES))
    assert_frame_equal(cleaned[NAMES], pd.DataFrame(TAGS, columns=NAMES))
    assert cleaned.original_label.tolist() == [NAMES[tags].tolist() for tags in GIVEN_TAGS]
    features = Features({"tags": Sequence(ClassLabel(names=NAMES[::-1].tolist()))})
    table = Dataset.from_dict({"tags": [NAMES[tags].tolist() for tags in GIVEN_TAGS]}, features)
    assert tags_audit().apply(table)["tags"] == [(2 - tags.nonzero()[0]).tolist() for tags in TAGS]


def test_an_audit_of_part_of_a_table():
    audit = replace(audit_of(NAMES[GIVEN[100:]], PROBS[100:]), file_rows=torch.arange(100, 300))
    assert audit.apply(frame()).kind.tolist() == NAMES[np.r_[GIVEN[:100], TRUTH[100:]]].tolist()
