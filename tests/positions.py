"""Small tagging and segmentation problems, and an ordinary module for them."""

import torch
import torch.nn.functional as F
from helpers import trainer
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

WIDTH, CLASSES = 6, 3


class Module(LightningModule):
    """Classifies each position by itself. Its loss is ``step(module, *batch)``."""

    def __init__(self, step=None, outputs=CLASSES, width=WIDTH, hidden=8, optimizer=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.head = nn.Sequential(nn.Linear(width, hidden), nn.ReLU()), nn.Linear(hidden, outputs)
        self.step, self.optimizer = step or flattened, optimizer or (lambda own: torch.optim.SGD(own, 0.3))

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, index):
        return self.step(self, **batch) if isinstance(batch, dict) else self.step(self, *batch)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def flattened(module, x, y):
    return F.cross_entropy(module(x).flatten(0, -2), y.flatten())


def adam(parameters):
    return torch.optim.Adam(parameters, 1e-2)


def draw(shape, seed=0, shares=(6, 1, 1), distance=4.0, width=WIDTH):
    """Inputs with the features last, and their true classes."""
    generator = torch.Generator().manual_seed(seed)
    count = torch.Size(shape).numel()
    true = torch.multinomial(torch.tensor(shares).float(), count, True, generator=generator).view(shape)
    return torch.randn(*shape, width, generator=generator) + distance * F.one_hot(true, width), true


def unmarked(true, rate, seed=0):
    return true * (torch.rand(true.shape, generator=torch.Generator().manual_seed(100 + seed)) >= rate)


def padded(rows):
    return pad_sequence([x for x, _ in rows], True), pad_sequence([y for _, y in rows], True, -100)


def fit(module, x, y, *callbacks, size=8, collate=None, epochs=3, **flags):
    order = torch.Generator().manual_seed(0)
    loader = DataLoader(list(zip(x, y, strict=True)), size, shuffle=True, collate_fn=collate, generator=order)
    trainer(*callbacks, max_epochs=epochs, **flags).fit(module, loader)
    return module
