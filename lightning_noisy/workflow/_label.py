"""Predictions for new data."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from lightning_noisy._checks import check_choice
from lightning_noisy._files import write_csv
from lightning_noisy.data._module import as_list
from lightning_noisy.data._source import Request
from lightning_noisy.data._table import listed
from lightning_noisy.data._unlabelled import read_unlabelled
from lightning_noisy.workflow._model_file import load_model, predict_logits
from lightning_noisy.workflow._settings import PathLike, as_path

_HEADER = ("index", "id", "predicted_label", "confidence")


def label(
    run: PathLike,
    data: PathLike,
    out: PathLike | None = None,
    *,
    inputs: Sequence[str] | None = None,
    encoding: str | None = None,
    image_folder: PathLike | None = None,
    accelerator: str = "auto",
    say: Callable[[str], object] = print,
) -> Path:
    """Write ``index,id,predicted_label,confidence`` for every row of ``data``, and return the file's path.

    The arguments are those of ``lightning-noisy label``. ``say`` is given what the command prints.
    """
    run, data = as_path(run, "run"), as_path(data, "data")
    check_choice(accelerator, "accelerator", ("auto", "cpu"))
    networks, task, saved = load_model(run)
    out = as_path(out, "out") if out else run if run.is_dir() else run.parent
    out = out / "predictions.csv" if out.is_dir() else out
    _check_target(out)
    device = torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")
    request = Request(inputs=as_list(inputs), encoding=encoding, image_folder=image_folder, device=device)
    rows, ids, notes = read_unlabelled(data, saved["preprocessing"]["features"], request)
    say("\n".join(notes))
    predicted, confidence = task.predict(predict_logits(networks, rows, saved["preprocessing"], device))
    chosen = [[saved["class_names"][number] for number in numbers] for numbers in task.classes_of(predicted)]
    columns = range(len(chosen)), ids or range(len(chosen)), map(";".join, chosen), confidence.tolist()
    write_csv(out, [dict(zip(_HEADER, columns, strict=True))], confidence="{:.4f}")
    counts = Counter(name for labels in chosen for name in labels)
    say(f"Labelled {len(chosen):,} rows: {listed(f'{name} {count:,}' for name, count in counts.most_common())}.")
    say(f"Predictions: {out}")
    return out


def _check_target(out: Path) -> None:
    """Only earlier predictions are replaced."""
    if out.is_file():
        with out.open("rb") as file:
            if file.readline(100).strip() not in (b"", ",".join(_HEADER).encode()):
                raise ValueError(f"{out} exists and is not a file of predictions. Choose another --out.")
