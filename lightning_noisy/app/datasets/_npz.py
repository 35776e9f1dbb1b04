"""Reading ``.npz`` archives, never unpickling."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_labels
from lightning_noisy.app.columns import Classes
from lightning_noisy.app.datasets._source import Rows, Source, check_classes, limit_rows
from lightning_noisy.app.formats import Inputs, Request, StoredArray


def read_npz(path: Path, request: Request) -> Source:
    """Read ``x_train`` and its labels, and ``x_test``, ``y_test`` and ``class_names`` if present."""
    if request.encoder or request.inputs or request.ignore:
        raise ValueError(f"Encoders, --input and --ignore are for tables and folders, and {path} holds arrays.")
    label = request.label or "y_train"
    label_arrays = [label, *request.truths.values()]
    arrays, names = _load(path, ["x_train", *label_arrays], ("y_test", "class_names"))
    if ("x_test" in names) != ("y_test" in arrays):
        raise ValueError(f"{path} has only one of x_test and y_test. Save both or neither.")
    train = _stored(path, "x_train")
    test = _stored(path, "x_test") if "x_test" in names else None
    sizes = dict.fromkeys(label_arrays, train.shape[0])
    if test is not None:
        sizes["y_test"] = test.shape[0]
        if test.row_shape != train.row_shape:
            raise ValueError(f"x_test has shape {test.shape} and x_train {train.shape}; rows must match.")
    columns = {name: _label_column(arrays[name], name, size) for name, size in sizes.items()}
    notes = [f"Inputs from x_train, labels from {label}."]
    if others := [name for name in names if name.startswith("y_") and name not in (*sizes, "y_test")]:
        notes.append(f"Not used: {', '.join(others)}. Choose with --label.")
    if columns[label].ndim == 2 and (columns[label].sum(1) == 1)[(columns[label] != NO_LABEL).any(1)].all():
        columns = {name: _from_one_hot(c, name) if c.ndim == 2 else c for name, c in columns.items()}
        notes.append("Each row of labels has a single 1, so they were read as one-hot.")
    if len({c.shape[1:] for c in columns.values()}) > 1:
        raise ValueError(f"The labels differ in shape: {', '.join(f'{n} {c.shape}' for n, c in columns.items())}.")
    if columns[label].ndim == 2:
        width = columns[label].shape[1]
        class_names = arrays.get("class_names", np.arange(width)).astype(str).ravel().tolist()
        if len(class_names) != width:
            raise ValueError(f"class_names has {len(class_names)} names, but {label} has {width} columns.")
        encoded = {name: torch.from_numpy(c) for name, c in columns.items()}
    elif "class_names" in arrays and columns[label].dtype.kind == "i":
        class_names = arrays["class_names"].astype(str).ravel().tolist()
        encoded = {name: check_labels(c, len(class_names), f"The labels in {name}") for name, c in columns.items()}
    else:
        texts = {name: ["" if v == NO_LABEL else str(v) for v in c.tolist()] for name, c in columns.items()}
        classes = Classes(texts[label], keep_codes=request.inspect_values)
        class_names = classes.names
        notes += classes.notes
        encoded = {name: classes.encode(values, name) for name, values in texts.items()}
    rows = limit_rows(encoded[label], request.limit)
    check_classes(class_names, encoded[label][rows], label)
    return Source(
        Rows(_inputs(train, rows, request), encoded[label][rows]),
        class_names,
        rows,
        true_labels=encoded[request.true_label][rows] if request.true_label else None,
        checked={role: encoded[name][rows] for role, name in request.checked.items()},
        test=None if test is None else Rows(_inputs(test, None, request), encoded["y_test"]),
        notes=notes,
    )


def read_npz_inputs(path: Path, request: Request) -> tuple[Inputs, str]:
    """New inputs and the name of their array: the one asked for, ``x``, ``x_test``, ``x_train`` or the only one."""
    if path.suffix.lower() == ".npy":
        return _inputs(_stored(path, None), None, request), path.name
    names = _load(path, [])[1]
    usual = [name for name in ("x", "X", "x_test", "x_train") if name in names]
    name = next(iter(request.inputs or usual or names[:1] * (len(names) == 1)), None)
    if name is None or name not in names:
        raise ValueError(f"Which array of {path} holds the inputs? Pass --input with one of: {', '.join(names)}.")
    return _inputs(_stored(path, name), None, request), name


def _load(path: Path, required: list[str], optional: Sequence[str] = ()) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays asked for, apart from the inputs, and the names of all that the archive holds."""
    with _reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        names = list(archive.files)
        arrays = {name: np.asarray(archive[name]) for name in {*required, *optional} & set(names) - {"x_train"}}
    if missing := [name for name in required if name not in names]:
        raise ValueError(
            f"{path} has no array {missing[0]!r}; it holds {', '.join(names) or 'nothing'}. "
            "Inputs must be named x_train; name the labels with --label and --true-label."
        )
    return arrays, names


