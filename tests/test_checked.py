"""verified= and reviewed=: reading them, what they say about the noise, and training on them."""

import copy
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import close, loader, trainer, weights
from scipy.stats import binom, binomtest, false_discovery_control
from scripts import clusters, planted, play, predicting
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.audit._precision import flag_at_precision
from lightning_noisy.networks import MLP
from lightning_noisy.noise import pair_flip_transition
from lightning_noisy.posterior._checked import Checked, estimate_share
from lightning_noisy.posterior._taught_probe import _ridge
from lightning_noisy.posterior._vetting import vet
from lightning_noisy.testing import CHECKS, Subject

NAMES = np.array(["ash", "beech", "cedar"])


@cache
def by_a_rule():
    """Six clusters in three classes. A rule gives one of them, a sixth of the rows, the wrong class."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        cluster = torch.arange(900) % 6
        return clusters(cluster), torch.where(cluster == 3, 1, cluster % 3), cluster % 3


def at_random(truth, count, seed=0):
    rows = torch.randperm(len(truth), generator=torch.Generator().manual_seed(seed))[:count]
    return dict(zip(rows.tolist(), truth[rows].tolist(), strict=True))


def out_of_sample(truth, error=0.15):
    guesses = torch.where(torch.rand(len(truth)) < error, (truth + 2) % 3, truth)
    return predicting(guesses, 0.6 + 0.39 * torch.rand(len(truth), 1))


@pytest.mark.parametrize(("wrong", "size"), [(0, 20), (7, 50), (100, 100)])
def test_with_no_guesses_the_interval_is_wilsons(wrong, size):
    expected = binomtest(wrong, size).proportion_ci(method="wilson")
    assert estimate_share(torch.arange(size) < wrong).interval == pytest.approx(tuple(expected), abs=1e-6)


def test_checking_every_row_leaves_no_doubt():
    assert estimate_share(torch.arange(50) < 10, torch.rand(50), 0.5, 50).interval == pytest.approx((0.2, 0.2))


@pytest.mark.parametrize(
    ("rate", "skill", "width"), [(0.3, 0.95, 0.7), (0.3, 0.5, 1), (0.3, 0.05, 1), (0.04, 0.99, 0.9)]
)
def test_the_interval_holds_the_truth_and_good_guesses_narrow_it(rate, skill, width):
    wrong = torch.rand(20_000) < rate
    guesses = torch.where(torch.rand(20_000) < skill, wrong, ~wrong).float()
    samples = torch.randint(20_000, (1000, 100))
    ours = torch.tensor(
        [estimate_share(wrong[rows], guesses[rows], float(guesses.mean())).interval for rows in samples]
    )
    plain = torch.tensor([estimate_share(wrong[rows]).interval for rows in samples])
    assert ((ours[:, 0] <= wrong.float().mean()) & (wrong.float().mean() <= ours[:, 1])).float().mean() > 0.93
    assert ours.diff().mean() <= width * plain.diff().mean()


def test_every_form_of_checked_labels_means_the_same():
    _inputs, given, truth = by_a_rule()
    chosen, probs = at_random(truth, 40), out_of_sample(truth)
    array = torch.full_like(truth, -100).index_put_((torch.tensor(list(chosen)),), torch.tensor(list(chosen.values())))
    sparse = pd.Series(chosen).reindex(range(900))
    forms = [
        chosen,
        pd.Series(chosen),
        array,
        array.numpy(),
        array.tolist(),
        sparse,
        sparse.astype("Int64"),
        sparse.to_numpy(),
    ]
    forms += [
        {str(row): label for row, label in chosen.items()},
        {row: truth[row] for row in torch.tensor(list(chosen))},
    ]
    audits = [ln.find_label_issues(given, probs, verified=form) for form in forms]
    audits += [ln.find_label_issues(NAMES[given], probs, verified={row: NAMES[label] for row, label in chosen.items()})]
    audits += [ln.find_label_issues(given + 1, probs, verified={row: label + 1 for row, label in chosen.items()})]
    for audit in audits:
        assert (audit.num_verified, audit.noise_interval) == (40, audits[0].noise_interval)
        assert torch.equal(audit.scores, audits[0].scores)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verified": {900: 0}}, "row 900.*0 to 899"),
        ({"verified": {-1: 0}}, "row -1"),
        ({"reviewed": {3: 3}}, "reviewed gives row 3 the label 3.*0 to 2"),
        ({"verified": {3: "oak"}}, "'oak'.*class_names"),
        ({"verified": {3: 0.5}}, "0.5, which is not a class"),
        ({"verified": {"a.png": 0}}, "'a.png'.*positions"),
        ({"verified": {3: [0, 1]}}, "one class for each row"),
        ({"verified": [3, 4, 5]}, "3 entries.*900 rows"),
        ({"verified": np.arange(900) < 5}, "is a mask"),
        ({"verified": "gold.csv"}, "must be"),
        ({"verified": pd.Series([0, 1], [4, 4])}, "both 0 and 1"),
        ({"verified": pd.Series(0, range(900)[::-1])}, "to_numpy"),
        ({"verified": {3: 0}, "reviewed": {3: 1}}, "different labels"),
    ],
)
def test_bad_checked_labels_are_named(options, message):
    _, given, truth = by_a_rule()
    with pytest.raises((TypeError, ValueError), match=message):
        ln.find_label_issues(given, out_of_sample(truth), **options)
    with pytest.raises((TypeError, ValueError), match=message):
        play(ln.RobustTrainingCallback(**options), [out_of_sample(truth)], given)


def slipped(slip):
    """Given labels, a model's probabilities, and 100 checked labels with a slip that people make."""
    truth = torch.randint(3, (1500,))
    given, chosen = truth.where(torch.rand(1500) > 0.25, (truth + 1) % 3), at_random(truth[:-1], 100)
    if slip == "mended in the data":
        given[list(chosen)] = truth[list(chosen)]
    chosen = {
        "off by one": {row + 1: label for row, label in chosen.items()},
        "misnumbered": {row: (label + 2) % 3 for row, label in chosen.items()},
        "only the mistakes": {row: label for row, label in chosen.items() if label != given[row]},
    }.get(slip, chosen)
    return given, out_of_sample(truth, 0.03), chosen


