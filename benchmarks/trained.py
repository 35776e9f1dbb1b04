"""Auditing a model that has trained on the rows, against an audit during its fit and cleanlab's Datalab.

OMP_NUM_THREADS=1 python benchmarks/trained.py DATA
"""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import architectures
import families
import judge
import sources
import torch
from cases import Case
from markdown_tables import cell, table
from results_file import read_saved, save
from sklearn.metrics import average_precision_score
from torch import Tensor

import lightning_noisy as ln
from lightning_noisy.core import LayerReader

RESULTS = Path(__file__).with_suffix(".json")
# The defaults were chosen on earlier seeds.
FIRST = 600


def mlp(name: str, labels: str, rows: int, seed: int, folder: Path) -> Case:
    read = partial(sources.table, name, folder)
    network = partial(architectures.mlp, [read().x.shape[1], 256, read().num_classes])
    return Case(
        "", "people", partial(families.sample, read, labels, rows, seed), network, "adam", 1e-3, "constant", 64, 40
    )


def unaugmented(seed: int, folder: Path) -> Case:
    data = partial(families.sample, partial(sources.pictures, "cifar", folder), "worst", 4000, seed)
    return Case("", "people", data, partial(architectures.cnn, 3, 24, 10), "sgd", 0.05, "cosine", 64, 20)


def tuned(name: str, labels: str, lr: float, seed: int, folder: Path) -> Case:
    data = partial(families.sample, partial(sources.tokens, name, folder), labels, 1500, seed)
    return Case("", "", data, partial(architectures.MiniLM, sources.CLASSES[name]), "adamw", lr, "linear", 32, 5)


# Each case, and its number of seeds.
CASES: dict[str, tuple[Callable[[int, Path], Case], int]] = {
    "MLP, CIFAR-10N worst": (partial(mlp, "cifar", "worst", 4000), 3),
    "MLP, NoisyAG-News": (partial(mlp, "news", "crowd", 4000), 3),
    "MLP, LabelMe": (partial(mlp, "labelme", "one", 900), 3),
    "CNN, CIFAR-10N worst": (families.photographs, 2),
    "The same, with no augmentation": (unaugmented, 2),
    "MiniLM, NoisyAG-News": (partial(tuned, "news", "crowd", 1e-4), 1),
    "MiniLM, Banking77": (partial(tuned, "banking", "llm", 3e-4), 1),
}


def by_datalab(labels: Tensor, features: Tensor) -> Any:
    from cleanlab import Datalab

    lab = Datalab({"label": labels.numpy()}, label_name="label", verbosity=0)
    lab.find_issues(
        features=features.numpy(),
        issue_types={"label": {"clean_learning_kwargs": {"find_label_issues_kwargs": {"n_jobs": 1}}}},
    )
    return -lab.get_issues("label").label_score


def measure(case: Case, seed: int) -> dict[str, float]:
    data, during = case.data(), ln.LabelAuditCallback()
    network, wrong = judge.fit(case, data, seed, [during]).eval(), data.y != data.true
    batches = list(zip(data.x.split(256), data.y.split(256), strict=True))
    audit, reader = ln.audit_model(network, batches), LayerReader(network)
    with reader.attached(), torch.no_grad():
        outputs = [(network(x), *reader.take(len(x), x)) for x, _ in batches]
    logits, *layers = map(torch.cat, zip(*outputs, strict=True))
    theirs = [average_precision_score(wrong, by_datalab(data.y, layer)) for layer in layers]
    figures = {
        "fitted": (logits.argmax(1) == data.y).float().mean(),
        "true": data.noise_rate,
        "low": audit.noise_interval[0],
        "ours": average_precision_score(wrong, audit.scores),
        "during": average_precision_score(wrong, during.result.scores),
        "last": theirs[-1],
        "best": max(theirs),
    }
    return {name: round(100 * float(value), 2) for name, value in figures.items()}


def saved() -> dict[str, Any]:
    return read_saved(RESULTS)


def trained_table() -> str:
    columns = {
        "fitted": "Labels fitted",
        "true": "Wrong",
        "low": "Lower bound",
        "ours": "AP, `audit_model`",
        "during": "AP, during the fit",
        "last": "AP, Datalab on the last layer",
        "best": "AP, Datalab on its best layer",
    }
    runs = {name: [run for key, run in saved().items() if key.startswith(f"{name}/")] for name in CASES}
    rows = [[name, *(cell([run[figure] for run in runs[name]], False) for figure in columns)] for name in CASES]
    return table(["Model and data", *columns.values()], rows)


TABLES: dict[str, Callable[[], str]] = {"trained": trained_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder, results = parser.parse_args().data, saved()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for name, (draw, seeds) in CASES.items():
        for seed in range(FIRST, FIRST + seeds):
            if (key := f"{name}/{seed}") not in results:
                results[key] = measure(draw(seed, folder), seed)
                save(RESULTS, results)
                print(key, results[key], flush=True)
    print(trained_table())


if __name__ == "__main__":
    main()
