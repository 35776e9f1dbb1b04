"""What Apple's MPS cannot do, by emulation: tensors on the CPU are marked as being on such a device."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import T, close
from lightning.pytorch.strategies import SingleDeviceStrategy
from stored_fits import CASES, write_tables
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import lightning_noisy as ln
from lightning_noisy import estimation, losses, metrics, noise, selection
from lightning_noisy._networks import SmallCNN, TorchvisionNetwork, _AveragePool
from lightning_noisy.app.cli import main
from lightning_noisy.testing import Subject
from lightning_noisy.testing._problems import Problem

DEVICE = torch.device("cpu", 7)
PACKAGE = Path(ln.__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore")


def on_device(value):
    return isinstance(value, Tensor) and vars(value).get("on_device", False)


class Mps(TorchFunctionMode):
    """A result is on the device if it was sent there or an argument was. Faults are listed with their place."""

    def __init__(self):
        super().__init__()
        self.faults = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__" and on_device(args[0]):
            answers = {"device": DEVICE, "is_cpu": False, "is_mps": True}
            if (attribute := getattr(func.__self__, "__name__", None)) in answers:
                return answers[attribute]
        leaves = tree_leaves((args, kwargs))
        there = any(map(on_device, leaves))
        if name in ("to", "cpu"):
            there = name == "to" and on_device(args[1] if args[1:] and isinstance(args[1], Tensor) else args[0])
        if name not in ("__get__", "__set__") and (places := [v for v in leaves if isinstance(v, torch.device)]):
            there = places[0] == DEVICE
        elif any(isinstance(value, str) and value == "cpu" for value in leaves):
            there = False
        if kwargs.get("non_blocking") and there != on_device(args[0]):
            self.fault("a non-blocking copy")
        if name == "adaptive_avg_pool2d" and there and (torch.tensor(args[0].shape[2:]) % torch.tensor(args[1])).any():
            self.fault("uneven adaptive pooling")
        result = func(*args, **kwargs)
        if name == "__set__" and func.__self__.__name__ == "data":
            args[0].on_device = on_device(args[1])
        if name in ("to", "cpu", "as_tensor") and result is args[0] and there != on_device(result):
            result = result.clone()
        for value in tree_leaves(result):
            if isinstance(value, Tensor) and not any(value is given for given in leaves):
                value.on_device = there
                if there and value.dtype == torch.float64:
                    self.fault("float64")
        return result

    def fault(self, what):
        frames = [frame for frame in inspect.stack(0) if Path(frame.filename).is_relative_to(PACKAGE)]
        self.faults.add(f"{what} in {Path(frames[0].filename).name}:{frames[0].lineno}" if frames else what)


def test_the_emulation_finds_each_fault_and_no_other():
    with Mps() as mps:
        values = torch.ones(1, 1, 3, 3).to(DEVICE) + 1
        values.cpu().double().to(values), F.adaptive_avg_pool2d(values, 1), nn.Linear(3, 3).to(DEVICE)(values)
        assert not mps.faults
        nn.Linear(3, 3).to(DEVICE).bias.double(), F.adaptive_avg_pool2d(values, 2)
        torch.ones(1).to(values.device, non_blocking=True)
    assert mps.faults == {"float64", "uneven adaptive pooling", "a non-blocking copy"}


FITS = {name: (case.method, case.arguments, case.labels) for name, case in CASES.items()}
FITS |= {name: (ln.LossCorrectionCallback, {"estimator": name}) for name in ("anchors", "confident-learning", "hoc")}
FITS["scoring-pass"] = (ln.TRevisionModule, {"estimator": "counts"})


def faults_of_a_fit(method, arguments, labels="examples"):
    subject, audit = Subject(method, arguments, hidden=6, labels=labels), ln.LabelAuditCallback()
    fit = subject.build(Problem(96, 3, batch_size=48))
    audit = fit.method if isinstance(fit.method, ln.LabelAuditCallback) else audit
    with Mps() as mps:
        fit.run([audit] * (audit is not fit.method), strategy=SingleDeviceStrategy(DEVICE))
        audit.result.to_csv("issues.csv")
        fit.trainer.save_checkpoint("last.ckpt")
    return mps.faults


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
def test_a_fit_asks_nothing_of_mps_that_it_lacks(name):
    assert not faults_of_a_fit(*FITS[name])


@pytest.mark.slow
@pytest.mark.parametrize("table", ["classes.csv", "tags.csv"])
def test_the_command_asks_nothing_of_mps_that_it_lacks(table, monkeypatch):
    write_tables()
    monkeypatch.setattr(SingleDeviceStrategy, "root_device", property(lambda self: DEVICE, lambda self, device: None))
    with Mps() as mps:
        main(["run", table, "--out", "run", "--epochs", "3", "--accelerator", "cpu"])
    assert not mps.faults


CALLS = {
    "anchor_transition": lambda p, y, t: estimation.anchor_transition(p),
    "dual_t_transition": lambda p, y, t: estimation.dual_t_transition(p, y),
    "confident_learning_transition": lambda p, y, t: estimation.confident_learning_transition(p, y),
    "hoc_transition": lambda p, y, t: estimation.hoc_transition(p, y, steps=3),
    "check_transition": lambda p, y, t: noise.check_transition(t),
    "count_transition": lambda p, y, t: noise.count_transition(p.argmax(1), y, 3),
    "corrupt_labels": lambda p, y, t: noise.corrupt_labels(y, t, seed=0),
    "corrupt_multilabel": lambda p, y, t: noise.corrupt_multilabel((p > 0.3).long(), 0.2, 0.1, seed=0),
    "forward_corrected_loss": lambda p, y, t: losses.forward_corrected_loss(p, y, T),
    "backward_corrected_loss": lambda p, y, t: losses.backward_corrected_loss(p, y, t),
    "unbiased_loss": lambda p, y, t: losses.unbiased_loss(p[:, 0], (y > 0).long(), 0.2, 0.1),
    "clean_probability": lambda p, y, t: selection.clean_probability(p[:, 0]),
    "transition_error": lambda p, y, t: metrics.transition_error(t, T),
    "CleanAccuracy": lambda p, y, t: metrics.CleanAccuracy(t).to(p.device)(p, y),
    "find_label_issues": lambda p, y, t: ln.find_label_issues(y, p).scores,
    "find_label_issues-features": lambda p, y, t: ln.find_label_issues(y.float(), features=p).scores,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_function_takes_tensors_on_mps(name):
    labels = torch.arange(90) % 3
    arguments = (torch.randn(90, 3) + 2 * F.one_hot(labels)).softmax(1), labels, T.float()
    with Mps() as mps:
        result = CALLS[name](*(value.to(DEVICE) for value in arguments))
    assert not mps.faults
    close(result, CALLS[name](*arguments))


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (5, 4), (7, 13)])
@pytest.mark.parametrize("output", [(2, 2), (7, 6)])
def test_pooling_off_the_cpu_equals_adaptive_pooling(size, output):
    inputs = torch.randn(2, 3, *size)
    with Mps() as mps:
        pooled = _AveragePool(*output)(inputs.to(DEVICE))
    assert not mps.faults
    close(pooled, F.adaptive_avg_pool2d(inputs, output).double(), 1e-6)
    assert torch.equal(_AveragePool(*output)(inputs), F.adaptive_avg_pool2d(inputs, output))


@pytest.mark.parametrize(
    "build", [lambda: SmallCNN(1, 3), pytest.param(lambda: TorchvisionNetwork("alexnet", 3), marks=pytest.mark.slow)]
)
def test_a_network_takes_pictures_of_any_size_on_mps(build):
    network, inputs = build().eval(), torch.randn(2, 1, 20, 37)
    moved = copy.deepcopy(network)
    with Mps() as mps:
        logits = moved.to(DEVICE)(inputs.to(DEVICE))
    assert not mps.faults
    close(logits, network(inputs).double())
