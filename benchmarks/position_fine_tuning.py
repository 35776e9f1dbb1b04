"""Fine-tuning all of MiniLM as Hugging Face's token classifier, for three epochs on Wikigold.

python benchmarks/position_fine_tuning.py DATA [--labels dropped distant clean]
"""

import argparse
import gzip
import json
import logging
import random
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from markdown_tables import cell, table
from position_data import ENGLISH
from protocol import QUIET
from torch import Tensor
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy._files import write_text
from lightning_noisy._tags import entity_f1
from lightning_noisy.noise import drop_spans

RESULTS = Path(__file__).with_suffix(".json")
METHODS = ("ce", "robust")


class Tagger(LightningModule):
    def __init__(self, classes: int) -> None:
        from transformers import AutoModelForTokenClassification

        super().__init__()
        self.model = AutoModelForTokenClassification.from_pretrained(ENGLISH, num_labels=classes).train()

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), 3e-4, fused=True)


class ByLength:
    """Batches of sentences that are about equally long, which halves the work."""

    def __init__(self, lengths: list[int]) -> None:
        self.lengths = lengths

    def __iter__(self) -> Iterator[list[int]]:
        order = sorted(range(len(self.lengths)), key=lambda row: self.lengths[row] + random.uniform(0, 4))
        batches = [order[start : start + 16] for start in range(0, len(order), 16)]
        return iter(random.sample(batches, len(batches)))

    def __len__(self) -> int:
        return -(-len(self.lengths) // 16)


def measure(folder: Path, labels: str, method: str) -> float:
    from transformers import AutoTokenizer, DataCollatorForTokenClassification

    with gzip.open(folder / "ner_wikigold.jsonl.gz", "rt", encoding="utf-8") as file:
        rows = list(map(json.loads, file))
    train, test = ([row for row in rows if row["split"] == split] for split in ("train", "test"))
    names = ["O", *sorted({tag for row in rows for tag in row["true_tags"]} - {"O"})]
    tags = [row["noisy"]["distant"] if labels == "distant" else row["true_tags"] for row in train]
    tags, tokenizer = drop_spans(tags, 0.5 * (labels == "dropped")), AutoTokenizer.from_pretrained(ENGLISH)

    def encode(words: list[str], tags: list[str]) -> dict[str, list[int]]:
        pieces = tokenizer(words, is_split_into_words=True)
        owners = pieces.word_ids()
        firsts = [None if own == before else own for before, own in zip([None, *owners], owners, strict=False)]
        return {**pieces, "labels": [-100 if own is None else names.index(tags[own]) for own in firsts]}

    torch.manual_seed(0)
    random.seed(0)
    module, collate = Tagger(len(names)), DataCollatorForTokenClassification(tokenizer)
    examples: Any = [encode(row["tokens"], own) for row, own in zip(train, tags, strict=True)]
    loader = DataLoader(examples, batch_sampler=ByLength([len(own["labels"]) for own in examples]), collate_fn=collate)
    callbacks: Any = [ln.RobustTrainingCallback()] * (method == "robust")
    Trainer(max_epochs=3, callbacks=callbacks, devices=1, **QUIET).fit(module, loader)
    predicted, true = [], []
    with torch.no_grad():
        for row in test:
            batch = collate([encode(row["tokens"], row["true_tags"])])
            scored = batch["labels"] >= 0
            predicted.append([names[own] for own in module.model.eval()(**batch).logits[scored].argmax(1)])
            true.append([names[own] for own in batch["labels"][scored]])
    return round(100 * entity_f1(predicted, true), 2)


def stored() -> dict[str, dict[str, float]]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def report() -> str:
    rows = [
        [f"wikigold/{name}", *(cell([own[m]] if m in own else []) for m in METHODS)] for name, own in stored().items()
    ]
    return table(["Labels", "CE", "Robust"], rows)


TABLES = {"position-fine-tuning": report}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--labels", nargs="*", default=["dropped", "distant", "clean"])
    options, results = parser.parse_args(), stored()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name, method in ((name, method) for name in options.labels for method in METHODS):
        if method not in results.setdefault(name, {}):
            results[name][method] = measure(options.data, name, method)
            write_text(RESULTS, json.dumps(results, indent=1) + "\n")
    print(report())
