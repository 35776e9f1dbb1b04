"""``find_label_issues`` on probabilities per token and per pixel."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from helpers import close
from positions import draw
from torch.nn.utils.rnn import pad_sequence

from lightning_noisy import PositionAudit, find_label_issues
from lightning_noisy.audit import _position_inputs, _position_pass
from lightning_noisy.audit._position_pass import PositionBatch, audit_position_batches

TAGS = np.array(["O", "PER", "LOC"])


def sentences(size=60):
    """Lists of true tags, given tags and probabilities. The first word of every fifth sentence is wrong."""
    inputs, true = draw((size, 12), width=3, distance=7.0)
    given = true.clone()
    given[::5, 0] = (given[::5, 0] + 1) % 3
    lengths = [3 + row % 10 for row in range(size)]
    return [
        [row[:length] for row, length in zip(part, lengths, strict=True)] for part in (true, given, inputs.softmax(2))
    ]


def masks(size=20, grid=(10, 12)):
    """The second object of every fifth mask is left out."""
    true = torch.zeros(size, *grid, dtype=torch.long)
    true[..., :4, :4], true[..., 5:9, 5:9] = 1, 2
    given = true.clone()
    given[::5] %= 2
    return true, given, (6 * F.one_hot(true) + torch.randn(*true.shape, 3) / 2).softmax(-1)


def same(audit, expected):
    close(audit.scores, expected.scores)
    close(torch.tensor(audit.noise_interval), expected.noise_interval)
    assert torch.equal(audit.flagged, expected.flagged)
    assert torch.equal(audit.positions(5).suggested, expected.positions(5).suggested)


def test_the_wrong_words_are_found_and_written():
    true, given, probs = sentences()
    audit = find_label_issues([TAGS[tags].tolist() for tags in given], probs, class_names=TAGS)
    assert isinstance(audit, PositionAudit) and audit.flagged.nonzero()[:, 0].tolist() == list(range(0, 60, 5))
    assert all(torch.equal(audit.positions(row).suggested, true[row]) for row in range(60))
    assert audit.noise_interval[0] <= 12 / 450 <= audit.noise_interval[1] and audit.background == 0
    close(torch.tensor(audit.noise_rate), 12 / 450, 0.005)
    assert audit.to_frame().set_index("index")["where"][5] == f"word 0: {TAGS[given[5][0]]} to {TAGS[true[5][0]]}"
    assert audit.write("audit")["flagged"] == 12


@pytest.mark.parametrize(
    "convert",
    [
        lambda y, p: (pad_sequence(y, True, -100), pad_sequence(p, True, torch.nan)),
        lambda y, p: (pad_sequence(y, True, -1).numpy(), pad_sequence(p, True).mT.numpy()),
        lambda y, p: (pad_sequence(y, True, -100).tolist(), pad_sequence(p, True).requires_grad_()),
        lambda y, p: (pd.DataFrame(pad_sequence([t.float() for t in y], True, torch.nan)), pad_sequence(p, True)),
        lambda y, p: ([tags.tolist() for tags in y], [rows.tolist() for rows in p]),
        lambda y, p: ([tags.numpy() + 1 for tags in y], [rows.numpy() for rows in p]),
        lambda y, p: ([[None, *np.array(list("abc"))[tags]] for tags in y], [F.pad(rows, (0, 0, 1, 0)) for rows in p]),
        lambda y, p: (pd.Series([tags.tolist() for tags in y]), pd.Series([rows.numpy() for rows in p])),
        lambda y, p: (pa.array([tags.tolist() for tags in y]), pa.array([rows.tolist() for rows in p])),
    ],
)
def test_every_form_of_sentences_gives_one_answer(convert):
    _, given, probs = sentences()
    same(find_label_issues(*convert(given, probs)), find_label_issues(given, probs))


def test_an_empty_sentence_is_not_seen():
    _, given, probs = sentences()
    audit = find_label_issues([[], [-100], *given], [[], [[0, 0, 0]], *probs])
    close(audit.scores[2:], find_label_issues(given, probs).scores)
    assert audit.seen.tolist() == [False] * 2 + [True] * 60


@pytest.mark.parametrize("grid", [(10, 12), (3, 10, 12)])
@pytest.mark.parametrize(
    "convert",
    [
        lambda y, p: (y, p),
        lambda y, p: (y.numpy().astype(np.uint8), p.movedim(-1, 1).contiguous().numpy()),
        lambda y, p: (y[:, None], p.movedim(-1, 1)),
        lambda y, p: (list(y), list(p.movedim(-1, 1))),
    ],
)
def test_a_forgotten_object_is_found_in_every_form_of_masks_and_volumes(convert, grid):
    true, given, probs = masks(grid=grid)
    audit = find_label_issues(*convert(given, probs))
    assert audit.flagged.nonzero()[:, 0].tolist() == [0, 5, 10, 15]
    assert torch.equal(audit.positions(5).suggested, true.view(-1, 10, 12)[0])
    close(torch.tensor(audit.missing_rate), 0.1, 0.01)
    assert audit.write("audit")["flagged"] == 4


def test_pictures_may_differ_in_size_and_255_is_no_label():
    _, given, probs = masks()
    cut = find_label_issues(*([part[:, : 10 + row % 3] for row, part in enumerate(side)] for side in (given, probs)))
    for row, mask in enumerate(given):
        mask[:, 10 + row % 3 :] = 255
    audit = find_label_issues(given, probs)
    close(audit.scores, cut.scores)
    assert cut.positions(1).labels.shape == (10, 11) and (audit.positions(1).labels[:, 11] == -100).all()


def test_one_channel_and_a_black_and_white_mask_are_two_classes():
    true, given, probs = masks()
    true, given, probs = (true > 0).long(), (given > 0).long(), 1 - probs[..., 0]
    expected = find_label_issues(given, torch.stack([1 - probs, probs], 1), verified={0: true[0], 1: true[1]})
    for form in (probs, probs[:, None]):
        same(find_label_issues(255 * given, form, verified={0: 255 * true[0], 1: 255 * true[1]}), expected)


@pytest.mark.parametrize("axis", [1, 2])
def test_where_the_shapes_fit_both_ways_the_classes_are_on_the_axis_that_sums_to_one(axis):
    given, probs = (torch.stack([row[:3] for row in part]) for part in sentences()[1:])
    audit = find_label_issues(given, probs.movedim(2, axis))
    assert audit.flagged.nonzero()[:, 0].tolist() == list(range(0, 60, 5))


@pytest.mark.filterwarnings("error")
def test_memory_mapped_files_are_read_in_chunks(monkeypatch):
    _, given, probs = masks()
    np.save("masks.npy", given.byte().numpy())
    np.save("probs.npy", probs.movedim(-1, 1).numpy())
    expected, sizes, read = find_label_issues(given, probs), [], _position_pass.read_rows
    monkeypatch.setattr(_position_inputs, "_BATCH_VALUES", 1100)
    monkeypatch.setattr(_position_pass, "read_rows", lambda part, rows: sizes.append(len(part)) or read(part, rows))
    same(find_label_issues(*(np.load(f"{name}.npy", mmap_mode="r") for name in ("masks", "probs"))), expected)
    assert sizes == [3] * 6 + [2]


def test_batches_that_are_read_once_give_the_same_audit():
    _, given, probs = masks()
    batches = (PositionBatch(rows, given[rows], probs[rows]) for rows in torch.randperm(20).split(6))
    same(audit_position_batches(batches, 20), find_label_issues(given, probs))


def test_verified_sentences_are_counted_and_reviewed_ones_are_not():
    true, given, probs = sentences()
    index = [f"s{row}" for row in range(60)]
    labels = pd.Series([TAGS[tags].tolist() for tags in given], index)
    verified = {index[row]: TAGS[true[row]].tolist() for row in range(30)}
    audit = find_label_issues(labels, probs, verified=verified, reviewed={35: given[35]}, class_names=TAGS)
    close(torch.tensor(audit.noise_rate), 6 / 225)
    assert audit.noise_interval[0] < 12 / 450 < audit.noise_interval[1] < 0.1
    assert (audit.num_verified, audit.caveat, audit.ids) == (30, None, index)
    assert audit.scores[[0, 1, 35]].tolist() == [1, 0, 0] and min(audit.sample(60)) == 30


def test_predictions_that_repeat_wrong_labels_do_not_call_them_clean():
    _, given, _ = sentences()
    audit = find_label_issues(given, [(12.0 * F.one_hot(tags, 3)).softmax(1) for tags in given])
    assert audit.noise_interval == (0, 1)
    assert "repeat the labels" in audit.caveat and "is not known" in audit.summary()[0]


def test_the_lower_bound_of_clean_labels_is_0_under_a_poor_model():
    inputs, true = draw((300, 20), width=3, distance=1.5)
    assert find_label_issues(true, (1.5 * inputs + torch.tensor([6, 1, 1]).log()).softmax(2)).noise_interval[0] == 0


def test_columns_in_another_order_than_the_tags_are_noticed():
    _, given, probs = sentences()
    labels = [TAGS[tags].tolist() for tags in given]
    with pytest.raises(ValueError, match=r"Column 0 .* class 'LOC', and mostly predicts the label 'O'.*class_names="):
        find_label_issues(labels, probs)
    with pytest.warns(UserWarning, match="another order"):
        find_label_issues(labels, probs, class_names=TAGS[[0, 2, 1]])


PROBS = np.full((2, 4, 2), 0.5)
LABELS = [[0, 1, 0, 0]] * 2


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS[:1], {}, "1 examples in labels and 2 in probs"),
        ([0, 1], {}, "a label for each token or pixel"),
        ([[0, 1, 0, 0], [0, 1]], {}, r"Example 1 has labels of shape \(2,\)"),
        ([[0, 1], [1, 0]], {"probs": np.full((2, 2, 2), 0.5)}, "either may be the classes"),
        (LABELS, {"probs": PROBS * 3}, "example 0 has the sum 3.*softmax"),
        (np.eye(2)[LABELS], {}, "argmax"),
        ([[0, 1, 2, 0]] * 2, {}, "3 different labels"),
        ([[-100] * 4] * 2, {}, "No token or pixel has a label"),
        (LABELS, {"ids": ["a"]}, "2 examples and 1 ids"),
        (LABELS, {"background": "sky"}, "background is 'sky'"),
        (LABELS, {"verified": {1: [0, 1]}}, "row 1 .* 4 labelled positions"),
    ],
)
def test_bad_input_is_named(labels, options, message):
    with pytest.raises(ValueError, match=message):
        find_label_issues(labels, **{"probs": PROBS} | options)
