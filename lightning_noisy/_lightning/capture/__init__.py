"""Finding the classification loss of a user's unchanged ``training_step``, and putting the objective in its place."""

from lightning_noisy._lightning.capture._capture import LossCapture
from lightning_noisy._lightning.capture._outputs import OutputReader, Reading

__all__ = ["LossCapture", "OutputReader", "Reading"]
