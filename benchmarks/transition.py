"""The methods built on T: how well each estimates it, and the accuracy it reaches.

python benchmarks/transition.py DATA_FOLDER --device cuda --workers 14
python benchmarks/transition.py DATA_FOLDER --datasets fashion-pair45-8000 --methods ce forward --results trial.json
"""

import argparse
import json
import logging
import multiprocessing
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import data
import protocol
import torch
from lightning.pytorch import Trainer
from markdown_tables import table
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy import DualTCallback, LossCorrectionCallback, PTDModule, VolMinNetModule
from lightning_noisy._files import write_text
from lightning_noisy.estimation import hoc_transition
from lightning_noisy.metrics import transition_error
from lightning_noisy.noise import count_transition
from lightning_noisy.parts._transition import ESTIMATORS, Sample, TransitionEstimator
from lightning_noisy.testing._subject import PlainModule

RESULTS = Path(__file__).with_suffix(".json")
SEED = 0
CLASS_CONDITIONAL = ["fashion-sym20", "fashion-sym50", "fashion-pair45", "cifar-worst"]
INSTANCE = ["fashion-instance20", "fashion-instance40"]

# Callbacks go on a module that knows nothing of the library.
CALLBACKS: dict[str, Callable[[], LossCorrectionCallback]] = {
    "forward": LossCorrectionCallback,
    "backward": lambda: LossCorrectionCallback(correction="backward"),
    "reweighting": lambda: LossCorrectionCallback(correction="reweighting"),
    "dual-t": DualTCallback,
}
MODULES: dict[str, Callable[..., ln.NoisyClassifier]] = {
    "t-revision": ln.TRevisionModule,
    "volminnet": VolMinNetModule,
    "ptd": PTDModule,
}
COMPARED = ["ce", *CALLBACKS, "t-revision", "volminnet", "ptd"]


class Curves(protocol.Curves):
    """Also keeps the network of the epoch that the held-out rows pick."""

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        super().on_train_epoch_end(trainer, module)
        if self.best[1] == trainer.current_epoch:
            self.weights = {name: value.clone() for name, value in module.model.state_dict().items()}


def estimator_errors(network: nn.Module, rows: data.Data, truth: Tensor) -> dict[str, float]:
    features = protocol.predict(network.body, rows.x)
    sample = Sample(protocol.predict(network.head, features).softmax(1), rows.y, features)
    estimates = {name: TransitionEstimator(name).estimate(sample) for name in ESTIMATORS}
    estimates["hoc-inputs"] = hoc_transition(rows.x, rows.y, rows.num_classes)
    estimates["identity"] = torch.eye(rows.num_classes)
    return {name: round(transition_error(matrix, truth), 4) for name, matrix in estimates.items()}


def run(rows: data.Data, method: str) -> dict[str, Any]:
    """Train and score. The true labels give the counted matrix, which no run trains with."""
    torch.manual_seed(SEED)
    make, options, epochs, batch_size = protocol.mlp(rows)
    truth = count_transition(rows.true, rows.y, rows.num_classes).cpu()
    callbacks = [CALLBACKS[method]()] if method in CALLBACKS else []
    module: Any = PlainModule(make(), **options) if method not in MODULES else None
    validation = None
    if method in MODULES:
        module = MODULES[method](model=make(), num_classes=rows.num_classes, **options)
        validation = DataLoader(protocol.Rows(rows.x_val, rows.y_val), 1000, collate_fn=tuple)
    curves = Curves(rows)
    trainer = Trainer(
        max_epochs=epochs,
        callbacks=[*callbacks, curves],
        num_sanity_val_steps=0,
        devices=1,
        accelerator=rows.x.device.type,
        **protocol.QUIET,
    )
    train = DataLoader(protocol.Rows(rows.x, rows.y), batch_size, shuffle=True, collate_fn=tuple)
    start = time.perf_counter()
    trainer.fit(module, train, validation)
    module.to(rows.x.device)
    result = {"best": curves.best[2], "last": curves.accuracy(module), "best_epoch": curves.best[1]}
    result["seconds"] = round(time.perf_counter() - start)
    if method == "ce":
        module.model.load_state_dict(curves.weights)
        result["estimators"] = estimator_errors(module.model, rows, truth)
    else:
        result["error"] = transition_error((callbacks[0] if callbacks else module).transition_matrix, truth)
    if isinstance(module, ln.TRevisionModule):
        result["initial_error"] = transition_error(module.initial_transition, truth)
    return {name: round(value, 4) if isinstance(value, float) else value for name, value in result.items()}


