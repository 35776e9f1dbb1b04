"""The view of labels per token or pixel, which ranks whole sentences or pictures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._files import escape_formula
from lightning_noisy._tags import OUTSIDE
from lightning_noisy.audit._audit import NOT_SAVED, QUEUE_SIZE, Audit, Show, Wording, highest
from lightning_noisy.audit._mask_cards import mask_cards
from lightning_noisy.audit._sentence_cards import sentence_cards
from lightning_noisy.audit._snapshots import PositionView, Snapshots
from lightning_noisy.audit._tagset import Tagset
from lightning_noisy.audit.report import Cards, Matrix, Section, percent
from lightning_noisy.estimation import NoiseEstimate
from lightning_noisy.posterior import Checked

# The largest share of the pictures that is flagged while the network confuses classes.
_MOST_PICTURES = 0.25
# The sentences from which the tagging scheme is told.
_SCHEME_ROWS = 2000


@dataclass(kw_only=True, eq=False)
class PositionAudit(Audit):
    """The :class:`Audit` of labels per token or pixel: which sentences or pictures to re-check, and where.

    Its table is ``index,id,score,flagged,where``, where the last describes the flagged positions.
    ``next_to_review`` gives the most suspect of the unchecked examples.

    Attributes:
        scores: One for each example. An example that was never trained on has 0.
        flagged: The top of the ranking: as many examples as have a disputed word or region. Of pictures, at most a
            quarter while the network still confuses some class.
        noise_rate: The estimated share of the labelled positions that are wrong.
        transition_matrix: ``T[i, j] = P(noisy = j | clean = i)``, over positions.
        background: The class of what is not marked, if one was given or has most of the positions.
        missing_rate: The share of the other classes' positions that are labelled as background.
        caveat: A few sentences on how far to trust the rates, unless they were counted.
    """

    transition_matrix: Tensor = field(repr=False)
    background: int | None = None
    missing_rate: float | None = None
    # A checkpoint already has these tables, which can take over a hundred megabytes.
    snapshots: Snapshots = field(repr=False, metadata=NOT_SAVED)
    # From a row to its labels in the data, as a cell of the corrections, for those that the page cannot edit.
    label_cell: Callable[[int], str] | None = field(default=None, repr=False, metadata=NOT_SAVED)

    @property
    def seen(self) -> Tensor:
        """Marks the examples that were trained on, and had any label."""
        return self.snapshots.seen

    @property
    def wording(self) -> Wording:
        """The nouns of the summary and the report."""
        if not self.snapshots.num_pictures:
            return Wording("sentence", "words", "sentences")
        if self.snapshots.are_slices:
            return Wording("volume", "voxels", "volumes")
        return Wording("picture", "pixels", "pictures")

    def positions(self, row: int) -> PositionView:
        """Where one example is disputed."""
        if not 0 <= (row := int(row)) < len(self.scores):
            raise IndexError(f"There is no example {row}: they are 0 to {len(self.scores) - 1}.")
        view = self.snapshots.view(row, bool(self.flagged[row]))
        return view if self._tagset is None or not view.flagged.any() else self._tagset.mend(view)

    def metrics(self) -> dict[str, float]:
        """With ``missing_rate``, if there is one."""
        return super().metrics() | ({} if self.missing_rate is None else {"missing_rate": self.missing_rate})

    @cached_property
    def _tagset(self) -> Tagset | None:
        """``None`` unless these are sentences, and their classes' names mark spans."""
        names = list(map(str, self.class_names or ()))
        if OUTSIDE not in names or self.snapshots.num_pictures:
            return None
        return Tagset(names, self.snapshots.labels[self.seen.nonzero()[:_SCHEME_ROWS, 0]].long() - 1)

    def _columns(self, entries: Tensor) -> dict[str, list[Any]]:
        flagged = self.flagged[entries].tolist()
        rows = zip(entries.tolist(), flagged, strict=True)
        where = [self._describe(row) if is_flagged else "" for row, is_flagged in rows]
        return {"score": self.scores[entries].tolist(), "flagged": flagged, "where": where}

    def _cards(self, entries: Tensor, show: Show, top: int) -> Cards:
        names = [str(self._name(label)) for label in range(len(self.transition_matrix))]
        views = list(map(self.positions, entries.tolist()))
        # A generator, so that only one full-sized picture is held at a time.
        shown = (show and show(row) for row in entries.tolist())
        if self.snapshots.num_pictures:
            cards = mask_cards(views, shown, names, self.background, self.snapshots.are_slices)
        else:
            cards = sentence_cards(views, list(shown), names, self.background, self._tagset)
            too_long = [row for row in self.sample(min(top, QUEUE_SIZE)) if self.positions(row).is_window]
            cards.template_values["too_long"] = self._identify(torch.tensor(too_long, dtype=torch.long))["id"]
            cards.template_values["has_words"] = show is not None
        for row, values in zip(entries.tolist(), cards.for_script, strict=True):
            if self.label_cell is not None and not values.get("whole"):
                values["cell"] = escape_formula(self.label_cell(row))
        return cards

    def _sections(self, suspects: list[int], show: Show) -> list[Section]:
        sections: list[Section] = [Matrix.of(self.transition_matrix, self._name)] if self._has_measured_noise else []
        if changes := list(map(_changes, map(self.positions, self.flagged.nonzero()[:, 0].tolist()))):
            what = "sampled " * bool(self.snapshots.layouts[:, 2].max() > 1) + self.wording.labels
            given, suggested = torch.cat(changes).T
            sections.insert(0, Matrix.of_flags(given, suggested, self._name, len(self.transition_matrix), what))
        return sections

    def _spot_check(self, size: int) -> list[int]:
        # A window lies around the most disputed word and gives no whole tags, so it cannot count in a random sample.
        return [row for row in self.sample(size) if not self.positions(row).is_window]

    def _population(self) -> str:
        count, words = self.num_corrected, self.wording
        since = f", with {count:,} {words.example if count == 1 else words.examples} already corrected,"
        return f"labelled {words.labels}{since if count else ''}"

    def _how_bad(self) -> str:
        if not (self.num_verified and self.missing_rate) or self.background is None:
            return super()._how_bad()
        unmarked = f"{percent(self.missing_rate)} of what should be marked was left as “{self._name(self.background)}”"
        return f"{super()._how_bad()} In those checked, {unmarked}."

    def _describe(self, row: int) -> str:
        view = self.positions(row)
        if view.places is not None:
            places = (view.flagged.nonzero()[:, 0] + view.offset).tolist()
            given, suggested = (map(self._name, tags[view.flagged].tolist()) for tags in (view.labels, view.suggested))
            return "; ".join(
                f"word {place}: {old} {'is in doubt' if old == new else f'to {new}'}"
                for place, old, new in zip(places, given, suggested, strict=True)
            )
        pairs, counts = _changes(view).unique(dim=0, return_counts=True)
        return "; ".join(
            f"{self._name(int(pairs[i, 0]))} to {self._name(int(pairs[i, 1]))}: {counts[i] / view.labels.numel():.1%}"
            for i in counts.argsort(descending=True, stable=True)[:3]
        )


