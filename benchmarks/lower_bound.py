"""Whether the lower bound in the headline holds: it must be 0 on clean labels, however hard they are to predict.

OMP_NUM_THREADS=1 python benchmarks/lower_bound.py DATA [--seed 0] [--only NAME ...]
"""

import argparse
import json
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from markdown_tables import table
from results_file import read_saved
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import lightning_noisy as ln
from lightning_noisy import workflow
from lightning_noisy._files import write_text

RESULTS = Path(__file__).with_suffix(".json")
ROWS = 3000
GENERATED = ("overlapping", "product", "checkerboard", "unrelated", "rare", "apart, noisy")
# Each archive, and the labels to audit.
REAL = {
    "german": ("binary_german", "y_train"),
    "diabetes": ("binary_diabetes", "y_train"),
    "jira": ("jira_defects", "y_train"),
    "music": ("music_genre", "y_train"),
    "news": ("noisy_ag_news_minilm", "y_train"),
    "emotions, tags": ("multilabel_emotions", "y_train"),
    "scene, tags": ("multilabel_scene", "y_train"),
    "yeast, tags": ("multilabel_yeast", "y_train"),
    "music, noisy": ("music_genre", "y_noisy"),
    "news, noisy": ("noisy_ag_news_minilm", "y_noisy"),
}
WAYS = {"run": "`run`", "features": "`features`", "probs": "`probs`"}


def load(name: str, folder: Path, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inputs, the labels and the true labels."""
    rng = np.random.default_rng(seed)
    if name in REAL:
        arrays = np.load(folder / f"{REAL[name][0]}.npz")
        rows = rng.permutation(len(arrays["x_train"]))[:ROWS]
        return arrays["x_train"][rows].astype("float32"), arrays[REAL[name][1]][rows], arrays["y_train"][rows]
    x, y = rng.normal(size=(ROWS, 20)).astype("float32"), rng.integers(3, size=ROWS)
    if name == "apart, noisy":
        x[np.arange(ROWS), y] += 4
        return x, np.where(rng.random(ROWS) < 0.3, (y + rng.integers(1, 3, ROWS)) % 3, y), y
    if name == "product":
        y = (x[:, :3].prod(1) > 0).astype(int)
    elif name == "checkerboard":
        y = np.floor(x[:, :2]).sum(1).astype(int) % 3
    elif name == "rare":
        y = (rng.random(ROWS) < 0.1).astype(int)
    if name in ("overlapping", "rare"):
        x[np.arange(ROWS), y] += 1.5
    return x, y, y


def audit_by(way: str, x: np.ndarray, y: np.ndarray, seed: int) -> ln.Audit:
    if way == "run":
        with tempfile.TemporaryDirectory() as folder:
            np.savez(data := Path(folder, "data.npz"), x_train=x, y_train=y)
            result = workflow.run(workflow.Settings(data, Path(folder, "out"), seed=seed, baseline=False), say=str)
        assert result is not None
        return result.audit
    x = (x - x.mean(0)) / (x.std(0) + 1e-6)
    if way == "features":
        return ln.find_label_issues(y, features=x)
    return ln.find_label_issues(y, cross_val_predict(LogisticRegression(C=0.1), x, y, method="predict_proba"))


def saved() -> dict[str, dict[str, float]]:
    return read_saved(RESULTS)


def bound_table() -> str:
    results, rows = saved(), []
    for name in (*GENERATED, *REAL):
        by_way = [[result for key, result in results.items() if key.startswith(f"{name}/{way}/")] for way in WAYS]
        cells = [
            " / ".join(f"{max(result[figure] for result in seeds):.1f}" for figure in ("low", "rate")) if seeds else "-"
            for seeds in by_way
        ]
        rows.append([name, f"{by_way[0][0]['true']:.1f}", *cells])
    return table(["Data", "Wrong labels", *WAYS.values()], rows)


TABLES: dict[str, Callable[[], str]] = {"lower-bound": bound_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[*GENERATED, *REAL])
    options, results = parser.parse_args(), saved()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    for name in options.only:
        x, y, truth = load(name, options.data, options.seed)
        for way in WAYS if y.ndim == 1 else ["run"]:
            if (key := f"{name}/{way}/{options.seed}") not in results:
                audit = audit_by(way, x, y, options.seed)
                shares = (y != truth).mean(), audit.noise_interval[0], audit.noise_rate, audit.flagged.float().mean()
                figures = zip(("true", "low", "rate", "flagged"), shares, strict=True)
                results[key] = {figure: round(100 * float(share), 2) for figure, share in figures}
                lines = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in results.items())
                write_text(RESULTS, f"{{\n{lines}\n}}\n")
                print(key, results[key], flush=True)
    print(bound_table())


if __name__ == "__main__":
    main()
