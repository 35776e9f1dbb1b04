"""Training on mixed inputs: seeded mixup, and MixMatch (Berthelot et al., NeurIPS 2019) as PES and DivideMix use it.

Departure from MixMatch: batches are the loader's own, with trusted and other rows in their natural shares and told
apart by a mask. The epoch's length never changes, and an empty side only makes its term zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_noisy._checks import check_count, check_range
from lightning_noisy.augment import FeatureAugmentation, ImageAugmentation
from lightning_noisy.core import Part, Run, Step, call_network, saved
from lightning_noisy.losses import full_precision


class StepGenerator(Part):
    """Randomness within steps that differs between ranks and is the same after a resume."""

    _draws: int = saved("draws", 0)

    def __init__(self, seed: int = 0) -> None:
        self._seed = check_count(seed, "seed", 0)
        self._rank = 0

    def begin_training(self, run: Run) -> None:
        self._rank = run.rank

    def next(self) -> np.random.Generator:
        """A new generator."""
        self._draws += 1
        return np.random.default_rng([self._seed, self._rank, self._draws])

    @torch.no_grad()
    def views(self, augment: Callable[[Tensor], Tensor], inputs: Any, count: int = 1) -> Tensor:
        """Random views of a batch, end to end. The global generator is left as it was."""
        _check_mixable(inputs)
        seed = int(self.next().integers(1 << 62))
        with torch.random.fork_rng(devices=[inputs.device] if inputs.is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if inputs.is_cuda:
                torch.cuda.manual_seed(seed)
            return torch.cat([augment(inputs) for _ in range(count)])


def _check_mixable(inputs: Any) -> None:
    """Refuse token ids, dicts and the like."""
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point():
        kind = getattr(inputs, "dtype", type(inputs).__name__)
        raise TypeError(
            f"Mixing or augmenting needs the inputs as one floating-point tensor, got {kind}. "
            "Train on embeddings, or choose a method that does not mix."
        )


def mixup(generator: np.random.Generator, alpha: float, valid: Tensor, *tensors: Any) -> list[Tensor]:
    """Mix each row of every tensor with one other row, keeping the larger part (Zhang et al., 2018).

    torchvision's ``MixUp`` draws from the global generator and mixes labels only, so it cannot serve here.
    """
    _check_mixable(tensors[0])
    draw = float(generator.beta(alpha, alpha)) if alpha else 1.0
    partners = torch.from_numpy(generator.permutation(len(valid))).to(valid.device, non_blocking=valid.is_cuda)
    partners = torch.where(valid[partners], partners, torch.arange(len(valid), device=valid.device))
    return [tensor.lerp(tensor[partners], min(draw, 1 - draw)) for tensor in tensors]


def partners_among(generator: np.random.Generator, chosen: Tensor) -> Tensor:
    """For each row another to mix it with: a random permutation of the chosen rows. The others get themselves."""
    order = torch.from_numpy(generator.permutation(len(chosen))).to(chosen.device, non_blocking=chosen.is_cuda)
    rest = (~chosen).byte()
    partners = torch.empty_like(order).scatter_(0, rest.argsort(stable=True), order[rest[order].argsort(stable=True)])
    return partners.where(chosen, torch.arange(len(chosen), device=chosen.device))


def fmix_mask(generator: np.random.Generator, inputs: Tensor) -> tuple[Tensor, float]:
    """Blobs that cover a random share of each input, and that share (FMix; Harris et al., 2020).

    They are the high ground of noise whose spectrum falls with the cube of the frequency. Feature vectors have no
    order, and get a random subset.
    """
    height = generator.standard_normal(shape := inputs.shape[2:] or inputs.shape[1:])
    if inputs.ndim > 2:
        frequency = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"), axis=0)
        height = np.fft.ifftn(np.fft.fftn(height) / frequency.clip(1 / max(shape)) ** 3).real
    mask = height > np.quantile(height, generator.random())
    return torch.from_numpy(mask).to(inputs.device, non_blocking=inputs.is_cuda), float(mask.mean())


class MixMatch(Part):
    """The steps of MixMatch. The arguments are those of :class:`PESSemiModule`."""

    _first_epoch: int | None = saved("first_epoch")
    _unlabelled_weight: float = saved("unlabelled_weight", 0.0)

    def __init__(
        self, augment: Callable[[Tensor], Tensor] | None, unlabelled_weight: float, ramp_epochs: int | None, seed: int
    ) -> None:
        self._augment = augment
        self._generator = StepGenerator(seed).saved_as("generator")
        self._final_weight = check_range(unlabelled_weight, "unlabelled_weight")
        self._ramp_epochs = None if ramp_epochs is None else check_count(ramp_epochs, "ramp_epochs")
        self._views = torch.empty(0)

    def ramp_up(self, run: Run) -> None:
        """Call as each MixMatch epoch begins, to raise the weight of the unlabelled term."""
        if self._first_epoch is None:
            self._first_epoch = run.epoch
        ramp = self._ramp_epochs or min(16, run.scaled(0.4))
        self._unlabelled_weight = self._final_weight * min((run.epoch - self._first_epoch + 0.5) / ramp, 1)

    @torch.compiler.disable
    @torch.no_grad()
    def guess(self, networks: Sequence[nn.Module], inputs: Any) -> list[Tensor]:
        """Draw two views of the batch, and return each network's log mean prediction over them."""
        _check_mixable(inputs)
        augment = self._augment or (ImageAugmentation() if inputs.ndim == 4 else FeatureAugmentation())
        self._views = self._generator.views(augment, inputs, 2)
        probs = (full_precision(call_network(network, self._views)).softmax(1) for network in networks)
        return [both.unflatten(0, (2, -1)).mean(0).clamp_min(1e-30).log() for both in probs]

    def terms(
        self,
        forward: Callable[[Tensor], Tensor],
        step: Step,
        targets: Tensor,
        alpha: float,
        class_weights: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run ``forward`` on the mixed views.

        Returns ``[B, 2]``, each example's loss if it is labelled and if it is not, and its mean prediction.
        """
        # A guess that is not a number must not be mixed into other examples.
        usable = (step.valid & targets.sum(1).isfinite()).repeat(2)
        inputs, targets = mixup(self._generator.next(), alpha, usable, self._views, targets.nan_to_num().repeat(2, 1))
        logits = forward(inputs)
        probs = logits.softmax(1)
        supervised = step.base_loss(logits, targets if class_weights is None else targets * class_weights)
        squared = self._unlabelled_weight * (probs - targets).square().mean(1)
        return torch.stack([supervised, squared], 1).unflatten(0, (2, -1)).mean(0), probs.unflatten(0, (2, -1)).mean(0)

    @staticmethod
    def balance(terms: Tensor, labelled: Tensor, share: Tensor) -> Tensor:
        """Per-example losses whose mean is the labelled rows' mean plus the others', given the labelled ``share``."""
        share = share.detach()
        return torch.where(labelled, terms[:, 0] / share.clamp_min(1e-6), terms[:, 1] / (1 - share).clamp_min(1e-6))
