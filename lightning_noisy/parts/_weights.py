"""Copies of a module's weights that stand in for the trained ones: the best so far, or a moving average."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_noisy.core import ManagedPart, Run, WeightSwap, by_dtype, copy_weights, load_weights, saved

_SAMPLES_PER_EPOCH = 8
_STRIDE_IN_A_STREAM = 8
_STATISTICS = ("running_mean", "running_var")


class _StandIn(ManagedPart):
    def __init__(self) -> None:
        self._swap = WeightSwap().saved_as("shown")

    def begin_training(self, run: Run) -> None:
        # What was gathered from the old weights would replace those that the user loaded between two fits.
        if self._swap.was_overruled(run.module, run.ranks):
            self.reset()


class BestWeights(_StandIn):
    """The weights that scored best since the last :meth:`restore`."""

    score: float = saved("score", -math.inf)
    weights: dict[str, Tensor] | None = saved("weights")

    def offer(self, module: nn.Module, score: float) -> None:
        """Keep the module's weights if ``score`` beats every earlier one."""
        if score > self.score:
            self.score, self.weights = score, copy_weights(module)

    def restore(self, module: nn.Module) -> None:
        """Go on training from the best weights, if there are any, and reset the best score."""
        load_weights(module, self.weights or {})
        self.score, self.weights = -math.inf, None

    def show(self, module: nn.Module) -> None:
        """Leave the best weights in the module, without disturbing a resumed fit."""
        if self.weights is not None:
            self._swap.swap_in(module, self.weights)


class WeightAverage(_StandIn):
    """A moving average of the weights, which validation, checkpoints at an epoch's end and the end of the fit see.

    Sample ``k`` counts in proportion to ``k ** recency``, so the window grows with the run. Unlike Lightning's
    ``WeightAveraging`` it copies no module, and samples only a few times per epoch. It is off if the Trainer averages
    or shards the weights. It covers trainable parameters and normalisation statistics, and no other buffer.

    Args:
        recency: A number, or a function that gives the current one.
        enabled: Whether to average at all.
        settling: This, divided by the number of steps taken, is added to ``recency``. Early in a run the weights
            still change fast, and a long average would only lag.
    """

    #: Whether the weights are being averaged.
    active: bool = saved("enabled", False)
    _count: int = saved("count", 0)
    _peak_rate: float = saved("peak_rate", 0.0)
    _weights: dict[str, Tensor] | None = saved("weights")

    def __init__(self, recency: float | Callable[[], float] = 8.0, enabled: bool = True, settling: float = 0) -> None:
        super().__init__()
        self._recency = recency
        self._wanted = enabled
        self._settling = settling
        self._behind = False
        self._live: dict[str, Tensor] | None = None
        self._groups: list[list[str]] = []

    def begin_training(self, run: Run) -> None:
        super().begin_training(run)
        self._live = None

    def begin_epoch(self, run: Run) -> None:
        # A new phase may have re-initialised layers.
        if run.phase_began == run.epoch:
            self.reset()
        names = {base.__name__ for callback in getattr(run.trainer, "callbacks", ()) for base in type(callback).__mro__}
        self.active = (
            self._wanted
            and run.owns_weights
            and not run.sharded
            and not names & {"WeightAveraging", "StochasticWeightAveraging"}
        )

    def end_step(self, run: Run) -> None:
        if math.isinf(run.num_batches):
            due = run.is_last_batch or (run.batch_index + 1) % _STRIDE_IN_A_STREAM == 0
        else:
            due = (run.num_batches - 1 - run.batch_index) % max(1, run.num_batches // _SAMPLES_PER_EPOCH) == 0
        self._behind = not due
        if due and self.active:
            self._sample(run)

    def end_epoch(self, run: Run) -> None:
        if self._weights is not None and self._swap.trained is None:
            weights = self._kept(run)
            if self._behind:
                # The steps since the last sample count too, but in a copy: validating must not change the average.
                weights = self._blend({name: value.clone() for name, value in weights.items()}, run)
            self._swap.swap_in(run.module, weights)
        # Looked up anew each epoch, in case layers are thawed or buffers replaced.
        self._live = None

    begin_validation = end_epoch

    def _sample(self, run: Run) -> None:
        self._peak_rate = max(self._peak_rate, _learning_rate(run))
        self._weights = self._blend(self._kept(run), run)
        self._count += 1

    def _kept(self, run: Run) -> dict[str, Tensor]:
        """The average of what is still trained: the parameters that are not frozen, and normalisation statistics."""
        if self._live is None:
            self._live = {
                name: value
                for name, value in run.module.state_dict(keep_vars=True).items()
                if torch.is_tensor(value) and value.is_floating_point()
                if (value.requires_grad if isinstance(value, nn.Parameter) else name.endswith(_STATISTICS))
            }
            self._groups = by_dtype(self._live)
        return {name: value for name, value in (self._weights or {}).items() if name in self._live}

    @torch.no_grad()
    def _blend(self, weights: dict[str, Tensor], run: Run) -> dict[str, Tensor]:
        """Add the module's weights to ``weights``, in place, as the next sample."""
        assert self._live is not None
        # A decayed learning rate does the averaging itself, and older weights would only hold it back.
        decay = max(self._peak_rate / _learning_rate(run), 1.0)
        recency = self._recency() if callable(self._recency) else self._recency
        recency = (recency + self._settling / max(run.global_step, 1)) * decay
        for names in self._groups:
            now = [self._live[name] for name in names]
            if now[0].dtype.itemsize < 4:
                now = [value.float() for value in now]
            weights.update({name: value.clone() for name, value in zip(names, now, strict=True) if name not in weights})
            torch._foreach_lerp_([weights[name] for name in names], now, (recency + 1) / (self._count + 1 + recency))
        return weights

    def reset(self) -> None:
        super().reset()
        self._live = None
        self._behind = False


def _learning_rate(run: Run) -> float:
    return max(float(run.optimizers[0].param_groups[0]["lr"]), 1e-30)
