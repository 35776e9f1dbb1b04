"""What a pass of ``audit_model`` costs, and which epoch's predictions best audit a fit's validation labels.

OMP_NUM_THREADS=1 python benchmarks/passes.py DATA
"""

import argparse
import copy
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from data import FASHION, load
from lightning.pytorch import LightningModule, Trainer
from markdown_tables import cell, table
from protocol import QUIET, mlp, predict
from results_file import read_saved, save
from sklearn.metrics import average_precision_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_noisy as ln
from lightning_noisy.networks import MLP, SmallCNN

RESULTS = Path(__file__).with_suffix(".json")
SETS = {"cifar-worst-6000": "CIFAR-10N worst", "news-crowd-6000": "NoisyAG-News", "music-crowd": "Music genre"}
SEEDS, EPOCHS, ROWS = (10, 11), 20, 4096
CHOICES = {"last": "Last epoch", "loss": "Least loss", "agreement": "Most labels predicted", "mean": "Mean of all"}


class Module(LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.snapshots: list[nn.Module] = []

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    validation_step = test_step = training_step

    def on_train_epoch_end(self) -> None:
        self.snapshots.append(copy.deepcopy(self.network))

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())


class Mean(nn.ModuleList):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([network(inputs).softmax(1) for network in self]).mean(0)


class Text(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.bert = BertForSequenceClassification(BertConfig(num_labels=10, **sizes))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.bert(tokens).logits


NETWORKS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "MLP": lambda: (MLP(384, 10), torch.randn(ROWS, 384)),
    "Small CNN": lambda: (SmallCNN(3, 10, 16), torch.randn(ROWS, 3, 32, 32)),
    "BERT, 2 layers": lambda: (Text(), torch.randint(30000, (ROWS, 48))),
}


def choices(name: str, seed: int, folder: Path) -> dict[str, float]:
    """The average precision for the wrong labels among a third of the rows, which are not trained on."""
    data = load(name, seed, folder, FASHION)
    size = len(data.y) // 3
    x, y = data.x[:size], data.y[:size]
    held, fitted = DataLoader(TensorDataset(x, y), 512), TensorDataset(data.x[size:], data.y[size:])
    torch.manual_seed(seed)
    module, audit = Module(mlp(data)[0]()), ln.LabelAuditCallback(validation=True)
    trainer = Trainer(max_epochs=EPOCHS, callbacks=[audit], accelerator="cpu", **QUIET)
    trainer.fit(module, DataLoader(fitted, 128, shuffle=True), held)
    least = min(module.snapshots, key=lambda network: float(F.cross_entropy(predict(network, x), y)))
    models = {"last": module, "loss": least, "mean": Mean(module.snapshots)}
    audits = {key: ln.audit_model(model, held) for key, model in models.items()}
    audits["agreement"] = audit.results["fit_validation"]
    return {key: 100 * average_precision_score(y != data.true[:size], found.scores) for key, found in audits.items()}


def cost(name: str) -> dict[str, float]:
    """CPU seconds, each the better of two."""
    torch.manual_seed(0)
    network, x = NETWORKS[name]()
    loader = DataLoader(TensorDataset(x, torch.randint(10, (ROWS,))), 128)

    def seconds(work: Callable[[], Any]) -> float:
        def once() -> float:
            start, _ = time.process_time(), work()
            return time.process_time() - start

        return min(once(), once())

    def test(*callbacks: Any) -> None:
        Trainer(callbacks=list(callbacks), accelerator="cpu", **QUIET).test(Module(network), loader, verbose=False)

    with torch.no_grad():
        forward = seconds(lambda: [network.eval()(inputs) for inputs, _ in loader])
    with patch("lightning_noisy._lightning._audit_model.audit_pass", lambda batches, *_: list(batches)):
        reading = seconds(partial(ln.audit_model, network, loader))
    return {
        "forward": forward,
        "pass": reading,
        "audit": seconds(partial(ln.audit_model, network, loader)),
        "test": seconds(test),
        "callback": seconds(lambda: test(ln.LabelAuditCallback())),
    }


def saved() -> dict[str, Any]:
    return read_saved(RESULTS)


def cost_table() -> str:
    def row(name: str) -> list[str]:
        found = saved()[name]
        ratios = (found[a] / found[b] for a, b in (("pass", "forward"), ("audit", "forward"), ("callback", "test")))
        return [name, f"{found['forward']:.2f} s", *(f"{ratio:.2f}" for ratio in ratios)]

    header = ["Network", "Bare pass", "The audit's pass, ×", "With the estimate, ×", "`test` with the callback, ×"]
    return table(header, map(row, NETWORKS))


def choice_table() -> str:
    def row(name: str) -> list[str]:
        return [SETS[name], *(cell([saved()[f"{name}/{seed}"][key] for seed in SEEDS]) for key in CHOICES)]

    return table(["Validation labels", *CHOICES.values()], map(row, SETS))


TABLES: dict[str, Callable[[], str]] = {"pass-cost": cost_table, "validation-epoch": choice_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder, results = parser.parse_args().data, saved()
    logging.disable(logging.INFO)
    work = {f"{name}/{seed}": partial(choices, name, seed, folder) for name in SETS for seed in SEEDS}
    for key, measure in (work | {name: partial(cost, name) for name in NETWORKS}).items():
        if key not in results:
            results[key] = {name: round(float(value), 3) for name, value in measure().items()}
            save(RESULTS, results)
            print(key, results[key], flush=True)
    print(*(make() for make in TABLES.values()), sep="\n\n")


if __name__ == "__main__":
    main()
