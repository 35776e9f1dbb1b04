"""Scoring noisy validation labels fairly once a network has been trained to leave the noise out.

Such a network is sure of the true class, so its cross-entropy on noisy labels rises as it gets better, and whatever
monitors that loss would pick an epoch from before the gains. The monitors get the loss of the network's predictions
passed through the noise, at their best temperature. The logger keeps the user's own figure.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core import Run

# The factors on the logits and the shares of the noise that are tried. The first pair is the plain cross-entropy, which
# validation labels that are clean will choose.
_SHARPNESS = (1.0, 0.8, 0.64, 0.5, 0.4, 0.3, 0.2)
_NOISE = (0.0, 0.25, 0.5, 0.75, 1.0)


class NoisyValidation(TorchFunctionMode):
    """For one validation. It reads each cross-entropy between :meth:`start` and :meth:`stop`, and changes none."""

    def __init__(self, trainer: Any, run: Run) -> None:
        super().__init__()
        self._trainer = trainer
        self._run = run
        self._is_on = False
        self._before = dict(trainer.callback_metrics)
        # The labels, those that are predicted, and each summed loss.
        self._sums = torch.zeros(2 + len(_SHARPNESS) * len(_NOISE), dtype=torch.float32, device=run.device)

    def start(self) -> None:
        self.__enter__()
        self._is_on = True

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            self.__exit__(None, None, None)

    def finish(self) -> None:
        """On every rank, after the metrics are logged and before any monitor reads them."""
        count, agreed, *losses = self._run.ranks.sum(self._sums).tolist()
        if not count:
            return
        self._run.log("robust/val_agreement", agreed / count)
        self._run.agreements.append((agreed / count, self._run.epoch, int(count)))
        if self._run.corrected_noise is None or not losses[0] > 0:
            return
        self._run.log("robust/val_loss", min(losses) / count)
        metrics = self._trainer.callback_metrics
        for name in self._monitored() & metrics.keys():
            value = metrics[name]
            is_loss = "loss" in name.lower() or abs(float(value) * count / losses[0] - 1) < 0.05
            if is_loss and value is not self._before.get(name):
                # In place, since Lightning refills callback_metrics from the tensors that it has cached.
                value.mul_(min(losses) / losses[0])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not torch.compiler.is_compiling() and (func is F.cross_entropy or func is F.nll_loss):
            given = dict(zip(("input", "target"), args, strict=False)) | kwargs
            logits, labels = given["input"], given["target"]
            if logits.shape[1:] == (self._run.num_classes,) and labels.ndim == 1:
                with torch.autocast(logits.device.type, enabled=False):
                    self._add(logits.detach().float(), labels.long(), labels != given.get("ignore_index", NO_LABEL))
        return result

    def _add(self, logits: Tensor, labels: Tensor, valid: Tensor) -> None:
        labels = (labels * valid)[:, None]
        sums = [valid.sum()[None], (valid & (logits.argmax(1) == labels[:, 0])).sum()[None]]
        if (noise := self._run.corrected_noise) is not None:
            logs = (logits * logits.new_tensor(_SHARPNESS)[:, None, None]).log_softmax(2)
            clean = logs.gather(2, labels.expand(len(logs), -1, -1))[..., 0]
            noisy = (logs.exp() * noise.of_labels(labels[:, 0])).sum(2).log()
            shares = logits.new_tensor(_NOISE)[:, None, None]
            sums.append(
                -torch.logaddexp(clean + (-shares).log1p(), noisy + shares.log()).where(valid, 0).sum(2).flatten()
            )
        found = torch.cat(sums)
        self._sums[: len(found)] += found

    def _monitored(self) -> set[str]:
        """What a callback or a scheduler tries to bring down."""
        watchers = [(getattr(callback, "monitor", None), callback) for callback in self._trainer.callbacks]
        watchers += [(config.monitor, config.scheduler) for config in self._trainer.lr_scheduler_configs]
        return {name for name, watcher in watchers if isinstance(name, str) and getattr(watcher, "mode", None) == "min"}
