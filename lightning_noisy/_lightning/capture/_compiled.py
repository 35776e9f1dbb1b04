"""Which steps must be recorded whole, with ``torch.compile`` set aside."""

from collections.abc import Callable

from torch import nn

from lightning_noisy._lightning.capture._term import Term
from lightning_noisy.core import Run


class CompiledSteps:
    """A loss in compiled code cannot be seen. Its term is measured in a few steps, and trusted for the others.

    Those are the first two of a fit, in case it changes from step to step; the first of each epoch, in case it
    follows a schedule; and the last, which may be short. If no one term describes the steps, all are recorded.

    Attributes:
        measures: Whether this step is one of them.
        measure: Set during such a step, if a term can describe it: gives that term after the backward pass.
        term: The latest that was measured.
    """

    def __init__(self, run: Run, is_compiled: Callable[[nn.Module | None], bool]) -> None:
        self._run = run
        self._is_compiled = is_compiled
        self.measures = self._hidden = self._needs_term = self._always = False
        self.measure: Callable[[], Term | None] | None = None
        self.term: Term | None = None
        self._steps = self._epoch_steps = self._missed = 0

    def note_trigger(self, layer: nn.Module | None, needs_term: bool) -> None:
        """In the first step: ``layer`` is the last submodule to return before the loss."""
        self._hidden = self._is_compiled(layer)
        self._needs_term = needs_term

    def begin_step(self) -> bool:
        """Returns whether to record this one whole."""
        again = self._steps == 1 or not self._epoch_steps or self._run.is_last_batch
        self.measures = not self._steps or (self._hidden and self._needs_term and again and not self._always)
        return self.measures or self._always

    def after_backward(self) -> None:
        if self.measures:
            earlier = self.term
            self.term = self.measure and self.measure()
            self.measure = None
            varies = self._steps == 1 and not (earlier and self.term and earlier.equals(self.term))
            if self._hidden and self._needs_term and (self.term is None or varies):
                self._record_all()

    def end_step(self, observed: bool, met_compiler: bool) -> None:
        self._steps = self._steps + 1
        self._epoch_steps = self._epoch_steps + 1
        self._hidden |= met_compiler
        if not observed:
            # The loss may have come before the hook that starts the recorder.
            self._missed += 1
            self._record_all()

    def end_epoch(self) -> None:
        if self._missed > max(self._epoch_steps / 2, 1):
            self._run.warn(
                "Most steps of an epoch had no loss of the kind that the callbacks follow, and were left as they were."
            )
        self._epoch_steps = self._missed = 0

    def _record_all(self) -> None:
        if self._hidden and not self._always:
            self._run.warn(
                "Every training step has to be recorded, and so runs without torch.compile. To avoid that, compile "
                "only the network, as in self.net = torch.compile(net), and compute the loss outside it."
            )
        self._always = True
