"""What callbacks and modules have in common."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_noisy._checks import check_count, check_rate
from lightning_noisy.audit import read_checks
from lightning_noisy.core._bookkeeping import bookkeeping
from lightning_noisy.core._part import Part
from lightning_noisy.core._phases import Phase
from lightning_noisy.core._run import Run
from lightning_noisy.core._step import Step
from lightning_noisy.core._tables import ExampleTable
from lightning_noisy.core._tree import walk

DECISIONS = ("target", "loss", "weight", "penalty")


class Method(Part):
    """A callback or a module: a :class:`Part` that may also have phases, and say what it needs."""

    #: The phase in progress, for a method whose :meth:`plan` gives any.
    phase: Phase = Phase("")
    #: Whether steps carry ``features``: ``True`` for the input of the linear layer that gives the logits, or the name
    #: of a submodule for its output.
    needs_features: bool | str = False
    #: Whether it can take each (example, tag) pair of a user's multi-label module as a row with two classes.
    takes_tags = False
    #: Whether it can take each token or pixel as a row. By default it can, unless it needs features or mixes inputs,
    #: or keeps an ``ExampleTable`` outside a part that is ``only_for("examples")`` or ``only_for("positions")``.
    takes_positions: bool | None = None

    def plan(self, run: Run) -> Sequence[Phase]:
        """Return the phases. Called whenever training starts or resumes, so change no saved state here."""
        return ()

    def begin_phase(self, run: Run) -> None:
        """When ``self.phase`` has just begun."""

    def finish_loss(self, step: Step, loss: Tensor) -> Tensor:
        """Return the loss to train on, given the reduced objective. For terms that are not one per valid example."""
        return loss

    def before_save(self) -> None:
        """Just before the state is read for a checkpoint. Only some ranks may call it, so use no collective."""

    def share_checked(self, verified: Any, reviewed: Any, class_names: Sequence[str] | None = None) -> None:
        """Give checked labels to every method of the fit, as ``run.checked``. Call it by the end of ``setup_run``."""
        options = bookkeeping(self).options
        options.verified = read_checks(verified, "verified")
        options.reviewed = read_checks(reviewed, "reviewed")
        options.class_names = class_names

    def share_missing(self, background: int | str | None, missing_rate: Any = None) -> None:
        """Tell every method of the fit which class unmarked tokens or pixels have, and how often that is wrong."""
        if not isinstance(background, str | None):
            background = check_count(background, "background", 0)
        if missing_rate is not None:
            rates = missing_rate.tolist() if hasattr(missing_rate, "tolist") else missing_rate
            rates = rates if isinstance(rates, list | tuple) else [rates]
            missing_rate = tuple(check_rate(rate, "missing_rate") for rate in rates)
        options = bookkeeping(self).options
        options.background = background
        options.missing_rate = missing_rate

    def claims(self) -> set[str]:
        """Which of ``"target"`` and ``"loss"`` this method sets; only one method may set each."""
        return set()

    @property
    def needs_ids(self) -> bool:
        """Whether the loader must identify its examples."""
        return any(isinstance(part, ExampleTable) for part in walk(self))

    @property
    def shardable(self) -> bool:
        """Whether it works when each rank holds only a part of the weights."""
        return True

    @property
    def changes_training(self) -> bool:
        """Whether training with it differs from plain training, so that the engine should watch for lost classes."""
        return bool(decisions_of(self))


class ObjectiveMethod(Method):
    """A method that makes any of the four decisions about an example."""

    #: Whether the loss is divided by the summed weights (a selection) or by the number of examples.
    normalise_weights = True

    def target(self, step: Step) -> Tensor | None:
        """Class numbers ``[B]`` or probabilities ``[B, C]`` to train on instead of the labels."""
        return None

    def loss(self, step: Step, target: Tensor) -> Tensor | None:
        """``[B]`` losses against ``target``, which carries the module's own label smoothing."""
        return None

    def weight(self, step: Step) -> Tensor | None:
        """A ``[B]`` mask or weights. ``step.losses`` holds the losses that they will multiply."""
        return None

    def penalty(self, step: Step) -> Tensor | None:
        """``[B]`` terms whose mean is added, unweighted."""
        return None

    def add_penalty_gradient(self, step: Step, gradient: Tensor) -> None:
        """Optional, for speed: add each row's gradient of :meth:`penalty` by its logits to ``[B, C]``, in place.

        It may then be called instead of :meth:`penalty`, unless a subclass overrides that one alone.
        """
        raise NotImplementedError

    def claims(self) -> set[str]:
        return decisions_of(self) & {"target", "loss"}


def decisions_of(method: Method) -> set[str]:
    """Which of the four decisions it overrides."""
    if not isinstance(method, ObjectiveMethod):
        return set()
    return {name for name in DECISIONS if getattr(type(method), name) is not getattr(ObjectiveMethod, name)}


def overrides(part: Part, hook: str) -> bool:
    """Whether the hook does anything. Those that do not are never called within a step."""
    return getattr(getattr(part, hook), "__func__", None) is not getattr(Method, hook)
