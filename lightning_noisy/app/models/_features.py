"""From a table's input columns to a tensor, by a description that goes into ``model.ckpt``.

The description holds only tensors and builtins. It has the key ``pictures``, or else any of ``numbers``,
``categories`` and ``text``, whose features come in that order. With ``fine_tune``, the inputs are those of the encoder.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._memory import check_memory
from lightning_noisy._spelling import class_key, code_key, key_among, place_finder, tidy
from lightning_noisy.app.columns import Locator, picture_folder
from lightning_noisy.app.formats import (
    Inputs,
    LazyInputs,
    Request,
    Table,
    decimal_mark,
    for_each_picture,
    is_ambiguous,
    listed,
    open_picture,
    parse_numbers,
    usual_size,
)
from lightning_noisy.app.models._encoders import encode_pictures, encode_texts, picture_inputs
from lightning_noisy.app.models._hub import describe_encoder
from lightning_noisy.app.models._pretrained import Preparation
from lightning_noisy.app.models._text import BYTES_PER_TEXT, apply_tfidf, fit_tfidf

# A column's commonest values are told apart, and past the first limit only those that recur enough to be learned.
_CATEGORIES, _MAX_CATEGORIES, _FEWEST_ROWS = 500, 5000, 5
# Beyond this many zeros and ones, categories are kept as codes and spread out a batch at a time.
_MOST_ONE_HOT = 1 << 24
# tf-idf features are scaled to this standard deviation, not 1: a network memorises them much more slowly.
_TFIDF_STD = 0.2


@dataclass
class Cells:
    """The input columns of some rows of a table, parsed but not yet made into features."""

    numbers: dict[str, np.ndarray]
    categories: dict[str, list[str]]
    text_columns: list[str]
    texts: list[str]
    picture_column: str | None
    paths: list[Path]
    #: A hash of each picture's file.
    contents: list[bytes]

    def show(self, row: int) -> Any:
        """The row's picture or text, for the report."""
        if self.paths:
            return open_picture(self.paths[row], 384)
        values = [f"{name}: {column[row]:.10g}" for name, column in self.numbers.items()]
        values += [f"{name}: {column[row]}" for name, column in self.categories.items()]
        return "\n".join(filter(None, [self.texts[row] if self.texts else "", *values]))

    def content(self, row: int) -> bytes:
        """The row's values, to the digits that a spreadsheet keeps when it saves them again."""
        numbers = np.nan_to_num(np.array([column[row] for column in self.numbers.values()], "<f4"), nan=np.inf) + 0
        cells = [column[row] for column in (*self.categories.values(), self.texts) if column]
        return numbers.tobytes() + json.dumps(cells).encode()

    def digest(self, count: int) -> str:
        """A hash of the first rows."""
        digest = hashlib.sha256(b"".join(self.contents[:count]))
        for values in self.numbers.values():
            digest.update(np.nan_to_num(values[:count], nan=np.inf).astype("<f8").tobytes())
        for cells in (*self.categories.values(), self.texts):
            digest.update(json.dumps(cells[:count]).encode())
        return digest.hexdigest()


def parse_inputs(
    table: Table,
    kinds: Mapping[str, str],
    rows: Sequence[int],
    request: Request,
    known: Mapping[str, Sequence[str]] | None = None,
) -> Cells:
    """Parse the columns, refusing bad numbers and missing pictures. ``known`` are a trained model's categories."""
    inputs = Cells({}, {}, [name for name in kinds if kinds[name] == "text"], [], None, [], [])
    for name, kind in kinds.items():
        cells = table.cells(name, rows)
        if kind == "numbers":
            inputs.numbers[name] = _numbers(table, name, cells, rows)
        elif kind == "categories":
            keys = _category_keys(set(cells), known[name] if known else None, request)
            inputs.categories[name] = [keys[cell] for cell in cells]
            if not known and (rare := len(set(keys.values())) - len(_told_apart(inputs.categories[name], request))):
                table.notes.append(f"The {rare:,} rarest values of {name} count as unknown.")
        elif kind == "pictures":
            if "" in cells:
                raise ValueError(f"{table.where(rows[cells.index('')])}: no picture in {name}. Fill or remove the row.")
            inputs.picture_column = name
            inputs.paths = list(map(Locator(picture_folder(table, request), cells), cells))
            inputs.contents = _hash_files(inputs.paths)
    texts = zip(*(table.cells(name, rows) for name in inputs.text_columns), strict=True)
    inputs.texts = [tidy(" ".join(parts)) for parts in texts]
    if gaps := [name for name, values in inputs.numbers.items() if np.isnan(values).any()]:
        table.notes.append(f"Numbers are missing in {listed(gaps)}; the median of the training rows stands in.")
    return inputs


