"""Rewrite the tables of docs/benchmarks/ from the saved results.

python benchmarks/tables.py
"""

import importlib
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import suites
import verdict
from markdown_tables import cell, table
from run import read_results

from lightning_noisy._files import write_text

HERE = Path(__file__).parent
RESULTS = read_results()
# Measured in plain PyTorch, independently of this library, under the same protocol: cross-entropy stopped
# early; the best of that, Co-teaching with the true rate, GCE and ELR; and training with the wrong labels removed.
INDEPENDENT = {
    "fashion-sym20": (87.3, 88.2, 89.0),
    "fashion-sym50": (85.3, 86.8, 88.2),
    "fashion-pair45": (63.5, 86.9, 87.7),
    "cifar-worst": (73.2, 76.0, 79.1),
    "cifar-random1": (78.1, 79.4, 80.2),
    "cifar-aggregate": (79.4, 80.1, 80.0),
    "news-crowd": (81.1, 82.9, 86.9),
    "music-crowd": (53.2, 54.0, 66.9),
}


def percents(dataset: str, method: str, figure: str, network: str = "mlp") -> list[float]:
    runs = (run for job, run in RESULTS.items() if (job.dataset, job.method, job.network) == (dataset, method, network))
    return [100 * value for run in runs for name, value in run.items() if name.split("/")[-1] == figure]


def robust() -> str:
    rows, shares, classical = [], [], json.loads((HERE / "rivals.json").read_text())
    for dataset, (stopped, rival, removed) in INDEPENDENT.items():
        ours, share = percents(dataset, "auto", "last"), "-"
        # On the aggregate labels the gap is within chance.
        if ours and dataset != "cifar-aggregate":
            shares.append((statistics.mean(ours) - stopped) / (removed - stopped))
            share = f"{shares[-1]:.0%}"
        own = [cell(percents(dataset, "ce", figure)) for figure in ("last", "best")]
        rows.append([dataset, *own, f"**{cell(ours, True)}**", *classical[dataset], stopped, rival, removed, share])
    header = [
        "Data",
        "CE, last",
        "CE, best",
        "Robust, last",
        "LDA",
        "Neighbours",
        "CE, best†",
        "Best rival†",
        "Wrong removed†",
        "Gap closed",
    ]
    return table(header, [*rows, ["Mean", *[""] * 8, f"{statistics.mean(shares):.0%}"]])


def against_cross_entropy(cases: Iterable[tuple[str, str]]) -> str:
    figures = [("ce", "last"), ("ce", "best"), ("auto", "last"), ("ce", "worst_recall"), ("auto", "worst_recall")]
    return table(
        ["Data", "Network", "CE, last", "CE, best", "Robust, last", "Worst class, CE", "Worst class, robust"],
        ([data, net, *(cell(percents(data, *figure, net), True) for figure in figures)] for data, net in cases),
    )


def noise() -> str:
    figures = [("auto", "true_rate"), ("auto", "noise_rate")]
    figures += [("auto", "noise_rate_low"), ("auto", "noise_rate_high")]
    return table(
        ["Data", "True rate", "Estimate", "Range from", "to"],
        ([data, *(cell(percents(data, *figure)) for figure in figures)] for data in suites.NOISY + suites.CLEAN),
    )


def compared(datasets: Sequence[str], methods: Sequence[str], *figures: str) -> str:
    return table(
        ["Method", *datasets],
        ([m, *(" / ".join(cell(percents(d, m, figure)) for figure in figures) for d in datasets)] for m in methods),
    )


def command_line() -> str:
    results = json.loads((HERE / "command_line.json").read_text())
    figures = ("test_accuracy", "estimated_noise_rate", "detection_f1")
    return table(
        ["`--method`", "Test accuracy", "Estimated noise", "F1 of the flags", "Seconds"],
        ([name, *(cell([100 * run[f]]) for f in figures), run["seconds"]] for name, run in reversed(results.items())),
    )


def layers() -> str:
    runs = json.loads((HERE / "claims.json").read_text())

    def row(name: str, key: str) -> list[str]:
        columns = zip(*(run[key] if isinstance(run[key], list) else [run[key]] for run in runs), strict=True)
        cells = [cell([100 * value for value in column], True) for column in columns]
        return [name, *[""] * (4 - len(cells)), *cells]

    names = {
        "early": "CE, 5 epochs",
        "late": "CE, 40 epochs",
        "stopped_on_validation": "CE, best",
        "pes_blocks": "PES blocks, 5 + 2 + 2 epochs",
    }
    return table(["", "Layer 1", "Layers 1-2", "Layers 1-3", "Whole network"], (row(n, k) for k, n in names.items()))


TABLES = {
    "robust": robust,
    "harmless": lambda: against_cross_entropy((data, "mlp") for data in suites.CLEAN + suites.IMBALANCED),
    "noise": noise,
    "correction": lambda: compared(suites.CROWDS, ["ce", *suites.CORRECTION], "best", "last"),
    "selection": lambda: compared(suites.COMPARED, ["ce", *suites.SELECTION], "best", "last"),
    "first-network": lambda: compared(suites.COMPARED, ["co-teaching-true-rate"], "best_of_first_network"),
    "precision": lambda: compared(suites.COMPARED, suites.SELECTION, "label_precision", "divergence"),
    "command-line": command_line,
    "layers": layers,
}

if __name__ == "__main__":
    for script in (
        "finding",
        "real_files",
        "transition",
        "natarajan",
        "multi_label",
        "speed",
        "scale",
        "fine_tuning",
        "review",
        "crowds",
        "positions",
        "position_ranking",
        "position_fine_tuning",
        "position_cost",
        "parity",
        "pretrained_path",
        "memory",
        "jocor_table",
        "ablation",
        "consensus",
        "trained",
        "passes",
        "checks",
        "copies",
        "cleaning",
        "leaks",
        "lower_bound",
    ):
        TABLES |= importlib.import_module(script).TABLES
    TABLES |= verdict.TABLES
    marked = re.compile(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", re.S)
    for page in (HERE.parent / "docs" / "benchmarks").glob("*.md"):
        text = page.read_text(encoding="utf-8")
        write_text(page, marked.sub(lambda m: f"{m[1]}\n{TABLES[m[2]]()}\n\n{m[3]}", text))
