"""What a fit on tagged sentences or masks needs besides their batches."""

from typing import Any

import torch
from torch import Tensor

from lightning_noisy import ObjectiveCallback, RobustTrainingCallback, Run, Step
from lightning_noisy.app.datasets._position_module import PositionDataModule
from lightning_noisy.app.datasets._position_scores import predict_positions
from lightning_noisy.app.datasets._source import labelled_rows


class PositionDataCallback(ObjectiveCallback):
    """Completes a fit on a :class:`PositionDataModule`.

    - The held-out examples join the training batches with no weight, so that an audit covers every example and its
      rows are those of the file.
    - A :class:`RobustTrainingCallback` sees the given labels, and gets the checked ones as ``verified`` and
      ``reviewed``. Any other method trains on the checked ones in their place.
    - For sentences it logs ``val_entity_f1``, or ``val_word_f1`` if the background is not the tag ``O``.
    """

    needs_ids = takes_positions = True

    def setup_run(self, run: Run) -> None:
        data = getattr(run.trainer, "datamodule", None)
        if not isinstance(data, PositionDataModule):
            raise ValueError("PositionDataCallback needs a fit with datamodule=PositionDataModule(...). Or remove it.")
        self._data = data
        data.includes_held_out = True
        data.shows_given_labels = any(isinstance(other, RobustTrainingCallback) for other in run.trainer.callbacks)
        verified, reviewed = dict[int, Tensor](), dict[int, Tensor]()
        if (review := data.source.review) is not None:
            for row in labelled_rows(review.truth).nonzero()[:, 0].tolist():
                # Only the given labels of a random sample can measure the noise.
                (verified if review.verified[row] and data.shows_given_labels else reviewed)[row] = review.truth[row]
        self.share_checked(verified or None, reviewed or None, data.class_names)

    def begin_training(self, run: Run) -> None:
        self._weights = torch.ones(len(self._data.source.index), device=run.device)
        self._weights[self._data.split.held_out] = 0

    def weight(self, step: Step) -> Tensor:
        assert step.positions is not None and step.positions.ids is not None
        return step.positions.spread(self._weights[step.positions.ids])

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        data, precision = trainer.datamodule, trainer.precision_plugin
        if not data.metric.endswith("_f1"):
            return

        def forward(batch: Tensor) -> Tensor:
            with precision.forward_context():
                return pl_module(precision.convert_input(batch.to(pl_module.device)))

        # Every rank scores all of them, since an F1 is no mean over examples.
        score = data.score(predict_positions(forward, data.validation.inputs), data.validation.labels)
        pl_module.log(f"val_{data.metric}", score, sync_dist=True)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._data.includes_held_out = self._data.shows_given_labels = False
