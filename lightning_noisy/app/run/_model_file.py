"""``model.ckpt``: a Lightning checkpoint with all else that is needed to predict from a file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisy._migrations import stamp_model, upgrade_model
from lightning_noisy._networks import MLP, SmallCNN, Tagger, TorchvisionNetwork, UNet
from lightning_noisy.app.datasets import Forward
from lightning_noisy.app.models import (
    BlendedMLP,
    OnFrozenFeatures,
    PretrainedNetwork,
    encoder_of,
    of_encoder_inputs,
    pinned_name,
)
from lightning_noisy.app.run._folder import read_checkpoint

# A checkpoint can name nothing else, so opening one runs no code of its choosing.
_CLASSES = (MLP, BlendedMLP, PretrainedNetwork, SmallCNN, Tagger, TorchvisionNetwork, UNet)
_NETWORKS: dict[str, Any] = {network.__name__: network for network in _CLASSES}


def model_entries(data: Any, config: Mapping[str, Any]) -> dict[str, Any]:
    """What is added to Lightning's checkpoint."""
    arguments = config["model"]["init_args"]
    network = {
        "class": arguments["model"]["class_path"].rpartition(".")[2],
        "arguments": {name: value for name, value in arguments["model"]["init_args"].items() if name != "pretrained"},
        "names": [name for name in ("model", "peer") if name in arguments],
    }
    entries = {"labels": data.label_kind, "class_names": data.class_names, "preprocessing": data.preprocessing}
    return stamp_model(entries | {"network": network})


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
    networks, saved = load_model(Path(run).expanduser())
    network = networks[0] if len(networks) == 1 else _Mean(networks).eval()
    preprocessing = saved["preprocessing"]
    features = preprocessing.get("features")
    encoder = encoder_of(features)
    if encoder and not any(features.get(key) for key in ("fine_tune", "numbers", "categories")):
        network = OnFrozenFeatures(encoder, preprocessing["mean"], preprocessing["std"], network).eval()
        preprocessing = of_encoder_inputs(features)
    return Model(network, saved["class_names"], preprocessing)


def load_model(path: Path) -> tuple[list[nn.Module], dict[str, Any]]:
    """The networks, whose logits are to be averaged, and the checkpoint. ``path`` may be a folder."""
    path = path / "model.ckpt" if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Give the --out folder of a run that has finished.")
    stored = read_checkpoint(path, "is truncated, damaged or not from `lightning-noisy run`.")
    try:
        saved = upgrade_model(stored, path)
        return [_network(saved, name) for name in saved["network"]["names"]], saved
    except (KeyError, TypeError, AttributeError, RuntimeError):
        raise ValueError(f"{path} is not the model.ckpt of `lightning-noisy run`. Give that file's folder.") from None


def _network(saved: Mapping[str, Any], name: str) -> nn.Module:
    kind, arguments = _NETWORKS[saved["network"]["class"]], saved["network"]["arguments"]
    if kind is PretrainedNetwork:
        # It prepares its inputs as it was trained to, and the file has all its weights.
        encoder: Any = encoder_of(saved["preprocessing"]["features"])
        arguments = arguments | {"name": pinned_name(encoder), "strict": False}
    network = kind(**arguments).eval()
    weights = {key.partition(".")[2]: value for key, value in saved["state_dict"].items() if key.startswith(f"{name}.")}
    network.load_state_dict(weights)
    return network


def mean_of(networks: Sequence[nn.Module], device: torch.device) -> Forward:
    """From a batch to the networks' mean logits, in single precision, on the CPU."""
    mean = _Mean(networks).to(device, torch.float32).eval()
    return torch.no_grad()(lambda batch: mean(batch.to(device)).cpu())
