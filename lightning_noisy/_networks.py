"""Small networks that train from nothing. Most have a ``body`` and a ``head``."""

import re
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_noisy._checks import check_choice


class MLP(nn.Module):
    """One hidden ReLU layer over flattened inputs."""

    def __init__(self, in_features: int, num_classes: int, hidden: int = 256) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(in_features, hidden), nn.ReLU())
        self.head = nn.Linear(hidden, num_classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs))


class _AveragePool(nn.Module):
    """``AdaptiveAvgPool2d``, which on MPS needs sizes that divide, and on CUDA has no deterministic backward pass."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_cpu:
            return F.adaptive_avg_pool2d(inputs, (self.height, self.width))
        return self._windows(inputs, -2, self.height) @ inputs @ self._windows(inputs, -1, self.width).T

    def _windows(self, inputs: Tensor, dim: int, count: int) -> Tensor:
        size = inputs.shape[dim]
        pixel, window = torch.arange(size, device=inputs.device), torch.arange(count, device=inputs.device)[:, None]
        inside = ((pixel + 1) * count > window * size) & (pixel * count < (window + 1) * size)
        return inside.to(inputs.dtype) / inside.sum(1, keepdim=True)


def shift_at_random(pictures: Tensor, most: int) -> Tensor:
    """Move a whole batch by up to ``most`` pixels along each axis, filling with zeros."""
    shifts: list[int] = torch.randint(-most, most + 1, (2,), device="cpu").tolist()
    right, down = shifts
    return F.pad(pictures, (right, -right, down, -down))


class SmallCNN(nn.Module):
    """Three convolutions, for pictures of any size. In training it shifts each batch by up to ``shift`` pixels."""

    def __init__(self, channels: int, num_classes: int, width: int = 24, shift: int = 2) -> None:
        super().__init__()
        self.shift = shift
        layers: list[nn.Module] = []
        for before, after in ((channels, width), (width, 2 * width), (2 * width, 4 * width)):
            convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
            layers += [convolution, nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(after), nn.ReLU()]
        self.body = nn.Sequential(*layers, _AveragePool(2, 2), nn.Flatten())
        self.head = nn.Linear(16 * width, num_classes)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.training and self.shift:
            inputs = shift_at_random(inputs, self.shift)
        return self.head(self.body(inputs.contiguous(memory_format=torch.channels_last)))


class Tagger(nn.Module):
    """From ``[B, T, in_features]`` words to ``[B, T, C]`` logits, by a layer on each word and one on its neighbours.

    A word of all zeros is padding, and does not change the logits of the others.

    Args:
        in_features: The numbers that describe a word: a frozen encoder's features, or with ``buckets`` its hashes.
        num_classes: The width of the logits.
        buckets: If not 0, the inputs are whole numbers from 1 to below this, whose embeddings are learned.
        width: Of the hidden layers.
    """

    def __init__(self, in_features: int, num_classes: int, buckets: int = 0, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(buckets, width // 4, padding_idx=0) if buckets else None
        if self.embedding is not None:
            # Small, so that a word that training never saw says next to nothing.
            self.embedding.weight.data.mul_(0.1)
        self.word = nn.Linear(in_features * (width // 4 if buckets else 1), width)
        self.context = nn.Conv1d(width, width, 3, padding=1)
        self.head = nn.Linear(width, num_classes)

    def forward(self, words: Tensor) -> Tensor:
        is_real = (words != 0).any(2, keepdim=True)
        if self.embedding is not None:
            # Whole hashes are dropped, so that it learns to tag unknown words by their shape and their neighbours.
            vectors = self.embedding(words)
            words = (vectors * F.dropout(torch.ones_like(vectors[..., :1]), 0.3, self.training)).flatten(2)
        hidden = F.relu(self.word(words)) * is_real
        return self.head(F.relu(self.context(hidden.mT)).mT)


class UNet(nn.Module):
    """A small U-Net (Ronneberger et al., 2015), from pictures of any size to ``[B, C, H, W]`` logits.

    Args:
        channels: Of the pictures.
        num_classes: Of the masks.
        width: The channels at full size. They double at each of the ``depth`` halvings.
    """

    def __init__(self, channels: int, num_classes: int, width: int = 16, depth: int = 3) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(_convolve, [channels, *widths], widths))
        self.up = nn.ModuleList(_convolve(3 * size, size) for size in reversed(widths[:-1]))
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        values = inputs.contiguous(memory_format=torch.channels_last)
        skipped: list[Tensor] = []
        for block in self.down:
            values = block(F.max_pool2d(values, 2, ceil_mode=True) if skipped else values)
            skipped.append(values)
        for block, beside in zip(self.up, reversed(skipped[:-1]), strict=True):
            values = block(torch.cat([F.interpolate(values, beside.shape[2:]), beside], 1))
        return self.head(values)


def _convolve(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU())


class TorchvisionNetwork(nn.Module):
    """A torchvision classifier for grey or RGB pictures, which it enlarges if the architecture needs that.

    Args:
        name: One of ``torchvision.models.list_models(torchvision.models)``, such as ``resnet18``.
        num_classes: The width of the logits.
        pretrained: Download torchvision's ImageNet weights, and start from them in all but the last layer.
        scaling: Each channel's mean, and each one's deviation, by which pixels from 0 to 255 were standardised. The
            network then undoes that, and scales them as for the ImageNet weights.
    """

    def __init__(
        self, name: str, num_classes: int, pretrained: bool = False, scaling: list[list[float]] | None = None
    ) -> None:
        from torchvision import models

        super().__init__()
        if name not in (names := models.list_models(models)):
            raise ValueError(f"torchvision has no classifier {name!r}. Choose from: {', '.join(names)}.")
        options = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
        self.network = models.get_model(name, num_classes=num_classes, **options)
        if name.startswith(("alexnet", "vgg")):
            self.network.avgpool = _AveragePool(*self.network.avgpool.output_size)
        weights = models.get_model_weights(name)["IMAGENET1K_SWAG_LINEAR_V1" if name == "vit_h_14" else "DEFAULT"]
        self.fixed_size = name.startswith(("vit", "maxvit"))
        self.smallest = 224 if self.fixed_size else max(32, *weights.meta["min_size"])
        gain, offset = torch.ones(3), torch.zeros(3)
        if scaling:
            mean, std = torch.tensor(scaling) / 255
            wanted = weights.transforms()
            # torchvision gives these two weights their inputs from -1 to 1, inside the network.
            wanted_mean, wanted_std = torch.tensor([[0.5] * 3] * 2 if options else [wanted.mean, wanted.std])
            gain, offset = std / wanted_std, (mean - wanted_mean) / wanted_std
        self.gain, self.offset = (nn.Buffer(values[:, None, None], persistent=False) for values in (gain, offset))
        if pretrained:
            initial = self.network.state_dict()
            # The published DenseNets say "norm.1" where the layer is now "norm1".
            published = {
                key if key in initial else re.sub(r"(norm|conv)\.([12])", r"\1\2", key): value
                for key, value in weights.get_state_dict(progress=True, check_hash=True, weights_only=True).items()
            }
            fitting = {
                key: value for key, value in published.items() if key in initial and initial[key].shape == value.shape
            }
            self.network.load_state_dict(initial | fitting)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs * self.gain + self.offset
        if self.fixed_size or min(inputs.shape[2:]) < self.smallest:
            inputs = F.interpolate(inputs, (self.smallest, self.smallest), mode="bilinear")
        if len(inputs) > 1 or not self.training:
            return self.network(inputs)
        return self._alone(inputs)

    @torch.jit.unused
    def _alone(self, inputs: Tensor) -> Tensor:
        # A last batch of one small picture leaves batch norm a single value, so it uses its running statistics.
        norms = [layer for layer in self.modules() if isinstance(layer, nn.BatchNorm2d) and layer.training]
        for layer in norms:
            layer.eval()
        try:
            return self.network(inputs)
        finally:
            for layer in norms:
                layer.train()


class CifarResNet(nn.Module):
    """torchvision's ResNet (He et al., 2016) for 32-pixel RGB pictures: a 3x3 stem, and no max-pool.

    Its ``body`` holds ``stem`` and ``layer1`` to ``layer4``, and its ``head`` is the last linear layer.

    Args:
        num_classes: The width of the logits.
        depth: 18, 34, 50, 101 or 152.
    """

    def __init__(self, num_classes: int, depth: int = 18) -> None:
        from torchvision import models

        super().__init__()
        check_choice(depth, "depth", (18, 34, 50, 101, 152))
        resnet = models.get_model(f"resnet{depth}", num_classes=num_classes)
        stem = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1, bias=False), resnet.bn1, resnet.relu)
        stages = {name: getattr(resnet, name) for name in ("layer1", "layer2", "layer3", "layer4")}
        self.body = nn.Sequential(OrderedDict(stem=stem, **stages, pool=resnet.avgpool, flatten=nn.Flatten()))
        self.head = resnet.fc

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs))
