"""The consensus and the annotators' record, with no training."""

import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from crowds import crowd, rules, wrong
from helpers import close

import lightning_noisy as ln
from lightning_noisy.posterior import _annotators

MIXED = [0.95, 0.9, 0.5, 0.3, 0.2, 0.0]
NARROW = [(0, [0.4, 0.02, 0.02]), (1, [0.02, 0.4, 0.02]), (2, [0.02, 0.02, 0.4])]
BROAD = [*NARROW, (0, [0.8, 0.7, 0.7])]


def errors(data, **options):
    return wrong(data, ln.aggregate_labels(data.answers, **options).consensus)


def true_accuracy(data):
    answers = data.answers
    return (answers.label == data.true.numpy()[answers.task]).groupby(answers.worker).mean()


def test_the_majority_gives_each_class_its_share_of_the_votes():
    result = ln.aggregate_labels([[0, 0, 1, 2], [1, None, None, None], [2, 2, 2, 0]], method="majority")
    assert result.consensus.tolist() == result.labels.tolist() == [0, 1, 2]
    close(result.probs, [[0.5, 0.25, 0.25], [0, 1, 0], [0.25, 0, 0.75]], 1e-3)


def test_dawid_skene_is_the_fixed_point_of_its_two_steps():
    data = crowd(MIXED)
    probs = ln.aggregate_labels(data.answers, method="dawid-skene").probs.double()
    task, worker, label = torch.tensor(data.answers.to_numpy()).T
    counts = torch.zeros(6, 3, 3).double().index_put_([worker, label], probs[task], accumulate=True) + 1e-6
    logs = (counts / counts.sum(1, keepdim=True)).log()[worker, label]
    close(probs.mean(0).log().repeat(400, 1).index_add(0, task, logs).softmax(1), probs, 0.01)


@pytest.mark.parametrize("most", [1 << 22, 0], ids=["matrices", "accuracies"])
def test_reliable_annotators_outvote_the_others(most, monkeypatch):
    monkeypatch.setattr(_annotators, "_MOST_MATRICES", most)
    data = crowd(MIXED)
    result = ln.aggregate_labels(data.answers)
    assert wrong(data, result.consensus) < wrong(data, result.labels) - 0.08
    assert result.noise_interval[0] < wrong(data, result.labels) < result.noise_interval[1]
    assert abs(1 - result.confidence.mean() - wrong(data, result.consensus)) < 0.1
    assert result.flagged[result.consensus != result.labels].all()
    assert true_accuracy(data).between(result.workers.low, result.workers.high).all()
    close(result.workers.accuracy.to_numpy(copy=True), true_accuracy(data).to_numpy(copy=True), 0.09)


def test_an_annotator_who_always_swaps_two_classes_is_read_the_other_way():
    data = crowd([0.6, 0.6, 0.6, lambda true: [1, 0, 2][true]], each=4)
    result = ln.aggregate_labels(data.answers)
    assert wrong(data, result.consensus) < 0.03
    assert {own[:6] for own in result.workers.confusions[3].split("; ")} == {"0 as 1", "1 as 0"}


def test_annotators_with_few_answers_are_pulled_toward_the_crowd():
    data = crowd(np.linspace(0.4, 0.9, 600), size=600, classes=4)
    assert errors(data) < errors(data, method="majority") + 0.015 < errors(data, method="dawid-skene") - 0.05
    result = ln.aggregate_labels(data.answers)
    assert result.workers.accuracy.std() < true_accuracy(data).std() / 2
    assert -result.probs[range(600), data.true].log().mean() < 0.4


@pytest.mark.parametrize("shares", [[0.95, 0.05], [0.7, 0.2, 0.08, 0.02]])
def test_rare_classes_stay_rare(shares):
    data = crowd(np.linspace(0.3, 0.9, 12), size=800, classes=len(shares), shares=shares, apart=1.5)
    assert errors(data, features=data.x) < errors(data) + 0.005 < errors(data, method="majority") - 0.01


def test_many_answers_count_for_less_than_independent_ones():
    table = crowd([0.8] * 20, size=100, each=20).answers
    # With a tenth of the answers against it, an item's odds would be past 1e12.
    assert ln.aggregate_labels(table).probs.log().amin(1).mean() > -32


def test_spammers_are_named_and_honest_annotators_are_not():
    data = crowd([0.9, 0.8, 0.7, 0.6, 0.8, 0.0, lambda _: 2, lambda true: (true + 1) % 3], each=5)
    assert ln.aggregate_labels(data.answers).workers.verdict.tolist() == [*[""] * 5, "random", "constant", "contrary"]


