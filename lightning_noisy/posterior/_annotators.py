"""Each annotator's T, pulled toward the crowd's, by expectation and maximisation (after Dawid and Skene, 1979)."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lightning_noisy.posterior._answers import Answers, Model, log_odds, support_of

#: From some items to their ``[B, C]`` log-probabilities before any answer is read.
Prior = Callable[[np.ndarray], Tensor]

# Pseudo-counts that shrink an annotator's accuracy, and their favourite wrong labels, toward the crowd's.
_ACCURACY_PULL, _FAVOUR_PULL = 5.0, 2.0
# An annotator's answers also shape the posteriors that they are judged by. So the pseudo-counts are doubled for one
# with this many answers, and grow further for fewer.
_FEW_ANSWERS = 20
# The correlation between the answers to one item: hard items are hard for everybody.
_CORRELATION = 0.05
_ITERATIONS, _TOLERANCE = 50, 1e-4
# Later rounds explain mistakes that annotators share by moving a class into its neighbour, so the default stops early.
_PULLED_ITERATIONS = 10
# The most values in the table of posteriors and in the annotators' matrices. Past them each has only an accuracy.
_MOST_POSTERIORS, _MOST_MATRICES = 1 << 25, 1 << 22
# With more than a few classes, each entry of the crowd's T also needs this many answers.
_FEW_CLASSES, _PER_ENTRY = 5, 10
CHUNK_VALUES = 1 << 21


def fit_annotators(answers: Answers, prior: Prior | None, truth: np.ndarray, pulled: bool = True) -> Model:
    """``truth`` has each item's checked label, or a negative number. Not ``pulled``, this is plain Dawid-Skene."""
    count = answers.num_classes
    fits = len(answers.rows) * count <= _MOST_POSTERIORS and answers.num_workers * count**2 <= _MOST_MATRICES
    if not (fits or pulled):
        raise ValueError(
            f"Dawid-Skene needs a matrix of {count:,} classes for each of {answers.num_workers:,} annotators, and a "
            f"row of them for each of {len(answers.rows):,} items, which is too much. Use method='auto'."
        )
    if fits and (not pulled or count <= _FEW_CLASSES or len(answers.item) >= _PER_ENTRY * count**2):
        return _fit_matrices(answers, prior, truth, pulled)
    return fit_rates(answers, prior, truth)


def _worth(answers: Answers) -> np.ndarray:
    """What each of an item's answers counts for: one over the design effect."""
    return (1 / (1 + _CORRELATION * (answers.counts - 1))).astype(np.float32)


