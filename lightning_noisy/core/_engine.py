"""Running methods through a fit, so that each hook is called once, also across resumes.

A training loop calls the public methods of :class:`Engine` in the order in which they stand here.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core._bookkeeping import progress_of
from lightning_noisy.core._composition import Composition
from lightning_noisy.core._examples import Examples
from lightning_noisy.core._exchange import Exchange
from lightning_noisy.core._features import StepFeatures
from lightning_noisy.core._ids import Rows
from lightning_noisy.core._lost_classes import LostClasses
from lightning_noisy.core._method import Method, overrides
from lightning_noisy.core._network import plain_precision
from lightning_noisy.core._part import ManagedPart, Part, first_values, move_part, reset_part
from lightning_noisy.core._phases import Phase, PhaseEffects, phase_at
from lightning_noisy.core._positions import Positions
from lightning_noisy.core._ranks import Ranks
from lightning_noisy.core._run import Run
from lightning_noisy.core._step import BaseLoss, Objective, Step
from lightning_noisy.core._tables import ExampleParameter
from lightning_noisy.core._tree import set_per_position, walk
from lightning_noisy.core._weight_swap import WeightSwap
from lightning_noisy.losses import full_precision

# Schedules scale to this length, the papers' usual one, when the loop sets no limit.
_OPEN_ENDED_EPOCHS = 200


class Batch(NamedTuple):
    inputs: Any
    labels: Tensor
    rows: Rows
    positions: Positions | None = None


class Engine:
    """Owns the methods' progress and state for one fit. A fit that has taken no step starts from fresh state."""

    def __init__(self, callbacks: Sequence[Any], run: Run) -> None:
        for method in (*callbacks, run.module) if run.global_step == 0 else ():
            if isinstance(method, Method):
                set_per_position(method, False)
        self.run = run
        self.composition = Composition(callbacks, run)
        self.methods = self.composition.methods
        if run.global_step == 0:
            self.composition.unshare_parts()
        self.examples = Examples(run, self.composition)
        self.batch: Batch | None = None
        self.effects: PhaseEffects | None = None
        self.observed = self._repeated = self._prepared = False
        self._features: StepFeatures | None = None
        self._lost = LostClasses()
        self.plans: list[tuple[Method, Sequence[Phase]]] = []
        self._entered = -1
        self._default_dtype = torch.get_default_dtype()
        self._list_parts()
        for part in self.parts:
            first_values(part)
            if run.global_step == 0:
                reset_part(part)
                progress_of(part).clear()
        if run.task.per_position:
            self.use_positions()

    def use_positions(self) -> None:
        """Once it is known that each token or pixel has a label, and before any such step is made."""
        if self.run.per_position:
            return
        self.composition.use_positions()
        self.run.per_position = True
        self.run.batch_has_labels = False
        earlier = self.parts
        self._list_parts()
        for part in set(earlier).difference(self.parts):
            if isinstance(part, ManagedPart):
                part.leave_step()
            reset_part(part)
        for part in (part for part in self.parts if part not in earlier):
            reset_part(part)

    def start(self, wrapper: nn.Module | None) -> None:
        """Whenever training starts or resumes, after any checkpoint is loaded. ``wrapper`` may be DDP's."""
        run = self.run
        needs_ids = self.composition.needs_ids
        self.composition.share_parts()
        self._list_parts()
        if any(method.per_position for method in self.methods):
            self.use_positions()
        self.examples.start()
        # Until a first step has been taken, the number of examples and of classes may be unknown.
        known = self._recorded("num_classes")
        run.checked = self.composition.checked(run, known) if known else None
        if self._recorded("world") not in (0, run.world_size) and self._open_methods():
            run.warn(
                f"This checkpoint was saved within an epoch by {self._recorded('world')} processes, and "
                f"{run.world_size} resume it. Lightning counts batches per process, so part of that epoch is "
                "repeated or skipped. ModelCheckpoint(save_on_train_epoch_end=True) avoids that."
            )
        if math.isinf(run.num_batches) and run.max_epochs is None and needs_ids:
            run.warn(
                f"{needs_ids} draws its conclusions when an epoch ends. If the stream never does, set "
                "limit_train_batches to the steps in one pass over the data."
            )
        for part in self.parts:
            move_part(part, run.device)
        ours: Any = run.module if isinstance(run.module, Method) else None
        run.num_classes = self._recorded("num_classes") if ours is None else ours.num_classes
        run.planned_steps = self._recorded("planned_steps")
        if not self._recorded("planned_epochs") and not math.isinf(run.num_batches):
            run.planned_steps = math.ceil(run.num_batches / run.accumulation)
        run.planned_epochs = self._recorded("planned_epochs") or run.max_epochs or _OPEN_ENDED_EPOCHS
        self.plans = [(method, phases) for method in self.methods if (phases := method.plan(run))]
        for method in self.methods:
            progress_of(method).update(
                planned_epochs=run.planned_epochs, planned_steps=run.planned_steps, world=run.world_size
            )
        self._call("begin_training", self.methods)
        for method, phases in self.plans:
            lengths = ", ".join(f"{phase.name}: {phase.epochs}" for phase in phases)
            run.warn_if_too_short(method, sum(phase.epochs for phase in phases), f"({lengths})")
            if any(phase.frozen for phase in phases):
                run.require_whole_weights()
        if self.plans and self.effects is None:
            self.effects = PhaseEffects(run.optimizers, wrapper)
        if (features := self.composition.features) and self._features is None:
            self._features = StepFeatures(run.module, None if features is True else features)
        # A resumed fit may validate, or end its last epoch, before it enters another.
        self._apply_phases(self._recorded("begun"))
        self._entered = -1
        self._prepared = False

    def begin_epoch(self, epoch: int) -> None:
        # A checkpoint taken during validation can resume past its epoch's end.
        if epoch != self._entered and epoch != self.run.epoch:
            self._close_epoch()
        for swap in self._swaps:
            if swap.trained is not None:
                swap.swap_out(self.run.module)
        if epoch == self._entered:
            return
        self._entered = epoch
        self._lost.begin_epoch(self.run)
        # The loader may have been replaced.
        self.examples.count()
        beginning = self._apply_phases(epoch)
        for method in self.methods:
            if progress_of(method).get("begun", -1) < epoch:
                progress_of(method)["begun"] = epoch
                if method in beginning:
                    method.begin_phase(self.run)
                self._call("begin_epoch", [method])

    def begin_step(self, epoch: int) -> None:
        """Before the forward pass."""
        # A fit that resumes within an epoch has not begun it, and a validation may have swapped the weights.
        self.begin_epoch(epoch)
        self.examples.begin_step()
        self.observed = False
        if self._features is not None:
            self._features.begin_step()
        if self.effects is not None:
            self.effects.before_forward()
        for part in self.step_listeners["begin_step"]:
            part.begin_step(self.run)

    def read_batch(self, batch: Any, inputs: Any, labels: Any) -> None:
        """Parse the labels of a batch, all of whose rows are trained on, and identify them."""
        labels = self.run.task.read_labels(labels, "The batch's labels")
        labels = labels.to(self.run.device)
        if self.run.task.per_position:
            self.use_positions()
            self.read_positions(batch, inputs, labels.flatten(), Positions(tuple(labels.shape)))
        else:
            self.batch = Batch(inputs, labels, self.examples.identify(batch, labels.shape[0]))

    def read_positions(self, batch: Any, inputs: Any, labels: Tensor, positions: Positions) -> None:
        """Identify the examples of a batch that has a row, and a label, for each token or pixel."""
        examples = self.examples.identify(batch, positions.shape[0])
        rows = Rows(real=None if examples.real is None else positions.spread(examples.real))
        self.batch = Batch(inputs, labels, rows, replace(positions, ids=examples.ids))

    def without_autocast(self) -> AbstractContextManager[Any]:
        """The context for :meth:`make_step` and for all that is computed from its result."""
        return plain_precision(self.run.device, self._default_dtype)

    def make_step(
        self, logits: list[Tensor], base: BaseLoss, ignore_index: int = NO_LABEL, sources: list[Tensor] | None = None
    ) -> Step:
        """Have the task make a step from each network's logits, and let the methods observe it.

        ``sources`` are the networks' outputs, if the logits are copies.
        """
        assert self.batch is not None
        run = self.run
        inputs, labels, rows, positions = self.batch
        if positions is not None and run.task.per_position:
            logits = [run.task.as_rows(output, positions.shape) for output in logits]
        elif positions is None and run.per_position:
            raise ValueError(
                "The labels were per token or pixel, and the rows of this batch's loss cannot be placed in its "
                "examples. Keep the logits' shape the same from step to step, or start a new fit on other data."
            )
        if not self._prepared:
            self._prepare(logits[0], labels, ignore_index)
        mean = logits[0] if len(logits) == 1 else torch.stack(logits).mean(0)
        step = run.task.make_step(full_precision(mean), labels, ignore_index)
        step.ids = rows.ids
        step.inputs = inputs
        step.epoch = run.epoch
        step.positions = positions
        if rows.real is not None:
            step.valid = step.valid & rows.real
        step.reducer = Objective(self.composition.deciders, base)
        if run.world_size > 1:
            counts = base.denominators(step.labels, step.valid, step.logits.dtype)
            step.reducer.exchange = Exchange(run.ranks, counts, rows.capacity)
        if len(logits) > 1:
            step.networks = tuple(map(step.with_logits, logits))
        if self._features is not None:
            features = self._features.take(sources or logits)
            step.features = torch.cat(features, 1) if step.networks else features[0]
            for network, values in zip(step.networks, features, strict=False):
                network.features = values
        # Optimisers such as L-BFGS evaluate one batch several times. Only the first changes any state.
        self._repeated, self.observed = self.observed, True
        if not self._repeated:
            if self.examples.check is not None:
                self.examples.check.note(step)
            if self.composition.may_lose_classes and positions is None and run.num_tags < 2:
                self._lost.observe(step)
            for part in self.step_listeners["observe"]:
                part.observe(step)
        return step

    @property
    def needs_loss(self) -> bool:
        """Whether :meth:`finish_loss` does anything."""
        return bool(self.composition.finishers or self._example_parameters)

    def finish_loss(self, step: Step, loss: Tensor) -> Tensor:
        """From the reduced objective to the loss to train on. Per-example parameters learn from it here."""
        for method in self.composition.finishers:
            loss = method.finish_loss(step, loss)
        for parameter in () if self._repeated else self._example_parameters:
            parameter.descend(step, loss, self.run.world_size)
        return loss

    def before_backward(self, loss: Tensor) -> None:
        if self.effects is not None:
            self.effects.before_backward(loss)

    def before_optimizer_step(self) -> None:
        if self.effects is not None:
            self.effects.before_optimizer_step()

    def leave_step(self) -> None:
        """Undo what :meth:`begin_step` did to the module."""
        self.batch = None
        self.examples.end_step()
        if self.effects is not None:
            self.effects.after_step()
        self._remove_hooks()

    def end_step(self) -> None:
        self.leave_step()
        for part in self.step_listeners["end_step"]:
            part.end_step(self.run)

    def begin_validation(self) -> None:
        self._call("begin_validation", self.methods)

    def end_validation(self, accuracy: float) -> None:
        self._call("end_validation", self.methods, accuracy)

    def end_epoch(self) -> dict[str, float]:
        """Returns what the methods logged."""
        run = self.run
        self._start_afresh(self.examples.end_epoch(self.parts, staged=bool(self.plans)))
        run.task.check_epoch(run)
        self._close_epoch()
        return run.take_logs()

    def merge(self, ranks: Ranks | None = None) -> None:
        """Before a checkpoint, on every rank: combine what each has gathered."""
        for part in (*self._managed, *filter(None, [self.examples.check])):
            part.flush()
        for part in self._managed:
            part.merge(ranks or self.run.ranks)

    def end_training(self) -> None:
        self._close_epoch()
        self._call("end_training", self.methods)
        if name := self.composition.may_lose_classes:
            self._lost.report(self.run, name)
        self._leave_weights()

    def close(self) -> None:
        """After the fit, or a fault in it: remove every hook."""
        if self.effects is not None:
            self.effects.remove()
        self._remove_hooks()
        # After a fault the other ranks may be gone, so a last checkpoint holds only this rank's state.
        self.merge(Ranks())
        # If the device has failed, a second error from reading the weights would hide the first.
        with suppress(RuntimeError):
            self._leave_weights()

    def _remove_hooks(self) -> None:
        if self._features is not None:
            self._features.detach()
        for part in self.step_listeners["begin_step"]:
            if isinstance(part, ManagedPart):
                part.leave_step()

    def _leave_weights(self) -> None:
        for swap in () if self.run.sharded or not self.run.global_step else self._swaps:
            swap.leave(self.run.module)

    def _list_parts(self) -> None:
        self.parts: list[Part] = list(dict.fromkeys(part for method in self.methods for part in walk(method)))
        self._managed = [part for part in self.parts if isinstance(part, ManagedPart)]
        self._swaps = [part for part in self.parts if isinstance(part, WeightSwap)]
        self._example_parameters = [part for part in self.parts if isinstance(part, ExampleParameter)]
        self._listeners = self.composition.listeners_by_method()
        self.step_listeners = {
            hook: [part for parts in self._listeners.values() for part in parts if overrides(part, hook)]
            for hook in ("begin_step", "observe", "end_step")
        }

    def _call(self, hook: str, methods: Sequence[Method], *args: Any) -> None:
        for method in methods:
            for part in self._listeners[method]:
                getattr(part, hook)(self.run, *args)

    def _prepare(self, logits: Tensor, labels: Tensor, ignore_index: int) -> None:
        run = self.run
        run.num_classes = run.task.check_first_step(run, logits, labels, ignore_index)
        run.checked = self.composition.checked(run, run.num_classes)
        self.composition.check_memory(run)
        for part in self._managed:
            part.allocate(run.num_examples, run.num_classes, run.device)
        self._call("begin_steps", self.methods)
        for method in self.methods:
            if "num_classes" not in progress_of(method):
                progress_of(method)["num_classes"] = run.num_classes
                self._call("prepare", [method])
        self.examples.prepare()
        self._prepared = True

    def _start_afresh(self, owners: list[Part]) -> None:
        run = self.run
        parts = dict.fromkeys(part for owner in owners for part in walk(owner))
        for part in parts:
            if isinstance(part, WeightSwap) and part.trained is not None:
                part.swap_out(run.module)
            reset_part(part)
        for part in parts:
            if isinstance(part, ManagedPart):
                part.allocate(run.num_examples, run.num_classes, run.device)
        for part in reversed(parts):
            part.begin_steps(run)
            part.prepare(run)

    def _recorded(self, key: str) -> int:
        return max((progress_of(method).get(key, 0) for method in self.methods), default=0)

    def _apply_phases(self, epoch: int) -> list[Method]:
        """Returns the methods whose phase begins with this epoch."""
        self.run.epoch = epoch
        beginning = []
        for method, phases in self.plans:
            method.phase, start = phase_at(phases, epoch)
            self.run.phase_began = max(self.run.phase_began, start)
            if start == epoch:
                beginning.append(method)
        if self.effects is not None:
            self.effects.apply([method.phase for method, _ in self.plans])
        return beginning

    def _open_methods(self) -> list[Method]:
        """Those that have begun an epoch and not yet ended it."""
        return [
            method
            for method in self.methods
            if progress_of(method).get("ended", -1) < progress_of(method).get("begun", -1)
            and ("num_classes" in progress_of(method) or not self.composition.reads_steps)
        ]

    def _close_epoch(self) -> None:
        if open_methods := self._open_methods():
            self.merge()
        for method in open_methods:
            progress_of(method)["ended"] = progress_of(method)["begun"]
            self._call("end_epoch", [method])
