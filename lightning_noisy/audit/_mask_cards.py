"""Pictures as the report shows them: alone, under the given mask, and with the disputed region outlined."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._colours import colour
from lightning_noisy.audit._examples import as_image, as_tensor, data_url, display
from lightning_noisy.audit._orientation import Turn, find_turn
from lightning_noisy.audit._positions import PositionAudit, PositionView

# The longest side of a picture, and the characters that an example's pictures may take in the page.
_SIDE, _BUDGET = 512, 24_000
_LEGEND, _PAIRS = 16, 3
_UNLABELLED = "#000000"
# How much a mask, and the suggestion within an outline, hide of the picture.
_MASK_ALPHA, _SUGGESTION_ALPHA = 150, 110


class MaskCards:
    """The background is left clear."""

    def __init__(self, audit: PositionAudit, names: list[str]) -> None:
        self.names, self.background = dict(enumerate(names)) | {NO_LABEL: "no label"}, audit.background
        marked = [label for label in range(len(names)) if label != self.background]
        self.colours = {label: colour(number) for number, label in enumerate(marked)} | {NO_LABEL: _UNLABELLED}
        # Only a volume has a slice's number.
        self.are_slices = bool(audit._snapshots.layouts[:, [3, 5]].any())

    def card(self, view: PositionView, example: Any) -> dict[str, Any]:
        """The values for the template. ``example`` is what ``show`` gave, or ``None``."""
        example = self._slice_of(as_tensor(example), view.offset)
        original, seen, turn = as_image(example), as_image(view.picture), None
        if original is not None and view.picture is not None:
            turn = find_turn(view.picture, torch.from_numpy(np.array(original)).permute(2, 0, 1))
        backdrop, beside = (seen, original) if turn is None else (original, None)
        labels, flagged, suggested = map((turn or Turn()).apply, (view.labels, view.flagged, view.suggested))
        width, height = labels.shape[::-1] if backdrop is None else backdrop.size
        budget = _BUDGET if backdrop is None or beside is None else _BUDGET // 2
        present, areas = labels.unique(return_counts=True)
        disputes = self._disputes(labels[flagged], suggested[flagged], labels.numel())
        others = map(self._entry, suggested[flagged].unique().tolist())
        return {
            "backdrop": backdrop and _compressed(backdrop, budget),
            "original": beside and _compressed(beside, budget),
            "ratio": round(width / height, 4),
            "size": labels.shape[::-1],
            "mask": self._layer(labels, _MASK_ALPHA),
            "legend": [self._entry(label) for label in present[areas.argsort(descending=True)][:_LEGEND].tolist()],
            "unlisted": max(len(present) - _LEGEND, 0),
            "suggestion": self._layer(suggested, _SUGGESTION_ALPHA, flagged),
            "outline": _outline(flagged),
            "disputes": disputes,
            "also": [entry for entry in others if all(entry != own[1] for own in disputes)][:_LEGEND],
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
        largest = counts.argsort(descending=True, stable=True)[:_PAIRS]
        return [(*map(self._entry, pairs[i].tolist()), int(counts[i]) / area) for i in largest]

    def _layer(self, labels: Tensor, alpha: int, shown: Tensor | None = None) -> str:
        """A PNG in the classes' colours, clear where nothing is shown."""
        present, places = labels.unique(return_inverse=True)
        colours = [self.colours.get(label) for label in present.tolist()]
        palette = np.array([[*bytes.fromhex(own[1:]), alpha] if own else [0] * 4 for own in [None, *colours]], np.uint8)
        places = (places + 1 if shown is None else (places + 1) * shown).contiguous().numpy()
        if len(palette) > 256:
            return data_url(Image.fromarray(palette[places]), "png")
        layer = Image.fromarray(places.astype(np.uint8))
        layer.putpalette(palette.tobytes(), "RGBA")
        return data_url(layer, "png")


def _compressed(picture: Image.Image, budget: int) -> str:
    """Without loss if that fits the budget, and otherwise as the largest JPEG that does."""
    picture = picture.copy()
    picture.thumbnail((_SIDE, _SIDE))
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