def test_an_annotator_given_only_one_class_is_not_constant():
    data = crowd([0.9, 0.9, 0.9, 1.0], each=4)
    answers = data.answers.query("worker < 3 or label == 1")
    assert ln.aggregate_labels(answers).workers.verdict.tolist() == [""] * 4


def test_features_and_probabilities_settle_what_the_answers_leave_open():
    data = crowd([0.5] * 6, each=2)
    assert errors(data, features=data.x) < 0.06
    assert errors(data, probs=data.x[:, :3].softmax(1)) < 0.06 < 0.25 < errors(data)


@pytest.mark.filterwarnings("ignore:The predictions match")
def test_features_that_say_nothing_change_next_to_nothing():
    data = crowd(MIXED, apart=0)
    result = ln.aggregate_labels(data.answers, features=data.x)
    assert wrong(data, result.consensus) < errors(data) + 0.02
    assert "no better than chance" in result.caveat


def test_the_prior_does_not_starve_a_class_that_the_crowd_overlooks():
    rng = np.random.default_rng(0)
    careless = lambda true: 1 if true == 0 and rng.random() < 0.55 else true if rng.random() < 0.6 else rng.integers(8)  # noqa: E731
    data = crowd([careless] * 6, size=800, classes=8)
    found = ln.aggregate_labels(data.answers, features=data.x).consensus
    assert (found[data.true == 0] == 0).float().mean() > 0.75


def test_single_answers_alone_are_returned_with_no_claim():
    data = crowd([0.9, 0.5], each=1)
    result = ln.aggregate_labels(data.answers)
    assert result.consensus.tolist() == data.answers.label.tolist()
    assert "second answer" in result.caveat
    assert result.noise_interval == (0, 1)
    assert result.workers.accuracy.isna().all()
    assert not result.flagged.any()


def test_single_answers_are_judged_by_features():
    data = crowd([0.9, 0.9, 0.8, 0.0], size=600, each=1)
    result = ln.aggregate_labels(data.answers, features=data.x)
    assert result.workers.verdict.tolist() == ["", "", "", "random"]
    assert wrong(data, result.consensus) < 0.05 < 0.2 < wrong(data, result.labels)


def test_weak_features_do_not_overrule_single_answers_that_are_right():
    data = crowd([1.0, 1.0], size=900, each=1, apart=1.0)
    assert errors(data, features=data.x) < 0.005


def test_the_rows_to_ask_about_are_the_unanswered_and_then_the_doubtful():
    data = crowd(MIXED)
    result = ln.aggregate_labels(data.answers.query("task != 7"), reviewed={3: int(data.true[3])})
    first, *rest = result.next_to_ask(41)
    assert (first, int(result.consensus[7]), int(result.num_answers[7])) == (7, -100, 0)
    assert (result.consensus != data.true)[rest].float().mean() > 3 * wrong(data, result.consensus)
    assert 3 not in result.next_to_ask(400)


def test_checked_labels_unmask_a_crowd_that_is_mostly_wrong():
    shifted = lambda true: [1, 0, 2][true]  # noqa: E731
    data = crowd([0.9, shifted, shifted], each=3)
    verified = {row: int(data.true[row]) for row in range(0, 400, 5)}
    result = ln.aggregate_labels(data.answers, verified=verified)
    assert result.noise_interval[0] < wrong(data, result.labels) < result.noise_interval[1]
    assert result.consensus[::5].tolist() == result.probs[::5].argmax(1).tolist() == list(verified.values())
    assert wrong(data, result.consensus) < 0.1 < 0.6 < errors(data)
    assert result.workers.accuracy.idxmax() == 0


def test_verified_rows_measure_the_consensus():
    data = crowd(MIXED)
    result = ln.aggregate_labels(data.answers, verified={row: int(data.true[row]) for row in range(100)})
    low, high = result.consensus_accuracy_interval
    assert low < 1 - errors(data) < high < low + 0.2


def aggregated(votes, copied):
    """A copy of the third rule makes the rules depend on each other, and such rules have a model of their own."""
    return ln.aggregate_labels(np.c_[votes, votes[:, 2]] if copied else votes, rules=True)


@pytest.mark.parametrize("copied", [False, True])
def test_a_broad_rule_gives_way_to_narrow_ones(copied):
    data = rules(BROAD)
    result = aggregated(data.answers, copied)
    clash = torch.tensor((data.answers[:, 3] == 0) & (data.answers[:, 1] == 1) & (data.answers[:, [0, 2]] < 0).all(1))
    assert (result.consensus[clash] == 1).all()
    assert result.workers.accuracy.idxmin() == 3
    assert ((result.consensus == -100).numpy() == (data.answers < 0).all(1)).all()
    assert wrong(data, result.consensus) < wrong(data, aggregated(data.answers, False).labels) - 0.05


