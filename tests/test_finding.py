import numpy as np
import pandas as pd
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
    assert "far above the estimate" in audit.caveat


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
        ([0, 1, -1], {"probs": PROBS}, "3 different labels.*-100"),
        (["a", "b", "c"], {"probs": PROBS, "class_names": ["a", "b"]}, "'c' is not among"),
        ([0, 1, 1], {"probs": PROBS, "class_names": ["a", "a"]}, "2 different names"),
        ([0, 0.5, 1], {"probs": PROBS}, "0.5, which is not a class"),
        ([[0, 1], [1, 0], [1, 0]], {"probs": PROBS}, "argmax"),
        ([[0, 1], [1], []], {"probs": PROBS}, "several labels"),
        ([-100, -100, 1], {"probs": PROBS}, "Only 1 of the 3"),
        (["a", "a", "a"], {"features": PROBS}, "from 2 to"),
        ([0, 1, 1], {"features": PROBS, "neighbours": 0}, "neighbours"),
    ],
)
def test_bad_input_is_named(labels, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        find_label_issues(labels, **options)
