"""The audit of a multi-label dataset, which ranks (example, label) pairs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy._files import write_csv
from lightning_noisy.audit._indexes import as_frame
from lightning_noisy.audit._result import LabelAudit, identify, most_suspect

if TYPE_CHECKING:
    import pandas as pd

_LISTED_LABELS = 1000


@dataclass(kw_only=True, eq=False)
class MultiLabelAudit:
    """Which (example, label) pairs to re-check. Matrices are ``[examples, labels]``, in dataset order, on the CPU.

    Attributes:
        labels: The given 0 and 1; ``-100`` for an entry that is unobserved or was never trained on.
        scores: The estimated probability that the entry is wrong.
        flagged: The top of the ranking: as many entries as are thought to be wrong.
        suggested: The given labels, with the flagged ones flipped.
        noise_rate: The estimated share of wrong entries among the observed.
        positive_rate: For each label, the share of its true examples that lack it.
        negative_rate: For each label, the share of the other examples that carry it.
        class_names: Shown in place of label numbers.
        ids: Shown beside each position, such as file names.
        caveat: A few sentences if the predictions say too little about the noise rate, and otherwise ``None``.
    """

    labels: Tensor
    scores: Tensor
    flagged: Tensor
    suggested: Tensor
    noise_rate: float
    positive_rate: Tensor = field(repr=False)
    negative_rate: Tensor = field(repr=False)
    class_names: Sequence[str] | None = None
    ids: Sequence[str] | None = field(default=None, repr=False)
    caveat: str | None = None
    # Where each example stands in its file, if the dataset is only part of that file.
    _positions: Tensor | None = field(default=None, repr=False)
    # The pandas index of the inputs, with an entry for each example.
    _index: Any = field(default=None, repr=False)
    # The lines of earlier rounds' corrections.
    _decisions: Sequence[Sequence[Any]] = field(default=(), repr=False)

    @classmethod
    def from_pairs(cls, audit: LabelAudit, num_labels: int) -> MultiLabelAudit:
        """From an audit with two classes, whose rows are the first example's pairs, then the second's, and so on."""
        labels, scores, flagged, suggested = (
            values.view(-1, num_labels) for values in (audit.labels, audit.scores, audit.flagged, audit.suggested)
        )
        positive, negative = (
            (flagged & (suggested == k)).sum(0) / (suggested == k).sum(0).clamp_min(1) for k in (1, 0)
        )
        return cls(
            labels=labels,
            scores=scores,
            flagged=flagged,
            suggested=suggested,
            noise_rate=audit.noise_rate,
            positive_rate=positive,
            negative_rate=negative,
            class_names=audit.class_names,
            caveat=audit.caveat,
        )

    @property
    def ranking(self) -> Tensor:
        """``[pairs, 2]``: the dataset position and label number of each observed entry, most suspect first."""
        return most_suspect(self.scores, self.labels != NO_LABEL)

    def to_frame(self, *, ids: Sequence[Any] | None = None) -> pd.DataFrame:
        """A row per observed pair, most suspect first, with the columns of :meth:`to_csv`."""
        return as_frame(self._columns(pairs := self.ranking, self._ids(ids)), pairs[:, 0], self._index)

    def to_csv(self, path: str | os.PathLike[str], *, ids: Sequence[Any] | None = None) -> None:
        """Write ``index,id,label,given_label,suggested_label,score,flagged``, most suspect first.

        ``label`` names the label, and the next two columns are 0 or 1. ``ids`` has one name per example.
        Text that a spreadsheet would run as a formula gets a leading apostrophe.
        """
        names = self._ids(ids)
        write_csv(path, (self._columns(pairs, names) for pairs in self.ranking.split(1 << 16)), score="{:.7g}")

    def to_html(
        self,
        path: str | os.PathLike[str],
        *,
        ids: Sequence[Any] | None = None,
        show: Callable[[int], Any] | None = None,
        title: str = "Label audit",
        facts: Mapping[str, str] | None = None,
        top: int = 200,
        notes: Sequence[str] = (),
    ) -> None:
        """Write a report as one offline file, in which a reviewer can decide about each suspect.

        Args:
            path: Where to write it.
            ids: A name for each example.
            show: From a dataset position to what to display: a PIL image, an image tensor or text.
            title: The heading.
            facts: More headline figures, by name.
            top: How many suspects to list.
            notes: Sentences to print, such as what was read.
        """
        from lightning_noisy.audit._report import write_page
        from lightning_noisy.audit._review import review_of_tags

        review, given = review_of_tags(self, self._ids(ids), check_count(top, "top", 0), show), self.labels == 1
        spurious, missing = (self.flagged & given).sum(0), (self.flagged & ~given).sum(0)
        worst = (spurious + missing).argsort(descending=True, stable=True)[:_LISTED_LABELS]
        figures = (given.sum(0), spurious, missing, self.negative_rate, self.positive_rate)
        health = zip(map(self._name, worst.tolist()), *(values[worst].tolist() for values in figures), strict=True)
        write_page(path, "pairs.html", self, facts, notes, title=title, health=health, **review)

    def _name(self, label: int) -> str | int:
        return label if self.class_names is None else self.class_names[label]

    def _ids(self, ids: Any) -> list[str] | None:
        ids = self.ids if ids is None else ids
        if ids is not None and len(ids) != len(self.labels):
            raise ValueError(f"Got {len(ids):,} ids for {len(self.labels):,} examples; give one for each, in order.")
        return None if ids is None else [str(name) for name in (ids.tolist() if hasattr(ids, "tolist") else ids)]

    def _columns(self, pairs: Tensor, ids: list[str] | None) -> dict[str, list[Any]]:
        rows, labels = pairs.T
        return identify(rows, self._positions, ids, self._index) | {
            "label": [self._name(label) for label in labels.tolist()],
            "given_label": self.labels[rows, labels].tolist(),
            "suggested_label": self.suggested[rows, labels].tolist(),
            "score": self.scores[rows, labels].tolist(),
            "flagged": self.flagged[rows, labels].tolist(),
        }


def audit_pairs(
    labels: Tensor,
    probs: Tensor,
    positive_rate: Tensor,
    negative_rate: Tensor,
    *,
    class_names: Sequence[str] | None = None,
) -> MultiLabelAudit:
    """From ``[n, q]`` given labels and predicted probabilities, and each label's two rates.

    The rates say how many of a label's ones and zeros are wrong, and the predictions say which.
    """
    labels, positive, negative = labels.cpu().long(), positive_rate.cpu().float(), negative_rate.cpu().float()
    odds = probs.cpu().float().nan_to_num(0.5).logit(1e-6)
    given, observed = labels == 1, labels != NO_LABEL
    size = observed.sum(0)
    true = ((given.sum(0) - negative * size) / (1 - positive - negative)).clamp_min(0).minimum(size)
    spurious = _scaled_to_sum(-odds, given, negative * (size - true))
    scores = spurious + _scaled_to_sum(odds, labels == 0, positive * true)
    wrong = float(scores.sum())
    flagged = torch.zeros(scores.shape, dtype=torch.bool)
    flagged.view(-1)[scores.flatten().argsort(descending=True, stable=True)[: round(wrong)]] = True
    return MultiLabelAudit(
        labels=labels,
        scores=scores,
        flagged=flagged,
        suggested=torch.where(flagged, 1 - labels, labels),
        noise_rate=wrong / max(int(size.sum()), 1),
        positive_rate=positive,
        negative_rate=negative,
        class_names=class_names,
    )


def _scaled_to_sum(odds: Tensor, chosen: Tensor, totals: Tensor) -> Tensor:
    """Shift each column's log-odds until the chosen probabilities sum to its total; the others are 0."""
    # Where nothing is thought wrong there is still an order in which to look.
    totals = totals.clamp_min(1e-6)
    odds, shift = torch.where(chosen, odds, -torch.inf), torch.zeros_like(totals)
    for halving in range(18):
        shift += (totals - (odds + shift).sigmoid_().sum(0)).sign() * 32 / 2**halving
    return (odds + shift).sigmoid_()
