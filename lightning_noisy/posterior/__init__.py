"""The posterior of each label: priors, evidence and intervals, with no training loop."""

from lightning_noisy.posterior._answers import Answers
from lightning_noisy.posterior._checked import Checked, verified_rate
from lightning_noisy.posterior._copies import copies_and_strays, find_strays, shared, stand_ins, without_memory
from lightning_noisy.posterior._counts import counted_transition
from lightning_noisy.posterior._crowd import METHODS, Crowd
from lightning_noisy.posterior._disputes import Confusion
from lightning_noisy.posterior._evidence import Evidence, sample_of
from lightning_noisy.posterior._intervals import Share, clustered_interval, estimate_share, sampling_error
from lightning_noisy.posterior._layers import prior_of_layers
from lightning_noisy.posterior._memorised import dispute_margin, looks_memorised
from lightning_noisy.posterior._noise import (
    caveat,
    certain_rate_of_probe,
    certainty,
    describe,
    least_rate,
    plausible_range,
    share_to_flag,
    shown_without_anchors,
    sound_range,
)
from lightning_noisy.posterior._position_estimate import (
    LEARNED,
    MEMORISED,
    SUMMED_PIXELS,
    PositionEstimator,
    background_of,
    balanced,
    misnumbered,
    position_sums,
    read_sums,
    small_classes,
    stride_for,
    tells_apart,
    unlearned_classes,
)
from lightning_noisy.posterior._positions import (
    PositionNoise,
    from_confusion,
    from_counts,
    from_transition,
    learned,
    pooled_missing_rates,
    position_targets,
    separation,
    sureness,
    with_missing_rates,
    within_shares,
    working_transition,
)
from lightning_noisy.posterior._posterior import NoiseModel
from lightning_noisy.posterior._probe import (
    MOST_FEATURES,
    OtherProbe,
    can_probe,
    probe_any_size,
    probe_of_rows,
    rows_to_fit,
)
from lightning_noisy.posterior._scores import chance_wrong, score_labels, suspicion
from lightning_noisy.posterior._shares import rescaled
from lightning_noisy.posterior._skill import Skill, measure_skill
from lightning_noisy.posterior._strata import Accuracies, Estimate, Stratum, sequential_quantile
from lightning_noisy.posterior._tag_probe import probe_tags
from lightning_noisy.posterior._taught import TaughtPosterior, taught_posterior
from lightning_noisy.posterior._taught_copies import taught_without_copies
from lightning_noisy.posterior._taught_probe import taught_scores
from lightning_noisy.posterior._trust import Predictions, Prior, ProbeVerdict
from lightning_noisy.posterior._vetting import random_part, vet
from lightning_noisy.posterior._votes import neighbours_of
