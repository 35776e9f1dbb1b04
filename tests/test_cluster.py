"""Four ranks, other launchers, sharding, and what the ranks send each other."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import UserModule, close, dataset, trainer, weights
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import lightning_noisy as ln
from lightning_noisy.app.cli import main
from lightning_noisy.losses import GCELoss
from lightning_noisy.testing import Subject
from lightning_noisy.testing._pool import on_each_rank
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._traffic import Traffic

pytestmark = pytest.mark.slow
# Three of four ranks are padded.
ODD = Problem(size=45, batch_size=16, dtype=torch.float64)


def dealt(runner, data=None):
    data = dataset() if data is None else data
    return DataLoader(
        data, 8 // runner.world_size, sampler=DistributedSampler(data, runner.world_size, runner.global_rank)
    )


@pytest.mark.parametrize(
    "method", [ln.RobustTrainingCallback, ln.CoTeachingModule, ln.PESCallback, ln.SELFIECallback, ln.TRevisionModule]
)
def test_four_ranks_reach_the_weights_of_one(method):
    subject = Subject(method)
    for shared in on_each_rank(lambda: subject.build(ODD).run(devices=4, strategy="ddp").weights, 4):
        close(shared, subject.build(ODD).run().weights)


def test_class_weights_and_stacked_selections_across_ranks():
    def fit(**flags):
        torch.manual_seed(0)
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5]))
        module = ln.CoTeachingModule(nn.Linear(6, 3), None, 3, noise_rate=0.3, loss=loss)
        runner = trainer(ln.SelfPacedCallback(noise_rate=0.2), ln.ELRCallback(), max_epochs=4, **flags)
        runner.fit(module, dealt(runner, dataset(37)))
        return weights(module)

    close(on_each_rank(lambda: fit(devices=2, strategy="ddp"))[0], fit())


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize(
    ("subject", "per_row", "per_step", "per_example"),
    [
        (Subject(ln.LabelAuditCallback), 0, 0, 54),
        (Subject(ln.RobustTrainingCallback), 0, 16, 92),
        (Subject(ln.ELRCallback), 0, 16, 4 * 4 + 4),
        (Subject(ln.CoTeachingModule, {"noise_rate": 0.4}), 20, 0, 0),
    ],
    ids=["audit", "robust", "elr", "co-teaching"],
)
def test_the_bytes_sent_are_those_of_the_manual(world, subject, per_row, per_step, per_example):
    problem = Problem(size=1024, batch_size=256)

    def fit():
        traffic = Traffic()
        subject.build(problem).run([traffic], devices=world, strategy="ddp", max_epochs=3, validate=False)
        return traffic.steps, traffic.epochs

    steps, epochs = on_each_rank(fit, world)[0]
    assert {sum(step) for step in steps} == {per_row * problem.batch_size // world + per_step}
    compared_labels = 4096 if per_example else 0
    assert 0 <= sum(epochs[1]) - per_example * problem.size - compared_labels < 200
    assert 0 <= sum(epochs[2]) - per_example * problem.size < 200


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (4, 2)])
@pytest.mark.parametrize("method", [ln.RobustTrainingCallback, ln.PESCallback])
def test_an_epoch_end_checkpoint_resumes_on_another_number_of_ranks(method, before, after, tmp_path):
    def on(world, **flags):
        def fit(**devices):
            callbacks = [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)]
            return Subject(method).build(ODD).run(callbacks, enable_checkpointing=True, **flags, **devices).weights

        return fit() if world == 1 else on_each_rank(lambda: fit(devices=world, strategy="ddp"), world)[0]

    close(on(before), on(after, resume=tmp_path / "epoch=4.ckpt"))


def test_changing_ranks_within_an_epoch_is_reported(tmp_path):
    def fit():
        saver = ModelCheckpoint(tmp_path, "middle", every_n_train_steps=7)
        runner = trainer(ln.ELRCallback(), saver, enable_checkpointing=True, devices=2, strategy="ddp")
        runner.fit(UserModule(), dealt(runner))

    on_each_rank(fit)
    runner = trainer(ln.ELRCallback())
    with pytest.warns(UserWarning, match="within an epoch by 2 processes"):
        runner.fit(UserModule(), dealt(runner), ckpt_path=tmp_path / "middle.ckpt")


class Sharded(UserModule):
    def configure_model(self):
        if self.trainer.world_size > 1:
            for layer in (self.body, self.head):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def fsdp2(**sizes):
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 1} | sizes
    return {"devices": 2, "strategy": ModelParallelStrategy(**sizes, save_distributed_checkpoint=False)}


@pytest.mark.parametrize(
    "make",
    [
        lambda: [ln.RobustLossCallback(GCELoss()), ln.ELRCallback(), ln.SelfPacedCallback(), ln.LabelAuditCallback()],
        lambda: [ln.LossCorrectionCallback(), ln.LabelAuditCallback()],
        lambda: [
            ln.RobustTrainingCallback(average_weights=torch.distributed.is_initialized()),
            ln.LabelAuditCallback(),
        ],
    ],
    ids=["stacked", "forward", "robust"],
)
def test_sharded_training_equals_one_process_and_resumes(make, tmp_path):
    def fit(resume=None, **flags):
        module, callbacks = Sharded(), make()
        saver = ModelCheckpoint(tmp_path / str(len(flags)), "{epoch}", save_top_k=-1)
        runner = trainer(*callbacks, saver, enable_checkpointing=True, max_epochs=6, **flags)
        runner.fit(module, dealt(runner), ckpt_path=resume)
        whole = [getattr(p, "full_tensor", p.clone)().detach().flatten() for p in module.parameters()]
        return torch.cat([*whole, callbacks[-1].result.scores])

    expected = fit()
    close(on_each_rank(lambda: fit(**fsdp2()))[0], expected, 1e-4)
    close(on_each_rank(lambda: fit(tmp_path / "2" / "epoch=2.ckpt", **fsdp2()))[0], expected, 1e-4)


def test_sharding_is_refused_where_weights_are_needed():
    def refusals():
        cases = [
            (Sharded(), [ln.PESCallback()], {}, "PESCallback works on the network's weights"),
            (ln.CoTeachingModule(nn.Linear(6, 3), None, 3), [], {}, "CoTeachingModule works on"),
            (ln.TRevisionModule(nn.Linear(6, 3), 3), [], {}, "strategy='ddp'"),
            (Sharded(), [ln.ELRCallback()], {"data_parallel_size": 1, "tensor_parallel_size": 2}, "count twice"),
        ]
        for module, callbacks, sizes, message in cases:
            runner = trainer(*callbacks, **fsdp2(**sizes))
            with pytest.raises(ValueError, match=message):
                runner.fit(module, dealt(runner))
        return len(cases)

    assert on_each_rank(refusals) == [4, 4]


def test_the_manuals_cluster_job_starts_and_goes_on():
    root = Path(__file__).parents[1]
    for name in ("job.slurm", "job.yaml"):
        assert (root / "recipes/cluster" / name).read_text() in (root / "docs/guides/cluster.md").read_text(
            encoding="utf-8"
        )
    command = ["fit", "--config", str(root / "recipes/cluster/job.yaml"), "--ckpt_path", "last"]
    alone = ["--trainer.num_nodes=1", "--trainer.devices=1", "--trainer.strategy=auto", "--trainer.precision=32"]
    with pytest.warns(UserWarning, match="no last checkpoint"):
        main([*command, *alone, "--trainer.max_epochs=1"])
    main([*command, *alone, "--trainer.max_epochs=2"])
    audit = ln.LabelAuditCallback()
    audit.load_state_dict(torch.load("runs/job/last.ckpt", map_location="cpu")["callbacks"][audit.state_key])
    assert audit.state_dict()["progress"]["planned_epochs"] == 1
    assert audit.state_dict()["progress"]["ended"] == 1
    assert audit.result.flagged.any()


class Dealer(LightningDataModule):
    def train_dataloader(self):
        return ODD.loader(self.trainer)


def launched(**flags):
    """Also the main program of the processes that the tests below launch."""
    module, audit = Subject(ln.CoTeachingModule).build(ODD).module, ln.LabelAuditCallback()
    runner = trainer(audit, max_epochs=6, **flags)
    runner.fit(module, Dealer())
    return torch.cat([weights(module), audit.result.scores, torch.tensor([module.noise_rate])])


def run_together(*commands):
    processes = [
        subprocess.Popen([sys.executable, *arguments], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables)
        for arguments, variables in commands
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    close(torch.load("result.pt"), launched())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


linux = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")


@linux
def test_two_nodes():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    run_together(*(([__file__, "ddp", "2", "1"], meeting | {"NODE_RANK": node}) for node in "01"))


@linux
def test_torchrun():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run_together(([*torchrun, f"--master-port={free_port()}", __file__, "ddp", "1", "2"], {}))


@linux
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_results_come_back_to_the_parent(strategy):
    run_together(([__file__, strategy, "1", "2"], {}))


if __name__ == "__main__":
    torch.set_num_threads(1)
    result = launched(strategy=sys.argv[1], num_nodes=int(sys.argv[2]), devices=int(sys.argv[3]))
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        torch.save(result, "result.pt")
