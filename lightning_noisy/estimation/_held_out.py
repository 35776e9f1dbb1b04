"""What small classifiers can tell of rows that they were not fitted to, on a sample of bounded size."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from lightning_noisy.estimation._agreement import Agreement

#: Standard errors for a one-sided confidence of 99.9%.
SURE = 3.09
_ROWS, _CLASSES, _FOLDS = 2000, 200, 3


def balanced_sample(labels: np.ndarray) -> np.ndarray:
    """Rows in random order, equally many of each of the commonest classes where it has them. -1 is no class."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))
    counts = np.bincount(labels[order])
    classes = np.argsort(-counts, kind="stable")[: min(_CLASSES, np.count_nonzero(counts))]
    places = [np.flatnonzero(labels[order] == label)[: _ROWS // len(classes)] for label in classes]
    return order[np.sort(np.concatenate(places))] if places else order


def agreement_of(first: np.ndarray, second: np.ndarray) -> Agreement:
    classes = torch.from_numpy(np.stack([first, second])).long()
    return Agreement.of(classes[0], classes[1], int(classes.max()) + 1)


def held_out_predictions(inputs: Any, labels: np.ndarray, inverse_penalty: float = 1) -> Iterator[np.ndarray]:
    """Those of a tree and then of a linear model, for each row from the other folds."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.tree import DecisionTreeClassifier

    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS
    for model in (DecisionTreeClassifier(random_state=0), LogisticRegression(C=inverse_penalty)):
        predicted = np.zeros_like(labels)
        for fold in np.unique(folds):
            if len(np.unique(labels[fitted := folds != fold])) > 1:
                # An unfinished fit and a class with few rows only lower the score.
                with warnings.catch_warnings(action="ignore"):
                    predicted[~fitted] = model.fit(inputs[fitted], labels[fitted]).predict(inputs[~fitted])
        yield predicted


def beats_chance(inputs: Any, labels: np.ndarray) -> bool:
    """Whether the inputs surely tell something of the labels."""
    agreements = (agreement_of(predicted, labels) for predicted in held_out_predictions(inputs, labels))
    # Two rows in different folds predict each other, which up to doubles the variance.
    return any(agreement.kappa > SURE * 2**0.5 * agreement.kappa_error for agreement in agreements)


def stands_apart(inputs_of: Callable[[np.ndarray], Any], labels: np.ndarray, label: int) -> bool:
    """Whether the rows with this label are a class, and not an unlabelled mixture of the others.

    Rows that were left unlabelled at random cannot be told from the rest. Those that were chosen in another way can,
    but each is still like one of the classes, so they are recognised less than half as well as those are.
    """
    is_chosen = np.where(labels >= 0, labels == label, -1)
    rows = balanced_sample(is_chosen)
    if not beats_chance(inputs_of(rows), is_chosen[rows]):
        return False
    rows = balanced_sample(labels)
    if label not in (given := labels[rows]):
        return False
    hits = max((predicted == given for predicted in held_out_predictions(inputs_of(rows), given)), key=np.sum)
    gains = hits - np.bincount(given)[given] / len(given)
    return bool(2 * gains[given == label].mean() > gains[given != label].mean())
