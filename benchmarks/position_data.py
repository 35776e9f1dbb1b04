"""The tagged sentences and the masks of positions.py, with the noise that is planted in them."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_noisy import noise

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CACHE = Path.home() / ".cache" / "lightning-noisy-benchmarks"
# CamVid has no background. Its "building" is what most objects stand in front of, and these are its objects.
BUILDING, OBJECTS = 1, (2, 5, 6, 7, 8, 9, 10)


@dataclass
class Positions:
    """A list entry for each example. Labels are class numbers, and -100 where there is none."""

    names: list[str]
    inputs: list[Tensor]
    noisy: list[Tensor]
    true: list[Tensor]
    test_inputs: list[Tensor]
    test_true: list[Tensor]


def load(folder: Path, name: str, seed: int) -> Positions:
    """``name`` is a dataset and its labels, as in ``wikigold/distant``. ``seed`` plants the noise."""
    dataset, labels = name.split("/")
    return (_masks if dataset in ("camvid", "bubil") else _sentences)(folder, dataset, labels, seed)


def _sentences(folder: Path, dataset: str, labels: str, seed: int) -> Positions:
    with gzip.open(folder / f"ner_{dataset}.jsonl.gz", "rt", encoding="utf-8") as file:
        rows = [row for row in map(json.loads, file) if row["split"] in ("train", "test")]
    features = word_features(dataset, [row["tokens"] for row in rows])
    names = ["O", *sorted({tag for row in rows for tag in row["true_tags"]} - {"O"})]
    train, test = ([i for i, row in enumerate(rows) if row["split"] == split] for split in ("train", "test"))
    true = [rows[i]["true_tags"] for i in train]
    if labels == "dropped":
        noisy = noise.drop_spans(true, 0.5, seed=seed)
    elif labels == "retyped":
        noisy = noise.retype_spans(true, 0.3, seed=seed)
    elif labels == "shifted":
        noisy = noise.shift_spans(true, 0.3, seed=seed)
    elif labels == "mixed":
        noisy = noise.drop_spans(true, 0.3, seed=seed)
        noisy = noise.shift_spans(noise.retype_spans(noisy, 0.15, seed=seed), 0.15, seed=seed)
    else:
        noisy = true if labels == "clean" else [rows[i]["noisy"][labels] for i in train]

    def numbers(sentences: list[list[str]]) -> list[Tensor]:
        return [torch.tensor([names.index(tag) for tag in tags]) for tags in sentences]

    tested = [features[i] for i in test], numbers([rows[i]["true_tags"] for i in test])
    return Positions(names, [features[i] for i in train], numbers(noisy), numbers(true), *tested)


@torch.no_grad()
def word_features(dataset: str, sentences: list[list[str]]) -> list[Tensor]:
    """A frozen MiniLM's mean state over each word's pieces, and whether the word has capitals, which it cannot see."""
    if not (path := CACHE / f"{dataset}.pt").exists():
        from transformers import AutoModel, AutoTokenizer

        name = MULTILINGUAL if dataset == "hausa" else ENGLISH
        tokenizer, model, found = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval(), {}
        for rows in torch.tensor([len(" ".join(words)) for words in sentences]).argsort().split(32):
            batch = [sentences[row] for row in rows]
            pieces = tokenizer(batch, is_split_into_words=True, padding=True, return_tensors="pt")
            states = model(**pieces).last_hidden_state
            for place, words in enumerate(batch):
                owners = torch.tensor([-1 if own is None else own for own in pieces.word_ids(place)])
                shares = (owners == torch.arange(len(words))[:, None]).float()
                means = shares @ states[place] / shares.sum(1, keepdim=True).clamp_min(1)
                capitals = torch.tensor([[word[:1].isupper(), word.isupper()] for word in words])
                found[int(rows[place])] = torch.cat([means, 3 * capitals], 1).half()
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(torch.cat([found[row] for row in range(len(sentences))]), path)
    return list(torch.load(path, weights_only=True).float().split([len(words) for words in sentences]))


def _masks(folder: Path, dataset: str, labels: str, seed: int) -> Positions:
    arrays = np.load(folder / f"seg_{dataset}.npz")

    def masks(key: str) -> Tensor:
        values = torch.from_numpy(arrays[key]).long()
        return values.where(values != 255, -100)

    def pictures(key: str) -> list[Tensor]:
        values = torch.from_numpy(arrays[key]).float() / 64 - 2
        return list(values[:, None] if values.ndim == 3 else values.permute(0, 3, 1, 2))

    true, options = masks("y_train"), {"background": BUILDING, "classes": OBJECTS, "seed": seed}
    if labels == "dropped":
        noisy = noise.drop_objects(true, 0.5, **options)
    elif labels == "swapped":
        noisy = noise.swap_objects(true, 0.3, **options)
    elif labels in ("mixed", "some"):
        noisy = noise.swap_objects(noise.drop_objects(true, 0.3, **options), 0.15, **options)
        noisy = noise.dilate_objects(noise.erode_objects(noisy, 0.15, **options), 0.15, **options)
        if labels == "some":
            # Pictures can be ranked only if most are right.
            spoiled = torch.rand(len(true), generator=torch.Generator().manual_seed(seed)) < 0.3
            noisy = noisy.where(spoiled[:, None, None], true)
    else:
        noisy = true if labels == "clean" else masks(f"y_{labels}")
    names = [str(name) for name in arrays["class_names"]]
    return Positions(names, pictures("x_train"), list(noisy), list(true), pictures("x_test"), list(masks("y_test")))
