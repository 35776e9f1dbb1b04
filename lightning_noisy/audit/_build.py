"""From predictions and a noise model to a ranked audit."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._result import LabelAudit
from lightning_noisy.posterior import (
    Evidence,
    NoiseModel,
    caveat,
    certainty,
    plausible_range,
    score_labels,
    share_to_flag,
)


def audit_from_predictions(
    evidence: Evidence,
    seen: Tensor,
    noise: NoiseModel,
    *,
    margins: Tensor | None = None,
    class_names: Sequence[str] | None = None,
) -> LabelAudit:
    """Score every label and flag the top of the ranking. Rows outside ``seen`` score 0."""
    (scores, suggested, doubts), unseen = score_labels(evidence, noise), ~seen.cpu()
    flagged = highest(scores.masked_fill_(unseen, 0), round(share_to_flag(noise) * int(seen.count_nonzero())))
    labels = evidence.network.classes[:, 0].to("cpu", torch.long, copy=True).masked_fill_(unseen, NO_LABEL)
    return LabelAudit(
        labels=labels,
        scores=scores,
        flagged=flagged,
        suggested=torch.where(flagged, suggested, labels),
        noise_rate=noise.rate,
        transition_matrix=noise.transition.cpu(),
        noise_interval=plausible_range(noise),
        class_names=class_names,
        margins=None if margins is None else margins.cpu().masked_fill(unseen, torch.nan),
        caveat=caveat(noise),
        _others=suggested.int(),
        # Where no noise is certain, the posterior's sureness says little.
        _doubts=doubts + (1 - certainty(noise)) / 2,
    )


def highest(scores: Tensor, count: int) -> Tensor:
    """Mark the ``count`` highest scores without sorting them. Ties go to the earlier, as in the ranking."""
    if not count:
        return torch.zeros_like(scores, dtype=torch.bool)
    cut = float(np.partition(scores.numpy(), -count)[-count])
    marked = scores > cut
    marked[(scores == cut).nonzero()[: count - int(marked.count_nonzero()), 0]] = True
    return marked
