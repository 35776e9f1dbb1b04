"""ProMix (Xiao, Dong, Wang, Feng, Wu, Chen and Zhao, IJCAI 2023).

Each network trusts the smallest losses of every class, and any label that it is sure of. It learns from those on a
strong view and on two kinds of mixture. Guesses at the other examples train only a spare head, so that they shape the
features and cannot confirm themselves.

Departures from the paper and its code:

- The losses are those recorded in the previous epoch's steps, not those of an extra pass.
- Both heads share one draw of each mixture, and the three altered views go through the network together.
- The class bias moves once per epoch, at the pace that the authors' momentum has over their run.
- The strong view is drawn from the loader's batch, which is the weak one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lightning_noisy import ExampleTable, Phase, Run, Step, Tally, saved
from lightning_noisy._checks import check_count, check_range, check_rate
from lightning_noisy.augment import StrongAugmentation
from lightning_noisy.losses import as_distribution, pick
from lightning_noisy.modules._two_networks import TwoNetworkModule
from lightning_noisy.parts import FeatureReader, MixMatch, StepGenerator, fmix_mask, partners_among
from lightning_noisy.selection import sharpen, small_loss

_MIXUP_ALPHA, _GUESS_WEIGHT, _MOST_OF_A_BATCH = 4.0, 0.1, 0.9
# A momentum of 0.9999 forgets this many times over in 600 epochs of 196 steps.
_BIAS_TURNOVER = 12


class ProMixModule(TwoNetworkModule):
    """Two networks that widen their sets of trusted labels as they grow sure. Each must end in a linear layer.

    Args:
        model: The first network.
        peer: The second, with other initial weights.
        num_classes: The width of the logits.
        clean_share: The paper's R: each label's ``clean_share * examples / num_classes`` smallest losses are trusted.
            Keep it under the share of right labels.
        confidence: The paper's τ, above which a label is trusted whatever its rank.
        debias: How much of the logarithm of the mean prediction is added to the logits in training.
        augment: From a batch of inputs to the strong view. Default: ``StrongAugmentation()``.
        warmup_epochs: Of cross-entropy. Default: a tenth of the run, from 2 to the paper's 10.
        ramp_epochs: By which the altered views have their full weight. Default: a quarter of the run, at most 50.
        relabel_share: The last part of the run, in which a class that both networks are sure of replaces the label.
        seed: Seeds the views and the mixing.
        **kwargs: See :class:`TwoNetworkModule`.
    """

    mixes_inputs = needs_features = True
    starvation_remedy = None
    # [network, trusted or not, class]: the mean prediction.
    _bias: Tensor = saved("bias")
    _ramp: float = saved("ramp", 0.0)
    _guess_weight: float = saved("guess_weight", 0.0)
    _relabels: bool = saved("relabels", False)

    def __init__(
        self,
        model: nn.Module,
        peer: nn.Module | None,
        num_classes: int,
        *,
        clean_share: float = 0.5,
        confidence: float = 0.99,
        debias: float = 0.8,
        augment: nn.Module | Callable[[Tensor], Tensor] | None = None,
        warmup_epochs: int | None = None,
        ramp_epochs: int | None = None,
        relabel_share: float = 250 / 600,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, peer, num_classes, **kwargs)
        self.clean_share = check_range(clean_share, "clean_share", 1e-3, 1)
        self.confidence = check_rate(confidence, "confidence")
        self.debias = check_range(debias, "debias")
        self.warmup_epochs = None if warmup_epochs is None else check_count(warmup_epochs, "warmup_epochs")
        self.ramp_epochs = None if ramp_epochs is None else check_count(ramp_epochs, "ramp_epochs")
        self.relabel_share = check_range(relabel_share, "relabel_share", 0, 1)
        self.augment = augment or StrongAugmentation()
        self._generator = StepGenerator(seed).saved_as("generator")
        self.spare_heads = nn.ModuleList(_spare_head(network, num_classes) for network in self.networks())
        self._losses = ExampleTable(2, fill=torch.inf).saved_as("losses")
        self._labels = ExampleTable(dtype=torch.int32).saved_as("labels")
        #: Whether each example is among the smallest losses of its label, for ``model`` and for ``peer``.
        self.selected = ExampleTable(2, dtype=torch.bool).saved_as("selected")
        self._predictions = Tally().saved_as("predictions")

    def plan(self, run: Run) -> list[Phase]:
        warm_up = self.warmup_epochs or min(10, run.scaled(0.1, 2))
        return [Phase("warm-up", warm_up, frozen=[self.spare_heads]), Phase("selection")]

    def prepare(self, run: Run) -> None:
        self._bias = torch.full((2, 2, self.num_classes), 1 / self.num_classes, device=run.device)

    def begin_epoch(self, run: Run) -> None:
        if self.phase.name == "warm-up":
            return
        progress = run.epoch / (self.ramp_epochs or min(50, run.scaled(0.25)))
        self._ramp = min(progress, 1.0)
        self._guess_weight = _GUESS_WEIGHT * progress / 2 * (progress < 2)
        self._relabels = run.epoch >= (1 - self.relabel_share) * run.planned_epochs
        labels = self._labels.values.long()
        for column, losses in enumerate(self._losses.values.T):
            counts = labels[losses.isfinite()].bincount(minlength=self.num_classes)
            dropped = 1 - self.clean_share * counts.sum() / self.num_classes / counts.clamp_min(1)
            self.selected.values[:, column] = small_loss(losses, dropped[labels], labels)

    def observe(self, step: Step) -> None:
        self._losses.write(step, torch.stack([network_step.label_losses for network_step in step.networks], 1))
        self._labels.write(step, step.labels)
        if self.phase.name != "warm-up":
            self._trusted = [self._trust(step, column) for column in range(2)]
            self.note_selection(step, *(trusted for trusted, _ in self._trusted))
            sides = torch.stack([torch.stack([trusted, step.valid & ~trusted]) for trusted, _ in self._trusted])
            probs = torch.stack([network_step.probs for network_step in step.networks]).nan_to_num()
            self._predictions.add("sums", sides.to(probs) @ probs)

    def end_epoch(self, run: Run) -> None:
        for sums in self._predictions.take().values():
            mean = normalize(sums, p=1, dim=2).to(self._bias).where(sums.sum(2, keepdim=True) > 0, self._bias)
            self._bias = self._bias.lerp(mean, min(_BIAS_TURNOVER / run.planned_epochs, 0.5))

    def compute_loss(self, step: Step) -> Tensor:
        if self.phase.name == "warm-up":
            return step.networks[0].losses + step.networks[1].losses
        strong = self._generator.views(self.augment, step.inputs)
        # Both networks' shares in one collective.
        shares = step.mean(torch.stack([trusted for trusted, _ in self._trusted], 1).to(step.probs))
        a, b = (
            MixMatch.balance(torch.stack(self._terms(step, column, strong), 1), trusted, shares[column])
            for column, (trusted, _) in enumerate(self._trusted)
        )
        return a + b

    def _trust(self, step: Step, column: int) -> tuple[Tensor, Tensor]:
        """The rows that a network learns from, and their ``[B, C]`` targets."""
        network_step = step.networks[column]
        given = as_distribution(step.labels, step.probs)
        trusted = step.valid & (
            self.selected.read(step)[:, column] | (pick(network_step.probs, step.labels) > self.confidence)
        )
        if not self._relabels:
            return trusted, given
        sureness, classes = torch.stack([each.probs for each in step.networks]).max(2)
        agreed = step.valid & ~trusted & (classes[0] == classes[1]) & (sureness.amin(0) > self.confidence)
        rank = sureness.mean(0).where(agreed, 0).argsort(descending=True, stable=True).argsort()
        agreed &= rank + 1 + trusted.sum() <= _MOST_OF_A_BATCH * step.valid.sum()
        guess = as_distribution((network_step.logits - self._shift(column)[0]).argmax(1), given)
        return trusted | agreed, torch.where(agreed[:, None], guess, given)

    def _terms(self, step: Step, column: int, strong: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss if it is trusted, and if it is not."""
        network_step = step.networks[column]
        network = self.networks()[column]
        trusted, given = self._trusted[column]
        generator = self._generator.next()
        inputs = step.inputs
        shift = self._shift(column)
        mixed, pasted = (partners_among(generator, trusted) for _ in range(2))
        draw = float(generator.beta(_MIXUP_ALPHA, _MIXUP_ALPHA))
        mask, area = fmix_mask(generator, inputs)
        part = min(draw, 1 - draw)
        views = torch.cat([strong, inputs.lerp(inputs[mixed], part), inputs[pasted].where(mask, inputs)])
        targets = torch.cat([given, given, given.lerp(given[mixed], part), given.lerp(given[pasted], area)])
        logits, features = FeatureReader(network)(partial(self.run_network, network), views)
        assert network_step.features is not None
        spare = self.run_network(self.spare_heads[column], torch.cat([network_step.features, features]))
        both = (step.base_loss(head + shift[0], targets) for head in (torch.cat([network_step.logits, logits]), spare))
        labelled = torch.add(*both).view(4, -1)
        guess = sharpen((network_step.logits.detach() - shift[1]).softmax(1)).nan_to_num()
        guessed = step.base_loss(spare[: 2 * len(guess)] + shift[1], guess.repeat(2, 1)).view(2, -1)
        return (
            labelled[0] + self._ramp * labelled[1:].sum(0),
            self._guess_weight * (guessed[0] + self._ramp * guessed[1]),
        )

    def _shift(self, column: int) -> Tensor:
        return self.debias * self._bias[column].clamp_min(1e-8).log()


def _spare_head(network: nn.Module, num_classes: int) -> nn.Linear:
    heads = [layer for layer in network.modules() if isinstance(layer, nn.Linear) and layer.out_features == num_classes]
    if not heads or not heads[-1].in_features:
        raise ValueError(
            f"ProMix puts a second head on a network's features, but {type(network).__name__} has no linear layer with "
            f"{num_classes} outputs and a known width. End it in nn.Linear, or use DivideMixModule."
        )
    return nn.Linear(heads[-1].in_features, num_classes, dtype=heads[-1].weight.dtype)
