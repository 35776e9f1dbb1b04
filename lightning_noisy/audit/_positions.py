"""The result of an audit of labels per token or pixel."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy._files import write_csv
from lightning_noisy.audit._queues import spot_check
from lightning_noisy.audit._result import identify
from lightning_noisy.estimation import NoiseEstimate
from lightning_noisy.posterior import Checked

if TYPE_CHECKING:
    import pandas as pd

# The doubt at which a position is flagged. About two in three such words were wrong on Wikigold and BC5CDR.
_FLAGGED = 0.5
# That which a word must reach for its sentence to count, and the core of a region for the region to be flagged.
_SURE = 0.75
_MOST_PICTURES = 0.25


class PositionView(NamedTuple):
    """One example as the network saw it at one visit, and so after any crop or flip.

    A sentence has an entry for each labelled position; a very long one, for those around the most disputed. A picture
    has ``[H, W]`` entries, and a volume those of its most disputed slice.

    Attributes:
        labels: The given labels; ``-100`` where a picture has none.
        scores: From 0 to 1; higher is more suspect.
        flagged: The positions worth a second look. In a picture, thin lines along outlines are left out.
        suggested: The likeliest other class where flagged, and the given label elsewhere.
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
    """The tables of ``parts/_snapshots.py``, with a row for each example."""

    labels: Tensor
    others: Tensor
    doubts: Tensor
    pictures: Tensor
    places: Tensor
    layouts: Tensor

    def view(self, row: int, at_least_one: bool = False) -> PositionView:
        height, width, stride, offset, channels, length = self.layouts[row].tolist()
        shape = (height, width) if height else (width,)
        labels, others, doubts = (own[row, : max(height, 1) * width].view(shape) for own in self[:3])
        labels, scores = (labels.long() - 1).where(labels > 0, NO_LABEL), doubts / 255
        flagged = _flags(doubts[None])[0]
        if at_least_one and scores.numel() and not flagged.any():
            # It is flagged for its other visits, or for lines.
            flagged = (scores >= min(float(scores.max()), _SURE)) & (labels != NO_LABEL)
        picture = self.pictures[row, : channels * height * width].view(channels, *shape) if channels else None
        places = None if height else self.places[row, :width].long()
        suggested = others.long().where(flagged, labels)
        return PositionView(labels, scores, flagged, suggested, places, picture, stride, offset, length)

    def count_flags(self) -> Tensor:
        """Of each example, the sure ones."""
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


