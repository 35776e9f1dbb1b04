"""A noise model's plausible range, the share of labels to flag, and a caveat where it cannot be trusted.

A model's own mistakes can pass for wrong labels, and wrong labels for its mistakes. So every allowance here is a
multiple of the share of labels that it disputes and the noise does not explain. ``benchmarks/calibrate.py`` fits them.
"""

import math

import torch
from torch import Tensor

from lightning_noisy.estimation import NoiseEstimate, TopPredictions, ramp
from lightning_noisy.posterior._evidence import PROBE_ANCHORS, Evidence
from lightning_noisy.posterior._posterior import NoiseModel

#: How far the rate may be too high, in own mistakes over the agreement, and too low, in own mistakes.
TOO_HIGH, TOO_LOW = 0.49, 0.67
#: The rate gets a caveat if its range reaches further from it than this.
WIDEST = 0.15
#: The share of the own mistakes that is flagged too.
FLAGGED = 0.4

_WEAK = (
    "The model disputes {:.1%} of the labels, and many of those look like its own mistakes. Such a model cannot tell "
    "the noise rate to within ten points. The top of the ranking is still the place to start; a better model or better "
    "features will narrow the range."
)
_AMBIGUOUS = (
    "The model disputes {:.1%} of the labels, mostly where it is unsure itself. Hard examples with right labels look "
    "the same there as mistakes that it has partly learned, so the true share may be far above the estimate, and "
    "more labels are flagged than it implies. Checking a random sample will show which it is."
)
_UNLEARNED = (
    "The model hardly ever predicts class {}, so those labels all look wrong to it, and the rate may be too high."
)


def describe(noise: NoiseModel, evidence: Evidence, seen: Tensor, caveat: str | None) -> NoiseEstimate:
    return NoiseEstimate(
        rate=noise.rate,
        interval=plausible_range(noise),
        anchor_rate=noise.anchor_rate,
        floor=noise.floor,
        disagreement=noise.disagreement,
        transition=noise.transition,
        class_counts=(noise.predicted_shares * seen.sum()).round().long(),
        label_counts=evidence.network.classes[:, 0][seen].bincount(minlength=evidence.num_classes),
        caveat=caveat,
    )


def own_mistakes(noise: NoiseModel) -> float:
    return max(noise.disagreement - noise.rate, 0.0)


def sampling_error(rate: float, size: int) -> float:
    """Half of a 95% interval."""
    return 1.96 * math.sqrt(max(rate * (1 - rate), 1 / size) / size)


def is_at_chance(noise: NoiseModel) -> bool:
    """Whether Cohen's kappa between predictions and labels is under 0.05."""
    return noise.disagreement > 0.95 * (1 - float(noise.predicted_shares @ noise.label_shares))


def least_rate(noise: NoiseModel) -> float:
    """The lower end of the range. The weaker a model, the more of its mistakes look like noise."""
    if is_at_chance(noise):
        return 0.0
    if noise.support is not None:
        return max(0.0, min(noise.support, noise.rate))
    allowance = TOO_HIGH * own_mistakes(noise) / max(1 - noise.disagreement, 1e-3)
    # Overlapping classes are disputed only where the model is unsure, and noise is disputed everywhere.
    return max(min(noise.rate - allowance, 2 * noise.floor) - sampling_error(noise.rate, noise.size), 0.0)


def shown_without_anchors(rate: float, evidence: Evidence, seen: Tensor) -> float:
    """As much of a rate as also shows with no anchors assumed. A weak model has none, and its mistakes then vanish."""
    if rate <= 0:
        return 0.0
    free = evidence.fit(seen, anchors=0.0)
    return min(rate, max(0.0, free.rate - TOO_HIGH * own_mistakes(free)))


def witnessed_rate(probe: TopPredictions, num_classes: int) -> float:
    """What a probe alone puts beyond doubt."""
    evidence, every = Evidence(probe, None, num_classes), torch.ones(len(probe.probs), dtype=torch.bool)
    return shown_without_anchors(least_rate(evidence.fit(every, PROBE_ANCHORS)), evidence, every)


def certainty(noise: NoiseModel) -> float:
    """From 0 to 1, as the part of the rate that is beyond doubt goes from a fifth to three fifths."""
    return ramp(least_rate(noise) / max(noise.rate, 1e-9), 0.2, 0.6)


def plausible_range(noise: NoiseModel) -> tuple[float, float]:
    # Mistakes that follow the inputs leave no certain noise. They are partly learned, and only half are disputed.
    high = max(noise.rate + TOO_LOW * own_mistakes(noise), (2 - 2 * certainty(noise)) * own_mistakes(noise))
    return least_rate(noise), min(high + sampling_error(noise.rate, noise.size), 1.0)


def share_to_flag(noise: NoiseModel) -> float:
    """With no certain noise, any wrong labels are among the disputed, as far as the range may reach."""
    return max(noise.rate + FLAGGED * own_mistakes(noise), (1 - certainty(noise)) * min(noise.disagreement, WIDEST))


def unlearned_classes(noise: NoiseModel) -> Tensor:
    """Those that are predicted under a tenth as often as they are labelled."""
    return (10 * noise.predicted_shares < noise.label_shares) & (noise.label_shares * noise.size >= 5)


def caveat(noise: NoiseModel) -> str | None:
    unlearned, reasons = unlearned_classes(noise), []
    low, high = plausible_range(noise)
    if noise.rate - low > WIDEST:
        reasons.append(_WEAK.format(noise.disagreement))
    elif high - noise.rate > WIDEST:
        reasons.append((_AMBIGUOUS if certainty(noise) < 1 else _WEAK).format(noise.disagreement))
    if float(noise.label_shares[unlearned].sum()) > 0.1:
        reasons.append(_UNLEARNED.format(str(unlearned.nonzero()[:10, 0].tolist())[1:-1]))
    return " ".join(reasons) or None
