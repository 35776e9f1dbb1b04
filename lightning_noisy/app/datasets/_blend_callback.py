"""Giving a trained :class:`BlendedMLP` its classical members."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_noisy import MultiLabelNoisyClassifier, RobustTrainingCallback
from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.datasets._module import FileDataModule, preprocess
from lightning_noisy.app.datasets._source import Rows
from lightning_noisy.app.formats import read
from lightning_noisy.app.models import MEMBERS, BlendedMLP, Examples, fit_blend
from lightning_noisy.core import evaluating
from lightning_noisy.posterior import sample_of, stand_ins

# These bound the cost: of the rows in memory, of those times the classes, and of a discriminant for each label.
_MOST_VALUES, _MOST_WORK, _MOST_SOLVING = 1 << 24, 1 << 29, 1 << 35
_FEWEST_PER_CLASS = 5


class BlendCallback(Callback):
    """When a :class:`BlendedMLP` has trained on a :class:`FileDataModule`, add the classical models to it.

    If a ``ModelCheckpoint`` monitors a score, its best epoch is blended. The result is left in the module, and saved
    beside the other checkpoints as ``blended.ckpt``.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        has_network = isinstance(getattr(pl_module, "model", None), BlendedMLP)
        if stage == "fit" and not (has_network and isinstance(trainer.datamodule, FileDataModule)):
            raise ValueError("BlendCallback needs a BlendedMLP as the model, and a FileDataModule. Or remove it.")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        saver = trainer.checkpoint_callback
        if saver and saver.monitor and saver.best_model_path:
            trainer.strategy.barrier()
            best = trainer.strategy.checkpoint_io.load_checkpoint(saver.best_model_path, weights_only=True)
            pl_module.load_state_dict(best["state_dict"])
        rank_zero_info(f"BlendCallback: {add_blend(pl_module, trainer.datamodule, trainer.callbacks)}.")
        if saver:
            trainer.save_checkpoint(Path(saver.dirpath, "blended.ckpt"), weights_only=True)


def add_blend(module: Any, data: FileDataModule, callbacks: Sequence[Any]) -> str:
    """Returns what the model now consists of. Every process fits the same."""
    network, source, classes = module.model, data.source, len(data.class_names)
    network.blend = None
    features = math.prod(data.preprocessing["shape"])
    most = min(_MOST_VALUES // features, _MOST_WORK // (features * classes))
    fitted, held_out = data.split.fitted, data.validation
    if data.group_copies:
        # The members are judged by cross-validation, which copies would turn into a test of memory.
        labels = source.train.labels[fitted]
        fitted = fitted[stand_ins(data.duplicates[fitted], 0 * fitted if source.multi_label else labels).unique()]
    fitted = sample_of(fitted, most)
    solving = features**3 * (classes if source.multi_label else 1)
    if len(fitted) < _FEWEST_PER_CLASS * classes or solving > _MOST_SOLVING:
        return "the network alone, since there are too many features or classes for the others"
    train = _examples(source.train, fitted, data)
    validation = _examples(held_out, sample_of(torch.arange(len(held_out.labels)), most), data)
    weights = next(network.parameters())
    with torch.no_grad(), evaluating(network):
        logits = network(validation.points.to(weights)).float().cpu()
    if not logits.isfinite().all():
        raise FloatingPointError("Training gave no finite predictions. Lower --lr.")
    found = fit_blend(train, validation, logits, _transition(module, callbacks, classes), data.seed)
    # The members are weighed by the given labels, which undervalue a network that learned from better ones.
    # Reviewed tags are ordinary labels, to the network as to the others.
    knows_more = not source.multi_label and (data.is_reviewed or source.annotations)
    if knows_more and not (found.needs_forest and _mends(found.forest, fitted, data)):
        return "the network alone, since the others cannot learn from checked labels or single annotators"
    network.blend = found.blend.to(weights.device)
    return ", ".join(f"{name} {share:.0%}" for name, share in zip(MEMBERS, found.blend.shares.tolist(), strict=True))


def _examples(rows: Rows, chosen: Tensor, data: FileDataModule) -> Examples:
    return Examples(preprocess(read(rows.inputs, chosen), data.preprocessing).flatten(1), rows.labels[chosen])


def _transition(module: Any, callbacks: Sequence[Any], classes: int) -> Tensor:
    """The noise that the network's training has corrected for."""
    if isinstance(module, MultiLabelNoisyClassifier):
        lost, gained = module.positive_rate.float(), module.negative_rate.float()
        return torch.stack([1 - gained, gained, lost, 1 - lost], 1).view(-1, 2, 2)
    robust = next((callback for callback in callbacks if isinstance(callback, RobustTrainingCallback)), None)
    if robust is None or robust.estimate is None:
        return torch.eye(classes)[None]
    return torch.eye(classes).lerp(robust.estimate.transition.float().cpu(), robust.correction)[None]


def _mends(forest: Tensor, fitted: Tensor, data: FileDataModule) -> bool:
    """Whether the forest gets most of the known mistakes right, and so does not merely copy the labellers."""
    if (review := data.source.review) is None:
        return True
    truth = review.truth[fitted]
    wrong = (truth != NO_LABEL) & (truth != review.given[fitted])
    return bool(2 * (forest[:, 0].argmax(1) == truth)[wrong].sum() >= wrong.sum())
