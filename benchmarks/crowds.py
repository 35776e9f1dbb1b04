"""Several annotators and labelling rules, beside crowd-kit and cleanlab's CROWDLAB.

    python benchmarks/crowds.py DATA [--parts answers training single spammers speed scale] [--seeds 10]

The network and its optimiser are those of ``run.py``; every row is trained on, and the last epoch is scored. Results
are saved as they arrive, and those saved are skipped.
"""

import argparse
import json
import logging
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from crowd_data import CrowdData, load_crowd, made_up
from markdown_tables import table
from review import fit, read
from torch import Tensor

import lightning_noisy as ln

RESULTS = Path(__file__).with_name("crowds.jsonl")
CROWDS = {"music": "Music genre", "labelme": "LabelMe", "duck": "Duck", "dog": "Dog", "face": "Face"}
CROWDS |= {"rte": "RTE", "product": "Product", "reuters": "Reuters", "cifar": "CIFAR-10N"}
RULES = {"trec": "TREC", "youtube": "YouTube", "semeval": "SemEval"}
TRAINED = {"music": "Music genre", "labelme": "LabelMe", "cifar": "CIFAR-10N"} | RULES
AGGREGATORS = (
    "MajorityVote",
    "DawidSkene",
    "OneCoinDawidSkene",
    "GLAD",
    "MACE",
    "MMSR",
    "Wawa",
    "ZeroBasedSkill",
    "KOS",
)
_SCALE = """
import time, pandas, lightning_noisy as ln
answers, start = pandas.read_pickle({path!r}), time.perf_counter()
result = ln.aggregate_labels(answers)
print(time.perf_counter() - start, next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def crowd_kit(name: str, answers: pd.DataFrame) -> Tensor:
    from crowdkit import aggregation
    from sklearn.base import BaseEstimator

    # Some lack what today's scikit-learn asks of an estimator.
    kind = type(name, (getattr(aggregation, name),), {"__sklearn_tags__": BaseEstimator.__sklearn_tags__})
    labels = kind().fit_predict(answers.copy())
    return torch.tensor(labels.sort_index().to_numpy(int))


def crowdlab(data: CrowdData, seed: int) -> Tensor:
    """On five-fold probabilities of a logistic regression, fitted to the majority."""
    from cleanlab.multiannotator import get_label_quality_multiannotator
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    model = LogisticRegressionCV(Cs=[0.003, 0.03, 0.3], cv=3, max_iter=200)
    folds = StratifiedKFold(5, shuffle=True, random_state=seed)
    probs = cross_val_predict(model, data.x.numpy(), data.majority.numpy(), cv=folds, method="predict_proba")
    wide = data.answers.pivot(index="task", columns="worker", values="label")
    quality = get_label_quality_multiannotator(
        wide, probs, verbose=False, return_detailed_quality=False, return_annotator_stats=False
    )
    return torch.tensor(quality["label_quality"]["consensus_label"].to_numpy(int))


def answers_alone(name: str, data: CrowdData, seed: int) -> dict[str, Any]:
    result, theirs = ln.aggregate_labels(data.answers), {}
    # On CIFAR-10N the slow ones take hours, and its annotators cannot be told apart anyway.
    for rival in AGGREGATORS[: 3 if name == "cifar" else None if data.num_classes == 2 else -1]:
        # MMSR finds no skills on Product.
        with suppress(ValueError):
            theirs[rival] = data.wrong(crowd_kit(rival, data.answers))
    right = (data.answers.label == data.true.numpy()[data.answers.task]).groupby(data.answers.worker).mean()
    held = right.between(result.workers.low, result.workers.high)[result.workers.answers >= 20]
    figures = {"ours": data.wrong(result.consensus), "theirs": theirs, "held": round(float(held.mean()), 3)}
    return figures | {"majority": data.wrong(result.labels), "estimate": [result.noise_rate, *result.noise_interval]}


def training(name: str, data: CrowdData, seed: int) -> dict[str, Any]:
    callback = ln.CrowdCallback(data.answers, name in RULES)
    figures = {"crowd": fit(data, seed, [callback], data.x, data.one), "wrong": data.wrong(callback.result.consensus)}
    figures["majority"] = fit(data, seed, [], data.x, data.majority)
    figures["robust"] = fit(data, seed, [ln.RobustTrainingCallback()], data.x, data.majority)
    figures["majority_wrong"] = data.wrong(data.majority)
    if name != "cifar":
        labels = crowdlab(data, seed)
        figures |= {"crowdlab": fit(data, seed, [], data.x, labels), "crowdlab_wrong": data.wrong(labels)}
        figures["features_wrong"] = data.wrong(ln.aggregate_labels(data.answers, None, data.x, name in RULES).consensus)
    return figures | {"true": fit(data, seed, [], data.x, data.true)}


def single(name: str, data: CrowdData, seed: int) -> dict[str, Any]:
    """One answer per item, with its annotator's name, and with none."""
    one = data.answers.sample(frac=1, random_state=seed).drop_duplicates("task").sort_values("task")
    labels = torch.tensor(one.label.to_numpy())
    callbacks = {"robust": ln.RobustTrainingCallback(), "crowd": ln.CrowdCallback(one)}
    callbacks["nameless"] = ln.CrowdCallback(one.assign(worker=0))
    return {key: fit(data, seed, [callback], data.x, labels) for key, callback in callbacks.items()}


