"""Class scores from the features and the checked labels. They can see mistakes that all the given labels share."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_noisy.estimation import TopPredictions, shuffled
from lightning_noisy.posterior._checked import Checked
from lightning_noisy.posterior._evidence import PROBE_ANCHORS, Evidence
from lightning_noisy.posterior._probe import gaussian_scores, scaled
from lightning_noisy.posterior._taught import taught_posterior

# The ridge, in mean squared lengths of a row; and the mean lead of a score's best class.
_RIDGE, _LEAD = 0.5, 2.0


def taught_scores(features: Tensor, rows: Tensor, probe: TopPredictions, checked: Checked, count: int) -> Tensor | None:
    """``[K, n, C]``: a ridge regression on the checked rows, then Gaussian models of the posterior that it gives.

    ``features`` are those of ``rows``; the other rows score 0. No row's score is fitted to its own checked label.
    """
    size = len(probe.probs)
    order = shuffled(len(rows))
    rows = rows[order]
    places = torch.full((size,), -1).index_copy_(0, rows, torch.arange(len(rows)))
    checked = checked._replace(rows=places[checked.rows])
    checked = checked.where((checked.rows >= 0) & (checked.labels >= 0))
    if len(checked.rows) < 2:
        return None
    points = scaled(features[order].float())
    truth = one_hot(checked.labels, count).float()
    ridge = _standard(_ridge(points, checked.rows, truth - truth.mean(0)))[None]
    evidence = Evidence(probe.rows(rows), None, count)
    every = torch.ones(len(rows), dtype=torch.bool)
    revised = taught_posterior(evidence, every, evidence.fit(every, PROBE_ANCHORS), checked, ridge)
    if revised is None:
        return None
    beliefs = revised.posterior.to_dense(count).index_copy_(0, checked.rows, truth)
    scores = torch.cat([ridge, torch.stack([_standard(by_model) for by_model in gaussian_scores(points, beliefs)])])
    return torch.zeros(len(scores), size, count, dtype=torch.float16).index_copy_(1, rows, scores.half())


def _ridge(points: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    known = points[rows].double()
    ridge = _RIDGE * known.square().sum(1).mean() + 1e-9
    solved = torch.linalg.solve(known.T @ known + ridge * torch.eye(known.shape[1]), known.T)
    scores, leverage = points @ (solved.float() @ targets), (known * solved.T).sum(1, keepdim=True).float()
    return scores.index_copy_(0, rows, (scores[rows] - leverage * targets) / (1 - leverage))


def _standard(scores: Tensor) -> Tensor:
    scores = scores - scores.mean(1, keepdim=True)
    return (scores * (_LEAD / scores.amax(1).mean().clamp_min(1e-6))).clamp(-10 * _LEAD, 10 * _LEAD)
