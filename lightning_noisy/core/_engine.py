"""Running methods through a fit, so that each hook is called once, also across resumes.

A training loop calls the public methods of :class:`Engine` in the order in which they stand here.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core._composition import Composition
from lightning_noisy.core._exchange import Exchange
from lightning_noisy.core._features import StepFeatures
from lightning_noisy.core._ids import NEEDS_IDS, PER_RANK, ExampleIds, Rows
from lightning_noisy.core._label_check import CHANGED, LabelCheck
from lightning_noisy.core._loaders import Draw, recording, set_sampler_epoch, take, why_no_ids
from lightning_noisy.core._method import Method, overrides
from lightning_noisy.core._network import WeightSwap, plain_precision
from lightning_noisy.core._part import Part
from lightning_noisy.core._phases import Phase, PhaseEffects, phase_at
from lightning_noisy.core._ranks import Ranks
from lightning_noisy.core._run import Run
from lightning_noisy.core._step import BaseLoss, Objective, Step
from lightning_noisy.core._tables import ExampleParameter, ExampleTable

# Schedules scale to this length, the papers' usual one, when the loop sets no limit.
_OPEN_ENDED_EPOCHS = 200


class Batch(NamedTuple):
    inputs: Any
    labels: Tensor
    rows: Rows


class Engine:
    """Owns the methods' progress and state for one fit. A fit that has taken no step starts from fresh state."""

    def __init__(self, callbacks: Sequence[Any], run: Run) -> None:
        self.run, self.composition = run, Composition(callbacks, run)
        self.methods = self.composition.methods
        run._unpack = self.composition.option("unpack")
        run._ids = ExampleIds(self.composition.option("ids"), self.composition.num_examples)
        #: The training loaders, and which of them has the labels; ``None`` until the first step, if there are several.
        self.loaders: list[Any] = []
        self.chosen: int | None = 0
        self.has_several_loaders = False
        self._draws: list[Draw | None] = []
        self._rows_per_example = 1
        self._label_check: LabelCheck | None = None
        self.batch: Batch | None = None
        self.effects: PhaseEffects | None = None
        self.observed = self._repeated = self._prepared = False
        self._features: StepFeatures | None = None
        self._plans: list[tuple[Method, Sequence[Phase]]] = []
        self._entered, self._default_dtype = -1, torch.get_default_dtype()
        self._reads_ids = bool(self.composition.needs_ids or run._ids.stated)
        self._list_parts()
        for part in self.parts:
            part._first_values()
            if run.global_step == 0:
                part._reset()

    def recording(self, loader: Any, epoch: int) -> Any:
        """The loader to iterate instead of a training loader, so that its rows can be identified."""
        if why_no_ids(loader) is None:
            set_sampler_epoch(loader, epoch)
        return recording(loader, self)

    def use_loaders(self, loaders: list[Any], several: bool = False) -> None:
        """Before :meth:`start`, and whenever they are replaced. ``several`` tells a collection from one loader."""
        if several and not self.has_several_loaders:
            self.chosen = None
        self.loaders, self.has_several_loaders = loaders, several
        self.run.loader = loaders if self.chosen is None else loaders[self.chosen]

    def start(self, wrapper: nn.Module | None) -> None:
        """Whenever training starts or resumes, after any checkpoint is loaded. ``wrapper`` may be DDP's."""
        run, needs_ids = self.run, self.composition.needs_ids
        self._list_parts()
        self._count_examples()
        if self._recorded("world") not in (0, run.world_size) and self._open_methods():
            run.warn(
                f"This checkpoint was saved within an epoch by {self._recorded('world')} processes, and "
                f"{run.world_size} resume it. Lightning counts batches per process, so part of that epoch is "
                "repeated or skipped. ModelCheckpoint(save_on_train_epoch_end=True) avoids that."
            )
        if math.isinf(run.num_batches) and run._max_epochs is None and needs_ids:
            run.warn(
                f"{needs_ids} draws its conclusions when an epoch ends. If the stream never does, set "
                "limit_train_batches to the steps in one pass over the data."
            )
        for part in self.parts:
            part._move(run.device)
        ours: Any = run.module if isinstance(run.module, Method) else None
        run.num_classes = self._recorded("num_classes") if ours is None else ours.num_classes
        run.planned_steps = self._recorded("planned_steps")
        if not self._recorded("planned_epochs") and not math.isinf(run.num_batches):
            run.planned_steps = math.ceil(run.num_batches / run.accumulation)
        run.planned_epochs = self._recorded("planned_epochs") or run._max_epochs or _OPEN_ENDED_EPOCHS
        self._plans = [(method, phases) for method in self.methods if (phases := method.plan(run))]
        for method in self.methods:
            method._progress.update(
                planned_epochs=run.planned_epochs, planned_steps=run.planned_steps, world=run.world_size
            )
        self._call("begin_training", self.methods)
        for method, phases in self._plans:
            lengths = ", ".join(f"{phase.name}: {phase.epochs}" for phase in phases)
            run.warn_if_too_short(method, sum(phase.epochs for phase in phases), f"({lengths})")
            if any(phase.frozen for phase in phases):
                run._need_whole_weights()
        if self._plans and self.effects is None:
            self.effects = PhaseEffects(run.optimizers, wrapper)
        if (features := self.composition.features) and self._features is None:
            self._features = StepFeatures(run.module, None if features is True else features)
        # A resumed fit may validate, or end its last epoch, before it enters another.
        self._apply_phases(self._recorded("begun"))
        self._entered, self._prepared = -1, False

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
        # The loader may have been replaced.
        self._count_examples()
        beginning = self._apply_phases(epoch)
        for method in self.methods:
            if method._progress.get("begun", -1) < epoch:
                method._progress["begun"] = epoch
                if method in beginning:
                    method.begin_phase(self.run)
                self._call("begin_epoch", [method])

    def begin_step(self, epoch: int) -> None:
        """Before the forward pass."""
        # A fit that resumes within an epoch has not begun it, and a validation may have swapped the weights.
        self.begin_epoch(epoch)
        self._draws, self.observed = [take(loader, self) for loader in self.loaders], False
        if self._features is not None:
            self._features._attach()
        if self.effects is not None:
            self.effects.before_forward()
        for part in self._step_listeners["begin_step"]:
            part.begin_step(self.run)

    def read_batch(self, batch: Any, inputs: Any, labels: Any) -> None:
        """Parse the labels of a batch, all of whose rows are trained on, and identify them."""
        labels = self.run.task.read_labels(labels, "The batch's labels")
        self.set_batch(inputs, labels.to(self.run.device), self.identify(batch, labels.shape[0]))

    def lay_out(self, chosen: int, nodes: int, tags: int) -> None:
        """Before the first step of a user's module: its labelled loader, and the rows that each item of that has."""
        if tags and (other := next((method for method in self.methods if not method.takes_tags), None)):
            raise ValueError(
                f"{type(other).__name__} takes each example to have one class, and these have {tags} yes-or-no labels. "
                "Use RobustTrainingCallback, LabelAuditCallback, ELRCallback or RobustLossCallback; or train with "
                "MultiLabelNoisyClassifier."
            )
        self.chosen, self._rows_per_example, self.run.num_tags = chosen, nodes * (tags or 1), tags
        self.run.loader = self.loaders[chosen]
        self._count_examples()

    @property
    def draw(self) -> Draw | None:
        """What the labelled loader's sampler drew for this step."""
        return None if self.chosen is None or not self._draws else self._draws[self.chosen]

    def identify(self, batch: Any, size: int) -> Rows:
        count = self.run.num_examples // self._rows_per_example if self._reads_ids else None
        if count and not self._prepared:
            self.run._ids.note_spare(batch, size, count)
        return self.run._ids.identify(self.draw, batch, size, self.run.device, count)

    def set_batch(self, inputs: Any, labels: Tensor, rows: Rows, reason: str | None = None) -> None:
        """The rows that :meth:`make_step` is about to be given the logits of. ``reason`` explains missing ids."""
        if rows.ids is None and self.composition.needs_ids:
            if self.draw is not None and self.draw.collated.shuffled:
                reason = "the collate function changed the order of the rows"
            reason = why_no_ids(self.run.loader) or reason or "the collate function changed the number of rows"
            raise ValueError(NEEDS_IDS.format(self.composition.needs_ids, reason))
        self.batch = Batch(inputs, labels, rows)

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
        run, (inputs, labels, rows) = self.run, self.batch
        if not self._prepared:
            self._prepare(logits[0], labels, ignore_index)
        mean = logits[0] if len(logits) == 1 else torch.stack(logits).mean(0)
        step = run.task.make_step(mean.float() if mean.itemsize < 4 else mean, labels, ignore_index)
        step.ids, step.inputs, step.epoch = rows.ids, inputs, run.epoch
        if rows.real is not None:
            step.valid = step.valid & rows.real
        step._objective = Objective(self.composition.deciders, base)
        if run.world_size > 1:
            counts = base._counts(step.labels, step.valid, step.logits.dtype)
            step._objective.exchange = Exchange(run._ranks, counts, rows.capacity)
        if len(logits) > 1:
            step.networks = tuple(step.with_logits(own) for own in logits)
        if self._features is not None:
            features = self._features.take(sources or logits)
            step.features = torch.cat(features, 1) if step.networks else features[0]
            for own, values in zip(step.networks, features, strict=False):
                own.features = values
        # Optimisers such as L-BFGS evaluate one batch several times. Only the first changes any state.
        self._repeated, self.observed = self.observed, True
        if not self._repeated:
            if self._label_check is not None:
                self._label_check.note(step)
            for part in self._step_listeners["observe"]:
                part.observe(step)
        return step

    def finish_loss(self, step: Step, loss: Tensor) -> Tensor:
        """From the reduced objective to the loss to train on. Per-example parameters learn from it here."""
        for method in self.composition.finishers:
            loss = method.finish_loss(step, loss)
        for parameter in () if self._repeated else self._example_parameters:
            parameter._learn(step, loss, self.run.world_size)
        return loss

    def before_backward(self, loss: Tensor) -> None:
        if self.effects is not None:
            self.effects.before_backward(loss)

    def before_optimizer_step(self) -> None:
        if self.effects is not None:
            self.effects.before_optimizer_step()

    def leave_step(self) -> None:
        """Undo what :meth:`begin_step` did to the module."""
        self.batch, self._draws = None, []
        if self.effects is not None:
            self.effects.after_step()
        if self._features is not None:
            self._features._detach()

    def end_step(self) -> None:
        self.leave_step()
        for part in self._step_listeners["end_step"]:
            part.end_step(self.run)

    def begin_validation(self) -> None:
        self._call("begin_validation", self.methods)

    def end_validation(self, accuracy: float) -> None:
        self._call("end_validation", self.methods, accuracy)

    def end_epoch(self) -> dict[str, float]:
        """Returns what the methods logged."""
        run = self.run
        if self._reads_ids:
            run._ids.check(run._ranks, run.num_examples // self._rows_per_example)
        if self._label_check is not None:
            self._check_labels(self._label_check)
        run.task.check_epoch(run)
        self._close_epoch()
        logs, run._logs = run._logs, {}
        return dict(sorted(logs.items()))

    def merge(self, ranks: Ranks | None = None) -> None:
        """Before a checkpoint, on every rank: combine what each has gathered."""
        for part in (*self.parts, *filter(None, [self._label_check])):
            part._flush()
        for part in self.parts:
            part._merge(ranks or self.run._ranks)

    def end_training(self) -> None:
        self._close_epoch()
        self._call("end_training", self.methods)
        self._leave_weights()

    def close(self) -> None:
        """After the fit, or a fault in it: remove every hook."""
        if self.effects is not None:
            self.effects.remove()
        if self._features is not None:
            self._features._detach()
        # After a fault the other ranks may be gone, so a last checkpoint makes do with what this one knows.
        self.merge(Ranks())
        # A fault of the device must not be hidden by a second one.
        with suppress(RuntimeError):
            self._leave_weights()

    def _leave_weights(self) -> None:
        for swap in () if self.run.sharded or not self.run.global_step else self._swaps:
            swap.leave(self.run.module)

    def _list_parts(self) -> None:
        self.parts: list[Part] = list(dict.fromkeys(part for method in self.methods for part in method._walk()))
        self._swaps = [part for part in self.parts if isinstance(part, WeightSwap)]
        self._example_parameters = [part for part in self.parts if isinstance(part, ExampleParameter)]
        self._listeners = self.composition.listeners_by_method()
        self._step_listeners = {
            hook: [part for own in self._listeners.values() for part in own if overrides(part, hook)]
            for hook in ("begin_step", "observe", "end_step")
        }

    def _call(self, hook: str, methods: Sequence[Method], *args: Any) -> None:
        for method in methods:
            for part in self._listeners[method]:
                getattr(part, hook)(self.run, *args)

    def _prepare(self, logits: Tensor, labels: Tensor, ignore_index: int) -> None:
        run = self.run
        run.num_classes = run.task.check_first_step(run, logits, labels, ignore_index)
        self.composition.check_memory(run)
        for part in self.parts:
            part._allocate(run.num_examples, run.num_classes, run.device)
        for method in self.methods:
            if "num_classes" not in method._progress:
                method._progress["num_classes"] = run.num_classes
                self._call("prepare", [method])
        if owners := [method for method in self.methods if method.needs_ids]:
            earlier = next((method._progress["labels"] for method in owners if "labels" in method._progress), None)
            self._label_check = LabelCheck(run.num_examples, earlier, run.device)
            for method in owners:
                method._progress["labels"] = self._label_check.codes
        self._prepared = True

    def _check_labels(self, check: LabelCheck) -> None:
        """At an epoch's end: follow a change of the labels where that is possible, and refuse it where not."""
        run, name = self.run, self.composition.needs_ids
        within, between, across = check.end(run._ranks)
        if within or across:
            # A staged method has already acted on what it gathered.
            if run._ranks.max(torch.tensor(int(bool(self._plans) or not run._ids.spare), device=run.device)):
                per_rank = f"{name} found other labels under the same ids on different ranks. {PER_RANK}"
                raise ValueError(CHANGED.format(name, within) if within and not across else per_rank)
            run.warn(
                f"The rows are not those that the sampler drew. {name} starts afresh, and numbers the examples by the "
                f"batch's {run._ids.spare!r}. Pass ids={run._ids.spare!r} to have that from the first epoch."
            )
            run._ids.adopt_spare()
            check.codes.zero_()
            self._start_afresh([p for p in self.parts if p.depends_on_labels or isinstance(p, ExampleTable)])
        elif between:
            run.warn(
                "Some examples have other labels than in the fit that this one continues. The audit and the noise "
                "estimates start afresh with the next epoch; other state per example is kept. A network that has "
                "memorised labels hides their errors, so a new fit gives a better audit."
            )
            self._start_afresh([part for part in self.parts if part.depends_on_labels])

    def _start_afresh(self, owners: list[Part]) -> None:
        run, parts = self.run, dict.fromkeys(part for owner in owners for part in owner._walk())
        for part in parts:
            progress = dict(getattr(part, "_progress", {}))
            if isinstance(part, WeightSwap) and part.trained is not None:
                part.swap_out(run.module)
            part._reset()
            getattr(part, "_progress", {}).update(progress)
        for part in parts:
            part._allocate(run.num_examples, run.num_classes, run.device)
        for part in (part for part in parts if not isinstance(part, Method)):
            part.prepare(run)

    def _count_examples(self) -> None:
        run = self.run
        if self.chosen is None:
            run.num_examples = self.composition.num_examples or self._recorded("num_examples")
            return
        count = run._ids.follow(run.loader, run._ranks if self.composition.needs_ids else None)
        for method in self.methods:
            name, earlier = type(method).__name__, method._progress.get("num_examples", count)
            if method.needs_ids and not count:
                raise ValueError(NEEDS_IDS.format(name, why_no_ids(run.loader) or "the training dataset is empty"))
            if method.needs_ids and earlier != count:
                raise ValueError(
                    f"{name} holds state for {earlier:,} examples, but the training dataset has {count:,}. "
                    "Go on with the same dataset, or start a new fit."
                )
            method._progress["num_examples"] = count
        run.num_examples = count * self._rows_per_example

    def _recorded(self, key: str) -> int:
        return max((method._progress.get(key, 0) for method in self.methods), default=0)

    def _apply_phases(self, epoch: int) -> list[Method]:
        """Returns the methods whose phase begins with this epoch."""
        self.run.epoch, beginning = epoch, []
        for method, phases in self._plans:
            method.phase, start = phase_at(phases, epoch)
            self.run.phase_began = max(self.run.phase_began, start)
            if start == epoch:
                beginning.append(method)
        if self.effects is not None:
            self.effects.apply([method.phase for method, _ in self._plans])
        return beginning

    def _open_methods(self) -> list[Method]:
        """Those that have begun an epoch and not yet ended it."""
        return [
            method
            for method in self.methods
            if method._progress.get("ended", -1) < method._progress.get("begun", -1)
            and ("num_classes" in method._progress or not self.composition.reads_steps)
        ]

    def _close_epoch(self) -> None:
        if open_methods := self._open_methods():
            self.merge()
        for method in open_methods:
            method._progress["ended"] = method._progress["begun"]
            self._call("end_epoch", [method])
