"""The one account of the labels that every method of a fit reads."""

from lightning_noisy.core import Run, Step
from lightning_noisy.parts._auditor import ClassAuditor


class FitPosterior(ClassAuditor):
    """The predictions, the probe, the checked labels and the noise model of a fit with one class per example.

    Assign one to an attribute, and only read it. When training starts, the engine gives all its holders the same one,
    which it feeds with each step and revises at each epoch's end, before their own hooks. Each holder's checkpoint has
    all of it, so that any of them can be loaded alone.
    """

    one_per_fit = True

    def __init__(self) -> None:
        super().__init__()
        self.only_for("examples")

    def observe(self, step: Step) -> None:
        self.record(step)

    def end_epoch(self, run: Run) -> None:
        super().end_epoch(run)
        self.update()

    def seniority(self) -> tuple[int, ...]:
        # Holders may be loaded from different checkpoints. The most complete state serves them all.
        return self.margins is not None, len(self.disputed_shares)
