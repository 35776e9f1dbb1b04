"""A run on tagged sentences, or on pictures with masks."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.datasets import CAPTIONS, Forward, PositionDataModule, Rows, find_folder, predict_positions
from lightning_noisy.app.formats import Request, check_readable, is_frame
from lightning_noisy.app.recipes import METHODS, Recipe, spec
from lightning_noisy.app.run._footprint import check_position_step_fits
from lightning_noisy.app.run._kind import Kind, Say, Score
from lightning_noisy.app.run._position_predictions import draw_masks, tag_sentences
from lightning_noisy.app.run._reviewed import with_position_review
from lightning_noisy.app.run._settings import Settings, reading_arguments, refuse_options, with_defaults
from lightning_noisy.app.run._whole_audit import WholeAudit, WholePositionAudit

_TWO_NETWORKS = ("co-teaching", "co-teaching-plus", "decoupling", "jocor")
_LOSSES = ("soft-bootstrap", "hard-bootstrap", "label-smoothing", "mae", "gce", "sce", "nce-rce")
OFFERED = ("auto", "ce", "early-stopping", *_TWO_NETWORKS, "self-paced", *_LOSSES, "forward", "backward", "reweighting")
_FOR_CLASSES = ["answers", "rules", "ignore", "image_folder", "label_separator", "positive", "pretrained", "model"]
_FOR_CLASSES += ["fine_tune", "workers"]
# A small dataset gets up to _MOST_STRETCH times the usual epochs, to make about as many steps as the benchmarks take.
_USUAL_STEPS, _MOST_STRETCH = 800, 5
_NOISY_VALIDATION = (
    "The validation labels are as noisy as the rest, and favour a model that copies their mistakes. To compare the "
    "methods, add a test split with true labels."
)


class _PositionLabels(Kind):
    """What is common to the kinds that :class:`PositionDataModule` reads. Their defaults are the benchmarks'."""

    data_module = PositionDataModule
    data: PositionDataModule
    #: What the data is called in messages.
    title: ClassVar[str]
    usual_epochs: ClassVar[int]

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        refuse_options(settings, _FOR_CLASSES, f"does not apply to {cls.title}, which {settings.data} holds")
        if settings.method not in OFFERED:
            raise ValueError(
                f"--method {settings.method} cannot train on {cls.title}. Use one of: {', '.join(OFFERED)}."
            )
        if settings.missing_rate is not None and settings.method != "auto":
            raise ValueError(f"--missing-rate is for --method auto, not {settings.method}. Leave one of them out.")

    @classmethod
    def data_arguments(cls, settings: Settings) -> dict[str, Any]:
        return reading_arguments(settings) | {"background": settings.background}

    def complete_settings(self, settings: Settings) -> Settings:
        if settings.missing_rate is not None and self.data.background is None:
            raise ValueError("--missing-rate needs the class of what is not marked. Name it with --background.")
        steps = math.ceil(len(self.data.source.index) / settings.batch_size)
        epochs = min(max(self.usual_epochs, _USUAL_STEPS // steps), _MOST_STRETCH * self.usual_epochs)
        return with_defaults(settings, {"epochs": epochs})

    @property
    def metric(self) -> str:
        return self.data.metric

    def recipe(self, method: str, settings: Settings, may_blend: bool) -> Recipe:
        recipe = replace(METHODS[method], network=self._network(), monitor=f"val_{self.metric}")
        if method == "auto":
            # Noisy validation labels would choose an epoch that leaves unmarked what they leave unmarked.
            known = {"background": self.data.background, "missing_rate": settings.missing_rate}
            return replace(recipe, callback=spec("RobustTrainingCallback", **known), keeps_best_epoch=False)
        if method in _LOSSES:
            # With no warm-up, a robust loss learns only the background.
            callback = copy.deepcopy(recipe.callback or {})
            callback["init_args"]["warmup_epochs"] = math.ceil(((settings.epochs or 1) - 1) / 6)
            return replace(recipe, callback=callback)
        return recipe

    def data_callbacks(self) -> list[dict[str, Any]]:
        return [spec("data.PositionDataCallback")]

    def audit_callback(self) -> WholeAudit:
        return WholePositionAudit(class_names=self.data.class_names, background=self.data.background)

    def check_step_fits(self, module: nn.Module) -> None:
        check_position_step_fits(module, self.data)

    def predict(self, forward: Forward, rows: Rows) -> list[Tensor]:
        return predict_positions(forward, rows.inputs)

    def scores(self, predictions: list[Tensor], rows: Rows) -> dict[str, Score]:
        return {self.metric: Score(self.data.score(predictions, rows.labels), CAPTIONS[self.metric])}

    def count_mistakes(self, audit: Any) -> tuple[Tensor, Tensor]:
        source: Any = self.data.source
        known, wrong = torch.zeros(2, len(source.index), dtype=torch.long)
        for row, (truth, given) in enumerate(zip(source.true_labels, self.data.given_labels, strict=True)):
            # An example that a file of corrections has decided is never flagged, so it is not scored.
            if source.review is None or not source.review.corrected[row]:
                has_both = (truth != NO_LABEL) & (given != NO_LABEL)
                known[row], wrong[row] = has_both.sum(), (has_both & (truth != given)).sum()
        return known, wrong

    def complete_audit(self, audit: Any, method: str, predictions: Mapping[str, Any]) -> Any:
        return audit if self.data.source.review is None else with_position_review(audit, self.data.source.review)

    def cautions(self, method: str, has_baselines: bool) -> list[str]:
        return [_NOISY_VALIDATION] if has_baselines and self.data.source.test is None else []

    def _network(self) -> dict[str, Any]:
        raise NotImplementedError


class Sentences(_PositionLabels):
    title = "tagged sentences"
    usual_epochs = 12
    defaults: ClassVar = {"batch_size": 16, "lr": 2e-3}

    @classmethod
    def write_predictions(
        cls, forward: Forward, model: Mapping[str, Any], data: Any, out: Path, request: Request, say: Say
    ) -> Path:
        _check_new_data(data, cls.title, {"image-folder": request.image_folder})
        return tag_sentences(forward, model, data, out, request, say)

    def _network(self) -> dict[str, Any]:
        data = self.data
        sizes = {"in_features": data.validation.inputs[0].shape[1], "num_classes": len(data.class_names)}
        return spec("networks.Tagger", **sizes, buckets=data.preprocessing.get("buckets", 0))


class Masks(_PositionLabels):
    title = "pictures with masks"
    usual_epochs = 20
    defaults: ClassVar = {"batch_size": 8, "lr": 3e-3}
    predictions_folder = "predictions"

    @classmethod
    def data_arguments(cls, settings: Settings) -> dict[str, Any]:
        arguments = super().data_arguments(settings)
        for name in ("label", "true_label", "verified", "reviewed"):
            if arguments[name] and (folder := find_folder(Path(arguments["path"]), arguments[name])):
                arguments[name] = str(folder.absolute())
        return arguments

    @classmethod
    def write_predictions(
        cls, forward: Forward, model: Mapping[str, Any], data: Any, out: Path, request: Request, say: Say
    ) -> Path:
        options = {"image-folder": request.image_folder, "input": request.inputs, "encoding": request.encoding}
        _check_new_data(data, cls.title, options)
        say(draw_masks(forward, model, data, out))
        return out

    def _network(self) -> dict[str, Any]:
        return spec("networks.UNet", channels=3, num_classes=len(self.data.class_names))


def _check_new_data(data: Any, kind: str, refused_options: Mapping[str, Any]) -> None:
    if flags := [flag for flag, value in refused_options.items() if value]:
        raise ValueError(f"--{flags[0]} does not apply to a model of {kind}. Leave it out.")
    if is_frame(data):
        raise TypeError(f"A model of {kind} reads a file or a folder, and no DataFrame. Save it, and give its path.")
    check_readable(data)
