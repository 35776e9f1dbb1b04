"""Comparing models on a test set whose labels are partly wrong."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_choice, check_count, check_range
from lightning_noisy.audit._audit import QUEUE_SIZE, uniform
from lightning_noisy.audit._predictions_input import read_predictions
from lightning_noisy.audit._warn import warn
from lightning_noisy.posterior import Accuracies, Estimate, Stratum, random_part, sequential_quantile

if TYPE_CHECKING:
    import pandas as pd

_ERROR = 0.05
_STRATA = "where the models differ", "where the models agree"


def compare_models(
    labels: Any,
    predictions: Mapping[Any, Any],
    verified: Any = None,
    *,
    reference: Hashable | None = None,
    class_names: Sequence[Any] | None = None,
    num_to_check: int = QUEUE_SIZE,
    differing: float = 0.85,
) -> pd.DataFrame:
    """Score models on rows that they did not train on, whose labels are partly wrong.

    The result's ``attrs["to_check"]`` lists the positions of the rows to check next, mostly ones where the models
    differ. Check them in order, stop when you like, and call again with all the answers so far as ``verified``.

    Args:
        labels: A string or whole number per row, as it was given. Rows with no label are left out.
        predictions: By each model's name, its ``[n]`` classes, or its ``[n, C]`` probabilities or logits. A missing
            class counts as a mistake. Pandas inputs are paired by their index.
        verified: True labels of rows from ``to_check``, or drawn at random, or both: ``{row: label}``, a Series, or an
            array with -100 elsewhere. List the labels that were right too.
        reference: The model that the others are compared with. By default the one with the highest accuracy.
        class_names: The classes, in the order of the columns of the probabilities.
        num_to_check: The length of ``to_check``.
        differing: The least share of ``to_check`` on which the models differ. Those rows tell the models apart, and the
            others tell how good they all are; at 0 it is a plain random sample.

    Returns:
        A row for each model, with its ``agreement`` with the labels. Verified rows add the true ``accuracy``, with the
        95% confidence interval ``low`` to ``high``; its ``difference`` from the reference, with ``difference_low`` and
        ``difference_high``; and whether the sign of that is ``settled``, by a stricter test that allows for looking
        after every check. An estimate is NaN if the rows that it mostly depends on have no random sample.

    >>> models = {"old": ["cat", "dog", "dog", "dog"], "new": ["cat", "cat", "dog", "dog"]}
    >>> table = compare_models(["cat", "dog", "dog", "dog"], models)
    >>> table.agreement.to_dict(), table.attrs["to_check"][0]
    ({'old': 1.0, 'new': 0.75}, 1)
    >>> table = compare_models(["cat", "dog", "dog", "dog"], models, verified=["cat", "cat", "dog", "dog"])
    >>> table.accuracy.to_dict()
    {'old': 0.75, 'new': 1.0}
    """
    import pandas as pd

    check_count(num_to_check, "num_to_check", 0)
    check_range(differing, "differing", 0, 1)
    inputs, predicted, doubts = read_predictions(labels, predictions, verified, class_names)
    names = list(predictions.keys())
    check_choice(reference, "reference", (None, *names))
    labels, seen = inputs.labels, inputs.seen
    agreement = (predicted == labels[:, None])[seen].sum(0).double() / seen.sum()
    columns = {"agreement": agreement.tolist()}

    truth = torch.full_like(labels, NO_LABEL)
    if (checked := inputs.checked(labels)) is not None:
        truth[checked.rows] = checked.labels.to(truth)
    # The order of `Audit.sample`, so that rows checked for an audit are at the head of both queues.
    order = uniform(len(labels), 0, stream=1).argsort()
    differs = (predicted != predicted[:, :1]).any(1)
    queues = [order[(seen & group)[order]] for group in (differs, ~differs)]
    if checked is not None:
        strata = [
            Stratum(predicted[rows], labels[rows], _sample(truth[rows], doubts[rows], where))
            for rows, where in zip(queues, _STRATA, strict=True)
        ]
        columns |= _measure(strata, None if reference is None else names.index(reference))
    table = pd.DataFrame(columns, pd.Index(names, name="model", tupleize_cols=False))
    table.attrs["to_check"] = _to_check([rows[truth[rows] < 0] for rows in queues], num_to_check, differing)
    return table


def _sample(truth: Tensor, doubts: Tensor, where: str) -> Tensor:
    """The true labels of those of a queue's rows that pass as a random sample of it."""
    if not (is_checked := truth >= 0).any():
        return truth
    kept = random_part(is_checked, doubts)
    if unused := int((is_checked & ~kept).sum()):
        warn(
            f"{unused:,} of the {int(is_checked.sum()):,} verified rows {where} are not a random sample of such rows, "
            "so they were not used. They may have been picked by hand or for other models, or be only the mistakes. "
            'Check the rows in attrs["to_check"], in order, and list the labels that were right too.',
        )
    return truth.where(kept, NO_LABEL)


def _measure(strata: list[Stratum], reference: int | None) -> dict[str, list[Any]]:
    accuracies, models = Accuracies(strata), range(strata[0].predicted.shape[1])
    alone = [accuracies.estimate(model) for model in models]
    # The same rows choose the best and measure the gaps to it, so the error is shared among the possible choices.
    choices = max(len(models) - 1, 1) if reference is None else 1
    pairs = max(len(models) * (len(models) - 1) // 2 if reference is None else len(models) - 1, 1)
    if reference is None:
        reference = max(models, key=lambda model: (alone[model].value, accuracies.estimate(model, 0).value))
    sizes = [int((stratum.truth >= 0).sum()) for stratum in strata]
    gaps, strict = (
        [accuracies.estimate(model, reference, z) for model in models]
        for z in (NormalDist().inv_cdf(1 - _ERROR / 2 / choices), sequential_quantile(sizes[0], _ERROR / pairs))
    )
    if not all(estimate.measured for estimate in alone + gaps):
        where = " or ".join(where for where, size in zip(_STRATA, sizes, strict=True) if not size)
        warn(
            f"There is no random sample of the rows {where}, so the estimates that need one are NaN, and their "
            'intervals allow for anything there. Check the rows in attrs["to_check"].',
        )
    return {
        **_columns(alone, "accuracy", "low", "high"),
        **_columns(gaps, "difference", "difference_low", "difference_high"),
        "settled": [gap.low > 0 or gap.high < 0 for gap in strict],
    }


def _columns(estimates: list[Estimate], *names: str) -> dict[str, list[float]]:
    rows = [(value if measured else math.nan, low, high) for value, low, high, measured in estimates]
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def _to_check(queues: list[Tensor], count: int, differing: float) -> list[int]:
    """The two queues merged at an even pace. Each comes early, so that any few rows have both kinds."""
    share = max(differing, len(queues[0]) / max(sum(map(len, queues)), 1))
    heads = [rows[:count] for rows in queues]
    turns = [(torch.arange(len(rows)) + 1e-3) / pace for rows, pace in zip(heads, (share, 1 - share), strict=True)]
    return torch.cat(heads)[torch.cat(turns).argsort(stable=True)[:count]].tolist()
