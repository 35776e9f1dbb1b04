"""Part-dependent noise (Xia et al., NeurIPS 2020): examples as mixtures of parts, and a T for each part."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_ROUNDS = 20
_MAX_ANCHORS = 500


def project_to_simplex(values: Tensor) -> Tensor:
    """The nearest non-negative rows that sum to 1."""
    sums = values.sort(-1, descending=True).values.cumsum(-1)
    counts = torch.arange(1, values.shape[-1] + 1, device=values.device)
    return (values - ((sums - 1) / counts).amax(-1, keepdim=True)).clamp_min(0)


def fit_parts(features: Tensor, count: int, seed: int = 0) -> Tensor:
    """``[count, d]`` parts W that bring ``H @ W`` near the features, with each row of H on the simplex."""
    centre = features.mean(0)
    centred = features - centre
    rows = torch.randperm(max(len(features), count), generator=torch.Generator().manual_seed(seed))[:count]
    parts = centred[rows.to(features.device) % len(features)]
    ridge = 1e-3 * torch.eye(count, dtype=features.dtype, device=features.device)
    weights = None
    for _ in range(_ROUNDS):
        weights = mixture_weights(centred @ parts.T, parts @ parts.T, weights, 15)
        # The ridge leaves a part that nothing uses where it was.
        parts = torch.linalg.solve(weights.T @ weights + ridge, weights.T @ centred + ridge @ parts)
    return parts + centre


def part_products(features: Tensor, parts: Tensor) -> tuple[Tensor, Tensor]:
    """All that :func:`mixture_weights` needs: the features' ``[n, r]`` products with the parts, and the parts' own."""
    # Weights sum to 1, so moving the origin changes nothing but the conditioning.
    centre = parts.mean(0)
    return (features - centre) @ (parts - centre).T, (parts - centre) @ (parts - centre).T


def mixture_weights(products: Tensor, gram: Tensor, start: Tensor | None = None, steps: int = 100) -> Tensor:
    """``[n, r]``: for each example, the h on the simplex that minimises ``|x - h @ W|``."""
    start = torch.full_like(products, 1 / len(gram)) if start is None else start
    return _projected_gradient(lambda weights: weights @ gram - products, gram, start, steps)


def fit_part_matrices(
    probs: Tensor, weights: Tensor, transition: Tensor, shrinkage: float, quantile: float | None = None
) -> Tensor:
    """``[r, C, C]`` matrices P, such that row ``i`` of ``sum(h_k * P_k)`` is near the prediction at class i's anchors.

    Similar anchors leave P underdetermined, so every part starts from ``transition`` and is pulled back to it.
    """
    size, count = weights.shape
    matrices = transition.to(probs).repeat(count, 1, 1)
    for c, predicted in enumerate(probs.argmax(1).bincount(minlength=len(transition)).tolist()):
        if predicted:
            # With ten equal classes these are the paper's quantiles, 0.97 to 0.99.
            share = 0.3 * predicted / size if quantile is None else 1 - quantile
            low, high = (math.ceil((1 - top) * (size - 1)) for top in (share, share / 3))
            ranks = torch.linspace(low, high, min(high - low + 1, _MAX_ANCHORS), dtype=torch.float64).round().long()
            anchors = probs[:, c].argsort(stable=True)[ranks.to(probs.device)]
            matrices[:, c] = _fit_rows(probs[anchors], weights[anchors], matrices[:, c], shrinkage)
    return matrices


def _fit_rows(probs: Tensor, weights: Tensor, start: Tensor, shrinkage: float) -> Tensor:
    ridge = shrinkage * torch.eye(len(start), dtype=start.dtype, device=start.device)
    gram = weights.T @ weights + ridge
    products = weights.T @ probs + ridge @ start
    return _projected_gradient(lambda rows: gram @ rows - products, gram, start, 50)


def _projected_gradient(gradient: Callable[[Tensor], Tensor], hessian: Tensor, start: Tensor, steps: int) -> Tensor:
    """Accelerated projected gradient descent on a quadratic, for rows on the simplex."""
    # The Frobenius norm bounds the largest eigenvalue.
    rate = 1 / hessian.norm().clamp_min(1e-12)
    point = extrapolated = start
    for step in range(steps):
        previous, point = point, project_to_simplex(extrapolated - rate * gradient(extrapolated))
        extrapolated = point + step / (step + 3) * (point - previous)
    return point
