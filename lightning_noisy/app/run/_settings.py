"""What a run is asked to do."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_noisy._checks import check_choice, check_count, check_range, check_rate
from lightning_noisy.app.datasets import DEMOS, as_list
from lightning_noisy.app.formats import is_frame
from lightning_noisy.app.recipes import DEMO_EPOCHS, EPOCHS, METHODS

PathLike = str | os.PathLike[str]


class _UnsetInt(int):
    """A default value. It acts as that number, and tells :func:`with_defaults` that the user did not give it."""


class _UnsetFloat(float):
    """The same for a float."""


def is_unset(value: object) -> bool:
    return isinstance(value, _UnsetInt | _UnsetFloat)


def as_path(value: Any, name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        frame = " or a pandas DataFrame" if name == "data" else ""
        raise TypeError(f"{name} must be a path{frame}, got {type(value).__name__}.")
    return Path(value).expanduser()


def absolute(path: PathLike) -> str:
    return str(Path(path).expanduser().absolute())


def is_file_or_folder(data: Any) -> bool:
    """Whether a run's ``data`` is a path, and not a DataFrame or the name of a demo."""
    return not (is_frame(data) or _is_demo(data))


def _is_demo(data: Any) -> bool:
    return isinstance(data, str) and data in DEMOS


@dataclass
class Settings:
    """The options of ``lightning-noisy run``, each under its flag's name (``inputs`` is ``--input``).

    Args:
        data: A folder of class folders; a table of picture paths, texts or numbers, as a file or a pandas DataFrame;
            an ``.npz``; or a demo, ``"digits"`` or ``"confused-digits"``. Or tagged sentences, or a folder of pictures
            with masks. With those, and with ``fine_tune``, ``epochs``, ``batch_size`` and ``lr`` have defaults of their
            own, unless they are given.
        out: The folder for the results. The same run resumes there.
    """

    data: PathLike | Any
    out: PathLike
    _: KW_ONLY
    corrections: PathLike | Sequence[PathLike] | None = None
    label: str | None = None
    true_label: str | None = None
    verified: str | None = None
    reviewed: str | None = None
    answers: list[str] | None = None
    rules: bool = False
    inputs: list[str] | None = None
    ignore: list[str] | None = None
    encoding: str | None = None
    image_folder: PathLike | None = None
    label_separator: str | None = None
    positive: str | None = None
    background: str | None = None
    missing_rate: float | None = None
    image_size: int | None = None
    limit: int | None = None
    method: str = "auto"
    model: str | None = None
    pretrained: bool = False
    encoder: str | None = None
    epochs: int | None = None
    batch_size: int = _UnsetInt(128)
    lr: float = _UnsetFloat(1e-3)
    seed: int = 0
    accelerator: str = "auto"
    devices: int | str = 1
    precision: str = "32-true"
    baseline: bool = True
    fine_tune: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        self._normalise_types()
        if self.epochs is None:
            self.epochs = _UnsetInt(DEMO_EPOCHS if _is_demo(self.data) else EPOCHS)
        self.epochs = self.epochs if is_unset(self.epochs) else check_count(self.epochs, "--epochs")
        check_range(self.seed, "--seed", 0, 2**32 - 1)
        self.seed = check_count(self.seed, "--seed", 0)
        self.batch_size = self.batch_size if is_unset(self.batch_size) else check_count(self.batch_size, "batch_size")
        self.lr = self.lr if is_unset(self.lr) else check_range(self.lr, "--lr", 1e-12, 1e3)
        self.missing_rate = None if self.missing_rate is None else check_rate(self.missing_rate, "--missing-rate")
        self.workers = None if self.workers is None else check_count(self.workers, "--workers", 0)
        check_choice(self.method, "--method", tuple(METHODS))
        self._check_model()

    def _check_model(self) -> None:
        if self.model in (None, "mlp", "cnn"):
            if self.pretrained:
                raise ValueError("--pretrained needs a torchvision architecture, such as --model resnet18.")
        else:
            from torchvision import models

            if self.model not in (names := models.list_models(models)):
                close = difflib.get_close_matches(self.model.lower(), names, 5) or ["resnet18", "efficientnet_b0"]
                raise ValueError(
                    f"--model {self.model} is not known. Use mlp, cnn or a torchvision classifier, such as "
                    f"{', '.join(close)}. A Hugging Face model goes in --encoder or --fine-tune."
                )
        others = {"encoder": self.encoder, "model": self.model, "method": self.method != "auto" and self.method}
        if self.fine_tune and (given := [f"--{name} {value}" for name, value in others.items() if value]):
            raise ValueError(
                f"--fine-tune names the encoder, and has a model and a method of its own. Omit {given[0]}."
            )
        if self.encoder and self.model not in (None, "mlp"):
            raise ValueError(f"--encoder gives features, and --model {self.model} needs pictures. Leave one out.")

    def _normalise_types(self) -> None:
        """Make Python values what the command line would pass, since ``run.json`` and ``config.yaml`` record them."""
        for name in ("out",) if is_frame(self.data) else ("data", "out"):
            as_path(getattr(self, name), name)
        self.inputs, self.ignore = as_list(self.inputs) or None, as_list(self.ignore) or None
        self.answers = as_list(self.answers) or None
        for field in fields(self):
            value = getattr(self, field.name)
            value = value.item() if isinstance(value, np.generic) else value
            if value is not None and field.name in ("positive", "encoder", "fine_tune", "precision", "background"):
                value = str(value)
            if isinstance(value, os.PathLike) and field.name in ("label", "true_label", "verified", "reviewed"):
                value = os.fspath(value)
            if field.type is bool and not isinstance(value, bool):
                raise TypeError(f"{field.name} must be True or False, got {value!r:.60}.")
            if field.type == str | None and not isinstance(value, str | None):
                raise TypeError(f"{field.name} must be a string, got {value!r:.60}.")
            setattr(self, field.name, value)


def with_defaults(settings: Settings, defaults: Mapping[str, Any]) -> Settings:
    """Use these values for the options that were not given."""
    return replace(settings, **{name: value for name, value in defaults.items() if is_unset(getattr(settings, name))})


def refuse_options(settings: Settings, names: Iterable[str], reason: str) -> None:
    """Refuse the first of these options that was given. ``reason`` follows its flag in the message."""
    for name in names:
        value = getattr(settings, name)
        if value is not None and value is not False:
            raise ValueError(f"--{name.replace('_', '-')} {reason}. Leave it out.")


def reading_arguments(settings: Settings) -> dict[str, Any]:
    """The arguments that every data module takes, with paths that hold from any working folder."""
    names = ("label", "true_label", "verified", "reviewed", "inputs", "encoding", "image_size", "limit", "seed")
    encoder = settings.encoder
    return {
        "path": absolute(settings.data) if is_file_or_folder(settings.data) else settings.data,
        **{name: getattr(settings, name) for name in names},
        "batch_size": int(settings.batch_size),
        "encoder": absolute(encoder) if encoder and Path(encoder).expanduser().is_dir() else encoder,
        "corrections": settings.corrections and list(map(absolute, as_list(settings.corrections))),
    }
