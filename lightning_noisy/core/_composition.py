"""The methods of one fit together: their order, their shared options, and the combinations that are refused."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_noisy._checks import check_count
from lightning_noisy._memory import memory_limit
from lightning_noisy.audit import number_checks
from lightning_noisy.core._bookkeeping import agreed, agreed_options, bookkeeping, progress_of
from lightning_noisy.core._method import DECISIONS, Method, decisions_of, overrides
from lightning_noisy.core._part import ManagedPart, Part
from lightning_noisy.core._run import Run
from lightning_noisy.core._tables import ExampleTable
from lightning_noisy.core._tree import parts_of, set_per_position, walk
from lightning_noisy.posterior import Checked


class Composition:
    """The module, if it is a method, and then the callbacks in an order that does not depend on the user's list."""

    def __init__(self, callbacks: Sequence[Any], run: Run) -> None:
        callbacks = sorted(callbacks, key=lambda callback: callback.state_key)
        self.methods: list[Method] = [run.module, *callbacks] if isinstance(run.module, Method) else callbacks
        self.deciders = {name: [m for m in callbacks if name in decisions_of(m)] for name in DECISIONS}
        self.first_decider = next((type(m).__name__ for m in callbacks if decisions_of(m)), None)
        self.finishers = [method for method in self.methods if overrides(method, "finish_loss")]
        self.edits_loss = bool(self.first_decider or self.finishers)
        self.only_penalties = not (self.finishers or any(self.deciders[name] for name in DECISIONS[:-1]))
        # The first method that changes the training, unless one of them watches for lost classes itself.
        changing = [type(method).__name__ for method in self.methods if method.changes_training]
        watched = not run.task.single_label or any(hasattr(type(method), "classes_at_risk") for method in self.methods)
        self.may_lose_classes = None if watched else next(iter(changing), None)
        self.features = agreed([method.needs_features or None for method in self.methods], "needs_features")
        self._check(run)
        for part in self.listeners():
            part.setup_run(run)
        self.needs_ids = next((type(method).__name__ for method in self.methods if method.needs_ids), None)
        self.needs_accuracy = any(overrides(part, "end_validation") for part in self.listeners())
        observes = any(overrides(part, "observe") for part in self.listeners())
        self.reads_steps = bool(isinstance(run.module, Method) or self.edits_loss or self.needs_ids or observes)
        # After setup_run, which may add to them.
        self.options = run.options = agreed_options(self.methods)
        count = self.options.num_examples
        self.num_examples = 0 if count is None else check_count(count, "num_examples")

    def checked(self, run: Run, num_classes: int) -> Checked | None:
        verified, reviewed = self.options.verified, self.options.reviewed
        if run.per_position:
            return None
        for name in ("background", "missing_rate"):
            if getattr(self.options, name) is not None:
                raise ValueError(f"{name}= is for labels per token or pixel, and these are per example. Leave it out.")
        if verified is None and reviewed is None:
            return None
        if run.num_tags > 1 or not run.task.single_label:
            raise ValueError("verified= and reviewed= need one class per example. Otherwise, correct the labels.")
        return number_checks(verified, reviewed, run.num_examples, num_classes, run.class_names)

    def use_positions(self) -> None:
        """Exchange each method's parts for those that serve labels per token or pixel, or refuse the method."""
        for method in self.methods:
            if method.needs_ids and "num_classes" in progress_of(method) and not method.per_position:
                raise ValueError(
                    f"{type(method).__name__} holds state for one label per example, and the labels are now per token "
                    "or pixel. Start a new fit."
                )
            set_per_position(method, True)
            if not _takes_positions(method):
                set_per_position(method, False)
                raise ValueError(
                    f"{type(method).__name__} needs one label per example, and these are per token or pixel. Use "
                    "RobustTrainingCallback, LabelAuditCallback, RobustLossCallback, LossCorrectionCallback, "
                    "SelfPacedCallback or CoTeachingModule."
                )
            progress_of(method)["per_position"] = True

    def share_parts(self) -> None:
        """Give all the holders of a part that is one per fit the same one."""
        for kind, places in self._places_of_shared().items():
            kept = max((getattr(*place) for place in places), key=kind.seniority)
            bookkeeping(kept).is_shared = len(places) > 1
            for holder, name in places:
                setattr(holder, name, kept)

    def unshare_parts(self) -> None:
        """Before a new fit, which must not wipe what the other methods of an earlier one still hold."""
        for kind, places in self._places_of_shared().items():
            for holder, name in places:
                old = bookkeeping(getattr(holder, name))
                if old.is_shared:
                    setattr(holder, name, new := kind())
                    bookkeeping(new).key = old.key
                    bookkeeping(new).for_positions = old.for_positions

    def _places_of_shared(self) -> dict[type[ManagedPart], list[tuple[Part, str]]]:
        places: dict[type[ManagedPart], list[tuple[Part, str]]] = {}
        for holder in (part for method in self.methods for part in walk(method)):
            for name, value in vars(holder).items():
                if isinstance(value, ManagedPart) and value.one_per_fit:
                    places.setdefault(type(value), []).append((holder, name))
        return places

    def listeners(self) -> list[Part]:
        """All that get hooks, each once. A method that another merely holds is that one's to call."""
        return [part for parts in self.listeners_by_method().values() for part in parts]

    def listeners_by_method(self) -> dict[Method, list[Part]]:
        seen: set[Part] = set()
        listeners = {}
        for method in self.methods:
            held = [part for part in reversed(walk(method)) if not isinstance(part, Method) and part not in seen]
            seen.update(held)
            for part in held:
                bookkeeping(part).method_name = type(method).__name__
            listeners[method] = [*held, method]
        return listeners

    def check_memory(self, run: Run) -> None:
        """Refuse tables that would take over half of a process's memory, before the system kills it."""
        sizes = run.num_examples, run.num_classes
        needs = {
            method: sum(part.bytes_needed(*sizes) for part in walk(method) if isinstance(part, ManagedPart))
            for method in self.methods
        }
        if sum(needs.values()) > (limit := _memory(run) // 2):
            largest = max(needs, key=needs.__getitem__)
            compact = "Pass top_classes=8 to keep only the likeliest classes, or c"
            raise MemoryError(
                f"For {run.num_examples:,} examples of {run.num_classes:,} classes, {type(largest).__name__} needs "
                f"{needs[largest] / 2**30:,.1f} GiB in each process, and tables may take {limit / 2**30:,.1f}. "
                f"{compact if hasattr(largest, 'top_classes') else 'C'}hoose a method with little state, such as "
                "RobustTrainingCallback or RobustLossCallback."
            )

    def _check(self, run: Run) -> None:
        module = type(run.module).__name__
        for method in self.methods:
            if not run.owns_weights and not method.shardable:
                raise ValueError(
                    f"{type(method).__name__} works on the network's weights. Put its head's callbacks first."
                )
            if run.sharded and not method.shardable:
                raise ValueError(
                    f"{type(method).__name__} works on the network's weights, which this strategy shards. "
                    "Use strategy='ddp', or a callback that needs only logits, such as RobustTrainingCallback."
                )
        if self.first_decider and not run.task.single_label:
            raise ValueError(
                f"{self.first_decider} takes each example to have one class, so it cannot train {module}, whose "
                f"labels are those of a {type(run.task).__name__}. Remove the callback; LabelAuditCallback can stay. "
                "With several tags, MultiLabelNoisyClassifier corrects the noise itself."
            )
        for decision in ("target", "loss"):
            names = [type(method).__name__ for method in self.methods if decision in method.claims()]
            if len(names) > 1:
                raise ValueError(
                    f"{' and '.join(names)} each set the {decision}, and an example has only one. Keep one of "
                    "them; selections and penalties can be added to it freely."
                )
        readers = (type(m).__name__ for m in self.methods if m.needs_features and m is not run.module)
        name = self.first_decider or next(readers, None)
        if name and getattr(run.module, "mixes_inputs", False) is True:
            raise ValueError(
                f"{module} trains on mixtures of examples, so {name} cannot decide about single ones. "
                "Remove the callback, or attach it to NoisyClassifier."
            )


def _takes_positions(method: Method) -> bool:
    if method.takes_positions is not None:
        return method.takes_positions
    return not (method.needs_features or getattr(method, "mixes_inputs", False) or _keeps_examples(method))


def _keeps_examples(part: Part) -> bool:
    """Whether it has a table that is not meant for labels per token or pixel."""
    held = (inner for inner in parts_of(part).values() if not bookkeeping(inner).for_positions)
    return isinstance(part, ExampleTable) or any(map(_keeps_examples, held))


def _memory(run: Run) -> float:
    if run.device.type == "cuda":
        return torch.cuda.get_device_properties(run.device).total_memory
    return memory_limit() // run.processes_on_node
