"""What the methods decide about tokens and pixels, against worked values and planted noise."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import close, trainer
from positions import Module, adam, draw, fit, flattened, padded, unmarked
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, DistributedSampler

import lightning_noisy as ln
from lightning_noisy.audit._visits import most_positions
from lightning_noisy.losses import MAELoss
from lightning_noisy.parts import small_loss_by_label
from lightning_noisy.posterior import _positions as maths
from lightning_noisy.posterior import clustered_interval
from lightning_noisy.testing._pool import on_each_rank

T = torch.tensor([[0.9, 0.1, 0], [0.5, 0.4, 0.1], [0.2, 0.2, 0.6]])
SMALL = torch.tensor([False, True, True])


def normalised(*values):
    return [value / sum(values) for value in values]


def recall(module, shares=(6, 1, 1)):
    """Of the classes besides the background, on fresh positions."""
    x, true = draw((2000,), 1, shares)
    return float((module.eval()(x).argmax(1) == true)[true > 0].float().mean())


def test_targets_are_the_sharpened_posterior():
    logits, labels = torch.tensor([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]]).log(), torch.tensor([0, 1])

    def targets(sharpening, in_sequences):
        return maths.position_targets(logits, labels, T, SMALL, torch.tensor(sharpening), in_sequences)

    close(targets(0.0, True), [normalised(0.09, 0.35, 0.04), normalised(0.05, 0.12, 0.04)])
    overruled = normalised(1, (0.35 / 0.09) ** 2, 0.04 / 0.09)
    close(targets(1.0, True), [overruled, normalised(0.25 * 0.1, 0.09 * 0.4, 0.04 * 0.2)])
    close(targets(1.0, False), [overruled, normalised(0.05**2, 0.12**2, 0.04**2)])


@pytest.mark.parametrize(
    ("confusion", "expected"),
    [
        # Half of the small class is unmarked, and its F1 is 2/3.
        ([[900, 0], [50, 50]], [[1, 0], [1 / 3, 2 / 3]]),
        # Nine tenths are, and its F1 is 0.18.
        ([[900, 0], [90, 10]], [[1, 0], [0.75, 0.25]]),
        # The small class is not learned, so its label stands.
        ([[950, 46], [0, 4]], [[1, 0], [0, 1]]),
        # The label is so rare that the background's few doubts would explain all of it, and only 0.6 may be.
        ([[950, 35], [0, 15]], [[1 - 0.006 / 0.99 * 1900 / 1935, 0.006 / 0.99 * 1900 / 1935], [0, 1]]),
    ],
)
def test_the_working_transition_is_limited(confusion, expected):
    shares = torch.tensor([0.99, 0.01])
    close(maths.working_transition(torch.tensor(confusion).float(), shares), expected)


def test_the_true_shares_are_found_from_those_of_the_labels():
    true = torch.tensor([0.7, 0.2, 0.1])
    noise = maths.from_transition(T, true @ T)
    close(noise.shares, true, 1e-3)
    assert noise.rate == pytest.approx(0.07 + 0.12 + 0.04, abs=1e-3)
    assert noise.missing_rate(0) == pytest.approx((0.1 + 0.02) / 0.3, abs=1e-3)
    close(noise.wrong_shares(), [0.12 / 0.75, 0.09 / 0.17, 0.02 / 0.08], 1e-2)


def test_the_interval_allows_for_mistakes_that_come_together():
    generator, covered = torch.Generator().manual_seed(0), 0
    for _ in range(200):
        sizes = torch.randint(5, 40, (50,), generator=generator).double()
        low, high = clustered_interval(sizes * 0.4 * (torch.rand(50, generator=generator) < 0.25), sizes)
        covered += low <= 0.1 <= high
        assert high - low < 0.16
    assert covered >= 186
    assert clustered_interval(torch.zeros(50), torch.full((50,), 20.0)) == pytest.approx((0, 0.0711), abs=1e-4)


@pytest.mark.parametrize("shape", [(64, 25), (64, 5, 5)])
def test_what_was_left_unmarked_is_learned(shape):
    x, true = draw(shape)
    robust, y = ln.RobustTrainingCallback(), unmarked(true, 0.6)
    plain, ours = (fit(Module(hidden=16, optimizer=adam), x, y, *own, epochs=12) for own in ([], [robust]))
    assert recall(plain) < 0.3
    assert recall(ours) > 0.9
    assert robust.missing_rate == pytest.approx(0.6, abs=0.08)
    assert robust.estimate.interval[0] < (y != true).float().mean() < robust.estimate.interval[1]


def test_a_class_that_overlaps_the_background_does_not_run_away():
    (x, y), (fresh, true) = (draw((96, 6, 6), seed, (9, 1), 0.8) for seed in (0, 1))
    module = fit(Module(outputs=2, hidden=32, optimizer=adam), x, y, ln.RobustTrainingCallback(), epochs=15)
    assert (module(fresh).argmax(-1) == true).float().mean() > 0.8


def test_a_given_rate_is_trained_by():
    x, true = draw((64, 25))
    robust = ln.RobustTrainingCallback(missing_rate=[0, 0.9, 0.85])
    assert recall(fit(Module(hidden=16, optimizer=adam), x, unmarked(true, 0.88), robust, epochs=12)) > 0.85
    close(robust.estimate.transition[1:, 0], [0.9, 0.85])


def test_a_class_gets_no_more_of_the_background_than_its_rate_allows():
    x, true = draw((64, 40), shares=(8, 1), distance=3.0)
    # As by a short dictionary: only the plainest tenth is marked, so the network is soon sure of those.
    y, robust = true * (x[..., 1] > 4.3), ln.RobustTrainingCallback(missing_rate=0.9)
    module = fit(Module(outputs=2, hidden=32, optimizer=adam), x, y, robust, epochs=20)
    assert module(x).argmax(-1).float().mean() < 0.3
    lowered = maths.within_shares(T, torch.tensor([[80, 0, 0], [16, 4, 0], [1, 0, 4]]), T[:, 0], ~SMALL)
    close(lowered, [[0.9, 0.1, 0], [0.5 * 8 / 20, 0.4, 0.1], [0.2, 0.2, 0.6]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"missing_rate": 40}, "For 40%, pass 0.4"),
        ({"missing_rate": [0.1, 0.2]}, "each of the 3 classes"),
        ({"background": 3}, "not one of the 3 classes"),
        ({"background": "O"}, "class_names="),
        ({"verified": {0: 1}}, "list of its true tags"),
        ({"verified": {0: [0, 1, 7, 0]}}, "the label 7"),
        ({"verified": {0: ["O"] * 4}}, "the tag 'O'"),
        ({"verified": {99: [0] * 4}}, "has row 99"),
        ({"verified": {0: [[0] * 4] * 2}}, "have 2 dimensions"),
        ({"verified": {0: [0] * 5}}, "row 0 has 5 and 4"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(Module(), *draw((16, 4)), ln.RobustTrainingCallback(**arguments))


def test_a_given_rate_needs_a_background():
    with pytest.raises(ValueError, match="Pass its number as background="):
        fit(Module(), *draw((16, 9), shares=(1, 1, 1)), ln.RobustTrainingCallback(missing_rate=0.3))


class Watched(ln.RobustTrainingCallback):
    """Keeps each example's latest given labels, targets and weights."""

    def observe(self, step):
        super().observe(step)
        weights = torch.ones_like(step.labels) if self.weight(step) is None else self.weight(step)
        grids = [step.positions.grid(own) for own in (step.labels, self.target(step), weights)]
        vars(self).setdefault("last", {}).update(
            zip(step.positions.ids.tolist(), zip(*grids, strict=True), strict=True)
        )


