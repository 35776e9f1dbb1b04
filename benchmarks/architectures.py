"""The networks that the judge trains. The pretrained ones need ``timm`` and ``transformers``."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def mlp(sizes: Sequence[int], batch_norm: bool = False, dropout: float = 0) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(sizes[:-1]):
        layers += [nn.Linear(before, after), *[nn.BatchNorm1d(after)] * batch_norm, nn.ReLU()]
        layers += [nn.Dropout(dropout)] * bool(dropout)
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def convolution(before: int, after: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU())


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(convolution(width, width), convolution(width, width)[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.branch(x)).relu()


def pooled(layers: list[nn.Module], width: int, classes: int) -> nn.Module:
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))
    return network.to(memory_format=torch.channels_last)


def cnn(channels: int, width: int, classes: int) -> nn.Module:
    """Five convolutions."""
    sizes = [channels, width, 2 * width, 2 * width, 4 * width, 4 * width]
    layers = [convolution(*pair, stride) for pair, stride in zip(pairwise(sizes), (2, 2, 1, 2, 1), strict=True)]
    return pooled(layers, sizes[-1], classes)


def resnet(channels: int, width: int, classes: int) -> nn.Module:
    """Seven convolutions, with two residual blocks."""
    layers = [convolution(channels, width, 2), convolution(width, 2 * width, 2), Residual(2 * width)]
    return pooled([*layers, convolution(2 * width, 4 * width, 2), Residual(4 * width)], 4 * width, classes)


def shallow_cnn(channels: int, width: int, classes: int) -> nn.Module:
    """Two convolutions and two dense layers, which soon learn any labels by heart."""
    layers = [convolution(channels, width, 2), convolution(width, 2 * width, 2), nn.AdaptiveAvgPool2d(7), nn.Flatten()]
    return nn.Sequential(*layers, *mlp([98 * width, 96, classes]))


class TextCNN(nn.Module):
    """Word vectors from nothing, one convolution and its maximum over the text. Rare words share vectors."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.words, self.body = nn.Embedding(8000, width), nn.Conv1d(width, 2 * width, 3, padding=1)
        self.head = nn.Linear(2 * width, classes)
        nn.init.normal_(self.words.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(self.words(tokens % len(self.words.weight)).mT).relu().amax(2))


def pretrained_resnet(classes: int) -> nn.Module:
    """An ImageNet ResNet-18, on pictures enlarged to 64 pixels."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)
    return nn.Sequential(nn.Upsample(64, mode="bilinear"), model).to(memory_format=torch.channels_last)


class MiniLM(nn.Module):
    def __init__(self, classes: int) -> None:
        from transformers import AutoModel, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        super().__init__()
        self.body = AutoModel.from_pretrained(MINILM, add_pooling_layer=False).train()
        self.head = nn.Linear(self.body.config.hidden_size, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens > 0
        states = self.body(tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class Transformer(nn.Module):
    """Two layers, read at the first token."""

    def __init__(self, words: int, length: int, width: int, classes: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.randn(length, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
        self.body, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(self.words(tokens) + self.places)[:, 0])
