"""The plain functions and metrics built on T."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import P, T, Y, close

from lightning_noisy.estimation import (
    anchor_transition,
    confident_learning_transition,
    dual_t_transition,
    hoc_transition,
)
from lightning_noisy.estimation._hoc import consensus
from lightning_noisy.estimation._parts import (
    fit_part_matrices,
    fit_parts,
    mixture_weights,
    part_products,
    project_to_simplex,
)
from lightning_noisy.losses import (
    CrossEntropyLoss,
    GCELoss,
    MAELoss,
    backward_corrected_loss,
    forward_corrected_loss,
    importance_reweighted_loss,
)
from lightning_noisy.metrics import CleanAccuracy, transition_error
from lightning_noisy.noise import check_transition, corrupt_labels, pair_flip_transition

PROBS = torch.tensor([[0.9, 0.1], [0.7, 0.3], [0.6, 0.4], [0.4, 0.6], [0.2, 0.8], [0.3, 0.7]], dtype=torch.float64)
LABELS = torch.tensor([0, 0, 1, 1, 1, 0])
CORRECTIONS = [forward_corrected_loss, backward_corrected_loss, importance_reweighted_loss]


def test_forward_and_backward_match_the_worked_values():
    logits, labels = P.log().expand(3, 3), torch.arange(3)
    close(forward_corrected_loss(logits, labels, T), [0.713350, 1.171183, 1.609438])
    close(backward_corrected_loss(logits, labels, T), [0.603752, 1.050726, 2.040446])
    close(backward_corrected_loss(P.log(), Y, T, mixing=1), [1.203973])


@pytest.mark.parametrize("loss", CORRECTIONS)
def test_corrections_take_missing_labels_soft_targets_and_half_precision(loss):
    logits, labels = torch.randn(4, 3), torch.tensor([0, 1, 2, -100])
    close(loss(logits, labels, torch.eye(3)), F.cross_entropy(logits, labels, reduction="none"))
    each = torch.stack([loss(logits, torch.full((4,), label), T) for label in range(3)], 1)
    soft = torch.rand(4, 3).softmax(1)
    with torch.autocast("cpu"):
        close(loss(logits, soft, T.tolist()), (each * soft).sum(1))
    assert loss(logits.half(), labels, T).dtype == torch.float32
    with pytest.raises(ValueError, match="classes, classes"):
        loss(logits, labels, torch.eye(2))


@pytest.mark.parametrize("base", [CrossEntropyLoss(), GCELoss(), MAELoss()], ids=str)
def test_backward_correction_is_unbiased_for_any_invertible_matrix(base):
    for size in [2, 3, 5, 12] * 10:
        transition = (2 * torch.randn(size, size).double() + 5 * torch.eye(size)[torch.randperm(size)]).softmax(1)
        transition = transition.lerp(torch.eye(size).double(), float(torch.rand(())))
        if torch.linalg.cond(transition) > 100:
            continue
        logits, labels = 3 * torch.randn(1, size).double().expand(size, size), torch.arange(size)
        close(transition @ backward_corrected_loss(logits, labels, transition, loss=base), base(logits, labels), 1e-9)


def test_a_learned_matrix_with_zeros_has_finite_gradients():
    logits, transition = torch.tensor([[80.0, 0, -80]], requires_grad=True), T.float().requires_grad_()
    forward_corrected_loss(logits, torch.tensor([2]), transition).sum().backward()
    assert logits.grad.isfinite().all() and transition.grad.isfinite().all()


def test_backward_correction_refuses_a_singular_matrix_and_warns_near_one():
    logits, labels = torch.randn(2, 2), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="singular.*mixing"):
        backward_corrected_loss(logits, labels, [[0.3, 0.7], [0.3, 0.7]])
    with pytest.warns(UserWarning, match="ill-conditioned"):
        backward_corrected_loss(logits, labels, [[0.301, 0.699], [0.3, 0.7]])
    assert backward_corrected_loss(logits, labels, [[0.3, 0.7], [0.3, 0.7]], mixing=0.2).isfinite().all()


def test_dual_t_and_confident_learning_match_the_worked_values():
    close(dual_t_transition(PROBS, LABELS, 1), [[0.633333, 0.366667], [0.4, 0.6]])
    close(confident_learning_transition(PROBS, LABELS), [[1, 0], [0.25, 0.75]])
    # Here S is asymmetric too.
    close(dual_t_transition(PROBS.numpy(), [0, 0, 1, 1, 1, -100], 1), [[0.6, 0.4], [2 / 15, 13 / 15]])


def test_hoc_matches_the_worked_values():
    singles, pairs, triples = consensus(torch.tensor([[0.8, 0.2], [0.3, 0.7]]), torch.tensor([0.5, 0.5]))
    close(singles, [0.55, 0.45])
    close(pairs, [[0.365, 0.185], [0.185, 0.265]])
    close(triples[0, 0, 0], 0.2695)


@pytest.mark.slow
def test_hoc_recovers_an_asymmetric_matrix_from_features_alone():
    clean = torch.tensor([0, 0, 0, 1, 1, 2]).repeat(1000)
    features, noisy = 8 * F.one_hot(clean, 8) + torch.randn(6000, 8), corrupt_labels(clean, T)
    noisy[:50] = -100
    state = torch.get_rng_state()
    with torch.inference_mode():
        estimate = hoc_transition(features, noisy, sample_size=2000, steps=500)
    close(estimate, T, 0.04)
    assert torch.equal(torch.get_rng_state(), state)


def test_hoc_states_its_limits():
    with pytest.raises(ValueError, match="limited to 128 classes; got 129"):
        hoc_transition(torch.randn(129, 2), torch.arange(129))
    with pytest.raises(ValueError, match="only 2 have a label"):
        hoc_transition(torch.randn(3, 2), [0, 1, -100])
    with pytest.raises(ValueError, match="pair up"):
        hoc_transition(np.ones((4, 2)), [0, 1, 0])


@pytest.mark.parametrize(
    "estimator",
    [
        lambda probs, labels: anchor_transition(probs),
        dual_t_transition,
        confident_learning_transition,
        lambda probs, labels: hoc_transition(probs, labels, 3, steps=20),
    ],
    ids=["anchors", "dual-t", "confident-learning", "hoc"],
)
def test_an_absent_class_gives_a_valid_matrix_and_a_warning(estimator):
    probs = torch.stack([PROBS[:, 0], torch.zeros(6), PROBS[:, 1]], 1)
    with pytest.warns(UserWarning, match=r"1 classes .*\(1\)"):
        estimate = estimator(probs, 2 * LABELS)
    close(check_transition(estimate)[1], [0, 1, 0])


def test_parts_rebuild_signed_features_with_weights_on_the_simplex():
    close(project_to_simplex(torch.tensor([[0.5, 0.9, -1], [0, 0, 0]])), [[0.3, 0.7, 0], [1 / 3] * 3])
    features = (2 * torch.randn(400, 3)).softmax(1) @ torch.randn(3, 10)
    parts = fit_parts(features[:300], 3)
    weights = mixture_weights(*part_products(features[300:], parts))
    assert weights.min() >= 0
    close(weights.sum(1), torch.ones(100))
    assert (weights @ parts - features[300:]).norm() < 0.05 * (features[300:] - features.mean(0)).norm()


def test_part_matrices_are_read_from_the_anchors():
    other = torch.tensor([[0.8, 0, 0.2], [0.3, 0.7, 0], [0, 0.3, 0.7]])
    matrices, clean = torch.stack([T.float(), other]), torch.arange(3000) % 3
    weights = (2 * torch.randn(3000, 2)).softmax(1)
    # Anchors are chosen by their own class's probability, which must therefore not sort them by part.
    probs = torch.einsum("nk,knj->nj", weights, matrices[:, clean]) + 1e-4 * torch.rand(3000, 3)
    close(fit_part_matrices(probs, weights, torch.eye(3), 0), matrices, 0.01)
    close(fit_part_matrices(probs, weights, T, 1e6), T.expand(2, 3, 3), 1e-3)


def test_transition_error():
    close(transition_error(torch.eye(3), T), 1.6 / 3)
    with pytest.raises(ValueError, match="estimate.*transpose"):
        transition_error(T.T, T)


def test_clean_accuracy_is_unbiased_and_its_interval_covers_the_truth():
    metric, estimates, covered = CleanAccuracy(T, 0.9), [], 0
    for seed in range(300):
        clean = torch.multinomial(torch.tensor([0.6, 0.3, 0.1]), 400, replacement=True)
        predicted = torch.where(torch.rand(400) < 0.7, clean, (clean + 1) % 3)
        metric.reset()
        for part in zip(predicted.split(150), corrupt_labels(clean, T, seed=seed).split(150), strict=True):
            metric.update(*part)
        low, high = metric.interval()
        estimates.append(metric.compute())
        covered += low <= 0.7 <= high
    close(torch.stack(estimates).mean(), 0.7, 0.006)
    assert 0.86 < covered / 300 < 0.96


def test_clean_accuracy_claims_no_interval_unless_t_is_exact():
    estimate = torch.as_tensor(T).lerp(torch.eye(3, dtype=torch.as_tensor(T).dtype), 0.1234)
    with pytest.warns(UserWarning, match="compare_models"):
        default = CleanAccuracy(estimate.tolist())
    with pytest.warns(UserWarning, match="compare_models"):
        assert not CleanAccuracy(torch.eye(3)).exact
    with warnings.catch_warnings(action="error"):
        estimated, exact = CleanAccuracy(T, exact=False), CleanAccuracy(estimate, exact=True)
    for metric in (default, estimated, exact):
        metric.update(torch.arange(900) % 3, torch.arange(900) % 2)
    assert default.interval() == estimated.interval() == (0, 1)
    assert default.compute() == exact.compute() and exact.interval()[1] - exact.interval()[0] < 0.2


def test_clean_accuracy_skips_missing_labels_and_reports_bad_ones():
    metric = CleanAccuracy(pair_flip_transition(3, 0), exact=True)
    assert metric.interval() == (0, 1)
    metric.update(torch.eye(3)[[0, 1, 2]], torch.tensor([0, 1, -100]))
    assert metric.compute() == 1 and metric.interval()[0] < 0.6
    metric.update(torch.tensor([0]), torch.tensor([3]))
    with pytest.raises(ValueError, match="1 labels or predictions are outside 0 to 2"):
        metric.compute()
    with pytest.raises(ValueError, match="must have shape"):
        metric.update(torch.zeros(2, 4), torch.tensor([0, 1]))
