"""Transition matrices and seeded label corruption. Everywhere, ``T[i, j] = P(noisy = j | clean = i)``."""

from lightning_noisy.noise._corrupt import (
    check_label_rates,
    corrupt_instance_dependent,
    corrupt_labels,
    corrupt_multilabel,
    realised_noise_rate,
)
from lightning_noisy.noise._dataset import NoisyDataset
from lightning_noisy.noise._masks import dilate_objects, drop_objects, erode_objects, swap_objects
from lightning_noisy.noise._matrices import (
    CIFAR10_CLASS_MAP,
    MNIST_CLASS_MAP,
    binary_transition,
    check_transition,
    class_map_transition,
    count_pairs,
    count_transition,
    group_cycle_transition,
    normalise_rows,
    pair_flip_transition,
    positive_unlabelled_transition,
    symmetric_transition,
)
from lightning_noisy.noise._spans import drop_spans, retype_spans, shift_spans

__all__ = [
    "CIFAR10_CLASS_MAP",
    "MNIST_CLASS_MAP",
    "NoisyDataset",
    "binary_transition",
    "check_transition",
    "class_map_transition",
    "corrupt_instance_dependent",
    "corrupt_labels",
    "corrupt_multilabel",
    "count_transition",
    "dilate_objects",
    "drop_objects",
    "drop_spans",
    "erode_objects",
    "group_cycle_transition",
    "pair_flip_transition",
    "positive_unlabelled_transition",
    "realised_noise_rate",
    "retype_spans",
    "shift_spans",
    "swap_objects",
    "symmetric_transition",
]
