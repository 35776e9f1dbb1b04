"""Scores in which a rare class counts, since accuracy hardly notices one."""

import warnings

from torch import Tensor

from lightning_noisy._checks import NO_LABEL

# A class is rare if the commonest has this many times its labels.
_RARE = 3


def rarest_class(labels: Tensor) -> int | None:
    """Of the training labels, if it is rare."""
    if labels.ndim > 1:
        return None
    present, counts = labels[labels >= 0].unique(return_counts=True)
    return int(present[counts.argmin()]) if counts.max() >= _RARE * counts.min() else None


def scores_by_class(probs: Tensor, labels: Tensor, rarest: int, name: str) -> dict[str, tuple[str, float]]:
    """By its name in metrics.json, each figure's caption and value. The means are over the classes in ``labels``."""
    from sklearn import metrics

    probs, truth = probs[labels != NO_LABEL], labels[labels != NO_LABEL]
    predicted, present, is_rare = probs.argmax(1), truth.unique().tolist(), truth == rarest
    with warnings.catch_warnings(action="ignore"):
        _, recall, f1, _ = metrics.precision_recall_fscore_support(truth, predicted, labels=present, average="macro")
    scores = {"balanced_accuracy": ("balanced accuracy", recall), "macro_f1": ("macro-F1", f1)}
    if is_rare.any() and not is_rare.all():
        found, chances = predicted == rarest, probs[:, rarest]
        scores |= {
            "rarest_recall": (f"recall of {name}", found[is_rare].double().mean()),
            "rarest_precision": (f"precision of {name}", (found & is_rare).sum() / found.sum().clamp_min(1).double()),
            "rarest_auc": (f"AUC of {name}", metrics.roc_auc_score(is_rare, chances)),
        }
    return {key: (caption, float(value)) for key, (caption, value) in scores.items()}
