"""Reading new data in the way that a model's training data was read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_noisy.app.columns import id_column, named_columns
from lightning_noisy.app.datasets._npz import read_npz_inputs
from lightning_noisy.app.exports import export_at, without_bookkeeping
from lightning_noisy.app.formats import (
    Inputs,
    Request,
    Table,
    check_readable,
    files_under,
    index_ids,
    is_example,
    is_frame,
    is_saved_dataset,
    is_table_folder,
    kind_of,
    list_folder,
    listed,
    looks_like_picture,
    read_table,
    shard_files,
    table_of_frame,
)
from lightning_noisy.app.models import columns_of, make_features, parse_inputs


def read_unlabelled(
    data: Any, features: Mapping[str, Any] | None, request: Request
) -> tuple[Inputs, list[str] | None, list[str]]:
    """Every row's inputs, not yet standardised; their ids, if they have any; and notes for the user."""
    frame = table_of_frame(data) if is_frame(data) else None
    path = frame.path if frame else Path(data).expanduser()
    if frame is None:
        check_readable(path)
    is_array = path.suffix.lower() in (".npz", ".npy")
    if is_array != (features is None):
        trained_on = "an .npz archive" if features is None else f"{listed(set(columns_of(features).values()))}"
        remedy = "an .npz or .npy file" if features is None else "a table or a folder"
        raise ValueError(f"The model was trained on {trained_on}, so it cannot read {path}. Give {remedy}.")
    if features is None:
        inputs, name = read_npz_inputs(path, request)
        return inputs, None, [f"Inputs from {name}."]
    kinds = columns_of(features)
    if frame is None and path.is_dir() and not _holds_table(path, kinds):
        table = list_folder(path, request.encoding)
        if list(kinds.values()) != [kind := "text" if "text" in table.columns else "pictures"]:
            raise ValueError(f"{path} holds {kind}, and the model needs a table with the columns {listed(kinds)}.")
        names = ["text" if kind == "text" else "path"]
        ids = table.columns["path"]
    else:
        if frame is not None:
            table = frame
        elif export := export_at(path, request):
            table = export.table
        elif looks_like_picture(path.name):
            table = Table(path, {"path": [path.name]}, [1])
        else:
            asked = [*kinds, *(f"Input.{name}" for name in kinds), *request.inputs]
            table = read_table(path, asked, request.encoding, lines_too=len(kinds) == 1)
        table, request = without_bookkeeping(table, kinds, request)
        names = _match(table, kinds, request)
        found = {name: kind_of(name, cells) for name, cells in table.columns.items() if name not in names}
        column = names[0] if "pictures" in features else next(iter(table.find("id")), id_column(table, found))
        ids = list(map(str, table.columns[column])) if column else []
        ids = index_ids(data) or ids
    renamed = dict(zip(kinds, names, strict=True))
    known = {renamed[entry["column"]]: entry["values"] for entry in features.get("categories", ())}
    parsed = parse_inputs(table, dict(zip(names, kinds.values(), strict=True)), range(len(table.lines)), request, known)
    notes = [f"Inputs from {listed(names)}.", *table.notes]
    for entry, cells in zip(features.get("categories", ()), parsed.categories.values(), strict=True):
        if unknown := [value or "an empty cell" for value in sorted(set(cells) - set(entry["values"]))]:
            notes.append(f"Values of {entry['column']} that the model does not know: {listed(unknown, 5)}.")
    return make_features(parsed, features, request), ids or None, notes


def _holds_table(folder: Path, kinds: Mapping[str, str]) -> bool:
    """A table that lies among the pictures or texts to be labelled is not what was meant."""
    if not is_table_folder(folder):
        return False
    if is_saved_dataset(folder) or list(kinds.values()) not in (["text"], ["pictures"]):
        return True
    return sum(map(is_example, files_under(folder))) <= len(shard_files(folder))


def _match(table: Table, kinds: Mapping[str, str], request: Request) -> list[str]:
    """The table's name for each of the model's columns."""
    if request.inputs:
        if len(names := named_columns(table, request.inputs, "--input")) != len(kinds):
            raise ValueError(f"--input must name a column for each of these, in this order: {listed(kinds, 40)}.")
        return names
    found = {name: [name] if name in table.columns else table.find(name, f"Input.{name}") for name in kinds}
    if len(kinds) == 1 and not all(found.values()):
        ((name, kind),) = kinds.items()
        alike = [other for other, cells in table.columns.items() if kind_of(other, cells) == kind]
        if kind in ("text", "pictures") and len(alike := alike or list(table.columns)) == 1:
            found[name] = alike
    if missing := [name for name in kinds if not found[name]]:
        raise ValueError(
            f"{table.path} has no column {listed(missing)}, which the model was trained on. It has "
            f"{listed(table.columns)}. Rename them, or name them with --input."
        )
    return [matches[0] for matches in found.values()]
