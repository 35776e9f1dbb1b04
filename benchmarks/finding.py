"""Finding wrong labels, against cleanlab (``pip install cleanlab``).

OMP_NUM_THREADS=1 python benchmarks/finding.py DATA
"""

import argparse
import json
import logging
import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from data import FASHION, Data, load
from lightning.pytorch import Callback, Trainer
from markdown_tables import cell, table
from protocol import QUIET, Rows, mlp, predict
from results_file import read_saved, save
from torch import Tensor
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy.audit import find_label_issues
from lightning_noisy.testing._subject import PlainModule

RESULTS = Path(__file__).with_suffix(".json")
SEEDS = {"cifar-worst": 2, "cifar-random1": 2, "cifar-aggregate": 2, "news-crowd": 3, "music-crowd": 10}
SHAPES = ((1_000_000, 10), (100_000, 1000))
FOLDS, PATIENCE = 5, 5


class StopEarly(Callback):
    """Stops once the held-out noisy rows stop improving, and keeps the best epoch's probabilities of ``inputs``."""

    def __init__(self, data: Data, inputs: Tensor | None = None) -> None:
        self.data, self.inputs = data, inputs
        self.best, self.probs = (-1.0, 0), torch.empty(0)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        score = float((predict(module, self.data.x_val).argmax(1) == self.data.y_val).float().mean())
        if score > self.best[0]:
            self.best = (score, trainer.current_epoch)
            if self.inputs is not None:
                self.probs = predict(module, self.inputs).softmax(1)
        trainer.should_stop = trainer.current_epoch - self.best[1] >= PATIENCE


def fit(data: Data, rows: Any, *callbacks: Callback) -> None:
    make, options, epochs, batch_size = mlp(data)
    trainer = Trainer(max_epochs=epochs, callbacks=list(callbacks), accelerator="cpu", limit_val_batches=0, **QUIET)
    loader = DataLoader(Rows(data.x[rows], data.y[rows]), batch_size, shuffle=True, collate_fn=tuple)
    trainer.fit(PlainModule(make(), **options), loader)


def compare(data: Data, seed: int, with_features: bool) -> dict[str, dict[str, float]]:
    from cleanlab import filter, rank
    from sklearn.metrics import average_precision_score, f1_score
    from sklearn.model_selection import StratifiedKFold

    labels, wrong = data.y.numpy(), (data.y != data.true).numpy()

    def figures(flagged: Any, *rankings: Any) -> dict[str, float]:
        return {
            "f1": 100 * f1_score(wrong, flagged),
            "ap": 100 * max(average_precision_score(wrong, scores) for scores in rankings),
            "flagged": 100 * float(flagged.mean()),
        }

    def ours(find: Callable[[], ln.LabelAudit]) -> dict[str, float]:
        start, audit = time.process_time(), find()
        seconds, (low, high) = time.process_time() - start, audit.noise_interval
        rates = {"rate": audit.noise_rate, "low": low, "high": high, "true": data.noise_rate}
        found = figures(audit.flagged.numpy(), audit.scores.numpy())
        return {**found, "seconds": seconds, **{name: 100 * rate for name, rate in rates.items()}}

    def single_fit(*others: Callback) -> ln.LabelAudit:
        audit = ln.LabelAuditCallback()
        fit(data, slice(None), audit, *others, StopEarly(data))
        return audit.result

    torch.manual_seed(seed)
    results = {"fit": ours(single_fit), "robust": ours(partial(single_fit, ln.RobustTrainingCallback()))}
    start, probs = time.process_time(), np.empty((len(labels), data.num_classes), np.float32)
    for fitted, left_out in StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(labels, labels):
        stop = StopEarly(data, data.x[left_out])
        fit(data, fitted, stop)
        probs[left_out] = stop.probs.numpy()
    flagged = filter.find_label_issues(labels, probs, n_jobs=1)
    seconds = time.process_time() - start
    rankings = [
        -rank.get_label_quality_scores(labels, probs, method=m) for m in ("self_confidence", "normalized_margin")
    ]
    results["cleanlab"] = {**figures(flagged, *rankings), "seconds": seconds}
    results["probs"] = ours(partial(find_label_issues, labels, probs))
    if with_features:
        results["features"] = ours(partial(find_label_issues, labels, features=data.x))
        results["both"] = ours(partial(find_label_issues, labels, probs, data.x))
    return results