@pytest.mark.parametrize("copied", [False, True])
def test_a_rules_silence_counts_against_its_class(copied):
    data = rules([(0, [0.3, 0.1, 0.1]), (1, [0.01, 0.9, 0.01]), (2, [0.01, 0.01, 0.1])])
    alone = torch.tensor((data.answers == [0, -100, -100]).all(1))
    result = aggregated(data.answers, copied)
    # An unlabelled row has the classes' shares. Class 1's rule would nearly always have fired, and class 2's seldom.
    ratios = result.probs[alone] / result.probs[result.consensus < 0][0]
    assert (ratios[:, 1] < 0.93 * ratios[:, 2]).all()


def test_copies_of_a_rule_share_one_vote():
    data = rules([(0, [0.4, 0.1, 0.1]), (1, [0.02, 0.4, 0.02]), (1, [0.02, 0.4, 0.02]), (2, [0.02, 0.02, 0.4])])
    clash = torch.tensor((data.answers == [0, 1, 1, -100]).all(1))
    consensus = ln.aggregate_labels(data.answers[:, [0, 0, 0, 0, 1, 2, 3]], rules=True).consensus
    assert set(consensus[clash].tolist()) == {1}


@pytest.mark.parametrize("copied", [False, True])
def test_a_rule_that_the_others_contradict_loses_their_trust(copied):
    data = rules([*NARROW, *NARROW, (0, [0.0, 0.2, 0.2])])
    accuracy = aggregated(data.answers, copied).workers.accuracy
    assert accuracy[6] < 0.4 < 0.7 < accuracy[:6].min()


def test_a_class_with_few_rules_gets_the_share_that_their_votes_show():
    votes = np.full((3000, 13), -100)
    votes[:300, 0], votes[np.arange(300, 900), 1 + np.arange(600) % 12] = 0, 1 + np.arange(600) % 2
    # The last row has no vote, and so has the classes' shares. The rules' number would give the first 0.12.
    assert ln.aggregate_labels(votes, rules=True).probs[-1, 0] > 0.2


def drawn_rules(seed, choosing, firing):
    """Three classes of uneven sizes; rules that choose between them, and precise rules of one class, of any breadth."""
    rng = np.random.default_rng(seed)
    shares = rng.permutation([0.7, 0.2, 0.1])
    true, columns = rng.choice(3, 3000, p=shares), []
    for accuracy, coverage in rng.uniform([0.7, 0.2], [0.95, 0.9], (choosing, 2)):
        said = np.where(rng.random(3000) < accuracy, true, (true + rng.integers(1, 3, 3000)) % 3)
        columns.append(np.where(rng.random(3000) < coverage, said, -1))
    for own, recall in zip(np.arange(firing) % 3, rng.uniform(0.1, 0.7, firing), strict=True):
        fires = rng.random(3000) < np.where(true == own, recall, 0.15 * recall * shares[own] / (1 - shares[own]))
        columns.append(np.where(fires, own, -1))
    return np.stack(columns, 1), true


@pytest.mark.parametrize(("choosing", "firing"), [(5, 0), (2, 4), (0, 7)])
def test_the_consensus_of_rules_beats_their_majority_and_overturns_no_unanimous_row(choosing, firing):
    leads = []
    for seed in range(8):
        votes, true = drawn_rules(seed, choosing, firing)
        result, named = ln.aggregate_labels(votes, rules=True), (votes[..., None] == np.arange(3)).any(1)
        consensus, covered = result.consensus.numpy(), named.any(1)
        assert named[covered, consensus[covered]].all()
        leads.append((consensus == true)[covered].mean() - (result.labels.numpy() == true)[covered].mean())
    assert min(leads) > -0.01
    assert np.mean(leads) > 0.005


def test_rules_that_choose_and_depend_on_each_other_are_counted():
    votes = drawn_rules(0, 3, 0)[0][:, [0, 0, 1, 2]]
    result = ln.aggregate_labels(votes, rules=True)
    assert torch.equal(result.consensus, result.labels)


def test_a_narrower_version_of_a_rule_is_not_taken_for_an_independent_witness():
    votes = drawn_rules(0, 3, 3)[0]
    narrower = np.where(np.random.default_rng(0).random(3000) < 0.3, votes[:, 3], -1)
    result = ln.aggregate_labels(np.c_[votes, narrower], rules=True)
    assert torch.equal(result.consensus, result.labels)


def lead_over_the_majority(answers, true, **options):
    result = ln.aggregate_labels(answers, **options)
    covered, right = result.labels.numpy() >= 0, [own.numpy() == true for own in (result.consensus, result.labels)]
    assert torch.equal(result.probs.argmax(1)[covered], result.consensus[covered])
    return right[0][covered].mean() - right[1][covered].mean()


