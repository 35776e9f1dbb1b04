"""A noise model's plausible range, the share of labels to flag, and a caveat where it cannot be trusted.

A model's own mistakes can pass for wrong labels, and wrong labels for its mistakes. So every allowance here is a
multiple of the share of labels that it disputes and the noise does not explain. ``benchmarks/calibrate.py`` fits them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_noisy._checks import listed_classes
from lightning_noisy.estimation import NoiseEstimate, TopPredictions, ramp
from lightning_noisy.posterior._evidence import PROBE_ANCHORS, Evidence, sample_of
from lightning_noisy.posterior._intervals import sampling_error
from lightning_noisy.posterior._posterior import NoiseModel
from lightning_noisy.posterior._trust import is_sound

#: The rate may be too high by this multiple of the model's mistakes over its agreement, and too low by this multiple
#: of its mistakes.
TOO_HIGH, TOO_LOW = 0.49, 0.67
#: The rate gets a caveat if its range reaches further from it than this.
WIDEST = 0.15
#: The share of the model's apparent mistakes that is flagged too.
FLAGGED = 0.4
# This only bounds the cost.
_JUDGED_ROWS = 1 << 14

_WEAK = (
    "Many of the disputes look like the model's own mistakes. Such a model cannot tell the noise rate to within ten "
    "points. The top of the ranking is still the place to start; a better model or better features will say more."
)
_AMBIGUOUS = (
    "The model disputes labels mostly where it is unsure itself. Hard examples with right labels look the same there "
    "as mistakes that it has partly learned, so the true share may be far from the share that is disputed. Checking a "
    "random sample will show which it is."
)
_MEMORISED = (
    "The predictions agree with nearly every label. Either the labels are right, or the model has trained on these "
    "rows and memorised the wrong ones, which its last layer then hides too. If it trained on them, use audit_model, "
    "which reads its earlier layers."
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


def least_rate(noise: NoiseModel) -> float:
    """The lower end of the range. The weaker a model, the more of its mistakes look like noise."""
    if noise.agreement.is_at_chance():
        return 0.0
    if noise.support is not None:
        return max(0.0, min(noise.support, noise.rate))
    allowance = TOO_HIGH * noise.model_mistakes / max(1 - noise.disagreement, 1e-3)
    # Overlapping classes are disputed only where the model is unsure, and noise is disputed everywhere.
    return max(min(noise.rate - allowance, 2 * noise.floor) - sampling_error(noise.rate, noise.size), 0.0)


def shown_without_anchors(rate: float, evidence: Evidence, seen: Tensor) -> float:
    """The rate, capped by a fit that assumes no anchors. Assuming them turns a weak model's mistakes into noise."""
    if rate <= 0:
        return 0.0
    free = evidence.fit(seen, anchors=0.0)
    return min(rate, max(0.0, free.rate - TOO_HIGH * free.model_mistakes))


def certain_rate_of_probe(probe: TopPredictions, num_classes: int) -> float:
    """The share of wrong labels that a probe alone puts beyond doubt."""
    evidence = Evidence(probe, None, num_classes)
    every = torch.ones(len(probe.probs), dtype=torch.bool)
    return shown_without_anchors(least_rate(evidence.fit(every, PROBE_ANCHORS)), evidence, every)


def sound_range(noise: NoiseModel, evidence: Evidence, seen: Tensor) -> tuple[float, float]:
    """The plausible range, from 0 unless the better model passes the test that a fit puts its probe to.

    The mistakes of a model that has learned little are spread as evenly as wrong labels, and fit as well as noise.
    """
    low, high = plausible_range(noise)
    better = evidence.probe if evidence.probe is not None and noise.by_probe else evidence.network
    rows = seen.nonzero()[:, 0]
    holds = low and is_sound(better.rows(sample_of(rows, _JUDGED_ROWS)), evidence.num_classes)
    return low if holds else 0.0, high


def certainty(noise: NoiseModel) -> float:
    """From 0 to 1, as the part of the rate that is beyond doubt goes from a fifth to three fifths."""
    return ramp(least_rate(noise) / max(noise.rate, 1e-9), 0.2, 0.6)


def plausible_range(noise: NoiseModel) -> tuple[float, float]:
    # Wrong labels that depend on the inputs never count as certain noise, and the model learns about half of them.
    # So with no certain noise, the range reaches twice the unexplained disputes.
    high = max(noise.rate + TOO_LOW * noise.model_mistakes, (2 - 2 * certainty(noise)) * noise.model_mistakes)
    if noise.memorised and not least_rate(noise):
        high = max(high, 1 - 1 / len(noise.bias))
    return least_rate(noise), min(high + sampling_error(noise.rate, noise.size), 1.0)


def share_to_flag(noise: NoiseModel) -> float:
    """The rate and some unexplained disputes. The less certain the noise, the more of the disputed, up to a limit."""
    return max(noise.rate + FLAGGED * noise.model_mistakes, (1 - certainty(noise)) * min(noise.disagreement, WIDEST))


def caveat(noise: NoiseModel, class_names: Sequence[str] | None = None) -> str | None:
    """A few sentences if the range is wide or classes are lost."""
    lost = noise.lost_classes
    reasons = []
    low, high = plausible_range(noise)
    if noise.memorised:
        reasons.append(_MEMORISED)
    elif noise.rate - low > WIDEST:
        reasons.append(_WEAK)
    elif high - noise.rate > WIDEST:
        reasons.append(_AMBIGUOUS if certainty(noise) < 1 else _WEAK)
    if float(noise.label_shares[lost].sum()) > 0.1:
        reasons.append(_UNLEARNED.format(listed_classes(lost, class_names)))
    return " ".join(reasons) or None
