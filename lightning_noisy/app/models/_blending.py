"""Fitting classical models beside a network, and weighing them all by labels that they did not train on.

On a table no one kind of model is reliably best: a forest where a few columns or thresholds decide, a linear model
where rows are few. The three classical models are weighed against each other out of fold, and their mixture against
the network on its validation rows.
"""

import itertools
import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_noisy.app.models._blend import FLOOR, Blend, grouped, sharpened, through
from lightning_noisy.estimation import fit_logistic, folds_of

# Noisy labels favour whichever model copies their mistakes, and more of them only make that surer. So they count as
# this many at most: a slight lead then leaves the shares near even, and a plain one still decides.
_MOST_EVIDENCE = 200
# With this many rows, T is trusted enough to undo half of it.
_HALF_TRUSTED = 2000
_SHRINKAGES = (0.01, 0.1, 0.3, 0.6, 0.9)
_TREES = 100
# The mixing weights are multiples of one over this.
_GRID = 20
# A feature that is at its minimum in over this share of the rows is taken for a rare category.
_RARE = 0.95
# These only bound the cost, and the forest's size in a checkpoint.
_TREE_WORK, _MOST_RARE, _LEAF_VALUES = 100_000, 100, 1 << 21


class Examples(NamedTuple):
    """``[n, features]`` standardised inputs, and their ``[n]`` or ``[n, labels]`` labels."""

    points: Tensor
    labels: Tensor


class Blending(NamedTuple):
    """What was fitted.

    Attributes:
        blend: The mixture.
        forest: ``[n, groups, K]``: its probabilities for the training rows, by the trees that did not draw the row.
        needs_forest: Whether that is clearly more accurate than all other members.
    """

    blend: Blend
    forest: Tensor
    needs_forest: bool


def fit_blend(train: Examples, validation: Examples, logits: Tensor, transition: Tensor, seed: int) -> Blending:
    """``logits`` are the network's for the validation rows, and ``transition`` is the noise that it corrects for."""
    groups, width = transition.shape[:2]
    targets, held_targets = _targets(train.labels, width), _targets(validation.labels, width)
    folds = folds_of(len(targets))
    logistic, by_logistic = fit_logistic(train.points, targets, folds)
    discriminant, by_discriminant = _fit_discriminant(train.points, targets, folds)
    forest, by_forest = _fit_forest(train.points, targets, seed)
    rows = folds.any(0)
    members, wanted = torch.stack([by_logistic, by_discriminant, by_forest])[:, rows], targets[rows]
    identity = torch.eye(width).expand_as(transition)
    powers = torch.stack([_sharpness(probs, wanted, identity) for probs in members])
    shares = _shares(sharpened(members, powers[:, None, None, None]), wanted)

    network = grouped(logits, groups).softmax(2)
    power = _sharpness(network, held_targets, transition)
    tensors = forest | {"linear": torch.stack([logistic, discriminant]), "transition": transition}
    tensors |= {"sharpness": torch.cat([power[None], powers]), "correction": identity.clone()}
    classical = Blend(tensors | {"shares": torch.cat([torch.zeros(1), shares])})
    rivals = (
        through(sharpened(network, power), transition),
        grouped(classical(validation.points, logits), groups).softmax(2),
    )
    network_share, classical_share = _shares(torch.stack(rivals), held_targets, last_counts=2)
    undone = identity.lerp(transition, len(targets) / (len(targets) + _HALF_TRUSTED))
    tensors["shares"] = torch.cat([network_share[None], classical_share * shares])
    tensors["correction"] = torch.linalg.pinv(undone, atol=0.02)
    if groups > 1:
        tensors["correction"][..., 1] *= _odds_for_enough_labels(Blend(tensors)(validation.points, logits))
    leads = [_lead(members[2], other, wanted) for other in members[:2]] + [_lead(*rivals[::-1], held_targets)]
    return Blending(Blend(tensors), by_forest, min(leads) > 2)


