"""MentorNet's mentor: a small network from an example's loss to its weight (Jiang et al., ICML 2018)."""

import copy
import os
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_noisy._files import atomic_path, check_archive
from lightning_noisy.selection._curriculum import curriculum_weights

_FORMAT_VERSION = 1
PROGRESS_STEPS = 100


class Mentor(nn.Module):
    """A bidirectional LSTM over the loss, embeddings of label and progress, and two dense layers.

    Its parameters never require a gradient outside :meth:`fit`, so a student's optimiser cannot move them.

    Args:
        num_labels: The size of the label embedding's table. The default of 1 ignores labels, which lets
            a mentor move between datasets.
        lstm_units: Per direction.
        hidden: The width of the dense layer.
        seed: Seeds the initial weights and the order of fitting.
    """

    def __init__(self, num_labels: int = 1, lstm_units: int = 1, hidden: int = 20, seed: int = 0) -> None:
        super().__init__()
        self.settings = {"num_labels": num_labels, "lstm_units": lstm_units, "hidden": hidden, "seed": seed}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.lstm = nn.LSTM(2, lstm_units, batch_first=True, bidirectional=True)
            self.label_embedding = nn.Embedding(num_labels, 2)
            self.progress_embedding = nn.Embedding(PROGRESS_STEPS, 5)
            self.dense = nn.Sequential(nn.Linear(2 * lstm_units + 7, hidden), nn.Tanh(), nn.Linear(hidden, 1))
        self.requires_grad_(False)

    def forward(self, features: Tensor, labels: Tensor, progress: Tensor) -> Tensor:
        """Weights in [0, 1].

        Args:
            features: ``[B, 2]``, the loss and its excess over the moving quantile; or ``[B, steps, 2]``, a history.
            labels: ``[B]`` given labels.
            progress: ``[B]`` percent of training done, from 0 to 99.
        """
        return self._logits(features, labels, progress).sigmoid()

    def fit(self, features: Tensor, labels: Tensor, progress: Tensor, correct: Tensor, steps: int = 400) -> Self:
        """Learn by binary cross-entropy whether a label is correct: the data-driven curriculum."""
        return self._train(F.binary_cross_entropy_with_logits, steps, features, labels, progress, correct.float())

    def fit_curriculum(self, burn_in: float = 0.18, soft_from: float = 0.9, steps: int = 1500) -> Self:
        """Learn by least squares to imitate the predefined curriculum, on 100,000 random points."""
        generator = torch.Generator().manual_seed(self.settings["seed"])
        features = torch.rand(100_000, 2, generator=generator) * torch.tensor([30, 10]) - torch.tensor([0, 5])
        progress = torch.randint(PROGRESS_STEPS, (len(features),), generator=generator)
        labels = torch.randint(self.settings["num_labels"], progress.shape, generator=generator)
        hard, soft = (curriculum_weights(features[:, 1], 0, softness) for softness in (0, 1))
        target = torch.where(progress < soft_from * PROGRESS_STEPS, hard, soft)
        target = torch.where(progress < burn_in * PROGRESS_STEPS, 1, target)
        return self._train(lambda logits, v: F.mse_loss(logits.sigmoid(), v), steps, features, labels, progress, target)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the mentor, for use on another dataset."""
        saved = {"format_version": _FORMAT_VERSION, "settings": self.settings, "weights": self.state_dict()}
        with atomic_path(path) as scratch:
            torch.save(saved, scratch)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file written by :meth:`save`. Nothing is unpickled but tensors and numbers."""
        with open(path, "rb") as file:
            try:
                check_archive(path)
                saved = torch.load(file, map_location="cpu", weights_only=True)
                version, settings, weights = saved["format_version"], saved["settings"], saved["weights"]
            except Exception as error:  # torch raises a different error for each kind of damage.
                raise ValueError(f"{path} is truncated or is not a mentor. Write one with Mentor.save.") from error
        if version != _FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}. Upgrade lightning_noisy to read it.")
        mentor = cls(**settings)
        mentor.load_state_dict(weights)
        return mentor

    def _logits(self, features: Tensor, labels: Tensor, progress: Tensor) -> Tensor:
        features = features.to(self.label_embedding.weight.dtype)
        _, (states, _) = self.lstm(features if features.ndim == 3 else features[:, None])
        labels = labels if self.settings["num_labels"] > 1 else torch.zeros_like(labels)
        inputs = torch.cat([*states, self.label_embedding(labels), self.progress_embedding(progress)], 1)
        return self.dense(inputs)[:, 0]

    @torch.enable_grad()
    def _train(self, loss: Callable[[Tensor, Tensor], Tensor], steps: int, *columns: Tensor) -> Self:
        # On a CPU copy with a private generator, so that every rank arrives at the same mentor.
        learner = copy.deepcopy(self).cpu().float().train().requires_grad_()
        *inputs, target = (column.detach().cpu() for column in columns)
        optimizer = torch.optim.Adam(learner.parameters(), 0.03)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        generator = torch.Generator().manual_seed(self.settings["seed"])
        for _ in range(steps):
            rows = torch.randint(len(target), (256,), generator=generator)
            optimizer.zero_grad()
            loss(learner._logits(*(column[rows] for column in inputs)), target[rows]).backward()
            optimizer.step()
            schedule.step()
        self.load_state_dict(learner.state_dict())
        return self
