"""What the callbacks add to a step, and that the short cuts which keep it small change no result."""

from statistics import median

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, loader, trainer, weights
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.core._step import Objective
from lightning_noisy.posterior._evidence import Evidence
from lightning_noisy.testing._cost import OperationCount


def noisy_data(size, unlabelled=0.0):
    generator = torch.Generator().manual_seed(0)
    true, draws = torch.arange(size) % 3, torch.rand(size, generator=generator)
    labels = torch.where(draws < 0.4, (true + 1 + (draws < 0.2)) % 3, true).masked_fill(draws > 1 - unlabelled, -100)
    return TensorDataset(torch.randn(size, 6, generator=generator) + 4 * F.one_hot(true, 6), labels)


def test_the_two_callbacks_add_at_most_45_operations_in_any_epoch():
    def counts(*callbacks):
        trainer(*callbacks, counter := OperationCount(), max_epochs=5).fit(UserModule(), loader(noisy_data(1500), 250))
        return torch.tensor([median(epoch) for epoch in counter.epochs])

    # The weights are averaged in eight steps of an epoch, which here would be all.
    added = counts(ln.LabelAuditCallback(), robust := ln.RobustTrainingCallback(average_weights=False)) - counts()
    assert robust.correction == 1
    assert added.min() > 0
    assert added.max() <= 45


class SecondOrder(UserModule):
    def backward(self, loss):
        slopes = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
        (loss + sum(slope.square().sum() for slope in slopes)).backward()


class Halved(ln.ObjectiveCallback):
    def target(self, step):
        return F.one_hot(step.labels, 3) * step.logits.new_tensor([0.5, 1, 2])


class Weighed(ln.ObjectiveCallback):
    normalise_weights = False

    def weight(self, step):
        return step.labels / 2


def plain(module, x, y):
    return F.cross_entropy(module(x), y)


CASES = {
    "alone": {},
    "beside another term": {"step": lambda m, x, y: 0.5 * plain(m, x, y) + m.head.weight.square().sum()},
    "summed": {"step": lambda m, x, y: F.cross_entropy(m(x), y, reduction="sum") / 300},
    "second order": {"kind": SecondOrder},
    "a target that does not sum to 1": {"callback": Halved},
    "weights alone": {"callback": Weighed},
    "accumulated": {"accumulate_grad_batches": 2},
}


def fit(callback=ln.RobustTrainingCallback, kind=UserModule, step=None, **flags):
    module = kind(step)
    flags = {"precision": "64-true", "max_epochs": 4} | flags
    trainer(callback(), **flags).fit(module, loader(noisy_data(1500, 0.1), 250))
    return weights(module)


@pytest.mark.parametrize("case", CASES)
def test_the_stated_gradient_is_autograds(case, monkeypatch):
    gradient, stated = Objective.gradient, []
    monkeypatch.setattr(Objective, "gradient", lambda *given: stated.append(gradient(*given)) or stated[-1])
    short = fit(**CASES[case])
    assert stated[-1] is not None
    monkeypatch.setattr(Objective, "gradient", lambda *_: None)
    close(short, fit(**CASES[case]), 1e-7)


def test_loss_scaling_reaches_the_stated_gradient():
    def scaled(scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        return fit(precision=None, plugins=MixedPrecision("16-mixed", "cpu", scaler), max_epochs=2)

    close(scaled(1.0), scaled(256.0), 5e-3)


def test_a_penalty_that_states_its_gradient_is_obeyed_and_so_is_a_subclass_that_changes_it():
    class Pulled(Halved):
        factor = 0.1

        def penalty(self, step):
            return self.factor * step.logits.square().sum(1)

        def add_penalty_gradient(self, step, gradient):
            gradient.add_(step.logits.detach(), alpha=2 * self.factor)

    class Doubled(Pulled):
        def penalty(self, step):
            return 2 * super().penalty(step)

    class Stronger(Pulled):
        factor = 0.2

    close(fit(Doubled), fit(Stronger), 1e-7)


def test_two_callbacks_fit_the_same_evidence_once(monkeypatch):
    fitted, calls = Evidence.fit, []
    monkeypatch.setattr(Evidence, "fit", lambda *given, **named: calls.append(1) or fitted(*given, **named))

    def count(*callbacks):
        calls.clear()
        trainer(*callbacks, max_epochs=1).fit(UserModule(), loader(noisy_data(300), 50))
        return len(calls)

    alone, beside = ln.LabelAuditCallback(), ln.LabelAuditCallback()
    assert count(alone) == count(beside, ln.RobustTrainingCallback(average_weights=False)) > 0
    assert torch.equal(alone.result.scores, beside.result.scores)


def test_a_fits_methods_read_one_posterior_and_a_later_fit_of_one_leaves_the_others_theirs():
    audit, robust, paced = ln.LabelAuditCallback(), ln.RobustTrainingCallback(), ln.SelfPacedCallback()
    trainer(audit, robust, paced, max_epochs=8).fit(UserModule(), loader(noisy_data(300), 50))
    assert audit.tracker is robust.posterior.tracker
    assert audit.result.noise_rate == robust.estimate.rate == paced.noise_rate > 0.3
    scores = audit.result.scores.clone()
    trainer(robust).fit(UserModule(), loader())
    assert torch.equal(audit.result.scores, scores)
    assert robust.estimate.label_counts.sum() == 40
