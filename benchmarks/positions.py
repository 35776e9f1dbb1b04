"""Training on noisy tags and masks, against cross-entropy stopped early and against the true labels.

python benchmarks/positions.py DATA [--datasets wikigold/distant ...] [--methods ce robust ...] [--seeds 0 1 2]

Results are added to positions.jsonl as they arrive, and fits that are already there are not repeated.
"""

import argparse
import copy
import json
import logging
import statistics
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from markdown_tables import cell, table
from position_data import Positions, load
from position_networks import collate, is_text, network, quality
from protocol import QUIET
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy.losses import GCELoss

RESULTS = Path(__file__).with_suffix(".jsonl")
PLANTED = [f"wikigold/{name}" for name in ("clean", "dropped", "retyped", "shifted", "mixed")]
PLANTED += [f"camvid/{name}" for name in ("clean", "dropped", "mixed")]
REAL = ["wikigold/distant", "bc5cdr/dictionary_1.0", "bc5cdr/dictionary_0.2", "hausa/distant"]
DATASETS = [*PLANTED, "bc5cdr/clean", "hausa/clean", *REAL, "bubil/clean", "bubil/noisy"]
EPOCHS, VERIFIED = {"wikigold": 12, "hausa": 12, "bc5cdr": 5, "camvid": 20, "bubil": 20}, 50


class Module(LightningModule):
    """As a user would write it. Pictures are mirrored at random."""

    def __init__(self, model: nn.Module, text: bool) -> None:
        super().__init__()
        self.model, self.text = model, text

    def training_step(self, batch: Sequence[Tensor], index: int) -> Tensor:
        logits = self.model(batch[0])
        return (
            F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
            if self.text
            else F.cross_entropy(logits, batch[1])
        )

    def configure_optimizers(self) -> Any:
        return adam(self.text)(self.parameters())


class StopEarly(Callback):
    """Keeps the weights that agree best with the noisy labels of held-out examples."""

    def __init__(self, data: Positions, rows: list[int], labels: list[Tensor]) -> None:
        self.held_out = [data.inputs[row] for row in rows], [labels[row] for row in rows], data.names
        self.best, self.weights = -1.0, {}

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if (score := quality(module.model, *self.held_out)) >= self.best:
            self.best, self.weights = score, copy.deepcopy(module.state_dict())

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        module.load_state_dict(self.weights)


def adam(text: bool) -> Any:
    return lambda parameters: torch.optim.Adam(parameters, 2e-3 if text else 3e-3, fused=True)