def cost(library: str, size: int, classes: int) -> dict[str, float]:
    """In a fresh process on Linux: the CPU time of a call, and the peak memory that it adds to its inputs."""
    from cleanlab import filter

    def peak() -> float:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    find: Any = partial(filter.find_label_issues, n_jobs=1) if library == "cleanlab" else find_label_issues
    random = np.random.default_rng(0)
    probs, labels = np.empty((size, classes), np.float32), np.empty(size, np.int64)
    for start in range(0, size, 200):
        true, logits = random.integers(classes, size=200), random.standard_normal((200, classes))
        logits[np.arange(200), true] += np.log(classes) + 1
        probs[start : start + 200] = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        labels[start : start + 200] = np.where(random.random(200) < 0.2, random.integers(classes, size=200), true)
    # A small call first loads whatever either library loads lazily.
    few = random.dirichlet([1] * 10, 1000).astype(np.float32)
    find((few + random.random(few.shape) / 4).argmax(1), few)
    before, seconds, megabytes = peak(), [], 0.0
    for _ in range(5):
        begun = time.process_time()
        find(labels, probs)
        seconds.append(time.process_time() - begun)
        megabytes = megabytes or peak() - before
    return {"seconds": statistics.median(seconds), "megabytes": megabytes}


def saved() -> dict[str, Any]:
    return read_saved(RESULTS)


def values(dataset: str, method: str, figure: str) -> list[float]:
    return [run[method][figure] for key, run in saved().items() if key.startswith(f"{dataset}/") and method in run]


def mean(dataset: str, method: str, figure: str) -> float:
    return statistics.mean(values(dataset, method, figure) or [float("nan")])


def single_fit_table() -> str:
    columns = [(method, figure) for figure in ("f1", "ap", "seconds") for method in ("cleanlab", "fit")]
    ratios = {name: mean(name, "fit", "seconds") / mean(name, "cleanlab", "seconds") for name in SEEDS}
    rows = [
        [name, *(cell(values(name, *c), c[1] != "seconds") for c in columns), f"{ratios[name]:.2f}"] for name in SEEDS
    ]
    means = [cell([mean(name, *column) for name in SEEDS]) for column in columns[:4]]
    header = [f"{title}, {who}" for title in ("F1", "AP", "Seconds") for who in ("cleanlab", "ours")]
    return table(["Data", *header, "Time ratio"], [*rows, ["Mean", *means, "", "", ""]])


def rate_table() -> str:
    columns = [("fit", figure) for figure in ("true", "rate", "low", "high", "flagged")] + [("cleanlab", "flagged")]
    header = ["Data", "Wrong labels", "Estimate", "Range from", "to", "Flagged", "Flagged by cleanlab"]
    return table(header, [[name, *(cell(values(name, *column)) for column in columns)] for name in SEEDS])


def function_table() -> str:
    methods = ("cleanlab", "fit", "robust", "probs", "features", "both")
    rows = [[name, *(" / ".join(cell(values(name, m, f)) for f in ("f1", "ap")) for m in methods)] for name in SEEDS]
    rows = [[text.replace("- / -", "-") for text in row] for row in rows]
    return table(["Data", "cleanlab", "Plain fit", "Robust fit", "`probs`", "`features`", "Both"], rows)


def cost_table() -> str:
    rows = []
    for size, classes in SHAPES:
        theirs, ours = (saved()[f"{library}/{size}x{classes}"] for library in ("cleanlab", "ours"))
        times = [f"{theirs['seconds']:.2f}", f"{ours['seconds']:.2f}", f"{theirs['seconds'] / ours['seconds']:.1f}"]
        rows.append([f"{size:,} × {classes:,}", *times, round(theirs["megabytes"]), round(ours["megabytes"])])
    return table(["Probabilities", "Seconds, cleanlab", "Seconds, ours", "Speed-up", "MB, cleanlab", "MB, ours"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "finding": single_fit_table,
    "finding-rate": rate_table,
    "finding-function": function_table,
    "finding-cost": cost_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder, results = parser.parse_args().data, saved()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

    def record(key: str, measure: Callable[[], dict[str, Any]]) -> None:
        if key not in results:
            results[key] = json.loads(json.dumps(measure()), parse_float=lambda text: round(float(text), 3))
            save(RESULTS, results)
            print(key, results[key], flush=True)

    def run(name: str, seed: int) -> dict[str, Any]:
        data = load(name, seed, folder, FASHION)
        return compare(data, seed, with_features=len(data.y) < 20_000 or (name, seed) == ("cifar-aggregate", 0))

    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for size, classes in SHAPES:
            for library in ("cleanlab", "ours"):
                record(f"{library}/{size}x{classes}", partial(pool.apply, cost, (library, size, classes)))
    # The first fit of a process pays for imports.
    fit(load("music-crowd", 0, folder, FASHION), slice(128), ln.LabelAuditCallback())
    for name in reversed(SEEDS):
        for seed in range(SEEDS[name]):
            record(f"{name}/{seed}", partial(run, name, seed))
    print(*(make() for make in TABLES.values()), sep="\n\n")


if __name__ == "__main__":
    main()
