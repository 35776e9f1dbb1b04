"""The interface of a stand-in, and the synthetic data that they all train on."""

from collections.abc import Callable
from dataclasses import dataclass, field

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

ROWS, VAL_ROWS, TEST_ROWS = 600, 50, 400
WIDTH, HIDDEN, CLASSES, TAGS = 32, 64, 4, 5
BATCH, RATE, EPOCHS = 50, 3e-3, 20
IMAGE = (2, 4, 4)

SHAPES = {}


@dataclass
class StandIn:
    """Train with `Trainer(max_epochs=EPOCHS, **flags).fit(module, **fit)`. `flags` may hold `callbacks`."""

    module: L.LightningModule
    fit: dict
    wrong: torch.Tensor  # The planted errors, in the training dataset's order: [rows], or [rows, tags].
    accuracy: Callable[[], float]  # On fresh clean examples; for tags, the share of right entries.
    flags: dict = field(default_factory=dict)


def shape(build):
    SHAPES[build.__name__] = build
    return build


@dataclass
class Split:
    x: torch.Tensor
    y: torch.Tensor
    clean: torch.Tensor

    @property
    def wrong(self):
        return self.y != self.clean


def draw(noise, classes=CLASSES, tags=False, size=(WIDTH,), rows=ROWS):
    """Seed torch, then draw the training and validation splits, both noisy, and a clean test split.

    Each class or tag raises its own share of the coordinates. Inputs and clean labels do not depend on `noise`.
    """
    torch.manual_seed(0)
    count = TAGS if tags else classes
    owned = (torch.arange(WIDTH) % count == torch.arange(count)[:, None]).float()

    def split(n, share):
        clean = (torch.rand(n, count) < 0.4).long() if tags else torch.randperm(n) % count
        present = clean.float() if tags else torch.eye(count)[clean]
        x = 2.5 * (present @ owned - 0.5) + torch.randn(n, WIDTH)
        hit = torch.randperm(clean.numel()).view_as(clean) < round(share * clean.numel())
        other = 1 - clean if tags else (clean + torch.randint(1, count, (n,))) % count
        return Split(x.view(n, *size), torch.where(hit, other, clean), clean)

    return split(rows, noise), split(VAL_ROWS, noise), split(TEST_ROWS, 0)


def scorer(module, test, scores):
    """Make `accuracy` from `scores(test.x)`: class scores, or for tags and single logits, positive for a yes."""

    def accuracy():
        modes = {part: part.training for part in module.modules()}
        module.eval()
        try:
            with torch.no_grad():
                out = scores(test.x)
        finally:
            for part, mode in modes.items():
                part.training = mode
        guess = (out > 0).view_as(test.clean) if out.numel() == test.clean.numel() else out.argmax(1)
        return (guess == test.clean).float().mean().item()

    return accuracy


def trunk():
    return nn.Sequential(nn.Flatten(), nn.Linear(WIDTH, HIDDEN), nn.ReLU())


def mlp(outputs=CLASSES, *between):
    return nn.Sequential(*trunk(), *between, nn.Linear(HIDDEN, outputs))


def hit_rate(scores, labels):
    return (scores.argmax(1) == labels).float().mean()


def loader(dataset, **options):
    return DataLoader(dataset, **{"batch_size": BATCH, "shuffle": "sampler" not in options, **options})


def loaders(train, val, **options):
    return {"train_dataloaders": loader(train, **options), "val_dataloaders": loader(val, shuffle=False)}


class Loaders(L.LightningDataModule):
    """Builds a new loader on each request. The options are the training loader's; a collate function is shared."""

    def __init__(self, train, val, **options):
        super().__init__()
        self.train_set, self.val_set, self.options = train, val, options

    def train_dataloader(self):
        return loader(self.train_set, **self.options)

    def val_dataloader(self):
        shared = {key: self.options[key] for key in ("batch_size", "collate_fn") if key in self.options}
        return loader(self.val_set, shuffle=False, **shared)


class Rows(Dataset):
    """Yields `(x, y)` as tensors. Subclasses give an item another form."""

    def __init__(self, split):
        self.x, self.y = split.x, split.y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class FloatRows(Rows):
    def __getitem__(self, index):
        return self.x[index], self.y[index].float()


class Pictures(Dataset):
    """Like torchvision's datasets: a list of int `targets`, and an input that may be augmented on every read."""

    def __init__(self, split, augment=False):
        self.data, self.targets, self.augment = split.x, split.y.tolist(), augment

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return jitter(self.data[index]) if self.augment else self.data[index], self.targets[index]


def jitter(x):
    return x + 0.2 * torch.randn_like(x)


class Adam(L.LightningModule):
    """Supplies the optimiser and nothing else."""

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=RATE)
