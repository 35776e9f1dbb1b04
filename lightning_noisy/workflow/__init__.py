"""The main job as functions: from a file to a run folder, and from that to predictions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_noisy.workflow._label import label
    from lightning_noisy.workflow._model_file import Model, load
    from lightning_noisy.workflow._results import Result
    from lightning_noisy.workflow._run import run
    from lightning_noisy.workflow._settings import Settings

__all__ = ["Model", "Result", "Settings", "label", "load", "run"]
# Each name is imported when it is first used, so that the command can answer before torch has loaded.
_HOMES = {"Result": "._results", "Settings": "._settings", "label": "._label", "run": "._run"}
_HOMES |= dict.fromkeys(("Model", "load"), "._model_file")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)
