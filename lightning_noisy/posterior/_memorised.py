"""Telling predictions that have memorised the labels."""

from lightning_noisy.estimation import TopPredictions

# A memorised model still disputes a few labels, such as those of copies that conflict.
_STUBBORN_SHARE = 0.002
# With fewer rows, a model that errs on a tenth of them may well dispute none: 0.9 ** 30 is about 5%.
_FEWEST_ROWS = 30


def looks_memorised(top: TopPredictions, certain_rate: float = 0.0) -> bool:
    """Whether the predictions dispute under half as many labels as their own doubts foretell.

    On rows that it has not trained on, a model is wrong at least as often as it expects, and wrong labels add to that.
    Clean labels that a model predicts without fail look just the same as memorised ones.

    They have also memorised if they dispute fewer labels than other evidence shows to be wrong: the ``certain_rate``.
    """
    first, second = top.probs.topk(2).values.T
    doubts = second / (first + second)
    # Label smoothing adds a doubt to every row, which foretells no mistake.
    expected = float((doubts - doubts.median()).clamp_min(0).sum())
    too_few = max(expected / 2 + _STUBBORN_SHARE * len(doubts), certain_rate * len(doubts))
    return len(doubts) >= _FEWEST_ROWS and int(top.disagrees.sum()) <= too_few


def dispute_margin(top: TopPredictions) -> float:
    """The mean lead of the predicted class over the label, times the share of the labels that are not disputed.

    It rises as a network learns the classes, and falls as it memorises: from epoch to epoch, and from layer to layer.
    """
    return float((top.confidence - top.probs[:, 0]).mean()) * (1 - float(top.disagrees.float().mean()))
