"""``run`` with no option against scikit-learn, on the same noisy labels of every table and feature set.

python benchmarks/parity.py DATA [--only PREFIX ...] [--side ours|rivals]
"""

import argparse
import json
import logging
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
from markdown_tables import table
from sklearn.decomposition import TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import f1_score
from sklearn.model_selection import ShuffleSplit, StratifiedKFold
from sklearn.preprocessing import StandardScaler

RESULTS = Path(__file__).with_suffix(".jsonl")
RIVALS = {"logistic": "Logistic", "lda": "LDA", "boosting": "Boosting"}
#: The chances that a 1 becomes 0, and a 0 becomes 1. Each set's figure is the mean over these.
FLIPS = {
    "binary": [(0, 0), (0.2, 0.2), (0.3, 0.1), (0.4, 0.4)],
    "multilabel": [(0, 0), (0.3, 0.05)],
}
PLANTED = [f"binary_{name}" for name in ("breast_cancer", "diabetes", "german", "heart", "image", "thyroid")]
PLANTED += [f"multilabel_{name}" for name in ("emotions", "scene", "yeast")]
#: For each set, the labels of each of its runs.
SETS: dict[str, list[Any]] = {
    **{name: [[*rates, seed] for rates in FLIPS[name.split("_")[0]] for seed in range(3)] for name in PLANTED},
    **{name: ["y_noisy"] for name in ("music_genre", "noisy_ag_news_minilm", "jira_defects", "cifar10n_dinov2")},
    **{f"cifar10n_dinov2 {name}": [f"y_{name}"] for name in ("random1", "aggregate")},
    "crowd_music": ["y_majority"],
    **{name: ["label"] for name in ("hausa_news", "trec_rules", "noisy_ag_news", "rules_youtube", "rules_semeval")},
}


def read(folder: Path, name: str, labels: Any) -> dict[str, np.ndarray]:
    """``x_train``, ``x_test``, the noisy ``y_train`` and the true ``y_test``."""
    stem = name.split()[0]
    if labels == "label":
        path = next(folder.glob(f"{stem}.*.gz"))
        frame = pd.read_csv(path) if ".csv" in path.name else pd.read_json(path, lines=True)
        train, test = (frame[frame["split"] == split] for split in ("train", "test"))
        columns = train["text"], test["text"], train["majority" if "majority" in train else "label"], test["true_label"]
        return dict(
            zip(("x_train", "x_test", "y_train", "y_test"), (own.to_numpy(str) for own in columns), strict=True)
        )
    with np.load(folder / f"{stem}.npz") as archive:
        arrays = {key: archive[key] for key in ("x_train", "x_test", "y_train", "y_test")}
        if isinstance(labels, str):
            return arrays | {"y_train": archive[labels]}
    (lost, gained, seed), true = labels, arrays["y_train"]
    flipped = np.random.default_rng(1000 + seed).random(true.shape) < np.where(true == 1, lost, gained)
    return arrays | {"y_train": np.where(flipped, 1 - true, true)}


def rivals(arrays: dict[str, np.ndarray]) -> dict[str, float]:
    """Accuracy, or with several labels micro-F1. Texts are tf-idf; for LDA and boosting, its 256 main directions."""
    x, x_test, y, truth = (arrays[key] for key in ("x_train", "x_test", "y_train", "y_test"))
    if x.dtype.kind == "U":
        words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True).fit(x)
        linear = words.transform(x), words.transform(x_test)
        dense = tuple(map(TruncatedSVD(256, random_state=0).fit(linear[0]).transform, linear))
    else:
        linear = dense = tuple(map(StandardScaler().fit(x).transform, (x, x_test)))
    folds = (
        StratifiedKFold(5, shuffle=True, random_state=0)
        if len(x) < 20_000
        else ShuffleSplit(1, test_size=0.2, random_state=0)
    )
    models = {
        "logistic": (LogisticRegressionCV(Cs=np.logspace(-4, 2, 7), cv=folds, scoring="neg_log_loss"), linear),
        "lda": (LinearDiscriminantAnalysis("lsqr", "auto"), dense),
        "boosting": (HistGradientBoostingClassifier(early_stopping=True, random_state=0), dense),
    }
    scores = {}
    for name, (model, (train, test)) in models.items():
        guesses = np.stack([model.fit(train, column).predict(test) for column in y.reshape(len(y), -1).T], 1)
        scores[name] = f1_score(truth, guesses, average="micro") if y.ndim == 2 else np.mean(guesses[:, 0] == truth)
    return scores


def ours(arrays: dict[str, np.ndarray], seed: int) -> dict[str, float]:
    from lightning_noisy.workflow import Settings, run

    with tempfile.TemporaryDirectory() as folder:
        if arrays["x_train"].dtype.kind == "U":
            parts = [
                {"text": arrays[f"x_{own}"], "label": arrays[f"y_{own}"], "split": own} for own in ("train", "test")
            ]
            pd.concat(map(pd.DataFrame, parts)).to_csv(path := Path(folder, "data.csv"), index=False)
        else:
            np.savez(path := Path(folder, "data.npz"), **arrays)
        metrics = run(Settings(path, Path(folder, "run"), seed=seed, baseline=False), lambda _: None).metrics
    return {"run": metrics["test_f1" if arrays["y_train"].ndim == 2 else "test_accuracy"]}


def saved() -> list[dict[str, Any]]:
    return [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []


def parity_table() -> str:
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in saved():
        for model, value in row["scores"].items():
            scores[row["set"]][model].append(100 * value)
    rows = []
    for name in (name for name in SETS if len(scores[name]) > len(RIVALS)):
        figures = [mean(scores[name][model]) for model in (*RIVALS, "run")]
        rows.append([name, *figures, figures[-1] - max(figures[:-1])])
    rows.append(["Mean", *map(mean, list(zip(*rows, strict=True))[1:])])
    cells = ([name, *(f"{value:.1f}" for value in values), f"{lead:+.1f}"] for name, *values, lead in rows)
    return table(["Data", *RIVALS.values(), "`run`", "Lead over the best"], cells)


TABLES = {"parity": parity_table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--side", nargs="+", choices=("rivals", "ours"), default=("rivals", "ours"))
    options, done = parser.parse_args(), [(row["set"], row["labels"], row["side"]) for row in saved()]
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for name in (name for prefix in options.only for name in SETS if name.startswith(prefix)):
        for labels, side in ((labels, side) for labels in SETS[name] for side in options.side):
            if (name, labels, side) not in done:
                arrays, start = read(options.data, name, labels), time.process_time()
                scores = rivals(arrays) if side == "rivals" else ours(arrays, labels[2] if name in PLANTED else 0)
                row = {"set": name, "labels": labels, "side": side, "seconds": round(time.process_time() - start, 1)}
                with RESULTS.open("a") as file:
                    print(json.dumps(row | {"scores": {k: round(float(v), 4) for k, v in scores.items()}}), file=file)
