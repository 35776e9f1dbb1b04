"""Ranking sentences and pictures: the audit of one fit, against cleanlab's tools on five folds.

python benchmarks/position_ranking.py DATA [--probs] [--datasets wikigold/distant ...] [--seeds 0 1 2]

With --probs, find_label_issues is given the same out-of-fold probabilities as cleanlab, and both are timed.

A sentence is wrong if any tag is, and a planted picture if any pixel is. All of BU-BIL's crowd masks differ from the
experts', so there the worst quarter by IoU count as wrong.
"""

import argparse
import json
import logging
import warnings
from pathlib import Path
from statistics import fmean
from time import process_time
from typing import Any

import numpy as np
import torch
from markdown_tables import cell, table
from position_data import CACHE, Positions, load
from position_networks import is_text, probabilities
from positions import EPOCHS, fit
from sklearn.metrics import average_precision_score
from torch import Tensor

import lightning_noisy as ln

RESULTS = Path(__file__).with_suffix(".jsonl")
FROM_PROBS = RESULTS.with_name("position_probs.jsonl")
CLEAN = ["wikigold/clean", "bubil/clean"]
DATASETS = ["wikigold/mixed", "wikigold/distant", "bc5cdr/dictionary_1.0", "bc5cdr/dictionary_0.2", "hausa/distant"]
DATASETS += ["camvid/some", "bubil/noisy"]
FOLDS = 5


def wrong_examples(data: Positions, name: str) -> Tensor:
    if name != "bubil/noisy":
        return torch.tensor([bool((given != true).any()) for given, true in zip(data.noisy, data.true, strict=True)])
    given, true = torch.stack(data.noisy).flatten(1), torch.stack(data.true).flatten(1)
    overlap = (given & true).sum(1) / (given | true).sum(1)
    return overlap < overlap.quantile(0.25)


def out_of_fold(data: Positions, name: str, folds: int) -> list[Tensor]:
    """Each example's probabilities, with the classes last, from a network that did not train on it."""
    # Taggers are best on held-out labels at about half the epochs, and the U-Nets at the end.
    epochs = EPOCHS[name.split("/")[0]]
    epochs = (epochs + 1) // 2 if is_text(data) else epochs
    order, probs = torch.randperm(len(data.inputs)).tolist(), {}
    for fold in range(folds):
        held_out = order[fold::folds]
        model = fit(data, data.noisy, sorted(set(order) - set(held_out)), epochs)
        probs |= dict(zip(held_out, probabilities(model, [data.inputs[row] for row in held_out]), strict=True))
    return [probs[row] for row in range(len(order))]


def as_arrays(labels: list[Tensor], probs: list[Tensor]) -> tuple[Any, Any]:
    """In cleanlab's forms: lists of sentences, or masks with ``[n, C, H, W]`` probabilities."""
    if labels[0].ndim == 1:
        return [tags.tolist() for tags in labels], [sentence.numpy() for sentence in probs]
    return torch.stack(labels).numpy(), torch.stack(probs).movedim(-1, 1).contiguous().numpy()


def cleanlab_scores(labels: Any, probs: Any) -> tuple[Tensor, float]:
    """Higher is more suspect. The seconds are those to score the examples and to find the wrong positions."""
    from cleanlab.segmentation import filter as pixels
    from cleanlab.segmentation import rank as pictures
    from cleanlab.token_classification import filter as tokens
    from cleanlab.token_classification import rank as sentences

    if isinstance(labels, list):
        start = process_time()
        tokens.find_label_issues(labels, probs, n_jobs=1)
        quality = sentences.get_label_quality_scores(labels, probs)
    else:
        # It has no mark for a pixel with no label, so those are given the predicted one.
        labels = np.where(labels >= 0, labels, probs.argmax(1))
        start = process_time()
        pixels.find_label_issues(labels, probs, n_jobs=1, verbose=False)
        quality = pictures.get_label_quality_scores(labels, probs, verbose=False)
    return 1 - torch.tensor(quality[0]), process_time() - start


