"""Each kind of evidence in the audit, shown on scripted predictions in which nothing else differs."""

import torch
from helpers import T, close
from test_label_correction import scripted_losses
from test_robust_training import memorising, planted, predicting

import lightning_noisy as ln

CLEAN, NOISY = planted(T)
LEARNED = predicting(CLEAN, 0.8)


def audit_of(probs, labels=NOISY):
    scripted_losses(audit := ln.LabelAuditCallback(), probs, labels)
    return audit.result


def with_two_more(*epochs):
    """The audit when two examples labelled 1 are added, given their predictions in each epoch."""
    return audit_of(
        [torch.cat([LEARNED, torch.tensor(own)]) for own in epochs], torch.cat([NOISY, torch.tensor([1, 1])])
    )


def test_the_flags_are_the_labels_disputed_before_memorisation():
    result = audit_of(memorising(CLEAN, NOISY, 0.7, 25))
    assert torch.equal(result.flagged, NOISY != CLEAN)
    close(result.transition_matrix, T)


def test_predictions_are_averaged_over_the_epochs():
    # In the last epoch alone the first would be disputed, and the second not.
    result = with_two_more([[0.01, 0.98, 0.01], [0.98, 0.01, 0.01]], [[0.5, 0.4, 0.1], [0.4, 0.5, 0.1]])
    assert result.flagged[-2:].tolist() == [False, True]


def test_of_two_equal_mean_predictions_the_lower_area_under_the_margin_is_more_suspect():
    # The second epoch counts twice in the mean, which is [0.6, 0.3, 0.1] for both.
    result = with_two_more([[0.6, 0.3, 0.1], [0.88, 0.02, 0.1]], [[0.6, 0.3, 0.1], [0.46, 0.44, 0.1]])
    close(result.margins[-2:], [-0.693147, (-3.784190 - 0.044452) / 2])
    assert result.scores[-1] > result.scores[-2] + 0.01


def test_of_two_equally_disputed_labels_the_one_that_the_noise_explains_is_more_suspect():
    # Class 0 is often labelled 1, and class 2 never is.
    scores = with_two_more([[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]]).scores
    assert scores[-2] > scores[-1] + 0.1
