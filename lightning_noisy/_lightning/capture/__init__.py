"""Finding the classification loss of a user's unchanged ``training_step``, and putting the objective in its place."""

from lightning_noisy._lightning.capture._capture import LossCapture

__all__ = ["LossCapture"]
