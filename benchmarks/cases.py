"""One case of the judge: a dataset, a network and how it is trained, as a user would write them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from data import Data, Rows
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.utils.data import DataLoader, WeightedRandomSampler

OPTIMIZERS = {
    "adam": (torch.optim.Adam, {}),
    "adamw": (torch.optim.AdamW, {"weight_decay": 0.05}),
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 5e-4}),
}
# The factor on the learning rate, given the share of the steps that is done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "step": lambda done: 0.1 ** ((done >= 0.5) + (done >= 0.75)),
    "one-cycle": lambda done: min(0.04 + done / 0.3, (1 - done) / 0.7, 1.0),
    "linear": lambda done: min(0.04 + done / 0.1, (1 - done) / 0.9, 1.0),
}


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        title: The data and the network.
        labels: Who made them: "clean", "planted", "people", "model" or "rules".
        balancing: "plain", "weights" or "sampler". Both ways of balancing go by the noisy labels, as a user's would.
        importance: Each class's share of the score. Default: its share of the test set.
    """

    title: str
    labels: str
    data: Callable[[], Data]
    network: Callable[[], nn.Module]
    optimizer: str
    lr: float
    schedule: str
    batch_size: int
    epochs: int
    balancing: str = "plain"
    importance: Tensor | None = None
    augmented: bool = False
    drop_last: bool = False

    def __str__(self) -> str:
        return f"{self.title}, {self.optimizer} {self.schedule}, {self.epochs} epochs of {self.batch_size}"

    def loader(self, x: Tensor, y: Tensor) -> DataLoader:
        weights = 1 / y.bincount()[y]
        sampler = WeightedRandomSampler(weights.tolist(), len(y)) if self.balancing == "sampler" else None
        rows = (Shifted if self.augmented else Rows)(x, y)
        return DataLoader(rows, self.batch_size, sampler is None, sampler, collate_fn=tuple, drop_last=self.drop_last)

    def class_weights(self, y: Tensor, classes: int) -> Tensor | None:
        return len(y) / (classes * y.bincount(minlength=classes).clamp_min(1)) if self.balancing == "weights" else None


class Shifted(Rows):
    """Each picture is shifted by up to three pixels, and mirrored at random."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__(pad(x, [3] * 4, mode="reflect").movedim(1, -1).contiguous(), y)

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        padded, labels = super().__getitems__(rows)
        count, pixels = len(rows), torch.arange(padded.shape[1] - 6)
        ys, xs = torch.randint(7, (2, count, 1)) + pixels
        xs = xs.where(torch.rand(count, 1) < 0.5, xs.flip(1))
        return padded[torch.arange(count).view(-1, 1, 1), ys[..., None], xs[:, None]].movedim(-1, 1), labels


class Classifier(LightningModule):
    """An ordinary module, which knows nothing of the package."""

    def __init__(self, case: Case, class_weights: Tensor | None, steps: int) -> None:
        super().__init__()
        self.network, self.case, self.class_weights, self.steps = case.network(), case, class_weights, steps

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return cross_entropy(self.network(batch[0]), batch[1], self.class_weights)

    def configure_optimizers(self) -> dict:
        kind, options = OPTIMIZERS[self.case.optimizer]
        optimizer = kind(self.parameters(), self.case.lr, fused=True, **options)
        factor = SCHEDULES[self.case.schedule]
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor(step / self.steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
