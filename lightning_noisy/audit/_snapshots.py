"""The bounded record that an audit keeps of each sentence or picture, and the positions that are flagged in it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy._checks import NO_LABEL

# The doubt at which a position is flagged. About two in three such words were wrong on Wikigold and BC5CDR.
_FLAGGED = 0.5
# The doubt that a word must reach for its sentence to be flagged, and the core of a region for the region to be.
_SURE = 0.75


class PositionView(NamedTuple):
    """One example as the network saw it at one visit, and so after any crop or flip.

    A sentence has an entry for each labelled position; a very long one, for those around the most disputed. A picture
    has ``[H, W]`` entries, and a volume those of its most disputed slice.

    Attributes:
        labels: The given labels; ``-100`` where a picture has none.
        scores: From 0 to 1; higher is more suspect.
        flagged: The positions worth a second look. In a picture, thin lines along outlines are left out.
        suggested: The likeliest other class where flagged, and the given label elsewhere. Tags that mark spans are
            made valid in the dataset's scheme.
        places: Of a sentence: where each entry stood in its row of the batch, which counts unlabelled tokens too.
        picture: ``[channels, H, W]`` bytes, if the network's input was found.
        stride: The entries are of every so many pixels.
        offset: The labelled positions of a sentence before the first entry, or the number of a volume's slice.
        length: All the labelled positions of a sentence, or the depth of a volume.
    """

    labels: Tensor
    scores: Tensor
    flagged: Tensor
    suggested: Tensor
    places: Tensor | None = None
    picture: Tensor | None = None
    stride: int = 1
    offset: int = 0
    length: int = 0

    @property
    def is_window(self) -> bool:
        """Whether this is only a part of a long sentence."""
        return self.places is not None and len(self.labels) < self.length


class Snapshots(NamedTuple):
    """Tables with a row for each example."""

    labels: Tensor
    others: Tensor
    doubts: Tensor
    pictures: Tensor
    places: Tensor
    layouts: Tensor

    @property
    def seen(self) -> Tensor:
        return self.layouts[:, 1] > 0

    @property
    def num_pictures(self) -> int:
        """0 if these are sentences, whose height is 0."""
        return int(self.layouts[:, 0].count_nonzero())

    @property
    def are_slices(self) -> bool:
        """Only a volume's picture has a slice's number and a depth."""
        return bool(self.num_pictures and self.layouts[:, [3, 5]].any())

    def view(self, row: int, at_least_one: bool = False) -> PositionView:
        height, width, stride, offset, channels, length = self.layouts[row].tolist()
        shape = (height, width) if height else (width,)
        labels, others, doubts = (table[row, : max(height, 1) * width].view(shape) for table in self[:3])
        labels = (labels.long() - 1).where(labels > 0, NO_LABEL)
        scores = doubts / 255
        flagged = _flags(doubts[None])[0]
        if at_least_one and scores.numel() and not flagged.any():
            # The example was flagged for its other visits, or for thin lines. Show where it is most in doubt.
            flagged = (scores >= min(float(scores.max()), _SURE)) & (labels != NO_LABEL)
        picture = self.pictures[row, : channels * height * width].view(channels, *shape) if channels else None
        places = None if height else self.places[row, :width].long()
        suggested = others.long().where(flagged, labels)
        return PositionView(labels, scores, flagged, suggested, places, picture, stride, offset, length)

    def count_flags(self) -> Tensor:
        """For each example, how many flagged positions reach the higher level of doubt."""
        counts = torch.zeros(len(self.layouts), dtype=torch.long)
        shapes, groups = self.layouts[:, :2].unique(dim=0, return_inverse=True)
        for group, (height, width) in enumerate(shapes.tolist()):
            for rows in (groups == group).nonzero()[:, 0].split(256) if width else ():
                doubts = self.doubts[rows, : max(height, 1) * width]
                flagged = _flags(doubts.view(-1, height, width) if height else doubts).flatten(1)
                counts[rows] = (flagged & (doubts >= _SURE * 255)).sum(1)
        return counts


def _flags(doubts: Tensor) -> Tensor:
    """From a batch of doubts as bytes. Of a picture, only regions that hold a square of three by three."""
    flagged = doubts >= _FLAGGED * 255
    if doubts.ndim < 3 or min(doubts.shape[1:]) < 3:
        return flagged
    cores = -F.max_pool2d(-(doubts >= _SURE * 255).float(), 3, 1, 1)
    return flagged & (F.max_pool2d(cores, 3, 1, 1) > 0)