@pytest.mark.parametrize("form", ["names", "array", "list"])
def test_checked_sentences_are_trained_on_and_counted(form):
    x, true = draw((32, 12))
    y, names = unmarked(true, 0.5), ["O", "PER", "LOC"]
    # Word pieces, which have no label.
    y[:, 2::3] = true[:, 2::3] = -100
    verified = {
        "names": {row: [names[own] for own in true[row] if own >= 0] for row in range(10)},
        "array": true.where(torch.arange(32)[:, None] < 10, -100).numpy(),
        "list": [own.tolist() if row < 10 else None for row, own in enumerate(true)],
    }[form]
    robust, audit = Watched(verified=verified, reviewed={20: true[20]}), ln.LabelAuditCallback(class_names=names)
    fit(Module(), x, y, robust, audit)
    for row in (3, 20):
        _, targets, weights = (own[true[row] >= 0] for own in robust.last[row])
        assert torch.equal(targets, F.one_hot(true[row][true[row] >= 0], 3).float())
        assert weights.tolist() == [8] * 8
    result, wrong = audit.result, (y != true)[:10]
    assert (result.num_verified, result.caveat) == (10, None)
    assert result.noise_rate == robust.estimate.rate == pytest.approx(wrong.sum() / 80)
    missing, row = wrong.sum() / (true[:10] > 0).sum(), int(wrong.any(1).nonzero()[0])
    assert result.missing_rate == pytest.approx(float(missing))
    assert result.scores[:10].tolist() == wrong.any(1).float().tolist()
    assert result.positions(row).suggested.tolist() == true[row][true[row] >= 0].tolist()
    # A reviewed example stays in the draw, or the rest would not be a random sample.
    assert sorted(result.sample(len(y))) == list(range(10, len(y)))
    shuffled = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)).tolist()
    assert result.sample(5) != [row for row in shuffled if row >= 10][:5]
    own = (wrong & (true[:10] == 1)).sum(), (true[:10] == 1).sum()
    tracker = robust._positions.tracker
    close(1 - tracker.transition[1, 1:].sum(), (own[0] + 20 * missing) / (own[1] + 20))