def mirrored(rows: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return collate([(x.flip(-1), y.flip(-1)) if torch.rand(()) < 0.5 else (x, y) for x, y in rows])


def fit(
    data: Positions, labels: list[Tensor], rows: list[int], epochs: int, *callbacks: Callback, two: bool = False
) -> Any:
    text = is_text(data)
    module: Any = Module(network(data), text)
    if two:
        module = ln.CoTeachingModule(module.model, network(data), len(data.names), optimizer=adam(text))
    examples: Any = [(data.inputs[row], labels[row]) for row in rows]
    loader = DataLoader(examples, 16 if text else 8, shuffle=True, collate_fn=collate if text else mirrored)
    Trainer(max_epochs=epochs, callbacks=list(callbacks), limit_val_batches=0, devices=1, **QUIET).fit(module, loader)
    return module if two else module.model


def measure(folder: Path, name: str, method: str, seed: int) -> dict[str, Any]:
    """Every method trains on the same nine tenths. Only those that are stopped early look at the rest."""
    data, epochs = load(folder, name, seed), EPOCHS[name.split("/")[0]]
    torch.manual_seed(seed)
    order = torch.randperm(len(data.inputs)).tolist()
    held_out, rows, labels = order[: len(order) // 10], order[len(order) // 10 :], data.noisy
    true, given = (torch.cat([own[row].flatten() for row in rows]) for own in (data.true, data.noisy))
    missing = float(((true > 0) & (given == 0)).sum() / (true > 0).sum())
    stop = StopEarly(data, held_out, data.noisy)
    callbacks: list[Any] = {
        "ce": lambda: [stop],
        "robust": lambda: [ln.RobustTrainingCallback()],
        "averaging": lambda: [OnlyAverages()],
        "given": lambda: [ln.RobustTrainingCallback(missing_rate=missing)],
        "verified": lambda: [ln.RobustTrainingCallback(verified={i: data.true[rows[i]] for i in range(VERIFIED)})],
        "verified-alone": list,
        "gce": lambda: [ln.RobustLossCallback(GCELoss(), warmup_epochs=2), stop],
        "forward": lambda: [ln.LossCorrectionCallback(), stop],
        "self-paced": lambda: [ln.SelfPacedCallback(), stop],
        "co-teaching": lambda: [stop],
    }[method]()
    if method == "verified-alone":
        # About as many steps as the others take on Wikigold.
        rows, labels, epochs = rows[:VERIFIED], data.true, 150
    model = fit(data, labels, rows, epochs, *callbacks, two=method == "co-teaching")
    result = {
        "dataset": name,
        "method": method,
        "seed": seed,
        "wrong": 100 * float((true != given)[true >= 0].float().mean()),
    }
    if (noise := getattr(next(iter(callbacks), None), "estimate", None)) is not None:
        result |= {"estimate": [round(100 * own, 2) for own in (noise.rate, *noise.interval)]}
    return result | {"score": round(quality(model, data.test_inputs, data.test_true, data.names), 2)}


class OnlyAverages(ln.RobustTrainingCallback):
    """Shows how much of a gain is only that of averaged weights."""

    def target(self, step: ln.Step) -> None:
        return None


def stored() -> list[dict[str, Any]]:
    return [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []


def results(name: str, method: str) -> list[dict[str, Any]]:
    return [own for own in stored() if (own["dataset"], own["method"]) == (name, method)]


def scores(name: str, method: str) -> list[float]:
    return [own["score"] for own in results(name, method)]


def closed(name: str, method: str) -> str:
    """The share of the gap from cross-entropy on these labels to cross-entropy on the true ones."""
    means = [scores(name, method), scores(name, "ce"), scores(name.split("/")[0] + "/clean", "ce")]
    if not all(means):
        return "-"
    ours, plain, true = map(statistics.mean, means)
    return f"{(ours - plain) / (true - plain):.0%}" if true - plain > 1 else "-"


def estimate(name: str, method: str) -> str:
    means = [cell(column) for column in zip(*(own["estimate"] for own in results(name, method)), strict=True)]
    return "{} ({} to {})".format(*means) if means else "-"


def line(name: str, *methods: str) -> list[str]:
    return [name, *(cell(scores(name, method), True) for method in methods)]


def unaided() -> str:
    def row(name: str) -> list[str]:
        wrong = cell([own["wrong"] for own in results(name, "ce")])
        return [*line(name, "ce", "averaging", "robust"), closed(name, "robust"), wrong, estimate(name, "robust")]

    header = ["Labels", "CE, stopped early", "Averaging alone", "Robust", "Gap closed", "Wrong positions", "Estimate"]
    return table(header, map(row, DATASETS))


def checked() -> str:
    methods = ("given", "verified-alone", "verified")
    rows = ([*line(name, *methods), closed(name, "verified"), estimate(name, "verified")] for name in REAL)
    return table(["Labels", "Missing rate given", "The 50 alone", "With 50 verified", "Gap closed", "Estimate"], rows)


def others() -> str:
    rows = (line(name, "gce", "forward", "self-paced", "co-teaching") for name in DATASETS if scores(name, "gce"))
    return table(["Labels", "GCE", "Forward", "Self-paced", "Co-teaching"], rows)


TABLES = {"positions": unaided, "positions-checked": checked, "positions-others": others}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--datasets", nargs="*", default=DATASETS)
    parser.add_argument("--methods", nargs="*", default=["ce", "robust"])
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name in options.datasets:
        for method in options.methods:
            for seed in options.seeds:
                if not any((own["dataset"], own["method"], own["seed"]) == (name, method, seed) for own in stored()):
                    line = json.dumps(measure(options.data, name, method, seed))
                    with RESULTS.open("a") as file:
                        print(line, file=file)
    print(*(make() for make in TABLES.values()), sep="\n\n")


if __name__ == "__main__":
    main()