def _changes(view: PositionView) -> Tensor:
    """The given and the suggested class of each position where they differ, as two columns."""
    return torch.stack([view.labels, view.suggested], -1)[view.labels != view.suggested]


def audit_positions(
    scores: Tensor,
    verdicts: Tensor,
    snapshots: Snapshots,
    estimate: NoiseEstimate,
    is_sure: bool = False,
    verified_rows: Sequence[int] = (),
) -> PositionAudit:
    """Rank the examples, and flag as many as have a disputed position.

    Args:
        scores: For each example, from 0 up.
        verdicts: 1 for a checked example that is right, 2 for one that is not, and 0 for the others.
        snapshots: Of every example.
        estimate: Of the noise, over positions.
        is_sure: Whether the network tells all the classes apart.
        verified_rows: The checked examples that were drawn at random.
    """
    scores = (scores / (1 + scores)).where(verdicts == 0, verdicts - 1.0)
    count = int((snapshots.count_flags() > 0).sum())
    # A network that confuses classes gets some region of nearly every picture wrong, so there the count says little.
    if not is_sure and snapshots.num_pictures:
        count = min(count, math.ceil(_MOST_PICTURES * snapshots.num_pictures))
    count = max(count, int((verdicts == 2).sum()))
    flagged = highest(scores.nan_to_num(torch.inf), count)
    verified = torch.zeros_like(flagged)
    verified[list(verified_rows)] = True
    rows = ((verdicts > 0) | verified).nonzero()[:, 0]
    return PositionAudit(
        scores=scores,
        flagged=flagged & (scores > 0),
        noise_rate=estimate.rate,
        noise_interval=estimate.interval,
        transition_matrix=estimate.transition,
        caveat=estimate.caveat,
        snapshots=snapshots,
        # The true labels of a whole sentence or picture are no one class.
        checked=Checked(rows, torch.full_like(rows, NO_LABEL), verified[rows]) if len(rows) else None,
    )


def level_with_fitted(
    audit: PositionAudit, fitted: Tensor | Sequence[int], held_out: Tensor | Sequence[int]
) -> PositionAudit:
    """The network disputes more in examples that it never trained on, which would fill the top of the ranking.

    They are a random sample, so their scores are scaled to the mean of the others', and flagged from the same score on.
    """
    fitted, held_out = (torch.as_tensor(rows, dtype=torch.long) for rows in (fitted, held_out))
    if audit.checked is not None:
        fitted, held_out = (rows[~torch.isin(rows, audit.checked.rows)] for rows in (fitted, held_out))
    odds = audit.scores / (1 - audit.scores)
    if not (len(fitted) and len(held_out) and odds[held_out].mean() > odds[fitted].mean()):
        return audit
    levelled = odds[held_out] * odds[fitted].mean() / odds[held_out].mean()
    scores, flagged = audit.scores.clone(), audit.flagged.clone()
    scores[held_out] = levelled / (1 + levelled)
    flagged[held_out] &= scores[held_out] > scores[fitted].where(~flagged[fitted], 0).max()
    return replace(audit, scores=scores, flagged=flagged)
