"""The view of one class per example."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._audit import QUEUE_SIZE, Audit, Show, highest, uniform
from lightning_noisy.audit._precision import flag_at_precision
from lightning_noisy.audit.report import SPOT_CHECK, SUSPECTS, Cards, Cell, Figure, Matrix, Section, Table, display
from lightning_noisy.posterior import (
    Evidence,
    NoiseModel,
    caveat,
    certainty,
    plausible_range,
    score_labels,
    share_to_flag,
    sound_range,
)

_WORTH_REVIEWING = "worth reviewing"
# Below this share of wrong labels, a review has little left to give.
_FEW = 0.05
_LISTED_CLASSES = 100
_LISTED_PAIRS = 10


@dataclass(kw_only=True, eq=False)
class LabelAudit(Audit):
    """The :class:`Audit` of one class per example.

    Its table is ``index,id,given_label,suggested_label,score,flagged``.

    Attributes:
        labels: The given labels; ``-100`` for an example that has none or was never trained on.
        suggested: The likeliest other class where flagged, and the given label elsewhere.
        transition_matrix: ``T[i, j] = P(noisy = j | clean = i)``.
        margins: From a fit, each label's area under the margin before memorisation: its logit's mean lead over
            the best other. Low is suspect; NaN for an example that was not trained on.
        precision: The share of the flags on unchecked rows that are right, if any verified row would have been flagged.
        precision_interval: Its 95% confidence interval.
        accuracy: The model's true accuracy, if there are verified rows that it never trained on: that of ``probs``,
            or of a run's model on its held-out rows.
        accuracy_interval: Its 95% confidence interval.
    """

    labels: Tensor
    suggested: Tensor
    transition_matrix: Tensor = field(repr=False)
    margins: Tensor | None = field(default=None, repr=False)
    precision: float | None = None
    precision_interval: tuple[float, float] | None = None
    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None
    # The likeliest class besides the label, flagged or not.
    alternatives: Tensor | None = field(default=None, repr=False)
    # The chance that the likeliest class is not the true one.
    doubts: Tensor | None = field(default=None, repr=False)
    # The scores that the verified rows whose label was right would have had unchecked.
    calibration_scores: Tensor | None = field(default=None, repr=False)
    # What the caveat says about the checked labels.
    checks_warning: str | None = field(default=None, repr=False)

    _TOP = 500

    @property
    def seen(self) -> Tensor:
        """Marks the examples that have a label and a score."""
        return self.labels != NO_LABEL

    def flag(self, precision: float = 0.9) -> Tensor:
        """Mark the labels found wrong, and as many unchecked ones as keep this precision on average.

        It needs verified rows.
        """
        return flag_at_precision(self.scores, self.seen, self.checked, self.calibration_scores, precision)

    def _columns(self, entries: Tensor) -> dict[str, list[Any]]:
        given = self.labels if self.given_labels is None else self.given_labels
        return {
            "given_label": list(map(self._name, given[entries].tolist())),
            "suggested_label": list(map(self._name, self.suggested[entries].tolist())),
            "score": self.scores[entries].tolist(),
            "flagged": self.flagged[entries].tolist(),
        }

    def _cards(self, entries: Tensor, show: Show, top: int) -> Cards:
        suggested = self.suggested[entries]
        if self.alternatives is not None:
            # Rows worth reviewing are in doubt, flagged or not, so each comes with the likeliest other class.
            suggested = suggested.where(self.flagged[entries], self.alternatives[entries])
        pairs = list(zip(self.labels[entries].tolist(), suggested.tolist(), strict=True))
        return Cards(
            template="classes.html",
            script="classes.js",
            class_names=[str(self._name(label)) for label in range(len(self.transition_matrix))],
            for_template=[
                {"given": self._name(given), "suggested": self._name(other), **display(show and show(row))}
                for row, (given, other) in zip(entries.tolist(), pairs, strict=True)
            ],
            for_script=[{"given": given, "suggested": other} for given, other in pairs],
            script_values={"cells": self._class_cells(len(self.transition_matrix))},
        )

    def _sections(self, suspects: list[int], show: Show) -> list[Section]:
        pairs = self._commonest_pairs()
        listed = Counter(zip(self.labels[suspects].tolist(), self.suggested[suspects].tolist(), strict=True))
        sections: list[Section] = []
        if pairs:
            given, suggested = self.labels[self.flagged], self.suggested[self.flagged]
            sections.append(Matrix.of_flags(given, suggested, self._name, len(self.transition_matrix)))
            sections.append(self._pairs_table(pairs, listed))
        sections.append(self._health_table(Counter(self.labels[suspects].tolist())))
        if self._has_measured_noise and self._transition_fits_rate():
            sections.append(Matrix.of(self.transition_matrix, self._name, (label for pair in pairs for label in pair)))
        return sections

    def _labels_to_compare(self) -> Tensor:
        return self.labels

    def _label_text(self, row: int) -> str:
        return str(self._name(int(self.labels[row]))) if self.labels[row] != NO_LABEL else ""

    def _transition_fits_rate(self) -> bool:
        """Whether T has as many wrong labels as the headline."""
        sizes = self.suggested[self.suggested != NO_LABEL].bincount(minlength=len(self.transition_matrix))
        rate = 1 - float((self.transition_matrix.diagonal() * sizes).sum() / sizes.sum())
        return self.noise_interval[0] <= rate <= self.noise_interval[1]

    def _figures(self) -> list[Figure]:
        figures = []
        if self.precision is not None and self.precision_interval is not None:
            figures.append(Figure("Flags that are right", self.precision, self.precision_interval, "flag_precision"))
        if self.accuracy is not None and self.accuracy_interval is not None:
            caption = "True accuracy, from the few checked rows not trained on"
            figures.append(Figure(caption, self.accuracy, self.accuracy_interval, "true_accuracy"))
        return figures

    def _review_turns(self, seed: int) -> Tensor:
        """Draw in proportion to the square of the doubt about the class. The most doubtful alone would all be alike."""
        doubts = 0.5 - (self.scores - 0.5).abs() if self.doubts is None else self.doubts
        return -uniform(len(doubts), seed, stream=2).log() / (doubts.double().square() + 1e-12)

    def _worth_reviewing(self) -> Tensor:
        candidates = super()._worth_reviewing()
        if self.held_out is not None:
            candidates[self.held_out] = False
        return candidates

    def _queues(self, top: int) -> dict[str, list[int]]:
        # Up to a fifth of the suspects' room is kept for the best of each common pair, so that its link finds some.
        rows = self._suspects()
        pairs = self._commonest_pairs()
        kept = torch.zeros(len(rows), dtype=torch.bool)
        for given, suggested in pairs:
            places = ((self.labels[rows] == given) & (self.suggested[rows] == suggested)).nonzero()[:, 0]
            kept[places[: top // (5 * len(pairs))]] = True
        kept[(~kept).nonzero()[: top - int(kept.sum()), 0]] = True
        size = min(top, QUEUE_SIZE)
        return {
            SPOT_CHECK: self.sample(size),
            _WORTH_REVIEWING: self.next_to_review(size),
            SUSPECTS: rows[kept].tolist(),
        }

    def _after_spot_check(self) -> tuple[str, str]:
        if self.noise_interval[1] < _FEW:
            return "Little is left to fix; if every label matters, look through the suspects.", SUSPECTS
        return "Next, decide about the examples worth reviewing, and train again with your decisions.", _WORTH_REVIEWING

    def _earlier_decisions(self) -> Sequence[Sequence[Any]]:
        """Checked labels that came from no file are written as if they had."""
        if self.decisions is not None or self.checked is None:
            return super()._earlier_decisions()
        rows, truth, verified = self.checked.where(self.checked.labels != NO_LABEL)
        table = self._table(rows)
        columns = table["index"], table["id"], table["given_label"], map(self._name, truth.tolist()), verified.tolist()
        return [
            [index, name, given, "keep" if label == given else "change", label, SPOT_CHECK if at_random else ""]
            for index, name, given, label, at_random in zip(*columns, strict=True)
        ]

    def _commonest_pairs(self) -> dict[tuple[int, int], int]:
        """How often the commonest pairs of a given and a suggested label are flagged."""
        size = len(self.transition_matrix)
        known = self.flagged & (self.suggested != NO_LABEL)
        pairs, counts = (self.labels[known] * size + self.suggested[known]).unique(return_counts=True)
        commonest = counts.argsort(descending=True, stable=True)[:_LISTED_PAIRS]
        return {divmod(int(pairs[place]), size): int(counts[place]) for place in commonest}

    def _pairs_table(self, pairs: dict[tuple[int, int], int], listed: Counter[tuple[int, int]]) -> Table:
        has_all = listed.total() == self.flagged.sum()
        rows = [
            [
                Cell(self._name(given), "given"),
                Cell(self._name(other), "suggested"),
                *_flagged_cells(count, listed[given, other], f"given={given}&suggested={other}", has_all),
            ]
            for (given, other), count in pairs.items()
        ]
        introduction = "The commonest suspected mistakes among the flagged labels."
        columns = ["Labelled", "Suggested", *_flagged_columns(has_all)]
        return Table("pairs", "Most confused pairs", introduction, columns, rows)

    def _health_table(self, listed: Counter[int]) -> Table:
        has_all = listed.total() == self.flagged.sum()
        sizes = self.labels[self.seen].bincount(minlength=len(self.transition_matrix))
        flagged = self.labels[self.flagged].bincount(minlength=len(sizes))
        shares = flagged / sizes.clamp_min(1)
        rows = [
            [
                Cell(self._name(label), "heading"),
                Cell.of_count(int(sizes[label])),
                *_flagged_cells(int(flagged[label]), listed[label], f"given={label}", has_all),
                Cell.of_share(float(shares[label])) if sizes[label] else Cell("", "number"),
            ]
            for label in shares.argsort(descending=True, stable=True)[:_LISTED_CLASSES].tolist()
        ]
        introduction = (
            "Of the examples that carry each label, how many are flagged. A label can be reliable although much of "
            "its class went to other labels."
        )
        if len(rows) < len(sizes):
            introduction += f" These are the worst {len(rows)} of {len(sizes):,} classes."
        columns = ["Label", "Examples", *_flagged_columns(has_all), "Share flagged"]
        return Table("health", "Which labels to distrust", introduction, columns, rows)


def _flagged_columns(has_all: bool) -> list[str]:
    return ["Flagged"] if has_all else ["Flagged", "Listed below"]


def _flagged_cells(flagged: int, listed: int, link: str, has_all: bool) -> list[Cell]:
    """The link is on the number that it opens. Unless the page ``has_all`` the flags, that is a second one."""
    opened = Cell.of_count(listed, link if listed else "")
    return [opened] if has_all else [Cell.of_count(flagged), opened]


def audit_from_predictions(
    evidence: Evidence,
    seen: Tensor,
    noise: NoiseModel,
    *,
    margins: Tensor | None = None,
    class_names: Sequence[str] | None = None,
    in_fit: bool = True,
) -> LabelAudit:
    """Score every label and flag the top of the ranking. Rows outside ``seen`` score 0.

    A fit has tested the lower bound from epoch to epoch. Other predictions are tested here.
    """
    scores, alternatives, doubts = score_labels(evidence, noise)
    unseen = ~seen.cpu()
    flagged = highest(scores.masked_fill_(unseen, 0), round(share_to_flag(noise) * int(seen.count_nonzero())))
    labels = evidence.network.classes[:, 0].to("cpu", torch.long, copy=True).masked_fill_(unseen, NO_LABEL)
    return LabelAudit(
        labels=labels,
        scores=scores,
        flagged=flagged,
        suggested=torch.where(flagged, alternatives, labels),
        noise_rate=noise.rate,
        transition_matrix=noise.transition.cpu(),
        noise_interval=plausible_range(noise) if in_fit else sound_range(noise, evidence, seen),
        class_names=class_names,
        margins=None if margins is None else margins.cpu().masked_fill(unseen, torch.nan),
        caveat=caveat(noise, class_names),
        alternatives=alternatives.int(),
        # Where no noise is certain, the posterior's confidence says little.
        doubts=doubts + (1 - certainty(noise)) / 2,
    )
