"""The check that an id names one example: its label must be the same at every visit, and on every rank."""

import torch
from torch import Tensor

from lightning_noisy.core._ranks import Ranks
from lightning_noisy.core._step import Step
from lightning_noisy.core._tables import Buffered

_CODES = 32749
# If each rank has a different dataset, any sample of ids shows it. So the ranks compare only this many, this often.
_COMPARED_ROWS = 1024
_COMPARED_EPOCHS = 2


class LabelCheck(Buffered):
    """Keeps a code of each example's label in 2 bytes: 0 before its first visit.

    Args:
        count: The number of examples.
        earlier: The ``codes`` of the fit that this one continues.
    """

    def __init__(self, count: int, earlier: Tensor | None, device: torch.device) -> None:
        super().__init__()
        self.codes = torch.zeros(count + 1, dtype=torch.int16, device=device) if earlier is None else earlier.to(device)
        self._inherited = self.codes != 0
        # The visits whose label differed from one in this fit, and from one in an earlier fit.
        self._changed = torch.zeros(2, dtype=torch.long, device=device)
        self._epochs = 0

    def note(self, step: Step) -> None:
        assert step.ids is not None
        self._buffer(step.labels, step.valid, step.ids)

    def _process(self, *columns: Tensor) -> None:
        labels, valid, ids = columns
        if labels.is_floating_point():
            labels = labels.float().view(torch.int32).long()
        if labels.ndim > 1:
            labels = (labels * torch.arange(1, labels.shape[1] + 1, device=labels.device)).sum(1)
        codes = (labels % _CODES + 1).short()
        slots = torch.where(valid, ids, len(self.codes) - 1)
        before = self.codes[slots]
        inherited = self._inherited[slots]
        self.codes[slots] = codes
        self._inherited.index_fill_(0, slots, False)
        differs = (before != 0) & (before != codes)
        # Of two visits that are processed together, one was overwritten.
        within = (differs & ~inherited) | (self.codes[slots] != codes)
        self._changed += (torch.stack([within, differs & inherited]) & valid).sum(1)

    def end(self, ranks: Ranks) -> list[int]:
        """After an epoch, the rows whose label differed: from this fit's, from an earlier fit's, and across ranks."""
        self.flush()
        self._epochs = self._epochs + 1
        across = self._changed.new_zeros(1)
        if ranks.world > 1 and self._epochs <= _COMPARED_EPOCHS:
            codes = (self.codes * ~self._inherited)[:-1][:_COMPARED_ROWS].int()
            across += ((codes != 0) & (codes != ranks.max(codes))).sum()
        counts = ranks.sum(torch.cat([self._changed, across])).tolist()
        self._changed.zero_()
        return counts
