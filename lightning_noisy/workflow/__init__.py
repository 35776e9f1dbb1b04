"""The main job as functions: from a file to a run folder, and from that to predictions."""

from lightning_noisy.workflow._label import label
from lightning_noisy.workflow._results import Result
from lightning_noisy.workflow._run import run
from lightning_noisy.workflow._settings import Settings

__all__ = ["Result", "Settings", "label", "run"]
