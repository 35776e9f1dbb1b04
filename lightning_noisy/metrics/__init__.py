"""Metrics for studying noisy training. The torchmetrics among them keep only sums, so they are exact across ranks."""

from lightning_noisy.metrics._ratios import LabelPrecision, LabelRecall, Memorisation, TotalVariation, total_variation
from lightning_noisy.metrics._transition import CleanAccuracy, transition_error

__all__ = ["CleanAccuracy", "LabelPrecision", "LabelRecall", "Memorisation", "TotalVariation", "transition_error"]
