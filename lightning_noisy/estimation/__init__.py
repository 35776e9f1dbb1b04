"""Estimating the noise from a model's predictions, or from features alone."""

from lightning_noisy.estimation._agreement import Agreement, cohens_kappa, lost_classes, standard_error
from lightning_noisy.estimation._anchors import anchor_transition, dual_t_from_anchors, dual_t_transition
from lightning_noisy.estimation._confident import check_probabilities, confident_learning_transition
from lightning_noisy.estimation._copies import find_copies, first_of, first_rows, numbered
from lightning_noisy.estimation._estimate import NoiseEstimate, ramp, smoothed
from lightning_noisy.estimation._flip_rates import count_scores, count_true_ones, estimate_flip_rates
from lightning_noisy.estimation._held_out import (
    SURE,
    agreement_of,
    balanced_sample,
    beats_chance,
    held_out_predictions,
    stands_apart,
)
from lightning_noisy.estimation._hoc import check_hoc_classes, hoc_transition
from lightning_noisy.estimation._linear import fit_logistic, folds_of
from lightning_noisy.estimation._neighbours import nearest_neighbours
from lightning_noisy.estimation._parts import fit_part_matrices, fit_parts, mixture_weights, part_products
from lightning_noisy.estimation._rows import Subset, as_matrix, check_finite, read_rows, row_chunks
from lightning_noisy.estimation._sampling import hashed_share, shuffled
from lightning_noisy.estimation._sketch import FEW_COLUMNS, Sketch, folded
from lightning_noisy.estimation._strays import stray_scores
from lightning_noisy.estimation._top_predictions import WIDTH, TopPredictions

__all__ = [
    "NoiseEstimate",
    "anchor_transition",
    "cohens_kappa",
    "confident_learning_transition",
    "dual_t_transition",
    "hoc_transition",
]
