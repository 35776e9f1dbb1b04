"""A fit as a LightningCLI configuration."""

import copy
from typing import Any

from lightning_noisy.app.formats import is_frame
from lightning_noisy.app.models import pinned_name
from lightning_noisy.app.recipes import Recipe, spec
from lightning_noisy.app.run._kind import Kind
from lightning_noisy.app.run._settings import Settings


def build_config(settings: Settings, recipe: Recipe, kind: Kind) -> dict[str, Any]:
    """What ``lightning-noisy fit --config`` needs to repeat a fit."""
    return {
        "seed_everything": settings.seed,
        "model": _module(settings, recipe, len(kind.data.class_names)),
        "data": _data(kind),
        "trainer": {
            "max_epochs": int(settings.epochs or 0),
            "precision": settings.precision,
            "callbacks": _callbacks(recipe, kind),
        },
    }


def _module(settings: Settings, recipe: Recipe, num_classes: int) -> dict[str, Any]:
    names = ("model", "peer") if recipe.two_networks else ("model",)
    # Copies, or YAML would write the second network as a reference to the first.
    arguments: dict[str, Any] = {name: copy.deepcopy(recipe.network) for name in names}
    arguments["num_classes"] = num_classes
    if "lr" not in recipe.arguments:
        arguments["optimizer"] = spec("torch.optim.Adam", lr=float(settings.lr))
    return spec(recipe.module, **arguments, **recipe.arguments)


def _data(kind: Kind) -> dict[str, Any]:
    arguments = dict(kind.arguments)
    if is_frame(arguments["path"]):
        # It has no path, which is then for the user to give.
        del arguments["path"]
    if encoder := kind.data.encoder:
        arguments["encoder"] = pinned_name(encoder)
    return spec(f"data.{type(kind.data).__name__}", **arguments)


def _callbacks(recipe: Recipe, kind: Kind) -> list[dict[str, Any]]:
    callbacks = [recipe.callback] if recipe.callback else []
    callbacks += kind.data_callbacks()
    if recipe.keeps_best_epoch:
        mode = "min" if recipe.monitor == "val_loss" else "max"
        callbacks.append(spec("lightning.pytorch.callbacks.ModelCheckpoint", monitor=recipe.monitor, mode=mode))
    if recipe.blends:
        callbacks.append(spec("data.BlendCallback"))
    return callbacks