def augmented(change):
    def collate(rows):
        return tuple(torch.stack(own) for own in zip(*(change(x, y) for x, y in rows), strict=True))

    return collate


def test_checked_masks_follow_flips():
    def flip(x, y):
        axes = [axis for axis in (0, 1) if torch.rand(()) < 0.5]
        return x.flip(axes), y.flip(axes)

    x, true = draw((24, 7, 6), shares=(3, 1, 1))
    y = unmarked(true, 0.4)
    robust = Watched(verified={row: true[row].numpy().astype(np.uint8) for row in range(8)})
    fit(Module(), x, y, robust, collate=augmented(flip))
    assert robust.estimate.rate == pytest.approx(float((y != true)[:8].float().mean()))
    for row in range(8):
        given, targets, _ = robust.last[row]
        (axes,) = (own for own in ([], [0], [1], [0, 1]) if torch.equal(y[row].flip(own), given))
        assert torch.equal(targets.argmax(-1), true[row].flip(axes))


def test_checked_masks_are_only_compared_by_area_under_crops():
    def shift(x, y):
        by = int(torch.randint(1, 4, ()))
        return torch.cat([x[by:], x[-by:]]), torch.cat([y[by:], y[-by:]])

    x, true = draw((24, 20, 20))
    robust = Watched(verified={row: true[row] for row in range(12)})
    with pytest.warns(UserWarning, match="only the classes' areas are compared"):
        fit(Module(), x, unmarked(true, 0.6), robust, collate=augmented(shift))
    assert all(weights.max() == 1 for *_, weights in robust.last.values())
    assert robust.missing_rate == pytest.approx(0.6, abs=0.05)
    assert "areas" in robust.estimate.caveat


