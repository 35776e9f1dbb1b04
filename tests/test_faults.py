"""Ranks that are killed or told to stop, and losses that are not numbers."""

import os
import signal
from unittest import mock

import pytest
import torch
from helpers import close
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from test_contract import METHODS, OPTIONS
from test_runtime import Remember

import lightning_noisy as ln
from lightning_noisy._lightning import find_adapter
from lightning_noisy.core import Method, save_method
from lightning_noisy.testing import Subject
from lightning_noisy.testing._pool import on_each_rank
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._resume import _SeedEachEpoch

PROBLEM = Problem(size=47, batch_size=16, dtype=torch.float64)
STAGED = [method for method in METHODS if method.plan is not Method.plan]
TWO = {"devices": 2, "strategy": "ddp"}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


class Fault(Callback):
    """Signals one rank in the middle of an epoch's second step, once in each phase."""

    def __init__(self, number, rank, folder):
        self.number, self.rank, self.folder = number, rank, folder

    def on_before_backward(self, trainer, module, loss):
        mark = self.folder / f"struck-{find_adapter(trainer).run.phase_began}"
        if trainer.global_rank == self.rank and trainer.global_step % 3 == 1 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), self.number)


class Record(Callback):
    """Notes each phase's one-off action, by wrapping the hook."""

    def __init__(self, method, path):
        self.method, self.path = method, path

    def setup(self, trainer, module, stage):
        original = self.method.begin_phase

        def noted(run):
            if trainer.is_global_zero:
                with self.path.open("a") as file:
                    print(run.epoch, file=file)
            original(run)

        self.method.begin_phase = noted


@posix
@pytest.mark.slow
@pytest.mark.parametrize("method", STAGED, ids=lambda method: method.__name__)
def test_a_rank_killed_in_each_phase(method, tmp_path):
    subject, last = Subject(method, **OPTIONS.get(method.__name__, {})), tmp_path / "last.ckpt"

    def fit(*callbacks):
        saver = ModelCheckpoint(tmp_path, "last", save_on_train_epoch_end=True, enable_version_counter=False)
        resume = last if last.exists() else None
        built = subject.build(PROBLEM)
        return built.run([_SeedEachEpoch(), *callbacks, saver], resume=resume, enable_checkpointing=True, **TWO).weights

    expected = on_each_rank(fit)[0]
    last.unlink()
    deaths = 0
    while isinstance(
        (results := on_each_rank(lambda: fit(Fault(signal.SIGKILL, 1, tmp_path)), may_fail=True))[1], AssertionError
    ):
        assert "died" in str(results[1])
        deaths += 1
    assert deaths >= 2
    close(results[0], expected, 1e-6)


@posix
@pytest.mark.slow
@pytest.mark.parametrize("method", STAGED, ids=lambda method: method.__name__)
def test_sigterm_in_each_phase(method, tmp_path):
    subject, last = Subject(method, **OPTIONS.get(method.__name__, {})), tmp_path / "last.ckpt"
    observer = [] if issubclass(method, ln.MultiLabelNoisyClassifier) else [Remember()]

    def fit():
        built, resume = subject.build(PROBLEM), last if last.exists() else None
        extras = [Fault(signal.SIGTERM, 1, tmp_path), Record(built.method, tmp_path / "began"), *observer]
        try:
            built.run(
                [*extras, OnExceptionCheckpoint(tmp_path, "last")], resume=resume, enable_checkpointing=True, **TWO
            )
        except SystemExit:
            return built.trainer.global_step, [int(each.visits.values.sum()) for each in observer]
        return None, built.weights

    stops = 0
    while (results := on_each_rank(fit))[0][0] is not None:
        assert results[0] == results[1]
        stops += 1
    began = (tmp_path / "began").read_text().split()
    assert len(began) == len(set(began)) == stops >= 2
    assert torch.equal(results[0][1], results[1][1])
    assert results[0][1].isfinite().all()


@posix
@pytest.mark.slow
def test_the_checkpoint_at_sigterm_holds_every_ranks_rows(tmp_path):
    def fit():
        callbacks = [Fault(signal.SIGTERM, 0, tmp_path), OnExceptionCheckpoint(tmp_path, "last")]
        with pytest.raises(SystemExit):
            Subject(ln.ELRCallback).build(PROBLEM).run(callbacks, enable_checkpointing=True, **TWO)

    on_each_rank(fit)
    elr = ln.ELRCallback()
    elr.load_state_dict(torch.load(tmp_path / "last.ckpt")["callbacks"][elr.state_key])
    assert (elr.targets.values.sum(1) > 0).sum() == 2 * PROBLEM.batch_size


@posix
@pytest.mark.slow
def test_slurms_requeue_signal_saves_between_steps(tmp_path):
    class AsSlurm(Callback):
        def on_train_start(self, trainer, module):
            signal.signal(signal.SIGUSR1, trainer._signal_connector._slurm_sigusr_handler_fn)

    def fit():
        scontrol = mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0)
        with scontrol as called, mock.patch.dict(os.environ, SLURM_JOB_ID="7"):
            callbacks = [AsSlurm(), Fault(signal.SIGUSR1, 1, tmp_path)]
            Subject(ln.ELRCallback).build(PROBLEM).run(callbacks, default_root_dir=tmp_path, max_epochs=1, **TWO)
        return called.call_count

    assert on_each_rank(fit) == [1, 0]
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == 2


def floats(saved):
    if isinstance(saved, dict) and "rows" in saved:
        # A table's last row only catches what is thrown away.
        yield from () if saved["rows"] is None else [saved["rows"][:-1]]
    elif isinstance(saved, dict | list | tuple):
        for value in saved.values() if isinstance(saved, dict) else saved:
            yield from floats(value)
    elif isinstance(saved, float | torch.Tensor):
        yield torch.as_tensor(saved)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.__name__)
@pytest.mark.slow
def test_a_nan_on_one_example_reaches_no_table_and_no_other_example(method):
    def spoil_first_row(layer, inputs, logits):
        if not layer.training:
            return logits
        # As under a gradient scaler, the NaN reaches the loss and not the weights.
        return torch.cat([torch.full_like(logits[:1], torch.nan), logits[1:]])

    class ForgiveGradients(Callback):
        def on_after_backward(self, trainer, module):
            for name, parameter in module.named_parameters():
                if parameter.grad is not None and "." not in name:
                    parameter.grad.nan_to_num_()

    fit = Subject(method, **OPTIONS.get(method.__name__, {})).build(Problem(size=160, batch_size=32))
    start = fit.weights
    for name, layer in fit.module.named_modules():
        if name in ("model", "peer"):
            layer.register_forward_hook(spoil_first_row)
    fit.run([ForgiveGradients()])
    assert not any(values.isnan().any() for values in floats(save_method(fit.method)))
    assert fit.weights.isfinite().all()
    assert not torch.equal(fit.weights, start)
    for name, value in fit.trainer.callback_metrics.items():
        assert not name.endswith("selected_share") or value > 0
