"""Copies and strays, against cleanlab's Datalab (``pip install "cleanlab[datalab]"``).

OMP_NUM_THREADS=1 python benchmarks/copies.py DATA
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from data import FASHION, Rows, read_fashion
from lightning.pytorch import Callback, Trainer
from markdown_tables import cell, table
from planted import SETS, kinds_of, plant
from protocol import QUIET, predict
from results_file import read_saved, save
from sklearn.metrics import f1_score
from torch import Tensor
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy import workflow
from lightning_noisy.networks import MLP
from lightning_noisy.posterior import copies_and_strays

RESULTS = Path(__file__).with_suffix(".json")
# The thresholds were chosen on seed 0.
SEEDS = (1, 2, 3)
FIVEFOLD_SETS, FIVEFOLD_SEEDS, FIVEFOLD_ROWS = ("news", "cifar", "fashion", "labelme", "music"), (2, 3), 700
REPEATS = {"once": (1, 0.0), "exact": (5, 0.0), "jittered": (5, 0.05)}
WAYS = ("features", "fit", "run")
SIZES = (10_000, 50_000, 250_000)
EPOCHS = 10


@cache
def marks(name: str, kind: str, seed: int, folder: Path) -> tuple[np.ndarray, dict[str, dict[str, np.ndarray]]]:
    """What was planted; and by library, the rows that it takes for copies and for strays."""
    from cleanlab import Datalab

    features, labels, _, planted = plant(name, kind, seed, folder)
    duplicates, outliers = copies_and_strays(features, torch.tensor(labels), int(labels.max()) + 1)
    with contextlib.redirect_stdout(io.StringIO()):
        lab = Datalab({"label": labels}, label_name="label", verbosity=0)
        # It takes no sparse matrix.
        dense = features.toarray() if hasattr(features, "toarray") else features
        lab.find_issues(features=dense, issue_types={"near_duplicate": {}, "outlier": {}})
    return planted, {
        "ours": {"copies": duplicates.numpy() >= 0, "strays": outliers.numpy() > 0.5},
        "datalab": {"copies": lab.issues.is_near_duplicate_issue.values, "strays": lab.issues.is_outlier_issue.values},
    }


def finding(name: str, kind: str, seed: int, folder: Path) -> dict[str, float]:
    planted, found = marks(name, kind, seed, folder)
    if kind == "none":
        return {f"{who} {what}": 100 * rows.mean() for who, both in found.items() for what, rows in both.items()}
    what = "copies" if kind in kinds_of(name)[0] else "strays"
    figures = {who: 100 * f1_score(planted, both[what]) for who, both in found.items()}
    if what == "copies":
        # The sets have near copies of their own, whose truth is not known.
        before = np.any([both[what] for both in marks(name, "none", seed, folder)[1].values()], 0)
        kept = planted | ~np.pad(before, (0, len(planted) - len(before)))
        figures |= {f"{who} apart": 100 * f1_score(planted[kept], both[what][kept]) for who, both in found.items()}
    return figures


def fit(x: Tensor, y: Tensor, seed: int, *callbacks: Callback) -> ln.NoisyClassifier:
    torch.manual_seed(seed)
    module = ln.NoisyClassifier(MLP(x.shape[1], classes := int(y.max()) + 1), classes)
    trainer = Trainer(max_epochs=EPOCHS, callbacks=list(callbacks), accelerator="cpu", **QUIET)
    trainer.fit(module, DataLoader(Rows(x, y), 128, shuffle=True, collate_fn=tuple))
    return module


def fivefold(name: str, repeats: str, seed: int, folder: Path) -> dict[str, float]:
    """The F1 of the wrong labels by each way in, and the accuracy on other rows after plain and robust training."""
    x, y, true = map(torch.tensor, plant(name, "none", seed, folder)[:3])
    x = (x - x.mean(0)) / (x - x.mean(0)).std() if name == "fashion" else (x - x.mean(0)) / x.std(0)
    size = min(FIVEFOLD_ROWS, len(y) * 3 // 4)
    x_test, y_test = x[size:], true[size:]
    times, jitter = REPEATS[repeats]
    x, y, true = x[:size].repeat(times, 1), y[:size].repeat(times), true[:size].repeat(times)
    x += jitter * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))
    modules = {"plain": fit(x, y, seed, audit := ln.LabelAuditCallback())}
    modules["robust"] = fit(x, y, seed, ln.RobustTrainingCallback())
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        np.savez(path := Path(scratch, "rows.npz"), x_train=x, y_train=y)
        result = workflow.run(workflow.Settings(path, Path(scratch, "run"), baseline=False, epochs=EPOCHS, seed=seed))
    audits = {"features": ln.find_label_issues(y, features=x), "fit": audit.result, "run": result.audit}
    figures = {way: f1_score(y != true, audit.flagged) for way, audit in audits.items()}
    figures |= {key: (predict(module, x_test).argmax(1) == y_test).double().mean() for key, module in modules.items()}
    figures["validation"] = result.metrics["validation_accuracy"]
    return {key: 100 * float(value) for key, value in figures.items()}


def cost(size: int, fashion: Path) -> dict[str, float]:
    """Fashion-MNIST at 14 pixels, with mirrored and turned pictures to make up the number, and 1% jittered copies."""
    arrays = read_fashion(fashion)
    x = torch.nn.functional.avg_pool2d(arrays["x_train"].view(-1, 1, 28, 28), 2)
    x = torch.cat([x, *(x.rot90(turns, (2, 3)) for turns in (1, 2, 3)), x.mT]).flatten(1)[:size]
    y, count = arrays["y_train"].repeat(5)[:size], size // 100
    x[-count:] = x[:count] + 0.05 * x.std(0) * torch.randn(count, 196, generator=torch.Generator().manual_seed(0))
    y[-count:] = y[:count]
    start = time.process_time()
    groups = copies_and_strays(x, y, 10).duplicates
    figures = {"seconds": time.process_time() - start}
    figures["found"] = 100 * float(((groups[:count] == groups[-count:]) & (groups[:count] >= 0)).double().mean())
    if size <= 10_000:
        start = time.process_time()
        ln.find_label_issues(y, features=x)
        figures["audit"] = time.process_time() - start
    return figures


def saved() -> dict[str, Any]:
    return read_saved(RESULTS)


def values(prefix: str, figure: str) -> list[float]:
    return [run[figure] for key, run in saved().items() if key.startswith(f"{prefix}/") and figure in run]


def with_means(rows: list[list[Any]], names: int) -> list[list[Any]]:
    means = [[statistics.mean(figures) for figures in row[names:]] for row in rows]
    last = ["Mean", *[""] * (names - 1), *map(cell, zip(*means, strict=True))]
    return [*([*row[:names], *map(cell, row[names:])] for row in rows), last]


def planted_table(which: int, figures: dict[str, str]) -> str:
    cases = [(name, kind) for name in SETS for kind in kinds_of(name)[which]]
    rows = [[name, kind, *(values(f"{name}/{kind}", figure) for figure in figures)] for name, kind in cases]
    return table(["Data", "Planted", *figures.values()], with_means(rows, 2))


def unplanted_table() -> str:
    figures = [f"{who} {what}" for what in ("copies", "strays") for who in ("datalab", "ours")]
    rows = [[name, *(values(f"{name}/none", figure) for figure in figures)] for name in SETS]
    return table(["Data", "Copies, Datalab", "Copies, ours", "Strays, Datalab", "Strays, ours"], with_means(rows, 1))


def fivefold_table(figures: dict[str, str]) -> str:
    columns = [(figure, repeats) for figure in figures for repeats in REPEATS]
    rows = [[name, *(values(f"five/{name}/{r}", figure) for figure, r in columns)] for name in FIVEFOLD_SETS]
    return table(["Data", *(f"{figures[figure]}, {repeats}" for figure, repeats in columns)], with_means(rows, 1))


def cost_table() -> str:
    rows = [[f"{size:,}", *(cell(values(f"cost/{size}", f)) for f in ("seconds", "audit", "found"))] for size in SIZES]
    return table(["Rows", "Seconds for copies and strays", "For the whole audit", "Planted pairs found, %"], rows)


BOTH = {"datalab": "F1, Datalab", "ours": "F1, ours"}
TABLES: dict[str, Callable[[], str]] = {
    "copies": partial(planted_table, 0, BOTH | {"datalab apart": "Apart, Datalab", "ours apart": "Apart, ours"}),
    "strays": partial(planted_table, 1, BOTH),
    "unplanted": unplanted_table,
    "fivefold": partial(fivefold_table, {"features": "Features", "fit": "Fit", "run": "`run`"}),
    "fivefold-training": partial(fivefold_table, {"plain": "Plain", "robust": "Robust", "validation": "Validation"}),
    "copies-cost": cost_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fashion", type=Path, default=FASHION)
    parser.add_argument("--only", default="", help="Measure only the keys that begin with this.")
    arguments, results = parser.parse_args(), saved()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    cases = {
        f"{name}/{kind}/{seed}": partial(finding, name, kind, seed, arguments.data)
        for name in SETS
        for seed in SEEDS
        for kind in ("none", *chain(*kinds_of(name)))
    }
    cases |= {
        f"five/{name}/{repeats}/{seed}": partial(fivefold, name, repeats, seed, arguments.data)
        for seed in FIVEFOLD_SEEDS
        for name in FIVEFOLD_SETS
        for repeats in REPEATS
    }
    cases |= {f"cost/{size}/0": partial(cost, size, arguments.fashion) for size in SIZES}
    for key, measure in cases.items():
        if key not in results and key.startswith(arguments.only):
            results[key] = {name: round(float(value), 2) for name, value in measure().items()}
            save(RESULTS, results)
            print(key, results[key], flush=True)
    if results.keys() >= cases.keys():
        print(*(make() for make in TABLES.values()), sep="\n\n")


if __name__ == "__main__":
    main()
