"""The one estimator: the calibration and the T under which the given labels are likeliest.

The prior over an example's true class is ``softmax(Σ weight × score + bias)``, and its label is drawn from that class's
row of T. Each example is judged by a T counted without it. A good predictor of the noisy labels would fit them with
no noise at all, so the prior must also have anchors: examples whose class it leaves in no doubt.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_noisy.estimation import Agreement, lost_classes
from lightning_noisy.posterior._candidates import Candidates
from lightning_noisy.posterior._shares import rescaled
from lightning_noisy.selection import small_loss

_ITERATIONS = 15
_ANCHOR_SHARE = 0.2
# A class's rate of mistakes counts as much as the pooled one once it has this many examples.
_POOLING = 20.0
# For each label, T keeps this many true classes apart. The others share their classes' remaining mistakes evenly.
_SOURCES = 32
_TINY = 1e-12


@dataclass(frozen=True)
class NoiseModel:
    """What was fitted. Its size grows with the classes, not with their square.

    Attributes:
        weights: Of each model's log-probabilities.
        bias: Of each class.
        shares: Of each true class.
        label_shares: Of each label.
        predicted_shares: How often each class is the likeliest under the prior.
        background: For each true class, the chance of any one label that ``sources`` does not list it under.
        sources: ``[C, J]``: for each label, itself and then the true classes that it most often stands for.
        excess: Those entries of T, less the background.
        rate: The share of wrong labels.
        disagreement: The share of labels that are not the prior's likeliest class.
        anchor_rate: That share in the more confident half of each predicted class.
        floor: That share, extrapolated to the very surest predictions.
        size: The number of labels fitted.
        by_probe: Whether a probe of the features was the better model.
        support: The share of wrong labels that is beyond doubt; ``None`` if this fit is all there is to go by.
        memorised: Whether the model had trained on the rows, and any features may be that model's too.
    """

    weights: Tensor
    bias: Tensor
    shares: Tensor
    label_shares: Tensor
    predicted_shares: Tensor
    background: Tensor
    sources: Tensor
    excess: Tensor
    rate: float
    disagreement: float
    anchor_rate: float
    floor: float
    size: int
    by_probe: bool = False
    support: float | None = None
    memorised: bool = False

    def likelihoods(self, labels: Tensor) -> Tensor:
        """``[B, C]``: the chance of each label under each true class."""
        columns = self.background.repeat(len(labels), 1)
        return columns.scatter_add_(1, self.sources.index_select(0, labels), self.excess.index_select(0, labels))

    def cpu(self) -> Self:
        return type(self)(**tree_map_only(Tensor, Tensor.cpu, vars(self)))

    @property
    def agreement(self) -> Agreement:
        """Between the prior's likeliest classes and the labels."""
        return Agreement(1 - self.disagreement, float(self.predicted_shares @ self.label_shares), self.size)

    @property
    def lost_classes(self) -> list[int]:
        """Those that are predicted under a tenth as often as they are given."""
        return lost_classes((self.predicted_shares * self.size).round(), (self.label_shares * self.size).round())

    @property
    def model_mistakes(self) -> float:
        """The share of labels that are disputed and that the noise does not explain."""
        return max(self.disagreement - self.rate, 0.0)

    @property
    def transition(self) -> Tensor:
        """All of T."""
        return self.likelihoods(torch.arange(len(self.bias), device=self.bias.device)).T


class _State(NamedTuple):
    weights: Tensor
    prior: Tensor
    posterior: Tensor
    fit: float