def work(dataset: str, method: str, options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rows = data.load(dataset, SEED, options.data, options.fashion).to(options.device)
    return run(rows, method) | {"hardware": "cpu" if options.device == "cpu" else torch.cuda.get_device_name()}


def work_apart(dataset: str, method: str, options: argparse.Namespace) -> dict[str, Any]:
    """In a process of its own, so that even a crash costs only this job."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(work, dataset, method, options).result()


def read_results(path: Path = RESULTS) -> dict[str, dict[str, Any]]:
    """By dataset, then by method."""
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _table(title: str, datasets: Sequence[str], rows: dict[str, Sequence[str]], show: Callable[[Any], str]) -> str:
    """Each row shows what its keys lead to in a dataset's results."""
    results = read_results()

    def cell(dataset: str, keys: Sequence[str]) -> str:
        value: Any = results
        for key in (dataset, *keys):
            if key not in value:
                return "-"
            value = value[key]
        return show(value)

    return table([title, *datasets], ([name, *(cell(d, keys) for d in datasets)] for name, keys in rows.items()))


def errors() -> str:
    rows = {name: ("ce", "estimators", name) for name in ("identity", *ESTIMATORS, "hoc-inputs")}
    rows |= {f"{name}, after its fit": (name, "error") for name in ("forward", "dual-t", "t-revision", "volminnet")}
    return _table("Error of T", CLASS_CONDITIONAL, rows, "{:.3f}".format)


def revision() -> str:
    starts = {"T-Revision": "t-revision", "PTD": "ptd"}
    rows = {
        f"{start}, {when} revision": (method, key)
        for start, method in starts.items()
        for when, key in (("before", "initial_error"), ("after", "error"))
    }
    return _table("Error of T", CLASS_CONDITIONAL + INSTANCE, rows, "{:.3f}".format)


def accuracies(datasets: Sequence[str], methods: Sequence[str]) -> str:
    rows = {method: (method,) for method in methods}
    return _table("Best / last", datasets, rows, lambda run: f"{100 * run['best']:.1f} / {100 * run['last']:.1f}")


TABLES: dict[str, Callable[[], str]] = {
    "transition-error": errors,
    "transition-revision": revision,
    "transition-accuracy": lambda: accuracies(CLASS_CONDITIONAL, COMPARED),
    "transition-instance": lambda: accuracies(INSTANCE, COMPARED),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the files listed in docs/benchmarks/protocol.md")
    parser.add_argument("--fashion", type=Path, default=data.FASHION, help="its four .gz files")
    parser.add_argument("--datasets", nargs="+", default=INSTANCE + CLASS_CONDITIONAL)
    parser.add_argument("--methods", nargs="+", choices=["ce", *CALLBACKS, *MODULES])
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    results, failed = read_results(options.results), 0
    wanted = [(name, method) for name in options.datasets for method in options.methods or COMPARED]
    todo = [(name, method) for name, method in dict.fromkeys(wanted) if method not in results.get(name, {})]
    print(f"{len(todo)} to run", flush=True)
    multiprocessing.set_forkserver_preload(["lightning_noisy.testing", "torch._dynamo"])
    pool = ThreadPoolExecutor(options.workers)
    jobs = {pool.submit(work_apart, *job, options): job for job in todo}
    try:
        for job in as_completed(jobs):
            dataset, method = jobs[job]
            if error := job.exception():
                failed += 1
                print(dataset, method, "failed:", "".join(traceback.format_exception(error)), flush=True)
                continue
            results.setdefault(dataset, {})[method] = job.result()
            write_text(options.results, json.dumps(results, indent=1, sort_keys=True) + "\n")
            print(dataset, method, job.result(), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    if failed:
        sys.exit(f"{failed} of {len(todo)} jobs failed. Run the command again to retry only those.")


if __name__ == "__main__":
    main()
