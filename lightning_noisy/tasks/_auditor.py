"""The base of what gathers a kind of label's audit during a fit."""

from collections.abc import Sequence
from typing import Any, ClassVar

from lightning_noisy.audit import Audit
from lightning_noisy.core import Part, Step

#: By their keys.
AUDITORS: dict[str, type["Auditor"]] = {}


class Auditor(Part):
    """What a task's ``auditor()`` returns, and ``LabelAuditCallback`` feeds. Its constructor needs no arguments."""

    #: Its key in checkpoints, by default its name. A callback that reads one with no fit finds the class by it.
    key: ClassVar[str] = ""
    depends_on_labels = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.key or "key" in vars(cls):
            cls.key = cls.key or cls.__name__
            AUDITORS[cls.key] = cls

    def record(self, step: Step) -> None:
        """Note a batch."""
        raise NotImplementedError

    def update(self) -> None:
        """After each epoch."""

    def result(self, class_names: Sequence[str] | None = None) -> Audit | None:
        """The audit so far, or ``None`` if it is too early."""
        raise NotImplementedError