def spammers(name: str, data: CrowdData, seed: int) -> dict[str, Any]:
    """Two more annotators answer 100 items at random, and two always alike."""
    rng, parts = np.random.default_rng(seed), [data.answers]
    for worker, kind in zip(range(-4, 0), ("random", "random", "constant", "constant"), strict=True):
        label = rng.integers(data.num_classes, size=100 if kind == "random" else None)
        parts.append(pd.DataFrame({"task": rng.choice(len(data.true), 100, False), "worker": worker, "label": label}))
    verdicts = ln.aggregate_labels(pd.concat(parts)).workers.verdict
    right = (data.answers.label == data.true.numpy()[data.answers.task]).groupby(data.answers.worker).mean()
    accused = right[verdicts[right.index] != ""]
    return {"found": int((verdicts.iloc[:4] != "").sum()), "accused": accused.round(2).tolist(), "of": len(right)}


def speed(name: str, data: None, seed: int) -> dict[str, Any]:
    """1,000,000 answers from 1,000 annotators, over 10 classes."""
    crowd, figures = made_up(200_000, 5, 1000, 10, seed), {}
    ways: dict[str, Callable[[], Tensor]] = {
        "ours": lambda: ln.aggregate_labels(crowd.answers).consensus,
        "theirs": lambda: crowd_kit("DawidSkene", crowd.answers),
    }
    crowd_kit("MajorityVote", crowd.answers[:100])
    for key, way in ways.items():
        start = time.perf_counter()
        figures |= {f"{key}_wrong": crowd.wrong(way()), key: round(time.perf_counter() - start, 2)}
    return figures


