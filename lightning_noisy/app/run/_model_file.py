"""``model.ckpt``: a Lightning checkpoint with all else that is needed to predict from a file."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisy._networks import MLP, SmallCNN, Tagger, TorchvisionNetwork, UNet
from lightning_noisy.app.datasets import FileDataModule, PositionDataModule, preprocess
from lightning_noisy.app.formats import Inputs, chunks
from lightning_noisy.app.models import BlendedMLP, OnFrozenFeatures, PretrainedNetwork, encoder_of, of_encoder_inputs
from lightning_noisy.app.run._folder import check_version, read_checkpoint
from lightning_noisy.core import Task
from lightning_noisy.tasks import MulticlassTask, MultiLabelTask

#: Raise it when an entry is added that a reader must not ignore. Every later release reads every earlier version.
#: Version 2 predicts a class for each word or pixel. Version 3 is a blend, or has an encoder whose axes are found or
#: whose weights are its own. Each model is written in the earliest version that can hold it.
MODEL_VERSION = 3
# A checkpoint can name nothing else, so opening one runs no code of its choosing.
_CLASSES = (MLP, BlendedMLP, PretrainedNetwork, SmallCNN, Tagger, TorchvisionNetwork, UNet)
_NETWORKS: dict[str, Any] = {own.__name__: own for own in _CLASSES}


def model_entries(data: FileDataModule, config: Mapping[str, Any]) -> dict[str, Any]:
    """What is added to Lightning's checkpoint."""
    entries, encoder = _entries(data, config), encoder_of(data.preprocessing["features"]) or {}
    is_new = entries["network"]["class"] in ("BlendedMLP", "PretrainedNetwork") or "finds_channels" in encoder
    return entries | {"format_version": 3 if is_new else 1, "multi_label": not data.task.single_label}


def position_entries(data: PositionDataModule, config: Mapping[str, Any]) -> dict[str, Any]:
    return _entries(data, config) | {"format_version": 2, "multi_label": False}


def _entries(data: FileDataModule | PositionDataModule, config: Mapping[str, Any]) -> dict[str, Any]:
    arguments = config["model"]["init_args"]
    network = arguments["model"]
    return {
        "class_names": data.class_names,
        "preprocessing": data.preprocessing,
        "network": {
            "class": network["class_path"].rpartition(".")[2],
            "arguments": {name: value for name, value in network["init_args"].items() if name != "pretrained"},
            "names": [name for name in ("model", "peer") if name in arguments],
        },
    }


class Model(NamedTuple):
    """A run's model.

    Attributes:
        network: From what :func:`lightning_noisy.data.read_inputs` returns to logits, in eval mode on the CPU. It
            includes any encoder, frozen or fine-tuned, unless that one's features stand beside other columns.
        class_names: Of the logits.
        preprocessing: For ``read_inputs``.
    """

    network: nn.Module
    class_names: list[str]
    preprocessing: dict[str, Any]


class _Mean(nn.ModuleList):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([network(inputs) for network in self]).mean(0)


def load(run: str | os.PathLike[str]) -> Model:
    """Open the folder of a run, or its ``model.ckpt``. That runs no code of the file's choosing."""
    networks, _, saved = load_model(Path(run).expanduser())
    network = networks[0] if len(networks) == 1 else _Mean(networks).eval()
    preprocessing, features = saved["preprocessing"], saved["preprocessing"].get("features")
    encoder = None if "kind" in preprocessing else encoder_of(features)
    if encoder and not any(features.get(key) for key in ("fine_tune", "numbers", "categories")):
        network = OnFrozenFeatures(encoder, preprocessing["mean"], preprocessing["std"], network).eval()
        preprocessing = of_encoder_inputs(features)
    return Model(network, saved["class_names"], preprocessing)


def load_model(path: Path) -> tuple[list[nn.Module], Task, dict[str, Any]]:
    """The networks, whose logits are to be averaged, the task and the checkpoint. ``path`` may be a folder."""
    path = path / "model.ckpt" if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Give the --out folder of a run that has finished.")
    saved = read_checkpoint(path, "is truncated, damaged or not from `lightning-noisy run`.")
    if "format_version" in saved:
        check_version(saved, MODEL_VERSION, path)
    try:
        network, networks = saved["network"], []
        for name in network["names"]:
            networks.append(_NETWORKS[network["class"]](**network["arguments"]).eval())
            own = {key.partition(".")[2]: v for key, v in saved["state_dict"].items() if key.startswith(f"{name}.")}
            networks[-1].load_state_dict(own)
    except (KeyError, TypeError, RuntimeError):
        raise ValueError(f"{path} is not the model.ckpt of `lightning-noisy run`. Give that file's folder.") from None
    return networks, MultiLabelTask(len(saved["class_names"])) if saved["multi_label"] else MulticlassTask(), saved


def mean_of(networks: Sequence[nn.Module], device: torch.device) -> Callable[[Tensor], Tensor]:
    """From a batch to the networks' mean logits, in single precision, on the CPU."""
    networks = [network.to(device, torch.float32).eval() for network in networks]
    return lambda batch: torch.stack([network(batch.to(device)) for network in networks]).mean(0).cpu()


@torch.no_grad()
def predict_logits(
    networks: Sequence[nn.Module], inputs: Inputs, preprocessing: Mapping[str, Any], device: torch.device
) -> Tensor:
    """The networks' mean logits for raw inputs, in single precision, on the CPU."""
    is_table = len(inputs.shape) == 2 and preprocessing["mean"] is not None
    forward, parts = mean_of(networks, device), chunks(inputs, 1024 if is_table else 64)
    return torch.cat([forward(preprocess(part, preprocessing)) for part in parts])