def figures_of(audit: Any, theirs: Tensor, data: Positions, name: str) -> dict[str, float]:
    wrong = wrong_examples(data, name)
    true, given = (torch.cat([labels.flatten() for labels in side]) for side in (data.true, data.noisy))
    figures = {
        "chance": wrong.float().mean(),
        "cleanlab": average_precision_score(wrong, theirs) if wrong.any() else 0,
        "ours": average_precision_score(wrong, audit.scores) if wrong.any() else 0,
        "flagged": audit.flagged.float().mean(),
        "precision": wrong[audit.flagged].float().mean().nan_to_num(),
        "wrong": (true != given)[true >= 0].float().mean(),
        "estimate": audit.noise_rate,
        "low": audit.noise_interval[0],
        "high": audit.noise_interval[1],
    }
    return {key: round(100 * float(value), 2) for key, value in figures.items()}


def measure_fit(folder: Path, name: str, seed: int) -> dict[str, Any]:
    data, audit = load(folder, name, seed), ln.LabelAuditCallback()
    torch.manual_seed(seed)
    fit(data, data.noisy, list(range(len(data.noisy))), EPOCHS[name.split("/")[0]], audit)
    theirs, _ = cleanlab_scores(*as_arrays(data.noisy, out_of_fold(data, name, FOLDS)))
    return figures_of(audit.result, theirs, data, name)


def cached_probs(data: Positions, name: str, seed: int) -> list[Tensor]:
    """From five folds for sentences, and from two for pictures, whose networks take far longer."""
    if not (path := CACHE / f"{name.replace('/', '-')}-{seed}-probs.pt").exists():
        torch.manual_seed(seed)
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save([probs.clone() for probs in out_of_fold(data, name, FOLDS if is_text(data) else 2)], path)
    return list(torch.load(path, weights_only=True))


def measure_probs(folder: Path, name: str, seed: int) -> dict[str, Any]:
    data = load(folder, name, seed)
    labels, probs = as_arrays(data.noisy, cached_probs(data, name, seed))
    theirs, their_seconds = cleanlab_scores(labels, probs)
    start = process_time()
    audit = ln.find_label_issues(labels, probs)
    seconds = {"their_seconds": round(their_seconds, 2), "seconds": round(process_time() - start, 2)}
    return figures_of(audit, theirs, data, name) | seconds


def stored(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def report(path: Path) -> str:
    columns = ["Labels", "Seeds", "Chance", "cleanlab", "Audit", "Flagged", "Rightly", "Wrong positions", "Estimate"]
    rows = []
    for name in DATASETS + CLEAN:
        if results := [result for result in stored(path) if result["dataset"] == name]:
            values = [[result[key] for result in results] for key in list(results[0])[2:]]
            means, seconds = list(map(cell, values[:9])), [f"{fmean(times):.2f}" for times in values[9:]]
            means[:3] = [""] * 3 if name in CLEAN else means[:3]
            rows.append([name, len(results), *means[:6], "{} ({} to {})".format(*means[6:]), *seconds])
    return table(columns + ["cleanlab, s", "Audit, s"] * (path == FROM_PROBS), rows)


TABLES = {"position-ranking": lambda: report(RESULTS), "position-probs": lambda: report(FROM_PROBS)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--probs", action="store_true")
    parser.add_argument("--datasets", nargs="*", default=DATASETS, choices=DATASETS + CLEAN)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    path, measure = (FROM_PROBS, measure_probs) if options.probs else (RESULTS, measure_fit)
    for seed in options.seeds:
        for name in options.datasets:
            if not any((result["dataset"], result["seed"]) == (name, seed) for result in stored(path)):
                line = json.dumps({"dataset": name, "seed": seed} | measure(options.data, name, seed))
                with path.open("a") as file:
                    print(line, file=file)
    print(report(path))


if __name__ == "__main__":
    main()
