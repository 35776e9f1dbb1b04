"""The belief about each example's true class, from a pretrained network's features before it trains on any label."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit import aggregate_labels, number_checks, weigh
from lightning_noisy.core import Part, Run, Step, move_part, saved
from lightning_noisy.estimation import Sketch, TopPredictions, find_copies, ramp
from lightning_noisy.parts._last_layer import fit_last_layer, read_features
from lightning_noisy.parts._running_predictions import RunningPredictions
from lightning_noisy.parts._teaching import checked_weight
from lightning_noisy.posterior import (
    Checked,
    Evidence,
    NoiseModel,
    certainty,
    probe_of_rows,
    rescaled,
    sample_of,
    share_to_flag,
    stand_ins,
    taught_posterior,
    taught_without_copies,
)

# How far a visit moves an example's prior to the network's prediction: at first if the noise is certain, and otherwise.
_FIRST_RATE, _RATE = 0.9, 0.5
# Until it has met a label this often, a network's prediction holds little of it, and is worth more than the frozen one.
_FRESH_EPOCHS = 2
_FIRST_SHARPENING = 0.5
# A prior that disputes under this share of the labels can overturn few right ones, and is sharpened in any case.
_FEW_DISPUTES = (0.15, 0.25)
# No class may fall below this part of its share, or a hard one would be explained away as noise.
_LEAST_SHARE = 0.8
_FLOOR = 1e-6
# These only bound the cost: of the rows that the last layer is fitted to, times features and classes; and of a chunk.
_HEAD_WORK, _CHUNK = 1 << 30, 4096


class FeaturePosterior(Part):
    """A prior from frozen features, which the network's own predictions then revise, times the label's likelihood.

    The first prior comes from the other rows' labels alone, as in :func:`find_label_issues`. The likelihood is the
    confusion between its classes and the labels, scaled to the share of them that an audit would flag. That allows for
    wrong labels that follow the inputs, which no estimate of T can see. Call :meth:`estimate` before the first step.
    """

    #: The estimated share of wrong labels; ``None`` before :meth:`estimate`.
    noise_rate: float | None = saved("noise_rate")
    _certainty: float = saved("certainty", 0.0)
    _sharpening: float = saved("sharpening", 0.0)
    _epochs: int = saved("epochs", 0)
    # [label, class], and the factor on each class that keeps its share.
    _likelihoods: Tensor = saved("likelihoods")
    _factors: Tensor = saved("factors")
    _shares: Tensor = saved("shares")
    # What checked labels or several annotators say of each row, how far that is its target, and its weight.
    _known: list[Tensor] | None = saved("known")

    def __init__(self) -> None:
        self._prior = RunningPredictions().saved_as("prior")
        self._start: TopPredictions | None = None
        #: Gives the features, the labels and the last layer. Replace it to read them from a cache.
        self.read_features = read_features

    def estimate(self, run: Run, network: nn.Module) -> None:
        """Every rank calls this. It makes one pass, and fits the network's last linear layer to the posterior."""
        features, given, layer = self.read_features(run, network)
        run.task.check_labels(given, count := run.num_classes, "The training labels")
        seen = given != NO_LABEL
        labels = given.clamp_min(0)
        duplicates = find_copies(Sketch.of(features), count)
        probe = probe_of_rows(features, given, seen, count, duplicates=duplicates)
        evidence, noise = weigh(given, None, features, probe, count, None, duplicates)
        self._start = prior = TopPredictions.cat(
            TopPredictions.from_dense(evidence.rows(rows).log_prior(noise).softmax(1), labels[rows])
            for rows in torch.arange(len(labels)).split(_CHUNK)
        )
        prior.probs[~seen] = 0
        pairs = (prior.predicted * count + labels)[seen].bincount(minlength=count**2).view(count, count)
        # One more right label for each class, so that a class that is never predicted keeps its labels.
        confusion = normalize(pairs + torch.eye(count) + 1 / count, p=1)
        scale = min(share_to_flag(noise) / max(noise.disagreement, _FLOOR), 1.0)
        self._likelihoods = torch.eye(count).lerp(confusion, scale).T.contiguous()
        if noise.agreement.is_at_chance(max(0.05, 3 * noise.agreement.kappa_error)):
            run.warn("The frozen features say nothing about the labels, so those are trained on as they are.")
            self._likelihoods = torch.eye(count)
        self.noise_rate = noise.rate
        self._shares = noise.label_shares.lerp(noise.shares, certainty(noise))
        self._certainty = certainty(noise)
        self._sharpening = max(self._certainty, 1 - ramp(noise.disagreement, *_FEW_DISPUTES))
        self._align(prior)
        self._known = _known(run, features, given, evidence, noise, duplicates)
        rows = sample_of(stand_ins(duplicates, given)[seen].unique(), _HEAD_WORK // (features.shape[1] * count))
        fit_last_layer(
            run, layer, features[rows], self._posterior(prior.rows(rows).to_dense(count), labels[rows], rows)
        )
        move_part(self, run.device)

    def prepare(self, run: Run) -> None:
        if self._start is not None:
            for stored, start in zip(self._prior.values, self._start, strict=True):
                stored.copy_(start)
        self._start = None

    def record(self, step: Step) -> tuple[Tensor, Tensor | None]:
        """Note a step. Returns its ``[B, C]`` posterior, and any ``[B]`` weights, which raise the checked labels."""
        assert step.ids is not None
        rate = _RATE + (_FIRST_RATE - _RATE) * self._certainty * max(1 - self._epochs / _FRESH_EPOCHS, 0.0)
        posterior = self._posterior(self._prior.blend(step.unweighted, rate), step.labels, step.ids)
        return posterior, None if self._known is None else self._known[3].index_select(0, step.ids)

    def end_epoch(self, run: Run) -> None:
        if self.noise_rate is not None:
            self._epochs += 1
            self._align(self._prior.values)

    def _posterior(self, prior: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
        posterior = normalize(self._joint(prior, labels) * self._factors, p=1, eps=1e-30)
        if self._known is None:
            return posterior
        classes, probs, share = (column.index_select(0, rows) for column in self._known[:3])
        known = normalize(TopPredictions(classes, probs).to_dense(prior.shape[1]), p=1)
        return posterior.lerp(known.to(posterior), share.to(posterior)[:, None])

    def _joint(self, prior: Tensor, labels: Tensor) -> Tensor:
        # A soft target gives a wrong label some mass, which the network would memorise and feed back into the prior.
        # Squaring the prior stops that, but also entrenches its mistakes. So the power is lower in the first epoch,
        # and above 1 only under certain noise or with a prior that disputes few labels.
        power = 1 + self._sharpening * (1.0 if self._epochs else _FIRST_SHARPENING)
        return (prior + _FLOOR) ** power * self._likelihoods.index_select(0, labels)

    def _align(self, prior: TopPredictions) -> None:
        """Raise the factor of each class whose posterior has too small a share."""
        prior = prior.rows(sample_of(prior.present.nonzero()[:, 0], _CHUNK))
        joint = self._joint(prior.to_dense(len(self._shares)), prior.labels)
        self._factors = torch.ones_like(self._shares)
        least = _LEAST_SHARE * self._shares * len(joint)
        for _ in range(20):
            mass = normalize(joint * self._factors, p=1, eps=1e-30).sum(0)
            self._factors = rescaled(self._factors, least, mass, smoothing=0.1).clamp(1, 1e6)


def _known(
    run: Run, features: Tensor, labels: Tensor, evidence: Evidence, noise: NoiseModel, duplicates: Tensor
) -> list[Tensor] | None:
    count = run.num_classes
    seen = labels != NO_LABEL
    checked = None
    verified, reviewed = run.options.verified, run.options.reviewed
    if verified is not None or reviewed is not None:
        checked = number_checks(verified, reviewed, len(labels), count, run.class_names)
    data = getattr(run.trainer, "datamodule", None)
    weights = torch.ones(len(labels))
    if (answers := getattr(data, "answers", None)) is not None:
        probs = _consensus(answers, getattr(data, "rules", False), features, checked, run)
        top, share = TopPredictions.from_dense(probs.float(), labels.clamp_min(0)), torch.ones(len(labels))
    elif checked is None:
        return None
    else:
        rows = seen.nonzero()[:, 0]
        probe = evidence.probe
        taught = probe and taught_without_copies(features[rows], rows, probe, checked, count, duplicates)
        revised = taught_posterior(evidence, seen, noise, checked, taught)
        top = TopPredictions(*map(Tensor.clone, evidence.network)) if revised is None else revised.posterior
        share = torch.full((len(labels),), 0.0 if revised is None else revised.trust)
    if checked is not None:
        rows, truth, _ = checked.where(checked.labels >= 0)
        certain = TopPredictions.from_dense(one_hot(truth, count).float(), truth)
        top.classes[rows], top.probs[rows], share[rows] = certain.classes.to(top.classes), certain.probs, 1
        weights[rows] = checked_weight(len(rows) / len(labels))
    return [*top, share, weights]


def _consensus(answers: Any, rules: bool, features: Tensor, checked: Checked | None, run: Run) -> Tensor:
    import pandas as pd

    names: Any = run.class_names or range(run.num_classes)
    checks: dict[str, Any] = {}
    for row, label, verified in zip(*(column.tolist() for column in checked or ()), strict=True):
        checks.setdefault("verified" if verified else "reviewed", {})[row] = names[label]
    return aggregate_labels(pd.DataFrame(answers), None, features, rules, class_names=list(names), **checks).probs
