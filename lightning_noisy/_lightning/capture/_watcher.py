"""Following a user's ``training_step``: which loss classifies the batch, and which submodule gives its logits.

The first step is recorded whole. Later ones are recorded only from the moment the network has returned, so that its
own operations cost nothing more. Compiled code cannot be recorded: there a forward hook keeps the logits.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy._lightning.capture._calls import LossCall, LossCallRecorder, reaches
from lightning_noisy._lightning.capture._discovery import (
    Group,
    Head,
    Output,
    fits_grid,
    group_calls,
    guess_output,
    is_mixture,
    is_sound,
    is_whole_loss_in_pieces,
    of_one_kind,
    output_of,
    rank,
)
from lightning_noisy.core import LayerHook, Run, find_logits, find_submodule, tensors_in


class StepWatcher:
    """Records each step, and finds in it the calls and the output that the first step singled out.

    Args:
        run: The fit.
        name: The user's ``logits`` argument.

    Attributes:
        found: Whether a step has been searched.
        head: The loss that is followed; ``None`` if it is written by hand.
        trigger: The last submodule to return before that loss, whose hook starts the recorder.
        whole: Whether this step is recorded from its start, with compilation set aside.
    """

    def __init__(self, run: Run, name: str | None) -> None:
        self._run = run
        self._name = name
        self.recorder = LossCallRecorder()
        self._hook = LayerHook(self._on_output)
        self.found = self.whole = self._armed = self._place_has_grid = False
        self.head: Head | None = None
        self._place: tuple[nn.Module, int] | None = None
        self._named: nn.Module | None = None
        self.trigger: nn.Module | None = None
        self._unsound = False
        self._count = 0
        self._followed = 0
        self._mixes: bool | None = None
        self._returned: list[nn.Module] = []
        self._outputs: list[tuple[nn.Module, Tensor]] = []

    @property
    def has_output(self) -> bool:
        return self._place is not None

    def begin_step(self, labels: Any, whole: bool) -> None:
        module = self._run.module
        self.whole = whole or self.trigger is None
        if not self.found and self._name is not None:
            self._named = find_submodule(module, self._name, "logits")
        layers = {self.trigger, self._named, self._place and self._place[0]} if self.found else module.modules()
        self._hook.attach(layer for layer in layers if layer is not None)
        self.recorder.labels = labels
        self.recorder.checks = not self.found
        self.resume()

    def resume(self) -> None:
        """Also after a backward pass, since a step may have several."""
        self._armed = True
        if self.whole:
            self.recorder.start(eager=True)

    def pause(self) -> None:
        self._armed = False
        LossCallRecorder.stop_all()

    def end_step(self) -> None:
        self.pause()
        self._hook.detach()
        self.recorder.clear()
        self._outputs.clear()
        self._returned.clear()

    def groups(self, loss: Tensor | None, batch: Any) -> list[Group]:
        """The calls that are part of this loss, or all of the step's, by the output that they score."""
        calls = [call for call in self.recorder.calls if loss is None or reaches(loss.grad_fn, call.node)]
        if not self.found:
            self._unsound = not all(map(is_sound, calls))
        if self._unsound:
            calls = [call for call in calls if call.form != "log-probabilities"]
        if self._named is not None:
            nodes = [tensor.grad_fn for layer, tensor in self._outputs if layer is self._named]
            calls = [call for call in calls if any(reaches(call.source.grad_fn, node) for node in nodes)]
        return [self._without_other_terms(group, batch) for group in group_calls(calls)]

    def _without_other_terms(self, group: Group, batch: Any) -> Group:
        if len(group) < 2 or not group[0].hard:
            return group
        if self._mixes is None:
            self._mixes = is_mixture(group, batch)
            self._followed = max(range(len(group)), key=lambda index: rank([group[index]], batch, self.recorder.labels))
        return group if self._mixes else [group[min(self._followed, len(group) - 1)]]

    def logits(self, loss: Tensor | None) -> Tensor | None:
        """The output that gave the logits in the first step, if it is part of this loss."""
        if self._place is None:
            return None
        returned = [tensor for layer, tensor in self._outputs if layer is self._place[0]]
        if loss is None or self.recorder.met_compiler:
            return returned[self._place[1]] if len(returned) == self._count else None
        # In a step with several passes, each loss has its own.
        used = returned[self._place[1] :: self._count] if len(returned) % self._count == 0 else ()
        return next((tensor for tensor in reversed(used) if reaches(loss.grad_fn, tensor.grad_fn)), None)

    def search(self, groups: list[Group], batch: Any, labels: Any, loss: Tensor | None) -> Group | None:
        """Choose the loss to follow, or else the output."""
        groups = of_one_kind(groups, batch, labels)
        ranks = [rank(group, batch, labels) for group in groups]
        group = groups[ranks.index(max(ranks))] if groups and max(ranks) >= 0 else None
        outputs = self._numbered_outputs()
        root = self._run.module
        if groups and is_whole_loss_in_pieces(groups, labels):
            width = len(groups) if len(groups) > 1 else groups[0][0].input.shape[1]
            if whole := [output for output in outputs if output.tensor.shape[1:] == (width,)]:
                group = None
                outputs = whole
        if group is not None:
            output = output_of(group[0], outputs, root)
            self.head = Head.of(group, groups)
            self._run.logits_see_labels = self.recorder.sees_labels(group[0])
            first = min(call.time for other in groups for call in other)
            self.trigger = self._returned[first - 1] if first else None
            rivals = [score for score in ranks if score > 1 or score == max(ranks) == 1]
            if (count := len(rivals)) > 1 and not (self._run.options.unpack and rivals.count(3) == 1):
                self._report_heads(count, group[0], outputs)
        else:
            rows = len(labels) if labels is not None else len(next(tensors_in(batch), ()))
            if (output := guess_output(outputs, root, rows, labels, loss)) is None:
                raise ValueError(
                    f"training_step calls none of torch's losses on [batch, classes] logits, and no submodule"
                    f"{f' named {self._name!r}' if self._name else ''} returned any for {rows} rows. Pass logits=, the "
                    "name of the submodule that gives them; with labels per token or pixel, unpack= may be needed too."
                )
            self.trigger = output.layer
        if output is not None:
            self._place = output[:2]
            self._count = sum(other.layer is output.layer for other in outputs)
            self._place_has_grid = output.tensor.ndim > 2
        self.found = True
        return group

    def _may_hold_positions(self, output: Tensor) -> bool:
        """Keeping a wide layer's output would cost memory, so only the last two that fit the labels are kept."""
        if not self.found and (fits := self._named is not None or fits_grid(output, self.recorder.labels)):
            wide = [kept for kept in self._outputs if kept[1].ndim > 2]
            self._outputs = [kept for kept in self._outputs if kept[1].ndim <= 2 or kept is wide[-1] or self._named]
            return fits
        return self.found and self._place_has_grid

    def _numbered_outputs(self) -> list[Output]:
        counts: dict[nn.Module, int] = {}
        outputs = []
        for layer, tensor in self._outputs:
            counts[layer] = counts.get(layer, -1) + 1
            if self._named in (None, layer):
                outputs.append(Output(layer, counts[layer], tensor))
        return outputs

    def _report_heads(self, count: int, call: LossCall, outputs: list[Output]) -> None:
        names = {layer: name for name, layer in self._run.module.named_modules()}
        behind = [output.layer for output in outputs if reaches(call.source.grad_fn, output.tensor.grad_fn)]
        leaves = [
            layer for layer in behind if next(layer.parameters(), None) is not None and not list(layer.children())
        ]
        which = f"that of {names[leaves[-1]]!r}" if leaves else "the first"
        self._run.warn(
            f"training_step scores {count} outputs against labels. The callbacks follow {which}, and leave the others "
            "as they are. To choose, or to give each head callbacks of its own, pass logits=, a submodule's name; "
            "to choose among the batches of one head, pass unpack=."
        )

    def _on_output(self, layer: nn.Module, _: Any, output: Any) -> None:
        if compiling := torch.compiler.is_compiling():
            self.recorder.met_compiler = True
        elif not self._armed:
            return
        elif not self.found:
            self._returned.append(layer)
            self.recorder.time = len(self._returned)
        logits = find_logits(output)
        for tensor in tensors_in(output) if logits is None else [logits]:
            if tensor.requires_grad and (tensor.ndim in (1, 2) or (tensor.ndim and self._may_hold_positions(tensor))):
                self._outputs.append((layer, tensor))
        if not compiling and layer is self.trigger:
            self.recorder.start()
