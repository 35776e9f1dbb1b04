"""What runs methods through a fit, in any training loop. It does not import Lightning."""

from lightning_noisy.core._batches import Unpack
from lightning_noisy.core._ids import IdSource
from lightning_noisy.core._method import Method
from lightning_noisy.core._part import Part, saved
from lightning_noisy.core._phases import Phase
from lightning_noisy.core._positions import Positions
from lightning_noisy.core._run import Run
from lightning_noisy.core._step import BaseLoss, Step
from lightning_noisy.core._tables import ExampleParameter, ExampleTable, Summary, Tally
from lightning_noisy.core._task import Task

__all__ = [
    "BaseLoss",
    "ExampleParameter",
    "ExampleTable",
    "IdSource",
    "Method",
    "Part",
    "Phase",
    "Positions",
    "Run",
    "Step",
    "Summary",
    "Tally",
    "Task",
    "Unpack",
    "saved",
]
