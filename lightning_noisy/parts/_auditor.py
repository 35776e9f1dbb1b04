"""The audit of one class per example, gathered during a fit."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_noisy.audit import LabelAudit, audit_from_predictions, with_checks
from lightning_noisy.core import ExampleTable, Run, Step, first_visits, saved
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.parts._checked_tracker import CheckedTracker
from lightning_noisy.posterior import Evidence, NoiseModel, without_memory


class ClassAuditor(CheckedTracker):
    """A tracker that also ranks the labels, by the area under the margin (Pleiss et al., 2020): 9 bytes more."""

    #: The mean lead of each label's logit over the best other, up to the start of memorisation.
    margins: Tensor | None = saved("margins")

    def __init__(self) -> None:
        super().__init__()
        self._running_margins = ExampleTable().saved_as("margins")
        self._cached: tuple[Tensor, LabelAudit] | None = None

    def begin_training(self, run: Run) -> None:
        super().begin_training(run)
        self._cached = None

    def update(self, learning: bool | None = None) -> None:
        seen_earlier = self.seen
        super().update(learning)
        running = self._running_margins.values
        if self.seen is not None and not self.settled and self.trusted_epoch == len(self.disputed_shares) - 1:
            self.margins = running.clone()
        elif seen_earlier is not None and self.margins is not None:
            # Examples first met after the trusted epoch cannot have been memorised yet, so their margins count.
            self.margins = torch.where(seen_earlier, self.margins, running)

    def evidence_of(self, network: TopPredictions) -> Evidence:
        evidence, probe = super().evidence_of(network), self.probe
        # Only a table's probe is a match for the network.
        if probe is None or not probe.reads_table or evidence.probe is None or (duplicates := probe.duplicates) is None:
            return evidence
        copied = (duplicates >= 0).to(network.probs.device).repeat_interleave(max(self.num_tags, 1))
        return evidence._replace(network=without_memory(network, evidence.probe, copied, self.num_classes))

    def result(self, class_names: Sequence[str] | None = None) -> LabelAudit | None:
        """The audit so far; ``None`` before the first epoch has ended."""
        if self.noise_model is None:
            return None
        seen = self.trusted_predictions()[1]
        if self._cached is None or self._cached[0] is not seen:
            audit = self.audit_of(self.evidence, seen, self.margins, class_names)
            if (checked := self.checked) is not None:
                audit = with_checks(audit, seen, checked, self.taught_posterior())
            if self.probe is not None:
                audit = replace(audit, duplicates=self.probe.duplicates, outliers=self.probe.outliers)
            caption = f"Share of labels that the network contradicts; the audit is of epoch {self.trusted_epoch + 1}"
            self._cached = seen, replace(audit, curves={caption: self.disputed_shares})
        return self._cached[1]

    def audit_of(
        self, evidence: Evidence, seen: Tensor, margins: Tensor | None, class_names: Sequence[str] | None = None
    ) -> LabelAudit:
        """The audit of any rows, under the noise that was fitted to those trained on. It reads no checked label."""
        noise = self.noise_for(evidence, seen)
        audit = audit_from_predictions(evidence, seen, noise, margins=margins, class_names=class_names)
        audit.caveat = self.model_caveat
        if (estimate := self.standing_estimate) is not None:
            audit.noise_rate, audit.noise_interval = estimate["rate"], estimate["interval"]
            audit.transition_matrix = estimate["transition"].cpu()
        return audit

    def noise_for(self, evidence: Evidence, seen: Tensor) -> NoiseModel:
        """The fitted noise, with the weights that these rows need."""
        noise = self.noise_model
        assert noise is not None
        if evidence.probe is not None and not noise.weights[2] and (seen & (evidence.probe.confidence == 0)).any():
            # These rows were not in the fit, which therefore has no weight for the network alone.
            noise = replace(noise, weights=torch.cat([noise.weights[:2].cpu(), evidence.fit(seen).weights[2:]]))
        return noise

    def _process(self, *columns: Tensor) -> None:
        super()._process(*columns)
        logits, labels, valid, ids = columns
        # This is label_margin without its copy of the logits, which are the tracker's own and are done with.
        labelled = logits.gather(1, labels[:, None])[:, 0]
        margins = labelled - logits.scatter_(1, labels[:, None], -torch.inf).amax(1)
        step = Step(logits, labels, first_visits(ids, valid & margins.isfinite()), ids)
        mean = self._running_margins.read(step)
        visits = self.visits.read(step).clamp_min(1)
        self._running_margins.write(step, mean + (margins - mean) / visits)