def _odds_for_enough_labels(logits: Tensor) -> Tensor:
    """The factor on the odds at which as many labels are predicted as are expected. A cut at one half gives too few."""
    ordered = logits.flatten().sort(descending=True).values
    return (-ordered[min(int(ordered.sigmoid().sum()), len(ordered) - 1)]).clamp(0, 1.5).exp()


def _targets(labels: Tensor, width: int) -> Tensor:
    labels = labels.long().view(len(labels), -1)
    return one_hot(labels.clamp_min(0), width).float() * (labels >= 0)[..., None]


def _log_likelihood(chances: Tensor, targets: Tensor) -> Tensor:
    """From each label's ``[..., n, groups]`` probability, scaled down to at most ``_MOST_EVIDENCE`` labels."""
    known = targets.sum(2)
    return ((chances + FLOOR).log() * known).sum((-2, -1)) * min(1, _MOST_EVIDENCE / max(float(known.sum()), 1))


def _sharpness(probs: Tensor, targets: Tensor, transition: Tensor) -> Tensor:
    """The power that calibrates the probabilities: its logarithm's posterior mean, under a standard normal prior."""
    logs = torch.linspace(-2, 1.5, 15)
    chances = torch.stack([(through(sharpened(probs, log.exp()), transition) * targets).sum(2) for log in logs])
    return ((_log_likelihood(chances, targets) - logs**2 / 2).softmax(0) @ logs).exp()


def _shares(members: Tensor, targets: Tensor, last_counts: int = 1) -> Tensor:
    """The posterior mean of the mixing weights, under a Dirichlet prior of ones, with ``last_counts`` for the last."""
    points = (point for point in itertools.product(range(_GRID + 1), repeat=len(members)) if sum(point) == _GRID)
    grid = torch.tensor(list(points)) / _GRID
    chances = (members * targets).sum(3)
    fits = torch.stack([_log_likelihood(torch.tensordot(shares, chances, 1), targets) for shares in grid])
    return (fits + (last_counts - 1) * (grid[:, -1] + 0.5 / _GRID).log()).softmax(0) @ grid


def _lead(first: Tensor, second: Tensor, targets: Tensor) -> float:
    """By how many standard errors the first is more accurate than the second, as in McNemar's test."""
    hits = [targets.gather(2, probs.argmax(2, keepdim=True)) for probs in (first, second)]
    return float((hits[0] - hits[1]).sum() / ((hits[0] - hits[1]).abs().sum() + 1).sqrt())