@pytest.mark.parametrize(
    ("slip", "kind", "message"),
    [
        ("off by one", "verified", "unrelated rows"),
        ("off by one", "reviewed", "unrelated rows"),
        ("misnumbered", "verified", "unrelated rows"),
        ("only the mistakes", "verified", "also those whose label was right"),
        ("mended in the data", "verified", "put the given ones back"),
    ],
)
def test_checked_labels_with_a_slip_are_named_and_spoil_neither_the_rate_nor_the_other_rows(slip, kind, message):
    given, probs, chosen = slipped(slip)
    blind, others = ln.find_label_issues(given, probs), torch.tensor(sorted({*range(1500)} - {*chosen}))
    with warnings.catch_warnings(record=True, action="always") as warned:
        found = ln.find_label_issues(given, probs, **{kind: chosen})
        play(
            [robust := ln.RobustTrainingCallback(**{kind: chosen}), own := ln.LabelAuditCallback()], [probs] * 4, given
        )
    assert sum(message in str(warning.message) for warning in warned) >= 2
    for audit in (found, own.result):
        assert (audit.caveat.count(message), audit.num_verified) == (1, 0)
        assert audit.noise_rate == pytest.approx(blind.noise_rate, abs=0.02)
        assert blind.flagged[others][audit.flagged[others]].float().mean() > 0.95
    assert message in robust.estimate.caveat
    if "unrelated" in message:
        assert robust.posterior.teaching.trust == 0
        assert torch.equal(found.scores[others], blind.scores[others])


@pytest.mark.parametrize(
    ("classes", "rate", "error", "size"), [(2, 0.35, 0.3, 20), (3, 0.02, 0.02, 100), (3, 0.5, 0.4, 30)]
)
def test_honest_samples_of_poor_labels_raise_hardly_any_alarm(classes, rate, error, size):
    truth = torch.randint(classes, (2000,))
    given, guess = (truth.where(torch.rand(2000) > share, (truth + 1) % classes) for share in (rate, error))
    chances, others = 0.02 + 0.9 * (guess != given), guess.where(guess != given, (given + 1) % classes)
    samples = (torch.randperm(2000)[:size].sort().values for _ in range(200))
    every = torch.ones(2000, dtype=torch.bool)
    assert sum(bool(vet(Checked(r, truth[r], every[r]), given, chances, others, every).warning) for r in samples) <= 4


