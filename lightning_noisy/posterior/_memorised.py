"""Telling predictions that have memorised the labels, in whole or in part."""

import torch
from torch import Tensor

from lightning_noisy.estimation import TopPredictions
from lightning_noisy.posterior._noise import certain_rate_of_probe

# A memorised model still disputes a few labels, such as those of copies that conflict.
_STUBBORN_SHARE = 0.002
# With fewer rows, a model that errs on a tenth of them may well dispute none: 0.9 ** 30 is about 5%.
_FEWEST_ROWS = 30
# The spread of the hard rows' margins over that of the others is about 1, or more, if none was trained on.
_BUNCHED = 0.75


def looks_memorised(top: TopPredictions, probe: TopPredictions | None = None, num_classes: int = 0) -> bool:
    """Whether a model seems to have trained on these rows, judged alone and beside any probe of the same rows.

    Clean labels that a model predicts without fail look just the same as memorised ones.
    """
    size, disputed = len(top.probs), int(top.disagrees.sum())
    if size < _FEWEST_ROWS:
        return False
    # On new rows a model is wrong at least as often as it expects, and wrong labels add to that.
    if disputed <= _expected_mistakes(top) / 2 + _STUBBORN_SHARE * size:
        return True
    if probe is None or 2 * disputed >= int(probe.disagrees.sum()):
        return False
    # It sides with many labels that the probe disputes. Either it is the better model, or it has learned them.
    return _is_bunched(top, probe.disagrees) or disputed < size * certain_rate_of_probe(probe, num_classes)


def dispute_margin(top: TopPredictions) -> float:
    """The mean lead of the predicted class over the label, times the share of the labels that are not disputed.

    It rises as a network learns the classes, and falls as it memorises: from epoch to epoch, and from layer to layer.
    """
    return float((top.confidence - top.probs[:, 0]).mean()) * (1 - float(top.disagrees.float().mean()))


def _expected_mistakes(top: TopPredictions) -> float:
    first, second = top.probs.topk(2).values.T
    doubts = second / (first + second)
    # Label smoothing adds a doubt to every row, which foretells no mistake.
    return float((doubts - doubts.median()).clamp_min(0).sum())


def _is_bunched(top: TopPredictions, hard: Tensor) -> bool:
    """Training lifts each hard row only until its loss is small, so they all end at about the same margin.

    Only the upper half is looked at, since the lower may be rows that were held out of training.
    """
    if min(int(hard.sum()), int((~hard).sum())) < _FEWEST_ROWS:
        return False
    label, other = top.probs[:, :2].double().clamp_min(1e-30).log().T
    levels = torch.tensor([0.5, 0.9], dtype=torch.float64, device=hard.device)
    of_hard, of_others = ((label - other)[rows].quantile(levels) for rows in (hard, ~hard))
    # Rows that are hard because they lie near a boundary bunch too, but at a margin of 0.
    return bool(of_hard.diff() < torch.minimum(_BUNCHED * of_others.diff(), of_hard[0]))
