"""Class probabilities from features, which no row's own label reaches: its neighbours' votes, and a Gaussian model.

The Gaussian classes share one covariance, over the features or a kernel of them. Each of five folds is scored by a
model of the other four. That model is refitted a few times on its own rows' posteriors, for as long as the folds'
predictions go on agreeing with more of their labels.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_noisy.estimation import TopPredictions, read_rows, shuffled
from lightning_noisy.posterior._candidates import FLOOR, Candidates, log_probabilities
from lightning_noisy.posterior._copies import shared, stand_ins
from lightning_noisy.posterior._evidence import NETWORK_ANCHORS, Evidence
from lightning_noisy.posterior._posterior import fit_noise
from lightning_noisy.posterior._votes import neighbours_of

_FOLDS, _ROUNDS, _NEAREST = 5, 8, 10
# Tried in turn: the share of the covariance that is replaced by a sphere.
_SHRINKAGES = (0.03, 0.2, 0.6, 0.95)
# These only bound the cost.
_WIDTH, _SAMPLE, _NOISE_SAMPLE = 384, 8192, 3072
MOST_FEATURES, _MOST_PROBABILITIES, _MOST_ROWS = 1 << 26, 1 << 22, 1 << 16


def can_probe(rows: int, width: int, num_classes: int) -> bool:
    """Whether every fold has examples to learn from, and the work fits in a few hundred megabytes."""
    fits = 0 < rows * width <= MOST_FEATURES and rows * num_classes <= _MOST_PROBABILITIES
    return fits and rows >= 2 * _FOLDS * num_classes


def rows_to_fit(rows: int, num_classes: int) -> int:
    """How many rows :func:`probe_any_size` learns from; 0 if that is too few for so many classes."""
    count = min(rows, _MOST_ROWS, _MOST_PROBABILITIES // num_classes)
    return count if count >= 2 * _FOLDS * num_classes else 0


class _Round(NamedTuple):
    agreement: int
    held_out: Tensor
    within: Tensor


def probe(views: Sequence[Tensor], labels: Tensor, num_classes: int) -> TopPredictions:
    """From the best of several ``[n, d]`` descriptions of the rows."""
    # Shuffled, so that the first rows are a random sample and folds can go by position.
    order = shuffled(len(labels))
    labels = labels[order]
    given = one_hot(labels, num_classes).float().T.expand(_FOLDS, -1, -1)
    found = (
        (*_refined(_whitened(space, given, labels), given, labels), points)
        for points in (scaled(view[order].float()) for view in views)
        for space in (points, _through_kernel(points))
    )
    _, gaussian, points = max(found, key=lambda result: result[0])
    return _with_neighbours(gaussian, points, labels).rows(order.argsort())


#: In place of :func:`probe`: from the descriptions of some rows, those rows and their labels.
OtherProbe = Callable[[list[Tensor], Tensor, Tensor], TopPredictions]


def probe_any_size(
    views: list[Tensor], rows: Tensor, labels: Tensor, num_classes: int, other: OtherProbe | None = None
) -> TopPredictions:
    """A large dataset is probed on a sample. A regression on that probe's scores then scores the other rows."""
    fit = other or (lambda views, _, labels: probe(views, labels, num_classes))
    if (count := rows_to_fit(len(rows), num_classes)) == len(rows):
        return fit(views, rows, labels)
    order = shuffled(len(rows))
    sample = order[:count]
    first = order[:_SAMPLE]
    parts = [fit([view[sample] for view in views], rows[sample], labels[sample])]

    def described(some: Tensor) -> Tensor:
        """The scaling and the kernel go by the first rows, so every chunk begins with the same ones."""
        points = scaled(torch.cat([view[torch.cat([first, some])].float() for view in views], 1))
        spaces = (space / space[: len(first)].std() for space in (points, _through_kernel(points)))
        return torch.cat([*spaces, torch.ones(len(points), 1)], 1)[len(first) :].nan_to_num_()

    known = described(sample)
    moments = (known.T @ known).double() + torch.eye(known.shape[1])
    slopes = torch.linalg.solve(moments, (known.T @ log_probabilities(parts[0], num_classes)).double()).float()
    for some in order[count:].split(count):
        parts.append(TopPredictions.from_dense((described(some) @ slopes).softmax(1), labels[some]))
    return TopPredictions.cat(parts).rows(order.argsort())


