"""A reviewed source of sentences or masks, with its splits in one list."""

from collections.abc import Sequence
from pathlib import Path

from lightning_noisy.app.datasets._corrections import apply_review
from lightning_noisy.app.datasets._position_source import PositionSource, has_labels, ranges
from lightning_noisy.app.datasets._source import Rows, Source


class PositionReview:
    def __init__(self, source: Source, paths: Sequence[Path], limited: bool) -> None:
        apply_review(source, paths, limited)
        review = source.review
        assert review is not None and source.ids is not None and source.features is not None
        self.truth = {row: labels for row, labels in enumerate(review.truth) if has_labels(labels)}
        self.lines = review.lines
        self.verified = set(review.verified.nonzero()[:, 0].tolist())
        self.decided = set(review.corrected.nonzero()[:, 0].tolist())
        self.left_out = self.decided - self.truth.keys()
        empty = Rows([], [])
        parts = [Rows(source.train.inputs, review.given), source.validation or empty, source.test or empty]
        sets = source.checked | ({"true-label": source.true_labels} if source.true_labels else {})
        self._source = PositionSource(
            source.kind,
            [item for part in parts for item in part.inputs],
            [labels for part in parts for labels in part.labels],
            ranges([part.labels for part in parts]),
            source.class_names,
            source.index,
            source.ids,
            {role: {row: true for row, true in enumerate(sets[role]) if has_labels(true)} for role in sets},
            source.features,
            source.notes,
            source.unseen_names,
        )

    def is_changed(self, row: int) -> bool:
        return row in self.truth and bool(
            ((self.truth[row] != self._source.labels[row]) & (self.truth[row] >= 0)).any()
        )
