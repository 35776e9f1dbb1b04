"""The audit of labels per token or pixel, gathered during a fit."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_noisy.audit import PositionAudit, audit_positions, most_positions, score_visit
from lightning_noisy.core import ExampleTable, Part, Run, Step, first_visits
from lightning_noisy.parts._alignment import OrderCheck
from lightning_noisy.parts._position_tracker import PositionTracker, Sample
from lightning_noisy.parts._snapshots import SnapshotTables, find_picture


class PositionAuditor(Part):
    """Scores each visit of an example by itself, so that crops and flips do not matter, and averages the scores."""

    depends_on_labels = True

    def __init__(self) -> None:
        self.only_for("positions")
        self.tracker = PositionTracker().saved_as("tracker")
        self._scores = ExampleTable().saved_as("scores")
        self._visits = ExampleTable(dtype=torch.int32).saved_as("visits")
        # 1 for an example whose true labels are right, and 2 for one in which some are not.
        self._verdicts = ExampleTable(dtype=torch.int8).saved_as("verdicts")
        self.snapshots = SnapshotTables().saved_as("snapshots")
        self._order = OrderCheck().saved_as("order")
        self._sizes = 0, 0

    def begin_steps(self, run: Run) -> None:
        self._sizes = run.num_examples, run.num_classes

    def record(self, step: Step) -> None:
        positions = step.positions
        tracker = self.tracker
        assert positions is not None and positions.ids is not None
        truth = tracker.record(step)
        most = most_positions(*self._sizes, positions.is_sequence)
        probs, labels, valid, stride = Sample.of(step, most)
        verdicts = tracker.checks.verdicts
        checked = valid.new_zeros(len(valid)) if verdicts is None else verdicts > 0
        truth = None if truth is None else positions.sample(truth + 1, stride) - 1
        score, visit = score_visit(probs, labels, valid, tracker.shares, truth)

        examples = Step(score, score, first_visits(positions.ids, valid.flatten(1).any(1)), positions.ids)
        visits = self._visits.read(examples) + 1
        self._order.record(examples, labels, valid)
        if verdicts is not None:
            self._verdicts.write(_where(examples, checked), verdicts)
        # An example that is met for the first time cannot have been memorised.
        fresh = checked | (visits == 1)
        scored = _where(examples, fresh) if tracker.memorised else examples
        # The first visit counts only until there is a second, since the network was then untrained.
        weight = (1 / (visits - 1).clamp_min(1)).float().where(~checked, 1)
        self._scores.write(scored, self._scores.read(examples).lerp(score, weight))
        self._visits.write(scored, visits)

        shown = _where(examples, fresh) if tracker.settled else examples
        # Where the doubts can be averaged, later visits count for more.
        weight = (2 / visits).float().clamp_max(1).where(~checked, 1)
        picture = None if positions.is_sequence else find_picture(step.inputs, positions.shape)
        self.snapshots.write(shown, visit.snapshots(most, stride, picture), weight)

    def result(self, class_names: Sequence[str] | None = None) -> PositionAudit | None:
        """The audit so far; ``None`` before the first epoch has ended."""
        tracker = self.tracker
        if (estimate := tracker.estimate) is None:
            return None
        audit = audit_positions(
            self._scores.values.cpu(),
            self._verdicts.values.cpu(),
            self.snapshots.read(),
            estimate,
            tracker.is_sure,
            tracker.checks.verified_rows,
        )
        return replace(
            audit,
            background=tracker.background,
            missing_rate=tracker.missing_rate,
            class_names=class_names,
            num_verified=tracker.checks.count,
        )


def _where(examples: Step, chosen: Tensor) -> Step:
    return Step(examples.logits, examples.labels, examples.valid & chosen, examples.ids)