def fit_features(inputs: Cells, count: int, request: Request) -> dict[str, Any]:
    """Describe the features, learning from the first ``count`` rows only."""
    whole = {"fine_tune": True} if request.fine_tune else {}
    if inputs.paths:
        encoder = describe_encoder(request.encoder, "pictures", request.image_size) if request.encoder else None
        size = encoder["size"] if encoder else request.image_size or usual_size(inputs.paths[:count])
        return {"pictures": {"column": inputs.picture_column, "size": size, "encoder": encoder}} | whole
    if request.fine_tune and (others := [*inputs.numbers, *inputs.categories]) and inputs.texts:
        raise ValueError(
            f"--fine-tune reads texts alone, and the inputs include {listed(others)}. Name the texts with --input, or "
            "use --encoder, which takes both."
        )
    if request.encoder and not inputs.texts:
        raise ValueError(
            "An encoder reads texts or pictures, and these inputs are numbers or categories. Leave it out."
        )
    features: dict[str, Any] = {"numbers": [], "categories": [], **whole}
    for name, values in inputs.numbers.items():
        known = values[:count][~np.isnan(values[:count])]
        fill = float(np.median(known)) if len(known) else 0.0
        features["numbers"].append({"column": name, "fill": fill, "marks_missing": len(known) < count})
    for name, cells in inputs.categories.items():
        features["categories"].append({"column": name, "values": _told_apart(cells[:count], request)})
    if inputs.texts:
        encoder = describe_encoder(request.encoder, "text", None) if request.encoder else None
        tfidf = None if encoder else fit_tfidf(inputs.texts[:count])
        features["text"] = {"columns": inputs.text_columns, "encoder": encoder, "tfidf": tfidf}
    return features


def columns_of(features: Mapping[str, Any]) -> dict[str, str]:
    """The kind of each column that the features are made from, in their order."""
    if pictures := features.get("pictures"):
        return {pictures["column"]: "pictures"}
    kinds = {entry["column"]: kind for kind in ("numbers", "categories") for entry in features[kind]}
    return kinds | dict.fromkeys(features.get("text", {}).get("columns", ()), "text")


