"""Robust training and the audit on generated problems, worst cases first.

    python benchmarks/judge.py DATA [--first 40000] [--count 200] [--results FILE]

Each problem is fitted twice in a ``TrainingLoop``: with cross-entropy, which the audit watches, and with
``RobustTrainingCallback``. The gain is over cross-entropy's last epoch or its best on held-out noisy rows, whichever
scores higher on the test set. Results are saved as they arrive, and those already saved are skipped.
"""

import argparse
import json
import logging
import warnings
from pathlib import Path
from statistics import mean, quantiles
from typing import Any

import problems
import torch
from data import FASHION, Data
from markdown_tables import table
from problems import Problem
from sklearn.metrics import average_precision_score
from torch import Tensor, nn

import lightning_noisy as ln
from lightning_noisy.parts import evaluating

RESULTS = Path(__file__).with_name("judge.jsonl")


def predict(network: nn.Module, inputs: Tensor) -> Tensor:
    with torch.no_grad(), evaluating(network):
        return network(inputs)


def score(problem: Problem, data: Data, network: nn.Module) -> dict[str, float]:
    logits, importance, counts = (
        predict(network, data.x_test),
        problems.class_importance(problem),
        data.y_test.bincount(),
    )
    recalls = data.y_test.bincount((logits.argmax(1) == data.y_test).float()) / counts
    losses = data.y_test.bincount(nn.functional.cross_entropy(logits, data.y_test, reduction="none")) / counts
    return {"accuracy": float(recalls @ importance), "loss": float(losses @ importance), "worst": float(recalls.min())}


def fit(problem: Problem, data: Data, callback: ln.ObjectiveCallback, stops_early: bool) -> dict[str, float]:
    torch.manual_seed(problem.seed)
    network, (loader, weights) = problems.make_network(problem), problems.make_loader(problem, data)
    optimizer, rates = problems.make_optimizer(problem, network, problem.epochs * len(loader))
    counted = torch.ones(len(data.y_val)) if problem.balancing == "plain" else 1 / data.y_val.bincount()[data.y_val]
    loss, schedule, best = nn.CrossEntropyLoss(weights), iter(rates), (-1.0, 0.0)
    with ln.TrainingLoop(network, optimizer, loader, [callback], epochs=problem.epochs, loss=loss) as loop:
        for _ in loop.epochs():
            for inputs, _ in loop.batches():
                optimizer.param_groups[0]["lr"] = next(schedule)
                optimizer.zero_grad()
                loop.loss(network(inputs)).backward()
                optimizer.step()
            if (
                stops_early
                and (held := float(counted @ (predict(network, data.x_val).argmax(1) == data.y_val).float())) > best[0]
            ):
                best = held, score(problem, data, network)["accuracy"]
    return score(problem, data, network) | ({"best": best[1]} if stops_early else {})


def judge(seed: int, folder: Path, fashion: Path) -> dict[str, Any]:
    problem, audit, robust = problems.draw(seed), ln.LabelAuditCallback(), ln.RobustTrainingCallback()
    data = problems.make_data(problem, folder, fashion)
    plain, ours = fit(problem, data, audit, True), fit(problem, data, robust, False)
    wrong, found = data.y != data.true, audit.result
    plain |= {"rate": found.noise_rate, "low": found.noise_interval[0], "high": found.noise_interval[1]}
    plain |= {"caveat": found.caveat is not None}
    if wrong.any():
        plain["f1"] = float(2 * (found.flagged & wrong).sum() / (found.flagged.sum() + wrong.sum()))
        plain["ap"] = float(average_precision_score(wrong, found.scores))
    estimate = robust.estimate
    ours |= {"rate": estimate.rate, "low": estimate.interval[0], "high": estimate.interval[1]}
    ours |= {"caveat": estimate.caveat is not None, "correction": robust.correction}
    rounded = {
        name: {key: round(value, 4) for key, value in own.items()} for name, own in (("ce", plain), ("robust", ours))
    }
    return {"seed": seed, "true_rate": round(data.noise_rate, 4), **rounded}


def gain(result: dict[str, Any]) -> float:
    return 100 * (result["robust"]["accuracy"] - max(result["ce"]["accuracy"], result["ce"]["best"]))


def worst_cases(results: list[dict[str, Any]], count: int = 5) -> str:
    rows = [
        [r["seed"], problems.draw(r["seed"]), f"{100 * r['robust']['accuracy']:.1f}", f"{gain(r):+.1f}"]
        for r in sorted(results, key=gain)[:count]
    ]
    return table(["Seed", "Problem", "Robust", "Gain"], rows)


def summary(results: list[dict[str, Any]]) -> str:
    gains, clean = [gain(r) for r in results], [r for r in results if not r["true_rate"]]
    accuracy = [100 * (r["robust"]["accuracy"] - r["ce"]["accuracy"]) for r in clean]
    loss = [r["robust"]["loss"] / r["ce"]["loss"] for r in clean]

    def of(marks: list[bool]) -> str:
        return f"{sum(marks)} of {len(marks)}"

    def recall(some: list[dict[str, Any]]) -> str:
        return f"{100 * mean(r['robust']['worst'] - r['ce']['worst'] for r in some):+.1f}"

    rows = [
        [
            "Gain: least; quartiles; most",
            "; ".join(", ".join(f"{g:+.1f}" for g in own) for own in ([min(gains)], quantiles(gains), [max(gains)])),
        ],
        ["Mean gain", f"{mean(gains):+.2f}"],
        ["Lose more than 2; more than 5", f"{of([g < -2 for g in gains])}; {sum(g < -5 for g in gains)}"],
        ["Clean: lose more than 1 to the last epoch", f"{of([a < -1 for a in accuracy])} (least {min(accuracy):+.1f})"],
        ["Clean: log loss over 10% higher", f"{of([r > 1.1 for r in loss])} (highest ratio {max(loss):.2f})"],
        ["Worst class's recall, mean change: all; clean", f"{recall(results)}; {recall(clean)}"],
    ]
    for name, key in (("Audit", "ce"), ("Robust", "robust")):
        own = [(r[key], r["true_rate"]) for r in results]
        width = 100 * mean(e["high"] - e["low"] for e, _ in own)
        rows += [
            [
                f"{name}: rate off by over 10, with no caveat",
                of([abs(e["rate"] - t) > 0.1 and not e["caveat"] for e, t in own]),
            ],
            [f"{name}: caveats", of([bool(e["caveat"]) for e, _ in own])],
            [
                f"{name}: range holds the truth",
                f"{of([e['low'] <= t <= e['high'] for e, t in own])} (mean width {width:.0f})",
            ],
        ]
    noisy = [r["ce"] for r in results if "ap" in r["ce"]]
    rows.append(
        [
            "Audit: mean F1; average precision",
            "; ".join(f"{100 * mean(r[key] for r in noisy):.1f}" for key in ("f1", "ap")),
        ]
    )
    return table(["", "Measured"], rows)


def read(path: Path = RESULTS) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


TABLES = {"judge": lambda: summary(read()), "judge-worst": lambda: worst_cases(read())}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fashion", type=Path, default=FASHION)
    parser.add_argument("--first", type=int, default=40_000)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    seeds = range(options.first, options.first + options.count)
    for seed in seeds:
        if seed not in {result["seed"] for result in read(options.results)}:
            result = judge(seed, options.data, options.fashion)
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)
    results = [result for result in read(options.results) if result["seed"] in seeds]
    print(worst_cases(results, 10), summary(results), sep="\n\n")
