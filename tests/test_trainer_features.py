"""Activation checkpointing, true precisions, fused optimisers, TorchScript and the learning-rate finder."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from helpers import UserModule, close, loader, trainer, weights
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from test_contract import METHODS, OPTIONS
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_noisy as ln
from lightning_noisy.networks import CifarResNet, SmallCNN, TorchvisionNetwork
from lightning_noisy.testing import Subject
from lightning_noisy.testing._pool import on_each_rank
from lightning_noisy.testing._problems import Problem

MODULES = [method for method in METHODS if issubclass(method, ln.NoisyClassifier)]
each_module = pytest.mark.parametrize("method", MODULES, ids=lambda method: method.__name__)
pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|to_torchscript|None of the inputs).*")


class Checkpointed(nn.Module):
    """The recomputed segment spans a layer that PES freezes and one that it retrains."""

    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.middle, self.head, self.reentrant = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3), reentrant

    def rest(self, x):
        return self.head(self.middle(x.tanh()).tanh())

    def forward(self, x):
        x = self.stem(x)
        return self.rest(x) if self.reentrant is None else checkpoint(self.rest, x, use_reentrant=self.reentrant)


def staged_fit(method, reentrant, ddp=None, **flags):
    network, pes = Checkpointed(reentrant), [ln.PESCallback(epochs=[1, 1])] * (method == "pes")
    module = ln.NoisyClassifier(network, 3) if pes else ln.TRevisionModule(network, 3, epochs=[1, 1, 1])
    if ddp is not None:
        flags |= {"devices": 2, "strategy": DDPStrategy(**ddp)}
    trainer(*pes, max_epochs=3, **flags).fit(module, loader())
    return weights(module)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing_in_pes(reentrant):
    assert torch.equal(staged_fit("pes", reentrant), staged_fit("pes", None))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pes", "t-revision"])
@pytest.mark.parametrize(
    ("reentrant", "ddp", "accumulation"),
    [
        *((reentrant, {}, accumulation) for reentrant in (False, True) for accumulation in (1, 2)),
        *((reentrant, {"static_graph": True}, 1) for reentrant in (False, True)),
        (False, {"find_unused_parameters": True}, 1),
        (False, {"gradient_as_bucket_view": True}, 1),
    ],
)
def test_activation_checkpointing_changes_nothing_under_ddp(method, reentrant, ddp, accumulation):
    def fits():
        fit = partial(staged_fit, method, accumulate_grad_batches=accumulation)
        return fit(reentrant, ddp), fit(None, {})

    (first, plain), (second, _) = on_each_rank(fits)
    assert torch.equal(first, second)
    close(first, plain, 1e-6)


def test_frozen_layers_take_no_part_in_the_backward_pass():
    class Watched(UserModule):
        def on_after_backward(self):
            reached.add((self.current_epoch, self.body[0].weight.grad is not None))

    reached = set()
    trainer(ln.PESCallback(epochs=[1, 1]), max_epochs=3).fit(Watched(), loader())
    assert reached == {(0, True), (1, False), (2, True)}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "64-true"])
@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.__name__)
def test_true_precisions_learn_as_float32_does(method, precision):
    def accuracy(seed, **flags):
        fit = Subject(method, **OPTIONS.get(method.__name__, {})).build(Problem(size=600, batch_size=100), seed=seed)
        if not isinstance(fit.module, ln.NoisyClassifier):
            # Here the callbacks run inside training_step, where Lightning has changed the default dtype.
            fit.module = ln.NoisyClassifier(fit.module.model, 4, optimizer=fit.module.optimizer)
        assert fit.run(**flags).weights.isfinite().all()
        fit.module.float()
        return fit.accuracy

    # Co-teaching+ learns from so few rows that rounding, like a new seed, moves it by several points either way.
    seeds, slack = (range(6), 0.07) if method is ln.CoTeachingPlusModule else ([0], 0.03)
    assert sum(accuracy(seed, precision=precision) - accuracy(seed) for seed in seeds) / len(seeds) > -slack
    assert torch.get_default_dtype() == torch.float32


def test_a_step_counts_exactly_in_true_half_precision():
    class Count(ln.ObjectiveCallback):
        def observe(self, step):
            self.counts = step.count_by_class(step.labels).tolist()

    data = torch.utils.data.TensorDataset(torch.randn(1003, 6), torch.arange(1003) % 3)
    trainer(count := Count(), precision="bf16-true").fit(ln.NoisyClassifier(nn.Linear(6, 3), 3), loader(data, 1003))
    assert count.counts == [335, 334, 334]


def test_elr_plus_averages_move_in_steps_that_half_precision_would_round_away():
    module = ln.ELRPlusModule(nn.Linear(6, 3), None, 3).bfloat16().requires_grad_(False)
    module.averages[0].bias.fill_(1)
    module.model.bias.fill_(1.5)
    for _ in range(100):
        module._average(0.003)
    close(module.averages[0].bias, [1.5 - 0.5 * 0.997**100] * 3, 0.005)


def clipped(scaled, fused):
    torch.manual_seed(0)
    optimizer = partial(torch.optim.SGD, lr=0.1, fused=fused)
    module = ln.CoTeachingModule(nn.Linear(6, 3), None, 3, noise_rate=0.0, optimizer=optimizer)
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))] * scaled
    trainer(plugins=plugins, gradient_clip_val=0.1).fit(module, loader())
    return weights(module)


def test_two_networks_clip_unscaled_gradients_or_refuse():
    close(clipped(True, False), clipped(False, True), 1e-3)
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        clipped(True, True)


@each_module
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_predicts_as_the_module_does(method, how):
    fit, inputs = Subject(method).build(Problem()).run(max_epochs=3), Problem().draw(5, 3)[0]
    fit.module.to_torchscript("module.pt", how, inputs[:2])
    close(torch.jit.load("module.pt")(inputs), fit.module.eval()(inputs).double(), 1e-6)


class Output(NamedTuple):
    logits: torch.Tensor


class Named(nn.Linear):
    def forward(self, inputs):
        return Output(nn.functional.linear(inputs, self.weight))


class OwnForward(ln.CoTeachingModule):
    def forward(self, inputs):
        return self.peer(inputs).softmax(1)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: ln.BinaryNoisyClassifier(nn.Linear(6, 1)), (6,)),
        (lambda: ln.BinaryNoisyClassifier(nn.Sequential(nn.Linear(6, 1), nn.Flatten(0))), (6,)),
        (lambda: ln.NoisyClassifier(Named(6, 3), 3), (6,)),
        (lambda: OwnForward(nn.Linear(6, 3), None, 3), (6,)),
        (lambda: ln.NoisyClassifier(SmallCNN(1, 3, 2), 3), (1, 20, 20)),
        pytest.param(lambda: ln.NoisyClassifier(CifarResNet(3), 3), (3, 8, 8), marks=pytest.mark.slow),
        pytest.param(
            lambda: ln.NoisyClassifier(TorchvisionNetwork("resnet18", 3), 3), (1, 8, 8), marks=pytest.mark.slow
        ),
    ],
)
def test_torchscript_of_other_outputs_networks_and_forwards(build, shape):
    module, inputs = build(), torch.randn(4, *shape)
    scripted = module.to_torchscript()
    assert module.training
    close(scripted(inputs), module.eval()(inputs).double(), 1e-6)


def rates(fitter):
    return [group["lr"] for group in fitter.optimizers[0].param_groups]


@each_module
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_rate_that_lr_find_suggests_is_used(method):
    fit, fitter = Subject(method).build(Problem()), trainer(max_epochs=8)
    data, start = fit.problem.loader(fitter), fit.weights
    found = Tuner(fitter).lr_find(fit.module, data, num_training=20, max_lr=0.1).suggestion()
    assert torch.equal(fit.weights, start)
    fitter.fit(fit.module, data)
    assert rates(fitter)[0] == found != 0.02
    same = Subject(method).build(Problem(), lambda groups: torch.optim.SGD(groups, found, 0.9, weight_decay=1e-3))
    trainer(max_epochs=8).fit(same.module, same.problem.loader(fitter))
    close(fit.weights, same.weights, 1e-6)


def test_the_finder_as_a_callback_leaves_ts_rate_and_informs_the_scheduler():
    schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 0.5**epoch)
    module = ln.VolMinNetModule(nn.Linear(6, 3), 3, transition_lr=0.04, lr_scheduler=schedule)
    fitter = trainer(finder := LearningRateFinder(num_training_steps=20), max_epochs=5)
    fitter.fit(module, loader())
    assert rates(fitter) == pytest.approx([finder.optimal_lr.suggestion() / 32, 0.04 / 32])


@pytest.mark.filterwarnings("ignore")
def test_the_finder_as_a_callback_informs_the_schedule_of_fine_tuning():
    module = ln.FineTuningModule(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3)), 3)
    fitter = trainer(finder := LearningRateFinder(num_training_steps=20), max_epochs=5)
    fitter.fit(module, loader())
    assert fitter.lr_scheduler_configs[0].scheduler.base_lrs == [finder.optimal_lr.suggestion()]


@pytest.mark.parametrize("name", ["lr", "learning_rate"])
def test_a_subclass_keeps_the_meaning_of_its_own_rate(name):
    class Own(ln.NoisyClassifier):
        def __init__(self):
            super().__init__(nn.Linear(6, 3), 3, optimizer=lambda p: torch.optim.SGD(p, getattr(self, name) / 2))
            setattr(self, name, 0.5)

    module, fitter = Own(), trainer(max_epochs=5)
    found = Tuner(fitter).lr_find(module, loader(), num_training=20).suggestion()
    fitter.fit(module, loader())
    assert rates(fitter) == [found / 2]
    assert hasattr(module, "lr") == (name == "lr")


def test_lr_find_still_refuses_a_module_that_would_ignore_its_rate():
    class Own(ln.NoisyClassifier):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    with pytest.raises(AttributeError, match="learning rate finder"):
        Tuner(trainer()).lr_find(Own(nn.Linear(6, 3), 3), loader())
