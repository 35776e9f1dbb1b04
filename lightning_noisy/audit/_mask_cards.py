"""Pictures as the report shows them: alone, under the given mask, and with the disputed region outlined."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._orientation import Turn, find_turn
from lightning_noisy.audit._snapshots import PositionView
from lightning_noisy.audit.report import Cards, as_image, as_tensor, colour, data_url, display

_LONGEST_SIDE = 512
# The characters that an example's pictures may take in the page.
_BUDGET = 24_000
_LEGEND_CLASSES = 16
_LISTED_DISPUTES = 3
_UNLABELLED = "#000000"
# How much a mask, and the suggestion within an outline, hide of the picture.
_MASK_ALPHA, _SUGGESTION_ALPHA = 150, 110


def mask_cards(
    views: Sequence[PositionView], shown: Iterable[Any], names: list[str], background: int | None, are_slices: bool
) -> Cards:
    """``shown`` has what ``show`` gave for each view, or ``None``."""
    painter = _Painter(names, background, are_slices)
    return Cards(
        template="masks.html",
        script="masks.js",
        class_names=names,
        for_template=list(map(painter.card, views, shown)),
        for_script=[{} for _ in views],
    )


class _Painter:
    """Gives each class a colour, and leaves the background clear."""

    def __init__(self, names: list[str], background: int | None, are_slices: bool) -> None:
        self.names = dict(enumerate(names)) | {NO_LABEL: "no label"}
        marked = [label for label in range(len(names)) if label != background]
        self.colours = {label: colour(number) for number, label in enumerate(marked)} | {NO_LABEL: _UNLABELLED}
        self.are_slices = are_slices

    def card(self, view: PositionView, example: Any) -> dict[str, Any]:
        """The values for the template. ``example`` is what ``show`` gave, or ``None``."""
        example = self._slice_of(as_tensor(example), view.offset)
        original, seen = as_image(example), as_image(view.picture)
        turn = None
        if original is not None and view.picture is not None:
            turn = find_turn(view.picture, torch.from_numpy(np.array(original)).permute(2, 0, 1))
        backdrop, beside = (seen, original) if turn is None else (original, None)
        labels, flagged, suggested = map((turn or Turn()).apply, (view.labels, view.flagged, view.suggested))
        width, height = labels.shape[::-1] if backdrop is None else backdrop.size
        budget = _BUDGET if backdrop is None or beside is None else _BUDGET // 2
        present, areas = labels.unique(return_counts=True)
        disputes = self._disputes(labels[flagged], suggested[flagged], labels.numel())
        in_disputes = {entry for _, entry, _ in disputes}
        others = map(self._entry, suggested[flagged].unique().tolist())
        return {
            "backdrop": backdrop and _compressed(backdrop, budget),
            "original": beside and _compressed(beside, budget),
            "ratio": round(width / height, 4),
            "size": labels.shape[::-1],
            "mask": self._layer(labels, _MASK_ALPHA),
            "legend": [
                self._entry(label) for label in present[areas.argsort(descending=True)][:_LEGEND_CLASSES].tolist()
            ],
            "unlisted": max(len(present) - _LEGEND_CLASSES, 0),
            "suggestion": self._layer(suggested, _SUGGESTION_ALPHA, flagged),
            "outline": _outline(flagged),
            "disputes": disputes,
            "also": [entry for entry in others if entry not in in_disputes][:_LEGEND_CLASSES],
            "slice": view.offset if self.are_slices else None,
            "text": display(example).get("text", "")[:1000] if original is None else "",
        }

    def _slice_of(self, example: Any, number: int) -> Any:
        """Of a whole volume, ``[D, H, W]`` or ``[channels, D, H, W]``, the slice that the view has."""
        if not self.are_slices or not isinstance(example, Tensor) or example.ndim < 3:
            return example
        if example.ndim == 3 and {example.shape[0], example.shape[2]} & {1, 3}:
            return example
        return example[..., number, :, :] if number < example.shape[-3] else None

    def _entry(self, label: int) -> tuple[str, str | None]:
        return self.names[label], self.colours.get(label)

    def _disputes(self, given: Tensor, suggested: Tensor, area: int) -> list[tuple[Any, ...]]:
        """The largest: the given class, the suggested one, and the share of the picture."""
        pairs, counts = torch.stack([given, suggested], 1).unique(dim=0, return_counts=True)
        largest = counts.argsort(descending=True, stable=True)[:_LISTED_DISPUTES]
        return [(*map(self._entry, pairs[i].tolist()), int(counts[i]) / area) for i in largest]

    def _layer(self, labels: Tensor, alpha: int, shown: Tensor | None = None) -> str:
        """A PNG in the classes' colours, clear where nothing is shown."""
        present, places = labels.unique(return_inverse=True)
        codes = [None, *map(self.colours.get, present.tolist())]
        palette = np.array([[*bytes.fromhex(code[1:]), alpha] if code else [0] * 4 for code in codes], np.uint8)
        places = (places + 1 if shown is None else (places + 1) * shown).contiguous().numpy()
        return data_url(Image.fromarray(palette[places]), "png")


def _compressed(picture: Image.Image, budget: int) -> str:
    """Without loss if that fits the budget, and otherwise as the largest JPEG that does."""
    picture = picture.copy()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    if picture.width * picture.height <= 64 * 64 and len(url := data_url(picture, "png")) <= budget:
        return url
    quality = 90 if max(picture.size) <= 128 else 75
    while len(url := data_url(picture, "jpeg", quality=quality)) > budget:
        side = int(max(picture.size) * min((budget / len(url)) ** 0.5, 0.9))
        picture.thumbnail((side, side))
    return url


def _outline(region: Tensor) -> str:
    """An SVG path along the edges of the marked pixels, which stays thin and sharp at any size."""
    steps = []
    for direction, grid in (("h", region), ("v", region.T)):
        edges = F.pad(grid.char(), (1, 1, 1, 1)).diff(dim=0).abs().diff(dim=1)
        starts, ends = (edges == 1).nonzero().tolist(), (edges == -1).nonzero()[:, 1].tolist()
        for (line, start), end in zip(starts, ends, strict=True):
            x, y = (start, line) if direction == "h" else (line, start)
            steps.append(f"M{x} {y}{direction}{end - start}")
    return "".join(steps)
