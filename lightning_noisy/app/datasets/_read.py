"""From whatever the user gives as data to a :class:`Source`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import place_finder
from lightning_noisy.app.datasets._corrections import apply_review
from lightning_noisy.app.datasets._digits import DEMOS, read_digits
from lightning_noisy.app.datasets._labelled import read_class_folders, read_labelled_table, source_of_table
from lightning_noisy.app.datasets._masks import read_masks
from lightning_noisy.app.datasets._npz import read_npz
from lightning_noisy.app.datasets._position_kind import find_kind
from lightning_noisy.app.datasets._sentences import read_sentences
from lightning_noisy.app.datasets._source import MASKS, Source
from lightning_noisy.app.datasets._stray_masks import find_stray_masks
from lightning_noisy.app.formats import (
    Request,
    check_readable,
    has_conll_suffix,
    index_ids,
    is_frame,
    is_table_folder,
    table_of_frame,
)


def read_source(data: Any, request: Request, positions: bool = False) -> Source:
    """Read a dataset, and apply its review.

    Args:
        data: A path, the name of a demo, or a DataFrame.
        request: The user's choices.
        positions: Whether it has a label for each word or pixel, and not for each row.
    """
    source = _read_positions(Path(data).expanduser(), request) if positions else _read_rows(data, request)
    if source.annotations is None and (request.rules or set(request.answers) - {"auto", "none"}):
        name = "DataFrame" if is_frame(data) else data
        raise ValueError(f"--answers and --rules need a table of the items, and {name} is not one.")
    if request.positive:
        _keep_positive(source, request.positive)
    if request.corrections or request.checked:
        apply_review(
            source,
            [Path(file).expanduser() for file in request.corrections],
            request.limit is not None,
            at_size=lambda side: _read_positions(Path(data).expanduser(), replace(request, image_size=side)),
        )
    return source


def _read_rows(data: Any, request: Request) -> Source:
    if is_frame(data):
        source = source_of_table(table_of_frame(data), request)
        if source.ids is None and data.index.is_unique and (ids := index_ids(data)):
            source.ids = [ids[line] for line in source.lines]
        return source
    if data in DEMOS:
        if request.label or request.truths or request.encoder or request.inputs:
            raise ValueError("The digits demo brings its own inputs and labels; leave out --label and the like.")
        return read_digits(data, request.limit)
    path = Path(data).expanduser()
    check_readable(path)
    is_literal = request.literal or request.label_separator == "none"
    if has_conll_suffix(path) and path.is_file() and not is_literal:
        raise ValueError(f"{path} has a tag for each word. PositionDataModule and `lightning-noisy run` read those.")
    if path.is_dir() and not is_table_folder(path):
        if not is_literal and (problem := find_stray_masks(path)):
            raise ValueError(problem)
        return read_class_folders(path, request)
    return read_npz(path, request) if path.suffix.lower() == ".npz" else read_labelled_table(path, request)


def _read_positions(path: Path, request: Request) -> Source:
    kind, hint = find_kind(path, request)
    if kind is None:
        neither = f"{path} holds neither tagged sentences nor pictures with masks. {hint}".strip()
        raise ValueError(find_stray_masks(path) or neither)
    unfit: dict[str, Any] = {"image-size": request.image_size}
    if kind == MASKS:
        unfit = {"input": request.inputs, "encoder": request.encoder}
    for flag, value in unfit.items():
        if value:
            raise ValueError(f"--{flag} does not apply to {kind}, which {path} holds. Leave it out.")
    return read_masks(path, request) if kind == MASKS else read_sentences(path, request)


def _keep_positive(source: Source, name: str) -> None:
    """Leave two classes: 1 for rows with this label, and 0 for all others."""
    if source.multi_label or (number := place_finder(source.class_names)(name)) is None:
        raise ValueError(f"--positive must be a class of single-label data: {source.class_names[:20]}; got {name!r}.")

    def binary(labels: Tensor) -> Tensor:
        return torch.where(labels != NO_LABEL, labels == number, NO_LABEL)

    source.train.labels = (source.train.labels == number).long()
    for rows in filter(None, (source.validation, source.test)):
        rows.labels = binary(rows.labels)
    if source.true_labels is not None:
        source.true_labels = binary(source.true_labels)
    source.checked = {role: binary(labels) for role, labels in source.checked.items()}
    name = source.class_names[number]
    source.class_names = [source.class_names[1 - number] if len(source.class_names) == 2 else f"not {name}", name]
    source.notes.append(f"Rows labelled {name} are positive; all the others count as {source.class_names[0]}.")
