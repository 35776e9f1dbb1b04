"""What a prior's disputes with the labels say: which labels stand for which classes, and whether that is noise.

A model's own mistakes gather where it is unsure, and wrong labels are disputed where it is sure too. Everything here
works on each row's few candidate classes, so its cost is linear in the rows and does not grow with the classes.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_noisy.posterior._candidates import Candidates
from lightning_noisy.selection import small_loss

#: Each class's row of T starts from this many labels whose mistakes are spread evenly.
PSEUDO_COUNTS = 10.0
_ALIGNING_ROUNDS = 8


class Confusion(NamedTuple):
    """A transition matrix T, kept as the pairs of class and label that occur.

    Attributes:
        kept: For each class, the chance that it gets its own label.
        background: For each class, the least chance of any other one label.
        pairs: Sorted, each as ``class * C + label``.
        excess: What each pair's chance has beyond the background.
    """

    kept: Tensor
    background: Tensor
    pairs: Tensor
    excess: Tensor

    @classmethod
    def counted(cls, classes: Tensor, labels: Tensor, num_classes: int, choices: int) -> Self:
        """From rows whose classes are taken as known. A label is one of ``choices``, which is 2 for a tag."""
        wrong = classes != labels
        rate, sizes = wrong.float().mean(), classes.bincount(minlength=num_classes) + PSEUDO_COUNTS
        pairs, counts = (classes * num_classes + labels)[wrong].unique(return_counts=True)
        kept = (classes[~wrong].bincount(minlength=num_classes) + PSEUDO_COUNTS * (1 - rate)) / sizes
        return cls(kept, PSEUDO_COUNTS * rate / (choices - 1) / sizes, pairs, counts / sizes[pairs // num_classes])

    def scaled(self, share: float) -> Self:
        """This share of the way from no noise to T."""
        return type(self)(1 - share * (1 - self.kept), share * self.background, self.pairs, share * self.excess)

    def likelihoods(self, candidates: Candidates) -> Tensor:
        """``[W, n]``: the chance of each row's label under each of its candidates."""
        listed = self._entries(candidates.classes[:-1], candidates.classes[0])
        return torch.cat([listed, self.background.mean().expand(1, listed.shape[1])])

    def of_labels(self, labels: Tensor) -> Tensor:
        """``[B, C]``: the chance of each label under every class."""
        return self._entries(torch.arange(len(self.kept), device=labels.device)[None], labels[:, None])

    def _entries(self, classes: Tensor, labels: Tensor) -> Tensor:
        others = self.background[classes]
        if len(self.pairs):
            wanted = classes * len(self.kept) + labels
            place = torch.searchsorted(self.pairs, wanted).clamp_max_(len(self.pairs) - 1)
            others = others + self.excess[place] * (self.pairs[place] == wanted)
        return torch.where(classes == labels, self.kept[classes], others)


class Disputes(NamedTuple):
    """
    Attributes:
        confusion: Counted in the more confident half of each predicted class.
        share: Of all labels, those that are not the prior's likeliest class.
        confident_share: That share in the confident half.
        chance_share: That share if the predictions were unrelated to the labels.
        size: The number of labels.
    """

    confusion: Confusion
    share: float
    confident_share: float
    chance_share: float
    size: int

    @classmethod
    def of(cls, candidates: Candidates, logits: Tensor, num_classes: int, tags: int = 1) -> Self:
        """With tags, each tag's two answers are classes of their own."""
        best, labels, size = logits[:-1].topk(2, 0), candidates.classes[0], logits.shape[1]
        predicted = candidates.classes.gather(0, best.indices[:1])[0]
        sure = small_loss(best.values[1] - best.values[0], 0.5, predicted)
        shares = [own.bincount(minlength=num_classes) / size for own in (predicted, labels)]
        return cls(
            Confusion.counted(predicted[sure], labels[sure], num_classes, num_classes // tags),
            float((predicted != labels).float().mean()),
            float((predicted != labels)[sure].float().mean()),
            1 - tags * float(shares[0] @ shares[1]),
            size,
        )

    @property
    def kappa(self) -> float:
        """Cohen's, between the predictions and the labels."""
        return 1 - self.share / max(self.chance_share, 1e-9)

    @property
    def evidence(self) -> float:
        """From 0 to 1, how far the disputes look like wrong labels, and not like a model that is still learning.

        The first factor is 1 if they are as common among the confident rows as among all. The second is 1 if the
        model's lead over chance is as large on all rows as on the confident ones, and 0 within a standard error of it.
        """
        everywhere = self.confident_share / max(self.share, 1e-9)
        learned = (self.chance_share - self.share - self.size**-0.5) / max(
            self.chance_share - self.confident_share, 1e-9
        )
        return min(everywhere, 1.0) * min(max(learned, 0.0), 1.0)


def class_mass(candidates: Candidates, values: Tensor, num_classes: int) -> Tensor:
    """``[C]`` sums of ``[W, n]`` values. What falls on no candidate is shared evenly."""
    return (
        candidates.classes[:-1].flatten().bincount(values[:-1].flatten(), num_classes) + values[-1].sum() / num_classes
    )


def aligning_bias(candidates: Candidates, weights: Tensor, shares: Tensor) -> Tensor:
    """What gives each class its share of the prior. It undoes a sampler's shift, and keeps a hard class in play."""
    bias, wanted = torch.zeros_like(shares), shares * candidates.classes.shape[1] + 1
    logits = candidates.logits(weights, bias)
    for _ in range(_ALIGNING_ROUNDS):
        prior = (logits + torch.cat([bias, bias.exp().mean(0, keepdim=True).log()])[candidates.classes]).softmax(0)
        bias += (wanted / (class_mass(candidates, prior, len(shares)) + 1)).log()
    return bias


def label_fit(logits: Tensor, likelihoods: Tensor) -> Tensor:
    """The log-likelihood of the labels under ``[..., W, n]`` logits of a prior."""
    return (logits.softmax(-2) * likelihoods).sum(-2).add_(1e-9).log_().sum(-1)
