"""Several models' compact predictions side by side, over the few classes that any of them thinks likely."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_noisy.estimation import TopPredictions

#: Added to a probability before its logarithm is taken, so that no single model can rule a class out.
FLOOR = 1e-8


class Candidates(NamedTuple):
    """A column for each example. The first row is its label, and the last stands for every class not listed.

    Attributes:
        classes: ``[W, n]``. The last row holds the number of classes.
        scores: ``[K, W, n]``: each model's log-probabilities.
        log_sizes: ``[W, n]``: how many classes an entry stands for, which is none if it repeats another.
    """

    classes: Tensor
    scores: Tensor
    log_sizes: Tensor

    @classmethod
    def of(cls, network: TopPredictions, probe: TopPredictions | None, num_classes: int, dtype: torch.dtype) -> Self:
        """On the CPU. A probe makes three models: the network beside it, the probe, and the network alone."""
        tops = [network] if probe is None else [network, probe]
        width = min(network.classes.shape[1], num_classes)
        listed = [top.classes[:, :width].T.to("cpu", torch.long).contiguous() for top in tops]
        scores = [_with_the_rest(top, num_classes).cpu().to(dtype) for top in tops]
        classes, sizes = listed[0], torch.ones(listed[0].shape, dtype=dtype)
        if probe is not None:
            covered = probe.probs.sum(1).cpu() > 0
            if width < num_classes:
                new = covered & (listed[1][1:, None] != classes).all(1)
                classes, sizes = torch.cat([classes, listed[1][1:]]), torch.cat([sizes, new])
            by_network, by_probe = (_look_up(classes, *model) for model in zip(listed, scores, strict=True))
            scores = [by_network * covered, by_probe * covered, by_network * ~covered]
        return cls(
            torch.cat([classes, torch.full_like(classes[:1], num_classes)]),
            torch.stack(scores),
            torch.cat([sizes, num_classes - sizes.sum(0, keepdim=True)]).log_(),
        )

    def prior(self, weights: Tensor, bias: Tensor) -> Tensor:
        """``[W, n]`` probabilities, from each model's weight and each class's bias."""
        return self.logits(weights, bias).softmax(0)

    def logits(self, weights: Tensor, bias: Tensor) -> Tensor:
        scores = torch.tensordot(weights.cpu().to(self.scores), self.scores, 1)
        return scores + self.bias_of_each(bias) + self.log_sizes

    def bias_of_each(self, bias: Tensor) -> Tensor:
        """``[W, n]``, from each class's. The classes that are not listed get the mean."""
        return torch.cat([bias, bias.exp().mean(0, keepdim=True).log()]).cpu().to(self.scores).take(self.classes)

    def likeliest(self, weights: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Each example's highest prior probability, and its class."""
        confidence, place = self.prior(weights, bias)[:-1].max(0)
        return confidence, self.classes.gather(0, place[None])[0]


def log_probabilities(top: TopPredictions, num_classes: int) -> Tensor:
    """``[n, C]``, the classes that are not listed sharing what is left."""
    classes, probs = top.classes[:, :num_classes].long(), top.probs[:, :num_classes]
    dense = _each_of_the_rest(probs, num_classes).repeat(1, num_classes)
    return dense.scatter_(1, classes, probs).add_(FLOOR).log_()


def _with_the_rest(top: TopPredictions, num_classes: int) -> Tensor:
    probs = top.probs[:, :num_classes]
    return torch.cat([probs.T, _each_of_the_rest(probs, num_classes).T]).add_(FLOOR).log_()


def _each_of_the_rest(probs: Tensor, num_classes: int) -> Tensor:
    # What is left may be all rounding error, and cannot exceed the last class listed.
    left = (1 + 1e-6 - probs.sum(1, keepdim=True)).clamp_min_(1e-6)
    return torch.minimum(left / max(num_classes - probs.shape[1], 1), probs[:, -1:])


def _look_up(wanted: Tensor, listed: Tensor, scores: Tensor) -> Tensor:
    found = scores[-1].expand(wanted.shape)
    for classes, score in zip(listed, scores, strict=False):
        found = torch.where(wanted == classes, score, found)
    return torch.cat([found, scores[-1:]])
