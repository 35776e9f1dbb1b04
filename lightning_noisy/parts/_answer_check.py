"""The check that answers are about the rows that they name: the batches' own labels should resemble them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_noisy._checks import listed_classes
from lightning_noisy.core import ExampleTable, Part, Run, Step, saved
from lightning_noisy.estimation import Agreement

_FEWEST = 40
_UNRELATED = (
    "The answers match {:.0%} of the batches' own labels, no more than those of other rows would. Unless those labels "
    "are placeholders, each answer is training the wrong example. Check that a task is a position in the training "
    "dataset after any split or shuffle, or pass items=."
)
_MISNUMBERED = (
    "The answers match {:.0%} of the batches' own labels, and would match {:.0%} if their classes were numbered "
    "differently: the answer {} mostly has the label {}. Pass class_names= in the order of the network's outputs."
)


class AnswerCheck(Part):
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
        self._compared = True
        given = self._labels.values.cpu().long()
        both = (given >= 0) & (majority >= 0)
        if not both.any() and not run.fast_dev_run and not run.mixed_share:
            raise ValueError(
                "No row with an answer was trained on: a loss ignores rows whose own label is -100. Give the rows that "
                "have answers any class, such as 0."
            )
        given, answers = given[both], majority[both]
        if len(given) < _FEWEST or bool((given == given[0]).all()):
            return
        agreement = Agreement.of(given, answers, run.num_classes)
        # Each answer's usual label is found on half the rows, and tried on the others.
        usual = _usual_labels(answers[::2], given[::2], run.num_classes)
        mapped = float((usual[answers[1::2]] == given[1::2]).float().mean())
        if mapped > max(agreement.observed, float(given.bincount().max()) / len(given)) + 0.15:
            moved = int(answers[usual[answers] != answers].mode().values)
            name = listed_classes([moved], names)
            run.warn(_MISNUMBERED.format(agreement.observed, mapped, name, int(usual[moved])))
        elif agreement.is_at_chance(0.1 + agreement.kappa_error):
            run.warn(_UNRELATED.format(agreement.observed))


def _usual_labels(answers: Tensor, labels: Tensor, count: int) -> Tensor:
    """For each class of answer, the commonest label of its rows; or that class, if it has no row."""
    pairs, times = (answers * count + labels).unique(return_counts=True)
    best = pairs.new_zeros(count).scatter_reduce_(0, pairs // count, times * count + pairs % count, "amax")
    return torch.where(best > 0, best % count, torch.arange(count))