def _stored(path: Path, name: str | None) -> StoredArray:
    with _reading(path):
        array = StoredArray.open(path, name)
        if array.dtype.hasobject:
            raise ValueError("allow_pickle")
    if array.dtype.kind not in "fiub" or not 1 <= len(array.shape) <= 4 or 0 in array.shape:
        raise ValueError(
            f"{array.name} must hold numbers, a row or picture per example; got {array.dtype} of shape {array.shape}."
        )
    return array


def _inputs(array: StoredArray, rows: Tensor | None, request: Request) -> Inputs:
    with _reading(array.path, ()):
        return array.inputs(rows, request.processes)


@contextmanager
def _reading(path: Path, also: tuple[type[Exception], ...] = (ValueError, KeyError)) -> Iterator[None]:
    """Name the file in whatever error its damage causes."""
    damage: tuple[type[Exception], ...] = (zipfile.BadZipFile, zlib.error, EOFError, *also)
    try:
        yield
    except damage as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                f"{path} holds Python objects, which are not loaded because they can run code. "
                "Save numbers or strings instead, for example with .astype(str)."
            ) from None
        kind, save = ("a whole array", "save") if path.suffix.lower() == ".npy" else ("an .npz archive", "savez")
        raise ValueError(
            f"{path} is truncated or is not {kind}. Save it again with numpy.{save}, or download it again."
        ) from error


def _from_one_hot(matrix: np.ndarray, name: str) -> np.ndarray:
    """A row with no 1 has no label."""
    ones = (matrix == 1).sum(1)
    if (ones > 1).any():
        raise ValueError(f"Row {(ones > 1).argmax()} of {name} has several 1s, and the labels are one-hot. Keep one.")
    return np.where(ones == 1, matrix.argmax(1), NO_LABEL)


def _label_column(array: np.ndarray, name: str, size: int) -> np.ndarray:
    if array.ndim == 2 and len(array) == size and array.shape[1] > 1 and array.dtype.kind in "fiub":
        matrix = np.nan_to_num(array.astype(np.float32), nan=NO_LABEL)
        if (bad := ~np.isin(matrix, (0, 1, NO_LABEL))).any():
            raise ValueError(f"{name} contains {matrix[bad][0]:g}; a matrix of labels holds 0, 1, and NaN if unknown.")
        return matrix.astype(np.int8)
    if array.shape not in ((size,), (size, 1)):
        raise ValueError(f"{name} has shape {array.shape}, but there must be one label for each of {size:,} inputs.")
    array = array.ravel()
    if array.dtype.kind in "US":
        return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold whole numbers or class names, got {array.dtype}.")
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), NO_LABEL, array)
        if (bad := (array != array.round()) | np.isinf(array)).any():
            raise ValueError(f"{name} contains {array[bad][0]:g}; labels must be whole numbers or class names.")
    array = array.astype(np.int64)
    if not set(np.unique(array).tolist()) <= {-1, 1, NO_LABEL}:
        check_labels(array, None, f"The labels in {name}")
    return array
