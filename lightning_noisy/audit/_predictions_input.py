"""Reading several models' classes or scores for the same rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_noisy.audit._classes import as_vector
from lightning_noisy.audit._indexes import index_of, paired
from lightning_noisy.audit._inputs import Inputs, read_inputs
from lightning_noisy.audit._pairing import pair_classes
from lightning_noisy.estimation import row_chunks


class Predictions(NamedTuple):
    """Paired with the labels, and numbered as they are.

    Attributes:
        inputs: The labels and the checked ones.
        classes: ``[n, K]``; negative where a model gave none.
        doubts: The models' mean chance that each label is wrong.
    """

    inputs: Inputs
    classes: Tensor
    doubts: Tensor


def read_predictions(labels: Any, predictions: Any, verified: Any, class_names: Sequence[Any] | None) -> Predictions:
    """The arguments are those of ``compare_models``."""
    import pandas as pd

    if not hasattr(predictions, "keys") or not len(predictions.keys()):
        raise TypeError(f'predictions must be {{"name": classes or probabilities, ...}}; got {predictions!r:.60}.')
    named = {f"predictions[{name!r}]": values for name, values in predictions.items()}
    index, models = paired(index_of(labels), "labels", **named)
    given, labels = labels, as_vector(labels)
    matrices, vectors = {}, {}
    for name, values in zip(named, models, strict=True):
        if not (shape := np.shape(values)) or shape[0] != len(labels):
            raise ValueError(
                f"There are {len(labels):,} labels, and {name} has the shape {tuple(shape)}. Give a row each."
            )
        if shape[1:] in ((), (1,)):
            vectors[name] = _as_classes(values, name)
        else:
            matrices[name] = values if index_of(values) is None else values.set_axis(index)
    if class_names is None and not matrices:
        # A model may predict a class that no label has.
        columns = [labels, *vectors.values()]
        kind = None if all(column.dtype.kind in "iub" for column in columns) else object
        _, count, names, _ = pair_classes(np.concatenate(columns, dtype=kind), None, None)
        class_names = names or range(count)
    if index is not None:
        given = pd.Series(labels, index) if index_of(given) is None else given.set_axis(index)

    readings = {}
    for name, matrix in matrices.items():
        with _about(name):
            readings[name] = read_inputs(given, matrix, class_names=class_names)
    inputs = read_inputs(given, next(iter(matrices.values()), None), verified=verified, class_names=class_names)
    classes, doubts = [], torch.zeros(len(labels))
    for name in named:
        with _about(name):
            if name in readings:
                values, chances = _likeliest(readings[name])
            else:
                values, chances = vectors[name], None
            classes.append(pair_classes(values, None, inputs.names or range(inputs.num_classes))[0])
        if not torch.isin(classes[-1], inputs.labels[inputs.seen]).any():
            raise ValueError(
                f"{name} has none of the labels' classes. Write them as the labels are written, or give class numbers "
                "together with class_names=."
            )
        doubts += 1 - ((classes[-1] == inputs.labels).float() if chances is None else chances)
    return Predictions(inputs, torch.stack(classes, 1), doubts / len(classes))


def _as_classes(values: Any, name: str) -> np.ndarray:
    classes = as_vector(values)
    if classes.dtype.kind == "f" and (np.nan_to_num(classes) % 1).any():
        raise ValueError(
            f"{name} has one fraction for each row. Give classes, or a column for each: np.column_stack([1 - p, p])."
        )
    return classes


def _likeliest(model: Inputs) -> tuple[np.ndarray, Tensor]:
    """Each row's class, by name if it has one, and the probability of its label."""
    classes, chances = torch.empty(len(model.labels), dtype=torch.long), torch.empty(len(model.labels))
    for rows, part in row_chunks(model.probs):
        part = part.cpu()
        if (broken := part.isnan().any(1) & model.seen[rows]).any():
            raise ValueError(f"Row {rows.start + int(broken.nonzero()[0])} holds NaN. Give it scores, or no label.")
        classes[rows] = part.argmax(1)
        part = torch.where(((part < 0) | (part > 1)).any(1, keepdim=True), part.softmax(1), part)
        chances[rows] = part.gather(1, model.labels[rows, None].clamp_min(0).long())[:, 0]
    return classes.numpy() if model.names is None else np.array(model.names, object)[classes.numpy()], chances


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"In {name}: {error}") from None
