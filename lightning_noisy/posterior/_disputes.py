"""What a prior's disputes with the labels say: which labels stand for which classes, and whether that is noise.

A model's own mistakes gather where it is unsure, and wrong labels are disputed where it is sure too. Everything here
works on each row's few candidate classes, so its cost is linear in the rows and does not grow with the classes.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_noisy.estimation import Agreement
from lightning_noisy.posterior._candidates import Candidates
from lightning_noisy.posterior._shares import aligned_bias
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
        rate = wrong.float().mean()
        sizes = classes.bincount(minlength=num_classes) + PSEUDO_COUNTS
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
    """The labels that are not the prior's likeliest class.

    Attributes:
        confusion: Counted in the more confident half of each predicted class.
        agreement: Between the likeliest classes and all the labels.
        confident_share: The share of the labels that is disputed in the confident half.
    """

    confusion: Confusion
    agreement: Agreement
    confident_share: float

    @classmethod
    def of(cls, candidates: Candidates, logits: Tensor, num_classes: int, tags: int = 1) -> Self:
        """With tags, each tag's two answers are classes of their own."""
        best = logits[:-1].topk(2, 0)
        labels = candidates.classes[0]
        predicted = candidates.classes.gather(0, best.indices[:1])[0]
        sure = small_loss(best.values[1] - best.values[0], 0.5, predicted)
        agreement = Agreement.of(predicted, labels, num_classes)
        return cls(
            Confusion.counted(predicted[sure], labels[sure], num_classes, num_classes // tags),
            # Even a guess names an answer of the right tag.
            agreement._replace(chance=tags * agreement.chance),
            float((predicted != labels)[sure].float().mean()),
        )

    @property
    def share(self) -> float:
        """Of all the labels."""
        return 1 - self.agreement.observed

    @property
    def evidence(self) -> float:
        """From 0 to 1, how far the disputes look like wrong labels, and not like a model that is still learning.

        The first factor is 1 if they are as common among the confident rows as among all. The second is 1 if the
        model's lead over chance is as large on all rows as on the confident ones, and 0 within its sampling error.
        """
        everywhere = self.confident_share / max(self.share, 1e-9)
        by_chance = 1 - self.agreement.chance
        learned = (by_chance - self.share - self.agreement.size**-0.5) / max(by_chance - self.confident_share, 1e-9)
        return min(everywhere, 1.0) * min(max(learned, 0.0), 1.0)


def class_mass(candidates: Candidates, values: Tensor, num_classes: int) -> Tensor:
    """``[C]`` sums of ``[W, n]`` values. What falls on no candidate is shared evenly."""
    return (
        candidates.classes[:-1].flatten().bincount(values[:-1].flatten(), num_classes) + values[-1].sum() / num_classes
    )


def aligning_bias(candidates: Candidates, weights: Tensor, shares: Tensor) -> Tensor:
    """What gives each class its share of the prior. It undoes a sampler's shift, and keeps a hard class in play."""
    no_bias = torch.zeros_like(shares)
    logits = candidates.logits(weights, no_bias)

    def mass_under(bias: Tensor) -> Tensor:
        return class_mass(candidates, (logits + candidates.bias_of_each(bias)).softmax(0), len(shares))

    return aligned_bias(no_bias, shares * candidates.classes.shape[1], mass_under, _ALIGNING_ROUNDS, smoothing=1)


def label_fit(logits: Tensor, likelihoods: Tensor, floor: float = 1e-9) -> Tensor:
    """The log-likelihood of the labels under ``[..., classes, n]`` logits of a prior. Each has at least the floor."""
    return (logits.softmax(-2) * likelihoods).sum(-2).add_(floor).log_().sum(-1)
