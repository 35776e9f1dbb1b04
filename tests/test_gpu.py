"""What only a GPU can show. Run with ``make test-gpu``."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from test_contract import METHODS, OPTIONS
from test_position_contract import OWN_CODE

import lightning_noisy as ln
from lightning_noisy.app.cli import main
from lightning_noisy.testing import Subject
from lightning_noisy.testing._pool import on_each_rank
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import adam

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
LEARNING = Problem(size=800, batch_size=64)


@pytest.fixture(params=METHODS, ids=lambda method: method.__name__)
def subject(request):
    return Subject(request.param, **OPTIONS.get(request.param.__name__, {}))


def draws_on_the_device(subject):
    """Mixing and re-initialising use the device's generator, whose numbers differ from the CPU's."""
    return getattr(subject.method, "mixes_inputs", False) or subject.method is ln.PESCallback


def test_cuda_gives_the_cpus_answer(subject):
    if draws_on_the_device(subject):
        cpu, cuda = (subject.build(LEARNING, adam).run(max_epochs=16, accelerator=on) for on in ("cpu", "cuda"))
        assert cuda.problem.accuracy(cuda.module) > cpu.problem.accuracy(cpu.module) - 0.05
    else:
        cpu, cuda = (subject.build(Problem(dtype=torch.float64)).run(accelerator=on) for on in ("cpu", "cuda"))
        torch.testing.assert_close(cuda.weights, cpu.weights, rtol=0, atol=1e-4)


def test_half_precision_learns_as_well(subject):
    def accuracy(precision):
        fits = [subject.build(LEARNING, adam, seed) for seed in range(3)]
        return sum(fit.run(max_epochs=12, accelerator="cuda", precision=precision).accuracy for fit in fits) / 3

    full, *halves = map(accuracy, ("32-true", "16-mixed", "bf16-mixed"))
    assert min(halves) > full - 0.05


class RaiseOnSynchronisation(Callback):
    steps = 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.current_epoch:
            torch.cuda.set_sync_debug_mode("error")
            self.steps += 1

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx + 1 == trainer.num_training_batches:
            torch.cuda.set_sync_debug_mode("default")


def test_no_step_waits_for_the_device(subject):
    probe = RaiseOnSynchronisation()
    try:
        subject.build(Problem()).run([probe], accelerator="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert probe.steps == 35


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_moves_between_devices(subject, first, second):
    class Save(Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 5:
                trainer.save_checkpoint("moved.ckpt")

    problem = Problem(dtype=torch.float64)
    unbroken = subject.build(problem).run([Save()], accelerator=first)
    resumed = subject.build(problem, seed=1).run(accelerator=second, resume="moved.ckpt")
    assert resumed.weights.isfinite().all()
    if not draws_on_the_device(subject):
        torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=1e-4)


def test_two_ranks_sharing_the_card_agree(subject):
    def fit():
        strategy = DDPStrategy(parallel_devices=[torch.device("cuda", 0)] * 2, process_group_backend="gloo")
        problem = Problem(size=45, batch_size=4, dtype=torch.float64)
        return subject.build(problem).run(accelerator="auto", devices="auto", strategy=strategy).weights

    assert torch.equal(*on_each_rank(fit))


def test_inductor_gives_the_eager_answer():
    eager, compiled = (Subject(ln.RobustTrainingCallback).build(LEARNING) for _ in range(2))
    compiled.module.model.compile()
    torch.testing.assert_close(*(fit.run(accelerator="cuda").weights for fit in (eager, compiled)), rtol=0, atol=1e-2)


def test_the_audit_is_written_from_a_fit_on_the_device(tmp_path):
    result = Subject(ln.LabelAuditCallback).build(LEARNING, adam).run(accelerator="cuda").method.result
    result.to_html("report.html")
    result.to_csv("issues.csv")
    assert result.scores.device.type == "cpu"
    assert abs(result.noise_rate - LEARNING.noise_rate) < 0.1


def test_run_on_the_device():
    main(["run", "digits", "--out", "out", "--epochs", "30", "--accelerator", "cuda", "--precision", "16-mixed"])
    assert json.loads(Path("out/metrics.json").read_text())["test_accuracy"] > 0.85


@pytest.mark.parametrize("labels", ["tokens", "pixels"])
@pytest.mark.parametrize("method", OWN_CODE, ids=lambda method: method.__name__)
def test_positions_give_the_cpus_answer_and_never_wait(method, labels):
    subject, probe = Subject(method, **OPTIONS.get(method.__name__, {}), labels=labels), RaiseOnSynchronisation()
    try:
        cuda = subject.build(Problem(dtype=torch.float64)).run([probe], accelerator="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(cuda.weights, subject.build(cuda.problem).run().weights, rtol=0, atol=1e-3)
