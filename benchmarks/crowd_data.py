"""The sets with every annotator's answer or rule's vote, and made-up crowds."""

import gzip
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from data import read_archive, text_features
from torch import Tensor


@dataclass
class CrowdData:
    """``answers`` has the columns task, worker and label. ``one`` and ``majority`` are the source's own labels."""

    answers: pd.DataFrame
    true: Tensor
    x: Tensor | None = None
    x_test: Tensor | None = None
    y_test: Tensor | None = None
    one: Tensor | None = None
    majority: Tensor | None = None

    @property
    def num_classes(self) -> int:
        return int(self.true.max()) + 1

    def wrong(self, labels: Tensor) -> float:
        return round(float((labels != self.true).float().mean()), 4)


@cache
def load_crowd(name: str, folder: Path) -> CrowdData:
    if (path := folder / f"{'crowd' if name == 'rte' else 'rules'}_{name}.jsonl.gz").exists():
        return _read_lines(path)
    file = {"music": "crowd_music", "labelme": "crowd_labelme", "cifar": "crowd_cifar10n_labels"}.get(name)
    prefix = "" if file else f"{name}_"
    with np.load(folder / f"{file or 'crowd_answers_only'}.npz") as archive:
        own = {key.removeprefix(prefix): archive[key] for key in archive.files if key.startswith(prefix)}
    columns = {"task": own["answer_row"], "worker": own["answer_worker"], "label": own["answer_label"]}
    data = CrowdData(pd.DataFrame(columns).astype(int), torch.tensor(own["y_train"]).long())
    if file:
        arrays = read_archive(folder / f"{'cifar10n_dinov2' if name == 'cifar' else file}.npz")
        data.x, data.x_test, data.y_test = (arrays[key] for key in ("x_train", "x_test", "y_test"))
        data.one, data.majority = (torch.tensor(own[key]).long() for key in ("y_noisy", "y_majority"))
    return data


def _read_lines(path: Path) -> CrowdData:
    rows = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    train, test = ([row for row in rows if row["split"] == split] for split in ("train", "test"))
    number = {name: place for place, name in enumerate(sorted({row["true_label"] for row in rows}))}
    votes = [(i, int(who), number[label]) for i, row in enumerate(train) for who, label in row["answers"].items()]
    true, one, majority = (torch.tensor([number[r[key]] for r in train]) for key in ("true_label", "label", "majority"))
    data = CrowdData(pd.DataFrame(votes, columns=["task", "worker", "label"]), true, one=one, majority=majority)
    if test:
        data.x, data.x_test = text_features([row["text"] for row in train], [row["text"] for row in test])
        data.y_test = torch.tensor([number[row["true_label"]] for row in test])
    return data


def made_up(items: int, each: int, workers: int, classes: int, seed: int = 0) -> CrowdData:
    """Each annotator knows the class with a chance from 0.3 to 0.9, and otherwise guesses."""
    rng = np.random.default_rng(seed)
    true, skill = rng.integers(classes, size=items, dtype=np.int32), rng.uniform(0.3, 0.9, workers)
    steps = rng.integers(1, workers // each + 1, (items, each), dtype=np.int32).cumsum(1, np.int32)
    worker = ((steps + rng.integers(workers, size=(items, 1), dtype=np.int32)) % workers).ravel()
    task = np.arange(items, dtype=np.int32).repeat(each)
    guess = rng.integers(classes, size=len(task), dtype=np.int32)
    label = np.where(rng.random(len(task), np.float32) < skill[worker], true[task], guess)
    return CrowdData(pd.DataFrame({"task": task, "worker": worker, "label": label}), torch.from_numpy(true).long())
