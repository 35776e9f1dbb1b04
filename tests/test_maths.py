"""The plain-torch layers against values worked by hand."""

import pytest
import torch
import torch.nn.functional as F
from helpers import P, T, Y, close
from torchvision.transforms import v2

from lightning_noisy import losses
from lightning_noisy.estimation import anchor_transition
from lightning_noisy.selection import label_margin, small_loss

WORKED = [
    (losses.CrossEntropyLoss(), 1.203973),
    (losses.SoftBootstrapLoss(), 1.195257),
    (losses.HardBootstrapLoss(), 1.101808),
    (losses.LabelSmoothingLoss(), 1.200461),
    (losses.LabelSmoothingLoss(-0.2), 1.210997),
    (losses.MAELoss(), 1.4),
    (losses.GCELoss(), 0.813555),
    (losses.GCELoss(0), 1.203973),
    (losses.GCELoss(truncate=0.5), (1 - 0.5**0.7) / 0.7),
    (losses.SCELoss(), 6.567636),
    (losses.SCELoss(0, 1, -4), 2.8),
    (losses.NCERCELoss(1, 0), 0.343349),
    (losses.NCERCELoss(), 6.790587),
]


@pytest.mark.parametrize(("loss", "expected"), WORKED)
def test_loss(loss, expected):
    close(loss(P.log(), Y), [expected])
    close(loss(P.log(), F.one_hot(Y, 3).double()), [expected])
    close(loss(P.log(), torch.tensor([-100])), [0])
    assert loss(torch.empty(4, 3, device="meta"), torch.empty(4, dtype=torch.long, device="meta")).shape == (4,)
    extreme = torch.tensor([[6e4, -6e4, 0]], dtype=torch.float16, requires_grad=True)
    value = loss(extreme, Y)
    assert value.dtype == torch.float32
    assert value.isfinite().all()
    assert torch.autograd.grad(value, extreme)[0].isfinite().all()


@pytest.mark.parametrize("loss", [losses.MAELoss(), losses.SCELoss(0, 1), losses.NCERCELoss()])
def test_noise_tolerant_losses_have_a_constant_sum_over_labels(loss):
    logits = 3 * torch.randn(20, 5, dtype=torch.float64)
    total = sum(loss(logits, torch.full((20,), label)) for label in range(5))
    assert total.std() < 1e-9


def test_soft_bootstrapping_keeps_the_gradient_of_its_entropy():
    logits = P.log().requires_grad_()
    assert torch.autograd.grad(losses.SoftBootstrapLoss(0)(logits, Y), logits)[0].abs().max() > 0.1


def test_losses_take_torchvisions_mixup():
    _, mixed = v2.MixUp(num_classes=3)(torch.rand(6, 1, 2, 2), torch.arange(6) % 3)
    logits = torch.randn(6, 3)
    close(losses.CrossEntropyLoss()(logits, mixed), F.cross_entropy(logits, mixed, reduction="none"))


def test_importance_reweighting():
    logits = P.log().requires_grad_()
    loss = losses.importance_reweighted_loss(logits, Y, T)
    close(loss, [1.165135])
    close(torch.autograd.grad(loss, logits)[0], [[0.483871, -0.677419, 0.193548]])


def test_revision_gradients():
    logits, matrix = P.log().requires_grad_(), T.clone().requires_grad_()
    losses.importance_reweighted_loss(logits, Y, matrix, detach_weight=False).backward()
    close(logits.grad, [[0.108021, -0.301569, 0.193548]])
    close(matrix.grad, [[0, -1.879250, 0], [0, -1.127550, 0], [0, -0.751700, 0]])


def test_anchors_recover_an_asymmetric_matrix_and_leave_their_input_alone():
    clean = torch.cat([torch.eye(3), torch.rand(50, 3).softmax(1)]).double()
    noisy = clean @ T
    close(anchor_transition(noisy, 1), T)
    assert torch.equal(noisy, clean @ T)


def test_anchors_of_a_rare_class_come_from_that_class():
    close(anchor_transition(T[torch.tensor([0] * 600 + [1] * 390 + [2] * 10)]), T)


def test_a_class_without_anchors_is_taken_as_clean():
    with pytest.warns(UserWarning, match="never predicted"):
        close(anchor_transition(T[:2])[2], [0, 0, 1])


@pytest.mark.parametrize(
    ("size", "rate", "kept"), [(128, 0.45, 71), (10, 0.9, 1), (10, 0.7, 3), (1, 0.9, 1), (7, 0, 7)]
)
def test_small_loss_rounds_up(size, rate, kept):
    assert small_loss(torch.zeros(size), rate).tolist() == [True] * kept + [False] * (size - kept)


def test_small_loss_by_group_and_without_non_finite_rows():
    values = torch.tensor([1, 9, 2, 8, torch.nan, torch.inf, 3, 4])
    assert small_loss(values, 0.5).nonzero()[:, 0].tolist() == [0, 2, 6]
    assert small_loss(values, 0.5, torch.tensor([0, 1, 0, 1, 1, 1, 0, 0])).nonzero()[:, 0].tolist() == [0, 2, 3]


def test_margin():
    close(label_margin(torch.tensor([[2.0, 1, 0], [0, 3, 1]]), torch.tensor([1, 1])), [-1, 2])
