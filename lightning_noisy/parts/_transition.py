"""Estimating T in the middle of a fit, with the estimator chosen by name."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from lightning_noisy._checks import NO_LABEL, check_choice, check_range, worded
from lightning_noisy.core import FeatureReader, Run
from lightning_noisy.estimation import (
    TopPredictions,
    anchor_transition,
    check_hoc_classes,
    confident_learning_transition,
    dual_t_from_anchors,
    hoc_transition,
    shuffled,
)
from lightning_noisy.parts._tracking import NoiseTracker
from lightning_noisy.posterior import counted_transition

ESTIMATORS = ("anchors", "dual-t", "confident-learning", "hoc", "counts")

# Estimates use a random sample where the whole dataset would give more than these: 1 GiB in float32.
_MAX_PROBABILITIES = 1 << 28
_MAX_FEATURE_ROWS = 1 << 16
# Anchors are believed if the confidence at them is this share of the network's accuracy, both above chance.
_LEAST_CONFIDENCE = 0.95


class Sample(NamedTuple):
    """Training examples as the network sees them. ``features`` has no columns unless they were asked for."""

    probs: Tensor
    labels: Tensor
    features: Tensor


class TransitionEstimator:
    """Estimates T during a fit, from a scoring pass or from a tracker's predictions.

    The arguments are ``estimator``, ``quantile`` and ``features`` of :class:`LossCorrectionCallback`.
    """

    def __init__(self, name: str, quantile: float | None = None, features: str | None = None) -> None:
        self.name = check_choice(name, "estimator", ESTIMATORS)
        self.features = features
        if quantile is not None and name not in ("anchors", "dual-t"):
            raise ValueError(f"quantile= places anchors, which estimator={name!r} has none of. Leave it unset.")
        self.quantile = None if quantile is None else check_range(quantile, "quantile", 0, 1)

    def check(self, network: nn.Module, num_classes: int) -> None:
        """Refuse now what would fail after the warm-up."""
        if self.name == "hoc":
            check_hoc_classes(num_classes)
            FeatureReader(network, self.features)

    def scored_sample(
        self, run: Run, network: nn.Module, forward_fn: Callable[[Any], Any] | None = None, with_features: bool = False
    ) -> Sample:
        """The ``probs``, ``labels`` and ``features`` of a pass over the training examples."""
        forward = forward_fn or network
        read = FeatureReader(network, self.features) if with_features or self.name == "hoc" else None

        def side_by_side(inputs: Any = None, /, **named: Any) -> Tensor:
            assert read is not None
            logits, features = read(forward, named or inputs)
            return torch.cat([run.task.read_logits(logits), features], 1)

        size = run.num_examples
        dataset = None
        limit = min(_MAX_PROBABILITIES // run.num_classes, size if read is None else _MAX_FEATURE_ROWS)
        if size > limit:
            dataset = Subset(run.loader.dataset, _choose(size, limit).tolist())
        values, labels = run.predict(forward if read is None else side_by_side, dataset)
        values = run.task.read_logits(values) if read is None else values
        return Sample(values[:, : run.num_classes].softmax(1), labels, values[:, run.num_classes :])

    def recorded_sample(self, tracker: NoiseTracker, num_classes: int) -> Sample:
        """The tracker's predictions from before memorisation."""
        top, seen = tracker.trusted_predictions()
        rows = seen.nonzero()[:, 0]
        top = top.rows(rows[_choose(len(rows), _MAX_PROBABILITIES // num_classes).to(rows.device)])
        probs = top.to_dense(num_classes)
        # It keeps only the label and the likeliest classes; the others share what is left.
        others = probs == 0
        probs += others * ((1 - probs.sum(1)).clamp_min(0) / others.sum(1).clamp_min(1))[:, None]
        return Sample(probs, top.labels, probs[:, :0])

    def estimate(self, sample: Sample, class_names: Sequence[str] | None = None) -> Tensor:
        """T in float64, on the CPU. The names are for warnings."""
        probs = sample.probs.cpu()
        labels = sample.labels.cpu()
        num_classes = sample.probs.shape[1]
        if not probs.isfinite().all():
            raise RuntimeError("The predictions are not finite, so T cannot be estimated. Lower the learning rate.")
        known = labels != NO_LABEL
        if self.name in ("anchors", "dual-t"):
            quantile = 1.0 if self.quantile is None and self.name == "dual-t" else self.quantile
            anchors = anchor_transition(probs, quantile, class_names=class_names)
            if not _are_underfitted(anchors, probs[known], labels[known]):
                return anchors if self.name == "anchors" else dual_t_from_anchors(anchors, probs, labels, class_names)
            warnings.warn(
                "The warm-up was too short for anchors: the network is right more often than it is sure, even of "
                f"those. T is estimated by 'counts' instead. {worded('Lengthen the warm-up', 'Raise --epochs')} to use "
                f"{self.name!r}.",
                stacklevel=2,
            )
        if self.name == "confident-learning":
            return confident_learning_transition(probs, labels, class_names=class_names)
        if self.name == "hoc":
            return hoc_transition(sample.features, labels, num_classes, class_names=class_names).cpu()
        top = TopPredictions.from_dense(probs[known], labels[known])
        return counted_transition(top, num_classes).double()


def _are_underfitted(anchors: Tensor, probs: Tensor, labels: Tensor) -> bool:
    """A calibrated network's confidence is its accuracy on average, and no less at its anchors."""
    predicted = probs.argmax(1)
    at_anchors = float(anchors.diagonal()[predicted].sum())
    # The root is at least two standard errors of the count, so that a small sample's luck does not decide.
    right = int((predicted == labels).sum()) - math.sqrt(len(labels))
    chance = len(labels) / probs.shape[1]
    return at_anchors - chance < _LEAST_CONFIDENCE * (right - chance)


def _choose(size: int, limit: int) -> Tensor:
    """At most ``limit`` positions, in order, and the same on every rank."""
    return shuffled(size)[:limit].sort().values
