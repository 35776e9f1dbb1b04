"""The small problems that methods are tried on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._networks import MLP
from lightning_noisy.noise import corrupt_labels, corrupt_multilabel, symmetric_transition

FEATURES = 48


class _Rows(TensorDataset):
    """Fetching each row alone would take a seventh of a small fit's time."""

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(rows)]


def _collate(batch: Any) -> list[Tensor]:
    return list(batch) if isinstance(batch, tuple) else default_collate(batch)


@dataclass
class Problem:
    """Gaussian clusters, with enough spare dimensions for a network to memorise wrong labels."""

    size: int = 75
    num_classes: int = 4
    noise_rate: float = 0.4
    batch_size: int = 16
    shares: Sequence[float] | None = None
    dtype: torch.dtype = torch.float32
    #: Moves the clusters, and changes every draw from them.
    seed: int = 0

    def draw(self, size: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs, noisy labels and true labels."""
        generator = torch.Generator().manual_seed(self.seed)
        seed += 1000 * self.seed
        centres = 4 * F.normalize(torch.randn(self.num_classes, FEATURES, generator=generator))
        shares = torch.tensor(self.shares or [1.0] * self.num_classes).float()
        clean = torch.multinomial(shares, size, replacement=True, generator=generator.manual_seed(seed))
        inputs = centres[clean] + torch.randn(size, FEATURES, generator=generator)
        transition = symmetric_transition(self.num_classes, self.noise_rate) * (shares > 0)
        transition += 1e-12 * (shares > 0)
        noisy = corrupt_labels(clean, transition / transition.sum(1, keepdim=True), seed=seed)
        return inputs.to(self.dtype), noisy, clean

    def answers(self) -> list[list[int]]:
        """Of three annotators about the training rows. The first gave the labels; the others miss a row in three."""
        _, noisy, clean = self.draw(self.size, 1)
        transition = symmetric_transition(self.num_classes, self.noise_rate)
        rows = torch.arange(self.size)
        others = [
            corrupt_labels(clean, transition, seed=500 + annotator).where(rows % 3 != annotator, NO_LABEL)
            for annotator in (0, 1)
        ]
        return torch.stack([noisy, *others], 1).tolist()

    def loader(self, trainer: Trainer, validation: bool = False) -> DataLoader[Any]:
        """Batches in an order that depends on neither the random state nor the number of ranks."""
        inputs, noisy, _ = self.draw(self.size // 5 | 1, seed=2) if validation else self.draw(self.size, seed=1)
        dataset = _Rows(inputs, noisy)
        sampler: Any = DistributedSampler(dataset, trainer.world_size, trainer.global_rank, shuffle=not validation)
        return DataLoader(dataset, self.batch_size // trainer.world_size, sampler=sampler, collate_fn=_collate)

    def accuracy(self, module: Any) -> float:
        """Against the true labels of fresh examples."""
        predicted, clean = self._predict(module)
        return float((predicted == clean).float().mean())

    def kappa(self, module: Any) -> float:
        """Cohen's kappa on fresh examples: 1 if all are right, and 0 for guesses, even of the commonest class."""
        predicted, clean = self._predict(module)
        accuracy = (predicted == clean).float().mean()
        chance = (predicted == clean.roll(1, 0)).float().mean()
        return float((accuracy - chance) / (1 - chance).clamp_min(1e-6))

    def decide(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    @torch.no_grad()
    def _predict(self, module: Any) -> tuple[Tensor, Tensor]:
        inputs, _, clean = self.draw(2000, 3)
        return self.decide(module.eval()(inputs.to(next(module.parameters())))).cpu(), clean


@dataclass
class BinaryProblem(Problem):
    """Two clusters, whose positives are mislabelled at the noise rate and whose negatives at half of it."""

    def __post_init__(self) -> None:
        self.num_classes = 2
        if self.shares:
            self.shares = [max(self.shares), min(self.shares)]

    def draw(self, size: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        inputs, _, clean = super().draw(size, seed)
        noisy = corrupt_multilabel(
            clean[:, None], self.noise_rate, self.noise_rate / 2, seed=seed + 100 + 1000 * self.seed
        )
        return inputs, noisy[:, 0], clean


class MultiLabelProblem(Problem):
    """Each label shifts the inputs its own way, and flips as in :class:`BinaryProblem`. Accuracy is per entry."""

    def draw(self, size: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        seed += 1000 * self.seed
        shifts = 12 / self.num_classes**0.5 * F.normalize(torch.randn(self.num_classes, FEATURES, generator=generator))
        shares = torch.tensor(self.shares or [1.0] * self.num_classes).float()
        shares = 0.4 * shares / shares.max()
        clean = (torch.rand(size, self.num_classes, generator=generator.manual_seed(seed)) < shares).long()
        inputs = (clean - shares) @ shifts + torch.randn(size, FEATURES, generator=generator)
        noisy = corrupt_multilabel(clean, self.noise_rate, self.noise_rate / 2 * (shares > 0), seed=seed + 100)
        return inputs.to(self.dtype), noisy, clean

    def decide(self, logits: Tensor) -> Tensor:
        return logits >= 0


class TokenProblem(Problem):
    """Each example is several draws from the clusters, with a label each. Every third lacks its last."""

    grid: tuple[int, ...] = (5,)

    def draw(self, size: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        inputs, noisy, clean = (
            drawn.unflatten(0, (size, *self.grid)) for drawn in super().draw(size * math.prod(self.grid), seed)
        )
        noisy.view(size, -1)[::3, -1] = NO_LABEL
        return inputs if len(self.grid) == 1 else inputs.movedim(-1, 1), noisy, clean

    def decide(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1 if len(self.grid) == 1 else 1)


class PixelProblem(TokenProblem):
    grid = (2, 3)


class PositionMLP(MLP):
    """Gives ``[B, T, C]`` for tokens, and ``[B, C, H, W]`` for pixels."""

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim == 4:
            return self.forward(inputs.flatten(2).mT).mT.unflatten(2, inputs.shape[2:])
        return super().forward(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