def fit_noise(candidates: Candidates, num_classes: int, anchors: float) -> NoiseModel:
    """EM for T and the biases, and between its steps a quasi-Newton step in the weights and the overall rate.

    A fifth of the examples must get a prior probability of at least ``anchors`` for one class.
    """
    classes, scores, log_sizes = candidates
    listed = log_sizes > -math.inf
    # Scaled so that a weight of 1 gives a typical example's likeliest class a lead of 1 over the mean.
    scores = (scores - (scores * listed).sum(1, keepdim=True) / listed.sum(0)) * listed
    leads = scores.amax(1)
    scales = (leads.sum(1) / (leads > 0).sum(1).clamp_min(1)).clamp_min(1e-6)
    candidates = Candidates(classes, scores / scales[:, None, None], log_sizes)
    counts = _Counts(classes, num_classes)
    state, bias = _maximise(candidates, counts, anchors)
    confidence, predicted = candidates.likeliest(state.weights, bias)
    size = classes.shape[1]
    disputed = (predicted != classes[0]).double()
    half, fifth = (float(disputed[small_loss(-confidence, rest, predicted)].mean()) for rest in (0.5, 0.8))
    shares = counts.with_the_rest(state.posterior, bias)
    return NoiseModel(
        (state.weights / scales * (leads.amax(1) > 0)).float(),
        bias.float(),
        (shares / shares.sum()).float(),
        classes[0].bincount(minlength=num_classes).float() / size,
        predicted.bincount(minlength=num_classes).float() / size,
        *counts.transition(state.posterior),
        rate=round(max(1 - float(state.posterior[0].mean()), 0.0), 9),
        disagreement=float(disputed.mean()),
        anchor_rate=half,
        floor=min(max(2 * fifth - half, 0.0), half),
        size=size,
    )


