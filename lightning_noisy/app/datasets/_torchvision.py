"""The papers' picture datasets, with planted noise or a file of noisy labels."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy._checks import check_choice, check_count, check_labels, check_rate
from lightning_noisy.app.datasets._loading import BatchedDataset
from lightning_noisy.app.datasets._source import Rows, Source
from lightning_noisy.app.datasets._source_module import SourceDataModule
from lightning_noisy.app.formats import read_label_file
from lightning_noisy.augment import ImageAugmentation
from lightning_noisy.noise import (
    CIFAR10_CLASS_MAP,
    MNIST_CLASS_MAP,
    class_map_transition,
    corrupt_instance_dependent,
    corrupt_labels,
    pair_flip_transition,
    symmetric_transition,
)

_CLASSES = {"MNIST": 10, "FashionMNIST": 10, "CIFAR10": 10, "CIFAR100": 100}
_CLASS_MAPS = {"MNIST": MNIST_CLASS_MAP, "CIFAR10": CIFAR10_CLASS_MAP}
_NOISES = (None, "symmetric", "pair-flip", "class-map", "instance")


class TorchvisionDataModule(SourceDataModule):
    """MNIST or CIFAR with noisy training and validation labels, and the true test labels.

    Args:
        name: ``"MNIST"``, ``"FashionMNIST"``, ``"CIFAR10"`` or ``"CIFAR100"``.
        root: The folder in which torchvision keeps the dataset.
        download: Let torchvision fetch the dataset if it is not there.
        noise: What to plant: ``"symmetric"``, ``"pair-flip"``, ``"instance"``, or ``"class-map"`` for MNIST and
            CIFAR-10. See ``lightning_noisy.noise``.
        noise_rate: Of the planted noise. A class map flips only half of the classes at this rate.
        label_file: Instead of planted noise, a ``.npy``, ``.npz`` or ``.pt`` file of labels in the order of the
            training set, such as CIFAR-10N's ``CIFAR-10_human.pt``. Nothing but numbers is loaded from it.
        label: The array to take from that file, such as ``worse_label``.
        validation_share: Of the training set, held out with its noisy labels. It may be 0.
        augment: Shift training pictures by up to an eighth of their side, and mirror half of them unless
            they are digits.
        standardise: Give each channel mean 0 and deviation 1. Otherwise pixels run from 0 to 1.
        batch_size: Summed over all devices.
        num_workers: Of each loader.
        seed: Seeds the noise, the hold-out and the shuffling.
    """

    def __init__(
        self,
        name: str,
        root: str = "data",
        *,
        download: bool = False,
        noise: str | None = None,
        noise_rate: float | None = None,
        label_file: str | None = None,
        label: str | None = None,
        validation_share: float = 0.1,
        augment: bool = True,
        standardise: bool = True,
        batch_size: int = 128,
        num_workers: int = 0,
        seed: int = 0,
    ) -> None:
        self.dataset = check_choice(name, "name", tuple(_CLASSES))
        super().__init__(name, batch_size, check_count(seed, "seed", 0), group_copies=False)
        self.root, self.download = str(root), download
        self.noise = check_choice(noise, "noise", _NOISES)
        self.label_file, self.label = label_file, label
        if (noise is None) != (noise_rate is None):
            raise ValueError(f"noise and noise_rate go together; got noise={noise!r} and noise_rate={noise_rate!r}.")
        if noise and label_file:
            raise ValueError(f"Pass either noise={noise!r} to plant, or label_file={label_file!r}; not both.")
        if label and not label_file:
            raise ValueError(f"label={label!r} names an array in label_file. Pass that file too.")
        if noise == "class-map" and name not in _CLASS_MAPS:
            raise ValueError(f"Only MNIST and CIFAR10 have a class map. For {name}, use noise='pair-flip'.")
        self.noise_rate = check_rate(noise_rate or 0.0, "noise_rate")
        self.validation_share = check_rate(validation_share, "validation_share")
        self.augment, self.standardise = augment, standardise
        self.num_workers = check_count(num_workers, "num_workers", 0)

    @property
    def true_labels(self) -> Tensor:
        """The dataset's own labels for the training loader's examples, for a method's ``true_labels``."""
        labels: Any = self.source.true_labels
        return labels[self.split.fitted]

    def prepare_data(self) -> None:
        if self.label_file:
            # A mistake in it should not wait for the download.
            read_label_file(Path(self.label_file).expanduser(), self.label)
        if self.download:
            self._load(train=True)

    def _read(self) -> Source:
        pixels, clean = self._load(train=True)
        train, test = Rows(pixels, self._noisy_labels(pixels, clean)), Rows(*self._load(train=False))
        names = [str(number) for number in range(_CLASSES[self.dataset])]
        return Source(train, names, torch.arange(len(clean)), true_labels=clean, test=test)

    def _load(self, train: bool) -> tuple[Tensor, Tensor]:
        from torchvision import datasets

        dataset = getattr(datasets, self.dataset)(self.root, train=train, download=self.download)
        pixels = torch.as_tensor(dataset.data)
        pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
        return pixels, torch.as_tensor(dataset.targets)

    def _noisy_labels(self, pixels: Tensor, clean: Tensor) -> Tensor:
        count, rate = _CLASSES[self.dataset], self.noise_rate
        if self.label_file:
            path = Path(self.label_file).expanduser()
            labels = check_labels(read_label_file(path, self.label), count, f"The labels in {path}")
            if len(labels) != len(clean):
                raise ValueError(
                    f"{path} has {len(labels):,} labels, and {self.dataset} {len(clean):,} training pictures. "
                    "Give one for each, in torchvision's order."
                )
            return labels
        if self.noise is None:
            return clean
        if self.noise == "instance":
            return corrupt_instance_dependent(pixels, clean, count, rate, seed=self.seed)
        if self.noise == "class-map":
            transition = class_map_transition(count, rate, _CLASS_MAPS[self.dataset])
        else:
            transition = (symmetric_transition if self.noise == "symmetric" else pair_flip_transition)(count, rate)
        return corrupt_labels(clean, transition, seed=self.seed)

    def _find_copies(self, *parts: str) -> Tensor:
        """None are looked for, so that the published datasets are split as the papers split them."""
        return torch.full((sum(len(self._inputs_of(part)) for part in parts),), -1)

    def _num_held_out(self, num_eligible: int) -> int:
        return int(self.validation_share * num_eligible)

    @cached_property
    def _scale(self) -> tuple[Any, Any]:
        if not self.standardise:
            return 0, 255
        std, mean = torch.std_mean(self.source.train.inputs[:10_000].float(), (0, 2, 3), keepdim=True)
        return mean, std

    def _dataset(self, rows: Rows, chosen: Tensor, training: bool) -> BatchedDataset:
        augment = ImageAugmentation(flip=self.dataset != "MNIST") if training and self.augment else nn.Identity()
        return BatchedDataset(rows.inputs, rows.labels, chosen, partial(_scale_and_augment, *self._scale, augment))

    def _loader_options(self, rows: Rows) -> dict[str, Any]:
        # The workers augment, so their seeds must follow the global one.
        return {"collate_fn": tuple, "num_workers": self.num_workers, "generator": None}


def _scale_and_augment(mean: Any, std: Any, augment: nn.Module, pixels: Tensor) -> Tensor:
    return augment((pixels.float() - mean) / std)
