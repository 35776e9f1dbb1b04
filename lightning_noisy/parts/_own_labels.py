"""The check that answers are about the rows that they name: the batches' own labels should resemble them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_noisy.core import ExampleTable, Part, Run, Step, saved

_FEWEST = 40
_UNRELATED = (
    "The answers match {:.0%} of the batches' own labels, no more than those of other rows would. Unless those labels "
    "are placeholders, each answer is training the wrong example. Check that a task is a position in the training "
    "dataset after any split or shuffle, or pass items=."
)
_MISNUMBERED = (
    "The answers match {:.0%} of the batches' own labels, and would match {:.0%} if their classes were numbered "
    "differently: the answer {!r} mostly has the label {}. Pass class_names= in the order of the network's outputs."
)


class OwnLabels(Part):
    """Keeps the batches' labels until the first epoch has ended."""

    _compared: bool = saved("compared", False)

    def __init__(self) -> None:
        self._labels = ExampleTable(fill=-1, dtype=torch.int32).saved_as("labels")

    def record(self, step: Step) -> None:
        if not self._compared:
            self._labels.write(step, step.labels)

    def compare(self, run: Run, majority: Tensor, names: Sequence[str] | None) -> None:
        if self._compared:
            return
        self._compared, own = True, self._labels.values.cpu().long()
        both, count = (own >= 0) & (majority >= 0), run.num_classes
        if not both.any() and not run.fast_dev_run and not run.mixed_share:
            raise ValueError(
                "No row with an answer was trained on: a loss ignores rows whose own label is -100. Give the rows that "
                "have answers any class, such as 0."
            )
        own, theirs = own[both], majority[both]
        if len(own) < _FEWEST or bool((own == own[0]).all()):
            return
        agreement = float((own == theirs).float().mean())
        chance = float(own.bincount(minlength=count).float() @ theirs.bincount(minlength=count).float()) / len(own) ** 2
        # Each answer's usual label is found on half the rows, and tried on the others.
        pairs, times = (theirs[::2] * count + own[::2]).unique(return_counts=True)
        usual = torch.zeros(count, dtype=torch.long).scatter_reduce_(
            0, pairs // count, times * count + pairs % count, "amax"
        )
        usual = torch.where(usual > 0, usual % count, torch.arange(count))
        mapped = float((usual[theirs[1::2]] == own[1::2]).float().mean())
        if mapped > max(agreement, float(own.bincount().max()) / len(own)) + 0.15:
            moved = int(theirs[usual[theirs] != theirs].mode().values)
            run.warn(_MISNUMBERED.format(agreement, mapped, names[moved] if names else moved, int(usual[moved])))
        elif agreement < chance + 0.1 * (1 - chance) + (chance * (1 - chance) / len(own)) ** 0.5:
            run.warn(_UNRELATED.format(agreement))
