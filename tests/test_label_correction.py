"""ELR, Joint Optimisation, SELFIE and ELR+, each by what only it does."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import P, UserModule, Y, close, loader, trainer, weights
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.callbacks._selfie import steadiest_class
from lightning_noisy.parts import StepGenerator
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject, adam

PROBLEM = Problem(size=800, batch_size=64)
_, NOISY, CLEAN = PROBLEM.draw(800, 1)
STILL = partial(torch.optim.SGD, lr=0)


class Scripted(nn.Module):
    """Whatever its weights, it predicts ``probs[epoch][row]``. A row's input is its number."""

    def __init__(self, probs):
        super().__init__()
        self.probs, self.epoch = torch.stack([torch.as_tensor(own, dtype=torch.float64) for own in probs]), 0
        self.unused = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).double()

    def forward(self, inputs):
        return self.probs[self.epoch, inputs[:, 0].long()].log() + 0 * self.unused(inputs)


def epoch_losses(module, labels, *callbacks, epochs=None, inputs=None, validate=False):
    """The objective in each epoch, of one batch. By default the network is scripted, and runs to its script's end."""
    seen = []

    class Record(Callback):
        def on_train_epoch_start(self, trainer, module):
            for network in module.networks():
                network.epoch = trainer.current_epoch

        def on_train_batch_end(self, trainer, module, outputs, *_):
            seen.append(float(outputs["loss"]))

    inputs = torch.arange(len(labels)).double()[:, None] if inputs is None else inputs
    data = loader(TensorDataset(inputs, torch.as_tensor(labels)), len(labels))
    runner = trainer(*callbacks, Record(), max_epochs=epochs or len(module.model.probs))
    runner.fit(module, data, data if validate else None)
    return seen


def scripted_losses(callback, probs, labels):
    """The objective in each epoch under a callback, given each epoch's predictions."""
    network = Scripted(probs)
    return epoch_losses(ln.NoisyClassifier(network, network.probs.shape[2]), labels, callback)


def two_classes(first):
    """Rows of probabilities, from those of class 0."""
    first = torch.as_tensor(first, dtype=torch.float64)
    return torch.stack([first, 1 - first], -1)


def mix_with_the_previous_row(monkeypatch):
    """Fix mixup's draws: a row takes 0.3 of the one before it. Returns the α that each draw was asked for."""
    alphas = []
    generator = SimpleNamespace(
        beta=lambda alpha, _: alphas.append(alpha) or 0.3,
        permutation=lambda size: np.roll(np.arange(size), 1),
        integers=lambda _: 0,
    )
    monkeypatch.setattr(StepGenerator, "next", lambda _: generator)
    return alphas


def mixed(rows):
    return 0.7 * rows + 0.3 * rows.roll(1, 0)


def losses_on_the_worked_example(callback, epochs):
    """The objective in each epoch, for a network that always predicts P."""
    return epoch_losses(ln.NoisyClassifier(Scripted([P] * epochs), 3), Y, callback, validate=True)


def test_elr_on_the_first_two_visits():
    elr = ln.ELRCallback(0.7, 3)
    close(losses_on_the_worked_example(elr, 2), [0.840858, 0.557703])
    close(elr.targets.values, 0.51 * P)


def test_joint_optimisation_in_each_phase():
    penalties, entropy = 1.2 * 0.070240 + 0.8 * 1.029653, 1.029653
    seen = losses_on_the_worked_example(ln.JointOptimizationCallback(1.2, 0.8, epochs=(1, 1, 1)), 3)
    close(seen, [1.203973 + penalties, entropy + penalties, entropy])


def test_joint_optimisation_trains_on_the_mean_of_recent_predictions_and_keeps_the_last():
    callback = ln.JointOptimizationCallback(0, 0, epochs=(3, 1, 2), history=2)
    seen = scripted_losses(callback, two_classes([[0.9], [0.7], [0.5], [0.1], [0.8], [0.4]]), [0])
    # The soft label's first entry is 1 in the warm-up, then the mean of 0.7 and 0.5, then that of 0.5 and 0.1.
    pairs = [(1, 0.9), (1, 0.7), (1, 0.5), (0.6, 0.1), (0.3, 0.8), (0.3, 0.4)]
    close(seen, [-soft * math.log(p) - (1 - soft) * math.log(1 - p) for soft, p in pairs])


def test_joint_optimisation_retrains_from_the_initial_weights():
    starts = []

    class AtEachStart(Callback):
        def on_train_epoch_start(self, trainer, module):
            starts.append(weights(module))

    trainer(ln.JointOptimizationCallback(epochs=(1, 1, 2)), AtEachStart(), max_epochs=4).fit(UserModule(), loader())
    assert [torch.equal(start, starts[0]) for start in starts] == [True, False, True, False]


def test_joint_optimisation_mends_labels():
    fit = Subject(ln.JointOptimizationCallback).build(PROBLEM, adam).run(max_epochs=16)
    assert (fit.method.soft_labels.values.argmax(1) == CLEAN).float().mean() > 0.85


