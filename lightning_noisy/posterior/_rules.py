"""What labelling rules say by firing, and by staying silent, where they depend on each other.

Rules of one class often exclude or repeat each other, and a model that takes them for independent then finds those
patterns and not the classes. Here a rule's precision is judged only by the other rules and by how often it fires.
"""

import numpy as np

from lightning_noisy.posterior._answers import Answers, Model, log_odds, support_of

# A rule is expected to be this precise, unless it would then cover more than this part of its class.
_PRECISION, _RECALL = 0.9, 0.6
# That expectation counts for so many votes, plus this share of the rule's votes, which are not independent evidence.
_PULL, _PULL_PER_VOTE = 10.0, 0.3
# A class's share is guessed as the sum over its rules of their numbers of votes, each raised to this power.
_BREADTH = 0.25
# The weight of the evidence that none of a class's rules fired, and the highest recall that they are taken to have.
_SILENCE, _REACH = 0.5, 0.9
# What a checked row counts for, beside a vote that only other rules can judge.
_CHECKED = 10.0
# The log odds by which a row's likeliest voted class leads those with no vote.
_LEAST_LEAD = 0.1
_ROUNDS, _STEPS = 6, 10


def fit_rules(answers: Answers, truth: np.ndarray) -> Model:
    """Of rules that each have one class. No prior judges them: a model of the inputs learns their votes."""
    count = answers.num_classes
    size = answers.size
    label = answers.cells[1]
    workers, first, rule = np.unique(answers.worker, return_index=True, return_inverse=True)
    names = answers.label[first]
    fired = np.bincount(rule)
    shares = np.bincount(names, fired**_BREADTH, count) + 0.1
    shares = _PULL * shares / shares.sum() + np.bincount(truth[truth >= 0], minlength=count) / _CHECKED
    shares /= shares.sum()
    chance = shares[names]
    known = (truth >= 0)[answers.item]
    least = chance + 0.05 * chance * (1 - chance)
    expected = np.maximum(np.minimum(_PRECISION + (1 - _PRECISION) * chance, _RECALL * chance * size / fired), least)
    most = np.clip(chance * size / fired, least, 0.999)
    pull = _PULL + _PULL_PER_VOTE * fired
    worth = 1 / answers.copies[workers]
    weights = np.where(known, _CHECKED, 1.0)
    votes = np.bincount(rule, weights)
    precision = expected
    for _ in range(_ROUNDS):
        lift = log_odds(precision) - log_odds(chance)
        lifts = np.bincount(answers.cell, (worth * lift)[rule])
        right = answers.chances(lifts, shares[label])[0]
        support = support_of(answers, log_odds(right)[answers.cell] - lift[rule], shares, truth)
        ratios = np.exp(support)
        for _ in range(_STEPS):
            odds = (precision / (1 - precision))[rule] * ratios
            hits = np.bincount(rule, weights * odds / (1 + odds))
            precision = ((hits + pull * expected) / (votes + pull)).clip(least, most)
    reached, missed = (np.bincount(label, mass, count) / size for mass in (right, 1 - right))
    found, strayed = np.minimum(reached / shares, _REACH), np.minimum(missed / (1 - shares), _REACH)
    silence = _SILENCE * np.minimum(np.log((1 - found) / (1 - strayed)), 0)
    lifts -= silence[label]
    return Model(answers.by_cell(lifts), silence, _revised(answers, lifts, shares * np.exp(silence)), support)


def by_narrowness(answers: Answers, truth: np.ndarray) -> Model:
    """A vote says more the more seldom its rule fires, and the better the rule did on checked rows.

    It knows nothing of the classes' shares or of silence, which :func:`fit_rules` has to guess at.
    """
    rule = np.unique(answers.worker, return_inverse=True)[1]
    true = truth[answers.item]
    fired = np.bincount(rule)
    shares = np.full(answers.num_classes, 1 / answers.num_classes)
    right, checked = np.bincount(rule, true == answers.label), np.bincount(rule, true >= 0)
    lifts = log_odds(_PRECISION) + np.log(answers.size / fired * (right + 1) / (checked - right + 1))
    votes = lifts[rule] / answers.copies[answers.worker]
    return Model(answers.by_cell(np.bincount(answers.cell, votes)), 0 * shares, shares, votes)


def _revised(answers: Answers, lifts: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The classes' shares after one EM step. That mends a poor guess, and more would drift to a broad rule's class."""
    item, label, starts = answers.cells
    prior = prior / prior.sum()
    right, rest = answers.chances(lifts, prior[label])
    # The classes that no vote names share the rest by their prior.
    spare = rest / np.maximum(1 - np.add.reduceat(prior[label], starts), 1e-12)
    mass = np.bincount(label, right - prior[label] * spare[item], len(prior)) + prior * spare.sum()
    return (mass.clip(0) + 1) / (mass.clip(0) + 1).sum()


def among_the_votes(answers: Answers, model: Model) -> Model:
    """The shares and the silences are uncertain, so they alone never give a row a class that no rule voted for."""
    item, label, starts = answers.cells
    logits = model.logs(np.arange(len(starts))).numpy() + np.log(model.shares, dtype=np.float32)
    voted = np.maximum.reduceat(logits[item, label], starts)
    logits[item, label] = -np.inf
    behind = (logits.max(1) + _LEAST_LEAD - voted).clip(0)
    return model._replace(table=model.table + answers.by_cell(behind[item]))