def encoder_of(features: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The description of the pretrained model, if there is one."""
    return None if features is None else (features.get("pictures") or features.get("text") or {}).get("encoder")


def of_encoder_inputs(features: Mapping[str, Any]) -> dict[str, Any]:
    """The preprocessing that gives what the encoder itself reads. Token numbers are not standardised."""
    encoder: Any = encoder_of(features)
    entries: dict[str, Any] = {"features": {**features, "fine_tune": True}}
    if "tokens" in encoder:
        return entries | {"shape": [encoder["tokens"]], "mean": None, "std": None}
    scale = {key: 255 * torch.tensor(encoder[key])[:, None, None] for key in ("mean", "std")}
    return entries | scale | {"shape": [3, encoder["size"], encoder["size"]]}


def make_features(inputs: Cells, features: Mapping[str, Any], request: Request) -> Inputs:
    """``[n, features]``; or, with no frozen encoder, ``[n, 3, size, size]`` bytes or ``[n, tokens]`` token numbers."""
    encoder = encoder_of(features)
    frozen = not features.get("fine_tune")
    if pictures := features.get("pictures"):
        if encoder and frozen:
            return encode_pictures(inputs.paths, inputs.contents, encoder, request.device)
        return picture_inputs(inputs.paths, pictures, request.processes)
    if encoder and not frozen:
        return Preparation(encoder).tokens(inputs.texts)
    numbers = list(zip(features["numbers"], inputs.numbers.values(), strict=True))
    parts = [np.nan_to_num(values, nan=entry["fill"])[:, None] for entry, values in numbers]
    parts += [np.isnan(values)[:, None] for entry, values in numbers if entry["marks_missing"]]
    start = end = len(parts)
    places = []
    for entry, cells in zip(features["categories"], inputs.categories.values(), strict=True):
        codes = {value: end + code for code, value in enumerate(entry["values"])}
        places.append(np.array([codes.get(cell, -1) for cell in cells], np.int32))
        end += len(codes)
    if text := features.get("text"):
        texts = inputs.texts
        if not encoder:
            check_memory(len(texts) * BYTES_PER_TEXT, f"The features of {len(texts):,} texts", "Pass --limit.")
        parts.append(
            (encode_texts(texts, encoder, request.device) if encoder else apply_tfidf(texts, text["tfidf"])).numpy()
        )
    dense = torch.from_numpy(np.concatenate(parts or [np.empty((len(places[0]), 0))], 1, dtype=np.float32))
    if not places:
        return dense
    reader = partial(_with_one_hot, dense, torch.from_numpy(np.stack(places, 1)), start, end)
    rows = torch.arange(len(dense))
    width = dense.shape[1] + end - start
    return reader(rows) if len(rows) * (end - start) <= _MOST_ONE_HOT else LazyInputs(reader, rows, (width,), False)


def _with_one_hot(dense: Tensor, places: Tensor, start: int, end: int, rows: Tensor) -> Tensor:
    """The rows with the categories put in between the features ``start`` and ``end``; a place of -1 is unknown."""
    dense, places = dense[rows], places[rows].long()
    values = torch.cat([dense[:, :start], dense.new_zeros(len(rows), end - start), dense[:, start:]], 1)
    return values.scatter_add_(1, places.clamp_min(0), (places >= 0).float())


def divisors(features: Mapping[str, Any] | None, std: Tensor) -> Tensor:
    """What to divide each centred feature by, given its standard deviation."""
    if features is None or "pictures" in features:
        return std
    std = std.clone()
    start = len(features["numbers"])
    end = start + sum(entry["marks_missing"] for entry in features["numbers"])
    end += sum(len(entry["values"]) for entry in features["categories"])
    # Standardised, a rare category would be far larger than every other input.
    std[start:end] = 0.5
    if features.get("text", {}).get("tfidf"):
        std[end:] = std[end:].square().mean().sqrt() / _TFIDF_STD
    return std


def _told_apart(cells: Sequence[str], request: Request) -> list[str]:
    common = Counter(cells).most_common(_MAX_CATEGORIES if request.inspect_values else _CATEGORIES)
    return sorted(value for rank, (value, rows) in enumerate(common) if rank < _CATEGORIES or rows >= _FEWEST_ROWS)


def _category_keys(cells: set[str], known: Sequence[str] | None, request: Request) -> dict[str, str]:
    if known is None:
        key = key_among(cells) if request.inspect_values else class_key
        return {cell: key(cell) for cell in cells}
    find = place_finder(known)
    return {cell: code_key(cell) if (place := find(cell)) is None else known[place] for cell in cells}


def _numbers(table: Table, name: str, cells: list[str], rows: Sequence[int]) -> np.ndarray:
    some = cells[:: max(1, len(cells) // 200)]
    mark = decimal_mark(some) or decimal_mark(cell for cell in cells if "," in cell)
    if mark is None:
        mark = table.decimal_mark or ("," if table.separator == ";" and any("," in cell for cell in some) else ".")
        ambiguous = next((cell for cell in some if is_ambiguous(cell)), None)
        if ambiguous and not table.decimal_mark and ("," in ambiguous or table.separator == ";"):
            value = parse_numbers([ambiguous], mark)[0][0]
            table.notes.append(f"Read {ambiguous} in {name} as {value:g}. If that is wrong, save it as plain digits.")
    values, bad = parse_numbers(cells, mark)
    if bad:
        raise ValueError(
            f"{table.where(rows[bad[0]])}: {cells[bad[0]][:60]!r} in column {name} is not a finite number written "
            f"like the others. Correct or empty it, or pass --ignore {name!r}."
        )
    return values


def _hash_files(paths: list[Path]) -> list[bytes]:
    any_missing = not all(path.is_file() for path in paths)

    def read(row: int) -> bytes:
        # The run is about to be refused, so find the unreadable ones now and list them with the missing.
        if any_missing:
            open_picture(paths[row], 8)
        with paths[row].open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return for_each_picture(paths, read, "Finding pictures")
