"""T from the higher-order consensus of neighbours' labels, HOC (Zhu, Song and Liu, ICML 2021).

If a point and its two nearest neighbours share a true class, the frequencies of their labels, taken
singly, in pairs and in triples, determine T. No network is trained.

Departure: the paper always draws 50 subsets. By default we draw only enough to use each example three times.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, as_float64, as_tensor, check_count
from lightning_noisy.estimation._anchors import paired_labels, warn_if_absent
from lightning_noisy.estimation._neighbours import nearest_neighbours

# Memory grows as the cube of the class count, and time as its fourth power.
MAX_HOC_CLASSES = 128


def hoc_transition(
    features: Any,
    labels: Any,
    num_classes: int | None = None,
    *,
    sample_size: int = 15_000,
    rounds: int | None = None,
    steps: int = 1500,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
) -> Tensor:
    """Estimate T from features alone, for at most 128 classes.

    Neighbours of different classes are counted as noise, so weak features overstate it. Duplicates, and
    features trained for long on these labels, understate it.

    Args:
        features: ``[n, d]``, compared by cosine similarity; best from a pretrained encoder.
        labels: The noisy labels; ``-100`` for none.
        num_classes: Default: one more than the largest label.
        sample_size: The size of the random subsets in which neighbours are sought.
        rounds: How many subsets. Default: enough to use each example three times, and at most 50.
        steps: Of Adam, fitting T to the frequencies.
        seed: Chooses the subsets.
        class_names: For warnings.
    """
    features = as_tensor(features, "features").detach()
    if features.ndim != 2 or not features.isfinite().all():
        raise ValueError(
            f"features must be a finite [examples, features] matrix, got {features!r:.80}. "
            "Flatten each example, and fill or drop missing values."
        )
    labels = paired_labels(labels, features, "features", num_classes)
    rows = (labels != NO_LABEL).nonzero()[:, 0]
    if len(rows) < 3:
        raise ValueError(f"HOC compares each example with two others, but only {len(rows)} have a label. Add more.")
    num_classes = max(int(labels.max()) + 1, 2) if num_classes is None else check_count(num_classes, "num_classes", 2)
    check_hoc_classes(num_classes)
    sample_size = check_count(sample_size, "sample_size", 3)
    steps = check_count(steps, "steps")
    rounds = min(50, math.ceil(3 * len(rows) / sample_size)) if rounds is None else check_count(rounds, "rounds")
    present = ~warn_if_absent(labels, num_classes, class_names)
    renumbered = present.cumsum(0) - 1
    size = int(present.sum())

    generator = torch.Generator().manual_seed(check_count(seed, "seed", 0))
    counts = torch.zeros(size**3, dtype=torch.long, device=features.device)
    for _ in range(rounds if len(rows) > sample_size else 1):
        subset = rows[torch.randperm(len(rows), generator=generator)[:sample_size].to(rows.device)]
        centres = renumbered[labels[subset]]
        first, second = centres[nearest_neighbours(features[subset], 2)[1].to(centres.device)].T
        counts += ((centres * size + first) * size + second).bincount(minlength=size**3)

    transition = as_float64(torch.eye(num_classes, device=features.device))
    classes = present.nonzero().to(transition.device)
    transition[classes, classes.T] = fit_consensus((counts / counts.sum()).view(size, size, size), steps)
    return transition


def check_hoc_classes(num_classes: int) -> None:
    if num_classes > MAX_HOC_CLASSES:
        raise ValueError(
            f"HOC counts every triple of labels, so it is limited to {MAX_HOC_CLASSES} classes; got {num_classes}. "
            "Use anchor points, Dual-T or confident learning."
        )


def consensus(transition: Tensor, prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The expected frequencies of one, two and three labels drawn for the same true class."""
    joint = prior[:, None] * transition
    pairs = joint[:, :, None] * transition[:, None, :]
    return joint.sum(0), pairs.sum(0), torch.tensordot(pairs, transition, ([0], [0]))


# It may be called from a validation hook or a prediction loop, where gradients are off.
@torch.inference_mode(False)
@torch.enable_grad()
def fit_consensus(triples: Tensor, steps: int) -> Tensor:
    """The T whose :func:`consensus` is nearest to the observed ``[C, C, C]`` frequencies."""
    size = len(triples)
    device = triples.device
    # Thousands of tiny operations are quicker on the CPU.
    triples = triples.to("cpu" if size <= 32 else device, torch.float32, copy=True)
    observed = triples.sum((1, 2)), triples.sum(2), triples
    # A heavy diagonal fixes the order of the rows. The last row is the prior's.
    logits = (5 * torch.eye(size + 1, size, dtype=triples.dtype, device=triples.device) - 1).requires_grad_()
    optimizer = torch.optim.Adam([logits], 0.1)
    best, best_loss = logits.detach().clone(), triples.new_full((), torch.inf)
    with torch.autocast(triples.device.type, enabled=False):
        for _ in range(steps):
            shares = logits.softmax(1)
            expected = consensus(shares[:-1], shares[-1])
            loss = torch.stack([(a - b).norm() for a, b in zip(expected, observed, strict=True)]).sum()
            best, best_loss = torch.where(loss < best_loss, logits.detach(), best), best_loss.fmin(loss.detach())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return as_float64(best[:-1].to(device)).softmax(1)