def probe_of_rows(
    features: Any,
    labels: Tensor,
    seen: Tensor,
    num_classes: int,
    other: OtherProbe | None = None,
    duplicates: Tensor | None = None,
) -> TopPredictions | None:
    """Of the ``seen`` rows of any matrix, and all 0 for the others; ``None`` if there can be no probe.

    One row of each group of ``duplicates`` is probed, and the others share its prediction.
    """
    rows, places = stand_ins(duplicates, labels.where(seen, -1))[seen].unique(return_inverse=True)
    if not can_probe(len(rows), features.shape[1], num_classes):
        return None
    views = [read_rows(features, rows).cpu()]
    given = labels[rows].long()
    top = probe(views, given, num_classes) if other is None else other(views, rows, given)
    return shared(top, places, labels[seen], num_classes).placed_at(seen.nonzero()[:, 0], len(seen))


def gaussian_scores(points: Tensor, beliefs: Tensor) -> Iterator[Tensor]:
    """``[n, C]`` scores of shuffled rows by several models, each fitted to the other folds' ``[n, C]`` beliefs."""
    for space in (points, _through_kernel(points)):
        vectors, scales = _whitening(space, _SHRINKAGES[1::2])
        space = space @ vectors
        for scale in scales:
            yield _round(space * scale, beliefs.T.expand(_FOLDS, -1, -1), beliefs.argmax(1)).held_out


def _with_neighbours(gaussian: Tensor, points: Tensor, labels: Tensor) -> TopPredictions:
    """Joined by the neighbours' votes, and smoothed over the nearest rows unless that agrees with fewer labels."""
    count = gaussian.shape[1]
    votes = torch.empty_like(gaussian)
    around = torch.empty_like(gaussian)
    for some in neighbours_of(points, labels, torch.arange(len(labels)), count, None, _SAMPLE):
        votes[some.rows], around[some.rows] = some.votes(labels, count), gaussian[some.nearest[:, :_NEAREST]].mean(1)
    both = Evidence(TopPredictions.from_dense(gaussian, labels), TopPredictions.from_dense(votes, labels), count)
    noise = both.fit(torch.ones(len(labels), dtype=torch.bool))
    logits = noise.weights[0] * (gaussian + FLOOR).log() + noise.weights[1] * votes.log() + noise.bias
    best = max(
        logits.lerp((around + 1e-4).log(), 0.5), logits, key=lambda tried: int((tried.argmax(1) == labels).sum())
    )
    return TopPredictions.from_dense(best.softmax(1), labels)


