import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from helpers import T, close

from lightning_noisy.audit import find_label_issues
from lightning_noisy.estimation import _neighbours, _rows
from lightning_noisy.estimation._confident import confident_joint, confident_learning_transition
from lightning_noisy.noise import corrupt_labels
from lightning_noisy.posterior import _votes

NAMES = np.array(["NA", "cat", "dog"])


def problem(size=900, width=40, distance=4.0):
    """Features, their true posterior, and clean and noisy labels."""
    clean = torch.arange(size) % 3
    features = distance * torch.eye(width)[clean] + torch.randn(size, width)
    return features, (distance * features[:, :3]).softmax(1), clean, corrupt_labels(clean, T)


def f1(audit, wrong):
    return float(2 * (audit.flagged & wrong).sum() / (audit.flagged.sum() + wrong.sum()))


def test_the_confident_joint_has_its_worked_value():
    probs, labels = [[0.9, 0.1], [0.7, 0.3], [0.6, 0.4], [0.4, 0.6], [0.2, 0.8], [0.3, 0.7]], [0, 0, 1, 1, 1, 0]
    assert confident_joint(torch.tensor(probs), torch.tensor(labels)).tolist() == [[2, 1], [0, 2]]
    close(confident_learning_transition(probs, labels), [[1, 0], [0.25, 0.75]])


def test_an_absent_class_gets_an_identity_row_and_a_warning():
    with pytest.warns(UserWarning, match=r"absent.*\(2\)"):
        matrix = confident_learning_transition([[0.9, 0.1, 0], [0.1, 0.8, 0.1], [0, 0, 1]], [0, 1, -100])
    close(matrix, torch.eye(3))


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_matrix, scipy.sparse.coo_array])
@pytest.mark.parametrize(("size", "k"), [(2, 5), (65, 3), (200, 70)])
def test_neighbours_in_blocks_equal_those_found_at_once(size, k, form, monkeypatch):
    monkeypatch.setattr(_neighbours, "_BLOCK_VALUES", 1)
    features = torch.randn(size, 7)
    unit = F.normalize(features)
    expected = (unit @ unit.T).fill_diagonal_(-2).topk(min(k, size - 1))
    similarities, indices = _neighbours.nearest_neighbours(form(features.numpy()), k)
    close(similarities, expected.values)
    close((unit[:, None] * unit[indices]).sum(2), expected.values)


@pytest.mark.parametrize("given", [["probs"], ["features"], ["probs", "features"]])
def test_planted_errors_are_found(given):
    features, probs, clean, noisy = problem(3000)
    inputs = {"probs": probs @ T.float(), "features": features}
    audit = find_label_issues(noisy, **{name: inputs[name] for name in given})
    assert f1(audit, noisy != clean) > 0.93
    assert (audit.suggested == clean).float().mean() > 0.96
    assert audit.noise_interval[0] < (noisy != clean).float().mean() < audit.noise_interval[1]
    assert audit.flagged[audit.ranking[: audit.flagged.sum()]].all()
    close(audit.transition_matrix, T, 0.05)


def test_both_together_beat_a_poor_model():
    features, _, clean, noisy = problem()
    poor = (1.5 * torch.eye(3)[clean] + torch.randn(900, 3)).div(2).softmax(1)
    alone, together = (f1(find_label_issues(noisy, poor, extra), noisy != clean) for extra in (None, features))
    assert together > alone + 0.08


def test_clean_labels_and_a_good_model_flag_nothing():
    features, probs, clean, _ = problem(distance=8.0)
    audit = find_label_issues(clean, probs, features)
    assert (audit.noise_rate, int(audit.flagged.sum()), audit.caveat) == (0, 0, None)


def test_mistakes_on_unsure_examples_are_flagged_and_the_rate_is_doubted():
    logits = 3 * torch.randn(4000, 3)
    noisy = torch.multinomial(logits.softmax(1), 1)[:, 0]
    wrong, audit = noisy != logits.argmax(1), find_label_issues(noisy, logits.softmax(1))
    assert audit.noise_rate < 0.5 * wrong.float().mean() < 0.5 * audit.noise_interval[1]
    assert f1(audit, wrong) > 0.85
    assert "far from the share that is disputed" in audit.caveat


def test_probabilities_of_only_0_and_1_cannot_tell_mistakes_from_noise():
    clean = torch.arange(900) % 3
    audit = find_label_issues(clean, F.one_hot((clean + (torch.arange(900) < 270)) % 3))
    assert audit.noise_interval[0] == 0
    assert audit.caveat


def test_a_few_columns_are_compared_by_distance():
    clean = torch.arange(600) % 3
    noisy = corrupt_labels(clean, T)
    assert f1(find_label_issues(noisy, features=100 + 8 * clean[:, None] + torch.randn(600, 1)), noisy != clean) > 0.95


