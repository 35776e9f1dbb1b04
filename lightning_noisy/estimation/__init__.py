"""Estimating the noise from a model's predictions, or from features alone."""

from lightning_noisy.estimation._anchors import anchor_transition, dual_t_transition
from lightning_noisy.estimation._confident import confident_learning_transition
from lightning_noisy.estimation._hoc import hoc_transition
from lightning_noisy.estimation._noise import NoiseEstimate, ramp
from lightning_noisy.estimation._parts import fit_part_matrices, fit_parts, mixture_weights, part_products
from lightning_noisy.estimation._top_predictions import TopPredictions

__all__ = [
    "NoiseEstimate",
    "TopPredictions",
    "anchor_transition",
    "confident_learning_transition",
    "dual_t_transition",
    "fit_part_matrices",
    "fit_parts",
    "hoc_transition",
    "mixture_weights",
    "part_products",
    "ramp",
]
