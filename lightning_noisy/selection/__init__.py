"""Choosing the examples to learn from. Masks keep their shape, so nothing waits for the device."""

from lightning_noisy.selection._curriculum import curriculum_weights, running_quantile, spade_step
from lightning_noisy.selection._mentor import Mentor
from lightning_noisy.selection._mixture import clean_probability, sharpen
from lightning_noisy.selection._small_loss import balancing_weights, forget_rate, label_margin, small_loss

__all__ = ["Mentor", "forget_rate", "running_quantile", "sharpen", "small_loss"]
