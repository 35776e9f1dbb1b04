"""What a few checked labels give: true accuracies, a choice between models, and flags. A reviewer is simulated.

OMP_NUM_THREADS=1 python benchmarks/checks.py DATA [--parts coverage power stopping few precision training] [--seed 1]
"""

import argparse
import json
import logging
import warnings
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import sources
import torch
from data import FASHION
from data import load as load_for_training
from markdown_tables import table
from results_file import read_saved
from review import fit
from scipy.stats import binom
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score

from lightning_noisy import RobustTrainingCallback
from lightning_noisy._files import write_text
from lightning_noisy.audit import compare_models, find_label_issues, with_checks
from lightning_noisy.metrics import transition_error
from lightning_noisy.noise import count_transition
from lightning_noisy.posterior import Checked

RESULTS = Path(__file__).with_suffix(".json")
SETS = {
    "cifar/worst": "CIFAR-10N worst",
    "cifar/aggregate": "CIFAR-10N aggregate",
    "news/crowd": "News",
    "fashion-h/one": "Fashion-MNIST-H",
    "banking/llm": "Banking77",
    "trec/rules": "TREC",
}
TRAINED = {"CIFAR-10N worst": "cifar-worst-2000", "News": "news-crowd-2000", "Music genre": "music-crowd"}
# Each is compared with "logistic".
RIVALS = {"close": ["lda"], "far": ["small"], "clean": ["clean"], "all four": ["lda", "small", "clean"]}
ROWS, DRAWS = 4000, 200
CHECKS, FEW, PRECISIONS = (20, 100, 300), (0, 1, 3, 10, 30, 100), (0.7, 0.9)
BUDGETS = sorted({round(6 * 1.12**step) for step in range(58)})


class TestSet(NamedTuple):
    labels: np.ndarray
    truth: np.ndarray
    probs: dict[str, np.ndarray]


