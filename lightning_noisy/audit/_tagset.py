"""Class numbers as IOB or BIOES tags: reading their spans, and writing spans back in the dataset's own scheme."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._tags import CLOSING, OPENING, OUTSIDE, Span, find_spans, scheme_of, split_tag
from lightning_noisy.audit._snapshots import PositionView


class Tagset:
    """Class names that mark spans.

    Args:
        names: They include ``O``.
        sentences: ``[N, T]`` labels, padded with ``-1``. They tell IOB1 from IOB2, which have the same names.
    """

    def __init__(self, names: Sequence[str], sentences: Tensor) -> None:
        self.names = names
        self.outside = names.index(OUTSIDE)
        self._scheme = scheme_of(names)
        self.parts = [split_tag(name, self._scheme) for name in names]
        self.kinds = list(dict.fromkeys(kind for _, kind in self.parts if kind != OUTSIDE))
        prefixes = self._scheme[-4:]
        is_iob1 = prefixes == "BIIB" and self._opens_inside(sentences)
        # For each type, the class of a first, inner, last and only word; and in IOB1, of a first that adjoins its like.
        self._tags: dict[str, list[Any]] = {}
        for kind in self.kinds:
            by_prefix = {prefix: number for number, (prefix, other) in enumerate(self.parts) if other == kind}
            fallback = min(by_prefix.values())
            roles = [by_prefix.get(prefix, fallback) for prefix in ("IIII" if is_iob1 else prefixes or [""] * 4)]
            self._tags[kind] = [*roles, by_prefix.get("B") if is_iob1 else None]

    def spans(self, labels: Sequence[int]) -> list[Span]:
        return find_spans([self.names[label] for label in labels], self._scheme)

    def write(self, spans: Sequence[Span], length: int) -> list[int]:
        labels = [self.outside] * length
        ends = {(span.end, span.kind) for span in spans}
        for start, end, kind in spans:
            first, inner, last, only, adjoining = self._tags[kind]
            labels[start:end] = [only] if end - start == 1 else [first, *[inner] * (end - start - 2), last]
            if adjoining is not None and (start, kind) in ends:
                labels[start] = adjoining
        return labels

    def mend(self, view: PositionView) -> PositionView:
        """With a suggestion that is valid in this scheme, and with every word flagged that it changes."""
        size = len(view.labels)
        suggested = torch.tensor(self.write(self.spans(view.suggested.tolist()), size))
        # An entity may go on beyond the end of a window.
        for place, is_cut in ((0, view.offset > 0), (-1, view.offset + size < view.length)):
            suggested[place] = view.suggested[place] if is_cut else suggested[place]
        return view._replace(suggested=suggested, flagged=view.flagged | (suggested != view.labels))

    def for_script(self) -> dict[str, Any]:
        """The tables by which ``sentences.js`` does the same."""
        numbers = {kind: number for number, kind in enumerate(self.kinds)}
        roles = [[numbers.get(kind), prefix in OPENING, prefix in CLOSING] for prefix, kind in self.parts]
        return {"outside": self.outside, "roles": roles, "tags": list(self._tags.values())}

    def _opens_inside(self, sentences: Tensor) -> bool:
        """Whether nearly all entities begin with ``I-``."""
        before = torch.cat([torch.full_like(sentences[:, :1], self.outside), sentences[:, :-1]], 1)
        counts = sentences[(before == self.outside) & (sentences >= 0)].bincount(minlength=len(self.names)).tolist()
        inside, beginning = (sum(n for n, part in zip(counts, self.parts, strict=True) if part[0] == p) for p in "IB")
        return inside > 9 * beginning
