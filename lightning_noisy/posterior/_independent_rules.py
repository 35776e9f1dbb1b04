"""Labelling rules that vote independently once a row's class is known, and the test of whether they do."""

import numpy as np
import torch
from scipy import sparse
from scipy.special import softmax

from lightning_noisy.posterior._annotators import CHUNK_VALUES, odds_for
from lightning_noisy.posterior._answers import Answers, Model, support_of

# Each rule's precision starts from this, which counts for so many votes.
_PRECISION, _PULL = 0.85, 10.0
# The most mean squared error, in standard errors, of how often two rules meet. Independent rules give under 1.
_MOST_MISFIT = 3.0
# A rule is a copy of another, or a narrower version of it, if it casts more than this share of its votes beside it.
_COPY = 0.98
_ROUNDS = 100


def fit_independent_rules(answers: Answers, truth: np.ndarray) -> Model | None:
    """By expectation and maximisation. ``None`` if the rules depend on each other, or are too few to show it."""
    count = answers.num_classes
    # A kind of vote is a rule and a class that it names.
    kinds, kind = np.unique(answers.worker.astype(np.int64) * count + answers.label, return_inverse=True)
    rule = np.unique(kinds // count, return_inverse=True)[1]
    if rule[-1] < 2:
        return None
    votes = sparse.csr_array((np.ones(len(kind)), (answers.rows[answers.item], kind)), (answers.size, len(kinds)))
    checked = np.full(answers.size, -1)
    checked[answers.rows] = truth
    # A sample bounds the cost.
    rows = np.random.default_rng(0).permutation(answers.size)[: CHUNK_VALUES // 8 // count]
    sample = votes[rows]
    named = kinds[:, None] % count == np.arange(count)
    firing, silence, shares = _fit(sample, named, rule, checked[rows])
    if _misfit(sample, firing, shares, rule) > _MOST_MISFIT:
        return None
    lifts, offset = np.log(firing / silence[rule]), np.log(silence).sum(0)
    table = (votes[answers.rows] @ lifts).astype(np.float32)
    others = torch.from_numpy(table[answers.item] + offset + np.log(shares) - np.log(firing)[kind])
    odds = odds_for(others, torch.from_numpy(answers.label).long()).numpy()
    return Model(table, offset, shares, support_of(answers, odds, shares, truth))


def _fit(
    votes: sparse.csr_array, named: np.ndarray, rule: np.ndarray, checked: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In each class, the chance of each kind of vote and of each rule's silence; and the classes' shares."""
    count = named.shape[1]
    starts = np.flatnonzero(np.r_[True, np.diff(rule) > 0])
    expected = _PULL * np.where(named, _PRECISION, (1 - _PRECISION) / (count - 1))
    beliefs = votes @ named
    beliefs += 0.1 * (beliefs.sum(0) + 1) / (beliefs.sum() + count)
    beliefs /= beliefs.sum(1, keepdims=True)
    for _ in range(_ROUNDS):
        beliefs[checked >= 0] = np.arange(count) == checked[checked >= 0, None]
        sizes = beliefs.sum(0) + 1
        found = votes.T @ beliefs
        cast = found.sum(1, keepdims=True) + 1e-3
        firing = (found + expected) * cast / (cast + _PULL) / sizes
        silence = (1 - np.add.reduceat(firing, starts)).clip(1 / sizes)
        beliefs = softmax(votes @ np.log(firing / silence[rule]) + np.log(silence).sum(0) + np.log(sizes), 1)
    return firing, silence, sizes / sizes.sum()


def _misfit(votes: sparse.csr_array, firing: np.ndarray, shares: np.ndarray, rule: np.ndarray) -> float:
    """Pearson's chi-squared for each pair of rules' votes that meet, or should, more than five times."""
    # Only kinds that are cast that often can count, which also bounds the size of the table of pairs.
    cast = votes.sum(0)
    common = np.argsort(-cast, kind="stable")[: min(int((cast > 5).sum()), 1024)]
    votes, firing, rule = votes[:, common], firing[common], rule[common]
    met, expected = (votes.T @ votes).toarray(), votes.shape[0] * (firing * shares) @ firing.T
    pairs = (rule[:, None] < rule) & (np.maximum(met, expected) > 5)
    # Copies of a rule would fit too, as rules that are never wrong.
    copies = met > _COPY * np.minimum(cast[common, None], cast[common])
    if not pairs.any() or copies[pairs].any():
        return np.inf
    return float(((met - expected) ** 2 / (expected + 1))[pairs].mean())
