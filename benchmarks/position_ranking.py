"""Ranking sentences and pictures: the audit of one fit, against cleanlab's tools on five folds.

python benchmarks/position_ranking.py DATA [--datasets wikigold/distant ...] [--seeds 0 1 2]

A sentence is wrong if any tag is, and a planted picture if any pixel is. All of BU-BIL's crowd masks differ from the
experts', so there the worst quarter by IoU count as wrong.
"""

import argparse
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from markdown_tables import cell, table
from position_data import Positions, load
from position_networks import is_text, probabilities
from positions import EPOCHS, fit
from sklearn.metrics import average_precision_score
from torch import Tensor

import lightning_noisy as ln

RESULTS = Path(__file__).with_suffix(".jsonl")
DATASETS = ["wikigold/mixed", "wikigold/distant", "bc5cdr/dictionary_1.0", "bc5cdr/dictionary_0.2", "hausa/distant"]
DATASETS += ["camvid/some", "bubil/noisy"]
FOLDS = 5


def wrong_examples(data: Positions, name: str) -> Tensor:
    if not name.startswith("bubil"):
        return torch.tensor([bool((given != true).any()) for given, true in zip(data.noisy, data.true, strict=True)])
    given, true = torch.stack(data.noisy).flatten(1), torch.stack(data.true).flatten(1)
    overlap = (given & true).sum(1) / (given | true).sum(1)
    return overlap < overlap.quantile(0.25)


def cleanlab_scores(data: Positions, epochs: int) -> Tensor:
    """Higher is more suspect."""
    from cleanlab.segmentation.rank import get_label_quality_scores as score_pictures
    from cleanlab.token_classification.rank import get_label_quality_scores as score_sentences

    order, probs = torch.randperm(len(data.inputs)).tolist(), {}
    for fold in range(FOLDS):
        held_out = order[fold::FOLDS]
        model = fit(data, data.noisy, sorted(set(order) - set(held_out)), epochs)
        probs |= dict(zip(held_out, probabilities(model, [data.inputs[row] for row in held_out]), strict=True))
    rows = [probs[row] for row in range(len(order))]
    if is_text(data):
        labels = [own.tolist() for own in data.noisy]
        return 1 - torch.tensor(score_sentences(labels, [own.numpy() for own in rows])[0])
    # It has no mark for a pixel with no label, so those are given the predicted one.
    stacked, masks = torch.stack(rows), torch.stack(data.noisy)
    masks = masks.where(masks >= 0, stacked.argmax(-1))
    quality = score_pictures(masks.numpy(), stacked.movedim(-1, 1).numpy(), verbose=False)
    return 1 - torch.tensor(quality[0])


def measure(folder: Path, name: str, seed: int) -> dict[str, Any]:
    data, epochs = load(folder, name, seed), EPOCHS[name.split("/")[0]]
    wrong, audit = wrong_examples(data, name), ln.LabelAuditCallback()
    torch.manual_seed(seed)
    fit(data, data.noisy, list(range(len(wrong))), epochs, audit)
    result, true, given = (
        audit.result,
        *(torch.cat([own.flatten() for own in side]) for side in (data.true, data.noisy)),
    )
    # Taggers are best on held-out labels at about half the epochs, and the U-Nets at the end.
    theirs = cleanlab_scores(data, (epochs + 1) // 2 if is_text(data) else epochs)
    figures = {
        "chance": wrong.float().mean(),
        "cleanlab": average_precision_score(wrong, theirs),
        "ours": average_precision_score(wrong, result.scores),
        "flagged": result.flagged.float().mean(),
        "precision": wrong[result.flagged].float().mean(),
        "wrong": (true != given)[true >= 0].float().mean(),
        "estimate": result.noise_rate,
        "low": result.noise_interval[0],
        "high": result.noise_interval[1],
    }
    return {"dataset": name, "seed": seed} | {key: round(100 * float(value), 2) for key, value in figures.items()}


def stored() -> list[dict[str, Any]]:
    return [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []


def report() -> str:
    rows = []
    for name in DATASETS:
        if own := [result for result in stored() if result["dataset"] == name]:
            means = [cell([result[key] for result in own]) for key in list(own[0])[2:]]
            rows.append([name, len(own), *means[:-3], "{} ({} to {})".format(*means[-3:])])
    return table(
        ["Labels", "Seeds", "Chance", "cleanlab", "Audit", "Flagged", "Rightly", "Wrong positions", "Estimate"],
        rows,
    )


TABLES = {"position-ranking": report}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--datasets", nargs="*", default=DATASETS)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for seed in options.seeds:
        for name in options.datasets:
            if not any((own["dataset"], own["seed"]) == (name, seed) for own in stored()):
                line = json.dumps(measure(options.data, name, seed))
                with RESULTS.open("a") as file:
                    print(line, file=file)
    print(report())


if __name__ == "__main__":
    main()
