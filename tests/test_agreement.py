"""The tests for chance agreement and for lost classes, and the alignment to class shares, which many parts share."""

import warnings

import pytest
import torch
from crowds import crowd
from sklearn.metrics import cohen_kappa_score

import lightning_noisy as ln
from lightning_noisy.estimation import Agreement, TopPredictions, lost_classes
from lightning_noisy.parts import TransitionEstimator
from lightning_noisy.parts._transition import Sample
from lightning_noisy.posterior._shares import bias_toward


def test_kappa_is_cohens():
    first, second = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2]), torch.tensor([0, 0, 1, 1, 2, 2, 2, 2])
    agreement = Agreement.of(first, second, 4)
    assert agreement == (6 / 8, (3 * 2 + 2 * 2 + 3 * 4) / 64, 8)
    assert agreement.kappa == pytest.approx(cohen_kappa_score(first, second))


def test_always_giving_the_commonest_class_is_at_chance_however_often_it_is_right():
    labels = (torch.arange(100) < 3).long()
    assert Agreement.of(torch.zeros_like(labels), labels, 2).is_at_chance()
    assert not Agreement.of(labels, labels, 2).is_at_chance()


def test_the_error_of_kappa_is_its_spread_between_unrelated_labellings():
    draws = torch.randint(3, (500, 2, 200), generator=torch.Generator().manual_seed(0))
    found = [Agreement.of(first, second, 3) for first, second in draws]
    assert torch.tensor([each.kappa for each in found]).std() == pytest.approx(found[0].kappa_error, rel=0.1)


def test_a_class_is_lost_under_a_tenth_of_its_labels_if_it_has_five():
    assert lost_classes(torch.tensor([3, 2, 0, 0]), torch.tensor([30, 30, 5, 4])) == [1, 2]
    assert lost_classes(torch.zeros(2), torch.tensor([30, 4]), factor=torch.inf) == [0]


def test_rows_with_no_prediction_count_in_neither_test():
    labels = torch.tensor([0, 1] * 10)
    top = TopPredictions.from_dense(torch.tensor([[0.9, 0.1]] * 20), labels).placed_at(torch.arange(20), 500)
    assert top.agreement(2) == (0.5, 0.5, 20)
    assert top.lost_classes(2) == [1]


def test_an_aligned_prior_gives_each_class_its_share():
    logits, wanted = torch.randn(100, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([70.0, 25, 5])
    bias = bias_toward(logits, wanted, torch.zeros(3), steps=15)
    torch.testing.assert_close((logits + bias).softmax(1).sum(0), wanted, atol=0.01, rtol=0)


def test_features_that_say_nothing_do_not_narrow_what_is_known_of_two_annotators():
    answers = crowd([0.9, 0.6], each=2).answers
    features = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
    alone = ln.aggregate_labels(answers)
    with warnings.catch_warnings(action="ignore"):
        beside = ln.aggregate_labels(answers, features=features)
    assert beside.workers[["low", "high"]].equals(alone.workers[["low", "high"]])


def test_dual_t_warns_once_of_a_class_with_no_anchor():
    probs = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 1, 0]])
    with pytest.warns(UserWarning, match="never predicted") as caught:
        TransitionEstimator("dual-t").estimate(Sample(probs, torch.arange(3), probs[:, :0]))
    assert len(caught) == 1
