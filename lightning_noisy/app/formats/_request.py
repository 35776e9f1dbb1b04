"""How the user asks for the data to be read."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Request:
    """The user's choices; see :class:`FileDataModule`."""

    label: str | None = None
    true_label: str | None = None
    #: The column or array of ``"verified"`` labels, and that of ``"reviewed"`` ones.
    checked: Mapping[str, str] = field(default_factory=dict)
    #: Files of a reviewer's decisions.
    corrections: Sequence[str] = ()
    answers: Sequence[str] = ()
    rules: bool = False
    inputs: Sequence[str] = ()
    ignore: Sequence[str] = ()
    label_separator: str | None = None
    positive: str | None = None
    encoding: str | None = None
    encoder: str | None = None
    image_folder: str | os.PathLike[str] | None = None
    image_size: int | None = None
    limit: int | None = None
    #: Where a pretrained encoder runs.
    device: torch.device | None = None
    #: Whether the inputs are those that the encoder reads, and not its features.
    fine_tune: bool = False
    #: Whether every label is a class as it is written, also -1 and no_label, and a tool's copies of one picture are
    #: separate examples.
    literal: bool = False
    #: Whether codes are told from numbers, inputs that give the labels away are left out, and the inputs may show -1 to
    #: be a class.
    inspect_values: bool = True
    #: How many processes share this machine's memory.
    processes: int = 1

    @property
    def truths(self) -> dict[str, str]:
        """By flag, the column, field or folder of each set of true labels that was asked for."""
        return ({"true-label": self.true_label} if self.true_label else {}) | dict(self.checked)
