"""The view of several tags per example, which ranks (example, label) pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._audit import Audit, Show, Wording, highest
from lightning_noisy.audit._label_audit import LabelAudit
from lightning_noisy.audit.report import COLUMNS, Cards, Cell, Section, Table, display
from lightning_noisy.estimation import TopPredictions, count_true_ones
from lightning_noisy.posterior import ProbeVerdict, chance_wrong, sample_of, sampling_error

_LISTED_LABELS, _LISTED_TAGS = 1000, 20
# These only bound the cost.
_JUDGED_PAIRS, _JUDGED_EXAMPLES = 1 << 14, 100


@dataclass(kw_only=True, eq=False)
class MultiLabelAudit(Audit):
    """The :class:`Audit` of several tags per example. Its tensors are ``[examples, labels]``.

    Its table has a row for each observed pair: ``index,id,label,given_label,suggested_label,score,flagged``, where
    ``label`` names the tag and the next two are 0 or 1. ``sample`` and ``next_to_review`` give whole examples, the
    latter those with the most entries expected to be wrong. ``verified=`` takes no tags, so ``noise_interval`` is
    never a confidence interval.

    Attributes:
        labels: The given 0 and 1; ``-100`` for an entry that is unobserved or was never trained on.
        scores: The estimated probability that the entry is wrong. It is as well calibrated as the predictions.
        suggested: The given labels, with the flagged ones flipped.
        noise_rate: The estimated share of wrong entries among the observed.
        positive_rate: For each label, the share of its true examples that lack it.
        negative_rate: For each label, the share of the other examples that carry it.
    """

    labels: Tensor
    suggested: Tensor
    positive_rate: Tensor = field(repr=False)
    negative_rate: Tensor = field(repr=False)

    @classmethod
    def from_pairs(cls, audit: LabelAudit, num_labels: int) -> Self:
        """From an audit with two classes, whose rows are the first example's pairs, then the second's, and so on."""
        labels = audit.labels.view(-1, num_labels)
        scores = chance_wrong(audit.scores).view(-1, num_labels)
        zeros, ones = ((labels == given).sum(0) for given in (0, 1))
        missing, spurious = ((scores * (labels == given)).sum(0) for given in (0, 1))
        return cls(
            labels=labels,
            scores=scores,
            flagged=audit.flagged.view(-1, num_labels),
            suggested=audit.suggested.view(-1, num_labels),
            noise_rate=audit.noise_rate,
            noise_interval=audit.noise_interval,
            positive_rate=missing / (ones - spurious + missing).clamp_min(1),
            negative_rate=spurious / (zeros - missing + spurious).clamp_min(1),
            class_names=audit.class_names,
            caveat=audit.caveat,
            duplicates=audit.duplicates,
            outliers=audit.outliers,
        )

    @property
    def seen(self) -> Tensor:
        """Marks the examples with any observed entry."""
        return (self.labels != NO_LABEL).any(1)

    @property
    def wording(self) -> Wording:
        """The nouns of the summary and the report."""
        return Wording(labels="(example, label) pairs", entries="pairs")

    @property
    def ranking(self) -> Tensor:
        """``[pairs, 2]``: the dataset position and label number of each observed entry, most suspect first."""
        return torch.stack(self._split(self._ranked_entries()), 1)

    def _columns(self, entries: Tensor) -> dict[str, list[Any]]:
        rows, tags = self._split(entries)
        given = self.labels if self.given_labels is None else self.given_labels
        return {
            "label": list(map(self._name, tags.tolist())),
            "given_label": given[rows, tags].tolist(),
            "suggested_label": self.suggested[rows, tags].tolist(),
            "score": self.scores[rows, tags].tolist(),
            "flagged": self.flagged[rows, tags].tolist(),
        }

    def _cards(self, entries: Tensor, show: Show, top: int) -> Cards:
        for_template, for_script, cells = [], [], self._class_cells(self.labels.shape[1])
        for row, tag in torch.stack(self._split(entries), 1).tolist():
            given, name = int(self.labels[row, tag]), self._name(tag)
            others = [self._name(other) for other in (self.labels[row] == 1).nonzero()[:, 0].tolist() if other != tag]
            for_template.append({"tag": name, "is_given": given == 1, "others": others, **display(show and show(row))})
            for_script.append({"given": given, "suggested": 1 - given, "tag": cells[tag]})
        return Cards(
            template="tags.html",
            script="classes.js",
            class_names=["0", "1"],
            for_template=for_template,
            for_script=for_script,
            columns=(*COLUMNS, "tag"),
        )

    def _sections(self, suspects: list[int], show: Show) -> list[Section]:
        given = self.labels == 1
        counts = torch.stack([given.sum(0), (self.flagged & given).sum(0), (self.flagged & ~given).sum(0)], 1)
        rows = [
            [
                Cell(self._name(tag), "heading"),
                *map(Cell.of_count, counts[tag].tolist()),
                Cell.of_share(float(counts[tag, 1] / counts[tag, 0])) if counts[tag, 0] else Cell("", "number"),
            ]
            for tag in self.flagged.sum(0).argsort(descending=True, stable=True)[:_LISTED_LABELS].tolist()
        ]
        introduction = (
            "For each label, how often it is disputed where it is given, and where it is not. A label that is rare or "
            "hard to predict is disputed more, also when it is right."
        )
        columns = ["Label", "Given to", "Flagged spurious", "Flagged missing", "Share flagged spurious"]
        return [Table("health", "Labels", introduction, columns, rows)]

    def _labels_to_compare(self) -> Tensor:
        return self.labels

    def _label_text(self, row: int) -> str:
        return ", ".join(str(self._name(tag)) for tag in (self.labels[row] == 1).nonzero()[:_LISTED_TAGS, 0].tolist())

    def _after_spot_check(self) -> tuple[str, str]:
        step, queue = super()._after_spot_check()
        where = "your data" if self.file_rows is None else "a new column, and pass that as --true-label"
        return f"{step} For the true rate, check every label of some random examples in {where}.", queue

    def _ranked_entries(self) -> Tensor:
        entries = super()._ranked_entries()
        return entries[self.labels.flatten()[entries] != NO_LABEL]

    def _num_entries(self) -> int:
        return int((self.labels != NO_LABEL).sum())

    def _spot_check(self, size: int) -> list[int]:
        # A card asks about one tag, and a spot check would have to ask about all of an example's.
        return []

    def _split(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """The example and the tag of each entry."""
        return self._rows_of(entries), entries % self.labels.shape[1]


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
    labels = labels.cpu().long()
    positive_rate, negative_rate = positive_rate.cpu().float(), negative_rate.cpu().float()
    log_odds = probs.cpu().float().nan_to_num(0.5).logit(1e-6)
    ones, zeros = labels == 1, labels == 0
    observed = (labels != NO_LABEL).sum(0)
    true_ones = count_true_ones(ones.sum(0), observed, positive_rate, negative_rate).clamp_min(0).minimum(observed)
    spurious = _scaled_to_sum(-log_odds, ones, negative_rate * (observed - true_ones))
    scores = spurious + _scaled_to_sum(log_odds, zeros, positive_rate * true_ones)
    wrong = float(scores.sum())
    flagged = highest(scores.flatten(), round(wrong)).view(scores.shape)
    size = max(int(observed.sum()), 1)
    disputed = int((ones & (log_odds < 0) | zeros & (log_odds > 0)).sum())
    low, high = _plausible_range(wrong / size, disputed / size, max(int(observed.max()), 1))
    return MultiLabelAudit(
        labels=labels,
        scores=scores,
        flagged=flagged,
        suggested=torch.where(flagged, 1 - labels, labels),
        noise_rate=wrong / size,
        noise_interval=(low if low and _shows_noise(labels, log_odds) else 0.0, high),
        positive_rate=positive_rate,
        negative_rate=negative_rate,
        class_names=class_names,
    )


def _plausible_range(rate: float, disputed: float, num_examples: int) -> tuple[float, float]:
    """The flip rates and the predictions each say how many entries are wrong, and a perfect model's would agree.

    So their difference is allowed for on both sides. The entries of one example are not independent, so the sampling
    error is that of the examples.
    """
    allowance = abs(disputed - rate) + sampling_error(rate, num_examples)
    return max(rate - allowance, 0.0), min(rate + allowance, 1.0)


def _shows_noise(labels: Tensor, log_odds: Tensor) -> bool:
    """Whether the disputes look like wrong labels. The flip rates also count the mistakes of a weak model."""
    tags = labels.shape[1]
    rows = sample_of((labels != NO_LABEL).any(1).nonzero()[:, 0], max(_JUDGED_PAIRS // tags, _JUDGED_EXAMPLES))
    given, yes = labels[rows].flatten(), log_odds[rows].flatten().sigmoid()
    # An unobserved pair has no prediction.
    probs = torch.stack([1 - yes, yes], 1) * (given != NO_LABEL)[:, None]
    return ProbeVerdict.of(TopPredictions.from_dense(probs, given.clamp_min(0)), 2, tags).is_sound


def _scaled_to_sum(log_odds: Tensor, chosen: Tensor, totals: Tensor) -> Tensor:
    """Shift each column's log-odds, by bisection, until the chosen probabilities sum to its total. The others are 0."""
    # Where nothing is thought wrong there is still an order in which to look.
    totals = totals.clamp_min(1e-6)
    log_odds = torch.where(chosen, log_odds, -torch.inf)
    shift = torch.zeros_like(totals)
    for halving in range(18):
        shift += (totals - (log_odds + shift).sigmoid_().sum(0)).sign() * 32 / 2**halving
    return (log_odds + shift).sigmoid_()
