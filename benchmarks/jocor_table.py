"""The MNIST table of the JoCoR paper (Wei et al., CVPR 2020, Table 2), at its full 200 epochs.

python benchmarks/jocor_table.py DATA [--only NOISE/METHOD ...]
"""

import argparse
import json
import logging
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from data import read_mnist
from lightning.pytorch import Callback, Trainer
from markdown_tables import table
from protocol import QUIET, Rows, predict
from torch import Tensor
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy import noise
from lightning_noisy.networks import MLP
from lightning_noisy.testing._subject import PlainModule

RESULTS = Path(__file__).with_suffix(".jsonl")
EPOCHS, DECAY_FROM, SCORED = 200, 80, 10
#: T, and the overall rate that the methods are told.
NOISES = {
    "symmetric": (noise.symmetric_transition(10, 0.5), 0.5),
    "class-map": (noise.class_map_transition(10, 0.4, noise.MNIST_CLASS_MAP), 0.2),
}


def softmax_twice(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss in the code of Co-teaching+, which gives probabilities to a function that expects logits."""
    return torch.nn.functional.cross_entropy(logits.softmax(1), labels, reduction="none")


def as_in_its_code(*networks: Any, noise_rate: float, **options: Any) -> ln.CoTeachingModule:
    """The authors' Co-teaching rounds the number kept down. It divides by that twice, which for Adam scales eps."""
    kept = int((1 - noise_rate) * 128)
    options["optimizer"] = partial(options["optimizer"], eps=1e-8 * kept)
    return ln.CoTeachingModule(*networks, noise_rate=1 - kept / 128, **options)


class PlusAsInItsCode(ln.CoTeachingPlusModule):
    """Also rounds the number kept down, unless that leaves none, and divides by it twice."""

    def select(self, losses: Tensor, labels: Tensor, rate: float) -> Tensor:
        kept = int((1 - rate) * int(losses.isfinite().sum()))
        return losses.argsort().argsort() < kept if kept else losses.isfinite()

    def compute_loss(self, step: ln.Step) -> Tensor:
        a, b = step.networks
        by_a, by_b = self.choose(step, a.losses, b.losses, among=self.disagreement(step))
        return (a.objective(weight=by_b) + b.objective(weight=by_a)) / by_a.sum().clamp_min(1)


METHODS: dict[str, Any] = {
    "ce": None,
    "co-teaching": ln.CoTeachingModule,
    "co-teaching-as-in-its-code": as_in_its_code,
    "co-teaching-plus": partial(ln.CoTeachingPlusModule, warmup_epochs=0),
    "co-teaching-plus-softmax-twice": partial(ln.CoTeachingPlusModule, warmup_epochs=0, loss=softmax_twice),
    "co-teaching-plus-as-in-its-code": partial(PlusAsInItsCode, warmup_epochs=0, loss=softmax_twice),
    "jocor": partial(ln.JoCoRModule, agreement_weight=0.95),
}
PAPER = {
    "symmetric": {"ce": 52.66, "co-teaching": 89.82, "co-teaching-plus": 95.80, "jocor": 96.64},
    "class-map": {"ce": 79.00, "co-teaching": 90.28, "co-teaching-plus": 93.28, "jocor": 95.24},
}


class Protocol(Callback):
    """The authors' schedule, and each network's test accuracy in the last epochs."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y, self.scores = x, y, []

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        for group in trainer.optimizers[0].param_groups if trainer.current_epoch >= DECAY_FROM else ():
            group.update(lr=1e-3 * (EPOCHS - trainer.current_epoch) / (EPOCHS - DECAY_FROM), betas=(0.1, 0.999))

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.current_epoch >= EPOCHS - SCORED:
            networks = module.networks() if hasattr(module, "peer") else [module.model]
            self.scores.append([float((predict(own, self.x).argmax(1) == self.y).float().mean()) for own in networks])


def run(folder: Path, cell: str) -> list[float]:
    (x, true), test = (read_mnist(folder, part) for part in ("train", "t10k"))
    protocol, (kind, method) = Protocol(*test), cell.split("/")
    (transition, rate), adam = NOISES[kind], partial(torch.optim.Adam, lr=1e-3, fused=True)
    torch.manual_seed(0)
    if (build := METHODS[method]) is None:
        module = PlainModule(MLP(784, 10), adam)
    else:
        module = build(MLP(784, 10), MLP(784, 10), 10, noise_rate=rate, ramp_epochs=10, optimizer=adam)
    rows = Rows(x, noise.corrupt_labels(true, transition, seed=1000))
    trainer = Trainer(max_epochs=EPOCHS, callbacks=[protocol], accelerator="cpu", **QUIET)
    trainer.fit(module, DataLoader(rows, 128, shuffle=True, drop_last=True, collate_fn=tuple))
    return [round(100 * mean(own), 2) for own in zip(*protocol.scores, strict=True)]


def saved() -> dict[str, dict[str, Any]]:
    return dict(map(json.loads, RESULTS.read_text().splitlines())) if RESULTS.exists() else {}


def paper_table() -> str:
    results, rows = saved(), []
    for kind, published in PAPER.items():
        for method in METHODS:
            paper = published[method.removesuffix("-as-in-its-code").removesuffix("-softmax-twice")]
            if scores := results.get(f"{kind}/{method}", {}).get("accuracy"):
                ours = ", ".join(f"{own:.1f}" for own in scores)
                rows.append([kind, method, f"{paper:.2f}", ours, f"{mean(scores) - paper:+.1f}"])
    return table(["Noise", "Method", "Paper", "Ours, each network", "Difference"], rows)


TABLES = {"jocor-table": paper_table}

if __name__ == "__main__":
    cells = [f"{kind}/{method}" for kind in NOISES for method in METHODS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=cells, default=cells)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for cell in (cell for cell in options.only if cell not in saved()):
        start = time.process_time()
        result = {"accuracy": run(options.data, cell), "seconds": round(time.process_time() - start)}
        with RESULTS.open("a") as file:
            print(json.dumps([cell, result]), file=file)
