"""Predictions for new data."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_noisy._checks import check_choice
from lightning_noisy.app.datasets import as_list
from lightning_noisy.app.formats import Request, is_frame
from lightning_noisy.app.process import say_escaped, stage
from lightning_noisy.app.run._kinds import KINDS
from lightning_noisy.app.run._model_file import load_model, mean_of
from lightning_noisy.app.run._settings import PathLike, as_path


def label(
    run: PathLike,
    data: PathLike | Any,
    out: PathLike | None = None,
    *,
    inputs: Sequence[str] | None = None,
    encoding: str | None = None,
    image_folder: PathLike | None = None,
    accelerator: str = "auto",
    say: Callable[[str], object] = print,
) -> Path:
    """Write ``index,id,predicted_label,confidence`` for every row of ``data``, and return the file's path.

    ``data`` may be a DataFrame, whose index is then the ``id``.
    A tagger writes CoNLL or JSON Lines instead, and a model of masks a folder of PNG files.
    The arguments are those of ``lightning-noisy label``. ``say`` is given what the command prints.
    """
    run = as_path(run, "run")
    data = data if is_frame(data) else as_path(data, "data")
    check_choice(accelerator, "accelerator", ("auto", "cpu"))
    with stage("Loading the model"):
        networks, saved = load_model(run)
    kind = KINDS[saved["labels"]]
    out = as_path(out, "out") if out else (run if run.is_dir() else run.parent) / kind.predictions_folder
    device = torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")
    request = Request(inputs=as_list(inputs), encoding=encoding, image_folder=image_folder, device=device)
    lines: list[str] = []
    with stage("Labelling"):
        out = kind.write_predictions(mean_of(networks, device), saved, data, out, request, lines.append)
    for text in (*lines, f"Predictions: {out}"):
        say_escaped(say, text)
    return out
