"""Stored data of every earlier format, converted once as it is loaded."""

from lightning_noisy._migrations._state import STATE_FORMAT, convert_state

__all__ = ["STATE_FORMAT", "convert_state"]