class _Counts:
    """The expected joint counts of true classes and labels, for the pairs that occur."""

    def __init__(self, classes: Tensor, num_classes: int) -> None:
        self.classes = classes[:-1]
        self.num_classes = num_classes
        self.pairs, self.pair_of = (self.classes[1:] * num_classes + classes[0]).unique(return_inverse=True)
        # How many mistakes a class needs before their own spread over the labels counts as much as an even one.
        self.concentration = float(num_classes)

    def by_class(self, values: Tensor) -> Tensor:
        return self.classes.flatten().bincount(values[:-1].flatten(), self.num_classes)

    def with_the_rest(self, values: Tensor, bias: Tensor) -> Tensor:
        """Also what falls on no candidate, which the classes share by their biases."""
        return self.by_class(values) + values[-1].sum() * bias.softmax(0)

    def leave_one_out(self, posterior: Tensor) -> tuple[Tensor, Tensor]:
        """For each candidate, its class's rate of mistakes, and the share of those that give this label."""
        mass, wrong, pairs, rate = self._totals(posterior)
        row_mass = posterior[:-1]
        others = self.num_classes - 1
        wrong = wrong.take(self.classes)
        wrong[1:] -= row_mass[1:]
        rates = (wrong.clamp_min_(0) + _POOLING * rate) / (mass.take(self.classes) - row_mass + _POOLING)
        even = self.concentration / others
        above, below = (pairs.take(self.pair_of) - row_mass[1:]).clamp_min_(0) + even, wrong[1:] + self.concentration
        # The fixed point of the leave-one-out likelihood.
        ratio = (float((row_mass[1:] / above).sum()) / others + _TINY) / (float((row_mass[1:] / below).sum()) + _TINY)
        self.concentration = min(max(self.concentration * ratio**2, 1.0), 1e3 * self.num_classes)
        last = posterior.new_ones(1, posterior.shape[1])
        return torch.cat([rates, rate * last]), torch.cat([last, above / below, last / others])

    def transition(self, posterior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``background``, ``sources`` and ``excess`` of a :class:`NoiseModel`."""
        mass, wrong, pairs, rate = self._totals(posterior)
        count = self.num_classes
        width = min(_SOURCES, self.num_classes)
        rates = (wrong + _POOLING * rate) / (mass + _POOLING)
        order = pairs.argsort(descending=True, stable=True)
        order = order[(self.pairs[order] % count).argsort(stable=True)]
        order = order[self.pairs[order] // count != self.pairs[order] % count]
        true, labels = self.pairs[order] // count, self.pairs[order] % count
        place = torch.arange(len(order)) - torch.searchsorted(labels, labels) + 1
        values = pairs[order] * (rates / (wrong + self.concentration))[true]
        true, labels, values, place = (column[place < width] for column in (true, labels, values, place))
        background = (rates - torch.zeros_like(rates).index_add_(0, true, values)) / (count - 1)
        sources, excess = torch.arange(count)[:, None].repeat(1, width), rates.new_zeros(count, width)
        sources[labels, place], excess[labels, place], excess[:, 0] = true, values, 1 - rates - background
        return background.float(), sources, excess.float()

    def _totals(self, posterior: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
        mass, kept = self.by_class(posterior), self.classes[0].bincount(posterior[0], self.num_classes)
        pairs = self.pair_of.flatten().bincount(posterior[1:-1].flatten(), len(self.pairs))
        rate = min(max(1 - float(posterior[0].mean()), 1e-6), 1 - 1 / self.num_classes)
        return mass, (mass - kept).clamp_min(0), pairs, rate


def _maximise(candidates: Candidates, counts: _Counts, anchors: float) -> tuple[_State, Tensor]:
    scores = candidates.scores
    count = counts.num_classes
    models = max(float((scores.amax(1) > 0).sum(0).max()), 1)
    weights, bias = scores.new_full((len(scores),), (1 + math.log(count)) / models), scores.new_zeros(count)
    disputed = float((candidates.likeliest(weights, bias)[1] != candidates.classes[0]).double().mean())
    rates = torch.full_like(candidates.log_sizes, disputed / 2 + 1e-3)
    spread = torch.full_like(rates, 1 / (count - 1))
    reach = 1.0

    def evaluate(weights: Tensor, rates: Tensor) -> _State:
        weights, prior = _anchored(candidates, weights, bias, anchors)
        joint = rates * spread
        joint[0] = 1 - rates[0]
        total = joint.mul_(prior).sum(0).clamp_min_(1e-100)
        return _State(weights, prior, joint.div_(total), float(total.log().sum()))

    for _ in range(_ITERATIONS):
        state = evaluate(weights, rates)
        step = reach * _direction(state, scores, rates)
        # The last entry multiplies the odds of a mistake.
        odds = math.exp(float(step[-1]))
        trial = evaluate((state.weights + step[:-1]).clamp_min(0), rates * odds / (1 + rates * (odds - 1)))
        state, reach = (trial, min(1.5 * reach, 1.0)) if trial.fit > state.fit - 1e-6 else (state, reach / 3)
        found, expected = (counts.with_the_rest(probs, bias) for probs in (state.posterior, state.prior))
        weights = state.weights
        bias = bias + rescaled(1, found, expected, smoothing=1).log()
        rates, spread = counts.leave_one_out(state.posterior)
    return evaluate(weights, rates), bias


def _anchored(candidates: Candidates, weights: Tensor, bias: Tensor, anchors: float) -> tuple[Tensor, Tensor]:
    """The weights, raised if the prior has too few anchors, and that prior."""

    def lead(confidence: float) -> float:
        return math.log(max(confidence * (len(bias) - 1) / (1 - confidence), 1.001))

    prior = candidates.prior(weights, bias)
    confidence = float(prior[:-1].amax(0).kthvalue(math.ceil((1 - _ANCHOR_SHARE) * prior.shape[1])).values)
    if confidence >= anchors:
        return weights, prior
    weights = weights * min(lead(anchors) / lead(confidence), 3)
    return weights, candidates.prior(weights, bias)


def _direction(state: _State, scores: Tensor, rates: Tensor) -> Tensor:
    """The outer product of the examples' gradients stands in for the curvature (Berndt, Hall, Hall and Hausman)."""
    slopes = (scores * (state.posterior - state.prior)).sum(1)
    slopes *= ((state.weights > 0) | (slopes.sum(1) > 0))[:, None]
    slopes = torch.cat([slopes, (1 - state.posterior[0] - (state.posterior * rates).sum(0))[None]])
    curvature = slopes @ slopes.T + 0.1 * torch.eye(len(slopes), dtype=slopes.dtype)
    step = torch.linalg.solve(curvature, slopes.sum(1))
    return step / max(float(step[:-1].abs().max()) / (1 + float(state.weights.sum()) / 2), abs(float(step[-1])), 1)
