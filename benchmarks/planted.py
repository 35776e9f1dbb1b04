"""Real datasets as features, with copies or strays planted in them."""

import io
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from architectures import MINILM, MiniLM
from data import read_mnist
from PIL import Image
from sklearn.feature_extraction.text import TfidfVectorizer
from sources import ARCHIVES, CACHE, TEXTS, pictures

ROWS, COPIED, STRAYS = 2000, 0.05, 0.02
# Each set: its source, its labels, and how its examples become features.
SETS = {
    "news": ("news", "label", "minilm"),
    "news-tfidf": ("news", "label", "tfidf"),
    "banking": ("banking", "label", "minilm"),
    "cifar": ("cifar", "y_random1", "stored"),
    "cifar-resnet": ("cifar", "random1", "resnet"),
    "fashion": ("fashion-h", "one", "pixels"),
    "labelme": ("labelme", "y_noisy", "stored"),
    "music": ("music", "y_noisy", "stored"),
    "jira": ("jira", "y_noisy", "stored"),
}
# Where the strays of another source come from.
OTHERS = {"news": "banking", "banking": "news", "cifar": "fashion-h", "fashion-h": "mnist"}


class Planted(NamedTuple):
    """``planted`` marks the strays, or the copies and their originals."""

    features: Any
    labels: np.ndarray
    true: np.ndarray
    planted: np.ndarray


def kinds_of(name: str) -> tuple[list[str], list[str]]:
    """The kinds of copy and of stray that can be planted in a set."""
    source, _, encoding = SETS[name]
    real = {"stored": [], "minilm": ["edited"], "tfidf": ["edited"]}.get(encoding, ["re-encoded", "shifted"])
    copies = ["exact", *["jittered"] * (encoding != "tfidf"), *real]
    return copies, ["left-out class"] * (source != "jira") + ["other source"] * (encoding != "stored")


def plant(name: str, kind: str, seed: int, folder: Path) -> Planted:
    """The kind ``none`` plants nothing. Strays get labels at random, and copies those of their originals."""
    source, column, encoding = SETS[name]
    examples, labels, true = _read(source, column, encoding == "stored", folder)
    random = np.random.default_rng(seed)
    order = random.permutation(len(labels))
    left_out = random.integers(true.max() + 1) if kind == "left-out class" else -1
    rows = order[((true != left_out) & (labels != left_out))[order]][:ROWS]
    added, originals = examples[:0], rows[:0]
    if kind == "left-out class":
        added = examples[order[true[order] == left_out][: round(STRAYS * len(rows))]]
    elif kind == "other source":
        others = _other(OTHERS[source], examples, folder)
        added = others[random.permutation(len(others))[: round(STRAYS * len(rows))]]
    elif kind != "none":
        originals = rows[: round(COPIED * len(rows))]
        added = np.array([CHANGES.get(kind, lambda same, _: same)(example, random) for example in examples[originals]])
    like = originals if len(originals) else random.choice(rows, len(added))
    features = _encode(np.concatenate([examples[rows], added]), encoding)
    if kind == "jittered":
        sizes = random.uniform(0.01, 0.2, (len(added), 1))
        features[len(rows) :] += sizes * features.std(0) * random.standard_normal(features[len(rows) :].shape)
    labels, true = (values[np.concatenate([rows, like])] for values in (labels, true))
    labels, true = np.unique(np.stack([labels, true]), return_inverse=True)[1].reshape(2, -1)
    return Planted(features, labels, true, np.concatenate([np.isin(rows, originals), np.ones(len(added), bool)]))


def _edited(text: str, random: np.random.Generator) -> str:
    """Drop a word, swap two, misspell one, or add one."""
    words = text.split()
    place = int(random.integers(max(len(words) - 1, 1)))
    before, pair, after = words[:place], words[place : place + 2], words[place + 2 :]
    middle = [pair[1:], pair[::-1], [pair[0][:-1], *pair[1:]], [*pair, "now"]][random.integers(4)]
    return " ".join(before + middle + after)


