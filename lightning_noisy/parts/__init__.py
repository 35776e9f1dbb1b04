"""What the built-in methods are made of, for your own: the state and the steps that several share."""

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core import FeatureReader, call_network, copy_weights, evaluating, fresh_copy
from lightning_noisy.parts._auditor import ClassAuditor
from lightning_noisy.parts._class_table import class_table, every_example
from lightning_noisy.parts._confident import ConfidentExamples
from lightning_noisy.parts._crowd_posterior import CrowdPosterior
from lightning_noisy.parts._feature_posterior import FeaturePosterior
from lightning_noisy.parts._fit_posterior import FitPosterior
from lightning_noisy.parts._flip_rates import FlipRates
from lightning_noisy.parts._label_posterior import LabelPosterior
from lightning_noisy.parts._mixing import MixMatch, StepGenerator, fmix_mask, mixup, partners_among
from lightning_noisy.parts._noise_rate import NoiseRate
from lightning_noisy.parts._position_auditor import PositionAuditor
from lightning_noisy.parts._position_selection import SmallClassWatch, small_loss_by_label
from lightning_noisy.parts._position_targets import PositionTargets
from lightning_noisy.parts._position_tracker import PositionTracker
from lightning_noisy.parts._prints import prints_of
from lightning_noisy.parts._progressive import ProgressiveBlocks
from lightning_noisy.parts._running_predictions import RunningPredictions
from lightning_noisy.parts._selection_log import SelectionLog, aligned_labels
from lightning_noisy.parts._snapshots import find_picture
from lightning_noisy.parts._teaching import checked_weight
from lightning_noisy.parts._tracking import NoiseTracker
from lightning_noisy.parts._transition import TransitionEstimator
from lightning_noisy.parts._weights import BestWeights, WeightAverage

__all__ = [
    "NO_LABEL",
    "BestWeights",
    "ConfidentExamples",
    "FeatureReader",
    "FitPosterior",
    "FlipRates",
    "MixMatch",
    "NoiseRate",
    "NoiseTracker",
    "ProgressiveBlocks",
    "RunningPredictions",
    "SelectionLog",
    "StepGenerator",
    "TransitionEstimator",
    "WeightAverage",
    "class_table",
    "copy_weights",
    "mixup",
    "small_loss_by_label",
]
