"""Which labels a cleaned dataset changes, and why. ``benchmarks/cleaning.py`` measures the policies."""

import re
from collections.abc import Collection, Iterable
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_choice
from lightning_noisy.posterior import chance_wrong

POLICIES = ("auto", "checked", "relabel", "drop")
#: The columns that a cleaned table gains.
ORIGINAL, REASON = "original_label", "label_change"
#: A class with fewer upheld labels than this, and than half of the average class, keeps all its rows.
SMALL_CLASS = 30


class Changes(NamedTuple):
    """The labels before and after cleaning, with ``-100`` for none, and the reason for each row that changes."""

    given: Tensor
    cleaned: Tensor
    reasons: dict[int, str]

    def settled(self, checked: Tensor, truth: Tensor) -> "Changes":
        """With the ``truth`` where labels were ``checked``. A negative truth is none of the classes."""
        cleaned = truth.masked_fill(truth < 0, NO_LABEL).where(checked, self.cleaned)
        changed = cleaned != self.given
        reasons = {row: self.reasons.get(row, "") for row in _rows_with(changed)}
        reasons |= dict.fromkeys(_rows_with(changed & checked), "checked")
        reasons |= dict.fromkeys(_rows_with(changed & checked & (truth < 0)), "dropped in review")
        return Changes(self.given, cleaned, reasons)

    def left_alone(self, audit: Any) -> int:
        """How many flagged labels stay as they were, if that is most of them and a spot check could tell more."""
        left = int((audit.flagged & (self.cleaned == self.given)).sum())
        can_check = self.given.ndim == 1 and not audit.num_verified and not hasattr(audit, "consensus")
        return left if can_check and 2 * left > int(audit.flagged.sum()) else 0


def changes_of(audit: Any, policy: str = "auto") -> Changes:
    """For an audit of one class, or of several tags, per example. Checked labels win under every policy."""
    check_choice(policy, "policy", POLICIES)
    labels = audit.labels.long()
    reason = "suggested"
    if policy == "checked":
        cleaned = labels
    elif policy == "drop":
        flagged = audit.flagged if labels.ndim == 1 else audit.flagged.any(1, keepdim=True)
        cleaned, reason = labels.masked_fill(flagged, NO_LABEL), "dropped as flagged"
    elif policy == "auto" and hasattr(audit, "consensus"):
        cleaned, reason = audit.consensus.long(), "consensus"
    else:
        chosen = audit.flagged if policy == "relabel" else _supported(audit)
        cleaned = audit.suggested.long().where(chosen & (audit.suggested >= 0), labels)
    # A run's audit already has a review's corrections among its labels.
    given = labels if (before := getattr(audit, "given_labels", None)) is None else before.long()
    checked, truth = given != labels, labels.clone()
    if audit.checked is not None:
        checked[audit.checked.rows] = True
        truth[audit.checked.rows] = audit.checked.labels.long()
    return Changes(given, cleaned, dict.fromkeys(_rows_with(cleaned != given), reason)).settled(checked, truth)


def record_names(columns: Collection[Any]) -> tuple[str, str]:
    """Free names for the original label and the reason. A table that is cleaned again keeps its earlier record."""
    pairs = ((f"{ORIGINAL}_{n}", f"{REASON}_{n}") if n > 1 else (ORIGINAL, REASON) for n in count(1))
    return next(pair for pair in pairs if not any(name in columns for name in pair))


def record_columns(columns: Iterable[str]) -> list[str]:
    """Those that :func:`record_names` may have given."""
    return [name for name in columns if re.fullmatch(rf"({ORIGINAL}|{REASON})(_\d+)?", name)]


def _supported(audit: Any) -> Tensor:
    """The flagged labels that the evidence is enough to change."""
    labels = audit.labels.long()
    chances = chance_wrong(audit.scores) if labels.ndim == 1 else audit.scores
    size = int((labels != NO_LABEL).sum())
    found = 0 if audit.checked is None else int(audit.flagged[audit.checked.rows].sum())
    certain, estimated = audit.noise_interval[0] * size, audit.noise_rate * size
    chosen = audit.flagged & (chances > 0.5)
    # The chances rest on the estimated rate. Unless half of that is certain, no more labels change than must be wrong.
    if certain - found < max((estimated - found) / 2, 1):
        ranking = audit.scores.masked_fill(~chosen, 0).flatten().argsort(descending=True, stable=True)
        chosen = chosen.flatten().index_fill(0, ranking[int(certain) :], False).view_as(chosen)
    # Where a spot check finds most flags false, changing them would add wrong labels.
    if (precision := getattr(audit, "precision", None)) is not None and precision < 0.5:
        chosen[:] = False
    return chosen & ~_of_small_classes(labels, chances)


def _of_small_classes(labels: Tensor, chances: Tensor) -> Tensor:
    """Marks their labels. A model that has not learned a class is sure that all of those are wrong."""
    seen = labels != NO_LABEL
    upheld = seen & (chances <= 0.5)
    if labels.ndim == 2:
        sizes = (upheld & (labels == 1)).sum(0)
        return (sizes < min(SMALL_CLASS, float(sizes.float().mean()) / 2)) & (labels == 1)
    sizes = labels[upheld].bincount(minlength=int(labels.max()) + 1)
    return (sizes < min(SMALL_CLASS, int(sizes.sum()) / len(labels[seen].unique()) / 2))[labels.clamp_min(0)]


def _rows_with(marked: Tensor) -> list[int]:
    return torch.nonzero(marked if marked.ndim == 1 else marked.any(1))[:, 0].tolist()
