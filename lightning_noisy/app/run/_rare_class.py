"""Scores in which a rare class counts, since accuracy hardly notices one."""

import warnings

from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.datasets import Source
from lightning_noisy.app.formats import listed
from lightning_noisy.app.run._kind import Score

# A class is rare if the commonest has this many times its labels.
_RARE = 3


def rare_class_scores(logits: Tensor, labels: Tensor, source: Source) -> dict[str, Score]:
    """None unless a class is rare in the training labels. The means are over the classes in ``labels``."""
    trained_on = source.train.labels
    classes, counts = trained_on[trained_on >= 0].unique(return_counts=True)
    if counts.max() < _RARE * counts.min():
        return {}
    from sklearn import metrics

    rarest = int(classes[counts.argmin()])
    probs, truth = logits[labels != NO_LABEL].softmax(1), labels[labels != NO_LABEL]
    predicted, present = probs.argmax(1), truth.unique().tolist()
    with warnings.catch_warnings(action="ignore"):
        _, recall, f1, _ = metrics.precision_recall_fscore_support(truth, predicted, labels=present, average="macro")
    others = {"macro_f1": (f1, "macro-F1")}
    is_rare, found = truth == rarest, predicted == rarest
    if is_rare.any() and not is_rare.all():
        name = listed([source.class_names[rarest]])
        others |= {
            "rarest_recall": (found[is_rare].double().mean(), f"recall of {name}"),
            "rarest_precision": ((found & is_rare).sum() / found.sum().clamp_min(1).double(), f"precision of {name}"),
            "rarest_auc": (metrics.roc_auc_score(is_rare, probs[:, rarest]), f"AUC of {name}"),
        }
    return {"balanced_accuracy": Score(float(recall), "balanced accuracy")} | {
        metric: Score(float(value), caption, shown_for_baselines=False) for metric, (value, caption) in others.items()
    }
