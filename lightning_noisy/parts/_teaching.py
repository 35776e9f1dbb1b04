"""Training on checked labels, and on what they teach about the others."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_noisy.core import Part, Run, Step, saved
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.losses import as_distribution
from lightning_noisy.parts._checked_tracker import CheckedTracker
from lightning_noisy.posterior import Predictions

_FIRST_EPOCH = 5


def checked_weight(share: float) -> float:
    """How many other labels a checked one counts for, so that this share of the rows has about a tenth of the loss."""
    return min(max(0.1 / max(share, 1e-9), 2), 20)


class Teaching(Part):
    """Checked rows keep their given labels at first, so that their true ones can test the network's predictions."""

    #: Whether the checked labels are in use.
    began: bool = saved("began", False)
    #: From 0 to 1, the taught posterior's share of the other rows' targets.
    trust: float = saved("trust", 0.0)
    _posterior: list[Tensor] | None = saved("posterior")
    # From 0 to 1, how far a checked label that confirms the given one is worth more than the rest.
    _noisy: float = saved("noisy", 0.0)
    _taught_by: list[Tensor] | None = saved("taught_by")

    def __init__(self) -> None:
        self._labels = torch.empty(0)
        self._share = 0.0

    def begin_if_due(self, run: Run, tracker: CheckedTracker) -> None:
        """Before an epoch's first step, and when training resumes."""
        if (checked := run.checked) is None:
            self.began = False
            self.trust = 0.0
            self._posterior = None
            self._taught_by = None
            return
        # By then a later epoch would have been trusted, if the network were still learning.
        due = min(run.planned_epochs // 2, max(_FIRST_EPOCH, 2 * (tracker.trusted_epoch + 1)))
        if not self.began and run.epoch < due:
            return
        if self._taught_by is None or not all(a.cpu().equal(b) for a, b in zip(self._taught_by, checked, strict=True)):
            self._learn(tracker, run.device)
        self.began = True
        self._taught_by = list(checked)
        self._labels = torch.full((run.num_examples + 1,), -1, dtype=torch.int32, device=run.device)
        self._labels[checked.rows] = checked.labels.to(self._labels)
        self._share = len(checked.rows) / run.num_examples

    def apply(self, step: Step, target: Tensor | None, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """Revise the ``[B, C]`` targets and ``[B]`` weights that the step would otherwise have."""
        target = as_distribution(step.labels, step.probs) if target is None else target
        assert step.ids is not None
        truth = self._labels.index_select(0, step.ids).long()
        free = target.new_ones(len(target))
        if self._posterior is not None:
            taught = TopPredictions(*(column.index_select(0, step.ids) for column in self._posterior))
            free = free - self.trust * taught.present
            target = normalize(taught.to_dense(target.shape[1]).to(target), p=1).lerp(target, free[:, None])
        known = truth >= 0
        share = self._share
        extra = checked_weight(share) - 1
        emphasis = 1 + extra * known * torch.where(truth == step.labels, self._noisy, 1.0).to(target)
        target = torch.where(known[:, None], as_distribution(truth.clamp_min(0), target), target)
        if weights is not None:
            emphasis = emphasis * (1 + (weights - 1) * free * ~known)
        return target, emphasis / (1 + extra * share * self._noisy)

    def _learn(self, tracker: CheckedTracker, device: torch.device) -> None:
        self.trust = 0.0
        self._posterior = None
        if tracker.noise_model is None:
            return
        # From here on the network trains on the checked labels, so its predictions are no longer independent of them.
        tracker.settled = True
        seen = tracker.trusted_predictions()[1]
        if (revised := tracker.taught_posterior()) is not None and revised.trust:
            classes, probs = (column.to(device) for column in revised.posterior)
            self.trust = revised.trust
            self._posterior = [classes, probs * seen[:, None]]
        self._noisy = max(self.trust, Predictions(tracker.evidence, 1.0).noisiness)
