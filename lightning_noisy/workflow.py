"""The main job as functions: from a file to a run folder, and from that to predictions."""

from lightning_noisy.app.run import Model, Result, Settings, label, load, run

__all__ = ["Model", "Result", "Settings", "label", "load", "run"]