@pytest.mark.parametrize(
    ("convert", "names"),
    [
        (lambda y: y.tolist(), None),
        (lambda y: y.astype(np.uint8)[:, None], None),
        (lambda y: y.astype(float), None),
        (lambda y: pd.Series(y, index=range(len(y), 0, -1), dtype="Int64"), None),
        (lambda y: y + 1, ["1", "2", "3"]),
        (lambda y: np.array([-1, 9, 10])[y], ["-1", "9", "10"]),
        (lambda y: NAMES[y], list(NAMES)),
        (lambda y: NAMES[y].tolist(), list(NAMES)),
        (lambda y: pd.Series(NAMES[y]), list(NAMES)),
        (lambda y: pd.Series(NAMES[y], dtype="category"), list(NAMES)),
    ],
)
def test_every_form_of_labels_gives_one_answer(convert, names):
    _, probs, _, noisy = problem(90)
    audit, expected = find_label_issues(convert(noisy.numpy()), probs), find_label_issues(noisy, probs)
    assert torch.equal(audit.scores, expected.scores)
    assert audit.class_names == names


def test_columns_may_be_named_in_any_order():
    _, probs, _, noisy = problem(90)
    expected = find_label_issues(NAMES[noisy], probs).to_frame()["suggested_label"].tolist()
    frame = pd.DataFrame(probs.numpy(), columns=NAMES)[["dog", "NA", "cat"]]
    for options in ({"probs": frame}, {"probs": frame.to_numpy(), "class_names": frame.columns}):
        assert find_label_issues(NAMES[noisy], **options).to_frame()["suggested_label"].tolist() == expected
    with pytest.warns(UserWarning, match="columns of probs"):
        find_label_issues(NAMES[noisy], frame.to_numpy())


def same(audit, expected):
    close(audit.scores, expected.scores)
    found, wanted = (result.to_frame().sort_values("index")["suggested_label"] for result in (audit, expected))
    assert list(map(str, found)) == list(map(str, wanted))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("table", [pd.DataFrame, pa.table, dict])
@pytest.mark.parametrize(
    ("classes", "columns"),
    [
        (["cat", "cow", "crab"], [" Cat", "COW ", "Crab"]),
        (["cat", "cow", "crab"], ["prob_cat", "prob_cow", "prob_crab"]),
        (["a b", "c", "d"], ["P(a_b)", "P(c)", "P(d)"]),
        (["A", "a", "b"], ["A", "a", "b"]),
        ([0, 1, 2], ["0", "1", "2"]),
        ([0, 1, 2], ["p0", "p1", "p2"]),
        ([1, 2, 3], ["1.0", "2.0", "3.0"]),
        (["1", "2", "3"], ["class-1", "class-2", "class-3"]),
        ([-1, 0, 1], ["p_-1", "p_0", "p_1"]),
        ([-1, 1, 2], ["-1", "1", "2"]),
    ],
)
def test_columns_are_matched_by_name_however_they_are_spelt(classes, columns, table):
    _, probs, _, noisy = problem(90)
    labels = np.array(classes)[noisy]
    named = table({columns[column]: probs[:, column].numpy() for column in (2, 0, 1)})
    expected = find_label_issues(labels, probs, class_names=None if classes == [0, 1, 2] else classes)
    same(find_label_issues(labels, named), expected)
    close(find_label_issues(labels, named, class_names=classes).scores, expected.scores)


def test_numbered_columns_in_another_order_leave_the_classes_their_numbers():
    _, probs, clean, noisy = problem(90)
    frame, verified = pd.DataFrame(probs.numpy())[[2, 0, 1]], dict(enumerate(clean[:30].tolist()))
    audit, expected = (find_label_issues(noisy, given, verified=verified) for given in (frame, probs))
    assert torch.equal(audit.suggested, expected.suggested) and audit.class_names is None
    close(audit.transition_matrix, expected.transition_matrix)
    same(
        find_label_issues(NAMES[noisy], frame.add_prefix("LABEL_"), class_names=NAMES),
        find_label_issues(NAMES[noisy], probs),
    )


def test_a_column_may_have_no_label_and_class_names_may_rename_columns_that_name_no_class():
    _, probs, _, noisy = problem(90)
    frame = pd.DataFrame(F.pad(probs, (1, 0)).numpy(), columns=["p_Fox", "p_na", "p_Cat", "p_Dog"])
    audit = find_label_issues(NAMES[noisy], frame)
    assert audit.class_names == ["Fox", *NAMES] and torch.equal(audit.labels, noisy + 1)
    same(find_label_issues(NAMES[noisy], frame.set_axis(list("wxyz"), axis=1), class_names=["Fox", *NAMES]), audit)
    same(find_label_issues(NAMES[noisy], frame.to_numpy(), class_names=["Fox", *NAMES]), audit)
    close(find_label_issues(NAMES[noisy], frame, class_names=frame.columns).scores, audit.scores)


