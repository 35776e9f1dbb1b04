import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import close, dataset, loader, step_of, trainer
from test_label_correction import Scripted, epoch_losses, two_classes
from torch import nn
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject, adam

# The worked example: each network's probability of class 0, which is the label of all four rows.
FIRST = torch.tensor([[0.9, 0.6, 0.2, 0.4], [0.8, 0.3, 0.7, 0.1]], dtype=torch.float64)
ALL = [0, 1, 2, 3]


def worked_losses(kind, **arguments):
    """The loss on the worked example, and the rows from which each network learns."""
    module = kind(nn.Linear(1, 2), None, 2, **arguments)
    module._forget_rate = 0.5
    logits = two_classes(FIRST).log().requires_grad_()
    step = step_of(logits.mean(0), torch.zeros(4, dtype=torch.long), epoch=99)
    loss = module.compute_loss(replace(step, networks=tuple(map(step.with_logits, logits))))
    rows = torch.autograd.grad(loss, logits)[0].abs().sum(2) > 0
    return loss, [own.nonzero()[:, 0].tolist() for own in rows]


def test_co_teaching_trains_each_network_on_the_others_picks():
    loss, rows = worked_losses(ln.CoTeachingModule)
    close(loss, 0.857399 + 0.713558)
    assert rows == [[0, 2], [0, 1]]


def test_identical_networks_are_refused():
    network = nn.Linear(6, 3)
    for peer in (network, copy.deepcopy(network)):
        with pytest.raises(ValueError, match="identical"):
            ln.CoTeachingModule(network, peer, 3)


@pytest.mark.parametrize("rate", [1, -0.1, 40, "half"])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises((ValueError, TypeError), match=f"noise_rate.*{rate}"):
        ln.CoTeachingModule(nn.Linear(6, 3), None, 3, noise_rate=rate)


def test_the_rate_is_estimated_and_true_labels_only_score():
    problem = Problem(size=800, batch_size=64)
    scored, blind = (
        Subject(ln.CoTeachingModule, {"true_labels": labels}).build(problem, adam).run(max_epochs=20)
        for labels in (problem.draw(800, 1)[2], None)
    )
    assert scored.module.noise_rate == pytest.approx(0.4, abs=0.1)
    # 60% of the labels are right. On so few examples the estimated rate runs low, which caps the precision.
    assert scored.trainer.callback_metrics["label_precision"] > 0.8
    assert torch.equal(scored.weights, blind.weights)
    assert {"val_accuracy_model", "val_accuracy_peer"} <= scored.trainer.callback_metrics.keys()


def test_class_aware_selection_keeps_a_class_that_plain_selection_starves():
    labels = (torch.arange(400) % 10 == 0).long()
    inputs = torch.randn(400, 2) + 3 * labels[:, None] - 3

    def recall(class_aware):
        networks = [nn.Linear(2, 2), nn.Linear(2, 2)]
        for network in networks:
            network.weight.data *= 0.01
            network.bias.data = torch.tensor([2.0, -2.0])
        module = ln.CoTeachingModule(
            *networks,
            2,
            noise_rate=0.3,
            ramp_epochs=0,
            class_aware=class_aware,
            optimizer=lambda p: torch.optim.Adam(p, 0.1),
        )
        trainer(max_epochs=15).fit(module, loader(TensorDataset(inputs, labels), 50))
        return module(inputs).argmax(1)[labels == 1].float().mean()

    with pytest.warns(UserWarning, match="starving class 1.*class_aware=True"):
        assert recall(False) < 0.1
    assert recall(True) > 0.6


def test_each_network_is_clipped_alone():
    module = ln.CoTeachingModule(
        nn.Linear(6, 3), None, 3, noise_rate=0, ramp_epochs=0, optimizer=lambda p: torch.optim.SGD(p, 1)
    )
    before = [nn.utils.parameters_to_vector(network.parameters()) for network in module.networks()]
    trainer(max_steps=1, gradient_clip_val=0.01).fit(module, loader())
    for start, network in zip(before, module.networks(), strict=True):
        close((nn.utils.parameters_to_vector(network.parameters()) - start).norm(), 0.01)


