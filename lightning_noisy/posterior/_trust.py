"""How far to trust each label: the arithmetic of robust training (docs/methods/robust-training.md).

The prior over a row's class joins the network's recent predictions and a probe that never saw the row's label. Which
of the two leads decides what is safe. A probe that shows the noise by itself may set soft targets on other classes. A
network may only have its disputed labels weighed down, since its own mistakes would otherwise become its targets.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_noisy.estimation import WIDTH, TopPredictions, ramp, standard_error
from lightning_noisy.posterior._candidates import Candidates
from lightning_noisy.posterior._disputes import Confusion, Disputes, aligning_bias, class_mass, label_fit
from lightning_noisy.posterior._evidence import Evidence, sample_of
from lightning_noisy.posterior._shares import rescaled

#: The probe's share of the prior where it leads, and its largest share where the network does.
LEADING_SHARE, HELPING_SHARE = 0.75, 0.4
#: The gain in the labels' log-likelihood by which noise is clearly likelier than no noise.
LEAST_GAIN = 4.0
#: The evidence at which the strength leaves 0, and at which it reaches 1.
NO_STRENGTH, FULL_STRENGTH = 0.27, 0.62
#: Early in training a network's mistakes pass for noise. So it needs this much more evidence, fading over these epochs.
YOUTH, YOUNG_EPOCHS = 0.5, 20
#: How far the two weights may stray from their expected values, as a standard deviation.
SPREAD = 0.3
# These only bound the cost.
_SAMPLE, _PER_CLASS, _MOST_ROWS, _CHUNK = 1 << 14, 50, 1 << 20, 1 << 16
# A probe that is barely above chance may be all but certain, so the factors on its scores reach far down.
_SCALES = 2 ** torch.arange(-8, 1.1, 0.25)
_WEIGHTS = torch.cartesian_prod(torch.arange(0, 2.1, 0.25), torch.arange(0, 1.6, 0.25))


class ProbeVerdict(NamedTuple):
    """What the probe's predictions alone say. None of them has seen its own label.

    Attributes:
        scale: The factor on its log-probabilities under which the labels are likeliest.
        kappa: Its agreement with the labels, above chance.
        sees_noise: Whether its evidence is strong; or it has some, and the labels are clearly likelier with noise.
        is_sound: Whether it sees noise, and is too far above chance for that to be its own mistakes.
        strength: From 0 to 1, by how common its disputes are among its confident rows.
        confident_share: The share of those rows that it disputes.
        shares: Of the true classes.
    """

    scale: float
    kappa: float
    sees_noise: bool
    is_sound: bool
    strength: float
    confident_share: float
    shares: Tensor

    @classmethod
    def of(cls, probe: TopPredictions, num_classes: int, tags: int = 1) -> Self:
        rows, candidates, logits, disputes = _judged_alone(probe, num_classes, tags)
        num_classes = num_classes * tags
        # With no noise the classes have the labels' shares. With noise they may have those that the probe gives them.
        given = candidates.classes[0].bincount(minlength=num_classes)
        shares = [mass / len(rows) for mass in (given, class_mass(candidates, logits.softmax(0), num_classes))]
        tried = torch.stack(
            [
                candidates.logits(w, aligning_bias(candidates, w, tried_shares))
                for w in _SCALES[:, None]
                for tried_shares in shares
            ]
        )
        none, half, whole = (
            label_fit(tried, disputes.confusion.scaled(s).likelihoods(candidates)) for s in (0, 0.5, 1)
        )
        is_likelier = float(torch.maximum(half, whole).max() - none.max()) > LEAST_GAIN
        has_learned = _has_learned(disputes)
        sees_noise = (
            disputes.evidence > NO_STRENGTH if is_likelier else has_learned and disputes.evidence > FULL_STRENGTH
        )
        share = disputes.confident_share
        # A lower bound, over the confident half of the rows, since correcting a small clean table does most harm.
        least = share - 3 * standard_error(share, len(rows) / 2)
        strength = ramp(least / max(disputes.share, 1e-9), NO_STRENGTH, FULL_STRENGTH)
        return cls(
            float(_SCALES[whole.argmax() // len(shares)]),
            disputes.agreement.kappa,
            sees_noise,
            sees_noise and has_learned,
            strength,
            share,
            shares[int(whole.argmax()) % len(shares)],
        )


def is_sound(probe: TopPredictions, num_classes: int) -> bool:
    """That of its :class:`ProbeVerdict`, which is worked out only if the disputes alone leave it open."""
    disputes = _judged_alone(probe, num_classes, 1)[-1]
    return _has_learned(disputes) and (
        disputes.evidence > FULL_STRENGTH or ProbeVerdict.of(probe, num_classes).is_sound
    )


def _has_learned(disputes: Disputes) -> bool:
    """The mistakes of a probe that has learned next to nothing are spread as evenly as noise."""
    return disputes.evidence > 1 - disputes.agreement.kappa


def _judged_alone(probe: TopPredictions, num_classes: int, tags: int) -> tuple[Tensor, Candidates, Tensor, Disputes]:
    """A sample of the rows, their candidates and logits, and the probe's disputes among them."""
    rows = sample_of(probe.present.nonzero()[:, 0], max(_SAMPLE // 2, _PER_CLASS * num_classes * tags))
    candidates = _candidates(Evidence(probe, None, num_classes), rows, tags)
    logits = candidates.scores[0] + candidates.log_sizes
    return rows, candidates, logits, Disputes.of(candidates, logits, num_classes * tags, tags)


class Prior(NamedTuple):
    """``softmax(weights · log-probabilities + bias)``, which gives each class its share, and its disputes."""

    weights: Tensor
    bias: Tensor
    disputes: Disputes


class Predictions:
    """The network's and the probe's, of every row.

    Args:
        power: The weight of the network's log-probabilities where it is alone.
        tags: How many each example has. Each tag's two answers are then classes of their own.
    """

    def __init__(self, evidence: Evidence, power: float, tags: int = 1) -> None:
        self._evidence = evidence
        self._power = power
        self._tags = tags
        self._count = evidence.num_classes * tags
        self.rows = evidence.network.present.nonzero()[:, 0]
        size = min(max(_SAMPLE * tags, _PER_CLASS * self._count), _MOST_ROWS)
        self._sample = self._candidates(sample_of(self.rows, size))

    def prior(self, network: float, probe: float = 0.0, shares: Tensor | None = None) -> Prior:
        """With these weights on the two. By default the classes have their labels' shares."""
        sample = self._sample
        weights = torch.tensor([network, probe, self._power][: len(sample.scores)], dtype=torch.float32)
        given = sample.classes[0].bincount(minlength=self._count).float()
        bias = aligning_bias(sample, weights, given / given.sum() if shares is None else shares)
        return Prior(weights, bias, Disputes.of(sample, sample.logits(weights, bias), self._count, self._tags))

    @property
    def noisiness(self) -> float:
        """From 0 to 1, how far the disputes of both models together look like noise."""
        return ramp(self.prior(1.0, 1.0).disputes.evidence, NO_STRENGTH, FULL_STRENGTH)

    def led_by_network(self, probe: ProbeVerdict | None, epochs: int) -> tuple[Prior, float]:
        """The prior and the strength after so many epochs. The probe helps until the network is twice as good."""
        if probe is not None and probe.is_sound and probe.strength == 1:
            # A network that memorises quickly soon disputes nothing, but the probe's evidence of noise still holds.
            return self._helped(probe, HELPING_SHARE), 1.0
        prior = self.prior(self._power)
        if probe is not None:
            network_lead = prior.disputes.agreement.kappa / max(probe.kappa, 1e-3)
            if share := HELPING_SHARE * ramp(network_lead, 2, 1):
                prior = self._helped(probe, share)
        evidence = prior.disputes.evidence - YOUTH * max(1 - epochs / YOUNG_EPOCHS, 0)
        return prior, ramp(evidence, NO_STRENGTH, FULL_STRENGTH)

    def led_by_probe(self, probe: ProbeVerdict, withheld: Tensor) -> tuple[Prior, float]:
        """The prior, with the posterior mean of its weights given the withheld labels, and their log-likelihood."""
        expected = torch.tensor([(1 - LEADING_SHARE) * self._power, LEADING_SHARE], dtype=torch.float32)
        scales = expected.new_tensor([1, probe.scale])
        prior = self.prior(float(expected[0]), float(expected[1]) * probe.scale, probe.shares)
        if not len(withheld):
            return prior, 0.0
        rows = self._candidates(withheld)
        logits = torch.tensordot(_WEIGHTS * scales, rows.scores[:2], 1) + rows.logits(0 * prior.weights, prior.bias)
        fits = label_fit(logits, prior.disputes.confusion.scaled(probe.strength).likelihoods(rows))
        fits -= (_WEIGHTS - expected).square().sum(1) / (2 * SPREAD**2)
        network, by_probe = (fits.softmax(0) @ _WEIGHTS * scales).tolist()
        return self.prior(network, by_probe, probe.shares), float(fits.logsumexp(0))

    def targets(
        self, prior: Prior, noise: Confusion, soft: bool, lifts: Tensor | None = None, temperature: float = 1.0
    ) -> TopPredictions:
        """Each row's posterior, its label first, scaled so that every class keeps its labels' mass.

        Unless they are ``soft``, only the label's own column is kept. A row that has no prediction gets the label -1.
        Each label's log-likelihood is divided by the ``temperature``, and has its entry of ``lifts`` added.
        """
        network = self._evidence.network
        width = min(WIDTH, self._evidence.num_classes) if soft else 1
        classes = torch.full((len(network.probs), width), -1, dtype=torch.long)
        masses = torch.zeros(classes.shape, dtype=torch.float32)
        for rows in self.rows.cpu().split(_CHUNK):
            candidates = self._candidates(rows)
            joint = noise.likelihoods(candidates).clamp_min(1e-12).log() / temperature
            joint += candidates.logits(prior.weights, prior.bias)
            if lifts is not None:
                joint[0] += lifts[rows]
            places = torch.cat([torch.zeros_like(rows)[None], joint[1:-1].topk(width - 1, 0).indices + 1])
            classes[rows], masses[rows] = (
                table.gather(0, places).T for table in (candidates.classes, joint.softmax(0))
            )
        masses *= self._restoring_factors(classes, masses)
        return TopPredictions(classes.fmod(self._evidence.num_classes).to(network.classes.dtype), masses)

    def _helped(self, probe: ProbeVerdict, share: float) -> Prior:
        return self.prior((1 - share) * self._power, share * probe.scale * max(self._power, 1))

    def _restoring_factors(self, classes: Tensor, masses: Tensor) -> Tensor:
        """Class weights and samplers go by the labels, so a class that lost mass here would be starved."""
        known = classes.clamp_min(0)
        given = classes[self.rows.cpu(), 0].bincount(minlength=self._count)
        return rescaled(1, given, known.flatten().bincount(masses.flatten(), self._count), smoothing=1)[known]

    def _candidates(self, rows: Tensor) -> Candidates:
        return _candidates(self._evidence, rows, self._tags)


def _candidates(evidence: Evidence, rows: Tensor, tags: int) -> Candidates:
    candidates = Candidates.of(*evidence.rows(rows), torch.float32)
    if tags > 1:
        candidates.classes[:-1] += 2 * (rows.cpu() % tags)
        candidates.classes[-1] = 2 * tags
    return candidates
