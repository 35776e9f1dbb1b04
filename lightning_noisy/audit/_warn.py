"""Warnings that point at the user's own line, however deep in the package they arise."""

import sys
import warnings
from traceback import walk_stack


def warn(message: str) -> None:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    outside = (level for level, name in enumerate(modules, 1) if name.partition(".")[0] != "lightning_noisy")
    warnings.warn(message, stacklevel=next(outside, 2))