@cache
def load(name: str, folder: Path, seed: int) -> TestSet:
    """Up to 4,000 rows train the models, and as many others, with their noisy labels, test them."""
    source = sources.table(name.split("/")[0], folder)
    x, labels, truth = (v.numpy() for v in (source.x, source.labels[name.split("/")[1]], source.labels["true"]))
    train, test = np.array_split(np.random.default_rng(seed).permutation(len(x))[: 2 * ROWS], 2)

    def probs(model: Any, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        scores = np.zeros((len(test), source.num_classes), np.float32)
        scores[:, np.unique(targets[rows])] = model.fit(x[rows], targets[rows]).predict_proba(x[test])
        return scores

    logistic = partial(LogisticRegression, C=0.01, max_iter=200)
    models = {
        "logistic": probs(logistic(), train, labels),
        "lda": probs(LinearDiscriminantAnalysis("lsqr", 0.3), train, labels),
        "small": probs(logistic(), train[: len(train) // 8], labels),
        "clean": probs(logistic(), train, truth),
    }
    return TestSet(labels[test], truth[test], models)


def classes_of(data: TestSet, rivals: list[str]) -> dict[str, np.ndarray]:
    return {name: data.probs[name].argmax(1) for name in ("logistic", *rivals)}


def compared(data: TestSet, models: dict[str, np.ndarray], way: str, draw: int) -> Callable[[int], pd.DataFrame]:
    """From a number of checks to the table. The rows are shuffled, since the queue depends only on their order."""
    order = np.random.default_rng([1, draw]).permutation(len(data.labels))
    labels, truth = data.labels[order], data.truth[order]
    compare = partial(compare_models, labels, {name: classes[order] for name, classes in models.items()})
    if way == "queue":
        rows = compare(num_to_check=len(order)).attrs["to_check"]
    else:
        rows = np.random.default_rng([2, draw]).permutation(len(order))

    def after(count: int) -> pd.DataFrame:
        verified = np.full_like(truth, -100)
        verified[rows[:count]] = truth[rows[:count]]
        return compare(verified, num_to_check=0)

    return after


def coverage(data: TestSet, seed: int) -> dict[str, Any]:
    """For each group of models, way and count: the worst model's coverage and bias, and the mean widths."""
    results = {}
    for group, rivals in RIVALS.items():
        models = classes_of(data, rivals)
        true = np.array([(classes == data.truth).mean() for classes in models.values()])
        for way in ("queue", "random"):
            draws = [compared(data, models, way, seed * DRAWS + draw) for draw in range(DRAWS)]
            for count in CHECKS:
                tables = np.stack([after(count).to_numpy(float) for after in draws])
                accuracy, low, high, _, gap_low, gap_high = tables.T[1:7].transpose(0, 2, 1)
                is_best = (gap_low == 0) & (gap_high == 0)
                gaps = true - true[is_best.argmax(1), None]
                gap_held = (gap_low - 1e-9 <= gaps) & (gaps <= gap_high + 1e-9)
                results[f"{group}/{way}/{count}"] = {
                    "held": ((low <= true) & (true <= high)).mean(0).min(),
                    "gap held": gap_held[~is_best].mean(),
                    "bias": max(np.nanmean(accuracy, 0) - true, key=abs),
                    "width": (high - low).mean(),
                    "gap width": (gap_high - gap_low)[~is_best].mean(),
                    "refused": np.isnan(accuracy).any(1).mean(),
                }
    return results


def power(data: TestSet, seed: int) -> dict[str, Any]:
    """The checks after which the interval names the better of two models in 80% of the draws."""
    results, size = {}, len(data.labels)
    for group in ("close", "far", "clean"):
        models = classes_of(data, RIVALS[group])
        first, second = models.values()
        lead = (second == data.truth).astype(int) - (first == data.truth)
        worse = int(lead.mean() < 0)

        def ours(draws: list[Any], count: int, worse: int = worse) -> bool:
            return np.mean([after(count).difference_high.iloc[worse] < 0 for after in draws]) >= 0.8

        def mcnemar(count: int, lead: np.ndarray = lead * np.sign(lead.mean())) -> bool:  # noqa: B008
            drawn = np.stack([np.random.default_rng([3, draw]).permutation(lead)[:count] for draw in range(DRAWS)])
            wins, losses = (drawn > 0).sum(1), (drawn < 0).sum(1)
            return np.mean(binom.cdf(losses, wins + losses, 0.5) <= 0.025) >= 0.8

        tests: dict[str, Any] = {"mcnemar": mcnemar}
        for way in ("queue", "random"):
            tests[way] = partial(ours, [compared(data, models, way, seed * DRAWS + d) for d in range(DRAWS // 2)])
        budgets = [count for count in BUDGETS if count < size] + [size]
        results[group] = {
            "accuracies": [(classes == data.truth).mean() for classes in models.values()],
            "agreements": [(classes == data.labels).mean() for classes in models.values()],
            "differ": (first != second).mean(),
            **{name: [*budgets, None][bisect_left(budgets, True, key=test)] for name, test in tests.items()},
        }
    return results


def stopping(data: TestSet, seed: int) -> dict[str, Any]:
    """Two models made exactly as good, by swapping some predictions, and a look after every 20 of 300 checks."""
    first, second = classes_of(data, RIVALS["clean"]).values()
    lead = (second == data.truth).astype(int) - (first == data.truth)
    rows = np.flatnonzero(lead == np.sign(lead.sum()))[: abs(lead.sum())]
    second[rows] = first[rows]
    found = []
    for draw in range(DRAWS):
        after = compared(data, {"first": first, "second": second}, "queue", seed * DRAWS + draw)
        looks = pd.concat([after(count) for count in range(20, 301, 20)])
        found.append([(looks.difference_high < 0).any(), looks.settled.any()])
    return dict(zip(("interval", "settled"), np.mean(found, 0), strict=True))


def audited(data: TestSet, count: int, draw: int) -> tuple[Any, np.ndarray]:
    rows = np.random.default_rng([4, draw]).permutation(len(data.labels))[:count]
    verified = dict(zip(rows, data.truth[rows], strict=True))
    return find_label_issues(data.labels, data.probs["logistic"], verified=verified), rows


def few(data: TestSet, seed: int, draws: int = 20) -> dict[str, Any]:
    """The mean over the draws, and the worst F1. The rate's interval needs no new audit, so it gets all 200 draws."""
    wrong, results = data.labels != data.truth, {}
    classes = data.probs["logistic"].shape[1]
    true = count_transition(torch.tensor(data.truth), torch.tensor(data.labels), classes)
    blind = audited(data, 0, 0)[0]

    def holds(count: int, draw: int) -> bool:
        rows = torch.tensor(sorted(blind.sample(count, seed * DRAWS + draw)))
        checked = Checked(rows, torch.tensor(data.truth)[rows], torch.ones(count, dtype=torch.bool))
        low, high = with_checks(blind, blind.seen, checked, None).noise_interval
        return low <= wrong.mean() <= high

    for count in FEW:
        audits = [audited(data, count, seed * DRAWS + draw)[0] for draw in range(draws if count else 1)]
        f1 = [f1_score(wrong, audit.flagged) for audit in audits]
        results[count] = {
            "f1": np.mean(f1),
            "held": np.mean([holds(count, draw) for draw in range(DRAWS)]) if count else None,
            "worst f1": min(f1),
            "ap": np.mean([average_precision_score(wrong, audit.scores) for audit in audits]),
            "rate": np.mean([abs(audit.noise_rate - wrong.mean()) for audit in audits]),
            "matrix": np.mean([transition_error(audit.transition_matrix, true) for audit in audits]),
        }
    return results


def precision(data: TestSet, seed: int, draws: int = 50) -> dict[str, Any]:
    """Of the unchecked rows alone. A draw with no flag has no false one, and counts as a precision of 1."""
    results = {}
    for count in CHECKS[1:]:
        audits = [audited(data, count, seed * DRAWS + draw) for draw in range(draws)]
        for level in PRECISIONS:
            counts = []
            for audit, rows in audits:
                flagged, wrong = (np.delete(v, rows) for v in (audit.flag(level).numpy(), data.labels != data.truth))
                counts.append([(flagged & wrong).sum(), flagged.sum(), wrong.sum()])
            right, flags, wrong = np.array(counts).T
            results[f"{count}/{level}"] = {
                "precision": 1 - ((flags - right) / flags.clip(1)).mean(),
                "any": (flags > 0).mean(),
                "if any": (right[flags > 0] / flags[flags > 0]).mean() if flags.any() else None,
                "recall": (right / wrong).mean(),
            }
    return results


def training(name: str, folder: Path, seed: int, draws: int = 3) -> dict[str, Any]:
    """Test accuracy of robust training on up to 1,800 rows. The network's seed is the same in every draw."""
    data, results = load_for_training(TRAINED[name], seed, folder, FASHION), {}
    for count in FEW:
        samples = (np.random.default_rng([5, seed, draw]).permutation(len(data.y))[:count] for draw in range(draws))
        checks = [{int(row): int(data.true[row]) for row in rows} for rows in samples][: draws if count else 1]
        scores = [fit(data, seed, [RobustTrainingCallback(verified=v)], data.x, data.y, epochs=20) for v in checks]
        results[count] = {"mean": np.mean(scores), "worst": min(scores)}
    return results


PARTS: dict[str, Any] = {part.__name__: part for part in (coverage, power, stopping, few, precision, training)}


def saved(path: Path = RESULTS) -> dict[str, Any]:
    return read_saved(path)


def results_of(part: str) -> list[tuple[str, Any]]:
    found = {key.removeprefix(f"{part}/"): value for key, value in saved().items() if key.startswith(f"{part}/")}
    return [(SETS.get(name, name), value) for name, value in found.items()]


def percent(*shares: float | None, digits: int = 1) -> str:
    return " / ".join("-" if share is None else f"{100 * share:.{digits}f}" for share in shares)


def coverage_table() -> str:
    rows = []
    for title, result in results_of("coverage"):
        for way, caption in (("queue", "`to_check`"), ("random", "Random")):
            cells = [result[f"{group}/{way}/{count}"] for group in RIVALS for count in CHECKS]
            held = [[cell[key] for cell in cells] for key in ("held", "gap held")]
            widths = [[result[f"close/{way}/{count}"][key] for count in CHECKS] for key in ("width", "gap width")]
            rows.append([title, caption, *(percent(np.mean(v), min(v)) for v in held), *(percent(*v) for v in widths)])
    header = ["Accuracy held, mean / least", "Difference held", "Accuracy's width at 20 / 100 / 300", "Difference's"]
    return table(["Data", "Rows", *header], rows)


def power_table() -> str:
    rows = [
        [title, group, percent(*r["accuracies"]), percent(*r["agreements"]), percent(r["differ"], digits=0)]
        + [r[way] or "never" for way in ("mcnemar", "random", "queue")]
        for title, result in results_of("power")
        for group, r in result.items()
    ]
    header = ["True accuracies", "Agreements", "Differ", "Random rows, McNemar", "Random rows", "`to_check`"]
    return table(["Data", "Pair", *header], rows)


def stopping_table() -> str:
    rows = [[title, percent(r["interval"]), percent(r["settled"])] for title, r in results_of("stopping")]
    return table(["Data", "The interval ever excludes 0", "Ever `settled`"], rows)


def few_table() -> str:
    figures = {"f1": "F1", "worst f1": "F1, worst draw", "ap": "Average precision", "rate": "Error of the rate"}
    figures |= {"matrix": "Error of T", "held": "Rate's interval holds"}
    rows = [
        [title * (key == "f1"), caption, *(percent(result[str(count)][key]) for count in FEW)]
        for title, result in results_of("few")
        for key, caption in figures.items()
    ]
    return table(["Data", "Verified rows", *map(str, FEW)], rows)


def training_table() -> str:
    rows = [
        [title, *(percent(*result[str(count)].values()) for count in FEW)] for title, result in results_of("training")
    ]
    return table(["Mean / worst draw", *map(str, FEW)], rows)


def precision_table() -> str:
    rows = [
        [title, count, *(percent(*result[f"{count}/{level}"].values(), digits=0) for level in PRECISIONS)]
        for title, result in results_of("precision")
        for count in CHECKS[1:]
    ]
    return table(["Data", "Verified rows", *(f"`flag({level})`" for level in PRECISIONS)], rows)


TABLES: dict[str, Callable[[], str]] = {
    "checks-coverage": coverage_table,
    "checks-power": power_table,
    "checks-stopping": stopping_table,
    "checks-few": few_table,
    "checks-training": training_table,
    "checks-precision": precision_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sets", nargs="*", choices=SETS, default=list(SETS))
    parser.add_argument("--seed", type=int, default=1, help="the defaults were chosen on seed 0")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_flush_denormal(True)
    results = saved(options.results)
    for part in options.parts:
        for name in TRAINED if part == "training" else options.sets:
            if (key := f"{part}/{name}") not in results:
                inputs = (name, options.data) if part == "training" else (load(name, options.data, options.seed),)
                result = PARTS[part](*inputs, options.seed)
                results[key] = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 4))
                lines = ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in results.items())
                write_text(options.results, f"{{\n{lines}\n}}\n")
                print(key, flush=True)


if __name__ == "__main__":
    main()
