"""The datasets with real mistakes, as pictures, as tokens and as tables."""

import gzip
import json
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import gettempdir

import numpy as np
import pandas as pd
import torch
from architectures import MINILM, MiniLM
from data import read_archive, text_features
from PIL import Image
from torch import Tensor, nn

CLASSES = {"cifar": 10, "fashion-h": 10, "news": 4, "banking": 77}
# Each archive, and its names for the sets of labels.
ARCHIVES = {
    "labelme": ("crowd_labelme", {"one": "y_noisy", "majority": "y_majority"}),
    "music": ("crowd_music", {"one": "y_noisy", "majority": "y_majority"}),
    "cifar": ("cifar10n_dinov2", {"worst": "y_noisy", "random1": "y_random1", "aggregate": "y_aggregate"}),
    "news": ("noisy_ag_news_minilm", {"crowd": "y_noisy"}),
    "jira": ("jira_defects", {"rules": "y_noisy"}),
}
# Each file of texts, its name for the labels, and how many tokens are read.
TEXTS = {
    "news": ("noisy_ag_news.csv.gz", "crowd", 32),
    "banking": ("llm_banking77.csv.gz", "llm", 20),
    "hausa": ("hausa_news.csv.gz", "rules", 0),
    "trec": ("trec_rules.csv.gz", "rules", 0),
    "youtube": ("rules_youtube.jsonl.gz", "rules", 0),
    "semeval": ("rules_semeval.jsonl.gz", "rules", 0),
}
# Decoded pictures and embedded texts are kept here between runs.
CACHE = Path(gettempdir(), "lightning-noisy-benchmarks")


@dataclass
class Source:
    """``labels`` holds each set of training labels by name, among them "true"."""

    x: Tensor
    labels: dict[str, Tensor]
    x_test: Tensor
    y_test: Tensor

    @property
    def num_classes(self) -> int:
        return int(self.labels["true"].max()) + 1


@cache
def pictures(name: str, folder: Path) -> Source:
    if name == "fashion-h":
        arrays = {
            key: torch.tensor(values) for key, values in np.load(folder / "fashion_h.npz").items() if key[0] in "xy"
        }
        x, x_test = (arrays[key].view(-1, 1, 28, 28) / 90 - 0.8 for key in ("x_train", "x_test"))
        return Source(
            x, {"true": arrays["y_train"].long(), "one": arrays["y_noisy"].long()}, x_test, arrays["y_test"].long()
        )
    with zipfile.ZipFile(folder / "cifar10n.zip") as archive:
        frame = pd.read_csv(archive.open("cifar10n/labels.csv"))
        if not (path := CACHE / "cifar.npy").exists():
            CACHE.mkdir(exist_ok=True)
            np.save(path, np.stack([Image.open(archive.open(f"cifar10n/{own}")).convert("RGB") for own in frame.path]))
    x = torch.from_numpy(np.load(path)).movedim(-1, 1) / 64 - 1.87
    return _of_frame(frame, x, {"worst": "label", "random1": "random1", "aggregate": "aggregate"})


@cache
def tokens(name: str, folder: Path) -> Source:
    from transformers import AutoTokenizer

    (_, labels, length), frame = TEXTS[name], _read_texts(name, folder)
    encoded = AutoTokenizer.from_pretrained(MINILM)(
        frame.text.tolist(), truncation=True, max_length=length, padding=True
    )
    return _of_frame(frame, torch.tensor(encoded["input_ids"]), {labels: "label"})


@cache
def table(name: str, folder: Path) -> Source:
    """Standardised columns; Fashion-MNIST-H at 14 pixels; MiniLM features of Banking77; tf-idf of other texts."""
    if name in ARCHIVES:
        file, keys = ARCHIVES[name]
        arrays = read_archive(folder / f"{file}.npz")
        labels = {own: arrays[key] for own, key in (keys | {"true": "y_train"}).items()}
        return Source(arrays["x_train"], labels, arrays["x_test"], arrays["y_test"])
    if name == "fashion-h":
        source = pictures(name, folder)
        x, x_test = (nn.functional.avg_pool2d(own, 2).flatten(1) for own in (source.x, source.x_test))
    elif name == "banking":
        source = tokens(name, folder)
        if not (path := CACHE / "banking.npy").exists():
            CACHE.mkdir(exist_ok=True)
            network = MiniLM(1).eval().requires_grad_(False)
            network.head = nn.Identity()
            np.save(path, torch.cat([network(own) for own in torch.cat([source.x, source.x_test]).split(256)]))
        features = torch.from_numpy(np.load(path))
        x, x_test = ((features - features.mean(0)) / features.std(0)).tensor_split([len(source.x)])
    else:
        frame = _read_texts(name, folder)
        source = _of_frame(frame, torch.empty(len(frame)), {"rules": "majority" if "majority" in frame else "label"})
        x, x_test = text_features(frame.text[frame.split == "train"], frame.text[frame.split == "test"])
    return Source(x, source.labels, x_test, source.y_test)


def _read_texts(name: str, folder: Path) -> pd.DataFrame:
    if (path := folder / TEXTS[name][0]).name.endswith(".csv.gz"):
        return pd.read_csv(path)
    return pd.DataFrame(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))


def _of_frame(frame: pd.DataFrame, x: Tensor, columns: dict[str, str]) -> Source:
    names = pd.Index(sorted(set(frame.true_label)))
    train, test = (torch.tensor((frame.split == split).to_numpy()) for split in ("train", "test"))
    numbers = {
        own: torch.tensor(names.get_indexer(frame[key])) for own, key in (columns | {"true": "true_label"}).items()
    }
    return Source(x[train], {own: values[train] for own, values in numbers.items()}, x[test], numbers["true"][test])
