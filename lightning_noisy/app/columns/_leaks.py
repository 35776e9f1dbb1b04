"""Measuring which inputs give the labels away.

Predicting the labels well is no fault, and labels that follow a rule look just like inputs that were made from the
labels. So columns are left out only on further evidence: they are a tally of votes, or they add what no other input
knows to a table whose other inputs are about the same thing. Any others that decide the labels stay, with a warning.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_noisy.app.columns._other_labels import AGREES, few_values
from lightning_noisy.app.columns._sample import Sample, numbered
from lightning_noisy.app.formats import Table, is_missing
from lightning_noisy.estimation import agreement_of, balanced_sample, beats_chance, held_out_predictions

# The share of the errors of always guessing the commonest class that may remain. The odour of a mushroom leaves 3%.
_SLIPS = 0.015
# How many of the columns that differ most between the classes are tried together, and for each class in a tally.
_TRIED_TOGETHER, _TRIED_FOR_CLASS = 30, 5
_FEW = 10
# A rule has a sharp edge, which a model with the usual penalty would blur.
_HARDLY_PENALISED = 1e4


class Leaks(NamedTuple):
    """The inputs to leave out, and others that decide the labels but may be honest."""

    sure: list[str]
    doubtful: list[str]


def find_leaks(table: Table, kinds: Mapping[str, str], labels: np.ndarray) -> Leaks:
    """``kinds`` are those of the inputs. ``labels`` has a number for each row, or -1 to pass over it."""
    rows = balanced_sample(labels)
    if (len(kinds) < 2 and "text" not in kinds.values()) or len(np.unique(labels[rows])) < 2:
        return Leaks([], [])
    sample = Sample(table, kinds, rows.tolist())
    # Copies of a row would vouch for each other. Where the inputs have few values, rows are alike without being copies.
    repeats = pd.DataFrame(sample.cells).duplicated().to_numpy()
    if repeats.any() and (~repeats).sum() > 2 * few_values(len(np.unique(labels[rows]))):
        sample = Sample(table, kinds, (rows := rows[~repeats]).tolist())
    return _Search(sample, np.unique(labels[rows], return_inverse=True)[1]).run()


class _Search:
    def __init__(self, sample: Sample, labels: np.ndarray) -> None:
        self.sample, self.labels = sample, labels
        self.sizes = np.bincount(labels)
        self.slips = _SLIPS * (len(labels) - self.sizes.max())
        self.rest = dict(sample.kinds)
        self.lookups = {name: codes for name in self.rest if (codes := self._lookup(name)) is not None}
        few = few_values(len(self.sizes))
        self.rewordings = [name for name, codes in self.lookups.items() if codes.max() < few]
        self.texts = [name for name in self.rest if sample.kinds[name] == "text" and name not in self.rewordings]

    def run(self) -> Leaks:
        sure, suspects = list[str](), list[str]()
        while tally := self._tally():
            (sure if tally[1] else suspects).extend(self._set_aside(tally[0]))
        alone = self._set_aside([name for name in self.lookups if name not in self.texts] if self.texts else [])
        alone += self._set_aside(self.rewordings)
        # The labels of texts are about the texts, so whatever else decides them came after.
        while self.texts and (group := self._deciding([name for name in self.rest if name not in self.texts])):
            suspects += self._set_aside(group)
        if not (self.rest or suspects or alone):
            return Leaks([], list(self.sample.kinds))
        if self.rest and (suspects or alone) and beats_chance(self.sample.matrix([*self.rest]), self.labels):
            sure += suspects + [name for name in alone if self.texts or not self._is_measurement(name)]
        if doubtful := {*suspects, *self.lookups} - set(sure):
            return Leaks(sure, [name for name in self.sample.kinds if name in doubtful])
        if self.texts:
            return Leaks(sure, [name for name in self.texts if self._errors([name]) <= self.slips])
        return Leaks(sure, self._deciding([*self.rest]))

    def _set_aside(self, names: Sequence[str]) -> list[str]:
        names = [name for name in names if name in self.rest]
        for name in names:
            del self.rest[name]
        return names

    def _lookup(self, name: str) -> np.ndarray | None:
        """The column's values as numbers if each goes with one class; or, failing that, whether it is filled in."""
        cells, values = self.sample.cells[name], self.sample.numbers.get(name)
        if values is None:
            views = numbered(cells), np.array(list(map(is_missing, cells)), int)
        else:
            views = np.unique(values, return_inverse=True)[1], np.isnan(values).astype(int)
        for codes in views:
            # A value that occurs once goes with one class whatever it means.
            if 10 * (np.bincount(codes) == 1).sum() <= len(codes):
                pairs = np.bincount(
                    codes * len(self.sizes) + self.labels, minlength=(codes.max() + 1) * len(self.sizes)
                )
                if len(codes) - pairs.reshape(-1, len(self.sizes)).max(1).sum() <= self.slips:
                    return codes
        return None

    def _is_measurement(self, name: str) -> bool:
        """Whether other inputs know a number's value within a class, as they know a quantity that a rule cuts."""
        if name not in self.sample.numbers:
            return False
        inputs, codes = self.sample.matrix([*self.rest]), self.lookups[name]
        classes = (self.labels == label for label in np.argsort(-self.sizes)[:_TRIED_FOR_CLASS])
        return any(beats_chance(inputs[rows], codes[rows]) for rows in classes)

    def _errors(self, names: Sequence[str]) -> int:
        predictions = held_out_predictions(self.sample.matrix(names), self.labels, _HARDLY_PENALISED)
        errors = int((next(predictions) != self.labels).sum())
        # A linear model is slow for many classes or words, and a tree finds a word that names the class.
        if errors <= self.slips or len(self.sizes) > _FEW or names[0] in self.texts:
            return errors
        return min(errors, int((next(predictions) != self.labels).sum()))

    def _deciding(self, names: Sequence[str]) -> list[str]:
        """Some of these columns that decide the labels together, none of which can be spared."""

        def spread(name: str) -> float:
            return float((self.sizes @ self._class_means(self.sample.features(name)) ** 2).max())

        group = sorted(names, key=spread)[-_TRIED_TOGETHER:]
        # Idle columns cost a few errors, so a near miss is followed up where that is quick.
        if not group or (errors := self._errors(group)) > self.slips * (_FEW if len(group) <= _FEW else 1):
            return []
        for name in list(group):
            if (others := [other for other in group if other != name]) and (without := self._errors(others)) <= max(
                errors, self.slips
            ):
                group, errors = others, without
        return [name for name in names if name in group and errors <= self.slips]

    def _class_means(self, values: np.ndarray) -> np.ndarray:
        """``[classes, columns]``, of the standardised columns."""
        values = (values - values.mean(0)) / np.maximum(values.std(0), 1e-30)
        return np.asarray((self.labels == np.arange(len(self.sizes))[:, None]) @ values / self.sizes[:, None])

    def _tally(self) -> tuple[list[str], bool] | None:
        """A column for each class of which the largest is the label, with any total; and whether they share one."""
        numbers = {name: np.nan_to_num(values) for name, values in self.sample.numbers.items() if name in self.rest}
        for names in self._columns_for_classes(numbers):
            votes = np.column_stack([numbers[name] for name in names])
            given, rival = self._given_and_rival(votes)
            if 2 * (given > rival).sum() <= len(given):
                continue
            sums = votes.sum(1)
            totals = [name for name in numbers if name not in names and np.allclose(numbers[name], sums)]
            # Shares are often rounded to two digits.
            is_shared = votes.min() >= 0 and (bool(totals) or np.allclose(sums, np.median(sums), rtol=0.02))
            are_counts = votes.min() >= 0 and not (votes % 1).any()
            # Votes compete, so their sum varies less than that of independent quantities.
            compete = are_counts and 3 * sums.var() < 2 * votes.var(0).sum()
            if (given < rival).sum() <= self.slips and (is_shared or compete or self.texts):
                return names + totals, is_shared
            # The label may be one annotator's, or have been revised. Counts are neither dummies nor percentages.
            winners = np.where(given >= rival, self.labels, votes.argmax(1))
            if (
                is_shared
                and are_counts
                and 1 < np.median(sums) < 99
                and agreement_of(winners, self.labels).kappa > AGREES
            ):
                return names + totals, True
        return None

    def _given_and_rival(self, votes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_given = self.labels[:, None] == np.arange(len(self.sizes))
        return votes[is_given], np.where(is_given, -np.inf, votes).max(1)

    def _columns_for_classes(self, numbers: Mapping[str, np.ndarray]) -> Iterator[list[str]]:
        """The likeliest column of each class: among those of whole numbers, among those of shares, and among all."""

        def wins(names: list[str]) -> int:
            given, rival = self._given_and_rival(np.column_stack([numbers[name] for name in names]))
            return int(np.sign(given - rival).sum())

        whole = tuple(name for name, values in numbers.items() if not (values % 1).any())
        shares = tuple(name for name, values in numbers.items() if 0 <= values.min() <= values.max() <= 1)
        for names in dict.fromkeys((whole, shares, tuple(numbers))):
            if len(names) >= len(self.sizes):
                means = self._class_means(np.column_stack([numbers[name] for name in names]))
                likeliest = [[names[i] for i in row] for row in np.argsort(-means)[:, :_TRIED_FOR_CLASS]]
                chosen = [row[0] for row in likeliest]
                for label, row in enumerate(likeliest):
                    chosen = max(([*chosen[:label], name, *chosen[label + 1 :]] for name in row), key=wins)
                if len(set(chosen)) == len(chosen):
                    yield chosen
