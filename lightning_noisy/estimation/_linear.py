"""Logistic regression on soft targets, with its penalty chosen by cross-validation."""

import torch
from torch import Tensor

from lightning_noisy.estimation._sampling import shuffled

# The squared length of a typical row is the number of features, each of variance 1.
_PENALTIES = (3e3, 3e2, 3e1, 3e0, 3e-1, 3e-2)
_ITERATIONS = 60
# With this many rows, one fold is enough to choose by.
_FOLDS, _MANY_ROWS = 5, 2500


def folds_of(size: int) -> Tensor:
    """``[folds, n]``: the rows that each leaves out."""
    return shuffled(size) % _FOLDS == torch.arange(_FOLDS if size < _MANY_ROWS else 1)[:, None]


def fit_logistic(points: Tensor, targets: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
    """``[features + 1, groups * K]`` weights, the biases last, and the probabilities of the rows left out of folds.

    ``points`` are centred and of about unit variance. ``targets`` are ``[n, groups, K]`` probabilities, and all 0
    where there is no label.
    """
    points = torch.cat([points, torch.ones(len(points), 1)], 1)
    left_out = folds.any(0)
    weights = torch.zeros(len(folds), points.shape[1], targets[0].numel())
    best = None
    for penalty in _PENALTIES:
        weights = _minimise(weights, points, targets, ~folds, penalty)
        probs = (_probabilities(weights, points, targets) * folds[..., None, None]).sum(0)
        # Brier's score, which a few wrong labels cannot dominate.
        error = float(((probs - targets).square().sum(2) * targets.sum(2))[left_out].sum())
        if best is not None and error > best[0]:
            break
        best = error, penalty, weights, probs
    assert best is not None
    return _minimise(best[2].mean(0, keepdim=True), points, targets, torch.ones_like(folds[:1]), best[1])[0], best[3]


def _probabilities(weights: Tensor, points: Tensor, targets: Tensor) -> Tensor:
    return (points @ weights).unflatten(2, targets.shape[1:]).softmax(3)


def _minimise(start: Tensor, points: Tensor, targets: Tensor, used: Tensor, penalty: float) -> Tensor:
    """Each fold's weights, all at once, since their costs add up."""
    weights = start.clone()
    mass = used[..., None, None] * targets.sum(2, keepdim=True)
    wanted = used[..., None, None] * targets
    decay = torch.full((points.shape[1], 1), penalty)
    decay[-1] = 1e-2
    optimizer = torch.optim.LBFGS(
        [weights],
        max_iter=_ITERATIONS,
        history_size=10,
        line_search_fn="strong_wolfe",
        tolerance_grad=1e-4,
        tolerance_change=1e-6,
    )

    @torch.no_grad()
    def cost() -> Tensor:
        logs = (points @ weights).unflatten(2, targets.shape[1:]).log_softmax(3)
        weights.grad = (points.T @ (logs.exp() * mass - wanted).flatten(2) + decay * weights) / len(points)
        return ((decay * weights.square()).sum() / 2 - (logs * wanted).sum()) / len(points)

    optimizer.step(cost)
    return weights
