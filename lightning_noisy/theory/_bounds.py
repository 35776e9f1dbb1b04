"""How far the risk can lie above its mean over a sample, and how large a sample has to be."""

import math

from lightning_noisy._checks import check_count
from lightning_noisy.noise import binary_transition
from lightning_noisy.theory._inequalities import number, positive


def pac_sample_size(hypotheses: int, error: float, *, delta: float = 0.05, realisable: bool = True) -> int:
    """How many examples suffice to learn from a finite class.

    Args:
        hypotheses: The size of the class.
        error: The tolerance, ε.
        delta: The chance of failure.
        realisable: If true, any hypothesis with no training error has a risk of at most ε, from
            ``log(hypotheses / delta) / ε`` examples. If false, every hypothesis has a training error within ε of
            its risk, from ``log(2 hypotheses / delta) / (2 ε²)``.

    >>> pac_sample_size(1000, 0.1), pac_sample_size(1000, 0.1, realisable=False)
    (100, 530)
    """
    nats = math.log(check_count(hypotheses, "hypotheses")) - math.log(_share(delta, "delta"))
    error = _share(error, "error")
    return math.ceil(nats / error if realisable else (nats + math.log(2)) / (2 * error**2))


def vc_bound(
    empirical_risk: float, n: int, dimension: int, *, delta: float = 0.05, constant: float | None = None
) -> float:
    """Bound the 0-1 risk by ``empirical_risk + √(2 d log(e n / d) / n) + √(log(1 / delta) / (2 n))``.

    Args:
        empirical_risk: The error on the ``n`` training examples.
        n: At least ``dimension``.
        dimension: The class's VC dimension, d.
        delta: The chance of failure.
        constant: Use the short form ``empirical_risk + constant * √(d / n)`` instead. Its confidence is
            whatever the constant was derived for.
    """
    risk = number(empirical_risk, "empirical_risk")
    n = check_count(n, "n")
    dimension = check_count(dimension, "dimension")
    if constant is not None:
        return risk + positive(constant, "constant") * math.sqrt(dimension / n)
    if n < dimension:
        raise ValueError(f"The VC bound needs at least as many examples as the dimension, {dimension:,}; got n={n:,}.")
    return risk + math.sqrt(2 * dimension * math.log(math.e * n / dimension) / n) + _confidence(n, delta)


def rademacher_bound(
    empirical_risk: float, n: int, complexity: float, *, delta: float = 0.05, empirical: bool = False
) -> float:
    """Bound the risk of a loss in [0, 1] by ``empirical_risk + 2 complexity + √(log(1 / delta) / (2 n))``.

    Args:
        empirical_risk: The mean loss on the ``n`` training examples.
        n: Their number.
        complexity: The Rademacher complexity of the class of losses, averaged over samples.
        delta: The chance of failure.
        empirical: The complexity was measured on this one sample, as by :func:`finite_rademacher`.
            The last term is then ``3 √(log(2 / delta) / (2 n))``.

    >>> round(rademacher_bound(0.1, 1000, 0.05), 6)
    0.238702
    """
    slack = 3 * _confidence(n, _share(delta, "delta") / 2) if empirical else _confidence(n, delta)
    return number(empirical_risk, "empirical_risk") + 2 * number(complexity, "complexity") + slack


def noisy_deviation_bound(
    n: int,
    complexity: float,
    positive_rate: float,
    negative_rate: float,
    *,
    lipschitz: float = 1.0,
    delta: float = 0.05,
    corrected_range: float | None = None,
) -> float:
    """How far the clean risk of any score function can exceed its mean unbiased loss on noisy labels.

    With ``D = 1 - positive_rate - negative_rate`` it is
    ``4 lipschitz complexity / D + corrected_range √(log(1 / delta) / (2 n))`` (Natarajan et al., 2013).
    The other direction has the same bound; halve ``delta`` to have both at once.

    Args:
        n: The number of noisy examples.
        complexity: The Rademacher complexity of the class of scores.
        positive_rate: The share of true positives labelled negative.
        negative_rate: The share of true negatives labelled positive.
        lipschitz: Of the uncorrected loss, in the score.
        delta: The chance of failure.
        corrected_range: Of the corrected loss. The default, ``(1 + |positive_rate - negative_rate|) / D``, is right
            for a loss in [0, 1]. The paper takes 1.
    """
    signal = _signal(positive_rate, negative_rate)
    if corrected_range is None:
        corrected_range = (1 + abs(float(positive_rate) - float(negative_rate))) / signal
    spread = positive(corrected_range, "corrected_range") * _confidence(n, delta)
    return 4 * number(lipschitz, "lipschitz") * number(complexity, "complexity") / signal + spread


def noisy_excess_risk_bound(
    n: int,
    complexity: float,
    positive_rate: float,
    negative_rate: float,
    *,
    lipschitz: float = 1.0,
    delta: float = 0.05,
    corrected_range: float | None = None,
) -> float:
    """How far the minimiser of the unbiased loss can be from the best of its class, in clean risk.

    It is twice :func:`noisy_deviation_bound`, and takes the same arguments.

    >>> round(noisy_excess_risk_bound(1000, 0.05, 0.3, 0.1, corrected_range=1), 6)
    0.744071
    """
    return 2 * noisy_deviation_bound(
        n, complexity, positive_rate, negative_rate, lipschitz=lipschitz, delta=delta, corrected_range=corrected_range
    )


def noisy_sample_size(clean_examples: int, positive_rate: float, negative_rate: float) -> int:
    """How many noisy examples match a number of clean ones: that number over ``(1 - both rates)²``.

    The excess-risk bound falls as ``1 / (D √n)``, so this many give the bound that the clean ones have at rates
    of 0; exactly so for equal rates. It compares bounds, not the accuracies of a given model.

    >>> noisy_sample_size(1000, 0.25, 0.25)
    4000
    """
    size = check_count(clean_examples, "clean_examples") / _signal(positive_rate, negative_rate) ** 2
    return math.ceil(size * (1 - 1e-14))


def _signal(positive_rate: float, negative_rate: float) -> float:
    matrix = binary_transition(positive_rate, negative_rate)
    return float(matrix[1, 1] - matrix[0, 1])


def _confidence(n: int, delta: float) -> float:
    return math.sqrt(-math.log(_share(delta, "delta")) / (2 * check_count(n, "n")))


def _share(value: float, name: str) -> float:
    if not 0 < (share := number(value, name, -math.inf)) < 1:
        raise ValueError(f"{name} must be above 0 and below 1, got {value!r}. For 5%, pass 0.05.")
    return share