def lesions(count=24):
    """A square in each picture, away from the edges. The first third of the masks miss it."""
    true = torch.zeros(count, 12, 12, dtype=torch.long)
    for row in range(count):
        true[row, 2 + row % 3 : 5 + row % 3, 2 + row % 2 : 6 + row % 2] = 1
    y = true * (torch.arange(count) >= count // 3)[:, None, None]
    return 0.3 * torch.randn(*true.shape, 6) + 3 * F.one_hot(true, 6), y, true


@pytest.mark.parametrize("flips", [False, True])
def test_an_empty_mask_is_counted_though_it_shows_no_flip(flips):
    x, y, true = lesions()
    robust, audit = Watched(verified=true), ln.LabelAuditCallback()
    flip = augmented(lambda x, y: (x.flip(0), y.flip(0)) if flips and torch.rand(()) < 0.5 else (x, y))
    fit(Module(outputs=2), x, y, robust, audit, collate=flip)
    assert audit.result.missing_rate == pytest.approx(1 / 3)
    assert audit.result.flagged.tolist() == [row < 8 for row in range(24)]
    # Under flips it is unknown where the square lies, so those pixels are not trained on as checked.
    assert robust.last[0][2][true[0] == 1].unique().tolist() == [1 if flips else 8]


def test_checked_masks_are_not_laid_over_shifted_pictures():
    def shift(x, y):
        by = int(torch.randint(-1, 2, ()))
        return x.roll(by, 0), y.roll(by, 0)

    x, _, true = lesions()
    with pytest.warns(UserWarning, match="cropped, shifted"):
        fit(Module(outputs=2), x, true, robust := Watched(verified=true), collate=augmented(shift))
    assert all(weights.max() == 1 for *_, weights in robust.last.values())


@pytest.mark.parametrize("numbers", [(0, 2, 1), (1, 0, 2)])
def test_misnumbered_checked_labels_are_pointed_out(numbers):
    x, true = draw((32, 12))
    robust = ln.RobustTrainingCallback(verified=torch.tensor(numbers)[true])
    with pytest.warns(UserWarning, match="numbered or named otherwise"):
        fit(Module(), x, unmarked(true, 0.3), robust)
    assert "numbered" in robust.estimate.caveat


def test_checked_masks_of_0_and_255_are_refused():
    x, y, true = lesions()
    with pytest.raises(ValueError, match="mask // 255"):
        fit(Module(outputs=2), x, y, ln.LabelAuditCallback(verified=255 * true))


def test_sentences_that_the_collate_function_sorts_are_refused_and_random_windows_are_not():
    def window(x, y):
        start = int(torch.randint(5, ()))
        return x[start : start + 15], y[start : start + 15]

    x, y = draw((32, 20))
    fit(Module(), x, y, ln.LabelAuditCallback(), collate=augmented(window))
    x, y = ([own[: 10 + row % 9] for row, own in enumerate(side)] for side in (x, y))
    with pytest.raises(ValueError, match="as when a collate function sorts them"):
        fit(
            Module(),
            x,
            y,
            ln.LabelAuditCallback(),
            collate=lambda rows: padded(sorted(rows, key=lambda own: len(own[1]))),
        )


@pytest.mark.parametrize("moves", [False, True])
def test_a_visits_score_and_doubts_are_as_worked_by_hand(moves):
    # The labels' shares are 0.8 and 0.2, so balancing doubles the odds of class 1.
    odds = [[9.0] * 5, [0.5, 4.5, 0.5, 0.5, 0.5], [0.5, 1.5, 0.5, 0.5, 0.5]]

    def step(m, x, y):
        logits = F.pad(torch.tensor(odds[m.current_epoch]).log()[None, :, None], (1, 0)) + 0 * m(x)
        return F.cross_entropy(logits.mT, y.roll(m.current_epoch) if moves else y)

    audit = ln.LabelAuditCallback()
    fit(Module(step, 2), torch.ones(1, 5, 6), torch.tensor([[0, 0, 1, 0, 0]]), audit)
    score = sum(math.log1p(4 * 0.5**8 + doubt**8) for doubt in (0.9, 0.75)) / 2
    close(audit.result.scores, [score / (1 + score)])
    close(audit.result.positions(0).scores[1], 0.75 if moves else 0.8, 0.004)


@pytest.mark.slow
def test_a_long_fit_does_not_wear_the_audit_away():
    x, true = draw((32, 10), width=40, distance=5.0)
    y = true.where(torch.arange(32)[:, None] >= 8, unmarked(true, 0.8))
    results = []
    for epochs in (25, 40):
        fit(Module(width=40, hidden=64, optimizer=adam), x, y, audit := ln.LabelAuditCallback(), epochs=epochs)
        results.append(audit.result)
    assert torch.equal(results[0].scores, results[1].scores)
    wrong, flagged = y != true, torch.stack([results[1].positions(row).flagged for row in range(32)])
    assert (flagged & wrong).sum() >= 0.6 * wrong.sum()
    assert wrong.any(1)[results[1].ranking[:5]].sum() >= 4
    assert results[1].noise_interval[0] <= wrong.float().mean() <= results[1].noise_interval[1]


@pytest.mark.parametrize("shape", [(12, 14), (5, 12, 14)])
def test_a_dropped_object_is_found_under_flips(shape):
    true = torch.zeros(24, *shape, dtype=torch.long)
    (true if len(shape) == 2 else true[:, 3])[:, 1:6, 2:7] = 1
    x, y = 0.3 * torch.randn(*true.shape, 6) + 3 * F.one_hot(true, 6), true.clone()
    y[:3] = 0
    flip = augmented(lambda x, y: (x.flip(-2), y.flip(-1)) if torch.rand(()) < 0.5 else (x, y))
    fit(Module(outputs=2, optimizer=adam), x, y, audit := ln.LabelAuditCallback(), collate=flip, epochs=12, size=4)
    assert audit.result.flagged.nonzero()[:, 0].tolist() == [0, 1, 2]
    view, where = audit.result.positions(0), true[0] if len(shape) == 2 else true[0, 3]
    assert any(torch.equal(view.suggested, own) for own in (where, where.flip(-1)))
    assert view.offset == 3 * (len(shape) == 3)
    assert audit.result.to_frame()["where"][0] == "0 to 1: 14.9%"


def test_a_long_sentence_keeps_the_part_that_is_disputed():
    x, true = draw((6, 1500), distance=8.0)
    y, place = true.clone(), int((true[0, 1400:] > 0).nonzero()[0]) + 1400
    y[0, place] = 0
    fit(Module(optimizer=adam), x, y, audit := ln.LabelAuditCallback(), epochs=8, size=1)
    view = audit.result.positions(0)
    assert (len(view.labels), view.length, view.offset) == (1024, 1500, 476)
    assert view.places[view.scores.argmax()] == place


@pytest.mark.slow
def test_the_state_of_many_large_masks_is_bounded():
    class Many(list):
        def __len__(self):
            return 100_000

        def __getitem__(self, row):
            return torch.zeros(3, 512, 512), torch.zeros(512, 512, dtype=torch.long)

    module, audit = Module(lambda m, x, y: F.cross_entropy(m.conv(x), y)), ln.LabelAuditCallback()
    module.conv = nn.Conv2d(3, 3, 1)
    trainer(audit, max_epochs=1, limit_train_batches=1).fit(module, DataLoader(Many()))
    assert sum(own.nbytes for own in tree_leaves(audit.state_dict()) if torch.is_tensor(own)) < 0.6 * 2**30
    assert most_positions(100_000, 1000, False) * 8 * 100_000 < 2**30


def test_each_label_loses_its_own_share_of_large_losses():
    labels, losses = torch.tensor([0] * 8 + [1] * 4), torch.tensor([*range(1, 9), 20, 12, 16, 9]).float()
    step = ln.Step(torch.zeros(12, 2), labels, torch.arange(12) > 0)
    (kept,) = small_loss_by_label(step, losses[None], torch.tensor([0.3, 0.25]))
    assert (~kept).nonzero()[:, 0].tolist() == [0, 6, 7, 8]


@pytest.mark.parametrize("method", [ln.SelfPacedCallback, ln.CoTeachingModule])
def test_selection_drops_from_the_label_that_is_wrong(method):
    class Kept(ln.ObjectiveCallback):
        def end_step(self, run):
            log = own._selections if method is ln.SelfPacedCallback else own.selections
            masks, labels = log._counts._pending[-1][:2] if log._counts._pending else (None, None)
            if masks is not None and run.epoch == 11:
                vars(self).setdefault("marked", []).append(masks[labels > 0].float().mean())

    x, true = draw((64, 25))
    y, kept, networks = unmarked(true, 0.5), Kept(), [Module(hidden=16, optimizer=adam, seed=seed) for seed in (0, 1)]
    rate = float((y != true).float().mean())
    if method is ln.SelfPacedCallback:
        module = fit(networks[0], x, y, own := method(noise_rate=rate), kept, epochs=12)
    else:
        networks = [nn.Sequential(network.body, network.head) for network in networks]
        module = fit(own := method(*networks, 3, noise_rate=rate, optimizer=adam), x, y, kept, epochs=12)
    assert recall(module) > 0.8
    assert sum(kept.marked) / len(kept.marked) > 0.95


def test_loss_correction_estimates_what_is_left_unmarked():
    x, true = draw((64, 25))
    correction = ln.LossCorrectionCallback()
    assert recall(fit(Module(hidden=16, optimizer=adam), x, unmarked(true, 0.6), correction, epochs=15)) > 0.85
    close(correction.transition_matrix[:, 0], [1, 0.6, 0.6], 0.12)


def test_a_robust_loss_that_loses_a_small_class_says_so():
    x, y = draw((32, 40), shares=(30, 1, 1), distance=2.0)
    with pytest.warns(UserWarning, match="hardly ever predicts class 1,.*warmup_epochs"):
        fit(Module(), x, y, ln.RobustLossCallback(MAELoss()), epochs=6)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*hardly ever")
        fit(Module(optimizer=adam), *draw((32, 40)), ln.RobustLossCallback(MAELoss(), warmup_epochs=8), epochs=10)


@pytest.mark.slow
def test_two_ranks_give_the_audit_of_one_though_their_batches_differ_in_length():
    def audited(**flags):
        x, true = draw((21, 9))
        rows = [(x[row, : 2 + row % 8].double(), unmarked(true, 0.4)[row, : 2 + row % 8]) for row in range(21)]
        audit = ln.LabelAuditCallback(verified={row: true[row, : 2 + row % 8] for row in range(6)})
        fitter = trainer(audit, ln.RobustTrainingCallback(), max_epochs=4, **flags)
        sampler = DistributedSampler(rows, fitter.world_size, fitter.global_rank)
        fitter.fit(
            Module(flattened).double(), DataLoader(rows, 4 // fitter.world_size, sampler=sampler, collate_fn=padded)
        )
        result = audit.result
        return result.scores, result.noise_interval, torch.cat([result.positions(row).scores for row in range(21)])

    alone = audited()
    for shared in on_each_rank(lambda: audited(devices=2, strategy="ddp")):
        torch.testing.assert_close(shared, alone, atol=5e-3, rtol=0)
