"""A run as a LightningCLI configuration."""

import math
from pathlib import Path
from typing import Any

from lightning_noisy.app.datasets import FileDataModule, as_list
from lightning_noisy.app.formats import is_frame
from lightning_noisy.app.models import encoder_of, pinned_name
from lightning_noisy.app.recipes import Recipe, spec
from lightning_noisy.app.run._settings import PathLike, Settings


def data_arguments(settings: Settings) -> dict[str, Any]:
    """The arguments of ``FileDataModule``, with paths that hold from any working folder."""
    names = ["label", "true_label", "verified", "reviewed", "limit", "batch_size", "seed"]
    names += ["inputs", "ignore", "label_separator", "positive", "encoding", "rules"]
    as_given = settings._is_demo or is_frame(settings.data)
    arguments: dict[str, Any] = {"path": settings.data if as_given else _absolute(settings.data)}
    arguments |= {name: getattr(settings, name) for name in names}
    is_folder = settings.encoder and Path(settings.encoder).expanduser().is_dir()
    return arguments | {
        "answers": [
            _absolute(own) if Path(own).expanduser().is_file() else own for own in settings.answers or ["auto"]
        ],
        "image_size": settings.image_size or (224 if settings.pretrained else None),
        "encoder": _absolute(settings.encoder) if settings.encoder and is_folder else settings.encoder,
        "num_workers": settings.workers,
        "image_folder": settings.image_folder and _absolute(settings.image_folder),
        "corrections": settings.corrections and list(map(_absolute, as_list(settings.corrections))),
    }


def build_config(settings: Settings, recipe: Recipe, data: FileDataModule) -> dict[str, Any]:
    """What ``lightning-noisy fit --config`` needs to repeat a run."""
    num_classes = len(data.class_names)
    networks = {
        name: _network(settings, data.preprocessing["shape"], num_classes, recipe.blends)
        for name in ("model", "peer")[: 1 + recipe.two_networks]
    }
    callbacks = [recipe.callback] if recipe.callback else []
    if data.is_reviewed and data.task.single_label:
        callbacks.append(spec("data.TrustCorrections"))
    if recipe.keeps_best_epoch:
        mode = "min" if recipe.monitor == "val_loss" else "max"
        callbacks.append(spec("lightning.pytorch.callbacks.ModelCheckpoint", monitor=recipe.monitor, mode=mode))
    if recipe.blends:
        callbacks.append(spec("data.BlendCallback"))
    optimizer = spec("torch.optim.Adam", lr=settings.lr)
    return {
        "seed_everything": settings.seed,
        "model": spec(recipe.module, **networks, num_classes=num_classes, optimizer=optimizer, **recipe.arguments),
        "data": data_entry(settings, data),
        "trainer": {"max_epochs": settings.epochs, "precision": settings.precision, "callbacks": callbacks},
    }


def data_entry(settings: Settings, data: FileDataModule, **more: Any) -> dict[str, Any]:
    arguments = data_arguments(settings) | more | {"keep_given_labels": data.keep_given_labels}
    if is_frame(settings.data):
        # It has no path, which is then for the user to give.
        del arguments["path"]
    if encoder := encoder_of(data.preprocessing["features"]):
        arguments["encoder"] = pinned_name(encoder)
    return spec("data.FileDataModule", **arguments)


def _absolute(path: PathLike) -> str:
    return str(Path(path).expanduser().absolute())


def _network(settings: Settings, shape: list[int], num_classes: int, blends: bool) -> dict[str, Any]:
    # Below 16 pixels three poolings leave nothing to convolve.
    name = settings.model or ("cnn" if len(shape) == 3 and min(shape[1:]) >= 16 else "mlp")
    if name == "mlp":
        path = "networks.BlendedMLP" if blends else "networks.MLP"
        return spec(path, in_features=math.prod(shape), num_classes=num_classes, hidden=256)
    if len(shape) != 3:
        raise ValueError(f"--model {name} needs pictures, but each input is {shape[0]} numbers. Use --model mlp.")
    if name == "cnn":
        return spec("networks.SmallCNN", channels=shape[0], num_classes=num_classes, width=24)
    if shape[0] not in (1, 3):
        raise ValueError(f"--model {name} needs grey or RGB pictures, and these have {shape[0]} channels. Use cnn.")
    return spec("networks.TorchvisionNetwork", name=name, num_classes=num_classes, pretrained=settings.pretrained)
