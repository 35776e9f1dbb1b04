"""The table of annotators or rules."""

from typing import Any

import numpy as np
from scipy.special import betaincinv

from lightning_noisy.posterior import Crowd, Skill, measure_skill

# Mistakes that annotators share pass for right answers. On real crowds they were about this many per mistake seen.
_SHARED = 0.35
# Rules meet each other on few rows, which are not typical. So all that they show counts as this many checked rows.
_UNCHECKED_WORTH = 4
_LISTED_CONFUSIONS = 2
# An annotator with fewer answers gets no verdict.
_FEWEST = 10


def describe_workers(
    crowd: Crowd, consensus: np.ndarray, right: np.ndarray | None, workers: list[Any], class_names: list[str] | None
) -> Any:
    """A DataFrame. For rules, ``right`` has each vote's chance of being right."""
    import pandas as pd

    answers = crowd.answers
    totals = np.bincount(answers.worker, minlength=answers.num_workers)
    truth = consensus[answers.rows].astype(np.int32)[answers.item]
    skill, verdicts = _of_annotators(crowd, truth, totals) if right is None else _of_rules(crowd, right, totals)
    columns: dict[str, Any] = {
        "answers": totals,
        "accuracy": np.where(totals, skill.accuracy.round(3), np.nan),
        "low": skill.low.round(3),
        "high": skill.high.round(3),
        "verdict": verdicts,
        "confusions": _confusions(crowd, truth, class_names),
    }
    return pd.DataFrame(columns, pd.Index(workers, name="worker", tupleize_cols=False))


def _of_annotators(crowd: Crowd, truth: np.ndarray, totals: np.ndarray) -> tuple[Skill, np.ndarray]:
    answers, count = crowd.answers, len(totals)
    accuracy, low, high = measure_skill(answers.worker, crowd.model.support, count)
    chance, unchecked = (
        np.bincount(answers.worker, values, count) / np.maximum(totals, 1)
        for values in (crowd.model.shares[answers.label], (crowd.truth < 0)[answers.item])
    )
    # As Cohen's kappa: 0 for guessing.
    kappa, lower, upper = ((value - chance) / (1 - chance) for value in (accuracy, low, high))
    usual = np.average(kappa, weights=totals)
    judged = totals >= _FEWEST
    verdicts = np.full(count, "", object)
    verdicts[judged & (upper < usual) & (lower < 0.05) & (lower + upper < max(usual / 2, 0.3))] = "random"
    verdicts[judged & (high < 0.8 * chance)] = "contrary"
    verdicts[judged & _is_constant(crowd, truth, totals)] = "constant"
    low = np.maximum(low - _SHARED * (1 - np.average(accuracy, weights=totals)) * unchecked, 0)
    if crowd.is_a_pair:
        # One may be always right, and the other only where they agree.
        low, high = np.minimum(low, max(1 - 2 * answers.dissent, 0) * (1 - _SHARED / 2)), np.ones(count)
    if not crowd.judges_itself and crowd.evidence is None:
        blind = unchecked == 1
        accuracy[blind], low[blind], high[blind] = np.nan, 0, 1
    return Skill(accuracy, low, high), verdicts


def _of_rules(crowd: Crowd, right: np.ndarray, totals: np.ndarray) -> tuple[Skill, np.ndarray]:
    answers, truth = crowd.answers, crowd.truth[crowd.answers.item]
    believed, checked, hits, chance = (
        np.bincount(answers.worker, values, len(totals))
        for values in (right, truth >= 0, truth == answers.label, crowd.model.shares[answers.label])
    )
    hits = hits + _UNCHECKED_WORTH * (believed / np.maximum(totals, 1)).clip(0, 1)
    size = checked + _UNCHECKED_WORTH
    low, high = (betaincinv(hits + 0.5, size - hits + 0.5, level) for level in (0.025, 0.975))
    accuracy = hits / size
    verdicts = np.where(high * totals < chance, "contrary", "").astype(object)
    return Skill(accuracy, np.minimum(low, accuracy), np.maximum(high, accuracy)), verdicts


def _is_constant(crowd: Crowd, truth: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Whether one label is given to nearly every item that is of another class, too."""
    answers = crowd.answers
    # Find each annotator's favourite label by a majority vote on each bit, which needs no [workers, classes] table.
    favourite = np.zeros(len(totals), np.int32)
    for bit in range((answers.num_classes - 1).bit_length()):
        favourite |= (2 * np.bincount(answers.worker[answers.label >> bit & 1 == 1], None, len(totals)) > totals) << bit
    # For each annotator: the answers that are not that label, and those that should not have been.
    strays, due = (
        np.bincount(answers.worker[labels != favourite[answers.worker]], None, len(totals))
        for labels in (answers.label, truth)
    )
    return (due >= 5) & (10 * strays <= due)


def _confusions(crowd: Crowd, truth: np.ndarray, class_names: list[str] | None) -> list[str]:
    answers, count = crowd.answers, crowd.answers.num_classes
    wrong = truth != answers.label
    keys = (answers.worker[wrong].astype(np.int64) * count + truth[wrong]) * count + answers.label[wrong]
    keys, times = np.unique(keys, return_counts=True)
    keys, times = keys[times > 1], times[times > 1]
    order = np.lexsort([-times, keys // count**2])
    names = class_names or range(count)
    owners = keys[order] // count**2
    listed = [list[str]() for _ in range(answers.num_workers)]
    for place in order[np.arange(len(order)) - np.searchsorted(owners, owners) < _LISTED_CONFUSIONS]:
        worker, true, label = map(int, np.unravel_index(keys[place], (answers.num_workers, count, count)))
        listed[worker].append(f"{names[true]} as {names[label]} ({times[place]:,})")
    return ["; ".join(phrases) for phrases in listed]
