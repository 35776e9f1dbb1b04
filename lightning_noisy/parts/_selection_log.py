"""Counting what a method selects, for its logs and the warning on starved classes."""

from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_labels
from lightning_noisy.core import PASS_IDS, Part, Run, Step, Summary


def aligned_labels(labels: Tensor, run: Run, name: str) -> Tensor:
    """Labels given in dataset order, on the training device."""
    if len(labels) != run.num_examples:
        raise ValueError(
            f"{name} has {len(labels):,} entries, but the training loader identifies {run.num_examples:,} examples. "
            "Give one for each, in the order of a map-style dataset."
        )
    return labels.to(run.device)


class SelectionLog(Part):
    """Logs ``selected_share`` and, given true labels for scoring, ``label_precision`` and ``label_recall``.

    Args:
        true_labels: In dataset order.
        num_classes: To check them against.
        remedy: Ends the warning on classes that are hardly selected; ``None`` for no warning.
        prefix: Of the logged names.
    """

    def __init__(
        self, true_labels: Any = None, num_classes: int | None = None, *, remedy: str | None = None, prefix: str = ""
    ) -> None:
        self._truth = None if true_labels is None else check_labels(true_labels, num_classes, "true_labels")
        self._counts = Summary(self._count).saved_as("counts")
        self._num_classes = 0
        self._remedy = remedy
        self._prefix = prefix
        #: In the owner's ``end_epoch``: the share selected in that epoch.
        self.share = 1.0

    def begin_training(self, run: Run) -> None:
        if self._truth is not None:
            self._truth = aligned_labels(self._truth, run, "true_labels")

    def begin_steps(self, run: Run) -> None:
        if self._truth is not None and run.per_position:
            raise ValueError("true_labels has one label per example, and these are per token or pixel. Leave it out.")

    def note(self, step: Step, *selections: Tensor, among: Tensor | None = None) -> None:
        """Count masks or weights over this rank's rows; several are averaged. ``among`` marks the candidates."""
        self._num_classes = step.logits.shape[1]
        ids = step.labels if step.ids is None else step.ids
        if self._truth is not None and step.ids is None:
            raise ValueError(f"true_labels needs to know which example each row is. {PASS_IDS}")
        self._counts.add(
            torch.stack(selections, 1).detach(), step.labels, step.valid, ids, step.valid if among is None else among
        )

    def end_epoch(self, run: Run) -> None:
        self.share = 1.0
        if (counts := self._counts.take()) is None:
            return
        seen, candidates, kept, *scored = counts
        self.share = float(kept.sum() / seen.sum().clamp_min(1))
        run.log(f"{self._prefix}selected_share", self.share)
        if self._remedy is not None:
            run.warn_if_starving(self, kept, candidates, self._remedy)
        if scored:
            known, right, kept_right = (column.sum() for column in scored)
            run.log(f"{self._prefix}label_precision", kept_right / known.clamp_min(1))
            run.log(f"{self._prefix}label_recall", kept_right / right.clamp_min(1))

    def _count(self, selections: Tensor, labels: Tensor, valid: Tensor, ids: Tensor, among: Tensor) -> Tensor:
        kept = selections.float().mean(1) * valid
        columns = [valid.float(), (valid & among).float(), kept]
        if self._truth is not None:
            truth = self._truth[ids]
            right = (truth == labels) & valid
            columns += [kept * (truth != NO_LABEL), right.float(), kept * right]
        return kept.new_zeros(len(columns), self._num_classes).index_add_(1, labels, torch.stack(columns))
