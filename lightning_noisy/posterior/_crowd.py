"""The posterior of each item's class from all its answers, and from any predictions that have not seen them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.estimation import WIDTH, TopPredictions, shuffled
from lightning_noisy.posterior._annotators import CHUNK_VALUES, fit_annotators, fit_rates, odds_for
from lightning_noisy.posterior._answers import Answers, Model, log_odds, support_of
from lightning_noisy.posterior._candidates import log_probabilities
from lightning_noisy.posterior._checked import Checked
from lightning_noisy.posterior._disputes import label_fit
from lightning_noisy.posterior._evidence import Calibration, Evidence, sample_of
from lightning_noisy.posterior._independent_rules import fit_independent_rules
from lightning_noisy.posterior._majority import count_votes, held_to_majority, rests_on_a_pair
from lightning_noisy.posterior._noise import caveat, least_rate
from lightning_noisy.posterior._posterior import NoiseModel
from lightning_noisy.posterior._probe import gaussian_scores, scaled
from lightning_noisy.posterior._rules import among_the_votes, by_narrowness, fit_rules
from lightning_noisy.posterior._shares import bias_toward
from lightning_noisy.posterior._skill import measure_skill
from lightning_noisy.posterior._vetting import vet

METHODS = ("auto", "majority", "dawid-skene")
_ROUNDS, _STEPS, _SAMPLE_ROWS = 4, 15, 4096
# The inputs predict a rule's votes whether or not they are right. So beside rules the prior's scores spread this far
# at most, as a standard deviation over the classes.
_BESIDE_RULES = 1.5
# The least weight of a prior that shows no certain noise. It is enough to rank the labels.
_LEAST_SURE = 0.1
# Cohen's kappa up to which predictions are at chance, and that which memorising alone may give a network's.
_CHANCE, _MEMORISED = 0.08, 0.5
_FEWEST_TO_COMPARE = 50
# The second model cannot see annotators' biases, so it may lower a class's lead in log odds by 1 at most. With fewer
# answers than this for each entry of the annotators' Ts, the biases may be chance, and that limit rises in proportion.
_ANSWERS_PER_ENTRY = 30
# The log-likelihood that features must add to the answers' before they are used. Chance seldom gives as much.
_LEAST_GAIN = 10.0


@dataclass(frozen=True, eq=False)
class Crowd:
    """Answers, and what has been fitted to them. Rows are those of the dataset, and everything is on the CPU.

    Attributes:
        truth: For each item, its checked label, or a negative number. These judge the annotators.
        second: A simpler model, which assumes other things, and must agree before the majority is overruled.
        noise: That of the labels, if there are predictions but too few second answers to judge annotators by.
    """

    answers: Answers
    rules: bool
    truth: np.ndarray
    model: Model
    method: str = "auto"
    second: Model | None = None
    evidence: Evidence | None = None
    calibration: Calibration | None = None
    noise: NoiseModel | None = None

    @classmethod
    def of(cls, answers: Answers, rules: bool, checked: Checked | None = None, method: str = "auto") -> "Crowd":
        """From the answers alone."""
        truth = np.full(answers.size, NO_LABEL)
        if checked is not None:
            truth[checked.rows.numpy()] = checked.labels.numpy()
        truth = truth[answers.rows]
        rules = rules or (method == "auto" and answers.like_rules)
        second = None
        if method == "majority" or not (rules or answers.overlap):
            model = count_votes(answers, truth)
        elif rules:
            model = _weigh_rules(answers, truth)
            second = None if answers.names_several.any() else by_narrowness(answers, truth)
        else:
            model = fit_annotators(answers, None, truth, method == "auto")
            # A dense table is that of the annotators' matrices. Otherwise the model is the simpler one already.
            if method == "auto" and isinstance(model.table, np.ndarray):
                second = fit_rates(answers, None, truth)
        return cls(answers, rules, truth, model, method, second)

    @property
    def judges_itself(self) -> bool:
        """If not, there is in effect one label for each item, and only predictions can dispute it."""
        return self.rules or self.answers.overlap

    @property
    def is_a_pair(self) -> bool:
        """Whether two annotators have only each other to be judged by."""
        return self.answers.num_workers == 2 and self._rests_on_a_pair

    @property
    def unrelated(self) -> bool:
        """Whether no prediction matches the labels beyond chance, but for a network's that may have memorised some."""
        if self.evidence is None:
            return False
        evidence = self.evidence.rows(self._sample())

        def is_at_chance(top: TopPredictions, kappa: float) -> bool:
            agreement = top.agreement(evidence.num_classes)
            return agreement.size >= _FEWEST_TO_COMPARE and agreement.is_at_chance(kappa)

        if evidence.probe is None:
            return is_at_chance(evidence.network, _CHANCE)
        return is_at_chance(evidence.probe, _CHANCE) and is_at_chance(evidence.network, _MEMORISED)

    def given(self, evidence: Evidence, noise: NoiseModel | None = None, most: float = math.inf) -> "Crowd":
        """With predictions, which list the majority or the consensus first. ``noise`` is needed for single labels.

        ``most`` bounds the weight of the network's, for one that has trained on the answers and so overrates them.
        """
        if not self.judges_itself:
            assert noise is not None
            return self._with_single_labels(evidence, noise)
        if (unused := replace(self, evidence=evidence)).unrelated:
            return unused
        rows = self._sample()
        network = evidence.network
        scores = log_probabilities(network.rows(rows), evidence.num_classes)[None]
        if evidence.probe is not None:
            probe = evidence.probe.rows(rows)
            has = probe.present[:, None]
            scores = torch.stack([scores[0] * has, log_probabilities(probe, evidence.num_classes), scores[0] * ~has])
        crowd = replace(
            self, evidence=evidence, calibration=self._calibrate(scores, rows, [most, math.inf, most][: len(scores)])
        )
        if self.rules:
            return crowd
        rows = torch.from_numpy(self.answers.rows)
        return replace(
            crowd, model=fit_annotators(self.answers, lambda items: crowd.log_prior(rows[items]), self.truth)
        )

    def probe(self, views: list[Tensor], rows: Tensor, labels: Tensor) -> TopPredictions:
        """For some answered rows: a Gaussian model of the other rows' features and posteriors, refitted a few times."""
        order = shuffled(len(rows))
        rows = rows[order]
        views = [scaled(view[order].float()) for view in views]
        crowd = self
        some = slice(_SAMPLE_ROWS)
        items = self._items[rows.numpy()]
        priors = self.log_prior(torch.from_numpy(self.answers.rows))
        for done in range(_ROUNDS):
            likelihoods = crowd.likelihoods(rows)
            beliefs = (priors[items] + likelihoods).softmax(1)
            scores = torch.stack([by_model for points in views for by_model in gaussian_scores(points, beliefs)])
            weights, bias = self._calibrate(scores[:, some], rows[some])
            fitted = (torch.tensordot(weights, scores, 1) + bias).log_softmax(1)
            # Later rounds learn from beliefs that a row's own answers have shaped, and would find order in noise.
            if not done and _gain(fitted, likelihoods) < _LEAST_GAIN:
                break
            priors[items] = fitted
            if not self.rules:
                crowd = replace(self, model=fit_annotators(self.answers, lambda chosen: priors[chosen], self.truth))
        return TopPredictions.from_dense(priors[items[order.argsort()]].exp(), labels)

    def log_prior(self, rows: Tensor) -> Tensor:
        """``[B, C]``."""
        if self.evidence is None or self.calibration is None:
            return torch.from_numpy(self.model.shares).float().log().repeat(len(rows), 1)
        return self.evidence.rows(rows).log_prior(self.calibration).log_softmax(1)

    def likelihoods(self, rows: Tensor) -> Tensor:
        """``[B, C]`` logarithms, up to a constant in each row. They are 0 for a row with no answer."""
        items = self._items[rows.numpy()]
        logs = self.model.logs(items)
        if (noise := self.noise) is not None:
            logs += (
                noise.likelihoods(self.answers.majority[rows].clamp_min(0)) + 1 / noise.size / len(noise.bias)
            ).log()
        return logs * torch.from_numpy(items >= 0)[:, None]

    def chunks(self) -> tuple[Tensor, ...]:
        return torch.arange(self.answers.size).split(max(CHUNK_VALUES // self.answers.num_classes, 1))

    def scores(self, rows: Tensor) -> Tensor:
        """``[2, B, C]``: the prior and the likelihood, as log-probabilities."""
        return torch.stack([self.log_prior(rows), self.likelihoods(rows).log_softmax(1)])

    def posterior(self, rows: Tensor) -> Tensor:
        """``[B, C]`` logits. A checked row has what its answers and its prior say.

        The majority stands unless another class is clearly ahead of it by both models.
        """
        prior = self.log_prior(rows)
        labels = self.answers.majority[rows]
        logits = prior + self.likelihoods(rows)
        if self.method == "auto" and self.judges_itself:
            tied = torch.from_numpy(self.answers.tied[self._items[rows.numpy()]])
            some = ((labels != NO_LABEL) & (tied | (logits.argmax(1) != labels))).nonzero()[:, 0]
            logits[some] = self._held(rows[some], prior[some], logits[some])
        return logits

    def _held(self, rows: Tensor, prior: Tensor, logits: Tensor) -> Tensor:
        """The logits of contested rows, with the majority first unless both models clearly prefer another class."""
        answers = self.answers
        items = self._items[rows.numpy()]
        other = logits
        entries = answers.num_workers * answers.num_classes**2
        doubt = math.inf if self.rules else max(_ANSWERS_PER_ENTRY * entries / len(answers.item), 1)
        if self._rests_on_a_pair:
            other, doubt = torch.zeros_like(logits), math.inf
        # Annotators are also judged by any predictions, which know more than the second model.
        elif self.second is not None and (self.rules or self.calibration is None):
            other = prior + self._to_second_shares + self.second.logs(items)
        voted = torch.from_numpy(answers.most_voted[items].toarray() > 0)
        return held_to_majority(logits, voted, answers.majority[rows], other, doubt)

    @cached_property
    def top(self) -> TopPredictions:
        """The posterior of every row, the majority's label first."""
        return self.top_with(self.answers.majority)

    def top_with(self, labels: Tensor) -> TopPredictions:
        """The posterior of every row, these labels first."""
        size = self.answers.size
        labels = labels.clamp_min(0)
        top = TopPredictions(torch.empty(size, WIDTH, dtype=torch.int32), torch.empty(size, WIDTH))
        for rows in self.chunks():
            chunk_top = TopPredictions.from_dense(self.posterior(rows).softmax(1), labels[rows])
            top.classes[rows], top.probs[rows] = chunk_top.classes.int(), chunk_top.probs
        return top

    @property
    def consensus(self) -> Tensor:
        """The majority's label, unless another is likelier by more than rounding."""
        classes, probs = self.top
        labels = self.answers.majority
        return classes[:, 1].long().where((probs[:, 1] > 1.0001 * probs[:, 0]) & (labels != NO_LABEL), labels)

    def taught(self, checked: Checked | None) -> "Crowd":
        """From the answers and those checked labels that seem to be about these rows."""
        if checked is None:
            return self
        labels = self.answers.majority
        classes, probs = self.top
        teaching = vet(checked, labels, 1 - probs[:, 0], classes[:, 1].long(), labels != NO_LABEL).teaching
        return self.of(self.answers, self.rules, teaching, self.method)

    @property
    def shares(self) -> Tensor:
        """What a prior should give each class."""
        return self._evened(torch.from_numpy(self.model.shares)).float()

    def _evened(self, shares: Tensor) -> Tensor:
        """Shrunk toward even shares, after James and Stein.

        Mistakes that annotators share bias the logarithms of the shares by about the rate of all mistakes. Without
        shrinkage a prior would learn never to predict a class that they overlook.
        """
        logs = shares.log()
        bent = 0.0 if self.rules else self.answers.dissent**2
        shrinkage = max(1 - 3 / len(logs), 0) * bent / (float(logs.var(correction=0)) + bent + 1e-12)
        return (logs * (1 - shrinkage)).softmax(0)

    @cached_property
    def _rests_on_a_pair(self) -> bool:
        """Whether nothing but two annotators' agreement says who is right."""
        judged = self.rules or self.calibration is not None or (self.truth >= 0).any()
        return not judged and rests_on_a_pair(self.answers)

    @cached_property
    def _to_second_shares(self) -> Tensor:
        """The bias that gives the prior the majority's shares of the classes. Rules' votes favour no class."""
        rows = self._sample()
        voted = self.answers.majority[rows].bincount(minlength=self.answers.num_classes)
        prior = self.log_prior(rows)
        bias = bias_toward(prior, voted, torch.zeros_like(prior[0]), _STEPS)
        return bias - (voted + 0.01).log() if self.rules else bias

    @cached_property
    def _items(self) -> np.ndarray:
        items = np.full(self.answers.size, -1)
        items[self.answers.rows] = np.arange(len(self.answers.rows))
        return items

    def _sample(self) -> Tensor:
        most = max(min(_SAMPLE_ROWS, CHUNK_VALUES // self.answers.num_classes), 1)
        return sample_of(torch.from_numpy(self.answers.rows), most)

    def _calibrate(self, scores: Tensor, rows: Tensor, most: float | list[float] = math.inf) -> Calibration:
        """The weights of ``[K, n, C]`` scores under which the answers are likeliest, and each class's bias."""
        scores = (scores - scores.mean(2, keepdim=True)).double()
        likelihoods = self.likelihoods(rows).double()
        weights, bias = scores.new_zeros(len(scores)), self.shares.double().log()
        wanted = bias.exp()
        ridge = torch.eye(len(scores), dtype=torch.float64)
        limits = scores.new_tensor(most)
        for _ in range(_STEPS):
            logits = torch.tensordot(weights, scores, 1) + bias
            prior, posterior = logits.softmax(1), (logits + likelihoods).softmax(1)
            centred = (scores - (scores * prior).sum(2, keepdim=True)).flatten(1)
            slope, curvature = centred @ posterior.flatten(), (centred * prior.flatten()) @ centred.T
            free = torch.where(slope > 0, weights < limits, weights > 0)
            step = torch.linalg.solve(curvature * free * free[:, None] + ridge, slope * free)
            weights = (weights + step).clamp_min(0).minimum(limits)
            logits = torch.tensordot(weights, scores, 1)
            if self.rules and (spread := float(logits.std()) / _BESIDE_RULES) > 1:
                weights, logits = weights / spread, logits / spread
            if not self.rules:
                wanted = self._evened((logits + bias + likelihoods).softmax(1).sum(0) + 1)
            bias = bias_toward(logits, len(rows) * wanted, bias, steps=1)
        return Calibration(weights.float(), bias.float())

    def _with_single_labels(self, evidence: Evidence, noise: NoiseModel) -> "Crowd":
        """The one T of the labels, with the odds of keeping a label scaled by its annotator's accuracy."""
        answers = self.answers
        calibration = Calibration(noise.weights, noise.bias)
        crowd = replace(self, evidence=evidence, calibration=calibration, noise=noise)
        rows = torch.from_numpy(answers.rows[answers.item])
        labels = torch.from_numpy(answers.label).long()
        step = max(CHUNK_VALUES // answers.num_classes, 1)
        pieces = zip(rows.split(step), labels.split(step), strict=True)
        odds = torch.cat([odds_for(crowd.log_prior(some), given) for some, given in pieces]).numpy()
        shares = noise.shares.double().numpy() + 1e-9
        support = support_of(answers, odds, shares, self.truth)
        accuracy = measure_skill(answers.worker, support, answers.num_workers).accuracy[answers.worker]
        lifts = np.bincount(answers.cell, log_odds(accuracy) - log_odds(accuracy.mean()))
        # A weak model's prior is sure only because it must have anchors, and would overrule right labels.
        sure = max(least_rate(noise) / max(noise.rate, 1e-9), _LEAST_SURE)
        sure = min(sure, 0.5) if caveat(noise) else sure
        calibration = Calibration(sure * noise.weights, noise.shares.clamp_min(1e-9).log().lerp(noise.bias, sure))
        return replace(crowd, calibration=calibration, model=Model(answers.by_cell(lifts), 0 * shares, shares, support))


def _gain(prior: Tensor, likelihoods: Tensor) -> float:
    """The log-likelihood of the answers under a prior, less that under its mean."""
    chances = likelihoods.double().softmax(1).T
    mean = prior.exp().mean(0, keepdim=True).log()
    fitted, flat = (float(label_fit(logits.double().T, chances, floor=0)) for logits in (prior, mean))
    return fitted - flat


def _weigh_rules(answers: Answers, truth: np.ndarray) -> Model:
    """By the first model whose assumptions the votes bear out; failing that, by counting them."""
    model = fit_independent_rules(answers, truth)
    chooses = answers.names_several[answers.worker]
    if model is None and not chooses.any():
        model = fit_rules(answers, truth)
    return count_votes(answers, truth) if model is None else among_the_votes(answers, model)
