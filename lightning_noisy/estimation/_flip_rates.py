"""The two flip rates of yes-or-no labels, from the scores of examples that the model was not trained on.

Going up the ranking, the share of positive labels climbs from ``negative_rate`` to ``1 - positive_rate``.
A logistic curve is fitted between each candidate pair of plateaus, and the pairs are averaged by how well
they fit. Only the order of the scores matters, so the model may be trained with any loss.
"""

import math

import torch
from torch import Tensor

BINS = 256
_GROUPS = 14
_MIN_SIGNAL = 0.04
# How far a label's rates may lie from those that the labels share.
_SPREADS = (0.04, 0.08, 0.16)
_CHUNK = 64


def count_scores(scores: Tensor, positive: Tensor, counted: Tensor) -> Tensor:
    """From ``[B, q]`` scores, labels and a mask: ``[q, BINS, 2]`` counts of negative and positive labels."""
    counted = counted & scores.isfinite()
    bins = ((scores.detach().nan_to_num() * 4).asinh() * (BINS / 12) + BINS / 2).clamp(0, BINS - 1).long()
    counts = torch.zeros(scores.shape[1], 2 * BINS, dtype=torch.int32, device=scores.device)
    return counts.scatter_add_(1, (2 * bins + positive).T, counted.T.int()).view(-1, BINS, 2)


def count_true_ones(ones: Tensor, observed: Tensor, positive_rate: Tensor, negative_rate: Tensor) -> Tensor:
    """How many of the ``observed`` labels are truly 1, if ``ones`` of them read 1. It is unbiased, so not clamped."""
    return (ones - negative_rate * observed) / (1 - positive_rate - negative_rate)


def estimate_flip_rates(counts: Tensor, known: Tensor, *, equal: bool, per_label: bool) -> tuple[Tensor, float]:
    """Return the ``[2, q]`` positive and negative rates, and the mean log-likelihood of the labels.

    Args:
        counts: Summed from :func:`count_scores`.
        known: ``[2, q]`` rates, with a row of NaN where a rate is to be estimated.
        equal: Whether a label's two rates are the same.
        per_label: Whether labels may differ. Their rates are still shrunk towards a shared pair.
    """
    counts, known = counts.cpu().float(), known.cpu().float()
    free = known[:, 0].isnan()
    grid = _candidates(free, equal)
    centres, counts = _group_by_rank(counts)
    candidates = torch.where(free[:, None, None], grid.T[:, None], known[:, :, None])
    fits = torch.cat(list(map(_best_fit, centres.split(_CHUNK), counts.split(_CHUNK), candidates.split(_CHUNK, 1))))
    fits = fits.double()
    best = fits.amax(1, keepdim=True)
    # The curve is misspecified, so temper the likelihood to keep the posterior wider than the grid's cells.
    tempering = (1000 / counts.sum(1).amin(1, keepdim=True)).clamp_max(1)
    spreads = _SPREADS if per_label and len(fits) > 1 else ()
    rates = _posterior_mean((fits - best) * tempering, grid.double(), _log_prior(grid, equal), spreads)
    rates = torch.where(free[:, None], rates.T.float(), known)
    max_sum = (1 - known.nan_to_num().sum(0)) * (1 - _MIN_SIGNAL)
    shrink = (max_sum / (rates * free[:, None]).sum(0)).clamp_max(1)
    return torch.where(free[:, None], rates * shrink, rates), float(best.sum() / counts.sum().clamp_min(1))


def _candidates(free: Tensor, equal: bool) -> Tensor:
    """``[G, 2]`` pairs of rates, closer together near 0."""
    if free.all() and not equal:
        levels = 0.9 * torch.linspace(0, 1, 25) ** 1.5
        grid = torch.cartesian_prod(levels, levels)
    else:
        grid = ((0.48 if equal else 0.96) * torch.linspace(0, 1, 64) ** 1.5)[:, None] * free
    return grid[grid.sum(1) <= 1 - _MIN_SIGNAL + 1e-6]


