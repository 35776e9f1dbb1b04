"""Telling whether an example's labels per position are those of another visit, or a mirror image of them."""

import itertools

import torch
from torch import Tensor

from lightning_noisy.core import ExampleTable, Part, Run, Step, saved

_PRIME = 2**31 - 1


def signature(labels: Tensor, valid: Tensor, mirrored: bool) -> Tensor:
    """A hash of each example's labels, below 2³¹. Padding does not change it, nor, if ``mirrored``, a flip or turn."""
    if labels.ndim == 2:
        places = valid.cumsum(1)
    else:
        axes = [torch.arange(size, device=labels.device) for size in labels.shape[1:]]
        axes = [index.minimum(index.flip(0)) if mirrored else index + 4096 * axis for axis, index in enumerate(axes)]
        places = torch.stack(torch.meshgrid(*map(_scramble, axes), indexing="ij")).sum(0)
    return (_scramble(places * 1021 + labels) * valid).flatten(1).sum(1) % _PRIME


def _scramble(values: Tensor) -> Tensor:
    values = (values + 1) * 48271 % _PRIME
    return values * values % _PRIME


def best_flip(truth: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The mirror image of each true mask that is most like the given one, and where that is beyond doubt.

    An empty or symmetrical mask leaves the flip open. The mistakes are as many under each, so they can be counted.
    """
    views = torch.stack(_flips(truth))
    agreement = ((views == labels) & valid).flatten(2).sum(2)
    best = views[agreement.argmax(0), torch.arange(len(truth), device=truth.device)]
    tied = (agreement == agreement.amax(0)).view(*agreement.shape, *[1] * (labels.ndim - 1))
    return best.long(), ((views == best) | ~tied).all(0)


def _flips(masks: Tensor) -> list[Tensor]:
    """Every mirror image of a batch of masks, and of square ones their quarter turns too."""
    axes = range(1, masks.ndim)
    views = [masks.flip(flipped) for count in range(masks.ndim) for flipped in itertools.combinations(axes, count)]
    return views + [view.mT for view in views if view.shape[-1] == view.shape[-2]]


class OrderCheck(Part):
    """Refuses ids under which the same labels come back in another order. Crops give new labels, and so pass."""

    _earlier: Tensor | None = saved("earlier")

    def __init__(self) -> None:
        self._signatures = ExampleTable(dtype=torch.int32, fill=-1).saved_as("signatures")

    def record(self, examples: Step, labels: Tensor, valid: Tensor) -> None:
        self._signatures.write(examples, signature(labels, valid, True))

    def end_epoch(self, run: Run) -> None:
        earlier, now = self._earlier, self._signatures.values
        self._earlier = now.clone()
        if earlier is None or not (changed := (earlier >= 0) & (earlier != now)).any():
            return
        # Labels that many examples share, as empty masks do, could be anyone's.
        values, counts = earlier.unique(return_counts=True)
        new = now[changed & ~torch.isin(now, values[counts > 1])]
        if (moved := int(torch.isin(new, values).sum())) >= 4 and moved > 0.8 * len(new):
            raise ValueError(
                f"The audit must know which example each row is, but {moved:,} rows came with the labels that another "
                "had at its last visit, as when a collate function sorts them. Put each example's own number in the "
                "batch, and pass ids=, its key or position."
            )
