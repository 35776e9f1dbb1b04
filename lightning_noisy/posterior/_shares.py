"""Giving each class its share of a prior or of a loss, by iterative proportional fitting."""

from collections.abc import Callable

from torch import Tensor


def rescaled(factors: Tensor | float, wanted: Tensor, mass: Tensor, smoothing: float) -> Tensor:
    """One step: the factor on each class that moves its ``mass``, under the present ``factors``, to that ``wanted``.

    ``smoothing`` is added to both, so that an absent class keeps a finite factor.
    """
    return factors * (wanted + smoothing) / (mass + smoothing)


def aligned_bias(
    bias: Tensor, wanted: Tensor, mass_under: Callable[[Tensor], Tensor], steps: int, smoothing: float
) -> Tensor:
    """A bias on the logits, moved until ``mass_under(bias)``, each class's summed probability, is that ``wanted``."""
    for _ in range(steps):
        bias = bias + rescaled(1, wanted, mass_under(bias), smoothing).log().to(bias)
    return bias


def bias_toward(logits: Tensor, wanted: Tensor, start: Tensor, steps: int) -> Tensor:
    """:func:`aligned_bias` for dense ``[n, C]`` logits."""
    return aligned_bias(start, wanted, lambda bias: (logits + bias).softmax(1).sum(0), steps, 0.01)
