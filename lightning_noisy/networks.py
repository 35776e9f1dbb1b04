"""The networks of ``lightning-noisy run`` and the recipes. Most have a ``body`` and a ``head``."""

from lightning_noisy._networks import MLP, CifarResNet, SmallCNN, Tagger, TorchvisionNetwork, UNet
from lightning_noisy.app.models import BlendedMLP, PretrainedNetwork

__all__ = ["MLP", "BlendedMLP", "CifarResNet", "PretrainedNetwork", "SmallCNN", "Tagger", "TorchvisionNetwork", "UNet"]

# Configurations and checkpoints store a class by this documented path, wherever its file may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