def _reencoded(picture: np.ndarray, random: np.random.Generator) -> np.ndarray:
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=int(random.integers(50, 96)))
    return np.asarray(Image.open(file))


def _shifted(picture: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """By one pixel."""
    axis, size = int(random.integers(2)), len(picture)
    return picture.take((np.arange(size) + random.choice([-1, 1])).clip(0, size - 1), axis)


CHANGES: dict[str, Callable[..., Any]] = {"edited": _edited, "re-encoded": _reencoded, "shifted": _shifted}


@cache
def _read(source: str, column: str, stored: bool, folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Examples, labels and true labels, without the exact copies that the set has of its own."""
    if stored:
        with np.load(folder / f"{ARCHIVES[source][0]}.npz") as archive:
            examples, labels, true = (archive[key][: 3 * ROWS] for key in ("x_train", column, "y_train"))
    elif source in TEXTS:
        frame = pd.read_csv(folder / TEXTS[source][0]).query("split == 'train'")
        frame = frame.sample(frac=1, random_state=0)[: 3 * ROWS // 2]
        names = pd.Index(sorted(set(frame.true_label)))
        examples = frame.text.to_numpy(object)
        labels, true = names.get_indexer(frame[column]), names.get_indexer(frame.true_label)
    else:
        data = pictures(source, folder)
        x = data.x[: 3 * ROWS // 2]
        x = ((x + 1.87) * 64).movedim(1, -1) if source == "cifar" else (x[:, 0] + 0.8) * 90
        examples, labels, true = (
            values[: len(x)].numpy() for values in (x.round().byte(), data.labels[column], data.labels["true"])
        )
    kept = ~pd.Series([example if isinstance(example, str) else example.tobytes() for example in examples]).duplicated()
    kept = kept.to_numpy() & (labels >= 0)
    return examples[kept], labels[kept].astype(int), true[kept].astype(int)


def _other(source: str, like: np.ndarray, folder: Path) -> np.ndarray:
    if source == "mnist":
        return (read_mnist(folder, "t10k")[0] * 255).round().byte().view(-1, 28, 28).numpy()
    examples = _read(source, "label" if source in TEXTS else "one", False, folder)[0]
    return examples if like.ndim == 1 else np.pad(examples, ((0, 0), (2, 2), (2, 2)))[..., None].repeat(3, -1)


def _encode(examples: np.ndarray, encoding: str) -> Any:
    if encoding == "tfidf":
        return TfidfVectorizer(sublinear_tf=True, dtype=np.float32).fit_transform(examples)
    if encoding in ("stored", "pixels"):
        return examples.reshape(len(examples), -1).astype(np.float32)
    path = CACHE / f"planted-{encoding}.pt"
    known = torch.load(path) if path.exists() else {}
    keys = [example if encoding == "minilm" else example.tobytes() for example in examples]
    new = sorted({key: row for row, key in enumerate(keys) if key not in known}.values(), key=lambda r: len(keys[r]))
    for start in range(0, len(new), 64):
        rows = new[start : start + 64]
        known |= dict(zip([keys[row] for row in rows], _encoder(encoding)(examples[rows]), strict=True))
    if new:
        CACHE.mkdir(exist_ok=True)
        torch.save(known, path)
    return torch.stack([known[key] for key in keys]).numpy()


@cache
def _encoder(encoding: str) -> Callable[[np.ndarray], torch.Tensor]:
    if encoding == "minilm":
        from transformers import AutoTokenizer

        tokenizer, network = AutoTokenizer.from_pretrained(MINILM), MiniLM(1).eval().requires_grad_(False)
        network.head = torch.nn.Identity()
        options = {"truncation": True, "max_length": 48, "padding": True, "return_tensors": "pt"}
        return lambda texts: network(tokenizer(list(texts), **options)["input_ids"])
    import timm

    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval().requires_grad_(False)
    resize = torch.nn.Upsample(64, mode="bilinear")
    return lambda photos: resnet(resize(torch.from_numpy(photos).movedim(-1, 1) / 64 - 1.87))