def test_a_sample_finds_mistakes_that_follow_the_input():
    inputs, given, truth = by_a_rule()
    blind = ln.find_label_issues(given, features=inputs)
    assert blind.noise_rate < 0.02
    rows = blind.sample(100)
    audit, wrong = ln.find_label_issues(given, features=inputs, verified={r: truth[r] for r in rows}), given != truth
    assert audit.noise_interval[0] < 1 / 6 < audit.noise_interval[1]
    assert audit.flagged.sum() == round(900 * audit.noise_rate)
    assert wrong[audit.ranking[:150]].float().mean() > 0.95
    assert torch.equal(audit.suggested[audit.flagged & wrong], truth[audit.flagged & wrong])
    assert torch.equal(audit.scores[rows], wrong[rows].float())
    assert audit.transition_matrix[0, 1] == pytest.approx(0.5, abs=0.15)
    assert (audit.caveat, audit.accuracy) == (None, None)


def test_reviewed_rows_revise_the_ranking_and_give_no_confidence_interval():
    inputs, given, truth = by_a_rule()
    blind = ln.find_label_issues(given, features=inputs)
    audit = ln.find_label_issues(given, features=inputs, reviewed={r: truth[r] for r in blind.next_to_review(100)})
    assert (given != truth)[audit.ranking[:150]].float().mean() > 0.95
    assert (audit.num_verified, audit.precision) == (0, None)
    assert audit.noise_interval[0] == pytest.approx(int((audit.scores == 1).sum()) / 900)


@pytest.mark.slow
def test_the_intervals_of_precision_and_accuracy_hold_the_truth():
    truth, given = planted(pair_flip_transition(3, 0.3), 1500)
    probs, draws = out_of_sample(truth), []
    for seed in range(60):
        audit = ln.find_label_issues(given, probs, verified=(chosen := at_random(truth, 100, seed)))
        flagged = audit.flagged.index_fill(0, torch.tensor(list(chosen)), False)
        true = (given != truth)[flagged].float().mean(), (probs.argmax(1) == truth).float().mean()
        spans = audit.precision_interval, audit.accuracy_interval
        draws.append([(low <= own <= high, high - low) for own, (low, high) in zip(true, spans, strict=True)])
    held, widths = torch.tensor(draws).mean(0).T
    assert held.min() >= 0.9
    assert (widths < torch.tensor([0.42, 0.15])).all()


def test_the_ridge_scores_a_checked_row_without_it():
    points, targets, rows = torch.randn(30, 4), torch.randn(12, 3), torch.arange(12)
    changed = targets.index_fill(0, torch.tensor(5), 9.0)
    close(_ridge(points, rows, changed)[5], _ridge(points, rows, targets)[5], 1e-4)
    assert not torch.allclose(_ridge(points, rows, changed)[6], _ridge(points, rows, targets)[6])


def test_the_queues():
    truth, given = planted(pair_flip_transition(3, 0.3))
    unsure = torch.arange(900) % 7 == 0
    probs = torch.where(unsure[:, None], predicting(truth, 0.4), predicting(truth, 0.99))
    first = ln.find_label_issues(given.index_fill(0, torch.arange(10), -100), probs)
    assert first.sample(900)[:50] == first.sample(50) != first.sample(50, seed=1)
    assert sorted(first.sample(9999)) == list(range(10, 900))
    assert unsure[first.next_to_review(50)].float().mean() > 0.8
    verified, reviewed = ({row: truth[row] for row in rows} for rows in (first.sample(50), first.sample(100)[50:]))
    second = ln.find_label_issues(first.labels, probs, None, verified, reviewed)
    assert second.sample(100) == first.sample(150)[50:]
    assert not {*verified, *reviewed} & set(second.next_to_review(900))


