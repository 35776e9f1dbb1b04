"""Empirical Rademacher complexity, ``E sup_g mean(σ g(x))``: how well a class can follow random signs ``σ``."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy._checks import as_tensor, check_count
from lightning_noisy.theory._inequalities import number

_CHUNK = 1 << 22


def finite_rademacher(values: Any, *, draws: int = 1000, seed: int = 0) -> float:
    """The complexity of a finite class.

    Args:
        values: ``[hypotheses, n]``: each hypothesis's loss or score on each example.
        draws: Vectors of signs to average over. If there are no more than this, all are used and the answer is exact.
        seed: Of a private generator.

    >>> finite_rademacher([[1, 1], [-1, -1]])
    0.5
    """
    table = _matrix(values, "values", "[hypotheses, examples]")
    best = [(signs @ table.T).amax(1) for signs in _signs(table.shape[1], len(table), draws, seed)]
    return float(torch.cat(best).mean()) / table.shape[1]


def linear_rademacher(inputs: Any, norm: float = 1.0, *, draws: int = 1000, seed: int = 0) -> float:
    """The complexity of the scores ``w · x`` with ``‖w‖ <= norm``, which is ``norm E ‖Σ σ x‖ / n``.

    Args:
        inputs: ``[n, features]``.
        norm: The largest Euclidean norm of the weights.
        draws: See :func:`finite_rademacher`.
        seed: Of a private generator.

    >>> round(linear_rademacher([[1, 0], [1, 1]]), 6)
    0.809017
    """
    norm = number(norm, "norm")
    points = _matrix(inputs, "inputs", "[examples, features]")
    lengths = [(signs @ points).norm(dim=1) for signs in _signs(len(points), points.shape[1], draws, seed)]
    return norm * float(torch.cat(lengths).mean()) / len(points)


def network_rademacher(
    model: nn.Module,
    inputs: Any,
    *,
    draws: int = 5,
    steps: int = 200,
    optimizer: Callable[[Iterable], torch.optim.Optimizer] | None = None,
    seed: int = 0,
) -> float:
    """A lower estimate of the complexity of ``tanh(model(x))``, from fitting copies of the model to random signs.

    Training may miss the best weights, so the true complexity can be higher, and a risk bound built on this is
    no guarantee. A value near 1 shows that the network can memorise any labels of these inputs.

    Args:
        model: From inputs to one score or two logits. It is left as it was.
        inputs: All the examples, on the model's device; each step is a full batch.
        draws: Vectors of signs; a copy is trained for each.
        steps: Of the optimiser, for each copy.
        optimizer: From parameters to an optimiser. Default: Adam at 0.01.
        seed: Of a private generator.
    """
    inputs = as_tensor(inputs, "inputs").detach()
    steps = check_count(steps, "steps")
    if not inputs.ndim or not len(inputs) or not inputs.isfinite().all():
        raise ValueError(f"inputs must hold at least one example, all finite; got {inputs!r:.80}.")
    weights = next((parameter for parameter in model.parameters() if parameter.requires_grad), None)
    if weights is None:
        raise ValueError("model has no trainable parameter. For fixed functions, use finite_rademacher.")
    inputs = inputs.to(weights.dtype) if inputs.is_floating_point() else inputs
    fits = []
    for signs in torch.cat(list(_signs(len(inputs), 1, draws, seed))):
        # Eval mode: with dropout or batch statistics the network would be no fixed function of one example.
        network = copy.deepcopy(model).eval()
        own_optimizer = optimizer(network.parameters()) if optimizer else torch.optim.Adam(network.parameters(), 0.01)
        fits.append(_best_correlation(network, own_optimizer, inputs, signs, steps))
    return sum(fits) / len(fits)


@torch.enable_grad()
def _best_correlation(
    network: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor, signs: Tensor, steps: int
) -> float:
    best = torch.tensor(-1.0)
    for _ in range(steps + 1):
        output = network(inputs)
        scores = getattr(output, "logits", output).reshape(len(inputs), -1)
        if scores.shape[1] > 2:
            raise ValueError(f"model must return one score or two logits, got {scores.shape[1]} for each example.")
        signs = signs.to(scores)
        margins = signs * (scores[:, 0] if scores.shape[1] == 1 else scores[:, 1] - scores[:, 0])
        best = best.to(margins).fmax(margins.detach().tanh().mean())
        optimizer.zero_grad()
        # The gradient of tanh itself vanishes on the examples that are furthest wrong.
        nn.functional.softplus(-2 * margins).mean().backward()
        optimizer.step()
    return float(best)


def _matrix(values: Any, name: str, shape: str) -> Tensor:
    matrix = as_tensor(values, name).detach().cpu().double()
    if matrix.ndim != 2 or not matrix.numel() or not matrix.isfinite().all():
        raise ValueError(f"{name} must be a finite, non-empty matrix {shape}, got {values!r:.80}.")
    return matrix


def _signs(n: int, width: int, draws: int, seed: int) -> Iterator[Tensor]:
    """Rows of ``n`` signs, in chunks that stay small when multiplied out to ``width`` columns."""
    draws = check_count(draws, "draws")
    generator = torch.Generator().manual_seed(seed)
    exact = n < draws.bit_length()
    for rows in torch.arange(2**n if exact else draws).split(max(1, _CHUNK // max(n, width))):
        bits = rows[:, None] >> torch.arange(n) & 1 if exact else torch.randint(2, (len(rows), n), generator=generator)
        yield 2 * bits.double() - 1
