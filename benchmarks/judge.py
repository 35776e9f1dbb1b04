"""Robust training and the audit on drawn cases of several families, against what a user would do without them.

    python benchmarks/judge.py DATA [--families NAME ...] [--tier quick] [--first SEED] [--parts rivals robust]

``rivals`` are plain cross-entropy at its last epoch, stopped early on held-out noisy rows, with averaged weights, and
trained again without the rows that an audit flags. ``robust`` is ``RobustTrainingCallback`` as ``fit`` leaves it.
``repeats`` runs both on three more seeds wherever a gate fails. Results are saved as they arrive, and those already
saved are skipped, so several processes can share the work. The quick tier takes ten minutes once its rivals are stored.
"""

import argparse
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import verdict
from cases import Case, Classifier
from data import Data
from families import FAMILIES
from lightning.pytorch import Callback, Trainer
from protocol import QUIET
from sklearn.metrics import average_precision_score
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

import lightning_noisy as ln
from lightning_noisy.parts import evaluating

# The first reported seed, and the number of cases in each family.
FIRST = 80_000
TIERS = {
    "quick": {"photographs": 1, "pictures": 3, "memorisers": 8, "tuning": 1, "tables": 20, "slow": 8, "generated": 24},
    "full": {
        "photographs": 3,
        "pictures": 12,
        "memorisers": 32,
        "tuning": 6,
        "tables": 80,
        "slow": 32,
        "generated": 100,
    },
}


def seeds(family: str, tier: str, first: int = FIRST) -> range:
    return range(first, first + TIERS[tier][family])


def predict(network: nn.Module, inputs: Tensor) -> Tensor:
    with torch.no_grad(), evaluating(network):
        return torch.cat([network(some) for some in inputs.split(250)]).float()


def score(case: Case, data: Data, network: nn.Module) -> dict[str, Any]:
    """The test accuracy, and each class's recall."""
    right, counts = predict(network, data.x_test).argmax(1) == data.y_test, data.y_test.bincount()
    recalls = data.y_test.bincount(right.float()) / counts.clamp_min(1)
    importance = counts / counts.sum() if case.importance is None else case.importance
    return {"accuracy": float(recalls @ importance), "recalls": (100 * recalls).round().int().tolist()}


def fit(
    case: Case, data: Data, seed: int, callbacks: Sequence[Callback], rows: Tensor | slice = slice(None)
) -> nn.Module:
    torch.manual_seed(seed)
    loader = case.loader(data.x[rows], data.y[rows])
    module = Classifier(case, case.class_weights(data.y[rows], data.num_classes), case.epochs * len(loader))
    trainer = Trainer(max_epochs=case.epochs, callbacks=list(callbacks), accelerator="cpu", **QUIET)
    trainer.fit(module, loader)
    return module.network


def findings(audit: ln.LabelAudit, data: Data) -> dict[str, float]:
    wrong, (low, high) = data.y != data.true, audit.noise_interval
    found = {"rate": audit.noise_rate, "low": low, "high": high}
    if wrong.any():
        found["f1"] = float(2 * (audit.flagged & wrong).sum() / (audit.flagged.sum() + wrong.sum()))
        found["ap"] = float(average_precision_score(wrong, audit.scores))
    return found


class Rivals(Callback):
    """Keeps the epoch that agrees best with the held-out labels, and the mean of the last quarter's weights."""

    def __init__(self, case: Case, data: Data) -> None:
        self.case, self.data, self.agreement = case, data, -1.0
        self.counted = (
            torch.ones(len(data.y_val)) if case.balancing == "plain" else 1 / data.y_val.bincount()[data.y_val]
        )

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.best, self.mean = (AveragedModel(module.network, use_buffers=True) for _ in range(2))

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        agrees = predict(module.network, self.data.x_val).argmax(1) == self.data.y_val
        if (agreement := float(self.counted @ agrees.float())) > self.agreement:
            self.agreement = agreement
            self.best.module.load_state_dict(module.network.state_dict())
        if 4 * (trainer.current_epoch + 1) > 3 * self.case.epochs:
            self.mean.update_parameters(module.network)


def plain(case: Case, data: Data, seed: int) -> dict[str, Any]:
    return score(case, data, fit(case, data, seed, []))


def rivals(case: Case, data: Data, seed: int) -> dict[str, Any]:
    audit, kept = ln.LabelAuditCallback(), Rivals(case, data)
    result = score(case, data, fit(case, data, seed, [audit, kept])) | findings(audit.result, data)
    others = {"stopped": kept.best, "averaged": kept.mean}
    if case.labels != "clean":
        others["dropped"] = fit(case, data, seed, [], ~audit.result.flagged)
    return result | {name: score(case, data, network)["accuracy"] for name, network in others.items()}


def robust(case: Case, data: Data, seed: int, make: Callable[[], Any] = ln.RobustTrainingCallback) -> dict[str, Any]:
    audit, callback = ln.LabelAuditCallback(), make()
    network = fit(case, data, seed, [callback, audit])
    own = {"strength": callback.correction, "own_low": callback.estimate.interval[0]}
    return score(case, data, network) | findings(audit.result, data) | own


def measure(path: Path, key: dict[str, Any], case: Case, way: Callable[..., dict[str, Any]]) -> None:
    """Unless it is saved. ``key`` has the family, the case's seed, the part and the number of the repeat."""
    if any(key.items() <= own.items() for own in verdict.lines(path)):
        return
    data = case.data()
    result = way(case, data, key["seed"] + 1_000_000 * key["repeat"])
    result = {name: round(own, 4) if isinstance(own, float) else own for name, own in result.items()}
    about = {"case": str(case), "labels": case.labels, "true_rate": round(data.noise_rate, 4)}
    with path.open("a") as file:
        print(json.dumps(key | about | result, separators=(",", ":")), file=file)


def quiet() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--tier", choices=TIERS, default="full")
    parser.add_argument("--first", type=int, default=FIRST)
    parser.add_argument("--parts", nargs="+", default=["rivals", "robust", "repeats"])
    parser.add_argument("--results", type=Path, default=verdict.RESULTS)
    options = parser.parse_args()
    quiet()
    for family in options.families:
        for seed in seeds(family, options.tier, options.first):
            case, key = FAMILIES[family](seed, options.data), {"family": family, "seed": seed}
            for part, way in {"rivals": rivals, "robust": robust}.items():
                if part in options.parts:
                    measure(options.results, key | {"part": part, "repeat": 0}, case, way)
            if "repeats" in options.parts and verdict.read(options.results)[family, seed].first_fails:
                for repeat in (1, 2, 3):
                    for part, way in {"rivals": plain, "robust": robust}.items():
                        measure(options.results, key | {"part": part, "repeat": repeat}, case, way)
    print(verdict.report(options.results))