def fit(inputs, labels, *callbacks, epochs=12):
    torch.manual_seed(0)
    module = ln.NoisyClassifier(MLP(6, 3, 32), 3, optimizer=lambda parameters: torch.optim.Adam(parameters, 0.01))
    trainer(*callbacks, max_epochs=epochs).fit(module, loader(TensorDataset(inputs, labels), 64))
    return module


def test_checked_labels_given_to_the_audit_teach_robust_training_a_rules_mistakes():
    inputs, given, truth = by_a_rule()
    robust, audit = ln.RobustTrainingCallback(), ln.LabelAuditCallback(verified=at_random(truth, 60))
    assert (fit(inputs, given, robust, audit)(inputs).argmax(1) == truth).float().mean() > 0.98
    for low, high in (robust.estimate.interval, audit.result.noise_interval):
        assert 0.05 < low < 1 / 6 < high
    assert audit.result.accuracy is None
    (loaded := ln.LabelAuditCallback()).load_state_dict(copy.deepcopy(audit.state_dict()))
    assert torch.equal(loaded.result.scores, audit.result.scores)


def test_an_audit_with_checked_labels_still_only_watches():
    inputs, given, truth = by_a_rule()
    audited = fit(inputs, given, ln.LabelAuditCallback(verified=at_random(truth, 60)), epochs=3)
    assert torch.equal(weights(audited), weights(fit(inputs, given, epochs=3)))


def test_verified_rows_of_clean_data_change_nothing():
    truth = torch.arange(900) % 3
    inputs = clusters(truth, 3.0)
    alone, checked = (fit(inputs, truth, ln.RobustTrainingCallback(verified=v)) for v in (None, at_random(truth, 100)))
    close(weights(checked), weights(alone), 1e-4)


def targets(options, labels, probs, inputs=None, epochs=6):
    """Each epoch's weighted targets, and the last one's logs."""
    played = play(ln.RobustTrainingCallback(average_weights=False, **options), [probs] * epochs, labels, inputs)
    return [epoch.gradient for epoch in played], played[-1].logs


def test_checked_rows_train_as_given_until_half_way_and_then_as_checked_with_more_weight():
    labels = torch.arange(900) % 3
    probs = predicting(labels, 0.9)
    gradients, logs = targets({"reviewed": {0: 1, 1: 1}}, labels, probs)
    close(gradients[2], probs - F.one_hot(labels))
    expected = probs - F.one_hot(labels)
    expected[0] = 20 * (probs[0] - torch.tensor([0, 1, 0]))
    close(gradients[3], expected)
    assert logs["robust/taught"] == 0


def test_a_single_epoch_trains_on_the_checked_labels():
    labels = torch.arange(900) % 3
    (gradient,), _ = targets({"verified": {0: 1}}, labels, predicting(labels, 0.9), epochs=1)
    assert gradient[0].argmin() == 1


def test_the_other_rows_train_on_what_the_checked_ones_teach():
    inputs, given, truth = by_a_rule()
    probs = predicting(given, 0.9)
    gradients, logs = targets({"verified": (chosen := at_random(truth, 100))}, given, probs, inputs)
    others = (given != truth).index_fill(0, torch.tensor(list(chosen)), False)
    assert logs["robust/taught"] == 1
    assert (gradients[-1][others].argmin(1) == 0).all()
    # Only the features tell them from the rows that rightly have their label.
    assert (probs - gradients[-1] * 10 / 9)[others, 0].mean() > 0.8


def test_with_no_features_checked_rows_still_teach_which_labels_stand_for_another_class():
    truth = torch.arange(1000) % 5
    given = torch.tensor([0, 2, 1, 4, 3])[truth].where(torch.arange(1000) % 15 < 10, truth)
    probs = 0.02 + 0.9 * F.one_hot(given).double()
    gradients, _ = targets({"verified": (chosen := at_random(truth, 200))}, given, probs)
    swapped = (given != truth).index_fill(0, torch.tensor(list(chosen)), False)
    assert torch.equal(gradients[-1].argmin(1)[swapped], truth[swapped])
    assert (probs - gradients[-1]).gather(1, truth[:, None])[swapped].mean() > 0.4


