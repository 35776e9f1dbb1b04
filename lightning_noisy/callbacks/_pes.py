"""Progressive early stopping (Bai et al., NeurIPS 2021).

Late layers suffer most from wrong labels, so they get the least training: each block is drawn afresh
and trained briefly on top of the frozen earlier ones. The whole network then goes on learning from
the examples whose label it predicts.

Departures from the paper and its code:

- One optimiser runs throughout, its state cleared for each re-initialised block, and its scheduler
  does not pause. The paper trains later blocks with a new Adam at 1e-4; ``lr_scale`` sets their rate.
- Confidence comes from an example's last two training visits, not from two extra passes, unless
  ``forward_fn`` is given.
- Frozen batch-norm layers keep their statistics. The authors' go on updating them.
- Everything trains in the last phase, as the paper says. In the authors' code the re-initialised
  blocks stay fixed there by accident; ``keep_frozen=True`` reproduces that.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_noisy import ObjectiveCallback, Phase, Run, Step
from lightning_noisy._checks import check_count
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.losses import LossFunction
from lightning_noisy.parts import ConfidentExamples, ProgressiveBlocks, SelectionLog


class PESCallback(ObjectiveCallback):
    """Stop each block of a network early, then train on confident examples.

    Args:
        blocks: Submodule names from input to output; an entry may be a list of names. Default: the
            last layer, and everything before it.
        epochs: The epochs for each block. Default: an eighth of the run for the first and a
            thirtieth, but at least two, for each of the others; or as many as make 100 steps, up to the first's.
        lr_scale: Multiplies the learning rate while later blocks are retrained.
        keep_frozen: Leave the re-initialised blocks frozen in the last phase.
        initialiser: Draws new weights for a submodule in place. Default: its layers' ``reset_parameters``.
        forward_fn: From inputs to logits. If given, confidence comes from two passes over the data in
            eval mode each epoch, as in the paper.
        seed: Seeds the new weights.
        true_labels: In dataset order, only to log the precision and recall of the confident set.
        unpack: This and the arguments after it are those of :class:`ObjectiveCallback`.
    """

    shardable = False

    def __init__(
        self,
        blocks: Sequence[str | Sequence[str]] | None = None,
        epochs: Sequence[int] | None = None,
        *,
        lr_scale: float = 1.0,
        keep_frozen: bool = False,
        initialiser: Callable[[nn.Module], Any] | None = None,
        forward_fn: Callable[[Any], Any] | None = None,
        seed: int = 0,
        true_labels: Any = None,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__(
            unpack=unpack, logits=logits, classification_term=classification_term, ids=ids, num_examples=num_examples
        )
        self._blocks = ProgressiveBlocks(blocks, epochs, lr_scale, initialiser)
        self.keep_frozen = keep_frozen
        self.forward_fn = forward_fn
        self.seed = check_count(seed, "seed", 0)
        self.confident = ConfidentExamples().saved_as("confident")
        remedy = "Give the blocks more epochs."
        self._selections = SelectionLog(true_labels, remedy=remedy, prefix="pes/").saved_as("selections")

    def setup_run(self, run: Run) -> None:
        self._blocks.check_early(run.module)

    def plan(self, run: Run) -> list[Phase]:
        later = self._blocks.later(run.module) if self.keep_frozen else ()
        return [*self._blocks.phases(run, run.module), Phase("confident", frozen=later)]

    def begin_phase(self, run: Run) -> None:
        self._blocks.restart(run, run.module, self.phase, self.seed)

    def begin_epoch(self, run: Run) -> None:
        if self.phase.name == "confident":
            if self.forward_fn is not None:
                self.confident.rescore(run, self.forward_fn)
            self.confident.choose(run)

    def observe(self, step: Step) -> None:
        self.confident.record(step)

    def weight(self, step: Step) -> Tensor | None:
        if self.phase.name != "confident":
            return None
        confident = self.confident.mask.read(step)
        self._selections.note(step, confident)
        return confident * self.confident.class_weights[step.labels]
