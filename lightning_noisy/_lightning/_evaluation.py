"""Validation and test metrics that count every example once, on any number of ranks."""

from typing import Any

import torch
from torch import Tensor

from lightning_noisy.core import Ranks, Scores, rows_before_padding

# Scores named mean_iou/<class> are averaged over the classes that occur.
_MEAN = "mean_iou/"


class Evaluation:
    """Sums each metric's numerator and denominator, for each loader."""

    def __init__(self, trainer: Any, loaders: Any) -> None:
        self._ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        if isinstance(loaders, dict):
            loaders = list(loaders.values())
        loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
        self._remaining = [rows_before_padding(loader) for loader in loaders]
        self._sums: dict[int, tuple[list[str], Tensor]] = {}
        self.logged = True

    def add(self, loader: int, scores: Scores) -> None:
        columns = torch.stack([column.float() for pair in scores.values() for column in pair])
        if (remaining := self._remaining[loader]) is not None:
            self._remaining[loader] = remaining - columns.shape[1]
            columns = columns[:, : max(remaining, 0)]
        # Not float32, which stops counting at 16 million; MPS has nothing wider.
        sums = columns.sum(1, dtype=torch.float32 if columns.is_mps else torch.float64)
        self._sums[loader] = (list(scores), sums + self._sums[loader][1] if loader in self._sums else sums)

    def means(self, prefix: str) -> dict[str, float]:
        means = {}
        for loader, (names, sums) in sorted(self._sums.items()):
            suffix = f"/dataloader_idx_{loader}" if len(self._remaining) > 1 else ""
            parts: dict[str, list[float]] = {}
            for name, (total, count) in zip(names, self._ranks.sum(sums).view(-1, 2).tolist(), strict=True):
                if name.startswith(_MEAN):
                    parts.setdefault(name.partition("/")[0], []).extend([total / count] if count else [])
                else:
                    means[f"{prefix}_{name}{suffix}"] = total / max(count, 1)
            means |= {f"{prefix}_{name}{suffix}": sum(ratios) / max(len(ratios), 1) for name, ratios in parts.items()}
        return means
