"""Predictions for new data."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_noisy._checks import check_choice
from lightning_noisy._files import write_csv
from lightning_noisy.app.columns import Request
from lightning_noisy.app.datasets import MASKS, as_list, read_unlabelled
from lightning_noisy.app.formats import check_readable, is_frame, listed
from lightning_noisy.app.run._model_file import load_model, mean_of, predict_logits
from lightning_noisy.app.run._position_label import draw_masks, tag_sentences
from lightning_noisy.app.run._settings import PathLike, as_path

_HEADER = ("index", "id", "predicted_label", "confidence")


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
    run, data = as_path(run, "run"), data if is_frame(data) else as_path(data, "data")
    check_choice(accelerator, "accelerator", ("auto", "cpu"))
    networks, task, saved = load_model(run)
    kind, home = saved["preprocessing"].get("kind"), run if run.is_dir() else run.parent
    out = as_path(out, "out") if out else home / "predictions" if kind == MASKS else home
    device = torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")
    request = Request(inputs=as_list(inputs), encoding=encoding, image_folder=image_folder, device=device)
    if kind is not None:
        unfit = {"image-folder": image_folder} | ({"input": inputs, "encoding": encoding} if kind == MASKS else {})
        if flags := [flag for flag, value in unfit.items() if value]:
            raise ValueError(f"--{flags[0]} does not apply to a model of {kind}. Leave it out.")
        if is_frame(data):
            raise TypeError(
                f"A model of {kind} reads a file or a folder, and no DataFrame. Save it, and give its path."
            )
        check_readable(data := Path(data))
        if kind == MASKS:
            lines = draw_masks(mean_of(networks, device), saved, data, out)
        else:
            out, lines = tag_sentences(mean_of(networks, device), saved, data, out, request)
        say("\n".join([*lines, f"Predictions: {out}"]))
        return out
    out = out / "predictions.csv" if out.is_dir() else out
    _check_target(out)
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
