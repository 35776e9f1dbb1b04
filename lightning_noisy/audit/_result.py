"""The result of an audit."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy._files import write_csv
from lightning_noisy.audit._indexes import as_frame
from lightning_noisy.audit._queues import spot_check, worth_reviewing
from lightning_noisy.posterior import Checked

if TYPE_CHECKING:
    import pandas as pd


@dataclass(kw_only=True, eq=False)
class LabelAudit:
    """Which labels to re-check. Every tensor is in dataset order, on the CPU.

    Attributes:
        labels: The given labels; ``-100`` for an example that has none or was never trained on.
        scores: From 0 to 1; higher is more suspect.
        flagged: The top of the ranking: the labels worth a second look.
        suggested: The likeliest other class where flagged, and the given label elsewhere.
        noise_rate: The estimated share of wrong labels.
        transition_matrix: ``T[i, j] = P(noisy = j | clean = i)``.
        noise_interval: With verified rows, a 95% confidence interval for it. Without, only a plausible range, most of
            whose width is the doubt about which disputed labels are the model's own mistakes.
        class_names: Shown in place of class numbers.
        ids: Shown beside each position, such as file names.
        margins: From a fit, each label's area under the margin before memorisation: its logit's mean lead over
            the best other. Low is suspect; NaN for an example that was not trained on.
        caveat: A few sentences if the predictions say too little about the noise rate, and otherwise ``None``.
        precision: The share of the flags on unchecked rows that are right, if any verified row would have been flagged.
        precision_interval: Its 95% confidence interval.
        accuracy: The model's true accuracy, if there are verified rows that it never trained on: that of ``probs``,
            or of a run's model on its held-out rows.
        accuracy_interval: Its 95% confidence interval.
    """

    labels: Tensor
    scores: Tensor
    flagged: Tensor
    suggested: Tensor
    noise_rate: float
    transition_matrix: Tensor = field(repr=False)
    noise_interval: tuple[float, float]
    class_names: Sequence[str] | None = None
    ids: Sequence[str] | None = field(default=None, repr=False)
    margins: Tensor | None = field(default=None, repr=False)
    caveat: str | None = None
    precision: float | None = None
    precision_interval: tuple[float, float] | None = None
    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None
    _checked: Checked | None = field(default=None, repr=False)
    # The likeliest class besides the label, flagged or not.
    _others: Tensor | None = field(default=None, repr=False)
    # The chance that the likeliest class is not the true one.
    _doubts: Tensor | None = field(default=None, repr=False)
    # How many labels a review has already changed, and on how many true labels a run has counted the rate.
    _corrected: int = field(default=0, repr=False)
    _counted: int = field(default=0, repr=False)
    # The rows that a run's model did not train on.
    _held_out: Tensor | None = field(default=None, repr=False)
    # What the caveat says about the checked labels.
    _warning: str | None = field(default=None, repr=False)
    # The lines of earlier rounds' corrections, if they came from files.
    _decisions: Sequence[Sequence[Any]] | None = field(default=None, repr=False)
    # Where each example stands in its file, if the dataset is only part of that file.
    _positions: Tensor | None = field(default=None, repr=False)
    # The pandas index of the inputs, with an entry for each example.
    _index: Any = field(default=None, repr=False)
    # What the report draws unless it is given other curves.
    _curves: Mapping[str, Sequence[float]] = field(default_factory=dict, repr=False)

    @property
    def ranking(self) -> Tensor:
        """Dataset positions, most suspect first."""
        return self.scores.argsort(descending=True, stable=True)

    @property
    def num_verified(self) -> int:
        """How many randomly drawn rows the estimate rests on."""
        return 0 if self._checked is None else int(self._checked.verified.sum())

    def sample(self, n: int, seed: int = 0) -> list[int]:
        """Rows to check for ``verified=``, drawn at random from those not yet verified. Check them in order."""
        return spot_check(self.labels, self._checked, self._held_out, seed)[: check_count(n, "n", 0)].tolist()

    def next_to_review(self, n: int, seed: int = 0) -> list[int]:
        """Unchecked rows whose review should help the model most, for ``reviewed=``: those in most doubt, varied."""
        doubts = 0.5 - (self.scores - 0.5).abs() if self._doubts is None else self._doubts
        order = worth_reviewing(self.labels, doubts, self._checked, self._held_out, seed)
        return order[: check_count(n, "n", 0)].tolist()

    def to_frame(self) -> pd.DataFrame:
        """A row per example, most suspect first, with the columns of :meth:`to_csv` and the index of pandas inputs."""
        return as_frame(self._columns(rows := self.ranking), rows, self._index)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write ``index,id,given_label,suggested_label,score,flagged``, most suspect first.

        Text that a spreadsheet would run as a formula gets a leading apostrophe.
        """
        write_csv(path, map(self._columns, self.ranking.split(1 << 16)), score="{:.7g}")

    def to_html(
        self,
        path: str | os.PathLike[str],
        *,
        show: Callable[[int], Any] | None = None,
        title: str = "Label audit",
        facts: Mapping[str, str] | None = None,
        top: int = 500,
        curves: Mapping[str, Sequence[float]] | None = None,
        comparison: Mapping[str, Tensor] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        """Write a report as one offline file, in which a reviewer can check labels.

        Args:
            path: Where to write it.
            show: From a dataset position to what to display: a PIL image, an image tensor or text.
            title: The heading.
            facts: More headline figures, by name.
            top: How many suspects to list. The spot check and the rows worth reviewing have as many, up to 100.
            curves: A value per epoch, by name. Names with "accuracy" share a chart, as do those with "loss".
            comparison: Two entries, the method and then its baseline: by name, a bool vector of the held-out
                rows that each got right. The report says whether the difference is within chance.
            notes: Sentences to print, such as what was read.
        """
        from lightning_noisy.audit._report import class_sections, write_page

        top, curves = check_count(top, "top", 0), self._curves if curves is None else curves
        write_page(
            path, "report.html", self, facts, notes, title=title, **class_sections(self, top, show, curves, comparison)
        )

    def _name(self, label: int) -> str | int | None:
        if label == NO_LABEL:
            return None
        return label if self.class_names is None else self.class_names[label]

    def _columns(self, rows: Tensor) -> dict[str, list[Any]]:
        return identify(rows, self._positions, self.ids, self._index) | {
            "given_label": [self._name(label) for label in self.labels[rows].tolist()],
            "suggested_label": [self._name(label) for label in self.suggested[rows].tolist()],
            "score": self.scores[rows].tolist(),
            "flagged": self.flagged[rows].tolist(),
        }


def most_suspect(scores: Tensor, chosen: Tensor) -> Tensor:
    """The indices of the chosen entries, as ``nonzero`` gives them, by falling score."""
    return chosen.nonzero()[scores[chosen].argsort(descending=True, stable=True)]


def identify(
    rows: Tensor, positions: Tensor | None, ids: Sequence[str] | None, keys: Any = None
) -> dict[str, list[Any]]:
    """The columns ``index`` and ``id`` of an audit's table. With no ids, a pandas index may give them."""
    index = (rows if positions is None else positions[rows]).tolist()
    if ids is None and keys is not None and (own := keys[rows.numpy()].tolist()) != index:
        return {"index": index, "id": list(map(str, own))}
    return {"index": index, "id": index if ids is None else [ids[row] for row in rows.tolist()]}
