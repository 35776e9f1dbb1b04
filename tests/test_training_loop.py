"""The callbacks in a plain torch or Fabric loop, against the same fit under a Trainer."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, dataset, fitted, loader, trainer, weights
from lightning.fabric import Fabric
from stored_fits import CASES
from test_contract import METHODS
from test_loaders import Stream
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import lightning_noisy as ln
from lightning_noisy.losses import GCELoss
from lightning_noisy.tasks import BinaryTask, MultiLabelTask
from lightning_noisy.testing._pool import on_each_rank
from lightning_noisy.testing._subject import sgd

CALLBACKS = {name: case for name, case in CASES.items() if issubclass(case.method, ln.ObjectiveCallback)}
pytestmark = pytest.mark.filterwarnings("ignore:.*is starving")
ALONE = SimpleNamespace(world_size=1, global_rank=0)


def train(model, optimizer, data, callbacks, epochs, *, backward=Tensor.backward, state=None, stop=None, **options):
    with ln.TrainingLoop(model, optimizer, data, callbacks, epochs=epochs, **options) as loop:
        if state is not None:
            loop.load_state_dict(state)
        for epoch in loop.epochs():
            for x, *_ in loop.batches():
                optimizer.zero_grad()
                backward(loop.loss(model(x)))
                optimizer.step()
            if epoch == stop:
                return copy.deepcopy((model.state_dict(), optimizer.state_dict(), loop.state_dict()))
    return loop


def by_hand(*callbacks, data=None, **options):
    module = UserModule()
    train(module, module.configure_optimizers(), loader() if data is None else data, callbacks, 2, **options)
    return weights(module)


def test_every_callback_has_a_case():
    assert {case.method for case in CALLBACKS.values()} == {m for m in METHODS if issubclass(m, ln.ObjectiveCallback)}


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.slow
def test_a_plain_loop_reaches_the_trainers_weights_logs_and_audit(name):
    case, audits = CALLBACKS[name], [[ln.LabelAuditCallback()] * (name != "audit") for _ in range(2)]
    theirs, ours = case.build().run(audits[0], max_epochs=case.epochs, validate=False), case.build()
    data = ours.problem.loader(ALONE)
    loop = train(ours.module, sgd(ours.module.parameters()), data, [ours.method, *audits[1]], case.epochs)
    close(ours.weights, theirs.weights, 1e-6)
    assert loop.logs == pytest.approx({key: float(theirs.trainer.callback_metrics[key]) for key in loop.logs}, abs=1e-5)
    assert "audit/noise_rate" in loop.logs
    close((audits[1] or [ours.method])[0].result.scores, (audits[0] or [theirs.method])[0].result.scores)


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_plain_loop_resumes(name):
    case = CALLBACKS[name]

    def fit(saved=None, **options):
        built = case.build()
        optimizer = sgd(built.module.parameters())
        if saved is not None:
            built.module.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            options["state"] = saved[2]
        return train(
            built.module, optimizer, built.problem.loader(ALONE), [built.method], case.epochs, **options
        ), built

    torch.save(fit(stop=case.stop)[0], "saved.pt")
    assert torch.equal(fit(torch.load("saved.pt", weights_only=True))[1].weights, fit()[1].weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["robust", "elr", "pes", "self-paced", "forward"])
@pytest.mark.parametrize("wrapper", ["ddp", "fabric"])
def test_two_processes_reach_the_weights_of_one_trainer(name, wrapper):
    case = CALLBACKS[name]

    def fit():
        built, rank = case.build(), torch.distributed.get_rank()
        optimizer = sgd(built.module.parameters())
        data = case.problem.loader(SimpleNamespace(world_size=2, global_rank=rank))
        if wrapper == "ddp":
            train(DistributedDataParallel(built.module), optimizer, data, [built.method], case.epochs)
        else:
            fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
            fabric.launch()
            model, optimizer = fabric.setup(built.module, optimizer)
            train(
                model, optimizer, fabric.setup_dataloaders(data), [built.method], case.epochs, backward=fabric.backward
            )
        return built.weights

    for ours in on_each_rank(fit):
        close(ours, case.build().run(max_epochs=case.epochs, validate=False).weights)


@pytest.mark.slow
def test_an_unwrapped_model_on_several_processes_is_refused():
    with pytest.raises(AssertionError, match="not wrapped"):
        on_each_rank(lambda: by_hand(ln.ELRCallback()))


def test_fabric_in_half_precision_reaches_the_trainers_weights():
    fabric, module = Fabric(accelerator="cpu", precision="bf16-mixed"), UserModule()
    network = nn.Sequential(module.body, module.head)
    model, optimizer = fabric.setup(network, module.configure_optimizers())
    callback = ln.RobustLossCallback(GCELoss())
    train(model, optimizer, fabric.setup_dataloaders(loader()), [callback], 2, backward=fabric.backward)
    close(weights(module), fitted(None, ln.RobustLossCallback(GCELoss()), precision="bf16-mixed"), 1e-3)


def test_with_no_callback_it_is_the_loss_that_it_is_given():
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 3, 0.5]), ignore_index=0, label_smoothing=0.1)
    close(by_hand(loss=loss), fitted(lambda module, x, y: loss(module(x), y)))


@pytest.mark.parametrize(("task", "width"), [(BinaryTask(), 1), (MultiLabelTask(3), 3)])
def test_a_yes_or_no_task_trains_with_binary_cross_entropy(task, width):
    x, y = dataset().tensors
    tags = F.one_hot(y)[:, :width].float()
    ours = nn.Linear(6, width)
    theirs = copy.deepcopy(ours)
    train(ours, sgd(ours.parameters()), loader(TensorDataset(x, tags.squeeze(1))), [], 1, task=task)
    optimizer = sgd(theirs.parameters())
    for rows, given in loader(TensorDataset(x, tags)):
        optimizer.zero_grad()
        (width * F.binary_cross_entropy_with_logits(theirs(rows), given)).backward()
        optimizer.step()
    close(weights(ours), weights(theirs))


def test_a_stream_reaches_the_trainers_weights():
    def stream():
        return DataLoader(Stream([(*row, index) for index, row in enumerate(dataset(200))]), 8)

    module = UserModule()
    trainer(ln.RobustTrainingCallback(ids=2, num_examples=200)).fit(module, stream())
    close(by_hand(ln.RobustTrainingCallback(ids=2, num_examples=200), data=stream()), weights(module))


def test_leaving_an_epoch_early_is_like_limiting_its_batches():
    module, callback = UserModule(), ln.JointOptimizationCallback()
    optimizer = module.configure_optimizers()
    with ln.TrainingLoop(module, optimizer, loader(), [callback], epochs=6) as loop:
        for _ in loop.epochs():
            for index, (x, _) in enumerate(loop.batches()):
                optimizer.zero_grad()
                loop.loss(module(x)).backward()
                optimizer.step()
                if index == 2:
                    break
    close(weights(module), fitted(None, ln.JointOptimizationCallback(), max_epochs=6, limit_train_batches=3))


def test_a_fault_leaves_no_hook_and_nothing_frozen():
    module = UserModule()
    optimizer, pes = module.configure_optimizers(), ln.PESCallback(["body", "head"], [1, 1])
    with pytest.raises(ZeroDivisionError):
        train(
            module, optimizer, loader(), [pes], 4, backward=lambda loss: 1 / (not pes.phase.frozen) and loss.backward()
        )
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert not optimizer._optimizer_step_pre_hooks
    assert not optimizer._optimizer_step_post_hooks


def test_misuse_is_refused():
    module = UserModule()

    def make(model=module, callbacks=()):
        return ln.TrainingLoop(model, module.configure_optimizers(), loader(), callbacks, epochs=1)

    with pytest.raises(RuntimeError, match="with block"):
        next(make().epochs())
    with pytest.raises(TypeError, match="needs a Trainer"):
        make(ln.NoisyClassifier(module, 3))
    with pytest.raises(ValueError, match="reduction='sum'"):
        by_hand(loss=nn.CrossEntropyLoss(reduction="sum"))
    with pytest.raises(TypeError, match="instances"):
        make(callbacks=[ln.ELRCallback])
    with pytest.raises(RuntimeError, match="no call of loop.loss"), make(callbacks=[ln.ELRCallback()]) as loop:
        [list(loop.batches()) for _ in loop.epochs()]
    with make() as loop:
        with pytest.raises(RuntimeError, match="once in each turn"):
            next(loop.batches())
        with pytest.raises(RuntimeError, match="batches of loop.batches"):
            loop.loss(torch.zeros(8, 3))
        with pytest.raises(ValueError, match="Pass the same"):
            loop.load_state_dict(make(callbacks=[ln.ELRCallback()]).state_dict())
