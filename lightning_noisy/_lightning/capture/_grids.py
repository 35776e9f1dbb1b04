"""Whether a user's loss scores tokens or pixels, and where each of its rows then lies."""

import math

import torch
from torch import Tensor

from lightning_noisy._lightning.capture._calls import LossCall
from lightning_noisy.core import Positions, without_channel


class Grids:
    """Finds the shape of the positions, however the step has flattened or masked them."""

    def __init__(self) -> None:
        # Remembered from earlier steps, for a batch whose sequence length happens to equal its size.
        self._time_first = self._was_found = False

    def find(self, call: LossCall, labels: Tensor | None, length: int | None) -> Positions | None:
        """``None`` if the rows are not the positions of ``length`` examples. ``labels`` are the batch's."""
        if call.yes_no and not call.scores_mask:
            return None
        whole = _before_choice(call)
        count = math.prod(whole) if whole else call.num_rows
        shapes = [shape for shape in _candidates(call, labels) if len(shape) > 1 and math.prod(shape) == count]
        if call.input.ndim <= 2 and not call.yes_no:
            shapes = [shape for shape in shapes if count > (length or shape[0]) or self._was_found]
        if (shape := self._with_batch_first(shapes, length)) is None:
            return None
        self._was_found = True
        places = None
        if self._time_first or whole:
            places = torch.arange(count, device=call.input.device).view(shape)
            places = places.transpose(0, 1) if self._time_first else places
        if places is not None and call.chosen is not None:
            places = places.reshape(whole)
            for index in call.chosen.indices:
                places = places[index]
        if places is not None and places.numel() != call.num_rows:
            return None
        return Positions(shape, None if places is None else places.flatten())

    def _with_batch_first(self, shapes: list[tuple[int, ...]], length: int | None) -> tuple[int, ...] | None:
        for shape in shapes:
            if length is None or length in shape[: 2 if len(shape) == 2 else 1]:
                if length is not None and shape[0] != shape[1]:
                    self._time_first = shape[0] != length
                return shape[::-1] if self._time_first else shape
        return None


def _before_choice(call: LossCall) -> tuple[int, ...]:
    """The shape of the positions from which the call's rows were chosen; empty if it scores all."""
    if call.chosen is None or call.chosen.shape is None:
        return ()
    return tuple(call.chosen.shape if call.yes_no or (call.hard and call.chosen.of_labels) else call.chosen.shape[:-1])


def _candidates(call: LossCall, labels: Tensor | None) -> list[tuple[int, ...]]:
    """Possible shapes of the positions, the most reliable first."""
    shapes = []
    if call.yes_no:
        for scores in (call.source, call.input):
            shape = tuple(scores.shape)
            if len(shape) > 2:
                shapes.append((shape[0], *shape[2:]) if shape[1] == 1 else shape[:-1] if shape[-1] == 1 else shape)
    elif call.input.ndim > 2:
        shapes.append(tuple(call.input.movedim(call.axis, -1).shape[:-1]))
    elif call.source.shape[-1] == call.input.shape[-1]:
        shapes.append(tuple(call.source.shape[:-1]))
    if whole := _before_choice(call):
        shapes.append((whole[0], *whole[2:]) if len(whole) > 3 and whole[1] == 1 else whole)
    if labels is None:
        return shapes
    # Prefer the labels' shape for a picture whose pixels the loss has flattened.
    of_labels = tuple(without_channel(labels).shape)
    is_picture = len(of_labels) > 2 and (of_labels[0], math.prod(of_labels[1:])) in shapes[:1]
    return [of_labels, *shapes] if is_picture else [*shapes, of_labels]
