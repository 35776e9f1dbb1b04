"""What checked labels give, with a simulated reviewer who answers with the true label.

    python benchmarks/review.py DATA [--parts intervals training budget] [--datasets NAME ...] [--seeds 5]

``intervals``: 200 draws of 100 verified rows, beside one plain fit. ``training``: robust training with 100 verified
rows, against the noisy labels alone and the 100 alone. ``budget``: three rounds of 100, chosen in three ways. The
network and its optimiser are those of ``run.py``. Results are saved as they arrive, and those saved are skipped.
"""

import argparse
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from data import FASHION, Data, Rows, load
from markdown_tables import table
from protocol import predict
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy.audit._with_checks import with_checks
from lightning_noisy.networks import MLP
from lightning_noisy.posterior._checked import Checked

RESULTS = Path(__file__).with_name("review.jsonl")
PLOT = Path(__file__).parents[1] / "docs" / "images" / "review.png"
NAMES = {
    "music-crowd": "Music genre",
    "news-crowd": "News",
    "cifar-worst": "CIFAR-10N worst",
    "hausa-rules": "Hausa",
    "trec-rules": "TREC",
}
CLEAN = {"music-clean": "Music genre, clean", "trec-clean": "TREC, clean", "news-clean": "News, clean"}
WAYS = {"next": "next_to_review", "random": "random rows", "suspects": "top suspects"}
ROUND, DRAWS = 100, 200


def fit(data: Data, seed: int, callbacks: list[Any], x: Tensor, y: Tensor, epochs: int = 40) -> float:
    torch.manual_seed(seed)
    network, loader = MLP(x.shape[1], data.num_classes), DataLoader(Rows(x, y), 128, shuffle=True, collate_fn=tuple)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    with ln.TrainingLoop(network, optimizer, loader, callbacks, epochs=epochs, loss=nn.CrossEntropyLoss()) as loop:
        for _ in loop.epochs():
            for inputs, _ in loop.batches():
                optimizer.zero_grad()
                loop.loss(network(inputs)).backward()
                optimizer.step()
    return round(float((predict(network, data.x_test).argmax(1) == data.y_test).float().mean()), 4)


def robust(data: Data, seed: int, **rows: list[int]) -> tuple[float, ln.LabelAudit]:
    checked = {name: {row: int(data.true[row]) for row in own} for name, own in rows.items()}
    audit = ln.LabelAuditCallback()
    return fit(data, seed, [ln.RobustTrainingCallback(**checked), audit], data.x, data.y), audit.result


def intervals(data: Data, seed: int) -> dict[str, Any]:
    """The rate's interval needs no second fit, since it rests on scores that no checked label reaches."""
    fit(data, seed, [callback := ln.LabelAuditCallback()], data.x, data.y)
    audit, wrong, held, widths, plain = callback.result, data.y != data.true, 0, [], []
    for draw in range(DRAWS):
        rows = torch.tensor(sorted(audit.sample(ROUND, seed=draw)))
        checked = Checked(rows, data.true[rows], torch.ones(ROUND, dtype=torch.bool))
        low, high = with_checks(audit, audit.labels >= 0, checked, None).noise_interval
        binomial = binomtest(int(wrong[rows].sum()), ROUND).proportion_ci(method="wilson")
        held += low <= data.noise_rate <= high
        widths.append(high - low)
        plain.append(binomial.high - binomial.low)
    return {
        "true": data.noise_rate,
        "alone": audit.noise_rate,
        "held": held,
        "width": mean(widths),
        "plain": mean(plain),
    }


def training(data: Data, seed: int) -> dict[str, Any]:
    """The 100 alone get the better, on the test set, of the same network for 400 steps and a logistic regression."""
    noisy, audit = robust(data, seed)
    rows = audit.sample(ROUND, seed)
    linear = LogisticRegression(max_iter=1000).fit(data.x[rows], data.true[rows]).score(data.x_test, data.y_test)
    alone = max(fit(data, seed, [], data.x[rows], data.true[rows], 400), round(linear, 4))
    return {"noisy": noisy, "alone": alone, "both": robust(data, seed, verified=rows)[0]}


