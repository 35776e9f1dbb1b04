"""Predicting and scoring a class for each word or pixel."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._tags import OUTSIDE, entity_f1

CAPTIONS = {"entity_f1": "entity F1", "word_f1": "word F1", "accuracy": "accuracy", "mean_iou": "mean IoU"}
# The size of a batch at prediction.
_WORDS, _PIXELS = 8192, 1 << 18

#: From a batch of a network's inputs to its logits.
Forward = Callable[[Tensor], Tensor]


def as_batch(inputs: Sequence[Tensor]) -> Tensor:
    """Pictures as bytes, scaled to about -2 to 2; or sentences, padded with zeros."""
    if inputs[0].ndim == 3:
        return torch.stack(list(inputs)).float() / 64 - 2
    padded = pad_sequence(list(inputs), batch_first=True)
    return padded.float() if padded.is_floating_point() else padded.long()


def each_logits(forward: Forward, inputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """For each example, ``[classes, words]`` or ``[classes, H, W]``."""
    is_picture = inputs[0].ndim == 3
    size = max(1, _PIXELS // inputs[0][0].numel() if is_picture else _WORDS // max(map(len, inputs)))
    for start in range(0, len(inputs), size):
        with torch.no_grad():
            logits = forward(as_batch(batch := inputs[start : start + size])).float().cpu()
        for values, example in zip(logits, batch, strict=True):
            yield values if is_picture else values[: len(example)].T


def predict_positions(forward: Forward, inputs: Sequence[Tensor]) -> list[Tensor]:
    """For each example, the class of each word or pixel."""
    return [logits.argmax(0).short() for logits in each_logits(forward, inputs)]


def score(
    metric: str, predicted: Sequence[Tensor], labels: Sequence[Tensor], names: Sequence[str], background: int | None
) -> float:
    """One of ``CAPTIONS``, over the positions that have a label."""
    if metric == "entity_f1":
        hidden = (tags.masked_fill(true == NO_LABEL, NO_LABEL) for tags, true in zip(predicted, labels, strict=True))
        spelled = dict(enumerate(names)) | {NO_LABEL: OUTSIDE}
        return entity_f1(*([[spelled[c] for c in tags.tolist()] for tags in side] for side in (hidden, labels)))
    counts = torch.zeros(len(names) ** 2, dtype=torch.float64)
    for classes, true in zip(predicted, labels, strict=True):
        counts += (true.long() * len(names) + classes)[true != NO_LABEL].bincount(minlength=len(counts))
    counts = counts.view(len(names), -1)
    right, both = counts.diag(), counts.sum(0) + counts.sum(1)
    if metric == "mean_iou":
        return float((right / (both - right)).nanmean())
    marked = torch.arange(len(names)) != (background if metric == "word_f1" else -1)
    return float((2 * right[marked].sum() / both[marked].sum()).nan_to_num(1))