def test_a_class_does_not_win_the_ties_by_having_more_rules():
    data = rules([*[(0, [0.35, 0.2])] * 4, (1, [0.01, 0.3])], size=3000, classes=2)
    votes = np.c_[data.answers, data.answers[:, 0]]
    assert lead_over_the_majority(votes, data.true.numpy(), rules=True) > -0.01


def test_features_do_not_take_rows_from_a_broad_rule_that_is_right():
    rng = np.random.default_rng(0)
    true = rng.choice(4, 2000, p=[0.55, 0.15, 0.15, 0.15])
    fires = [(0, 0.8), *[(own, 0.3) for own in (1, 2, 3) for _ in range(3)]]
    votes = np.stack([np.where(rng.random(2000) < np.where(true == k, p, 0.004), k, -1) for k, p in fires], 1)
    features = rng.normal(size=(2000, 16)) + 1.5 * np.eye(16)[true]
    assert lead_over_the_majority(np.c_[votes, votes[:, 1]], true, features=features, rules=True) > -0.01


@pytest.mark.filterwarnings("ignore:The predictions match")
@pytest.mark.parametrize("with_features", [False, True])
def test_chance_patterns_in_a_small_crowd_do_not_overrule_the_majority(with_features):
    leads = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        true, lure = rng.integers(10, size=(2, 300, 1))
        guesses = np.where(rng.random((300, 5)) < 0.3, lure, rng.integers(10, size=(300, 5)))
        said = np.where(rng.random((300, 5)) < 0.55, true, guesses)
        features = rng.normal(size=(300, 16)) if with_features else None
        leads.append(lead_over_the_majority(said, true[:, 0], features=features))
    assert np.mean(leads) > -0.01


def test_two_annotators_who_guess_alike_do_not_win_the_ties_from_one_who_knows():
    rng = np.random.default_rng(0)
    true, lure = rng.integers(6, size=(2, 1000, 1))
    guesses = np.where(rng.random((1000, 2)) < 0.6, lure, rng.integers(6, size=(1000, 2)))
    assert lead_over_the_majority(np.c_[true, guesses], true[:, 0]) > -0.01


def test_workers_who_each_give_one_class_are_taken_for_rules():
    votes = rules(BROAD).answers
    with pytest.warns(UserWarning, match="taken for labelling rules"):
        close(ln.aggregate_labels(votes).probs, ln.aggregate_labels(votes, rules=True).probs)


def test_two_annotators_alone_are_not_told_apart():
    data = crowd([0.98, 0.4], each=2)
    result = ln.aggregate_labels(data.answers)
    assert "cannot be told apart" in result.caveat
    assert true_accuracy(data).between(result.workers.low, result.workers.high).all()


def test_checked_labels_narrow_a_rules_range():
    data = rules(BROAD)
    verified = {row: int(data.true[row]) for row in range(0, 900, 3)}
    before, after = (ln.aggregate_labels(data.answers, rules=True, verified=own).workers for own in (None, verified))
    assert (after.high - after.low < (before.high - before.low) * 0.6).all()
    assert after.low[3] < (data.true.numpy() == 0)[data.answers[:, 3] == 0].mean() < after.high[3]


@pytest.mark.slow
def test_memory_follows_the_answers_and_not_the_classes():
    rng, items, classes = np.random.default_rng(0), 70_000, 1000
    true, task = rng.integers(classes, size=items), np.arange(items).repeat(3)
    label = np.where(rng.random(len(task)) < 0.7, true[task], rng.integers(classes, size=len(task)))
    answers = pd.DataFrame({"task": task, "worker": np.arange(len(task)) % 10_000, "label": label})
    tracemalloc.start()
    result, peak = ln.aggregate_labels(answers), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < items * classes
    assert result.probs.is_sparse
    assert (
        result.probs.index_select(0, torch.arange(50)).to_dense().argmax(1).tolist() == result.consensus[:50].tolist()
    )
    assert (result.consensus.numpy() == true).mean() > 0.8


def test_the_table_and_the_report_hold_the_annotators_as_text(tmp_path):
    answers = crowd(MIXED).answers
    result = ln.aggregate_labels(answers.assign(worker=answers.worker.astype(str).replace("5", "<b>ed</b>")))
    result.to_html(tmp_path / "report.html")
    result.to_csv(tmp_path / "issues.csv")
    page, table = (tmp_path / "report.html").read_text(), pd.read_csv(tmp_path / "issues.csv").sort_values("index")
    assert "<b>ed</b>" not in page
    assert re.search(r'<small dir="auto">\d: \d; \d: ', page)
    assert page.index("&lt;b&gt;ed") < page.index("no better than guessing") < page.index("Worth another answer")
    assert table.consensus.tolist() == result.consensus.tolist()
