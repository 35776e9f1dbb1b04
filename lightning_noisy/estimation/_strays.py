"""How unlike every class each row is."""

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from lightning_noisy.estimation._neighbours import distances_between
from lightning_noisy.estimation._sampling import shuffled

#: A row's distance from a class is that from this share of its rows, the nearest. A few strays cannot fill it.
NEAREST_SHARE = 0.3
#: How many standard deviations beyond the usual a stray is: in its direction, or in its place, which has longer tails.
BY_ANGLE, BY_DISTANCE = 2.9, 4.0
# One row in a hundred is beyond this by chance.
_LOWEST_CUT = 2.33
# The quantiles that give that deviation; the least one, of a logarithm; and the fewest rows that can show it.
_QUANTILES, _LEAST_DEVIATION, _LEAST_ROWS = (0.35, 0.8), 0.005, 20
# These only bound the cost: the rows that stand for the classes, in all and at least for each; and the distances that
# are taken, in all and at a time.
_REFERENCES, _PER_CLASS, _ALL_VALUES, _CHUNK_VALUES = (256, 1024), 8, 1 << 22, 1 << 20


def stray_scores(points: Tensor, origin: Tensor | None, labels: Tensor) -> Tensor:
    """From 0 to 1, and above 0.5 for a stray. The rows are distinct, and a negative label is none.

    A row is compared with every class, so a wrong label does not make it a stray.
    """
    if int((labels >= 0).sum()) < _LEAST_ROWS:
        return points.new_zeros(len(points))
    excess = _deviations(points, labels) - BY_DISTANCE
    if origin is not None:
        excess = excess.maximum(_beyond_cut(_deviations(normalize(points - origin), labels)))
    return excess.sigmoid()


def _beyond_cut(deviations: Tensor) -> Tensor:
    """Where the tail is clearly overfull, the cut comes down to where half of the rows are too many."""
    ordered = deviations.sort(descending=True).values
    expected = len(ordered) * torch.special.ndtr(-ordered)
    gains = torch.arange(1, len(ordered) + 1) - 2 * expected
    best = int(gains.argmax())
    cut = float(ordered[best : best + 2].mean()) if gains[best] > 2 * expected[best].sqrt() + 1 else BY_ANGLE
    return deviations - min(max(cut, _LOWEST_CUT), BY_ANGLE)


def _deviations(points: Tensor, labels: Tensor) -> Tensor:
    """Each row's log distance from its nearest class, as a robust standard score."""
    references = _references(labels, shuffled(len(labels)))
    rows = references[references >= 0]
    # A class is known by those of its rows that are nearest to it, since wrong labels may outnumber a rare class.
    nearest = _from_classes(points, rows, references)[1]
    if len(confirmed := rows[labels[references[nearest, 0]] == labels[rows]]) >= _LEAST_ROWS:
        references = _references(labels, confirmed)
    distances, nearest = _from_classes(points, torch.arange(len(points)), references)
    logs = distances.clamp(1e-12, 1e12).log()
    # Half of a class's own looseness is allowed for. All of it would hide the strays that gather near one class.
    logs -= logs.median()
    logs -= (nearest.bincount(logs) / (nearest.bincount() + _PER_CLASS))[nearest] / 2
    levels = logs.new_tensor(_QUANTILES)
    low, high = logs.sort().values[(levels * len(logs)).long()]
    normal = torch.special.ndtri(levels)
    return normal[0] + (logs - low) / ((high - low) / (normal[1] - normal[0])).clamp_min(_LEAST_DEVIATION)


def _references(labels: Tensor, rows: Tensor) -> Tensor:
    """``[classes, m]``: the first of these rows that have each label, padded with -1."""
    rows = rows[labels[rows] >= 0]
    rows = rows[labels[rows].argsort(stable=True)]
    counts = labels[rows].unique(return_counts=True)[1].tolist()
    total = min(max(_ALL_VALUES // len(labels), _REFERENCES[0]), _REFERENCES[1])
    most = max(total // len(counts), _PER_CLASS)
    return pad_sequence([some[:most] for some in rows.split(counts)], batch_first=True, padding_value=-1)


def _from_classes(points: Tensor, rows: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
    """The distance of these rows from their nearest class, and its place among the references."""
    counts = (NEAREST_SHARE * (references >= 0).sum(1)).ceil().long()
    keys = points[references.flatten()]
    found = []
    for some in rows.split(max(_CHUNK_VALUES // len(keys), 1)):
        distances = distances_between(points[some], keys).view(len(some), *references.shape)
        distances.masked_fill_((references < 0) | (references == some[:, None, None]), torch.inf)
        sums = distances.topk(int(counts.max()), largest=False).values.cumsum(2)
        found.append((sums[:, torch.arange(len(counts)), counts - 1] / counts).min(1))
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])
