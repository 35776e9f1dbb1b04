"""A run on examples that each have one class, or several labels."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._files import write_csv
from lightning_noisy.app.datasets import FileDataModule, Forward, Rows, preprocess, read_unlabelled
from lightning_noisy.app.formats import Inputs, Request, chunks, listed
from lightning_noisy.app.recipes import METHODS, PLAIN, Recipe, spec
from lightning_noisy.app.run._footprint import check_step_fits
from lightning_noisy.app.run._kind import Kind, Say, Score
from lightning_noisy.app.run._rare_class import rare_class_scores
from lightning_noisy.app.run._reviewed import beside_true_labels
from lightning_noisy.app.run._settings import Settings, absolute, reading_arguments, refuse_options
from lightning_noisy.app.run._whole_audit import WholeAudit, WholeClassAudit, WholeMultiLabelAudit
from lightning_noisy.audit import with_accuracy
from lightning_noisy.tasks import MulticlassTask, MultiLabelTask

_HEADER = ("index", "id", "predicted_label", "confidence")
_NOT_ESTIMATED = (
    "With several labels in a cell, --method {} takes them all to be right, so the noise was not estimated and nothing "
    "is flagged. Use --method auto for that."
)
_UNCORRECTED = replace(METHODS["multi-label"], arguments={"positive_rate": 0.0, "negative_rate": 0.0})


class _RowLabels(Kind):
    """What is common to the kinds that :class:`FileDataModule` reads: each example is one row of inputs."""

    data_module = FileDataModule
    data: FileDataModule

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        name = settings.data if isinstance(settings.data, str | Path) else "DataFrame"
        reason = f"is for tagged sentences or masks, and {name} has a label for each example"
        refuse_options(settings, ("background", "missing_rate"), reason)

    @classmethod
    def data_arguments(cls, settings: Settings) -> dict[str, Any]:
        answers = [absolute(name) if Path(name).expanduser().is_file() else name for name in settings.answers or ()]
        return reading_arguments(settings) | {
            **{name: getattr(settings, name) for name in ("ignore", "label_separator", "positive", "rules")},
            "answers": answers or ["auto"],
            "image_size": settings.image_size or (224 if settings.pretrained else None),
            "image_folder": settings.image_folder and absolute(settings.image_folder),
            "num_workers": settings.workers,
            "keep_given_labels": True,
        }

    def recipe(self, method: str, settings: Settings, may_blend: bool) -> Recipe:
        recipe = self._recipe(method, settings)
        shape = self.data.preprocessing["shape"]
        # The classical models need features, and labels of every class to be weighed by.
        if may_blend and method == "auto" and settings.model is None and len(shape) == 1 and not settings.positive:
            # Robust training ends at about its best, and a few noisy labels would choose a worse epoch by chance.
            keeps_best_epoch = recipe.keeps_best_epoch and not self.data.task.single_label
            recipe = replace(recipe, blends=True, keeps_best_epoch=keeps_best_epoch)
        return replace(recipe, network=_network(settings, shape, len(self.data.class_names), recipe.blends))

    def check_step_fits(self, module: nn.Module) -> None:
        check_step_fits(module, self.data)

    def predict(self, forward: Forward, rows: Rows) -> Tensor:
        return _logits(forward, rows.inputs, self.data.preprocessing)

    def scores(self, predictions: Tensor, rows: Rows) -> dict[str, Score]:
        # A class that training never saw counts as a miss.
        figures = self.data.task.summarise(self.data.task.predict(predictions)[0], rows.labels)
        headline = next(iter(figures))
        captions = {headline: "micro-F1" if headline == "f1" else headline}
        return {metric: Score(value, captions.get(metric, "")) for metric, value in figures.items()}

    def count_mistakes(self, audit: Any) -> tuple[Tensor, Tensor]:
        truth = self.data.source.true_labels
        known = (truth != NO_LABEL) & (audit.labels != NO_LABEL)
        return known, known & (truth != audit.labels)

    @classmethod
    def write_predictions(
        cls, forward: Forward, model: Mapping[str, Any], data: Any, out: Path, request: Request, say: Say
    ) -> Path:
        out = out / "predictions.csv" if out.is_dir() else out
        if out.is_file():
            with out.open("rb") as file:
                if file.readline(100).strip() not in (b"", ",".join(_HEADER).encode()):
                    raise ValueError(f"{out} exists and is not a file of predictions. Choose another --out.")
        inputs, ids, notes = read_unlabelled(data, model["preprocessing"]["features"], request)
        say("\n".join(notes))
        names = model["class_names"]
        task = MultiLabelTask(len(names)) if model["multi_label"] else MulticlassTask()
        predicted, confidence = task.predict(_logits(forward, inputs, model["preprocessing"]))
        chosen = [[names[number] for number in numbers] for numbers in task.classes_of(predicted)]
        columns = range(len(chosen)), ids or range(len(chosen)), map(";".join, chosen), confidence.tolist()
        write_csv(out, [dict(zip(_HEADER, columns, strict=True))], confidence="{:.4f}")
        counts = Counter(name for labels in chosen for name in labels)
        say(f"Labelled {len(chosen):,} rows: {listed(f'{name} {count:,}' for name, count in counts.most_common())}.")
        return out

    def _recipe(self, method: str, settings: Settings) -> Recipe:
        """Without its network."""
        raise NotImplementedError


class OneClass(_RowLabels):
    has_charts = True

    def data_callbacks(self) -> list[dict[str, Any]]:
        return [spec("data.TrustCorrections")] if self.data.is_reviewed else []

    def audit_callback(self) -> WholeAudit:
        return WholeClassAudit(self.data)

    def scores(self, predictions: Tensor, rows: Rows) -> dict[str, Score]:
        return super().scores(predictions, rows) | rare_class_scores(predictions, rows.labels, self.data.source)

    def hits(self, predictions: Tensor, rows: Rows) -> Tensor:
        return (self.data.task.predict(predictions)[0] == rows.labels)[rows.labelled]

    def complete_audit(self, audit: Any, method: str, predictions: Mapping[str, Any]) -> Any:
        if self.data.source.validation is None:
            # Against the labels as given, since a corrected label would be a guess that has seen the answer.
            predicted = self.data.task.predict(predictions["validation"])[0]
            measured = with_accuracy(replace(audit, labels=self.data.given_labels), self.data.split.held_out, predicted)
            audit = replace(measured, labels=audit.labels)
        return beside_true_labels(audit, self.data.source.true_labels)

    def _recipe(self, method: str, settings: Settings) -> Recipe:
        data, recipe = self.data, METHODS[method]
        if method == "multi-label":
            raise ValueError(
                "--method multi-label needs several labels in a cell. Name what joins them: --label-separator."
            )
        if method == "binary" and len(data.class_names) != 2:
            raise ValueError(
                f"--method binary needs two classes, and this data has {len(data.class_names):,}. Use auto."
            )
        if method in ("auto", "binary") and settings.positive:
            return replace(METHODS["binary"], arguments={"noise": "positive-unlabelled"})
        if method == "auto" and data.source.annotations is not None:
            # The held-out rows have the majority's labels, which would choose an epoch that copies its mistakes.
            return Recipe(callback=spec("CrowdCallback", rules=data.rules), keeps_best_epoch=False)
        if not data.is_reviewed or recipe.monitor != "val_accuracy":
            return recipe
        if method == "auto" and data.keep_given_labels:
            # The given labels of the held-out rows would choose an epoch from before the checked ones were learned.
            return replace(recipe, keeps_best_epoch=False)
        return replace(recipe, monitor="val_reviewed_accuracy")


class SeveralLabels(_RowLabels):
    _RECIPES: ClassVar[dict[str, Recipe]] = {
        "auto": METHODS["multi-label"],
        "multi-label": METHODS["multi-label"],
        "ce": replace(_UNCORRECTED, keeps_best_epoch=False),
        "early-stopping": _UNCORRECTED,
    }

    def audit_callback(self) -> WholeAudit:
        return WholeMultiLabelAudit(self.data)

    def complete_audit(self, audit: Any, method: str, predictions: Mapping[str, Any]) -> Any:
        if method in PLAIN:
            audit = replace(audit, caveat=_NOT_ESTIMATED.format(method))
        return beside_true_labels(audit, self.data.source.true_labels)

    def _recipe(self, method: str, settings: Settings) -> Recipe:
        if method not in self._RECIPES:
            raise ValueError(
                f"--method {method} needs one label per row, and this data has several. Use auto, or pass "
                "--label-separator none to take each whole cell as a class."
            )
        return self._RECIPES[method]


def _network(settings: Settings, shape: list[int], num_classes: int, blends: bool) -> dict[str, Any]:
    # Below 16 pixels three poolings leave nothing to convolve.
    name = settings.model or ("cnn" if len(shape) == 3 and min(shape[1:]) >= 16 else "mlp")
    if name == "mlp":
        path = "networks.BlendedMLP" if blends else "networks.MLP"
        return spec(path, in_features=math.prod(shape), num_classes=num_classes, hidden=256)
    if len(shape) != 3:
        raise ValueError(f"--model {name} needs pictures, but each input is {shape[0]} numbers. Use --model mlp.")
    if name == "cnn":
        return spec("networks.SmallCNN", channels=shape[0], num_classes=num_classes, width=24)
    if shape[0] not in (1, 3):
        raise ValueError(f"--model {name} needs grey or RGB pictures, and these have {shape[0]} channels. Use cnn.")
    return spec("networks.TorchvisionNetwork", name=name, num_classes=num_classes, pretrained=settings.pretrained)


def _logits(forward: Forward, inputs: Inputs, preprocessing: Mapping[str, Any]) -> Tensor:
    """For inputs that have not been standardised yet."""
    is_table = len(inputs.shape) == 2 and preprocessing["mean"] is not None
    return torch.cat([forward(preprocess(batch, preprocessing)) for batch in chunks(inputs, 1024 if is_table else 64)])
