"""Each method's cost in this checkout, against another revision of the package.

    python benchmarks/regression.py REVISION [--methods ELRCallback ...] [--repeats 3]

Both run in one process and take turns, an epoch each, on a network so small that the package's own work shows.
It prints the ratio of their times, epoch ends included, and how many of the package's files run in a step.
"""

import argparse
import importlib
import logging
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from markdown_tables import table
from protocol import QUIET, Rows
from speed import take_turns
from torch.utils.data import DataLoader

import lightning_noisy as ln

SIZE, BATCH_SIZE, EPOCHS = 3200, 32, 12
METHODS = [name for name in ln.__all__ if name.endswith(("Callback", "Module", "Classifier"))]
METHODS.remove("ObjectiveCallback")


def import_revision(revision: str, folder: Path) -> ModuleType:
    """The package as it was, under another name."""
    root = Path(__file__).parents[1]
    archive = subprocess.run(
        ["git", "archive", f"{revision}:lightning_noisy"], cwd=root, stdout=subprocess.PIPE, check=True
    )
    (home := folder / "earlier").mkdir()
    subprocess.run(["tar", "-x", "-C", home], input=archive.stdout, check=True)
    for path in home.rglob("*.py"):
        path.write_text(path.read_text().replace("lightning_noisy", "earlier"))
    sys.path.append(str(folder))
    return importlib.import_module("earlier")


def build(package: ModuleType, name: str) -> Any:
    parts = ("testing", "testing._problems", "losses")
    testing, problems, losses = (importlib.import_module(f"{package.__name__}.{part}") for part in parts)
    arguments = {"loss": losses.GCELoss()} if name == "RobustLossCallback" else {}
    return testing.Subject(getattr(package, name), arguments, hidden=32).build(problems.Problem(SIZE))


def module_and_callbacks(package: ModuleType, name: str) -> tuple[Any, list[Callback]]:
    fit = build(package, name)
    return fit.module, [] if fit.method is fit.module else [fit.method]


class FilesInAStep(Callback):
    """The package's files whose code runs between the starts of two steps in the last epoch, the network's apart."""

    def __init__(self, package: ModuleType) -> None:
        self.root, self.files = Path(package.__file__).parent, set()

    def note(self, frame: Any, event: str, _: Any) -> None:
        if event == "call" and (path := Path(frame.f_code.co_filename)).is_relative_to(self.root):
            self.files.add(path.relative_to(self.root).as_posix())

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        sys.setprofile(self.note if (trainer.current_epoch, batch_idx) == (EPOCHS - 1, 20) else None)
        self.files -= {"networks.py", "testing/_subject.py"}


def measure(name: str, earlier: ModuleType, repeats: int) -> list[Any]:
    x, y, _ = build(ln, name).problem.draw(SIZE, 1)
    loader = partial(DataLoader, Rows(x, y), BATCH_SIZE, collate_fn=tuple)
    files, ratios, packages = [], [], [earlier, ln]
    for package in packages:
        (module, callbacks), counter = module_and_callbacks(package, name), FilesInAStep(package)
        Trainer(max_epochs=EPOCHS, callbacks=[*callbacks, counter], accelerator="cpu", **QUIET).fit(module, loader())
        files.append(sorted(counter.files))
    for _ in range(repeats):
        packages.reverse()
        fits = {package.__name__: partial(module_and_callbacks, package, name) for package in packages}
        turns = take_turns(fits, loader, EPOCHS, "cpu")
        ratios.append(sum(turns[ln.__name__].seconds[1:]) / sum(turns["earlier"].seconds[1:]))
    print(name, *files[1], file=sys.stderr, flush=True)
    return [name, f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", *map(len, files)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        package = import_revision(options.revision, Path(scratch))
        rows = [measure(name, package, options.repeats) for name in options.methods if hasattr(package, name)]
    print(table(["Method", "Time, now over then", "Files then", "Files now"], rows))
