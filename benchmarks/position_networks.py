"""The tagger and the U-Net of positions.py, and how their predictions are scored."""

import torch
import torch.nn.functional as F
from position_data import Positions
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_noisy._tags import entity_f1
from lightning_noisy.networks import UNet


class Tagger(nn.Module):
    """Two layers on a frozen encoder's words. The second sees each word's neighbours."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.first, self.second, self.head = nn.Linear(width, 128), nn.Linear(3 * 128, 128), nn.Linear(128, classes)

    def forward(self, words: Tensor) -> Tensor:
        # Most of a batch is padding, which the wide layers skip.
        real, blank = (words[..., 0] != 0).nonzero(as_tuple=True), words.new_zeros(*words.shape[:2], 128)
        hidden = F.pad(blank.index_put(real, F.relu(self.first(words[real]))), (0, 0, 1, 1))
        around = hidden[real[0][:, None], real[1][:, None] + torch.arange(3)].flatten(1)
        return self.head(blank.index_put(real, F.relu(self.second(around))))


def is_text(data: Positions) -> bool:
    return data.true[0].ndim == 1


def network(data: Positions) -> nn.Module:
    if is_text(data):
        return Tagger(data.inputs[0].shape[1], len(data.names))
    return UNet(len(data.inputs[0]), len(data.names))


def collate(rows: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    inputs, labels = zip(*rows, strict=True)
    return pad_sequence(list(inputs), True), pad_sequence(list(labels), True, -100)


@torch.no_grad()
def probabilities(model: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
    """For each example, with the classes last."""
    was_training, found = model.training, []
    model.eval()
    for start in range(0, len(inputs), 32):
        batch = inputs[start : start + 32]
        logits = model(pad_sequence(batch, True))
        found += (
            [own[: len(x)] for own, x in zip(logits, batch, strict=True)] if logits.ndim == 3 else logits.movedim(1, -1)
        )
    model.train(was_training)
    return [own.softmax(-1) for own in found]


def quality(model: nn.Module, inputs: list[Tensor], labels: list[Tensor], names: list[str]) -> float:
    """Entity F1, or mean IoU, in percent."""
    predicted = [own.argmax(-1) for own in probabilities(model, inputs)]
    if labels[0].ndim == 1:
        return 100 * entity_f1(*([[names[c] for c in own.tolist()] for own in side] for side in (predicted, labels)))
    ours, theirs, size = torch.stack(predicted), torch.stack(labels), len(names)
    counts = (theirs * size + ours)[theirs >= 0].bincount(minlength=size**2).view(size, size)
    return 100 * float((counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).nanmean())