def _fit_matrices(answers: Answers, prior: Prior | None, truth: np.ndarray, pulled: bool) -> Model:
    count = answers.num_classes
    items = np.arange(len(answers.rows))
    known = np.flatnonzero(truth >= 0)
    kinds = answers.worker * count + answers.label
    starts = np.r_[0, answers.counts.cumsum()].astype(np.int32)
    given = sparse.csr_array(
        (np.ones(len(kinds), np.float32), kinds, starts), (len(items), answers.num_workers * count)
    )
    worth = _worth(answers)[:, None] if pulled else np.ones((len(items), 1), np.float32)
    fixed = None if prior is None else prior(items).numpy()
    beliefs = answers.by_cell(np.bincount(answers.cell) / answers.counts[answers.cells[0]]).toarray()
    if fixed is not None:
        beliefs = torch.from_numpy(np.log(beliefs + 0.5 / count) + fixed).softmax(1).numpy()
    before = np.inf
    for _ in range(_PULLED_ITERATIONS if pulled else _ITERATIONS):
        beliefs[known] = np.arange(count) == truth[known, None]
        # [worker, label, true class]
        counts = (given.T @ beliefs).reshape(-1, count, count).astype(np.float64)
        shares = (beliefs.sum(0, np.float64) + 1) / (len(items) + count)
        matrices = _toward_the_crowd(counts) if pulled else counts + 1e-6
        logs = np.log(matrices / matrices.sum(1, keepdims=True)).reshape(-1, count).astype(np.float32)
        table = given @ logs
        before_answers = np.log(shares).astype(np.float32) if fixed is None else fixed
        beliefs = torch.from_numpy((table if fixed is None else table * worth) + before_answers).softmax(1).numpy()
        if np.abs(counts - before).sum() < _TOLERANCE * len(kinds):
            break
        before = counts
    odds = np.empty(len(kinds), np.float32)
    joint = table + before_answers
    for start in range(0, len(kinds), step := CHUNK_VALUES // count):
        item, label = answers.item[start : start + step], answers.label[start : start + step, None]
        others = torch.from_numpy(joint[item] - logs[kinds[start : start + step]])
        odds[start : start + step] = odds_for(others, torch.from_numpy(label[:, 0]).long())
    # Without a prior, the design effect tempers the whole posterior, so that the classes keep their order.
    table = table * worth if fixed is not None else joint * worth - before_answers
    return Model(table, np.zeros(count), shares, support_of(answers, odds, shares, truth))


def odds_for(logits: Tensor, labels: Tensor) -> Tensor:
    """The log odds of each row's label against all the other classes together."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)


def _pull(totals: np.ndarray) -> np.ndarray:
    """The factor on each annotator's pseudo-counts, from their number of answers."""
    return 1 + _FEW_ANSWERS / np.maximum(totals, 1)


def _toward_the_crowd(counts: np.ndarray) -> np.ndarray:
    """Add answers drawn from the crowd's T, tilted to each annotator's accuracy and favourite wrong labels."""
    count = counts.shape[1]
    right = np.eye(count)
    crowd = counts.sum(0) + right + 1 / count
    mistakes = counts * (1 - right)
    crowd /= crowd.sum(0)
    totals, hits = counts.sum((1, 2)), np.trace(counts, axis1=1, axis2=2)
    usual = (hits.sum() + 1) / (totals.sum() + 2)
    pull = _pull(totals)
    skill = np.exp(
        log_odds((hits + _ACCURACY_PULL * pull * usual) / (totals + _ACCURACY_PULL * pull)) - log_odds(usual)
    )
    spread = crowd * (1 - right)
    expected = mistakes.sum(1) @ (spread / spread.sum(0)).T
    favour = (mistakes.sum(2) + _FAVOUR_PULL * pull[:, None]) / (expected + _FAVOUR_PULL * pull[:, None])
    centre = crowd * np.where(right, skill[:, None, None], favour[:, :, None])
    return counts + max(count, 4) * pull[:, None, None] * centre / centre.sum(1, keepdims=True)


def prior_of_cells(answers: Answers, prior: Prior | None, shares: np.ndarray) -> np.ndarray:
    item, label, starts = answers.cells
    if prior is None:
        return shares[label]
    chances = np.empty(len(item))
    ends = np.r_[starts, len(item)]
    for start in range(0, len(starts), step := max(CHUNK_VALUES // answers.num_classes, 1)):
        stop = min(start + step, len(starts))
        cells = slice(ends[start], ends[stop])
        chances[cells] = prior(np.arange(start, stop)).numpy()[item[cells] - start, label[cells]]
    return np.exp(chances, out=chances)


def fit_rates(answers: Answers, prior: Prior | None, truth: np.ndarray) -> Model:
    """Each annotator either knows the class, or guesses in proportion to the labels' shares (Hovy et al., 2013)."""
    shares = answers.label_shares()
    worth = _worth(answers)
    totals = np.bincount(answers.worker, None, answers.num_workers)
    item, label, _ = answers.cells
    chance = prior_of_cells(answers, prior, shares)
    rarity = (1 / shares).astype(np.float32)[answers.label]
    known = np.flatnonzero((truth >= 0)[item])
    knows = np.full(answers.num_workers, 0.6)
    pull = _ACCURACY_PULL * _pull(totals)
    for _ in range(_ITERATIONS):
        ratios = (knows / (1 - knows)).astype(np.float32)[answers.worker] * rarity
        answer_lifts = np.log1p(ratios) * worth[answers.item]
        lifts = np.bincount(answers.cell, answer_lifts)
        right = answers.chances(lifts, chance)[0]
        right[known] = truth[item[known]] == label[known]
        hits = np.bincount(answers.worker, right[answers.cell] * (ratios / (1 + ratios)), answers.num_workers)
        before, knows = knows, (hits + pull * (hits.sum() + 1) / (totals.sum() + 2)) / (totals + pull)
        if np.abs(knows - before) @ totals < 10 * _TOLERANCE * totals.sum():
            break
    support = support_of(answers, log_odds(right).astype(np.float32)[answers.cell] - answer_lifts, shares, truth)
    return Model(answers.by_cell(lifts), np.zeros(len(shares)), shares, support)