@pytest.mark.parametrize(
    ("labels", "columns", "names", "wanted"),
    [
        (["0", "2", "10"], list(map(str, range(11))), None, [0, 2, 10]),
        (["b", "a", "b"], ["0", "1"], None, [1, 0, 1]),
        ([True, False, True], ["p_True", "p_False"], None, [1, 0, 1]),
        ([0, 1, -100], ["true", "false"], ["true", "false"], [0, 1, -100]),
        ([1, 0, -1], ["p1", "p0"], None, [1, 0, -100]),
    ],
)
def test_numbers_as_text_and_truth_values_find_their_classes(labels, columns, names, wanted):
    probs = pd.DataFrame(np.full((3, len(columns)), 1 / len(columns)), columns=columns)
    assert find_label_issues(labels, probs, class_names=names).labels.tolist() == wanted


def test_numbers_are_taken_for_named_columns_only_with_a_warning():
    _, probs, _, noisy = problem(90)
    with pytest.warns(UserWarning, match="0 was taken for 'NA'") as said:
        audit = find_label_issues(noisy, pd.DataFrame(probs.numpy(), columns=NAMES))
    assert said[0].filename == __file__
    same(audit, find_label_issues(NAMES[noisy], probs))


@pytest.mark.parametrize(
    ("labels", "columns", "names", "unmatched"),
    [
        (["cat", "dog", "dog"], ["cat", "fox"], None, "'dog'"),
        (["cat", "dog", "dog"], ["p0", "p1"], None, "'cat'"),
        (["cat", "dog", "dog"], ["Cat", "CAT"], None, "'cat'"),
        ([0, 1, 1], ["p1", "p2"], None, "0"),
        ([0, 1, 1], [10, 11], None, "0"),
        ([1, 2, 2], [-1, -2], None, "1"),
        ([-1, 1, 1], ["no", "yes"], None, "-1"),
        (["cat", "dog", "dog"], ["dog", "fox"], ["cat", "dog"], "'cat'"),
    ],
)
def test_columns_that_cannot_be_matched_are_refused(labels, columns, names, unmatched):
    with pytest.raises(ValueError, match=f"column .* the class {unmatched}.*class_names="):
        find_label_issues(labels, pd.DataFrame(PROBS, columns=columns), class_names=names)


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_the_columns_may_be_sorted_or_in_the_order_of_a_categorical(order):
    _, probs, _, noisy = problem(90)
    labels = pd.Series(pd.Categorical(NAMES[noisy], NAMES[[2, 0, 1]]))
    same(find_label_issues(labels, probs[:, order]), find_label_issues(NAMES[noisy], probs))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("given", ["probs", "features"])
@pytest.mark.parametrize("classes", [[0, 1, 2, -1], [1.0, 2.0, 3.0, -1.0], [*NAMES, -1], [*NAMES, "-1"]])
def test_minus_one_is_no_label(classes, given):
    features, probs, _, noisy = problem(90)
    inputs = {given: {"probs": probs, "features": features}[given]}
    labels = [classes[label] for label in noisy[:60]]
    audit = find_label_issues(labels + [classes[3]] * 30, **inputs)
    same(audit, find_label_issues(labels + [None] * 30, **inputs))
    assert audit.seen.tolist() == [True] * 60 + [False] * 30


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "width", "names", "numbers"),
    [
        ([-1, 1, 1], 2, None, [0, 1, 1]),
        ([-1, 0, 1], 3, None, [0, 1, 2]),
        ([-1, 0, 1], 2, None, [-100, 0, 1]),
        ([-1, 0, 1], 2, ["no", "yes"], [-100, 0, 1]),
        ([-1, 0, 2], 3, [2, 0, -1], [2, 1, 0]),
        ([-2, -1, 2], 3, None, [0, 1, 2]),
    ],
)
def test_minus_one_is_a_class_of_two_or_on_a_scale_unless_the_columns_tell(labels, width, names, numbers):
    assert find_label_issues(labels, torch.full((3, width), 1 / width), class_names=names).labels.tolist() == numbers


def test_minus_one_beside_0_and_1_alone_is_a_class_with_a_warning():
    features, _, _, noisy = problem(90)
    with pytest.warns(UserWarning, match="Took -1 for a class"):
        assert find_label_issues(noisy - 1, features=features).class_names == ["-1", "0", "1"]


def tags_problem():
    true = torch.rand(2000, 3) < 0.3
    probs = 0.7 * (4 * (2 * true - 1) + 2 * torch.randn(2000, 3)).sigmoid()
    return true, true & (torch.rand(2000, 3) < 0.7), probs


