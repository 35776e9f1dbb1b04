"""What the callbacks add to a U-Net's step, in time and in peak memory, and what they keep of 100,000 masks.

python benchmarks/position_cost.py
"""

import gc
import json
import logging
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from markdown_tables import table
from positions import Module
from protocol import QUIET
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

import lightning_noisy as ln
from lightning_noisy._files import write_text
from lightning_noisy.networks import UNet

RESULTS = Path(__file__).with_suffix(".json")
CALLBACKS = {
    "plain": list,
    "audit": lambda: [ln.LabelAuditCallback()],
    "robust": lambda: [ln.RobustTrainingCallback()],
    "both": lambda: [ln.LabelAuditCallback(), ln.RobustTrainingCallback()],
}
# The U-Net's width, the classes, the pictures' side and the batch size.
SETTINGS = [(32, 11, 128, 4), (32, 2, 128, 4), (16, 11, 64, 8)]
ROUNDS, STEPS = 4, 6


class Masks(Dataset):
    def __init__(self, count: int, side: int, classes: int) -> None:
        self.count, self.example = count, (torch.randn(3, side, side), torch.randint(classes, (side, side)))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> Any:
        return self.example


class Clock(Callback):
    """The processor time between the starts of steps, so that every hook counts. The first step is left out."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.times.append(time.process_time())

    @property
    def steps(self) -> list[float]:
        return [after - before for before, after in zip(self.times[1:], self.times[2:], strict=False)]


def fit(setting: tuple[int, ...], callbacks: list[Any], steps: int, count: int = 1000) -> None:
    width, classes, side, size = setting
    trainer = Trainer(max_epochs=1, limit_train_batches=steps, callbacks=callbacks, devices=1, **QUIET)
    trainer.fit(Module(UNet(3, classes, width), False), DataLoader(Masks(count, side, classes), size))


def peak_memory(setting: tuple[int, ...], name: str) -> int:
    """Of all the tensors of a short fit on few examples, so that the tables do not count."""
    # An earlier fit's tensors must not be freed within this one.
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        fit(setting, CALLBACKS[name](), 3, 3 * setting[-1])
    events = [own for own in profiler.profiler.kineto_results.events() if own.name() == "[memory]"]
    return int(torch.tensor([own.nbytes() for own in sorted(events, key=lambda own: own.start_ns())]).cumsum(0).max())


def report() -> str:
    saved = json.loads(RESULTS.read_text())
    steps = table(["U-Net", "Plain step", "Audit", "Robust", "Both"], saved["steps"])
    return f"{steps}\n\nFor 100,000 masks of 512 × 512, both callbacks together keep {saved['state_mib']} MiB."


TABLES = {"position-cost": report}


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = []
    for setting in SETTINGS:
        times: dict[str, list[float]] = {name: [] for name in CALLBACKS}
        for _ in range(ROUNDS):
            for name, make in CALLBACKS.items():
                fit(setting, [clock := Clock(), *make()], STEPS)
                times[name] += clock.steps
        step = {name: statistics.median(own) for name, own in times.items()}
        peak = {name: peak_memory(setting, name) for name in CALLBACKS}
        ratios = [f"{step[name] / step['plain']:.2f}, {peak[name] / peak['plain']:.2f}" for name in list(CALLBACKS)[1:]]
        rows.append(["{} wide, {} classes, {} pixels".format(*setting), f"{1000 * step['plain']:.0f} ms", *ratios])
    fit((2, 11, 512, 1), callbacks := CALLBACKS["both"](), 2, 100_000)
    saved = tree_leaves([[callback.state_dict() for callback in callbacks]])
    state = sum(own.nbytes for own in saved if torch.is_tensor(own)) >> 20
    write_text(RESULTS, json.dumps({"steps": rows, "state_mib": state}, indent=1) + "\n")
    print(report())


if __name__ == "__main__":
    main()
