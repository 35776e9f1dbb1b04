"""The taught probe of rows among which there are copies."""

import torch
from torch import Tensor

from lightning_noisy.estimation import TopPredictions, first_of
from lightning_noisy.posterior._checked import Checked
from lightning_noisy.posterior._copies import stand_ins
from lightning_noisy.posterior._taught_probe import taught_scores


def taught_without_copies(
    features: Tensor, rows: Tensor, probe: TopPredictions, checked: Checked, count: int, duplicates: Tensor | None
) -> Tensor | None:
    """:func:`taught_scores` of one row for each group of ``duplicates``, with the group's first checked label."""
    if duplicates is None or not (duplicates >= 0).any():
        return taught_scores(features, rows, probe, checked, count)
    stand_in = stand_ins(duplicates, torch.full_like(probe.labels, -1).index_copy_(0, rows, probe.labels[rows]))
    kept = stand_in[rows] == rows
    checked = checked._replace(rows=stand_in[checked.rows])
    checked = checked.where(first_of(checked.rows) == torch.arange(len(checked.rows)))
    scores = taught_scores(features[kept], rows[kept], probe, checked, count)
    return None if scores is None else scores[:, stand_in]
