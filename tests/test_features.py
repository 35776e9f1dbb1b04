"""The network's features in a step, and trainable per-example state."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, dataset, fitted, loader, trainer, weights
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import lightning_noisy as ln
from lightning_noisy.testing import CHECKS, Subject


class Shrink(ln.ObjectiveCallback):
    needs_features = True

    def observe(self, step):
        self.last = step

    def penalty(self, step):
        return 0.1 * step.features.square().sum(1)


def penalised(module, x, y):
    features = module.body(x)
    return F.cross_entropy(module.head(features), y) + 0.1 * features.square().sum(1).mean()


def test_a_penalty_on_the_features_trains_as_if_written_by_hand():
    close(fitted(None, Shrink()), fitted(penalised))


def test_a_copied_callback_reads_the_features_as_its_original_does():
    """A spawned worker gets such a copy."""

    class OnPictures(UserModule):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Flatten(), self.body)

    inputs, labels = dataset(300).tensors[:2]
    pictures = torch.utils.data.TensorDataset(inputs.view(-1, 2, 3), labels)
    original = ln.LabelAuditCallback()
    copied = copy.deepcopy(original)
    for audit in (original, copied):
        torch.manual_seed(0)
        trainer(audit).fit(OnPictures(), loader(pictures, 50))
    assert torch.equal(copied.result.scores, original.result.scores)


LATE = {
    "gathered": lambda z, y: -z.log_softmax(1).gather(1, y[:, None]).mean(),
    "two halves": lambda z, y: 0.3 * F.cross_entropy(z, y) + 0.7 * F.cross_entropy(z, y),
}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", LATE)
def test_it_does_so_where_only_the_backward_pass_tells_the_labels(name, accumulation):
    ours = fitted(lambda module, x, y: LATE[name](module(x), y), Shrink(), accumulate_grad_batches=accumulation)
    close(ours, fitted(penalised, accumulate_grad_batches=accumulation))


def test_such_a_loss_is_refused_if_a_penalty_also_reads_the_weights():
    class Decay(Shrink):
        def penalty(self, step):
            return super().penalty(step) + module.head.weight.square().sum()

    module = UserModule(lambda module, x, y: LATE["gathered"](module(x), y))
    with pytest.raises(ValueError, match="Decay trains the network through more than its logits and features"):
        trainer(Decay()).fit(module, loader())


def test_features_are_those_of_the_head_that_gave_the_logits():
    def two_heads(module, x, y):
        return F.cross_entropy(module(x), y) + module.decoder(x).square().mean()

    module, shrink = UserModule(two_heads), Shrink()
    module.decoder = nn.Linear(6, 3)
    trainer(shrink).fit(module, loader())
    assert shrink.last.features.shape == (8, 8)
    assert not any(layer._forward_hooks for layer in module.modules())


def test_features_can_be_a_named_and_frozen_submodules_output():
    module, shrink = UserModule(), Shrink()
    module.body.requires_grad_(False)
    shrink.needs_features = "body.0"
    trainer(shrink).fit(module, loader())
    close(shrink.last.features, module.body[0](shrink.last.inputs))


def test_each_of_two_networks_has_its_own_features():
    module, shrink = ln.CoTeachingModule(nn.Linear(6, 3), nn.Sequential(*UserModule().children()), 3), Shrink()
    trainer(shrink).fit(module, loader())
    first, second = shrink.last.networks
    assert torch.equal(first.features, shrink.last.inputs)
    assert torch.equal(shrink.last.features, torch.cat([first.features, second.features], 1))
    assert second.features.shape == (8, 8)


def test_a_network_with_no_features_is_refused_with_a_remedy():
    network = nn.Sequential(nn.Unflatten(1, (6, 1)), nn.Conv1d(6, 3, 1), nn.Flatten())
    with pytest.raises(ValueError, match="no linear layer.*needs_features"):
        trainer(Shrink()).fit(ln.NoisyClassifier(network, 3), loader())


def test_no_hook_reads_features_unless_a_method_asks():
    shrink = Shrink()
    shrink.needs_features, shrink.penalty = False, lambda step: None
    fitted(None, shrink)
    assert shrink.last.features is None


class Offsets(ln.ObjectiveCallback):
    """Each example learns an offset to its logits, which absorbs a wrong label."""

    def __init__(self, lr: float = 100.0):
        super().__init__()
        self.offsets = ln.ExampleParameter("classes", lr=lr, std=0.01).saved_as("offsets")

    def loss(self, step, target):
        return F.cross_entropy(step.logits + self.offsets.read(step), target, reduction="none")


def by_hand(accumulation=1):
    module = UserModule()
    offsets = nn.Parameter(0.01 * torch.randn(40, 3, generator=torch.Generator().manual_seed(0)))
    optimizer, own = module.configure_optimizers(), torch.optim.SGD([offsets], 5.0 * accumulation)
    for _ in range(2):
        for index, rows in enumerate(torch.arange(40).split(10), 1):
            x, y = dataset()[rows]
            (F.cross_entropy(module(x) + offsets[rows], y) / accumulation).backward()
            for each in (own, optimizer) if index % accumulation == 0 else (own,):
                each.step()
                each.zero_grad()
    return weights(module), offsets.detach()


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("make", [UserModule, lambda: ln.NoisyClassifier(UserModule(), 3, optimizer=sgd)])
def test_a_per_example_parameter_learns_as_under_plain_sgd(make, accumulation):
    module, callback = make(), Offsets(5.0)
    trainer(callback, accumulate_grad_batches=accumulation).fit(module, loader(batch_size=10))
    expected = by_hand(accumulation)
    close(weights(module), expected[0])
    close(callback.offsets.values, expected[1])


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01)


def test_loss_scaling_does_not_reach_a_per_example_parameter():
    callback, plugin = Offsets(5.0), MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    trainer(callback, plugins=plugin).fit(UserModule(), loader(batch_size=10))
    close(callback.offsets.values, by_hand()[1], 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("row", [row for row in CHECKS if row != "works"])
@pytest.mark.parametrize("method", [Offsets, Shrink])
def test_methods_built_on_them_meet_the_contract(method, row):
    CHECKS[row](Subject(method))


def test_a_cosine_head_is_refused_until_the_features_are_named():
    def cosine(module, x, y):
        return F.cross_entropy(F.linear(F.normalize(module.body(x)), F.normalize(module.head.weight)), y)

    with pytest.raises(ValueError, match="Set needs_features to"):
        fitted(cosine, Shrink())
    shrink = Shrink()
    shrink.needs_features = "body"
    fitted(cosine, shrink)
    assert shrink.last.features.shape == (8, 8)
