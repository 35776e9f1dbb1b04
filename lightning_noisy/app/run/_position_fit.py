"""One fit of a run on tagged sentences or masks, and its configuration."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_noisy.app.datasets import MASKS, SENTENCES, PositionDataModule, each_logits, find_folder
from lightning_noisy.app.models import pinned_name
from lightning_noisy.app.recipes import METHODS, Recipe, spec
from lightning_noisy.app.run._config import data_arguments
from lightning_noisy.app.run._fit import Fit
from lightning_noisy.app.run._model_file import mean_of, position_entries
from lightning_noisy.app.run._settings import Settings, is_unset

_TWO_NETWORKS = ("co-teaching", "co-teaching-plus", "decoupling", "jocor")
_LOSSES = ("soft-bootstrap", "hard-bootstrap", "label-smoothing", "mae", "gce", "sce", "nce-rce")
OFFERED = ("auto", "ce", "early-stopping", *_TWO_NETWORKS, "self-paced", *_LOSSES, "forward", "backward", "reweighting")
#: Those of benchmarks/positions.py.
USUAL = {
    SENTENCES: {"epochs": 12, "batch_size": 16, "lr": 2e-3},
    MASKS: {"epochs": 20, "batch_size": 8, "lr": 3e-3},
}
# A small dataset gets up to so many times the epochs, to make about as many steps as those benchmarks take.
_STEPS, _STRETCH = 800, 5
_ARGUMENTS = ["path", "label", "true_label", "verified", "reviewed", "corrections", "inputs", "encoder", "encoding"]
_ARGUMENTS += ["image_size", "limit", "batch_size", "seed"]


def with_usual_values(settings: Settings, kind: str, num_examples: int | None = None) -> Settings:
    """Fill in what was not given. The epochs wait for ``num_examples``."""
    usual: dict[str, Any] = {name: own for name, own in USUAL[kind].items() if is_unset(getattr(settings, name))}
    if (epochs := usual.pop("epochs", None)) and num_examples:
        steps = math.ceil(num_examples / usual.get("batch_size", settings.batch_size))
        usual["epochs"] = min(max(epochs, _STEPS // steps), _STRETCH * epochs)
    return replace(settings, **usual)


def position_arguments(settings: Settings, kind: str) -> dict[str, Any]:
    """The arguments of ``PositionDataModule``, with paths that hold from any working folder."""
    every = data_arguments(settings)
    arguments: dict[str, Any] = {name: every[name] for name in _ARGUMENTS} | {"background": settings.background}
    root = Path(arguments["path"])
    for name in ("label", "true_label", "verified", "reviewed"):
        if kind == MASKS and arguments[name] and (own := find_folder(root, arguments[name])):
            arguments[name] = str(own.absolute())
    return arguments


class PositionFit(Fit):
    data: Any

    def _plan(self, method: str) -> tuple[Recipe, dict[str, Any]]:
        settings, data = self.settings, self.data
        recipe = _recipe(method, settings, data)
        networks = {name: _network(data) for name in ("model", "peer")[: 1 + recipe.two_networks]}
        callbacks = [*filter(None, [recipe.callback]), spec("data.PositionDataCallback")]
        if recipe.keeps_best_epoch:
            callbacks.append(spec("lightning.pytorch.callbacks.ModelCheckpoint", monitor=recipe.monitor, mode="max"))
        optimizer = spec("torch.optim.Adam", lr=settings.lr)
        arguments = position_arguments(settings, data.source.kind)
        if encoder := data.preprocessing.get("encoder"):
            arguments["encoder"] = pinned_name(encoder)
        return recipe, {
            "seed_everything": settings.seed,
            "model": spec(recipe.module, **networks, num_classes=len(data.class_names), optimizer=optimizer),
            "data": spec("data.PositionDataModule", **arguments),
            "trainer": {"max_epochs": settings.epochs, "precision": settings.precision, "callbacks": callbacks},
        }

    def _entries(self) -> dict[str, Any]:
        return position_entries(self.data, self.config)

    def _shown(self) -> str:
        return self.recipe.monitor

    def predictions(self) -> dict[str, Any]:
        data = self.data
        forward = mean_of(copy.deepcopy(self.module.networks()), self.trainer.strategy.root_device)

        def predict(rows: Any) -> list[Tensor]:
            return [own.argmax(0).short() for own in each_logits(forward, [data._inputs[row] for row in rows])]

        parts = {"validation": data._validation_rows, "test": data.source.parts["test"]}
        return {name: predict(rows) for name, rows in parts.items() if rows}


def _recipe(method: str, settings: Settings, data: PositionDataModule) -> Recipe:
    recipe = replace(METHODS[method], monitor=f"val_{data.metric}")
    if method == "auto":
        # Noisy validation labels would choose an epoch that leaves unmarked what they do.
        callback = spec("RobustTrainingCallback", background=data.background, missing_rate=settings.missing_rate)
        return replace(recipe, callback=callback, keeps_best_epoch=False)
    if method in _LOSSES:
        # From the start, a robust loss learns only the background.
        callback = copy.deepcopy(recipe.callback or {})
        callback["init_args"]["warmup_epochs"] = math.ceil(((settings.epochs or 1) - 1) / 6)
        return replace(recipe, callback=callback)
    return recipe


def _network(data: PositionDataModule) -> dict[str, Any]:
    features, count = data.preprocessing, len(data.class_names)
    if features["kind"] == MASKS:
        return spec("networks.UNet", channels=3, num_classes=count)
    width = data._inputs[0].shape[1]
    return spec("networks.Tagger", in_features=width, num_classes=count, buckets=features.get("buckets", 0))