@dataclass(kw_only=True, eq=False)
class PositionAudit:
    """Which sentences or pictures to re-check, and where. Every tensor has an entry per example, on the CPU.

    Attributes:
        scores: From 0 to 1; higher is more suspect. An example that was never trained on has 0.
        flagged: The top of the ranking: as many examples as have a disputed word or region. Of pictures, at most a
            quarter while the network still confuses some class.
        noise_rate: The estimated share of the labelled positions that are wrong.
        noise_interval: With verified examples, a 95% confidence interval for it. Without, only a plausible range.
        transition_matrix: ``T[i, j] = P(noisy = j | clean = i)``, over positions.
        background: The class of what is not marked, if one was given or has most of the positions.
        missing_rate: The share of the other classes' positions that are labelled as background.
        num_verified: How many randomly drawn examples the rates were counted on.
        class_names: Shown in place of class numbers.
        ids: Shown beside each position in the dataset, such as file names.
        caveat: A few sentences on how far to trust the rates, unless they were counted.
    """

    scores: Tensor
    flagged: Tensor
    noise_rate: float
    noise_interval: tuple[float, float]
    transition_matrix: Tensor = field(repr=False)
    background: int | None = None
    missing_rate: float | None = None
    num_verified: int = 0
    class_names: Sequence[str] | None = None
    ids: Sequence[str] | None = field(default=None, repr=False)
    caveat: str | None = None
    _snapshots: Snapshots = field(repr=False)
    # The examples whose true labels are known.
    _checked: Tensor = field(repr=False)
    _verified: Sequence[int] = field(default=(), repr=False)
    # The lines of earlier rounds' corrections, and where each example stands in its file, if a run made this audit.
    _decisions: Sequence[Sequence[Any]] = field(default=(), repr=False)
    _positions: Tensor | None = field(default=None, repr=False)

    @property
    def ranking(self) -> Tensor:
        """Dataset positions, most suspect first."""
        return self.scores.argsort(descending=True, stable=True)

    @property
    def seen(self) -> Tensor:
        """Marks the examples that were trained on, and had any label."""
        return self._snapshots.layouts[:, 1] > 0

    def positions(self, row: int) -> PositionView:
        """Where one example is disputed."""
        if not 0 <= (row := int(row)) < len(self.scores):
            raise IndexError(f"There is no example {row}: they are 0 to {len(self.scores) - 1}.")
        return self._snapshots.view(row, bool(self.flagged[row]))

    def sample(self, n: int, seed: int = 0) -> list[int]:
        """Examples to check for ``verified=``, drawn at random from those not yet verified. Check them in order."""
        rows = torch.tensor(list(self._verified), dtype=torch.long)
        verified = Checked(rows, rows, torch.ones_like(rows, dtype=torch.bool))
        order = spot_check(torch.where(self.seen, 0, NO_LABEL), verified, None, seed)
        return order[: check_count(n, "n", 0)].tolist()

    def next_to_review(self, n: int, seed: int = 0) -> list[int]:
        """The most suspect of the unchecked examples, for ``reviewed=``."""
        order = self.ranking
        return order[(self.seen & ~self._checked)[order]][: check_count(n, "n", 0)].tolist()

    def to_frame(self) -> pd.DataFrame:
        """A row per example, most suspect first, with the columns of :meth:`to_csv`."""
        import pandas as pd

        return pd.DataFrame(self._columns(self.ranking))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write ``index,id,score,flagged,where``, most suspect first. ``where`` describes the flagged positions."""
        write_csv(path, map(self._columns, self.ranking.split(1 << 16)), score="{:.7g}")

    def to_html(
        self,
        path: str | os.PathLike[str],
        *,
        show: Callable[[int], Any] | None = None,
        title: str = "Label audit",
        facts: Mapping[str, str] | None = None,
        top: int = 200,
        notes: Sequence[str] = (),
    ) -> None:
        """Write a report as one offline file, in which a reviewer can decide about each example.

        Args:
            path: Where to write it.
            show: From a dataset position to a sentence's words, one for each labelled position or for each token; or
                to its picture, if the small one that was kept is not enough.
            title: The heading.
            facts: More headline figures, by name.
            top: How many suspects to list. The spot check has as many, up to 100.
            notes: Sentences to print, such as what was read.
        """
        from lightning_noisy.audit._position_report import write_position_report

        write_position_report(path, self, show, title, facts, check_count(top, "top", 0), notes)

    def _name(self, label: int) -> str:
        return str(label if self.class_names is None else self.class_names[label])

    def _columns(self, rows: Tensor) -> dict[str, list[Any]]:
        flagged = self.flagged[rows].tolist()
        where = [self._describe(row) if own else "" for row, own in zip(rows.tolist(), flagged, strict=True)]
        columns = {"score": self.scores[rows].tolist(), "flagged": flagged, "where": where}
        return identify(rows, self._positions, self.ids) | columns

    def _describe(self, row: int) -> str:
        view = self.positions(row)
        given, suggested = view.labels[view.flagged], view.suggested[view.flagged]
        if view.places is not None:
            words = zip(
                (view.flagged.nonzero()[:, 0] + view.offset).tolist(), given.tolist(), suggested.tolist(), strict=True
            )
            return "; ".join(f"word {place}: {self._name(old)} to {self._name(new)}" for place, old, new in words)
        pairs, counts = torch.stack([given, suggested], 1).unique(dim=0, return_counts=True)
        return "; ".join(
            f"{self._name(int(pairs[i, 0]))} to {self._name(int(pairs[i, 1]))}: {counts[i] / view.labels.numel():.1%}"
            for i in counts.argsort(descending=True, stable=True)[:3]
        )


def audit_positions(
    scores: Tensor, verdicts: Tensor, snapshots: Snapshots, estimate: NoiseEstimate, is_sure: bool = False
) -> PositionAudit:
    """``scores`` are unbounded. ``verdicts`` are 1 for a checked example that is right, and 2 for one that is not."""
    scores = (scores / (1 + scores)).where(verdicts == 0, verdicts - 1.0)
    flagged, count = torch.zeros(len(scores), dtype=torch.bool), int((snapshots.count_flags() > 0).sum())
    # A network that confuses classes gets some region of nearly every picture wrong, so there the count says little.
    if not is_sure and (pictures := int((snapshots.layouts[:, 0] > 0).sum())):
        count = min(count, math.ceil(_MOST_PICTURES * pictures))
    count = max(count, int((verdicts == 2).sum()))
    flagged[scores.argsort(descending=True, stable=True)[:count]] = True
    return PositionAudit(
        scores=scores,
        flagged=flagged & (scores > 0),
        noise_rate=estimate.rate,
        noise_interval=estimate.interval,
        transition_matrix=estimate.transition,
        caveat=estimate.caveat,
        _snapshots=snapshots,
        _checked=verdicts > 0,
    )
