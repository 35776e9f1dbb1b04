"""Drawing noisy labels. Every function uses a private generator and leaves its input alone."""

from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, as_tensor, check_count, check_labels, check_rate
from lightning_noisy.noise._matrices import check_transition


def corrupt_labels(labels: Any, transition: Any, *, seed: int = 0) -> Tensor:
    """Draw each noisy label from the row of ``transition`` that its clean label names.

    >>> corrupt_labels([0, 1, -100], [[0, 1], [0, 1]]).tolist()
    [1, 1, -100]
    """
    matrix = check_transition(transition).cpu()
    clean = check_labels(labels, len(matrix))
    generator = torch.Generator().manual_seed(seed)
    noisy = clean.cpu().clone()
    for c, rows in _rows_by_class(clean):
        noisy[rows] = torch.multinomial(matrix[c], len(rows), replacement=True, generator=generator)
    return noisy.to(clean.device)


def corrupt_instance_dependent(
    inputs: Any, labels: Any, num_classes: int, rate: float, *, deviation: float = 0.1, seed: int = 0
) -> Tensor:
    """Noise that depends on the input (Xia et al., NeurIPS 2020).

    Each example has a flip rate drawn from a normal around ``rate``, truncated to [0, 1], which
    raises the mean of small rates (0.1 gives 0.129). A random projection of the input chooses the
    wrong class, so large inputs send nearly all of an example's flips to one class.
    """
    rate = check_rate(rate, "rate")
    clean = check_labels(labels, check_count(num_classes, "num_classes", 2))
    features = as_tensor(inputs, "inputs").cpu()
    if len(features) != len(clean):
        raise ValueError(f"Got {len(features)} inputs and {len(clean)} labels; they must pair up.")
    if not deviation > 0:
        raise ValueError(f"deviation must be above 0, got {deviation!r}.")
    if rate == 0:
        return clean.clone()
    generator = torch.Generator().manual_seed(seed)
    flip = torch.nn.init.trunc_normal_(torch.empty(len(clean)), rate, deviation, 0, 1, generator=generator)
    noisy = clean.cpu().clone()
    for c, rows in _rows_by_class(clean):
        flat = features[rows].reshape(len(rows), -1).float()
        if not flat.isfinite().all():
            raise ValueError(f"The inputs of class {c} contain NaN or infinity; fill or drop those values.")
        scores = flat @ torch.randn(flat.shape[1], num_classes, generator=generator)
        scores[:, c] = -torch.inf
        probs = flip[rows, None] * scores.softmax(1)
        probs[:, c] = 1 - flip[rows]
        noisy[rows] = torch.multinomial(probs, 1, generator=generator)[:, 0]
    return noisy.to(clean.device)


def corrupt_multilabel(labels: Any, positive_rate: Any, negative_rate: Any, *, seed: int = 0) -> Tensor:
    """Flip each entry of a 0/1 matrix independently. A rate is one number, or one per label.

    ``positive_rate=0`` gives partial multi-label data (only spurious positives), and
    ``negative_rate=0`` weak labels (only missing ones). Entries of ``-100`` stay unobserved.
    """
    clean = as_tensor(labels, "labels")
    values = clean.cpu().double()
    if clean.ndim != 2 or not ((values == 0) | (values == 1) | (values == NO_LABEL)).all():
        raise ValueError(f"labels must be a matrix of 0 and 1, a column per label; got {clean!r:.80}.")
    positive = check_label_rates(positive_rate, clean.shape[1], "positive_rate")
    negative = check_label_rates(negative_rate, clean.shape[1], "negative_rate")
    if (total := (positive + negative).max()) >= 1:
        raise ValueError(f"positive_rate + negative_rate must be below 1 for every label, got {total:g}.")
    draws = torch.rand(clean.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    flip = (draws < torch.where(values == 1, positive, negative)) & (values != NO_LABEL)
    return torch.where(flip, 1 - values, values).to(clean)


def realised_noise_rate(clean: Any, noisy: Any) -> float:
    """The share of known labels that differ."""
    clean, noisy = as_tensor(clean, "clean labels"), as_tensor(noisy, "noisy labels")
    if clean.shape != noisy.shape:
        raise ValueError(f"Clean labels {tuple(clean.shape)} and noisy {tuple(noisy.shape)} must pair up.")
    known = (clean.long() != NO_LABEL) & (noisy.long() != NO_LABEL)
    return int(((clean != noisy) & known).sum()) / max(int(known.sum()), 1)


def _rows_by_class(labels: Tensor) -> list[tuple[int, Tensor]]:
    ordered, rows = labels.cpu().sort(stable=True)
    classes, counts = ordered.unique_consecutive(return_counts=True)
    groups = zip(classes.tolist(), rows.split(counts.tolist()), strict=True)
    return [(c, members) for c, members in groups if c != NO_LABEL]


def check_label_rates(rate: Any, count: int, name: str) -> Tensor:
    """Return one rate for all of ``count`` yes-or-no labels, or one for each."""
    rates = as_tensor(rate, name).cpu().double().flatten()
    if len(rates) not in (1, count):
        raise ValueError(f"{name} has {len(rates)} values; give one, or one for each of {count} labels.")
    for value in rates.tolist():
        check_rate(value, name)
    return rates
