"""Telling learning from memorisation, with no validation data.

The share of labels that a network disputes first falls as it learns the classes, levels off near the
noise rate, and falls again as wrong labels are memorised. Against the logarithm of time the first fall
slows and the second speeds up, so the flattest point lies between them. On clean labels the curve
only gets flatter. The thresholds were chosen on the development sets and on Gaussian clusters.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple


class EpochStatistics(NamedTuple):
    """The averaged predictions after one epoch.

    Attributes:
        disagreement: The share of labels that are not the prediction.
        anchor_rate: That share among the more confident half.
        label_gap: The mean lead of the predicted class over the label.
        confidence: The mean probability of the predicted class, above chance.
        agreement: The share of labels that are the prediction, above chance.
    """

    disagreement: float
    anchor_rate: float
    label_gap: float
    confidence: float
    agreement: float

    @property
    def disputed(self) -> float:
        return (self.disagreement + self.anchor_rate) / 2


def find_onset(history: Sequence[EpochStatistics]) -> tuple[int, bool]:
    """Return the last epoch to trust, and whether memorisation has clearly begun since."""
    trusted, min_fall, min_exponent, plateau = 0, math.inf, math.inf, 0.0
    for epoch, now in enumerate(history[1:], 1):
        earlier = max(1, round(0.6 * (epoch + 1))) - 1
        before, span = history[earlier], math.log((epoch + 1) / (earlier + 1))
        fall = (before.disputed - now.disputed) / span
        # Memorisation raises confidence. A network at chance, or very underconfident, is still underfitted.
        underfitted = (
            (now.confidence - before.confidence) / span < 0.25 * fall
            or now.confidence < 0.5 * now.agreement
            or now.agreement < 0.02
        )
        # While it moves further from the labels that it disputes, it is still learning the classes.
        learning = (now.label_gap - before.label_gap) / span > max(0.1 * fall, 0)
        is_flat = (before.disagreement - now.disagreement) / span < 0.2 * now.disagreement
        # A robust method memorises slowly while its label gap grows, so a plateau may be refined only a little.
        refining = learning and is_flat and now.anchor_rate > 0.9 * plateau
        # Learning shrinks the disagreement as a power of time. Fitting examples one by one shrinks it ever faster,
        # which shows even where wrong labels are too few, or too plausible, to make a plateau.
        exponent = math.log((before.disagreement + 0.005) / (now.disagreement + 0.005)) / span
        min_exponent = min(min_exponent, exponent)
        if underfitted:
            trusted, min_fall, min_exponent, plateau = epoch, math.inf, math.inf, 0.0
        elif not learning and exponent > max(0.5, 1.4 * min_exponent):
            if exponent > max(0.6, 1.7 * min_exponent):
                return trusted, True
        elif refining if plateau else (learning or fall <= min_fall):
            trusted, min_fall = epoch, max(fall, 0.0)
            # Disagreement that has stopped falling, also among the most confident predictions, is the noise rate.
            if not plateau and epoch > 1 and is_flat and now.anchor_rate > 0.5 * now.disagreement:
                plateau = now.anchor_rate
        elif fall > 1.6 * min_fall + 0.02 or now.disputed < 0.7 * history[trusted].disputed - 0.02:
            return trusted, True
    return trusted, False
