"""Making a ``Step`` from the loss of a user's unchanged module, and training on the objective in its place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._lightning.capture._by_hand import ByHand
from lightning_noisy._lightning.capture._calls import LossCall
from lightning_noisy._lightning.capture._compiled import CompiledSteps
from lightning_noisy._lightning.capture._discovery import Group, rank, scores_labels
from lightning_noisy._lightning.capture._editor import LossEditor, soft_gradient
from lightning_noisy._lightning.capture._position_weights import class_weights_in, with_easy_pixels
from lightning_noisy._lightning.capture._reader import StepReader
from lightning_noisy._lightning.capture._term import Term
from lightning_noisy._lightning.capture._watcher import StepWatcher
from lightning_noisy.core import BaseLoss, Engine, Step, decisions_of, split_batch


class LossCapture:
    """Hands the logits of a user's ``training_step`` to the engine, and puts the objective in place of their term.

    It takes one of three ways: :meth:`_from_hard_call`, :meth:`_from_soft_calls` and :meth:`_from_logits`.

    Args:
        trainer: Of the fit.
        engine: Of the head that is followed.
        is_compiled: Whether a submodule runs in compiled code.
    """

    def __init__(self, trainer: Any, engine: Engine, is_compiled: Callable[[nn.Module | None], bool]) -> None:
        composition = engine.composition
        self._engine = engine
        self._run = engine.run
        self._edits = composition.edits_loss
        self._stated = composition.options.classification_term
        self._watcher = StepWatcher(engine.run, composition.options.logits)
        self._reader = StepReader(engine)
        self._editor = LossEditor(trainer, engine)
        self._compiled = CompiledSteps(engine.run, is_compiled)
        self._by_hand = ByHand()
        # Penalties alone are simply added to a loss, whatever it is.
        self._swaps = self._edits and not composition.only_penalties
        self._stated_term: Term | None = None
        self._had_backward = False
        # Set in the first step: gives, after its backward pass, the weight that the loss gave each row.
        self._row_weights: Callable[[], Tensor | None] | None = None

    def begin_step(self, batch: Any) -> None:
        self._reader.begin_step(batch)
        self._watcher.begin_step(self._reader.labels, self._compiled.begin_step())
        self._had_backward = False

    def before_zero_grad(self) -> None:
        """Stop recording: ``training_step`` has returned, and clearing gradients makes two calls per parameter."""
        self._watcher.pause()

    def before_backward(self, loss: Tensor) -> None:
        """Lightning has already divided ``loss`` for accumulation, and applied any loss scaling."""
        self._watcher.pause()
        self._had_backward = True
        if self._edits or not self._engine.observed:
            self._follow(loss)

    def after_backward(self) -> None:
        self._editor.remove_hooks()
        self._compiled.after_backward()
        if self._run.per_position and self._watcher.head is None and not self._run.global_step + self._run.batch_index:
            self._by_hand.check_epoch(self._run)
        if self._row_weights is not None:
            if (weights := self._row_weights()) is not None and self._engine.batch is not None:
                self._reader.check_row_weights(weights)
            self._row_weights = None
        self._watcher.resume()

    def end_step(self) -> None:
        manual = not self._run.module.automatic_optimization
        if manual and not self._engine.observed:
            self._watcher.pause()
            if self._edits and not self._had_backward and self._watcher.recorder.calls:
                raise ValueError(
                    "training_step calls backward() on its loss itself, so the callbacks cannot change the gradient. "
                    "Call self.manual_backward(loss), or keep only LabelAuditCallback."
                )
            self._follow(None)
        if manual or self._had_backward:
            self._compiled.end_step(self._engine.observed, self._watcher.recorder.met_compiler)
        self.remove()

    def end_epoch(self) -> None:
        self.remove()
        if self._watcher.found and self._watcher.head is None:
            self._by_hand.check_epoch(self._run)
        self._reader.end_epoch()
        self._compiled.end_epoch()

    def remove(self) -> None:
        self._watcher.end_step()
        self._reader.end_step()

    def _follow(self, loss: Tensor | None) -> None:
        """Make the step; and if a ``loss`` is about to be differentiated, edit it."""
        watcher = self._watcher
        reader = self._reader
        groups = self._watcher.groups(loss, self._reader.whole)
        if watcher.found:
            group = None if watcher.head is None else watcher.head.find(groups)
        elif loss is None or self._run.module.automatic_optimization or self._stated or self._any_classifies(groups):
            group = watcher.search(groups, reader.whole, reader.labels, loss)
            self._compiled.note_trigger(
                watcher.trigger, needs_term=self._stated is None and (bool(group) or self._swaps)
            )
            for method in self._engine.methods if self._run.logits_see_labels else ():
                if method.needs_ids and decisions_of(method):
                    raise ValueError(
                        "The logits are computed from the labels too, as under ArcFace's margin, so "
                        f"{type(method).__name__} would take right labels for wrong ones. Remove it; "
                        "LabelAuditCallback and RobustLossCallback can stay."
                    )
        else:
            # Under manual optimisation the classification loss may be still to come.
            return
        if group is not None and group[0].source._version != group[0].version:
            raise ValueError("training_step changes its logits in place after scoring them. Change a copy instead.")
        with self._engine.without_autocast():
            if group is not None and self._stated is None:
                reader.lay_out(group)
                if len(group) == 1 and group[0].hard and not self._may_be_masked(group[0], loss):
                    self._from_hard_call(group[0], loss)
                else:
                    self._from_soft_calls(group, loss)
            elif (logits := watcher.logits(loss) if group is None else group[0].input) is not None:
                if self._stated is not None or watcher.head is None:
                    self._from_logits(logits, loss, None)
                elif watcher.recorder.met_compiler and not watcher.whole and self._compiled.term is not None:
                    self._from_logits(logits, loss, self._compiled.term)

    @property
    def _is_first_step(self) -> bool:
        return (
            self._run.global_step == 0 and self._run.batch_index == 0 and self._engine.composition.needs_ids is not None
        )

    def _may_be_masked(self, call: LossCall, loss: Tensor | None) -> bool:
        """Whether the loss may give padding a weight of 0, which only the backward pass shows."""
        return self._run.per_position and call.reduction == "none" and loss is not None

    def _any_classifies(self, groups: list[Group]) -> bool:
        batch = self._reader.whole
        labels = self._reader.labels
        # An adversarial loss is a yes-or-no one, on labels that are not in the batch.
        return any(rank(group, batch, labels) >= (2 if group[0].yes_no else 0) for group in groups)

    def _from_hard_call(self, call: LossCall, loss: Tensor | None) -> None:
        """One cross-entropy against class numbers. The objective replaces all of it."""
        assert call.target is not None
        if self._is_first_step and loss is not None and call.reduction == "none":
            self._editor.swap([call], lambda: None, replaces=False)
            self._row_weights = lambda: call.slope
        editor = self._editor
        loss = loss if self._edits else None
        base = call.base_loss()
        alone = loss is not None and editor.is_alone(loss, call)
        if self._compiled.measures and self._can_be_hidden(call, alone):
            self._compiled.measure = partial(Term.measured, call, editor.unit(), alone)
        logits = call.rows(call.input) if alone or loss is None else call.logits(call.input.detach()).requires_grad_()
        step = self._reader.step(call, logits, call.target, base, call.ignore_index)
        if loss is not None and alone:
            editor.add(loss, step, Term(base, alone=True))
        elif loss is not None:
            editor.swap_hard(loss, step, call, always=self._compiled.measures)

    def _can_be_hidden(self, call: LossCall, alone: bool) -> bool:
        """Whether a submodule's output and the batch's labels are enough to edit such a step without seeing it."""
        # Subtracting a term in half precision leaves a rounding error, which can exceed a robust loss's gradient.
        exact = alone or call.input.itemsize >= 4 or not self._engine.composition.deciders["loss"]
        return exact and self._watcher.has_output and call.chosen is None and scores_labels(call, self._reader.labels)

    def _from_soft_calls(self, group: Group, loss: Tensor | None) -> None:
        """Soft or mixed targets, yes-or-no labels or a ``log_softmax``. The objective replaces the own label's part."""
        call = group[0]
        edits = self._edits and loss is not None
        # Only the backward pass tells the share of each call, or which entries the user masks.
        needs_slopes = len(group) > 1 or call.target is None
        masked = self._may_be_masked(call, loss)
        late = masked or (loss is not None and (needs_slopes or (call.yes_no and call.reduction == "none")))
        by_position = masked and len(group) == 1 and (call.hard or call.yes_no)
        # Class weights that the step applies by hand, to be undone like those given to the loss function.
        by_class: Tensor | None = None

        def weights(logits: Tensor) -> Tensor:
            factors = torch.stack([each.label_weights(logits) for each in group]).sum(0)
            return factors if by_class is None else factors / by_class

        def evaluate() -> tuple[Step, Tensor, Tensor | None]:
            nonlocal by_class
            with torch.enable_grad(), self._engine.without_autocast():
                logits = call.logits(call.input.detach())
                factors = weights(logits)
                labels = self._reader.unmixed_labels(group, factors)
                class_weights = call.class_weights()
                if by_position:
                    by_class = class_weights_in(factors)
                    class_weights = by_class if class_weights is None else class_weights * by_class
                    if call.source.ndim > 3:
                        labels = with_easy_pixels(call, logits, labels)
                base = BaseLoss(None, class_weights, divide_by_class_weights=False)
                step = self._reader.step(call, logits.requires_grad_(edits), labels, base)
                if loss is None or not edits:
                    return step, labels, None
                return step, labels, self._editor.summed_gradient(step, loss, call.source if late else None)

        def gradient() -> Tensor | None:
            step, labels, change = early or evaluate()
            if not edits:
                return None
            self._editor.note_factor(factors := weights(step.logits))
            return soft_gradient(step, labels, factors, change)

        if self._is_first_step and loss is not None and len(group) == 1:
            self._row_weights = lambda: weights(call.logits(call.input.detach())).sum(1)
        early = None if late or needs_slopes else evaluate()
        if late or (early is not None and early[2] is not None):
            self._editor.swap(group, gradient, replaces=edits)

    def _from_logits(self, logits: Tensor, loss: Tensor | None, term: Term | None) -> None:
        """No call to go by: the loss is written by hand, stated by the user or compiled. The labels are the batch's."""
        given = split_batch(self._reader.batch, self._run.options.unpack)[1]
        call = self._by_hand.call(logits, given)
        assert call.target is not None
        self._reader.lay_out([call])
        given = call.target if call.hard and not call.has_grid else given
        if self._stated is not None:
            term = self._stated_term = self._stated_term or Term.stated(
                self._stated, logits, given, call.hard, call.has_grid
            )
        swaps = term is None and self._swaps and loss is not None
        values = call.logits(logits.detach()).requires_grad_() if swaps else call.logits(logits)
        labels = (
            call.target if call.hard else self._reader.unmixed_labels([call], call.label_weights(values), term is None)
        )
        base, ignored = (BaseLoss(), NO_LABEL) if term is None else (term.base, term.ignore_index)
        step = self._reader.step(call, values, labels, base, ignored)
        if loss is not None and self._edits and not swaps:
            self._editor.add(loss, step, term, (step.logits if call.hard and not call.has_grid else logits, given))
        elif loss is not None and self._watcher.head is None and self._stated is None:
            self._row_weights = (lambda: self._by_hand.weights) if self._is_first_step else None
            self._by_hand.watch(call, step, self._editor.summed_gradient(step, loss) if swaps else None)