def test_tags_that_were_left_out_are_found():
    true, noisy, probs = tags_problem()
    audit = find_label_issues(noisy, probs)
    assert f1(audit, noisy != true) > 0.85
    close(audit.positive_rate, [0.3] * 3, 0.06)
    labels, frame = (pd.DataFrame(values.numpy(), columns=NAMES) for values in (2 * noisy - 1, probs))
    named = find_label_issues(labels, frame[NAMES[::-1]].add_prefix("p_"))
    assert torch.equal(named.scores, audit.scores) and named.class_names == list(NAMES)


@pytest.mark.parametrize("missing", [None, float("nan"), "", pd.NA, -100])
def test_unlabelled_rows_change_nothing(missing):
    features, probs, _, noisy = problem(90)
    labels, probs[:30] = [missing] * 30 + NAMES[noisy[30:]].tolist(), torch.nan
    audit, expected = (
        find_label_issues(labels, probs, features),
        find_label_issues(labels[30:], probs[30:], features[30:]),
    )
    close(audit.scores, torch.cat([torch.zeros(30), expected.scores]))
    assert (audit.suggested[:30] == -100).all()
    assert audit.noise_rate == expected.noise_rate


@pytest.mark.filterwarnings("error")
def test_memory_mapped_files_are_read_in_chunks_and_groups(monkeypatch):
    features, probs, clean, noisy = problem()
    np.save("probs.npy", probs.half().numpy())
    np.save("features.npy", features.numpy())
    mapped = [np.load(f"{name}.npy", mmap_mode="r") for name in ("probs", "features")]
    expected = find_label_issues(noisy, probs.half())
    monkeypatch.setattr(_rows, "_CHUNK_VALUES", 100)
    monkeypatch.setattr(_votes, "_GROUP", 1)
    close(find_label_issues(noisy, mapped[0]).scores, expected.scores)
    assert f1(find_label_issues(noisy, features=mapped[1]), noisy != clean) > 0.9


@pytest.mark.parametrize("wrong", [3, 30_000])
def test_exactly_the_errors_are_flagged_among_many_rows_with_tied_scores(wrong):
    clean = torch.arange(200_000) % 4
    noisy = torch.cat([(clean[:wrong] + 1) % 4, clean[wrong:]])
    audit = find_label_issues(noisy, F.one_hot(clean))
    assert f1(audit, noisy != clean) > 0.99
    assert audit.scores.isfinite().all()


PROBS = [[0.9, 0.1], [0.2, 0.8], [0.5, 0.5]]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 1, 1], {}, "Give probs"),
        ([0, 1], {"probs": PROBS}, "2 labels and 3 rows of probs"),
        ([0, 1, 1], {"probs": PROBS, "ids": ["a"]}, "1 rows of ids"),
        ([0, 1, 1], {"probs": [0.1, 0.9, 0.8]}, "probs must be a matrix"),
        ([0, 1, 1], {"probs": [[0.1], [0.9], [0.8]]}, "1 columns"),
        ([0, 1, 1], {"probs": [[0.5, 0.5], [2.0, -1.0], [0.5, 0.5]]}, "row 1 .*softmax"),
        ([0, 1, 1], {"probs": [[0.5, 0.5], [0.5, 0.5], [np.nan, 1]]}, "row 2"),
        ([None, 1, 0], {"features": [[1.0], [2.0], [np.inf]]}, "Row 2 of features"),
        ([0, 1, 1], {"features": [["a"], ["b"], ["c"]]}, "features must be a regular array"),
        ([0, 1, 7], {"probs": PROBS}, "3 different labels.*-100"),
        (["a", "b", "c"], {"probs": PROBS, "class_names": ["a", "b"]}, "'c' is not among"),
        ([0, 1, 1], {"probs": PROBS, "class_names": ["a", "a"]}, "2 different names"),
        ([0, 0.5, 1], {"probs": PROBS}, "0.5, which is not a class"),
        ([[0, 1], [1, 0], [1, 0]], {"probs": PROBS}, "argmax"),
        ([[0, 1], [1], []], {"probs": PROBS}, "several labels"),
        ([[0, 2], [1, 1], [1, 0]], {"probs": PROBS}, "Tags are 0 or 1"),
        ([[0, 1], [1, 1]], {"probs": [[0.1, 2.0], [0.5, 0.5]]}, "sigmoid"),
        ([[0, 1], [1, 1], [1, 0]], {"probs": PROBS, "verified": {0: [0, 1]}}, "takes no verified="),
        ([-100, -100, 1], {"probs": PROBS}, "Only 1 of the 3"),
        (["a", "a", "a"], {"features": PROBS}, "from 2 to"),
        ([0, 1, 1], {"features": PROBS, "neighbours": 0}, "neighbours"),
    ],
)
def test_bad_input_is_named(labels, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        find_label_issues(labels, **options)
