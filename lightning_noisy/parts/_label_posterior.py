"""What to train each example on, given the posterior of its true class, as that is revised during a fit."""

import torch
from torch import Tensor

from lightning_noisy.core import Buffered, Run, Step, saved
from lightning_noisy.estimation import TopPredictions, first_rows, hashed_share
from lightning_noisy.parts._checked_tracker import CheckedTracker
from lightning_noisy.parts._fit_posterior import FitPosterior
from lightning_noisy.parts._running_predictions import RunningPredictions
from lightning_noisy.parts._teaching import Teaching
from lightning_noisy.posterior import Confusion, Predictions, Prior, ProbeVerdict

#: How far each visit moves an example's recent prediction.
RECENT_RATE = 0.3
#: Where the probe leads, the share of the rows withheld from training is this times the share that it surely disputes.
WITHHELD = 0.125
# These only bound the cost: the most rows to withhold, and how much the run grows between two revisions.
_MOST_WITHHELD, _GROWTH = 1000, 1.1
# Log odds that no prior can overrule.
_CERTAIN = 100.0


class LabelPosterior(Buffered):
    """Gives each example a weight, and where a probe of the inputs shows the noise, also a soft target.

    Call :meth:`decide` from ``observe`` and :meth:`update` from ``end_epoch``.

    Args:
        power: On the network's recent predictions, in the prior.
    """

    depends_on_labels = True
    #: From 0, which leaves the labels alone, to 1: how much of the noise that it sees is acted on.
    strength: float = saved("strength", 0.0)
    #: The share of the labels that count for under half.
    weighed_down: float = saved("weighed_down", 0.0)
    #: The share of the withheld labels that the network predicts; ``None`` if there are none.
    unseen_agreement: float | None = saved("unseen_agreement")
    #: Classes that the network hardly predicts.
    unlearned: tuple[int, ...] = saved("unlearned", ())
    # Each row's classes, its label first, and their shares of its loss. With one column, that is only a weight.
    _table: list[Tensor] | None = saved("decided")
    # The noise that was last acted on.
    _confusion: list[Tensor] | None = saved("confusion")
    # The network's predictions as they were when they best predicted the withheld labels.
    _best: list[Tensor] | None = saved("best")
    # Whether those are better than the recent ones.
    _past_best: bool = saved("past_best", False)
    _withheld_share: float = saved("withheld_share", 0.0)
    _revised_after: int = saved("revised_after", 0)

    def __init__(self, power: float = 1.5) -> None:
        super().__init__()
        self._power = power
        #: The account of the noise, and the probe.
        self.tracker: CheckedTracker = FitPosterior().saved_as("tracker")
        self._recent = RunningPredictions().saved_as("targets")
        #: What the fit's checked labels change.
        self.teaching = Teaching().saved_as("teaching")

    @property
    def description(self) -> str | None:
        """For the log, if the noise of the labels is not what there is to say."""
        return None

    def begin_training(self, run: Run) -> None:
        if self.tracker.noise_model is not None and not self._revised_after:
            # The tracker has an estimate that has not been acted on yet, and no step should wait an epoch for that.
            self._revise(run, max(len(self.tracker.disputed_shares), 1))
        if self.teaching.began:
            self.teaching.begin_if_due(run, self.tracker)
        self._announce(run)

    def prepare(self, run: Run) -> None:
        self.begin_epoch(run)

    def begin_epoch(self, run: Run) -> None:
        self.teaching.begin_if_due(run, self.tracker)
        self._announce(run)

    def decide(self, step: Step) -> tuple[Tensor | None, Tensor | None]:
        """Note a step, and return its ``[B, C]`` targets and ``[B]`` weights. ``None`` leaves either as it is."""
        assert step.ids is not None
        self._buffer(step.unweighted.kept_logits, step.labels, step.valid, step.ids)
        target, weights = None, None
        if self._table is not None:
            classes, masses = (column.index_select(0, step.ids) for column in self._table)
            # A row that is new, or has another label than it had, is trained on as it is.
            known = classes[:, 0] == step.labels
            weights = masses.sum(1).where(known, 1)
            if masses.shape[1] > 1:
                shares = (masses[:, 1:] * (known / weights.clamp_min(1e-12))[:, None]).to(step.probs)
                target = torch.zeros_like(step.probs).scatter_add_(1, classes[:, 1:].long().clamp_min_(0), shares)
                target.scatter_add_(1, step.labels[:, None], 1 - shares.sum(1, keepdim=True))
        return self.teaching.apply(step, target, weights) if self.teaching.began else (target, weights)

    def update(self, run: Run) -> None:
        """Revise the beliefs with the epoch that has just ended."""
        if self.tracker.noise_model is None:
            return
        recent = self._recent.values
        self.unlearned = tuple(recent.lost_classes(self.tracker.num_classes))
        if len(withheld := self._withheld(recent.present.nonzero()[:, 0])):
            self.unseen_agreement = 1 - float(recent.disagrees[withheld].float().mean())
        if run.epoch + 1 >= _GROWTH * self._revised_after:
            self._revise(run, run.epoch + 1)

    def _revise(self, run: Run, epochs: int) -> None:
        self._revised_after = epochs
        self._table = None
        self.strength = 0.0
        self.weighed_down = 0.0
        tracker = self.tracker
        predictions = self._predictions(self._recent.values)
        self._past_best = False
        assert tracker.probe is not None
        if not len(predictions.rows):
            return
        if (leading_probe := tracker.table_verdict) is None:
            prior, self.strength = predictions.led_by_network(tracker.probe.verdict(tracker.num_classes), epochs)
        elif leading_probe.sees_noise and leading_probe.strength:
            predictions, prior = self._led_by_probe(predictions, leading_probe)
            share = min(WITHHELD * leading_probe.confident_share, _MOST_WITHHELD / len(predictions.rows))
            self.strength = leading_probe.strength
            self._withheld_share = self._withheld_share or share
        else:
            self._withheld_share = 0.0
            self._best = None
            self.unseen_agreement = None
        if self.strength:
            noise = prior.disputes.confusion
            # A network that is past its best is memorising, so the labels' likelihood is tempered beside the prior.
            temperature = 1 + self.strength * self._past_best
            soft = leading_probe is not None
            lifts = self._lifts()
            if soft:
                lifts = self._lifts_of_lost_classes() + (0 if lifts is None else lifts)
            table = predictions.targets(prior, noise.scaled(self.strength), soft, lifts, temperature)
            self._keep(table, noise, run, self._withheld(predictions.rows))

    def _led_by_probe(self, recent: Predictions, probe: ProbeVerdict) -> tuple[Predictions, Prior]:
        """With the network's recent predictions, unless it has begun to memorise and earlier ones were better."""
        withheld = self._withheld(recent.rows)
        prior, fit = recent.led_by_probe(probe, withheld)
        best = self._best and self._predictions(TopPredictions(*self._best))
        # Under a sampler, earlier predictions may lack rows that have come since.
        if best and len(best.rows) == len(recent.rows):
            earlier, earlier_fit = best.led_by_probe(probe, withheld)
            if earlier_fit > fit:
                self._past_best = True
                return best, earlier
        self._best = [column.clone() for column in self._recent.values] if len(withheld) else None
        return recent, prior

    def _predictions(self, network: TopPredictions) -> Predictions:
        return Predictions(self.tracker.evidence_of(network), self._power, max(self.tracker.num_tags, 1))

    def _withheld(self, rows: Tensor) -> Tensor:
        """Copies are withheld together, or the network would have trained on the labels that it is tested by."""
        ids = rows
        if (probe := self.tracker.probe) is not None and probe.duplicates is not None:
            first = first_rows(probe.duplicates).to(rows.device)
            ids = first[rows // probe.tags] * probe.tags + rows % probe.tags
        return rows[hashed_share(ids + 1, self._withheld_share)]

    def _lifts_of_lost_classes(self) -> Tensor:
        """The labels of a class that the probe hardly predicts are taken as right, or training would erase it."""
        probe = self.tracker.evidence.probe
        assert probe is not None
        return _CERTAIN * torch.isin(probe.labels.cpu(), torch.tensor(probe.lost_classes(self.tracker.num_classes)))

    def _lifts(self) -> Tensor | None:
        """What else is known about each label, as a change in its log odds of being right."""
        return None

    def _keep(self, table: TopPredictions, noise: Confusion, run: Run, withheld: Tensor | None = None) -> None:
        self._table, self._confusion = ([column.to(run.device) for column in values] for values in (table, noise))
        self.weighed_down = float((table.probs[:, 0] < 0.5)[table.labels >= 0].float().mean())
        if withheld is not None:
            self._table[1][withheld] = 0

    def _announce(self, run: Run) -> None:
        """Tell the other methods and the validation what the network is being trained on."""
        run.predictions_dependent = self.teaching.began or self._past_best
        run.scores_validation = not self.tracker.num_tags
        run.corrected_noise = None if self._confusion is None else Confusion(*self._confusion)

    def _process(self, *columns: Tensor) -> None:
        logits, labels, valid, ids = columns
        self._recent.update(Step(logits, labels, valid, ids), RECENT_RATE)