def _fit_discriminant(points: Tensor, targets: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
    """As :func:`fit_logistic`: Gaussian classes with one covariance, which is shrunk towards its diagonal."""

    def fit(points: Tensor, targets: Tensor, shrinkages: Tensor) -> Tensor:
        points, targets = points.double(), targets.double()
        moments = None if len(points) < points.shape[1] else points.T @ points
        columns = []
        for group in targets.unbind(1):
            counts = group.sum(0) + 1e-3
            known = group.sum(1) > 0
            means = points.T @ group / counts
            if moments is None:
                residuals = (points - group @ means.T)[known] / counts.sum().sqrt()
                weights = _solve_by_rows(residuals, means, shrinkages.tolist())
            else:
                within = (moments - points[~known].T @ points[~known] - means * counts @ means.T) / counts.sum()
                diagonal = _spreads(within.diagonal()).diag()
                weights = torch.stack(
                    [torch.linalg.solve(within.lerp(diagonal, s), means) for s in shrinkages.tolist()]
                )
            biases = (counts / counts.sum()).log() - (weights * means).sum(1, keepdim=True) / 2
            columns.append(torch.cat([weights, biases], 1))
        return torch.cat(columns, 2).float()

    shrinkages = torch.tensor(_SHRINKAGES)
    probs = torch.zeros(len(shrinkages), *targets.shape)
    for left_out in folds:
        weights = fit(points[~left_out], targets[~left_out], shrinkages)
        scores = points[left_out] @ weights[:, :-1] + weights[:, -1:]
        probs[:, left_out] = scores.unflatten(2, targets.shape[1:]).softmax(3)
    # Compare the shrinkages after calibration, since Gaussian classes are overconfident.
    rows = folds.any(0)
    wanted = targets[rows]
    identity = torch.eye(targets.shape[2])[None]
    calibrated = (sharpened(candidate, _sharpness(candidate, wanted, identity)) for candidate in probs[:, rows])
    best = int(torch.stack([_log_likelihood((candidate * wanted).sum(2), wanted) for candidate in calibrated]).argmax())
    return fit(points, targets, shrinkages[best, None])[0], probs[best]


def _spreads(variances: Tensor) -> Tensor:
    return variances + 1e-3 * variances.mean() + 1e-9


def _solve_by_rows(residuals: Tensor, means: Tensor, shrinkages: list[float]) -> Tensor:
    """Each shrunk covariance's inverse times the means, by Woodbury's identity: an equation a row, not a feature."""
    spreads = _spreads(residuals.square().sum(0))
    scaled = residuals / spreads
    gram, identity = scaled @ residuals.T, torch.eye(len(residuals), dtype=residuals.dtype)
    solved = (torch.linalg.solve(gram + s / (1 - s) * identity, scaled @ means) for s in shrinkages)
    return torch.stack([(means / spreads[:, None] - scaled.T @ x) / s for x, s in zip(solved, shrinkages, strict=True)])


def _fit_forest(points: Tensor, targets: Tensor, seed: int) -> tuple[dict[str, Tensor], Tensor]:
    """Its tensors in a :class:`Blend`, and its probabilities out of bag. Its squared error is Gini's impurity."""
    from sklearn.ensemble import RandomForestRegressor

    size, features = points.shape
    known = targets.sum(2, keepdim=True)
    filled = (targets + (1 - known) * targets.sum(0) / known.sum(0).clamp_min(1)).flatten(1)
    # A rare category can seldom split a node, and must not use up the features that it tries.
    rare = int(((points == points.amin(0)).float().mean(0) > _RARE).sum())
    tried = min(int(math.sqrt(features)) + min(rare // 3, _MOST_RARE), features)
    work = max(math.sqrt(features), tried / 3) * math.sqrt(max(filled.shape[1] / 4, 1))
    forest = RandomForestRegressor(
        _TREES,
        min_samples_leaf=2,
        max_features=tried,
        max_samples=min(size, math.ceil(_TREE_WORK / work)),
        max_leaf_nodes=max(_LEAF_VALUES // (2 * _TREES * filled.shape[1]), 32),
        oob_score=True,
        random_state=seed,
        n_jobs=torch.get_num_threads(),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some inputs do not have OOB")
        trees = [estimator.tree_ for estimator in forest.fit(points.numpy(), filled.numpy()).estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    branches = np.concatenate([np.stack([tree.children_left, tree.children_right], 1) for tree in trees])
    nodes = np.arange(len(branches))
    starts = np.repeat(roots, [tree.node_count for tree in trees])
    tensors = {
        "roots": torch.tensor(roots).int(),
        "feature": torch.tensor(np.concatenate([tree.feature for tree in trees])).clamp_min(0).int(),
        "threshold": torch.tensor(np.concatenate([tree.threshold for tree in trees])).float(),
        "branches": torch.tensor(np.where(branches < 0, nodes[:, None], branches + starts[:, None])).int(),
        "leaves": torch.tensor(np.concatenate([tree.value[..., 0] for tree in trees])).half(),
        "levels": torch.zeros(max(tree.max_depth for tree in trees), dtype=torch.uint8),
    }
    return tensors, torch.tensor(forest.oob_prediction_).float().view_as(targets)