def test_selfies_default_demands_unanimity():
    mode, uncertainty = steadiest_class(torch.tensor([[3] + [7] * 14, [2] * 15]), 10)
    assert mode.tolist() == [7, 2]
    close(uncertainty, [0.106372, 0])


def test_selfie_trains_on_small_losses_and_on_the_latest_steady_predictions():
    # Every label is 0. Rows 0 and 1 have small losses; row 2 is steadily of class 1 at first, and row 3 never steady.
    first = [[0.9, 0.8, 0.2, 0.6], [0.9, 0.8, 0.2, 0.4], [0.9, 0.8, 0.55, 0.6], [0.9, 0.8, 0.3, 0.4]]
    seen = scripted_losses(ln.SELFIECallback(0.5, warmup_epochs=1, history=2, restarts=0), two_classes(first), [0] * 4)
    trained_on = [[0.9, 0.8, 0.2, 0.6], [0.9, 0.8], [0.9, 0.8, 0.45], [0.9, 0.8, 0.7]]
    close(seen, [-np.log(probs).mean() for probs in trained_on])


def test_selfie_refurbishes_wrong_labels():
    refurbished = Subject(ln.SELFIECallback).build(PROBLEM, adam).run(max_epochs=12).method.refurbished.values
    mended = (refurbished >= 0) & (NOISY != CLEAN)
    assert mended.sum() > 150
    assert (refurbished == CLEAN)[mended].float().mean() > 0.8


def test_a_selfie_restart_rewinds_weights_and_histories_but_keeps_labels():
    selfie, module, seen = ln.SELFIECallback(0.2, warmup_epochs=1, history=1, restarts=1), UserModule(), {}
    start = weights(module)

    class AtRestart(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                tables = selfie.predictions.values.clone(), selfie.refurbished.values.clone()
                seen.update(weights=weights(module), tables=tables)

    trainer(selfie, AtRestart(), max_epochs=4).fit(module, loader())
    assert torch.equal(seen["weights"], start)
    assert (seen["tables"][0] == -1).all()
    assert (seen["tables"][1] >= 0).all()


def test_elr_plus_takes_each_networks_targets_from_the_other():
    module, data = (
        ln.ELRPlusModule(nn.Linear(6, 3), None, 3, ramp_strength=True, refine_labels=True),
        loader(batch_size=40),
    )
    expected = [0.3 * network(data.dataset.tensors[0]).softmax(1).detach() for network in (module.peer, module.model)]
    trainer(max_epochs=1).fit(module, data)
    for table, values in zip(module.targets, expected, strict=True):
        close(table.values, values)
    assert weights(module).isfinite().all()


@pytest.mark.parametrize("extras", [False, True])
def test_elr_plus_follows_its_recipe_written_out(extras, monkeypatch):
    mix_with_the_previous_row(monkeypatch)
    inputs, labels = torch.randn(7, 4).double(), torch.arange(7) % 3
    networks = [nn.Linear(4, 3).double() for _ in range(2)]
    options = {"average_decay": 0.8, "ramp_steps": 3, "ramp_strength": extras, "refine_labels": extras}
    module = ln.ELRPlusModule(*copy.deepcopy(networks), 3, optimizer=partial(torch.optim.SGD, lr=0.5), **options)
    seen = epoch_losses(module, labels, epochs=4, inputs=inputs)

    optimizer = torch.optim.SGD(nn.ModuleList(networks).parameters(), 0.5)
    targets, averaged, expected = [0, 0], [network(inputs).detach() for network in networks], []
    for step in range(4):
        ramp, loss = math.exp(-5 * (1 - step / 3) ** 2), 0
        # The networks are linear, so averaging their weights averages their logits.
        averaged = [own(inputs).detach().lerp(old, 0.8 * ramp) for own, old in zip(networks, averaged, strict=True)]
        for own, network in enumerate(networks):
            targets[own] = 0.7 * targets[own] + 0.3 * averaged[1 - own].softmax(1)
            logits, soft, target = network(mixed(inputs)), mixed(F.one_hot(labels).double()), mixed(targets[own])
            soft = soft * target / (soft * target).sum(1, keepdim=True) if extras else soft
            penalty = (1 - (logits.softmax(1) * target).sum(1)).log().mean()
            loss = loss + F.cross_entropy(logits, soft) + 3 * (ramp if extras else 1) * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    close(seen, expected, 1e-4)
    close(module(inputs), (networks[0](inputs) + networks[1](inputs)).detach() / 2, 1e-4)


def test_mixing_refuses_token_ids():
    module = ln.ELRPlusModule(nn.EmbeddingBag(5, 3), None, 3)
    with pytest.raises(TypeError, match="floating-point"):
        trainer().fit(module, loader(TensorDataset(torch.ones(4, 2, dtype=torch.long), torch.arange(4) % 3)))
