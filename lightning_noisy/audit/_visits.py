"""What one prediction for a batch of sentences or pictures adds to their audit: a score, and a bounded record."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy.audit._snapshots import Snapshots
from lightning_noisy.losses import as_distribution
from lightning_noisy.posterior import balanced

# All snapshots take about this much, unless that would leave an example fewer positions than the least.
_BUDGET = 128 << 20
_PIXELS, _TOKENS = (32 * 32, 128 * 128), (64, 1024)
# A picture's disputed positions are counted as if it had this many.
_PICTURE = 1024


def most_positions(num_examples: int, num_classes: int, is_sequence: bool) -> int:
    """How many of an example's positions are kept."""
    least, most = _TOKENS if is_sequence else _PIXELS
    size = 1 + 2 * class_type(num_classes).itemsize + (4 if is_sequence else 3)
    return min(max(_BUDGET // (max(num_examples, 1) * size), least), most)


def class_type(num_classes: int) -> torch.dtype:
    return torch.uint8 if num_classes < 256 else torch.int16


class Visit(NamedTuple):
    """A batch's positions: their labels (``-1`` for none), the likeliest other classes, and the doubts."""

    labels: Tensor
    others: Tensor
    doubts: Tensor

    def snapshots(self, most: int, stride: int, picture: Tensor | None) -> Snapshots:
        """A row for each example, with the doubts from 0 to 255 and not yet rounded.

        Of a long sentence it keeps the part around the most disputed position, and of a volume one slice. ``picture``
        has its channels second, at any size.
        """
        return self._of_sentences(most) if self.labels.ndim == 2 else self._of_pictures(stride, picture)

    def _of_sentences(self, most: int) -> Snapshots:
        labelled = self.labels >= 0
        width = min(self.labels.shape[1], most)
        order = (~labelled).byte().argsort(dim=1, stable=True)
        lengths = labelled.sum(1)
        offsets = (self.doubts.gather(1, order).argmax(1) - width // 2).minimum(lengths - width).clamp_min(0)
        places = order.gather(1, offsets[:, None] + torch.arange(width, device=order.device))
        layout = [0, lengths.clamp_max(width), 1, offsets, 0, lengths]
        return _as_rows(self._map(lambda grid: grid.gather(1, places)), None, places, layout)

    def _of_pictures(self, stride: int, picture: Tensor | None) -> Snapshots:
        visit = self
        slices: Any = 0
        if depth := visit.labels.shape[1:-2].numel() * (visit.labels.ndim > 3):
            rows = torch.arange(len(visit.labels), device=visit.labels.device)
            slices = visit.doubts.flatten(1, -3).pow(8).sum((2, 3)).argmax(1)
            visit = self._map(lambda grid: grid.flatten(1, -3)[rows, slices])
            if picture is not None:
                picture = picture.flatten(2, -3)[rows, :, slices * picture.shape[2:-2].numel() // depth]
        size = visit.labels.shape[1:]
        channels = 0 if picture is None else 3 if picture.shape[1] >= 3 else 1
        if picture is not None:
            picture = F.interpolate(picture[:, :channels].detach(), size).float().flatten(1).nan_to_num()
            low, high = picture.aminmax(dim=1, keepdim=True)
            picture = ((picture - low) * (255 / (high - low).clamp_min(1e-12))).byte()
        return _as_rows(visit, picture, None, [*size, stride, slices, channels, depth])

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Visit":
        return Visit(*map(function, self))


def score_visit(
    probs: Tensor, labels: Tensor, valid: Tensor, shares: Tensor, truth: Tensor | None = None
) -> tuple[Tensor, Visit]:
    """Each example's score, from 0 up, and its positions. ``probs`` has the classes last.

    With ``p`` the probability of a position's label, once half of the labels' imbalance is taken out, the score is
    ``log(1 + Σ (1 - p)⁸)``: the power leaves out the mild doubt along every outline. A position's own doubt is the
    chance of the likeliest other class, as against its label. Where ``truth`` is not negative, it replaces ``probs``.
    """
    probs = balanced(probs, shares)
    if truth is not None:
        certain = as_distribution(truth.clamp_min(0).flatten(), probs.flatten(0, -2)).view_as(probs)
        probs = torch.where((truth >= 0)[..., None], certain, probs)
    label_probs = probs.gather(-1, labels[..., None])[..., 0]
    disputed = ((1 - label_probs) * valid).square().square().square().flatten(1).sum(1)
    if labels.ndim > 2:
        disputed = disputed * _PICTURE / valid.flatten(1).sum(1).clamp_min(1)
    rival, others = probs.scatter_(-1, labels[..., None], -1).max(-1)
    doubts = valid * rival / (rival + label_probs).clamp_min(1e-30)
    return disputed.log1p(), Visit(labels.where(valid, -1), others, doubts)


def _as_rows(visit: Visit, pictures: Tensor | None, places: Tensor | None, layout: list[Any]) -> Snapshots:
    labels, others, doubts = (grid.flatten(1) for grid in visit)
    blank, empty = labels.new_zeros(len(labels)), labels[:, :0]
    pictures, places = (empty if table is None else table for table in (pictures, places))
    layouts = torch.stack([blank + entry for entry in layout], 1)
    return Snapshots(labels + 1, others, 255 * doubts, pictures, places, layouts)
