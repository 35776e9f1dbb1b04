"""A scheduler's signals, which reach the loader's workers too. Each test signals only processes that it started."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import UserModule, dataset, loader, trainer
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import nn

import lightning_noisy as ln
from lightning_noisy._lightning._workers import with_patient_workers
from lightning_noisy.testing._pool import on_each_rank

pytestmark = pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs sigwaitinfo")
WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}


class Scheduler(Callback):
    """At the third step, has another process signal this rank and the workers that it started during the fit."""

    def __init__(self, number):
        self.number, self.others = int(number), multiprocessing.active_children()

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            self.workers = [child.pid for child in multiprocessing.active_children() if child not in self.others]
            code = f"import os, time; [os.kill(p, {self.number}) for p in {[os.getpid(), *self.workers]}]"
            subprocess.run([sys.executable, "-S", "-c", f"{code}; time.sleep(0.3)"], check=True)


@pytest.mark.slow
def test_sigterm_to_training_and_validation_workers_leaves_every_ranks_rows(tmp_path):
    def fit():
        callbacks = [ln.ELRCallback(), scheduler := Scheduler(signal.SIGTERM), OnExceptionCheckpoint(tmp_path, "last")]
        fitter = trainer(*callbacks, devices=2, strategy="ddp", num_sanity_val_steps=1, enable_checkpointing=True)
        loaders = loader(dataset(400), **WORKERS), loader(persistent_workers=True, **WORKERS)
        with pytest.raises(SystemExit):
            fitter.fit(ln.NoisyClassifier(nn.Linear(6, 3), 3), *loaders)
        return len(scheduler.workers)

    assert on_each_rank(fit) == [2, 2]
    elr = ln.ELRCallback()
    elr.load_state_dict(torch.load(tmp_path / "last.ckpt")["callbacks"][elr.state_key])
    assert (elr.targets.values.sum(1) > 0).sum() == 3 * 2 * 8


@pytest.mark.parametrize("number", ["SIGUSR1", "SIGHUP"])
def test_only_the_rank_acts_on_the_requeue_signal(number, tmp_path, monkeypatch):
    def scontrol(command):
        with (tmp_path / "requeued").open("a") as file:
            print(os.getpid(), file=file)
        return 0

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    number = getattr(signal, number)
    fitter = trainer(ln.ELRCallback(), Scheduler(number), plugins=SLURMEnvironment(requeue_signal=number), max_epochs=1)
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", scontrol):
        fitter.fit(UserModule(), loader(dataset(80), **WORKERS))
    assert (tmp_path / "requeued").read_text().split() == [str(os.getpid())]
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert fitter.global_step == 10


def test_a_worker_still_ends_when_its_parent_asks():
    given, others = loader(**WORKERS), multiprocessing.active_children()
    next(batches := iter(with_patient_workers(given, 0, None)))
    (worker,) = set(multiprocessing.active_children()) - set(others)
    worker.terminate()
    worker.join(10)
    assert (worker.exitcode, given.worker_init_fn) == (0, None)
    del batches


@pytest.mark.parametrize("own", [None, lambda worker: random.seed(5)])
def test_workers_are_seeded_as_without_this_library(own):
    class Drawn(torch.utils.data.TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + random.random(), y

    def fit(*callbacks):
        module = UserModule()
        with mock.patch.dict(os.environ):
            seed_everything(1, workers=True)
            trainer(*callbacks).fit(module, loader(Drawn(*dataset().tensors), worker_init_fn=own, **WORKERS))
        return module.head.weight

    assert torch.equal(fit(ln.LabelAuditCallback()), fit())


@pytest.mark.parametrize("saved", [[], ["last.ckpt", "hpc_ckpt_1.ckpt"], ["hpc_ckpt_1.ckpt", "last.ckpt"]])
def test_the_job_script_resumes_from_the_newest_checkpoint(saved):
    Path("runs/job").mkdir(parents=True)
    for time, name in enumerate(saved):
        Path("runs/job", name).touch()
        os.utime(Path("runs/job", name), (time, time))
    script = (Path(__file__).parents[1] / "recipes/cluster/job.slurm").read_text()
    said = subprocess.run(["bash", "-c", f'srun() {{ echo "$@"; }}\n{script}'], capture_output=True, text=True)
    assert said.stdout.split()[-2:] == ["--ckpt_path", f"runs/job/{saved[-1]}" if saved else "last"]