@pytest.mark.parametrize("listed", ["only the mistakes", "only one class"])
def test_a_review_chosen_by_its_answers_does_not_spoil_the_other_labels(listed):
    truth = torch.arange(1500) % 3
    given = torch.where(torch.rand(1500) < 0.08, (truth + 1) % 3, truth)
    inputs, probs = clusters(truth, 1.5), out_of_sample(truth, 0.35)
    rows = (given != truth if listed == "only the mistakes" else truth == 0).nonzero()[:100, 0]
    reviews = None, dict(zip(rows.tolist(), truth[rows], strict=True))
    blind, audit = (ln.find_label_issues(given, probs, inputs, reviewed=own) for own in reviews)
    others = (given == truth).index_fill(0, rows, False)
    assert (audit.scores[others] > 0.5).float().mean() < (blind.scores[others] > 0.5).float().mean() + 0.01


def test_the_evidence_is_not_revised_once_the_network_trains_on_checked_labels():
    truth, given = planted(pair_flip_transition(3, 0.3))
    robust = ln.RobustTrainingCallback(average_weights=False, verified=at_random(truth, 50))
    play([robust, audit := ln.LabelAuditCallback()], [predicting(truth, 0.4 + k / 20) for k in range(10)], given)
    assert 0 < robust.posterior.tracker.trusted_epoch == audit.tracker.trusted_epoch < 5


def test_a_fit_that_stops_before_the_checked_labels_are_used_says_so():
    inputs, given, _truth = by_a_rule()
    with pytest.warns(UserWarning, match="before RobustTrainingCallback began to train on the checked"):
        trainer(ln.RobustTrainingCallback(verified={0: 0}), _Stop(), max_epochs=20).fit(
            ln.NoisyClassifier(MLP(6, 3, 8), 3), loader(TensorDataset(inputs, given), 300)
        )


class _Stop(ln.ObjectiveCallback):
    def end_epoch(self, run):
        run.trainer.should_stop = True


def test_checked_rows_that_have_no_label_are_reported():
    labels = torch.arange(900) % 3
    with pytest.warns(UserWarning, match="1 of the checked rows have no given label"):
        targets({"reviewed": {0: 1, 1: 1}}, labels.index_fill(0, torch.tensor(0), -100), predicting(labels, 0.9))


def test_two_callbacks_must_agree_about_them():
    labels = torch.arange(900) % 3
    script = [predicting(labels, 0.9)]
    play(
        [ln.RobustTrainingCallback(verified={0: 1}), audit := ln.LabelAuditCallback(verified=pd.Series({0: 1}))],
        script,
        labels,
    )
    assert audit.result.num_verified == 1
    with pytest.raises(ValueError, match="different values of verified"):
        play([ln.RobustTrainingCallback(verified={0: 1}), ln.LabelAuditCallback(verified={0: 2})], script, labels)


@pytest.mark.slow
@pytest.mark.parametrize("row", ["resumes", "ranks_do_not_matter", "trainer_flags_work", "costs_little", "fits_in"])
@pytest.mark.filterwarnings("ignore:.*checked (rows|labels)")
def test_the_contract_holds_with_checked_labels(row):
    checked = {"verified": dict.fromkeys(range(0, 32, 2), 1), "reviewed": {1: 0, 3: 1}}
    CHECKS[row](Subject(ln.RobustTrainingCallback, checked))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 10, 20])
def test_the_interval_of_a_tiny_sample_holds_at_every_rate(size):
    low, high = np.array([estimate_share(torch.arange(size) < found).interval for found in range(size + 1)]).T
    rates = np.linspace(0.005, 0.995, 199)[:, None]
    held = (binom.pmf(np.arange(size + 1), size, rates) * ((low <= rates) & (rates <= high))).sum(1)
    assert held.min() > 0.92 and held.mean() > 0.95