def scale(name: str, data: None, seed: int) -> dict[str, Any]:
    """10,000,000 answers from 10,000 annotators, over 1,000 classes, in a process of their own."""
    with TemporaryDirectory() as folder:
        made_up(2_000_000, 5, 10_000, 1000).answers.astype("int64").to_pickle(path := f"{folder}/answers.pickle")
        seconds, peak = subprocess.check_output([sys.executable, "-c", _SCALE.format(path=path)]).split()
    return {"seconds": round(float(seconds)), "mebibytes": int(peak) // 1024}


def percent(results: list[dict[str, Any]], key: str) -> str:
    return f"{100 * mean(result[key] for result in results):.1f}" if key in results[0] else ""


def answers_table() -> str:
    rows = []
    for title, (own, *_) in read("answers", CROWDS, RESULTS):
        best = min(own["theirs"], key=own["theirs"].get)
        rivals = [percent([own["theirs"]], name) for name in ("MajorityVote", "DawidSkene", best)]
        estimate = "{:.0f} ({:.0f} to {:.0f})".format(*(100 * value for value in own["estimate"]))
        rows.append(
            [
                title,
                *rivals[:2],
                f"{rivals[2]} ({best})",
                f"**{percent([own], 'ours')}**",
                estimate,
                f"{own['held']:.0%}",
            ]
        )
    header = ["Wrong labels", "Majority", "Dawid-Skene", "Best of crowd-kit", "Ours", "Estimate for the majority"]
    return table([*header, "Annotators within their range"], rows)


def training_table() -> str:
    keys = (
        "majority",
        "robust",
        "crowdlab",
        "crowd",
        "true",
        "majority_wrong",
        "crowdlab_wrong",
        "features_wrong",
        "wrong",
    )
    header = ["", "Seeds", "Majority", "Robust, on it", "CROWDLAB", "`CrowdCallback`", "True labels"]
    header += ["Wrong: majority", "CROWDLAB", "`features=`", "`.result`"]
    return table(
        header,
        ([title, len(own), *(percent(own, key) for key in keys)] for title, own in read("training", TRAINED, RESULTS)),
    )


def others_table() -> str:
    rows = []
    for title, own in read("single", TRAINED, RESULTS):
        figures = ", ".join(percent(own, key) for key in ("robust", "nameless", "crowd"))
        rows.append([f"{title}, one answer each: robust training; one nameless annotator; with names", figures])
    if own := [result for _, results in read("spammers", CROWDS, RESULTS) for result in results]:
        rows.append(["Planted spammers found", f"{sum(result['found'] for result in own)} of {4 * len(own)}"])
        accused, of = [value for r in own for value in r["accused"]], sum(result["of"] for result in own)
        rows.append(
            [
                "Real annotators given a verdict; their median true accuracy",
                f"{len(accused) / of:.0%}; {median(accused):.0%}",
            ]
        )
    for _, own in read("speed", {"made up": ""}, RESULTS):
        ours, theirs = (median(result[key] for result in own) for key in ("ours", "theirs"))
        rows.append(
            [
                "1,000,000 answers: ours; crowd-kit's Dawid-Skene",
                f"{ours:.1f} s; {theirs:.1f} s ({theirs / ours:.0f} times)",
            ]
        )
    for _, (result, *_) in read("scale", {"made up": ""}, RESULTS):
        rows.append(
            [
                "10,000,000 answers, 10,000 annotators, 1,000 classes: the whole process",
                f"{result['seconds']} s, {result['mebibytes']:,} MiB",
            ]
        )
    return table(["", "Measured"], rows)


# Each part, and the most seeds for each of its sets.
PARTS: dict[str, tuple[Callable[..., dict[str, Any]], dict[str, int]]] = {
    "answers": (answers_alone, dict.fromkeys(CROWDS, 1)),
    "training": (training, {"music": 10, "labelme": 5, **dict.fromkeys(RULES, 3), "cifar": 2}),
    "single": (single, {"music": 10, "cifar": 1}),
    "spammers": (spammers, {name: 5 for name in CROWDS if name not in ("labelme", "cifar")}),
    "speed": (speed, {"made up": 3}),
    "scale": (scale, {"made up": 1}),
}
TABLES = {"crowd-answers": answers_table, "crowd-training": training_table, "crowd-others": others_table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--datasets", nargs="+")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for part in options.parts:
        measure, sets = PARTS[part]
        for name in (name for name in sets if name in (options.datasets or sets)):
            done = [result["seed"] for _, own in read(part, {name: name}, options.results) for result in own]
            for seed in (seed for seed in range(min(sets[name], options.seeds)) if seed not in done):
                result = measure(name, None if name == "made up" else load_crowd(name, options.data), seed)
                with options.results.open("a") as file:
                    print(line := json.dumps({"part": part, "dataset": name, "seed": seed, **result}), file=file)
                print(line, flush=True)
