"""Fine-tuning MiniLM on NoisyAG-News for one epoch and for three, against cleanlab's five folds of the same length.

python benchmarks/fine_tuning.py DATA [--rows 1000] [--tokens 24]
"""

import argparse
import json
import logging
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Callback, Trainer
from markdown_tables import cell, table
from protocol import QUIET, predict
from sklearn.metrics import average_precision_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_noisy as ln
from lightning_noisy._files import write_text
from lightning_noisy.testing._subject import PlainModule

RESULTS = Path(__file__).with_suffix(".json")
MODEL, FOLDS = "sentence-transformers/all-MiniLM-L6-v2", 5


class Reader(nn.Module):
    def __init__(self, classes: int) -> None:
        from transformers import AutoModel

        super().__init__()
        self.body = AutoModel.from_pretrained(MODEL, add_pooling_layer=False).train()
        self.head = nn.Linear(self.body.config.hidden_size, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens > 0
        states = self.body(tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def fit(tokens: Tensor, labels: Tensor, epochs: int, *callbacks: Callback) -> nn.Module:
    torch.manual_seed(0)
    module = PlainModule(Reader(int(labels.max()) + 1), partial(torch.optim.AdamW, lr=1e-4, fused=True))
    loader = DataLoader(TensorDataset(tokens, labels), 32, shuffle=True)
    Trainer(max_epochs=epochs, callbacks=list(callbacks), limit_val_batches=0, devices=1, **QUIET).fit(module, loader)
    return module


def measure(folder: Path, rows: int, length: int, epochs: int) -> dict[str, Any]:
    from cleanlab.rank import get_label_quality_scores
    from transformers import AutoTokenizer

    frame = pd.read_csv(folder / "noisy_ag_news.csv.gz").sample(frac=1, random_state=0)
    frame = pd.concat([frame[(frame["split"] == "train") == training].head(rows) for training in (True, False)])
    encode = partial(AutoTokenizer.from_pretrained(MODEL), truncation=True, max_length=length, padding=True)
    names = sorted(frame["true_label"].unique())
    tokens, test = torch.tensor(encode(frame["text"].tolist())["input_ids"]).split(rows)
    true, answers = torch.tensor([names.index(name) for name in frame["true_label"]]).split(rows)
    labels = torch.tensor([names.index(name) for name in frame["label"][:rows]])
    result: dict[str, Any] = {"rows": rows, "tokens": length}
    for name, others in (("ce", []), ("robust", [ln.RobustTrainingCallback()])):
        module = fit(tokens, labels, epochs, audit := ln.LabelAuditCallback(), *others)
        result[name] = 100 * float((predict(module, test).argmax(1) == answers).float().mean())
        result[f"{name}_ap"] = 100 * average_precision_score(labels != true, audit.result.scores)
    probs, fold = torch.empty(rows, len(names)), torch.arange(rows) % FOLDS
    for left_out in (fold == number for number in range(FOLDS)):
        probs[left_out] = predict(fit(tokens[~left_out], labels[~left_out], epochs), tokens[left_out]).softmax(1)
    result["cleanlab_ap"] = 100 * max(
        average_precision_score(labels != true, -get_label_quality_scores(labels.numpy(), probs.numpy(), method=method))
        for method in ("self_confidence", "normalized_margin")
    )
    return result


def fine_tuning_table() -> str:
    header = ["Epochs", "CE", "Robust", "AP, cleanlab", "AP, audit of CE", "AP, audit of robust"]
    figures = ("ce", "robust", "cleanlab_ap", "ce_ap", "robust_ap")
    runs = json.loads(RESULTS.read_text())
    return table(header, ([epochs, *(cell([run[name]]) for name in figures)] for epochs, run in runs.items()))


TABLES = {"fine-tuning": fine_tuning_table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=24)
    options, results = parser.parse_args(), json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for epochs in (own for own in ("1", "3") if own not in results):
        results[epochs] = measure(options.data, options.rows, options.tokens, int(epochs))
        write_text(RESULTS, json.dumps(results, indent=1) + "\n")
    print(fine_tuning_table())
