"""What a run does differently for one kind of label. The pipeline asks this object, and tests no kind itself."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from lightning_noisy.app.datasets import Forward, Rows, SourceDataModule
from lightning_noisy.app.formats import Request
from lightning_noisy.app.recipes import Recipe
from lightning_noisy.app.run._settings import Settings
from lightning_noisy.app.run._whole_audit import WholeAudit

Say = Callable[[str], object]


class Score(NamedTuple):
    """A figure for ``metrics.json``. With a caption it is printed too: for the method, and perhaps its baselines."""

    value: float
    caption: str = ""
    shown_for_baselines: bool = True


class Kind:
    """A kind of label, bound to the data of one run. The class methods are for use before any data is read.

    Attributes:
        data: The data module.
        arguments: Those that it was made with, for ``config.yaml``.
    """

    data_module: ClassVar[type[SourceDataModule]]
    #: Of ``epochs``, ``batch_size`` and ``lr``, where they differ from those of :class:`Settings`.
    defaults: ClassVar[Mapping[str, float]] = {}
    #: Whether the report charts the validation accuracy, and tests the method against early stopping.
    has_charts: ClassVar[bool] = False

    def __init__(self, data: Any, arguments: dict[str, Any]) -> None:
        self.data = data
        self.arguments = arguments

    # Reading

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        """Refuse the options that do not apply."""
        raise NotImplementedError

    @classmethod
    def data_arguments(cls, settings: Settings) -> dict[str, Any]:
        """Those of :attr:`data_module`, with paths that hold from any working folder."""
        raise NotImplementedError

    # Training

    def complete_settings(self, settings: Settings) -> Settings:
        """Fill in the defaults that depend on the data, and refuse options that the data rules out."""
        return settings

    @property
    def metric(self) -> str:
        """The validation score on the progress bar, which is logged with ``val_`` before it."""
        return "accuracy"

    def recipe(self, method: str, settings: Settings, may_blend: bool) -> Recipe:
        """What a method's name means for this data, with the network to train."""
        raise NotImplementedError

    def data_callbacks(self) -> list[dict[str, Any]]:
        """Those that every fit on this data needs, as LightningCLI writes them."""
        return []

    def check_step_fits(self, module: nn.Module) -> None:
        """Refuse a fit that would run out of memory."""

    def audit_callback(self) -> WholeAudit:
        raise NotImplementedError

    # Results

    def predict(self, forward: Forward, rows: Rows) -> Any:
        """The predictions for the validation or test rows, in any form that this object's other methods take."""
        raise NotImplementedError

    def scores(self, predictions: Any, rows: Rows) -> dict[str, Score]:
        """By its name in ``metrics.json``, each score of the predictions."""
        raise NotImplementedError

    def hits(self, predictions: Any, rows: Rows) -> Tensor:
        """With :attr:`has_charts`: for each labelled row, whether it was predicted rightly."""
        raise NotImplementedError

    def count_mistakes(self, audit: Any) -> tuple[Tensor, Tensor]:
        """For each of the audit's flags: how many of its labels have a true label, and how many of those are wrong."""
        raise NotImplementedError

    def complete_audit(self, audit: Any, method: str, predictions: Mapping[str, Any]) -> Any:
        """The audit with what the model's ``predictions`` for each part, and any true labels, add to it."""
        return audit

    def cautions(self, method: str, has_baselines: bool) -> list[str]:
        """Paragraphs for both the summary and the report."""
        return []

    # Labelling new data

    #: Where in a run's folder the predictions go, if they are more than one file.
    predictions_folder: ClassVar[str] = ""

    @classmethod
    def write_predictions(
        cls, forward: Forward, model: Mapping[str, Any], data: Any, out: Path, request: Request, say: Say
    ) -> Path:
        """Read new ``data`` as ``model``, the entries of ``model.ckpt``, describes. Returns what was written."""
        raise NotImplementedError