def budget(data: Data, seed: int) -> dict[str, Any]:
    start, first = robust(data, seed)
    curves = {}
    for way in WAYS:
        audit, rows, curves[way] = first, [], [start]
        for _ in range(3):
            if way == "suspects":
                rows = rows + audit.ranking[~torch.isin(audit.ranking, torch.tensor(rows))][:ROUND].tolist()
            else:
                rows = rows + (audit.sample if way == "random" else audit.next_to_review)(ROUND, seed)
            accuracy, audit = robust(data, seed, **{"verified" if way == "random" else "reviewed": rows})
            curves[way].append(accuracy)
    return curves


def read(part: str, names: dict[str, str], path: Path = RESULTS) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    results = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    for name, title in names.items():
        if own := [result for result in results if (result["part"], result["dataset"]) == (part, name)]:
            yield title, own


def interval_table() -> str:
    rows = [
        [
            title,
            *(f"{100 * r[key]:.1f}" for key in ("true", "alone")),
            f"{r['held'] / DRAWS:.1%}",
            f"{100 * r['width']:.1f}",
            f"{100 * r['plain']:.1f}",
        ]
        for title, (r, *_) in read("intervals", NAMES)
    ]
    return table(["", "Wrong labels", "Estimate with none checked", "Holds the truth", "Width", "Wilson's width"], rows)


def training_table() -> str:
    rows = [
        [
            title,
            len(own),
            *(f"{100 * mean(r[key] for r in own):.1f}" for key in ("noisy", "alone", "both")),
            f"{100 * min(r['both'] - r['noisy'] for r in own):+.1f}",
        ]
        for title, own in read("training", NAMES | CLEAN)
    ]
    return table(["", "Draws", "Given labels alone", "The 100 alone", "Both", "Least gain over the given labels"], rows)


def mean_curve(results: list[dict[str, Any]], way: str) -> list[float]:
    return [100 * mean(values) for values in zip(*(result[way] for result in results), strict=True)]


def budget_table() -> str:
    rows = [
        [title, len(own), *(", ".join(f"{value:.1f}" for value in mean_curve(own, way)[1:]) for way in WAYS)]
        for title, own in read("budget", NAMES)
    ]
    return table(["After 100, 200 and 300", "Seeds", "`next_to_review`", "Random rows", "Top suspects"], rows)


def plot() -> None:
    import matplotlib.pyplot as plt

    results = list(read("budget", NAMES))
    figure, (axes,) = plt.subplots(
        1, len(results), figsize=(2.3 * len(results), 2.9), layout="constrained", squeeze=False
    )
    for own, (title, runs) in zip(axes, results, strict=True):
        for (way, label), style in zip(WAYS.items(), ("o-", "s--", "^:"), strict=True):
            own.plot(range(0, 4 * ROUND, ROUND), mean_curve(runs, way), style, label=label, markersize=4)
        own.set(title=title, xlabel="labels checked", xticks=range(0, 4 * ROUND, ROUND))
    axes[0].set_ylabel("test accuracy, %")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(PLOT, dpi=100)


PARTS = {"intervals": intervals, "training": training, "budget": budget}
TABLES = {"review-intervals": interval_table, "review-training": training_table, "review-budget": budget_table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--datasets", nargs="+", default=[*NAMES, *CLEAN])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plot", action="store_true", help="redraw the manual's picture")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for part in options.parts:
        for seed in range(1 if part == "intervals" else options.seeds):
            for name in (name for name in options.datasets if part == "training" or name not in CLEAN):
                if seed not in (r["seed"] for _, own in read(part, {name: name}, options.results) for r in own):
                    result = PARTS[part](load(name, seed, options.data, FASHION), seed)
                    with options.results.open("a") as file:
                        print(line := json.dumps({"part": part, "dataset": name, "seed": seed, **result}), file=file)
                    print(line, flush=True)
    if options.plot:
        plot()
