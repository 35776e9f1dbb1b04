"""Stateless losses that limit the influence of a wrong label."""

import math

import torch
from torch import Tensor

from lightning_noisy._checks import check_range
from lightning_noisy.losses._base import ExampleLoss

_LOG_ZERO = math.log(1e-4)


class SoftBootstrapLoss(ExampleLoss):
    """Cross-entropy to ``beta * label + (1 - beta) * p`` (Reed et al., 2015).

    ``p`` keeps its gradient: the added term is an entropy penalty, and would vanish if detached.
    """

    def __init__(self, beta: float = 0.95) -> None:
        super().__init__()
        self.beta = check_range(beta, "beta", 0, 1)

    def per_label(self, log_probs: Tensor) -> Tensor:
        return -self.beta * log_probs + (1 - self.beta) * entropy(log_probs)[:, None]


class HardBootstrapLoss(ExampleLoss):
    """Cross-entropy to ``beta * label + (1 - beta) * predicted class`` (Reed et al., 2015)."""

    def __init__(self, beta: float = 0.8) -> None:
        super().__init__()
        self.beta = check_range(beta, "beta", 0, 1)

    def per_label(self, log_probs: Tensor) -> Tensor:
        return -self.beta * log_probs - (1 - self.beta) * log_probs.amax(1, keepdim=True)


class LabelSmoothingLoss(ExampleLoss):
    """``(1 - smoothing) * CE + smoothing * mean(-log p)`` (Szegedy et al., 2016).

    ``smoothing`` may be negative (Wei et al., 2022), best after a cross-entropy warm-up. That form
    is unbounded below, so its second term floors ``p`` at 1e-8.
    """

    def __init__(self, smoothing: float = 0.1) -> None:
        super().__init__()
        self.smoothing = check_range(smoothing, "smoothing", -math.inf, 1)

    def per_label(self, log_probs: Tensor) -> Tensor:
        floored = log_probs.clamp_min(math.log(1e-8)) if self.smoothing < 0 else log_probs
        return -(1 - self.smoothing) * log_probs - self.smoothing * floored.mean(1, keepdim=True)


class MAELoss(ExampleLoss):
    """Mean absolute error, ``2 * (1 - p_y)`` (Ghosh et al., 2017). It underfits with many classes."""

    def per_label(self, log_probs: Tensor) -> Tensor:
        return -2 * log_probs.expm1()


class GCELoss(ExampleLoss):
    """Generalised cross-entropy, ``(1 - p_y ** q) / q`` (Zhang and Sabuncu, 2018).

    Args:
        q: 0 gives cross-entropy and 1 half the mean absolute error.
        truncate: Replace ``p_y`` by ``max(p_y, truncate)``. The paper's 0.5 needs a warm-up.

    >>> GCELoss()(torch.tensor([[0.5, 0.3, 0.2]]).log(), torch.tensor([1]))
    tensor([0.8136])
    """

    def __init__(self, q: float = 0.7, truncate: float = 0.0) -> None:
        super().__init__()
        self.q = check_range(q, "q", 0, 1)
        self.truncate = check_range(truncate, "truncate", 0, 1)

    def per_label(self, log_probs: Tensor) -> Tensor:
        if self.truncate:
            log_probs = log_probs.clamp_min(math.log(self.truncate))
        return (self.q * log_probs).expm1() / -self.q if self.q else -log_probs


class _WithReverseCrossEntropy(ExampleLoss):
    def __init__(self, alpha: float, beta: float, log_zero: float) -> None:
        super().__init__()
        self.alpha = check_range(alpha, "alpha")
        self.beta = check_range(beta, "beta")
        self.log_zero = check_range(log_zero, "log_zero", -math.inf, 0)

    def _reverse(self, log_probs: Tensor) -> Tensor:
        return self.beta * self.log_zero * log_probs.expm1()


class SCELoss(_WithReverseCrossEntropy):
    """Symmetric cross-entropy, ``alpha * CE + beta * RCE`` (Wang et al., 2019).

    ``RCE = -log_zero * (1 - p_y)``. The paper sets ``log_zero`` to -4, but the default weights were
    tuned with ``log(1e-4)``.
    """

    def __init__(self, alpha: float = 0.1, beta: float = 1.0, log_zero: float = _LOG_ZERO) -> None:
        super().__init__(alpha, beta, log_zero)

    def per_label(self, log_probs: Tensor) -> Tensor:
        return -self.alpha * log_probs + self._reverse(log_probs)


class NCERCELoss(_WithReverseCrossEntropy):
    """``alpha * NCE + beta * RCE`` with ``NCE = log p_y / sum(log p)`` (Ma et al., 2020)."""

    def __init__(self, alpha: float = 1.0, beta: float = 1.0, log_zero: float = _LOG_ZERO) -> None:
        super().__init__(alpha, beta, log_zero)

    def per_label(self, log_probs: Tensor) -> Tensor:
        return self.alpha * log_probs / log_probs.sum(1, keepdim=True) + self._reverse(log_probs)


def entropy(log_probs: Tensor) -> Tensor:
    """The entropy of each row."""
    return -(log_probs.exp() * log_probs.clamp_min(torch.finfo(log_probs.dtype).min)).sum(1)
