"""What checked labels teach: which evidence to believe, and how the given labels err.

The posterior is ``softmax(Σ weight × score + keep × [class is the label] + bias[class] + pair[label, class])``. The
first two scores are the prior and the label's likelihood, as found with no checked label. With weights of 1 for those
and 0 for all else, this is the ordinary posterior, and a Gaussian prior is centred there.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_noisy.estimation import WIDTH, TopPredictions, ramp
from lightning_noisy.posterior._annotators import odds_for
from lightning_noisy.posterior._checked import Checked
from lightning_noisy.posterior._evidence import Evidence, sample_of
from lightning_noisy.posterior._noise import certainty
from lightning_noisy.posterior._posterior import NoiseModel
from lightning_noisy.posterior._scores import chance_wrong, doubt_of, score_labels
from lightning_noisy.posterior._vetting import FEW_KEPT, vet

# The prior's standard deviations.
_WEIGHT, _KEEP, _BIAS, _PAIR = 0.5, 1.5, 0.5, 1.0
# Choosing rows by their inputs, labels or scores does not bias the model, but choosing them by their true class does.
# Reviewed rows that look so chosen get a separate keep and bias, with this prior standard deviation.
_CHOSEN = 3.0
# They look so chosen if few keep their label, if one class has this share of them, or if their classes' shares are
# this far in total variation from the labels'.
_ONE_CLASS, _OTHER_SHARES = 0.9, 0.6
# Such rows say nothing about the noise rate, so it is left as it was unless this many others are verified.
_FEWEST_VERIFIED = 30
_LEAST_LOG, _FOLDS = -12.0, 5
# These only bound the cost.
_MOST_ROWS, _MOST_VALUES, _ITERATIONS = 2000, 1 << 21, 100


class TaughtPosterior(NamedTuple):
    """The posterior of every row. That of a checked row comes from a fit without it.

    Attributes:
        posterior: Of the label and the likeliest other classes.
        odds: The logarithm of the odds against the label.
        trust: From 0 to 1, how sure it is that this beats the posterior that training would otherwise use.
    """

    posterior: TopPredictions
    odds: Tensor
    trust: float


class _Rows(NamedTuple):
    # [K, n, C]
    scores: Tensor
    labels: Tensor
    reviewed: Tensor

    def where(self, chosen: Tensor) -> Self:
        return type(self)(self.scores[:, chosen], self.labels[chosen], self.reviewed[chosen])


class _Model:
    """Its parameters are one vector, in units of the prior's standard deviations from its centre."""

    def __init__(self, rows: _Rows, by_answer: bool, taught: bool = True) -> None:
        models, _, count = rows.scores.shape
        present = rows.labels.unique()
        # Labels that no checked row has share a last row of pairs, which stays 0.
        self._places = torch.full((count,), len(present)).index_copy_(0, present, torch.arange(len(present)))
        self._sizes = [models, 1, count, (len(present) + 1) * count, 1, count]
        spreads = [taught * deviation for deviation in (_WEIGHT, _KEEP, _BIAS, _PAIR)] + [by_answer * _CHOSEN] * 2
        self._spreads = torch.tensor(spreads, dtype=torch.float64).repeat_interleave(torch.tensor(self._sizes))
        self._centre = (torch.arange(len(self._spreads)) < 2).double()

    def logits(self, point: Tensor, rows: _Rows) -> Tensor:
        weights, keep, bias, pairs, review_keep, review_bias = (self._centre + self._spreads * point).split(self._sizes)
        logits = torch.tensordot(weights, rows.scores, 1) + bias + pairs.view(-1, len(bias))[self._places[rows.labels]]
        reviewed = rows.reviewed[:, None]
        logits.addcmul_(reviewed, review_bias)
        return logits.scatter_add_(1, rows.labels[:, None], keep + reviewed * review_keep)

    def fit(self, rows: _Rows, truth: Tensor) -> Tensor:
        from scipy.optimize import minimize

        count = rows.scores.shape[2]
        wanted = one_hot(truth, count).double()

        def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
            point = torch.from_numpy(values)
            logs = self.logits(point, rows).log_softmax(1)
            errors = logs.exp() - wanted
            label_errors = errors.gather(1, rows.labels[:, None])
            pairs = errors.new_zeros(self._sizes[3] // count, count).index_add_(0, self._places[rows.labels], errors)
            slopes = [torch.tensordot(rows.scores, errors, 2), label_errors.sum(0), errors.sum(0), pairs.flatten()]
            slope = torch.cat([*slopes, rows.reviewed @ label_errors, rows.reviewed @ errors]) * self._spreads + point
            return float(point @ point / 2 - (logs * wanted).sum()), slope.numpy()

        options = {"maxiter": _ITERATIONS, "ftol": 1e-7}
        return torch.from_numpy(
            minimize(cost, np.zeros(len(self._centre)), jac=True, method="L-BFGS-B", options=options).x
        )

    def at_the_ordinary_rate(self, point: Tensor, rows: _Rows) -> Tensor:
        """With ``keep`` moved, by bisection, until as many labels are wrong as under the ordinary posterior."""
        usual, odds = (-odds_for(self.logits(at, rows), rows.labels) for at in (0 * point, point))
        shift = 0.0
        for halving in range(12):
            shift += math.copysign(8 / 2**halving, float((odds - shift).sigmoid().sum() - usual.sigmoid().sum()))
        return point.index_add(0, torch.tensor(self._sizes[:1]), point.new_tensor([shift / _KEEP]))

    def held_out(self, rows: _Rows, truth: Tensor) -> Tensor:
        logits = torch.empty_like(rows.scores[0])
        folds = torch.arange(len(truth)) % _FOLDS
        for fold in range(min(_FOLDS, len(truth))):
            left_out = folds == fold
            logits[left_out] = self.logits(self.fit(rows.where(~left_out), truth[~left_out]), rows.where(left_out))
        return logits


def taught_posterior(
    evidence: Evidence,
    seen: Tensor,
    noise: NoiseModel,
    checked: Checked,
    more: Tensor | None,
    crowd: Callable[[Tensor], Tensor] | None = None,
) -> TaughtPosterior | None:
    """On the CPU; ``None`` if no checked row can teach.

    ``more`` holds ``[K, n, C]`` further scores. ``crowd`` gives some rows' first two, if they have several answers.
    """
    count, size = evidence.num_classes, len(seen)
    scores, others, _ = score_labels(evidence, noise)
    given = evidence.network.labels.masked_fill(~seen, -1).cpu()
    checked = vet(checked, given, chance_wrong(scores), others, seen.cpu()).teaching
    checked = checked.where(checked.labels >= 0)
    if not len(checked.rows):
        return None
    chunk = max(_MOST_VALUES // count, 1)
    checked = checked.where(sample_of(torch.arange(len(checked.rows)), min(_MOST_ROWS, chunk)))

    def read(rows: Tensor) -> _Rows:
        subset = evidence.rows(rows.to(seen.device))
        prior = subset.log_prior(noise).log_softmax(1).clamp_min(_LEAST_LOG)
        labels = subset.network.labels
        scores = torch.stack([prior, (noise.likelihoods(labels) + doubt_of(noise)).log()]).cpu()
        scores = scores if crowd is None else crowd(rows).clamp_min(_LEAST_LOG)
        scores = scores if more is None else torch.cat([scores, more[:, rows.to(more.device)].cpu()])
        return _Rows(scores.double(), labels.cpu(), torch.zeros(len(rows), dtype=torch.float64))

    taught = read(checked.rows)._replace(reviewed=(~checked.verified).double())
    truth = checked.labels
    by_answer = _chosen_by_answer(taught.labels[~checked.verified], truth[~checked.verified], noise.label_shares.cpu())
    model = _Model(taught, by_answer)
    point = model.fit(taught, truth)
    held_out = model.held_out(taught, truth)
    rivals = [_ordinary(taught, noise) if crowd is None else taught.scores[:2].sum(0).softmax(1)]
    if by_answer:
        rivals.append(
            rivals[0].lerp(_Model(taught, True, False).held_out(taught, truth).softmax(1), taught.reviewed[:, None])
        )
    trust = min(_lead(held_out.softmax(1), rival, truth) for rival in rivals)
    # A standard error from a handful of rows is itself unsure.
    trust *= ramp(len(truth), 0, _FEWEST_VERIFIED)
    # A crowd's posterior already uses the checked labels, and the mean of the two varies less than this one alone.
    trust *= 1 if crowd is None else 0.5

    top = TopPredictions(torch.empty(size, WIDTH, dtype=evidence.network.classes.dtype), torch.empty(size, WIDTH))
    odds = torch.empty(size)

    def write(rows: Tensor, logits: Tensor, labels: Tensor) -> None:
        chunk_top = TopPredictions.from_dense(logits.softmax(1).float(), labels)
        top.classes[rows], top.probs[rows] = chunk_top.classes.to(top.classes.dtype), chunk_top.probs
        odds[rows] = -odds_for(logits, labels).float()

    if by_answer and int(checked.verified.sum()) < _FEWEST_VERIFIED:
        point = model.at_the_ordinary_rate(point, read(sample_of(seen.cpu().nonzero()[:, 0], min(_MOST_ROWS, chunk))))
    for rows in torch.arange(size).split(chunk):
        some = read(rows)
        write(rows, model.logits(point, some), some.labels)
    write(checked.rows, held_out, taught.labels)
    return TaughtPosterior(top, odds, trust)


def _chosen_by_answer(labels: Tensor, truth: Tensor, label_shares: Tensor) -> bool:
    """As when a reviewer lists only the mistakes found, or only the examples of one class."""
    if not len(truth):
        return False
    kept = float((labels == truth).float().mean())
    shares = truth.bincount(minlength=len(label_shares)) / len(truth)
    return kept < FEW_KEPT or bool(shares.max() > _ONE_CLASS or (shares - label_shares).abs().sum() > 2 * _OTHER_SHARES)


def _ordinary(rows: _Rows, noise: NoiseModel) -> Tensor:
    """The posterior under a T that is scaled by the certainty of the noise."""
    likelihoods = noise.likelihoods(rows.labels.to(noise.bias.device)).cpu().double()
    likelihoods = one_hot(rows.labels, len(noise.bias)).double().lerp(likelihoods, certainty(noise))
    return (rows.scores[0] + likelihoods.log()).softmax(1)


def _lead(ours: Tensor, theirs: Tensor, truth: Tensor) -> float:
    """From 0 to 1, as the gain in Brier score goes from nothing to two standard errors."""
    wanted = one_hot(truth, ours.shape[1])
    gains = ((theirs - wanted).square() - (ours - wanted).square()).sum(1)
    # As if one more row had gone either way, so that a gain of next to nothing is not a sure one.
    return ramp(float(gains.sum() / ((gains - gains.mean()).square().sum() + 1).sqrt()), 0.0, 2.0)
