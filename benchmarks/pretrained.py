"""Fine-tuning an ImageNet ResNet-18 on the CIFAR-10N photographs. Needs ``pip install timm``."""

import csv
import io
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

TRAIN_ROWS, TEST_ROWS = 2500, 1000


def photographs(path: Path, whole: bool = False) -> dict[str, Tensor]:
    """The first rows of each split, or all of them, normalised as ImageNet was."""
    with zipfile.ZipFile(path) as archive:
        rows = list(csv.DictReader(io.StringIO(archive.read("cifar10n/labels.csv").decode())))
        names = sorted({row["true_label"] for row in rows})
        train = [row for row in rows if row["split"] == "train"][: None if whole else TRAIN_ROWS]
        test = [row for row in rows if row["split"] == "test"][: None if whole else TEST_ROWS]
        arrays = {"y_noisy": torch.tensor([names.index(row["label"]) for row in train])}
        for split, part in (("train", train), ("test", test)):
            pixels = np.stack([Image.open(io.BytesIO(archive.read(f"cifar10n/{row['path']}"))) for row in part])
            scaled = (torch.tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
                [0.229, 0.224, 0.225]
            )
            arrays[f"x_{split}"] = scaled.permute(0, 3, 1, 2)
            arrays[f"y_{split}"] = torch.tensor([names.index(row["true_label"]) for row in part])
    return arrays


def resnet(num_classes: int) -> nn.Module:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=num_classes)
    return nn.Sequential(nn.Upsample(64, mode="bilinear"), model)
