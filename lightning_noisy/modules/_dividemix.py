"""DivideMix (Li, Socher and Hoi, ICLR 2020).

A mixture of two Gaussians over one network's losses says which labels the other may trust. The rest
count as unlabelled, and each network trains by MixMatch on targets that both have refined.

Departures from the paper and its code:

- Both networks update in every step, not an epoch each in turn. So one guess by each serves both, in training mode;
  the authors' peer guesses in eval mode, which here would take two more passes.
- The losses are those recorded in the previous epoch's steps, not those of an extra pass in eval mode.
- Under lopsided noise a wrong label's loss is hardly above a right one's, and the mixture would tell easy classes from
  hard ones. A label that the network disputes then counts as no better than a guess.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_noisy import ExampleTable, Phase, Run, Step, saved
from lightning_noisy._checks import check_choice, check_count, check_prior, check_range, check_rate, worded
from lightning_noisy.losses import as_distribution, entropy, prior_penalty
from lightning_noisy.modules._two_networks import TwoNetworkModule
from lightning_noisy.parts import MixMatch
from lightning_noisy.selection import clean_probability, sharpen


class DivideMixModule(TwoNetworkModule):
    """Two networks that divide the data for each other and train semi-supervised.

    Args:
        model: The first network.
        peer: The second, with other initial weights.
        num_classes: The width of the logits.
        augment: From a batch of inputs to a random view of it; see :class:`PESSemiModule`.
        warmup_epochs: Of cross-entropy. Default: a tenth of the run, from 2 to the paper's 10.
        confidence_penalty: Discourage confidence during the warm-up, as the paper does for asymmetric noise.
        threshold: The probability of being clean above which an example keeps its label.
        unlabelled_weight: The paper's λ_u. It uses 0 for asymmetric noise.
        ramp_epochs: Over which that weight rises from 0. Default: two fifths of the run, at most 16.
        mixup_alpha: Of the Beta distribution.
        loss_history: Average each loss over this many visits. The paper uses 5 at 90% noise.
        distrust_disputed: Raise the loss of a label that is not the prediction to at least ``log(num_classes)``,
            that of a guess, and trust no loss so large. ``"auto"`` raises them only where most are below that, since
            otherwise the mixture finds the wrong labels unaided, and hard examples would be lost for nothing.
        prior: The true classes' shares, which the mean prediction is pulled towards. Default: equal.
        seed: Seeds the views and the mixing.
        **kwargs: See :class:`TwoNetworkModule`.
    """

    mixes_inputs = True
    starvation_remedy = "Rare and hard classes look noisy to it. unlabelled_weight=0 limits the harm."
    _mixing: bool = saved("mixing", False)

    def __init__(
        self,
        model: nn.Module,
        peer: nn.Module | None,
        num_classes: int,
        *,
        augment: nn.Module | Callable[[Tensor], Tensor] | None = None,
        warmup_epochs: int | None = None,
        confidence_penalty: bool = False,
        threshold: float = 0.5,
        unlabelled_weight: float = 25.0,
        ramp_epochs: int | None = None,
        mixup_alpha: float = 4.0,
        loss_history: int = 1,
        distrust_disputed: bool | Literal["auto"] = "auto",
        prior: Sequence[float] | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, peer, num_classes, **kwargs)
        self._mixmatch = MixMatch(augment, unlabelled_weight, ramp_epochs, seed).saved_as("mixmatch")
        self.warmup_epochs = None if warmup_epochs is None else check_count(warmup_epochs, "warmup_epochs")
        self.confidence_penalty = confidence_penalty
        self.threshold = check_rate(threshold, "threshold")
        self.mixup_alpha = check_range(mixup_alpha, "mixup_alpha")
        self._prior = check_prior(prior, num_classes)
        self.distrust_disputed = check_choice(distrust_disputed, "distrust_disputed", ("auto", True, False))
        history = check_count(loss_history, "loss_history")
        self._losses = [ExampleTable(history, fill=-1).saved_as("losses") for _ in range(2)]
        #: Each example's probability of being clean, according to ``model`` and to ``peer``.
        self.clean = ExampleTable(2, fill=1).saved_as("clean")

    def plan(self, run: Run) -> list[Phase]:
        self._prior = self._prior.to(run.device)
        return [Phase("warm-up", self.warmup_epochs or min(10, run.scaled(0.1, 2))), Phase("mixmatch")]

    def begin_epoch(self, run: Run) -> None:
        self._mixing = False
        if self.phase.name == "mixmatch":
            for column, table in enumerate(self._losses):
                visits = (table.values >= 0).sum(1)
                losses = table.values.clamp_min(0).sum(1) / visits
                clean = clean_probability(losses)
                if self.distrust_disputed:
                    # A few very large losses can take the upper component for themselves.
                    clean = clean * (losses < 0.999 * math.log(self.num_classes))
                self.clean.values[:, column] = torch.where(visits > 0, clean, 1)
            # With nothing labelled for a network, the epoch is one more of warm-up.
            self._mixing = bool((self.clean.values > self.threshold).any(0).all())
            if not self._mixing:
                remedy = worded(f"Lower threshold={self.threshold}, or raise warmup_epochs.", "Raise --epochs.")
                run.warn(f"{type(self).__name__} trusts no label, so it trains on plain cross-entropy. {remedy}")
            self._mixmatch.ramp_up(run)

    def training_logits(self, inputs: Any) -> list[Tensor]:
        return self._mixmatch.guess(self.networks(), inputs) if self._mixing else super().training_logits(inputs)

    def observe(self, step: Step) -> None:
        for table, network_step in zip(self._losses, step.networks, strict=True):
            losses = network_step.label_losses
            if self.distrust_disputed:
                disputed = step.valid & (network_step.probs.argmax(1) != step.labels)
                guess = math.log(self.num_classes)
                if self.distrust_disputed == "auto":
                    disputed &= 2 * (disputed & (losses < guess)).sum() > disputed.sum()
                losses = losses.clamp_min(guess).where(disputed, losses)
            table.write(step, torch.cat([losses[:, None], table.read(step)[:, :-1]], 1))

    def compute_loss(self, step: Step) -> Tensor:
        if not self._mixing:
            a, b = (
                network_step.losses - entropy(network_step.logits.log_softmax(1))
                if self.confidence_penalty
                else network_step.losses
                for network_step in step.networks
            )
            return a + b
        by_the_other = self.clean.read(step).flip(1).to(step.probs.dtype).unbind(1)
        guessed = (step.networks[0].probs + step.networks[1].probs) / 2
        given = as_distribution(step.labels, step.probs)
        self.note_selection(step, *(clean > self.threshold for clean in by_the_other))
        sides = []
        columns = []
        for network, network_step, clean in zip(self.networks(), step.networks, by_the_other, strict=True):
            labelled = clean > self.threshold
            targets = sharpen(torch.where(labelled[:, None], network_step.probs.lerp(given, clean[:, None]), guessed))
            terms, probs = self._mixmatch.terms(partial(self.run_network, network), step, targets, self.mixup_alpha)
            sides.append((terms, labelled))
            columns += [labelled[:, None], probs]
        # Both networks' means in one collective.
        means = step.mean(torch.cat(columns, 1)).chunk(2)
        a, b = (
            MixMatch.balance(*side, mean[0]) + prior_penalty(mean[1:], self._prior)
            for side, mean in zip(sides, means, strict=True)
        )
        return step.objective(a + b)
