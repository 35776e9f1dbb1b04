"""The ``lightning-noisy`` command."""

from lightning_noisy.app.cli._main import main

__all__ = ["main"]