def scaled(points: Tensor) -> Tensor:
    spread, mean = torch.std_mean(points[:_SAMPLE], 0)
    # Columns on a large scale are brought down, and those that hardly vary are not blown up.
    points.sub_(mean).div_(spread + spread[spread > 0].median().nan_to_num(1.0))
    if points.shape[1] > _WIDTH:
        sample = points[: _SAMPLE // 2]
        points = points @ torch.linalg.qr(sample.T @ (sample @ sample[:_WIDTH].T)).Q
    return points


def _through_kernel(points: Tensor) -> Tensor:
    """Nyström's features of a Gaussian kernel."""
    count = min(_WIDTH, len(points) // 2)
    squares = points.square().sum(1)
    distances = (points @ points[:count].T).mul_(-2).add_(squares[:, None]).add_(squares[:count]).clamp_min_(0)
    kernel = distances.mul_(-2 / distances[:_SAMPLE].mean().clamp_min(1e-30)).exp_()
    values, vectors = torch.linalg.eigh(kernel[:count].double())
    kernel = kernel @ (vectors / (values.clamp_min(0) + 1e-4).sqrt()).float()
    return kernel.sub_(kernel[:_SAMPLE].mean(0))


def _whitened(points: Tensor, given: Tensor, labels: Tensor) -> Tensor:
    """Whitened by the shrunk covariance of all rows, which uses no label. The shrinkage is that which agrees best."""
    vectors, scales = _whitening(points, _SHRINKAGES)
    sample = points[:_SAMPLE] @ vectors
    best = max(scales, key=lambda scale: _round(sample * scale, given[..., :_SAMPLE], labels[:_SAMPLE]).agreement)
    return points @ (vectors * best)


def _whitening(points: Tensor, shrinkages: Sequence[float]) -> tuple[Tensor, list[Tensor]]:
    sample = points[:_SAMPLE]
    values, vectors = torch.linalg.eigh((sample.T @ sample).double() / len(sample))
    values = values.clamp_min(0).float()
    return vectors.float(), [((1 - share) * values + share * values.mean() + 1e-20).rsqrt() for share in shrinkages]


def _refined(points: Tensor, beliefs: Tensor, labels: Tensor) -> tuple[int, Tensor]:
    """The most labels that a round agreed with, and its calibrated probabilities."""
    count = beliefs.shape[1]
    best = -1
    probs = torch.empty(0)
    waited = 0
    for _ in range(_ROUNDS):
        agreement, held_out, within = _round(points, beliefs, labels)
        waited = 0 if agreement > best else waited + 1
        if waited == 2:
            break
        # Gaussians are far too sure in many dimensions, and probabilities of 0 would lose their order.
        scale = 1 / (held_out.amax(1) - held_out.mean(1)).mean().clamp_min(1e-6)
        rows = slice(max(_NOISE_SAMPLE, 50 * count))
        top = TopPredictions.from_dense((held_out[rows] * scale).softmax(1), labels[rows])
        noise = fit_noise(Candidates.of(top, None, count, torch.float64), count, NETWORK_ANCHORS)
        scale = scale * noise.weights[0].clamp_min(1e-2)
        if not waited:
            best = agreement
            probs = (held_out * scale + noise.bias).softmax(1)
        beliefs = within.mul_(scale).add_(noise.bias[:, None] + noise.likelihoods(labels).T.log()).softmax(1)
    return best, probs


def _round(points: Tensor, beliefs: Tensor, labels: Tensor) -> _Round:
    """From ``[folds, C, n]`` beliefs: ``[n, C]`` scores by each row's fold, and every fold's scores of every row."""
    size, count = len(points), beliefs.shape[1]
    rows = torch.arange(size)
    beliefs = beliefs * (rows % _FOLDS != torch.arange(_FOLDS)[:, None])[:, None]
    # One example at the centre joins each class.
    mass = beliefs.sum(2, keepdim=True) + 1
    shares, means = mass / mass.sum(1, keepdim=True), beliefs @ points / mass
    # Each row is taken out of the means that score it.
    products = (means @ points.T * mass - beliefs * points.square().sum(1)) / (mass - beliefs)
    # The covariance within classes is the identity less that between them, and is inverted in C dimensions.
    gram = means @ means.mT
    root = shares.sqrt()
    values, vectors = torch.linalg.eigh((root * gram * root.mT).double())
    inverse = (vectors / (1 - values.clamp(0, 0.98))[:, None] @ vectors.mT).float() * root.mT / root
    within = inverse @ products + (shares.log() - (inverse @ gram).diagonal(0, 1, 2)[..., None] / 2)
    held_out = within[rows % _FOLDS, :, rows].view(size, count)
    return _Round(int((held_out.argmax(1) == labels).sum()), held_out, within)
