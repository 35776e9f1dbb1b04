"""LightningCLI, as a run and ``fit --config`` use it."""

import warnings
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_noisy._files import check_archive

if TYPE_CHECKING:
    from lightning.pytorch.cli import LightningCLI


class _VerifiedCheckpoints(TorchCheckpointIO):
    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        check_archive(path)
        return super().load_checkpoint(path, *args, **kwargs)


def lightning_cli(args: Any, run: bool = True) -> "LightningCLI":
    """LightningCLI for any module, data module and callback. Modules take their optimiser as an argument."""
    from lightning.pytorch.cli import LightningCLI

    class Verifying(LightningCLI):
        def after_instantiate_classes(self) -> None:
            if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
                self.trainer.strategy.checkpoint_io = _VerifiedCheckpoints()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        return Verifying(
            LightningModule,
            subclass_mode_model=True,
            auto_configure_optimizers=False,
            save_config_kwargs={"overwrite": True},
            args=args,
            run=run,
        )
