"""Step time, end-of-epoch time and state, from 100,000 to 10,000,000 examples of 1,000 classes.

    python benchmarks/scale.py

A real Trainer runs 400 steps per epoch, on examples drawn from the whole range. So that an epoch's end has a full
table to work on, the rows that no step reached are first filled with copies of rows that one did.
"""

import json
import logging
import resource
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from markdown_tables import table
from protocol import QUIET
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

import lightning_noisy as ln
from lightning_noisy._files import write_text
from lightning_noisy._lightning._adapter import find_adapter
from lightning_noisy.core import ManagedPart
from lightning_noisy.testing._subject import PlainModule

RESULTS = Path(__file__).with_name("scale.json")
CLASSES, STEPS, BATCH = 1000, 400, 128
METHODS = {"ce": Callback, "audit": ln.LabelAuditCallback, "robust": ln.RobustTrainingCallback}


class Generated(Dataset):
    """Clusters with 30% wrong labels, computed from the index."""

    def __init__(self, size: int) -> None:
        self.size, self.centres = size, torch.randn(CLASSES, 32)

    def __len__(self) -> int:
        return self.size

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        index = torch.tensor(rows)
        true = index % CLASSES
        return self.centres[true], torch.where(index // CLASSES % 10 < 3, index // 7 % CLASSES, true)


class Clock(Callback):
    def __init__(self) -> None:
        self.drawn: list[Tensor] = []

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            self.start = time.thread_time()
        if (adapter := find_adapter(trainer)) is not None:
            self.drawn.append(torch.tensor(adapter.engine.examples.draw.indices))

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx + 1 < STEPS:
            return
        states = [] if (adapter := find_adapter(trainer)) is None else adapter.engine.parts
        for state in states:
            if isinstance(state, ManagedPart):
                state.flush()
        self.step = (time.thread_time() - self.start) / STEPS
        for values in (state.values for state in states if type(state) is ln.ExampleTable):
            seen = values[torch.cat(self.drawn)]
            for part in values.split(len(seen)):
                part.copy_(seen[: len(part)])
        self.start = time.thread_time()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.end = time.thread_time() - self.start


def bytes_in(saved: Any) -> int:
    if isinstance(saved, dict | list | tuple):
        return sum(map(bytes_in, saved.values() if isinstance(saved, dict) else saved))
    return saved.nbytes if isinstance(saved, Tensor) else 0


def measure(size: int) -> dict[str, Any]:
    result = {}
    for name, kind in METHODS.items():
        torch.manual_seed(0)
        method, clock, data = kind(), Clock(), Generated(size)
        loader = DataLoader(data, BATCH, sampler=RandomSampler(data, True, STEPS * BATCH), collate_fn=tuple)
        module = PlainModule(nn.Linear(32, CLASSES), lambda parameters: torch.optim.Adam(parameters, 1e-2))
        Trainer(max_epochs=2, callbacks=[method, clock], accelerator="cpu", **QUIET).fit(module, loader)
        result[name] = {"step": clock.step, "epoch_end": clock.end, "state": bytes_in(method.state_dict())}
        if name == "audit":
            start = time.thread_time()
            result[name] |= {"ranked": len(method.result.scores), "result": time.thread_time() - start}
    return result | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def scale_table() -> str:
    return table(
        ["Examples", "Method", "Step, as a ratio to CE", "End of epoch, seconds", "State, MiB"],
        (
            [
                f"{int(size):,}",
                name,
                f"{run[name]['step'] / run['ce']['step']:.2f}",
                f"{run[name]['epoch_end']:.1f}",
                f"{run[name]['state'] / 2**20:.0f}",
            ]
            for name in ("audit", "robust")
            for size, run in json.loads(RESULTS.read_text()).items()
        ),
    )


TABLES = {"scale": scale_table}

if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    measure(10_000)  # The first fit in a process is slower.
    for size in (100_000, 1_000_000, 10_000_000):
        if str(size) not in saved:
            saved[str(size)] = measure(size)
            write_text(RESULTS, json.dumps(saved, indent=1) + "\n")