def test_prediction_is_the_mean_and_callbacks_see_each_batch_once():
    module, elr, x = (
        ln.CoTeachingModule(nn.Linear(6, 3), None, 3, ramp_epochs=0),
        ln.ELRCallback(),
        dataset().tensors[0],
    )
    trainer(elr, max_epochs=1).fit(module, loader())
    close(module(x), (module.model(x) + module.peer(x)).detach() / 2)
    close(elr.targets.values.sum(1), [0.3] * 40)


def test_decoupling_trains_on_the_disagreements():
    loss, rows = worked_losses(ln.DecouplingModule)
    close(loss, 1.060132 + 0.780324)
    assert rows == [[1, 2], [1, 2]]


@pytest.mark.parametrize(("differing", "share"), [(0, 0), (1, 1 / 4), (8, 1)])
def test_decoupling_damps_a_tiny_selection(differing, share):
    a = torch.tensor([[1.0, 0]]).repeat(40, 1).requires_grad_()
    b = torch.cat([a[:differing].flip(1), a[differing:]])
    step = step_of(a, torch.zeros(40, dtype=torch.long), epoch=9)
    step.networks = (step.with_logits(a), step.with_logits(b))
    loss = ln.DecouplingModule(nn.Linear(1, 2), None, 2).compute_loss(step)
    close(loss, share * (0.313262 + 1.313262))
    assert loss.requires_grad


def test_co_teaching_plus_selects_among_the_disagreements():
    loss, rows = worked_losses(ln.CoTeachingPlusModule)
    close(loss, 1.609438 + 1.203973)
    assert rows == [[2], [1]]


@pytest.mark.parametrize(
    ("schedule", "rate", "expected"),
    [
        ("constant", 0.3, [0, 0.15, 0.3, 0.3, 0.3]),
        ("increasing", 0.3, [0, 0.15, 0.3, 0.45, 0.6]),
        ("increasing", 0.6, [0, 0.3, 0.6, 0.9, 0.95]),
    ],
)
def test_forget_rate_schedules(schedule, rate, expected):
    module = ln.CoTeachingPlusModule(nn.Linear(1, 2), None, 2, noise_rate=rate, ramp_epochs=10, schedule=schedule)
    close(
        [module.forget_rate(SimpleNamespace(epoch=epoch, planned_epochs=200)) for epoch in (0, 5, 10, 105, 200)],
        expected,
    )


@pytest.mark.parametrize(("weight", "expected"), [(0.9, 0.307780), (0.1, 0.942332)])
def test_jocor_selects_on_the_joint_loss(weight, expected):
    loss, rows = worked_losses(ln.JoCoRModule, agreement_weight=weight)
    close(loss, expected)
    assert rows[0] == rows[1]


def losses_by_epoch(kind, epochs, **arguments):
    networks = (Scripted([two_classes(own)] * epochs) for own in FIRST)
    return epoch_losses(kind(*networks, 2, **arguments), [0] * 4)


def trained_on(*rows):
    """The loss in each epoch, from the rows that each network learns from in it."""
    return [-FIRST[0, a].log().mean() - FIRST[1, b].log().mean() for a, b in rows]


def test_co_teaching_drops_a_growing_share():
    seen = losses_by_epoch(ln.CoTeachingModule, 4, noise_rate=0.5, ramp_epochs=2)
    close(seen, trained_on((ALL, ALL), ([0, 1, 2], [0, 1, 3]), ([0, 2], [0, 1]), ([0, 2], [0, 1])))


def test_co_teaching_plus_begins_as_co_teaching():
    seen = losses_by_epoch(ln.CoTeachingPlusModule, 3, noise_rate=0.5, ramp_epochs=2, warmup_epochs=2)
    close(seen, trained_on((ALL, ALL), ([0, 1, 2], [0, 1, 3]), ([2], [1])))


def test_decoupling_warms_up_on_everything():
    close(losses_by_epoch(ln.DecouplingModule, 2), trained_on((ALL, ALL), ([1, 2], [1, 2])))


def test_jocor_drops_a_growing_share():
    joint = [0.105834, 0.509726, 0.805663, 1.201728]
    seen = losses_by_epoch(ln.JoCoRModule, 3, noise_rate=0.5, ramp_epochs=2)
    close(seen, [sum(joint[:kept]) / kept for kept in (4, 3, 2)])
