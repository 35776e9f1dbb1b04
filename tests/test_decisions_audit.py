"""Each kind of evidence in the audit, shown on scripted predictions in which nothing else differs."""

import torch
from helpers import T, close
from scripts import clusters, memorising, planted, play, predicting

import lightning_noisy as ln

CLEAN, NOISY = planted(T)


def audit_of(probs, labels=NOISY, inputs=None):
    play(audit := ln.LabelAuditCallback(), probs, labels, inputs)
    return audit.result


def with_two_more(*epochs):
    """The audit when two examples labelled 1 are added, given their predictions in each epoch."""
    script = [
        torch.cat([predicting(CLEAN, 0.7 + epoch / 10), torch.tensor(added)]) for epoch, added in enumerate(epochs)
    ]
    return audit_of(script, torch.cat([NOISY, torch.tensor([1, 1])]))


def test_the_flags_are_the_labels_disputed_before_memorisation():
    result = audit_of(memorising(CLEAN, NOISY, 0.7, 25))
    assert torch.equal(result.flagged, NOISY != CLEAN)
    close(result.transition_matrix, T, 0.02)


def test_predictions_are_averaged_over_the_epochs():
    # In the last epoch alone the first would be disputed, and the second not.
    result = with_two_more([[0.01, 0.98, 0.01], [0.98, 0.01, 0.01]], [[0.5, 0.4, 0.1], [0.4, 0.5, 0.1]])
    assert result.flagged[-2:].tolist() == [False, True]


def test_the_margins_are_averaged_evenly():
    result = with_two_more([[0.6, 0.3, 0.1], [0.88, 0.02, 0.1]], [[0.6, 0.3, 0.1], [0.46, 0.44, 0.1]])
    close(result.margins[-2:], [-0.693147, (-3.784190 - 0.044452) / 2])


def test_of_two_equally_disputed_labels_the_one_that_the_noise_explains_is_more_suspect():
    # Class 0 is often labelled 1, and class 2 never is.
    scores = with_two_more([[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]]).scores
    assert scores[-2] > scores[-1] + 0.1


def test_a_network_cannot_hide_noise_that_the_probe_is_sure_of():
    # It grows surer throughout, as if learning, but from the second epoch on it has memorised half the wrong labels.
    half = NOISY.where(torch.arange(900) < 450, CLEAN)
    script = [predicting(torch.randint(3, (900,)), 0.34), *(predicting(half, sure) for sure in (0.7, 0.9, 0.99))]
    result = audit_of(script, inputs=clusters(CLEAN))
    close(result.noise_rate, (NOISY != CLEAN).float().mean(), 0.01)


def test_a_perfect_predictor_of_the_noisy_labels_still_shows_the_noise():
    result = audit_of([(0.999 * T + 0.001 / 3)[CLEAN]] * 2)
    close(result.noise_rate, (NOISY != CLEAN).float().mean(), 0.02)
    close(result.transition_matrix, T, 0.03)
    # Clean classes that overlap would give the very same predictions and labels, so none of it is certain.
    assert result.noise_interval[0] == 0
    assert result.caveat


def weak_predictions(size=3000):
    """Of clean labels in ten classes: about half are right, and some of the surest are wrong."""
    labels = torch.arange(size) % 10
    return (1.3 * torch.eye(10)[labels] + torch.randn(size, 10)).mul(1.3).softmax(1), labels


def test_the_steady_mistakes_of_a_weak_network_are_not_certain_noise():
    probs, labels = weak_predictions()
    for result in (audit_of([probs] * 6, labels), ln.find_label_issues(labels, probs)):
        assert result.noise_rate > 0.2
        assert result.noise_interval[0] == 0


def test_one_epoch_of_a_network_alone_comes_with_a_caveat():
    result = audit_of([predicting(CLEAN, 0.8)])
    assert result.noise_interval[0] == 0
    assert "One epoch" in result.caveat


def test_the_first_epoch_gives_way_to_the_second_however_loudly_it_protests():
    untrained = predicting((CLEAN + (torch.arange(900) < 400)) % 3, 0.99)
    assert audit_of([untrained, predicting(CLEAN, 0.99)], CLEAN).noise_rate < 0.01