def _log_prior(grid: Tensor, equal: bool) -> Tensor:
    """Nearly flat over the rates, with a little set aside for one rate being 0 and for no noise at all."""
    axes = grid[:, :1] if equal else grid
    weights = torch.where(axes > 0, axes.sqrt(), 0.28).prod(1) * (-4 * (grid.sum(1) - 0.6).relu()).exp()
    weights[0] = 0.03 * weights.sum()
    return weights.log()


def _group_by_rank(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Merge the bins into a few groups, each placed at its mean normal quantile."""
    sizes = counts.sum(2)
    ranks = (sizes.cumsum(1) - sizes / 2) / sizes.sum(1, keepdim=True).clamp_min(1)
    quantiles = math.sqrt(2) * (2 * ranks.clamp(1e-5, 1 - 1e-5) - 1).erfinv()
    groups = (quantiles * (_GROUPS / 5) + _GROUPS / 2).clamp(0, _GROUPS - 1).long()
    columns = torch.cat([counts, (sizes * quantiles)[..., None]], 2)
    sums = counts.new_zeros(len(counts), _GROUPS, 3).scatter_add_(1, groups[..., None].expand_as(columns), columns)
    return sums[..., 2] / sums[..., :2].sum(2).clamp_min(1), sums[..., :2]


def _best_fit(centres: Tensor, counts: Tensor, rates: Tensor) -> Tensor:
    """``[q, G]`` log-likelihoods under each pair of rates, with slope and offset found by Fisher scoring."""
    z, (no, yes) = centres[:, None], counts[:, None].unbind(3)
    size = no + yes
    floor = rates[1, ..., None]
    signal = 1 - rates.sum(0)[..., None]
    possible = signal[..., 0] > 0
    signal = signal.clamp_min(1e-3)
    share = yes.sum(2, keepdim=True) / size.sum(2, keepdim=True).clamp_min(1)
    offset = 1.5 * ((share - floor) / signal).logit(0.02)
    slope = torch.full_like(offset, 2.0)
    best = torch.full_like(offset[..., 0], -torch.inf)
    ridge = 0.01
    for _ in range(12):
        clean = (slope * z + offset).sigmoid()
        noisy = (floor + signal * clean).clamp(1e-6, 1 - 1e-6)
        fit = (yes * noisy.log() + no * (1 - noisy).log()).sum(2)
        best = best.fmax(fit - ridge / 2 * (slope.square() + offset.square())[..., 0])
        derivative = signal * clean * (1 - clean)
        scaled = derivative / (noisy * (1 - noisy))
        grad = (yes - size * noisy) * scaled
        weight = size * derivative * scaled
        g0, g1, h00, h01, h11 = (v.sum(2, keepdim=True) for v in (grad, grad * z, weight, weight * z, weight * z * z))
        g0, g1, h00, h11 = g0 - ridge * offset, g1 - ridge * slope, 1.001 * h00 + 0.1, 1.001 * h11 + 0.1
        update = torch.stack([h11 * g0 - h01 * g1, h00 * g1 - h01 * g0]) / (h00 * h11 - h01 * h01)
        update = update / (update.abs().amax(0) / (1 + slope / 2)).clamp_min(1)
        offset, slope = offset + update[0], (slope + update[1]).clamp_min(0)
    return torch.where(possible, best, best - 1e4)


def _posterior_mean(fits: Tensor, grid: Tensor, prior: Tensor, spreads: tuple[float, ...]) -> Tensor:
    """``[q, 2]`` rates, if all labels share one pair or lie around one by any of ``spreads``."""
    evidence = [prior + fits.sum(0)]
    means = [grid.expand(len(fits), -1, -1)]
    likelihood = fits.clamp_min(-600).exp()
    for spread in spreads:
        kernel = (-(grid[:, None] - grid).square().sum(2) / (2 * spread**2)).clamp_min(-50).softmax(0)
        total = likelihood @ kernel
        evidence.append(prior + total.log().sum(0))
        means.append(torch.stack([(likelihood * rate) @ kernel / total for rate in grid.T], 2))
    return torch.cat(evidence).softmax(0) @ torch.cat(means, 1)