@pytest.mark.parametrize("rate", [0.03, 0.3])
@pytest.mark.parametrize("kept", [(1, 0), (0, 1), (3, 0), (1, 2), (5, 0)])
def test_a_few_verified_rows_leave_a_good_audit_as_good(rate, kept):
    truth, wrong = torch.arange(1500) % 3, torch.rand(1500) < rate
    given, probs = (truth + wrong) % 3, out_of_sample(truth, 0.01)
    rows = torch.cat([group.nonzero()[:count, 0] for group, count in zip((~wrong, wrong), kept, strict=True)])
    blind, audit = (ln.find_label_issues(given, probs, verified=v) for v in (None, {r: truth[r] for r in rows}))
    assert audit.noise_rate == pytest.approx(blind.noise_rate, abs=0.02)
    assert audit.noise_interval[0] <= audit.noise_rate <= audit.noise_interval[1]
    assert audit.noise_interval[1] - audit.noise_interval[0] > 0.4
    assert (audit.flagged != blind.flagged).float().mean() < 0.02
    close(audit.transition_matrix, blind.transition_matrix.float(), 0.04)
    play([robust := ln.RobustTrainingCallback(verified={r: truth[r] for r in rows})], [probs] * 4, given)
    assert robust.estimate.rate == pytest.approx(rate, abs=0.04)


@pytest.mark.slow
def test_a_rate_that_is_far_off_yields_to_more_and_more_verified_rows():
    _, given, truth = by_a_rule()
    probs = predicting(given, 0.95)
    rates = [
        [ln.find_label_issues(given, probs, verified=at_random(truth, size, seed)).noise_rate for seed in range(12)]
        for size in (0, 10, 30, 100, 900)
    ]
    errors = (torch.tensor(rates) - 1 / 6).abs().mean(1)
    assert (errors.diff() < 0).all() and errors[3] < 0.04 and errors[4] < 1e-6


def test_flags_at_a_precision_are_benjamini_hochbergs():
    scores, rows = torch.rand(1000) * 0.99, torch.arange(100)
    scores[:100] = (rows < 40).float()
    checked, right = Checked(rows, rows * 0, torch.ones(100, dtype=torch.bool)), torch.rand(60) * 0.8
    p_values = (1 + (right >= scores[100:, None]).sum(1)) / 101
    for precision in (0.52, 0.71, 0.88):
        flagged = flag_at_precision(scores, scores >= 0, checked, right, precision)
        assert flagged[100:].tolist() == (false_discovery_control(p_values) <= 1 - precision).tolist()
        assert flagged[100:].any() and torch.equal(flagged[:100], rows < 40)
    with pytest.warns(UserWarning, match="100 verified rows cannot vouch"):
        assert flag_at_precision(scores, scores >= 0, checked, right, 0.999).sum() == 40
    with pytest.raises(ValueError, match="verified="):
        flag_at_precision(scores, scores >= 0, None, None, 0.9)
    with pytest.raises(ValueError, match="pass 0.9"):
        flag_at_precision(scores, scores >= 0, checked, right, 90)


@pytest.mark.slow
def test_flags_keep_a_stated_precision_on_average():
    truth, given = planted(pair_flip_transition(3, 0.3), 1500)
    probs, wrong, draws = out_of_sample(truth, 0.05), given != truth, []
    for seed in range(40):
        audit = ln.find_label_issues(given, probs, verified=(chosen := at_random(truth, 150, seed)))
        flagged = audit.flag(0.8).index_fill(0, torch.tensor(list(chosen)), False)
        draws.append([(flagged & ~wrong).sum() / flagged.sum().clamp_min(1), flagged[wrong].float().mean()])
    false, recall = torch.tensor(draws).mean(0)
    assert false < 0.21 and recall > 0.7


def test_a_checkpoints_audit_flags_at_a_stated_precision():
    truth, given = planted(pair_flip_transition(3, 0.3))
    play([audit := ln.LabelAuditCallback(verified=at_random(truth, 100))], [predicting(truth, 0.9)] * 2, given)
    (loaded := ln.LabelAuditCallback()).load_state_dict(copy.deepcopy(audit.state_dict()))
    assert torch.equal(loaded.result.flag(0.9), audit.result.flag(0.9))
    assert torch.equal(loaded.result.flag(0.9), given != truth)


def test_a_checked_label_of_minus_one_is_none_and_another_spelling_is_its_class():
    _, given, truth = by_a_rule()
    audit = ln.find_label_issues(NAMES[given], out_of_sample(truth), verified={0: "Ash", 1: -1, 2: "-1"})
    assert (audit.checked.rows.tolist(), audit.checked.labels.tolist()) == ([0], [0])
