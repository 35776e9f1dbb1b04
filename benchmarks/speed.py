"""The time of a whole fit under each method, as a ratio to plain Lightning cross-entropy.

    python benchmarks/speed.py operations mlp resnet [--repeats 3] [--device cuda]

All the fits of a setting run in one process and take turns, an epoch each, so they meet the same machine.
Building the module, the set-up and the epochs' ends all count. On a CPU the clock is the thread's own.
"""

import argparse
import json
import logging
import statistics
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from markdown_tables import table
from protocol import QUIET, Rows
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

import lightning_noisy as ln
from lightning_noisy import losses, noise
from lightning_noisy._files import write_text
from lightning_noisy.networks import MLP
from lightning_noisy.testing._cost import OperationCount
from lightning_noisy.testing._subject import PlainModule

RESULTS = Path(__file__).with_name("speed.json")
# Rows, the shape of each, and epochs.
SETTINGS = {
    "mlp": (12_800, (784,), 30),
    "operations": (12_800, (784,), 4),
    "resnet": (2048, (3, 32, 32), 4),
}
# These fit a probe to the features when the first epoch ends, which is much of their cost in a short fit.
PROBING = ("audit", "audit and robust", "co-teaching")


class Engaged(ln.RobustTrainingCallback):
    """With soft targets and weights, which is when it costs most, whatever the labels are."""

    def end_epoch(self, run: ln.Run) -> None:
        super().end_epoch(run)
        top = self.posterior._recent.values
        self.posterior._table = [top.classes.clone(), top.probs.clone()]


def methods(network: Callable[[], nn.Module], epochs: int) -> dict[str, Callable[[], tuple[Any, list[Callback]]]]:
    def attached(*callbacks: Callback) -> tuple[Any, list[Callback]]:
        return PlainModule(network(), torch.optim.Adam), list(callbacks)

    third = epochs // 3
    return {
        "ce": attached,
        "ce, again": attached,
        "audit": lambda: attached(ln.LabelAuditCallback()),
        "robust": lambda: attached(Engaged()),
        "audit and robust": lambda: attached(ln.LabelAuditCallback(), Engaged()),
        "elr": lambda: attached(ln.ELRCallback()),
        "gce": lambda: attached(ln.RobustLossCallback(losses.GCELoss())),
        "co-teaching": lambda: (ln.CoTeachingModule(network(), network(), 10), []),
        "co-teaching, rate given": lambda: (ln.CoTeachingModule(network(), network(), 10, noise_rate=0.4), []),
        "pes": lambda: attached(ln.PESCallback(epochs=[third, third])),
        "t-revision": lambda: (ln.TRevisionModule(network(), 10), []),
    }


class Turns(Callback):
    """Runs one epoch, with everything up to the next epoch's first step, and hands the machine on."""

    def __init__(self, device: str) -> None:
        self.go, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.device, self.seconds, self.finished = device, [], False

    def clock(self) -> float:
        if self.device == "cpu":
            return time.thread_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0 and trainer.current_epoch:
            self.hand_on()
            self.wait()

    def wait(self) -> None:
        self.go.acquire()
        self.start = self.clock()

    def hand_on(self) -> None:
        self.seconds.append(self.clock() - self.start)
        self.done.release()


