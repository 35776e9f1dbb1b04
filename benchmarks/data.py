"""The benchmark's datasets, by name: ``source-labels[-variant...]``, such as ``fashion-sym50``."""

import gzip
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pretrained import photographs
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from torch import Tensor
from torch.utils.data import TensorDataset

from lightning_noisy import noise

FASHION = Path("/usr/share/datasets/fashion-mnist")
ARCHIVES = {"cifar": "cifar10n_dinov2", "news": "noisy_ag_news_minilm", "music": "music_genre"}
TEXTS = {"hausa": "hausa_news", "trec": "trec_rules"}
CROWD_LABELS = {
    "worst": "y_noisy",
    "crowd": "y_noisy",
    "rules": "y_noisy",
    "random1": "y_random1",
    "aggregate": "y_aggregate",
}


@dataclass
class Data:
    """Training and held-out rows with noisy labels, and clean test rows."""

    x: Tensor
    y: Tensor
    true: Tensor
    x_val: Tensor
    y_val: Tensor
    x_test: Tensor
    y_test: Tensor
    num_classes: int

    @property
    def noise_rate(self) -> float:
        return noise.realised_noise_rate(self.true, self.y)

    def to(self, device: str) -> "Data":
        return Data(*(value.to(device) if torch.is_tensor(value) else value for value in vars(self).values()))


class Rows(TensorDataset):
    """Fetches a batch in one indexing operation."""

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        index = torch.tensor(rows).to(self.tensors[0].device, non_blocking=True)
        return tuple(tensor.index_select(0, index) for tensor in self.tensors)


def load(name: str, seed: int, folder: Path, fashion: Path) -> Data:
    """Variants: a number keeps that many rows; ``imbalanced`` thins the classes from 1:1 down to 20:1;
    ``keep25`` corrects all but a quarter of the wrong labels; ``animals`` keeps CIFAR-10's bird, cat, deer and dog;
    ``whole`` reads all the photographs.
    """
    source, labels, *variants = name.split("-")
    if source in TEXTS:
        arrays = read_texts(folder / f"{TEXTS[source]}.csv.gz")
    elif source in ARCHIVES:
        arrays = read_archive(folder / f"{ARCHIVES[source]}.npz")
    elif source == "photos":
        arrays = photographs(folder / "cifar10n.zip", "whole" in variants)
    else:
        arrays = read_fashion(fashion)
    x, true, x_test, y_test = (arrays[key] for key in ("x_train", "y_train", "x_test", "y_test"))
    classes = int(true.max()) + 1
    y = arrays[CROWD_LABELS[labels]] if labels in CROWD_LABELS else _plant(labels, x, true, classes, seed)
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randperm(len(y), generator=generator)
    if kept := next((int(variant[4:]) for variant in variants if variant.startswith("keep")), None):
        y = torch.where(torch.rand(len(y), generator=generator) < kept / 100, y, true)
    if "imbalanced" in variants:
        rows = rows[torch.rand(len(rows), generator=generator) < 20 ** (-true[rows] / (classes - 1))]
    if "animals" in variants:
        y, true, y_test, classes = y - 2, true - 2, y_test - 2, 4
        rows = rows[((y >= 0) & (y < 4) & (true >= 0) & (true < 4))[rows]]
        x_test, y_test = (values[(y_test >= 0) & (y_test < 4)] for values in (x_test, y_test))
    rows = rows[: next((int(variant) for variant in variants if variant.isdecimal()), None)]
    held, fitted = rows[: len(rows) // 10], rows[len(rows) // 10 :]
    return Data(x[fitted], y[fitted], true[fitted], x[held], y[held], x_test, y_test, classes)


def _plant(kind: str, x: Tensor, true: Tensor, classes: int, seed: int) -> Tensor:
    if kind == "clean":
        return true
    model, rate = kind[:-2], int(kind[-2:]) / 100
    # Not the seed of the shuffle, whose draws would then be tied to these.
    if model == "instance":
        return noise.corrupt_instance_dependent(x, true, classes, rate, seed=1000 + seed)
    matrix = {"sym": noise.symmetric_transition, "pair": noise.pair_flip_transition}[model](classes, rate)
    return noise.corrupt_labels(true, matrix, seed=1000 + seed)


def read_archive(path: Path) -> dict[str, Tensor]:
    with np.load(path) as archive:
        arrays = {key: torch.tensor(archive[key]) for key in archive.files if key[0] in "xy"}
    std, mean = torch.std_mean(arrays["x_train"].float(), 0)
    return {
        key: (values.float() - mean) / std.clamp_min(1e-8) if key.startswith("x") else values.long()
        for key, values in arrays.items()
    }


@cache
def read_texts(path: Path) -> dict[str, Tensor]:
    table = pd.read_csv(path)
    train, test = (table[table.split == split] for split in ("train", "test"))
    names = pd.Index(sorted(set(train.true_label)))
    labels = {"y_noisy": train.label, "y_train": train.true_label, "y_test": test.true_label}
    arrays = dict(zip(("x_train", "x_test"), text_features(train.text, test.text), strict=True))
    return arrays | {key: torch.tensor(names.get_indexer(column)) for key, column in labels.items()}


def text_features(train: Iterable[str], test: Iterable[str]) -> tuple[Tensor, Tensor]:
    """TF-IDF of words and word pairs, reduced to 256 dimensions."""
    words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    reduce = make_pipeline(words, TruncatedSVD(256, random_state=0)).fit(train)
    x, x_test = (torch.tensor(reduce.transform(texts)).float() for texts in (train, test))
    mean = x.mean(0)
    return (x - mean) / (x - mean).std(), (x_test - mean) / (x - mean).std()


def read_mnist(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    with zipfile.ZipFile(folder / "mnist.zip") as archive:
        x, y = (
            torch.tensor(np.frombuffer(archive.read(f"MNIST/raw/{part}-{name}-ubyte"), np.uint8)[header:])
            for name, header in (("images-idx3", 16), ("labels-idx1", 8))
        )
    return x.view(-1, 784) / 255, y.long()


def read_fashion(folder: Path) -> dict[str, Tensor]:
    def read(name: str, header: int) -> Tensor:
        return torch.tensor(
            np.frombuffer(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), np.uint8)[header:]
        )

    arrays = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        arrays[f"x_{split}"] = read(f"{prefix}-images-idx3", 16).view(-1, 784) / 255
        arrays[f"y_{split}"] = read(f"{prefix}-labels-idx1", 8).long()
    return arrays
