"""Recognising a second column of labels, which must never become an input."""

import re
from collections import Counter
from collections.abc import Sequence

from lightning_noisy._spelling import class_key, name_key
from lightning_noisy.app.formats import TEXT_NAMES, is_number, name_words
from lightning_noisy.estimation import cohens_kappa

_LABEL_WORDS = {"label", "labels", "truth", "groundtruth", "gt", "annotator", "annotation", "rater", "labeler"}
_LABEL_WORDS |= {"labeller", "pred", "predicted", "prediction", "suggested", "flagged"}
# These name a label only in a column with about as few values as there are classes.
_AMBIGUOUS_WORDS = {"true", "clean", "noisy", "gold", "original", "orig", "correct", "corrected", "actual", "worker"}
_AMBIGUOUS_WORDS |= {"target", "y"}
_ANSWERS = {"yes", "no", "y", "n", "true", "false", "t", "f", "low", "medium", "high"}
#: A column in the labels' own terms is another set of them if Cohen's kappa is above this.
AGREES = 0.6


def few_values(classes: int) -> int:
    """The most different values that other words for so many classes may have."""
    return 4 * classes + 20


def sampled_keys(cells: Sequence[str]) -> list[str]:
    """Evenly spaced cells, in the form in which classes are compared."""
    cells = cells[:: max(1, len(cells) // 5000)]
    keys = {cell: class_key(cell) for cell in set(cells)}
    return [keys[cell] for cell in cells]


def is_another_label(name: str, kind: str, cells: Sequence[str], label: str, labels: list[str]) -> bool:
    """Whether a column is named as labels are, holds the classes' names, or repeats the labels in another code.

    ``label`` is the name of the labels' column, and ``labels`` are its :func:`sampled_keys`.
    """
    words = name_words(name)
    classes = set(labels) - {""}
    if words & _LABEL_WORDS and not words & set(TEXT_NAMES):
        return True
    if len(set(cells[:5000])) > few_values(len(classes)):
        return False
    pairs = Counter((value, given) for value, given in zip(sampled_keys(cells), labels, strict=True) if value and given)
    values, givens = Counter[str](), Counter[str]()
    total = pairs.total()
    for (value, given), count in pairs.items():
        values[value] += count
        givens[given] += count
    has_label_name = not re.fullmatch(r"column\d+|[\W\d_]*", label) and name_words(label) <= words
    if len(values) <= 2 * len(classes) and (words & _AMBIGUOUS_WORDS or has_label_name or name_key(name) == "class"):
        return True
    if not total or (kind == "numbers" and 2 * len(values) > total + 1):
        return False
    shared = sum(count for value, count in values.items() if value in classes) / total
    # Numbers and answers such as "yes" are the values of ordinary features too.
    if shared >= 0.7 and any(value not in _ANSWERS and not is_number(value) for value in classes & values.keys()):
        return True
    chance = sum(count * givens[value] for value, count in values.items()) / total**2
    agreement = sum(count for (value, given), count in pairs.items() if value == given) / total
    if shared >= 0.95 and cohens_kappa(agreement, chance) > (AGREES if len(classes) == 2 else 0.35):
        return True
    commonest = {value: count for (value, _), count in sorted(pairs.items(), key=lambda item: item[1])}
    errors = total - sum(commonest.values())
    majority_errors = total - max(givens.values())
    return len(values) <= len(classes) and errors <= 0.02 * majority_errors and majority_errors > 0
