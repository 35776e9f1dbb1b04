"""From predictions and a noise estimate to a ranked audit."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._result import LabelAudit
from lightning_noisy.estimation._noise import NoiseEstimate
from lightning_noisy.estimation._scores import ambiguity, score_labels, share_of_disputes_to_flag
from lightning_noisy.estimation._top_predictions import TopPredictions

_AMBIGUOUS = (
    "The model disputes {:.1%} of the labels, mostly where it is unsure itself. Hard examples with right labels look "
    "the same there as mistakes that it has partly learned, so the true share may be far above the estimate, and "
    "most disputed labels are flagged. Checking a few dozen of them will show which it is."
)


def audit_from_predictions(
    top: TopPredictions,
    seen: Tensor,
    estimate: NoiseEstimate,
    *,
    margins: Tensor | None = None,
    class_names: Sequence[str] | None = None,
) -> LabelAudit:
    """Score every label and flag the top of the ranking. Rows outside ``seen`` score 0."""
    scores, suggested = score_labels(top, estimate, margins)
    disputes, unseen = int((top.disagrees & seen).count_nonzero()), ~seen.cpu()
    flagged = _highest(scores.masked_fill_(unseen, 0), round(share_of_disputes_to_flag(estimate) * disputes))
    labels = top.classes[:, 0].to("cpu", torch.long, copy=True).masked_fill_(unseen, NO_LABEL)
    low, high = estimate.interval
    # Mistakes that follow the inputs are partly learned, and then the model disputes only about half of them.
    undisputed = ambiguity(estimate) * estimate.disagreement
    is_ambiguous = ambiguity(estimate) > 0.5 and estimate.disagreement > 0.02
    return LabelAudit(
        labels=labels,
        scores=scores,
        flagged=flagged,
        suggested=torch.where(flagged, suggested, labels, out=suggested),
        noise_rate=estimate.rate,
        transition_matrix=estimate.transition.cpu(),
        noise_interval=(low, min(high + undisputed, 1.0)),
        class_names=class_names,
        margins=None if margins is None else margins.cpu().masked_fill(unseen, torch.nan),
        caveat=_AMBIGUOUS.format(estimate.disagreement) if is_ambiguous else None,
    )


def _highest(scores: Tensor, count: int) -> Tensor:
    """Mark the ``count`` highest scores without sorting them. Ties go to the earlier, as in the ranking."""
    if not count:
        return torch.zeros_like(scores, dtype=torch.bool)
    cut = float(np.partition(scores.numpy(), -count)[-count])
    marked = scores > cut
    marked[(scores == cut).nonzero()[: count - int(marked.count_nonzero()), 0]] = True
    return marked