def measure(setting: str, device: str, only: list[str], epochs: int | None) -> dict[str, float]:
    size, shape, epochs = *SETTINGS[setting][:2], epochs or SETTINGS[setting][2]
    torch.manual_seed(0)
    true = torch.randint(10, (size,))
    x = 0.1 * torch.randn(10, *shape)[true] + torch.randn(size, *shape)
    y = noise.corrupt_labels(true, noise.symmetric_transition(10, 0.4), seed=0)
    if setting == "operations":
        loader = partial(DataLoader, Rows(x.to(device), y.to(device)), 128, shuffle=True, collate_fn=tuple)
    else:
        loader = partial(DataLoader, TensorDataset(x, y), 128, shuffle=True)
    network = partial(resnet18, num_classes=10) if setting == "resnet" else partial(MLP, 784, 10)
    if setting == "operations":
        return count_operations(methods(network, epochs), loader, device)
    chosen = {name: build for name, build in methods(network, epochs).items() if not only or name in ("ce", *only)}
    # The process's first fit would be charged with loading the libraries.
    few = partial(DataLoader, TensorDataset(x[:128], y[:128]), 64)
    take_turns({"audit": methods(network, epochs)["audit"]}, few, 1, device)
    turns = take_turns(chosen, loader, epochs, device)
    plain = turns.pop("ce").seconds
    result = {"ce, ms per step": 1000 * statistics.median(plain) * 128 / size}
    result |= {name: sum(turn.seconds) / sum(plain) for name, turn in turns.items()}
    later = {name: sum(turn.seconds[1:]) / sum(plain[1:]) for name, turn in turns.items()}
    result |= {f"{name}, after epoch 1": later[name] for name in PROBING if name in later}
    return {name: round(value, 3) for name, value in result.items()}


def count_operations(chosen: dict[str, Any], loader: Callable[[], Any], device: str) -> dict[str, float]:
    """In a step of the last epoch, views included: those of plain training, and those that each method adds."""
    counts = {}
    for name in ("ce", "audit", "robust", "audit and robust", "elr", "gce", "co-teaching"):
        (module, callbacks), counter = chosen[name](), OperationCount()
        flags = {"max_epochs": 4, "accelerator": device, "devices": 1, **QUIET}
        Trainer(callbacks=[*callbacks, counter], **flags).fit(module, loader())
        counts[name] = statistics.median(counter.epochs[-1])
    plain = counts.pop("ce")
    return {"ce": plain} | {name: count - plain for name, count in counts.items()}


def take_turns(chosen: dict[str, Any], loader: Callable[[], Any], epochs: int, device: str) -> dict[str, Turns]:
    """Run a fit for each function that builds a module and its callbacks, an epoch of each in turn."""
    turns = {name: Turns(device) for name in chosen}

    def fit(name: str) -> None:
        turn = turns[name]
        turn.wait()
        try:
            torch.set_flush_denormal(True)
            module, callbacks = chosen[name]()
            trainer = Trainer(max_epochs=epochs, callbacks=[*callbacks, turn], accelerator=device, devices=1, **QUIET)
            trainer.fit(module, loader())
        finally:
            turn.finished = True
            turn.hand_on()

    with ThreadPoolExecutor(len(turns)) as pool:
        fits = [pool.submit(fit, name) for name in turns]
        while running := [turn for turn in turns.values() if not turn.finished]:
            for turn in running:
                turn.go.release()
                turn.done.acquire()
        for each in fits:
            each.result()
    return turns


def ratios_table() -> str:
    results = json.loads(RESULTS.read_text())

    def summary(name: str, runs: list[dict[str, float]]) -> str:
        if not (values := [run[name] for run in runs if name in run]):
            return "-"
        if all(float(value).is_integer() for value in values) and values[0] > 2:
            return f"{values[0]:.0f}"
        spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
        return f"{statistics.median(values):.2f}{spread}"

    names = dict.fromkeys(name for runs in results.values() for name in runs[0])
    return table(["", *results], ([name, *(summary(name, runs) for runs in results.values())] for name in names))


TABLES = {"speed": ratios_table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="+", choices=SETTINGS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--methods", nargs="+", default=[])
    parser.add_argument("--epochs", type=int, help="a GPU needs more, as its epochs are short")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    hardware = "CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    for setting in options.settings:
        runs = []
        for _ in range(1 if setting == "operations" else options.repeats):
            runs.append(measure(setting, options.device, options.methods, options.epochs))
            saved = json.loads(options.results.read_text()) if options.results.exists() else {}
            write_text(options.results, json.dumps(saved | {f"{setting}, {hardware}": runs}, indent=1) + "\n")
            print(setting, hardware, runs[-1], flush=True)
