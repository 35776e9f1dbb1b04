"""Flags at a stated precision, from verified rows."""

import torch
from torch import Tensor

from lightning_noisy._checks import check_rate
from lightning_noisy.audit._warn import warn
from lightning_noisy.posterior import Checked


def flag_at_precision(
    scores: Tensor, seen: Tensor, checked: Checked | None, calibration_scores: Tensor | None, precision: float
) -> Tensor:
    """Mark the labels found wrong, and the unchecked ones that Benjamini-Hochberg selects by conformal p-values.

    ``calibration_scores`` are those that the verified rows with a right label would have had unchecked. A row's
    p-value is the share of all verified rows that are right and score as high, with itself counted as one more (Jin
    and Candès, 2023). Dividing by all of them, and not only the right ones, allows for the share of wrong labels.
    """
    precision = check_rate(precision, "precision")
    if checked is None or calibration_scores is None:
        raise ValueError(
            "Flags at a stated precision need labels that were checked at random. Check the rows of sample(100), and "
            "audit again with their true labels as verified=."
        )
    verified = int(checked.verified.sum())
    unchecked = seen.index_fill(0, checked.rows, False)
    candidates = scores[unchecked].sort(descending=True).values
    as_high = len(calibration_scores) - torch.searchsorted(calibration_scores.sort().values, candidates)
    # Reviewed rows count among those tested, since the verified ones stand for them too.
    false_flags = (as_high + 1).double() / (verified + 1) * (int(seen.sum()) - verified)
    passing = candidates[false_flags <= (1 - precision) * torch.arange(1, len(candidates) + 1).double()]
    flagged = ~unchecked & (scores == 1)
    if len(passing):
        return flagged | (unchecked & (scores >= passing[-1]))
    if len(candidates):
        warn(
            f"The {verified:,} verified rows cannot vouch for a precision of {precision:g}, so only labels that were "
            "found wrong are marked. Verify more rows, or ask for a lower precision.",
        )
    return flagged
