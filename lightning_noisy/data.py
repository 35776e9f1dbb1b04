"""Reading labelled data from files."""

from lightning_noisy.app.datasets import (
    BlendCallback,
    FileDataModule,
    PositionDataCallback,
    PositionDataModule,
    TorchvisionDataModule,
    TrustCorrections,
    preprocess,
    read_inputs,
)

__all__ = [
    "BlendCallback",
    "FileDataModule",
    "PositionDataCallback",
    "PositionDataModule",
    "TorchvisionDataModule",
    "TrustCorrections",
    "preprocess",
    "read_inputs",
]

# Configurations and checkpoints store a class by this documented path, wherever its file may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
