"""Reading the arguments of an audit with one class per example, so that bad ones are refused before the slow part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._checked_input import number_checks, read_checks
from lightning_noisy.audit._classes import as_vector
from lightning_noisy.audit._indexes import as_names, ids_of, index_of, likelier, paired, readings
from lightning_noisy.audit._pairing import pair_classes
from lightning_noisy.estimation import as_matrix
from lightning_noisy.posterior import Checked


@dataclass(frozen=True)
class Inputs:
    """Paired row by row. ``labels`` are class numbers, and ``probs`` has a column for each class."""

    labels: Tensor
    num_classes: int
    names: list[str] | None
    probs: Any
    features: Any
    ids: list[str] | None
    index: Any
    # The readings of `verified` and of `reviewed`, and whether a number in them is a class's name.
    checks: dict[str, list[Any]]
    numbers_are_names: bool

    @property
    def seen(self) -> Tensor:
        return self.labels != NO_LABEL

    def checked(self, likeliest: Tensor) -> Checked | None:
        """``likeliest`` has each row's likeliest class, which tells the rows meant where an index has two readings."""
        verified, reviewed = (
            read_checks(likelier(both, likeliest, self.names, name), name) for name, both in self.checks.items()
        )
        return number_checks(verified, reviewed, len(self.labels), self.num_classes, self.names, self.numbers_are_names)


def read_inputs(
    labels: Any,
    probs: Any = None,
    features: Any = None,
    verified: Any = None,
    reviewed: Any = None,
    class_names: Sequence[Any] | None = None,
    ids: Sequence[Any] | None = None,
) -> Inputs:
    """The arguments are those of ``find_label_issues``."""
    index, (probs, features, ids) = paired(index_of(labels), "labels", probs=probs, features=features, ids=ids)
    given = labels
    features = None if features is None else as_matrix(features, "features")
    labels, num_classes, names, probs = pair_classes(labels, probs, class_names, features)
    ids = ids_of(index) if ids is None else as_names(ids)
    for name, values in (("probs", probs), ("features", features), ("ids", ids)):
        if values is not None and (size := getattr(values, "shape", None) or (len(values),))[0] != len(labels):
            raise ValueError(f"There are {len(labels):,} labels and {size[0]:,} rows of {name}. Give one for each.")
    seen = labels != NO_LABEL
    if (labelled := int(seen.count_nonzero())) < 2:
        raise ValueError(f"Only {labelled} of the {len(labels):,} examples have a label; an audit needs more.")
    checks = {"verified": readings(verified, index, "verified"), "reviewed": readings(reviewed, index, "reviewed")}
    by_name = names is not None and (verified is not None or reviewed is not None)
    by_name = by_name and not np.array_equal(as_vector(given)[seen.numpy()], labels[seen].numpy())
    inputs = Inputs(labels, num_classes, names, probs, features, ids, index, checks, by_name)
    # Bad checks are refused now, unless it takes the audit to tell which rows they are about.
    if all(len(both) == 1 for both in checks.values()):
        inputs.checked(labels)
    return inputs
