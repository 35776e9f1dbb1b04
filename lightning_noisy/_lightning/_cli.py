"""LightningCLI, as a run and ``fit --config`` use it."""

import warnings
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule

if TYPE_CHECKING:
    from lightning.pytorch.cli import LightningCLI


def lightning_cli(args: Any, run: bool = True) -> "LightningCLI":
    """LightningCLI for any module, data module and callback. Modules take their optimiser as an argument."""
    from lightning.pytorch.cli import LightningCLI

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        return LightningCLI(
            LightningModule,
            subclass_mode_model=True,
            auto_configure_optimizers=False,
            save_config_kwargs={"overwrite": True},
            args=args,
            run=run,
        )
