"""Reading labelled data from files."""

from lightning_noisy.callbacks._trust_corrections import TrustCorrections
from lightning_noisy.data._blend_callback import BlendCallback
from lightning_noisy.data._module import FileDataModule, preprocess, read_inputs
from lightning_noisy.data._position_callback import PositionDataCallback
from lightning_noisy.data._position_module import PositionDataModule
from lightning_noisy.data._torchvision import TorchvisionDataModule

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
