"""The probe of a table whose examples have several tags: one leave-one-out regression serves all the tags."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lightning_noisy.estimation import shuffled
from lightning_noisy.posterior._probe import _MOST_ROWS, _ROUNDS, _SHRINKAGES, _through_kernel, scaled


def probe_tags(features: Tensor, labels: Tensor, known: Tensor) -> Tensor:
    """``[n, tags]`` chances of each tag. A large table is dealt into groups, so that the memory stays small."""
    order = shuffled(len(labels))
    chances = torch.empty(labels.shape, dtype=torch.float32)
    given = labels.float()
    weights = known.float()
    for rows in order.tensor_split(-(-len(order) // _MOST_ROWS)):
        scores = _held_out_scores(scaled(features[rows].float()), given[rows], weights[rows])
        chances[rows] = _of_two_gaussians(scores, given[rows], weights[rows])
    return chances


def _held_out_scores(points: Tensor, given: Tensor, known: Tensor) -> Tensor:
    """By the ridge regression, on the points or a kernel of them, that predicts the labels best."""
    centred = (given - _mean(given, known)) * known

    def regressions(space: Tensor) -> list[Tensor]:
        values, vectors = torch.linalg.eigh((space.T @ space).double())
        values = values.clamp_min(0).float()
        space = space @ vectors.float()
        moments = space.T @ centred
        squares = space.square()
        found = []
        for share in _SHRINKAGES:
            inverse = 1 / (values + share / (1 - share) * values.mean() + 1e-20)
            leverage = (squares @ inverse).clamp_max(0.99)[:, None]
            found.append((space * inverse @ moments - leverage * centred) / (1 - leverage))
        return found

    tried = regressions(points) + regressions(_through_kernel(points))
    return min(tried, key=lambda scores: float(((scores - centred) * known).square().sum()))


def _of_two_gaussians(scores: Tensor, given: Tensor, known: Tensor) -> Tensor:
    """Each tag's scores as a mixture of two Gaussians, whose labels may be flipped (Lawrence and Schölkopf, 2001)."""
    yes = given
    for _ in range(_ROUNDS):
        beliefs = torch.stack([1 - yes, yes]) * known
        means = _mean(scores, beliefs)
        squares = (scores - means).square()
        fits = -squares / (2 * (squares * beliefs).sum((0, 1)) / (known.sum(0) + 1) + 1e-12)
        fits += (beliefs.sum(1, keepdim=True) + 1).log()
        # A tag that the scores get the wrong way round has not been learned.
        prior = torch.where(means[1] > means[0], fits[1] - fits[0], _mean(given, known).logit(1e-6))
        said_yes = _mean(given, beliefs, 0.5).logit()
        said = logsigmoid((2 * given - 1) * said_yes)
        yes = (prior + said[1] - said[0]).sigmoid()
    return prior.sigmoid()


def _mean(values: Tensor, weights: Tensor, otherwise: float = 0.0) -> Tensor:
    """Over the rows, which one more row of ``otherwise`` joins."""
    return ((values * weights).sum(-2, keepdim=True) + otherwise) / (weights.sum(-2, keepdim=True) + 1)
