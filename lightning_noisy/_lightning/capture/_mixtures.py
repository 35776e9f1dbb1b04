"""Which example a row stands for when its target is soft, or mixed with another example's."""

from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core import to_device
from lightning_noisy.losses import as_distribution, pick

# A mixed row is a visit of its own example if that has at least this share of it.
_MIN_SHARE = 0.75


class Mixtures:
    """Finds each row's own label from the weights that the loss gives the classes."""

    def __init__(self) -> None:
        self._examples = 0
        self._left_out = torch.zeros((), dtype=torch.long, device="cpu")
        self._trusted: bool | None = None

    def labels(self, weights: Tensor, unmixed: Any, first: Tensor | None, tags: int) -> Tensor:
        """A label for each row; ``-100`` where it has none, or the row is not mostly its own example.

        Args:
            weights: ``[rows, classes]``: the factor on each class's ``-log p``.
            unmixed: The labels that the rows had in the dataset, if they are known.
            first: The first of several hard targets, which by custom is the row's own.
            tags: How many consecutive rows belong to one example.
        """
        shares = weights / weights.sum(1, keepdim=True)
        if shares.shape[1] > 2:
            # Label smoothing gives every class the same floor.
            shares = shares - shares.amin(1, keepdim=True)
            shares = shares / shares.sum(1, keepdim=True)
        labelled = (shares > -1e-3).all(1) if shares.shape[1] == 2 else shares[:, 0].isfinite()
        labels = self._trusted_labels(shares, labelled, unmixed) if unmixed is not None else None
        if labels is None and first is None:
            # A soft label of the dataset's own. If it is a mixture after all, it will differ at the next visit.
            return torch.where(labelled, shares.argmax(1), NO_LABEL)
        labels = first if labels is None else labels
        assert labels is not None
        labelled = labelled & (labels >= 0) & (labels < shares.shape[1])
        share = torch.where(labelled, pick(shares, labels * labelled), 1).view(-1, tags).amin(1, keepdim=True)
        # An example that is mixed with one of its own class looks pure, so it is judged by the most mixed in the batch.
        dominant = torch.where(share < 1 - 1e-4, share, share.amin()) >= _MIN_SHARE
        self._examples = self._examples + len(share)
        self._left_out = self._left_out + (~dominant).sum()
        return torch.where(labelled.view(-1, tags) & dominant, labels.view(-1, tags), NO_LABEL).flatten()

    def left_out(self) -> float:
        """The share of the visits so far in which other examples had too large a part. It waits for the device."""
        return int(self._left_out) / max(self._examples, 1)

    def _trusted_labels(self, shares: Tensor, labelled: Tensor, unmixed: Any) -> Tensor | None:
        given = to_device(torch.as_tensor(unmixed).detach(), shares.device).flatten()
        if len(given) != len(shares):
            return None
        if self._trusted is None:
            self._trusted = _explains(given[labelled], shares[labelled])
        return given.nan_to_num(NO_LABEL).long() if self._trusted else None


def _explains(labels: Tensor, shares: Tensor) -> bool:
    """Whether the targets can be mixtures of these labels, and not of others that training_step made from them."""
    if not len(labels) or not ((labels == labels.long()) & (labels >= 0) & (labels < shares.shape[1])).all():
        return False
    one_hot = as_distribution(labels.long(), shares)
    if ((shares * one_hot).sum(1) >= _MIN_SHARE).all():
        return True
    # Mixing rows with each other keeps each class's total, and leaves each row some of its own class.
    conserved = (shares - one_hot).sum(0).abs().max() < 1e-2 * len(labels) ** 0.5
    return bool(conserved or ((shares * one_hot).sum(1) > 0).all())
